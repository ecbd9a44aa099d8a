"""The Rust core, through ctypes."""

import ctypes
import json
import threading
from collections.abc import Mapping
from concurrent.futures import Future
from ctypes import POINTER, c_bool, c_char_p, c_size_t, c_void_p
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

from .._errors import DataError, Error, NetworkError, SettingsError
from .._settings import encode

Ints: TypeAlias = NDArray[np.int64]


class BadData(DataError, ValueError):
    """The originals raise ValueError or a kind of it for most bad files."""


class _Input(ctypes.Structure):
    _fields_ = (("data", c_void_p), ("len", c_size_t))


class _Output(ctypes.Structure):
    _fields_ = (("data", c_void_p), ("len", c_size_t), ("dtype", c_char_p))


class _Reply(ctypes.Structure):
    _fields_ = (
        ("has_failed", c_bool),
        ("text", c_char_p),
        ("outputs", POINTER(_Output)),
        ("output_count", c_size_t),
    )


_ERRORS = {"settings": SettingsError, "data": BadData, "network": NetworkError}

_library = ctypes.CDLL(str(Path(__file__).resolve().with_name("libbatchring_compat.so")))
_library.batchring_compat_call.argtypes = (c_char_p, c_void_p, c_size_t, c_void_p, c_void_p)
_library.batchring_compat_call.restype = POINTER(_Reply)
_library.batchring_compat_free.argtypes = (c_void_p,)
_library.batchring_compat_free.restype = None


class Reply:
    """What a call gave. The core's memory lives as long as this or any of its arrays."""

    # Module globals may be gone when the last reply dies.
    _free = staticmethod(_library.batchring_compat_free)

    def __init__(self, pointer: Any) -> None:
        self.pointer = pointer

    def __del__(self) -> None:
        self._free(self.pointer)

    def value(self) -> Any:
        return json.loads(self.pointer.contents.text)

    def arrays(self) -> list[NDArray[Any]]:
        reply = self.pointer.contents
        return [np.asarray(_Memory(self, it)) for it in reply.outputs[: reply.output_count]]


class _Memory:
    """Lends one array of a reply to NumPy, which keeps this alive and so the reply."""

    def __init__(self, owner: Reply, output: _Output) -> None:
        self._owner = owner
        self.__array_interface__ = {
            "version": 3,
            "data": (output.data, False),
            "shape": (output.len,),
            "typestr": output.dtype.decode(),
        }


def call(
    name: str,
    arguments: Mapping[str, object],
    *arrays: ArrayLike,
    subject: Reply | None = None,
    cancelled: c_bool | None = None,
) -> Reply:
    """Run one operation of the core, without the GIL. `src/compat/call.rs` lists them."""
    lent = [np.require(array, np.int64, ["C", "A"]) for array in arrays]
    inputs = (_Input * len(lent))(*(_Input(array.ctypes.data, array.size) for array in lent))
    reply = Reply(
        _library.batchring_compat_call(
            b'{"%s":%s}' % (name.encode(), encode(arguments)),
            inputs,
            len(lent),
            None if subject is None else subject.pointer,
            None if cancelled is None else ctypes.byref(cancelled),
        )
    )
    if reply.pointer.contents.has_failed:
        error = reply.value()
        raise _ERRORS.get(error["kind"], Error)(error["message"])
    return reply


def long_call(
    name: str, arguments: Mapping[str, object], *arrays: ArrayLike, subject: Reply | None = None
) -> Reply:
    """Like `call`, but on another thread, so that this one can take Ctrl-C and cancel it."""
    outcome: Future[Reply] = Future()
    cancelled = c_bool(False)

    def work() -> None:
        try:
            outcome.set_result(call(name, arguments, *arrays, subject=subject, cancelled=cancelled))
        except BaseException as error:
            outcome.set_exception(error)

    thread = threading.Thread(target=work, name="batchring.compat", daemon=True)
    try:
        thread.start()
        # The wait is in slices, because a signal that lands on another thread does not end it.
        while thread.is_alive():
            thread.join(0.1)
    finally:
        cancelled.value = True
    return outcome.result()


def cut(joined: NDArray[Any], sizes: Ints) -> list[NDArray[Any]]:
    """The rows that the core laid end to end."""
    return [joined[start:end] for start, end in pairwise(accumulate(sizes.tolist(), initial=0))]
