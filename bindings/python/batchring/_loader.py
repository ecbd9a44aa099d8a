"""The loader: a thin wrapper around one reader of the C client."""

from __future__ import annotations

import copy
import ctypes
import itertools
import json
import operator
import os
import sys
import threading
import warnings
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, NoReturn

from . import _arrays, _native, _settings
from ._arrays import VIEW
from ._batch import Batch
from ._errors import Error, GpuError, SettingsError, StateError
from ._native import AGAIN, END_OF_EPOCH, OK

if TYPE_CHECKING:
    from typing_extensions import Self, Unpack

_loaders: weakref.WeakSet[Loader] = weakref.WeakSet()
_tickets = itertools.count(1)


class Loader:
    """Batches of a job, from its daemon, which is started if it does not run.

    `data` is a JSON Lines file, a folder, a glob, or a list of them. `tokenizer`, `seq_len` and
    `micro_batch_size` are required; docs/settings.md has the rest. Each `for` loop gives one
    epoch, and a loop after a `break` goes on where that one stopped.
    """

    def __init__(self, data: _settings.Data, **settings: Unpack[_settings.Settings]) -> None:
        self._open(None, {"data": data, **settings})

    @classmethod
    def attach(cls, socket: _settings.Path, **settings: Unpack[_settings.ReaderSettings]) -> Self:
        """Join a daemon started with `batchring serve`, at its path or "@name"."""
        loader = cls.__new__(cls)
        loader._open(os.fsencode(socket), settings)
        return loader

    def _open(self, socket: bytes | None, settings: Mapping[str, object]) -> None:
        device = str(settings.get("device"))
        on_gpu = device.startswith("cuda")
        torch = _arrays.import_torch(device) if on_gpu or device == "cpu" else None
        if on_gpu:
            settings = {**settings, "device": _arrays.start_cuda(torch, device)}
        request = (socket, _settings.encode(settings), *_settings.distributed_place())
        address, _ = _native.finish(lambda task: _native.begin_open(*request, task))
        self._reader = ctypes.c_void_p(address)
        self._close_reader = weakref.finalize(self, _close, self._reader)
        # At exit another thread may still wait in the reader, and the system closes it anyway.
        self._close_reader.atexit = False
        # Reentrant, so that a signal handler can save the state while its thread waits for a batch.
        self._lock = threading.RLock()
        self._view = ctypes.create_string_buffer(VIEW.size)
        self._length: int | None = None
        self._final: dict[str, dict[str, Any]] = {}
        form = _native.read_json(_native.describe, self._reader)
        self._gpu: int | None = form["gpu"]
        self._reader_settings: Mapping[str, Any] = form["settings"]
        self._is_on_gpu = on_gpu
        if on_gpu:
            self._make_batch = _arrays.device_maker(form, torch, self._reader)
        else:
            self._make_batch = _arrays.host_maker(form, torch)
        _loaders.add(self)
        self._warn(stacklevel=4)

    def __iter__(self) -> Iterator[Batch]:
        # Unlike a generator, this holds no batch and survives a Timeout or a KeyboardInterrupt.
        return iter(self._next, None)

    def _next(self) -> Batch | None:
        # A call into the driver may block, so only a reader without a GPU keeps the GIL.
        may_wait, stream = (0, 0) if self._gpu is None else (1, self._current_stream())
        ticket = next(_tickets)
        try:
            while True:
                with self._lock:
                    take = _native.next_waiting if may_wait else _native.next_ready
                    status = take(self._reader, may_wait, stream, ticket, self._view)
                    if status == OK:
                        return self._make_batch(VIEW.unpack(self._view))
                    if status == END_OF_EPOCH:
                        return None
                    if status != AGAIN:
                        self._check(status)
                    self._warn(stacklevel=3)
                may_wait = 1
        except BaseException:
            # A signal handler may raise anywhere above, also when the reader has moved on.
            with self._lock:
                _native.take_back(self._reader, ticket)
            raise

    def _current_stream(self) -> int:
        """The stream that the batch about to be taken will be used on."""
        torch = sys.modules.get("torch")
        if not (torch and torch.cuda.is_initialized()):
            return 0
        if not self._is_on_gpu and torch.cuda.current_device() != self._gpu:
            raise GpuError(
                f"this loader was pinned for cuda:{self._gpu}, and cannot see copies to another "
                "GPU end: call torch.cuda.set_device before making it"
            )
        return int(torch.cuda.current_stream(self._gpu).cuda_stream)

    def _warn(self, stacklevel: int) -> None:
        while warning := _native.read_json(_native.warning, self._reader):
            warnings.warn(warning, RuntimeWarning, stacklevel=stacklevel)

    def state_dict(self) -> dict[str, Any]:
        """The place after the last batch returned, as plain JSON values. It needs no daemon."""
        return self._report("state_save")

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from a saved state, or raise `StateError` and change nothing."""
        try:
            text = json.dumps(state, default=_settings.plain)
        except (TypeError, ValueError) as cause:
            raise StateError(f"this is not a state that batchring saved: {cause}") from None
        self._call(_native.state_load, text.encode())

    def set_epoch(self, epoch: int) -> None:
        """Go to the start of `epoch`, unless the loader is inside it."""
        self._call(_native.set_epoch, _count("epoch", epoch))

    def rewind(self) -> None:
        """Go to the start of this epoch."""
        self._call(_native.rewind)

    def skip_steps(self, steps: int) -> None:
        """Pass over optimizer steps, counting one that is begun. It stops at an epoch's end."""
        self._call(_native.skip_steps, _count("steps", steps))

    def count_steps(self) -> int:
        """The optimizer steps in this epoch. It tokenizes the whole epoch, and makes `len` work."""

        def begin(task: object) -> int:
            self._call(_native.begin_count, task)
            return OK

        steps, self._length = _native.finish(begin)
        return steps

    def __len__(self) -> int:
        """This rank's batches in the epoch that was last counted."""
        if self._length is None:
            raise TypeError("the length is not known until count_steps() has read the data")
        return self._length

    def __bool__(self) -> bool:
        return True

    def stats(self) -> dict[str, Any]:
        """What was delivered, and what was cut, dropped or skipped. It needs no daemon."""
        return self._report("stats")

    @property
    def fingerprint(self) -> str:
        """Equal for two loaders if their data, tokenizer and settings give the same rows."""
        return str(self.stats()["fingerprint"])

    @property
    def vocab_size(self) -> int:
        """One more than the tokenizer's highest id."""
        return int(self.stats()["vocab_size"])

    def close(self) -> None:
        """Leave the daemon. Arrays stay valid, and `state_dict` and `stats` keep working."""
        with self._lock:
            try:
                self._final = {name: self._report(name) for name in ("state_save", "stats")}
            finally:
                self._close_reader()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "a Loader cannot be pickled or copied: make one in each process, "
            "and pass state_dict() to carry its place over"
        )

    def _report(self, name: str) -> dict[str, Any]:
        with self._lock:
            if name in self._final:
                return copy.deepcopy(self._final[name])
            return dict(_native.read_json(getattr(_native, name), self._reader))

    def _call(self, function: Callable[..., int], *arguments: object) -> None:
        with self._lock:
            self._check(function(self._reader, *arguments))

    def _check(self, status: int) -> None:
        if status != OK and not self._reader:
            raise Error("this loader is closed")
        _native.check(status)


def _close(reader: ctypes.c_void_p) -> None:
    """Later calls pass NULL, which the library refuses."""
    address, reader.value = reader.value, None
    _native.close(address)


def _count(name: str, value: int) -> int:
    """ctypes would wrap a number that does not fit."""
    if not 0 <= operator.index(value) < 2**64:
        raise SettingsError(f"{name} must be a whole number from 0, not {value}")
    return operator.index(value)


def _renew_locks() -> None:
    """A lock that another thread held at a fork would stay held for ever in the child."""
    for loader in _loaders:
        loader._lock = threading.RLock()


os.register_at_fork(after_in_child=_renew_locks)
