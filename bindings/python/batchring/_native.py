"""The C client, through ctypes."""

import ctypes
import json
import os
from collections.abc import Callable
from ctypes import byref, c_char_p, c_int, c_size_t, c_uint64, c_void_p
from functools import partial
from pathlib import Path
from typing import Any

from ._errors import (
    DaemonLost,
    DataError,
    Error,
    GpuError,
    NetworkError,
    SettingsError,
    StateError,
    Timeout,
)

FOLDER = Path(__file__).resolve().parent

# Calls through the first release the GIL. Those that never block keep it: winning it back from a
# busy thread takes 5 ms.
_blocking = ctypes.CDLL(str(FOLDER / "libbatchring.so"))
_instant = ctypes.PyDLL(str(FOLDER / "libbatchring.so"))


def _bind(library: ctypes.CDLL, name: str, *arguments: Any, result: Any = c_int) -> Any:
    function = library[f"batchring_{name}"]
    function.argtypes, function.restype = arguments, result
    return function


begin_open = _bind(_blocking, "py_open", c_char_p, c_char_p, c_uint64, c_uint64, c_void_p)
begin_count = _bind(_blocking, "py_count", c_void_p, c_void_p)
next_ready = _bind(_instant, "py_next", c_void_p, c_int, c_void_p, c_uint64, c_void_p)
next_waiting = _bind(_blocking, "py_next", c_void_p, c_int, c_void_p, c_uint64, c_void_p)
make_ahead = _bind(_instant, "py_make_ahead", c_void_p, c_void_p)
take_back = _bind(_blocking, "py_take_back", c_void_p, c_uint64)
transfer = _bind(_blocking, "py_transfer", c_void_p, c_void_p, c_size_t, c_uint64)
release = _bind(_instant, "py_release", c_void_p, result=None)
note_use = _bind(_instant, "py_note_use", c_void_p, c_void_p, result=None)
repeat_kernels = _bind(_instant, "py_repeat_kernels", ctypes.c_uint32, result=None)
warning = _bind(_instant, "py_warning", c_void_p, c_void_p)
describe = _bind(_instant, "py_describe", c_void_p, c_void_p)
terms = _bind(_instant, "terms", c_void_p, c_void_p)
terms_compare = _bind(_instant, "terms_compare", c_void_p, c_char_p)
stats = _bind(_instant, "stats", c_void_p, c_void_p)
state_save = _bind(_instant, "state_save", c_void_p, c_void_p)
state_at = _bind(_instant, "py_state_at", c_uint64, c_void_p, c_void_p)
bookmark = _bind(_instant, "py_bookmark", c_void_p, c_void_p)
_state_after = _bind(_instant, "py_state_after", c_void_p, c_char_p, c_void_p)
is_at_end = _bind(_blocking, "py_is_at_end", c_void_p, c_void_p)
state_load = _bind(_blocking, "py_state_load", c_void_p, c_char_p, ctypes.c_bool)
_job_file = _bind(_blocking, "py_job_file", c_char_p, c_void_p)
set_epoch = _bind(_blocking, "set_epoch", c_void_p, c_uint64)
skip_steps = _bind(_blocking, "py_skip_steps", c_void_p, c_uint64)
rewind = _bind(_blocking, "rewind", c_void_p)
reset = _bind(_blocking, "py_reset", c_void_p)
close = _bind(_blocking, "close", c_void_p, result=None)
_poll = _bind(_blocking, "py_poll", c_void_p, c_void_p)
_end = _bind(_instant, "py_end", c_void_p, result=None)
_last_error = _bind(_instant, "last_error", result=c_char_p)
_capsule = _bind(_instant, "py_capsule", c_void_p, c_void_p, result=ctypes.py_object)
_CAPSULE_FUNCTIONS = (c_void_p * 3)(
    *(
        ctypes.cast(ctypes.pythonapi[f"PyCapsule_{name}"], c_void_p)
        for name in ("New", "IsValid", "GetPointer")
    )
)

CONSTANTS: dict[str, Any] = json.loads(_bind(_instant, "py_constants", result=c_char_p)())
_STATUSES: dict[str, int] = CONSTANTS["statuses"]
OK, END_OF_EPOCH = _STATUSES["BATCHRING_OK"], _STATUSES["BATCHRING_END_OF_EPOCH"]
AGAIN: int = CONSTANTS["again"]
_ERRORS = {
    _STATUSES["BATCHRING_TIMEOUT"]: Timeout,
    _STATUSES["BATCHRING_SETTINGS_ERROR"]: SettingsError,
    _STATUSES["BATCHRING_DATA_ERROR"]: DataError,
    _STATUSES["BATCHRING_STATE_ERROR"]: StateError,
    _STATUSES["BATCHRING_DAEMON_LOST"]: DaemonLost,
    _STATUSES["BATCHRING_GPU_ERROR"]: GpuError,
    _STATUSES["BATCHRING_NETWORK_ERROR"]: NetworkError,
}


def check(status: int) -> None:
    """Raise the exception for a status other than OK."""
    if status != OK:
        raise _ERRORS.get(status, Error)(_last_error().decode())


def finish(begin: Callable[[Any], int]) -> tuple[int, int]:
    """Begin a request to the daemon and wait for its result; an exception cancels it."""
    task, result = c_void_p(), (c_uint64 * 2)()
    try:
        check(begin(byref(task)))
        while (status := _poll(task, byref(result))) == AGAIN:
            pass
        check(status)
    finally:
        _end(task)
    return result[0], result[1]


def next_capsule(reader: c_void_p) -> object:
    """The next array of the last device batch. It is freed if nothing consumes it."""
    return _capsule(reader, _CAPSULE_FUNCTIONS)


def state_after(bookmark: bytes, position: tuple[int, ...]) -> dict[str, Any]:
    return dict(read_json(partial(_state_after, (c_uint64 * 3)(*position)), bookmark))


def read_job_file(path: str | os.PathLike[str]) -> dict[str, Any]:
    return dict(read_json(_job_file, os.fsencode(path)))


def read_text(function: Any, subject: c_void_p | bytes) -> bytes:
    text = c_char_p()
    check(function(subject, byref(text)))
    return text.value or b""


def read_json(function: Any, subject: c_void_p | bytes) -> Any:
    return json.loads(read_text(function, subject))
