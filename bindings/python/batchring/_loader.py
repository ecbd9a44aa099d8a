"""The loader: a thin wrapper around one reader of the C client."""

from __future__ import annotations

import copy
import ctypes
import itertools
import operator
import os
import sys
import threading
import warnings
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, BinaryIO, NoReturn

from . import _arrays, _cuda, _dataset, _native, _ranks, _read_ahead, _settings, _workers
from ._arrays import BOOKMARK
from ._batch import Batch
from ._board import Terms
from ._distributed import distributed_place
from ._errors import Error, SettingsError
from ._loops import NEXT, Count, Loop, Loops
from ._native import AGAIN, END_OF_EPOCH, OK

if TYPE_CHECKING:
    from typing_extensions import Self, Unpack

_loaders: weakref.WeakSet[Loader] = weakref.WeakSet()
_tickets = itertools.count(1)


class Loader:
    """Shuffled, packed batches of tokens, from a daemon that starts if none runs for this job.

        with Loader("data", tokenizer="builtin", seq_len=2048, micro_batch_size=8) as loader:
            for batch in loader:
                print(batch["input_ids"].shape)

    Each `for` loop gives one epoch, and a loop after a `break` goes on where that one stopped.
    A stream that limits have ended is read again by the next loop.
    Every rank makes the same loader, and gets its own share of each step.

    `data` holds text, conversations or token ids. It is a file, a folder, a glob, a URL (s3://,
    gs://, az://, https:// or hf://datasets/), a `datasets.Dataset`, or a list of these. An entry
    of the list may be a dict, such as {"path": "web", "weight": 0.7}.

    The usual settings, with their defaults (docs/settings.md has all of them):

        seq_len              Tokens in a row. Required.
        micro_batch_size     Rows in a batch. Required.
        tokenizer            A hub name, a folder, a file, an object of transformers or tiktoken, or
                             "builtin" for bytes. Required unless the data is token ids.
        global_batch_size    Rows in an optimizer step, over all ranks. By default, one batch each.
                             [[0, 256], [1000, 512]] raises it at step 1000.
        text_key=None        The field of a record that holds its text, if not "text".
        packing="best-fit"   Or "concat", "pad" or "crop".
        shuffle=True         Whether to shuffle documents and rows.
        seed=0               The seed of the order. It must be the same on every rank.
        repeat=False         True makes the stream endless.
        max_passes=None      Stop each source after this many passes. `max_tokens` is alike.
        on_error="fail"      Or "skip", which counts a bad record and leaves it out.
        device=None          None gives NumPy arrays. "cpu" or "cuda" gives torch tensors.
        state=None           A `state_dict()` to go on from. With `replan=True`, its job may differ.

    It raises `SettingsError` for a wrong setting, and `DataError` for data that cannot be read.
    """

    def __init__(self, data: _settings.Data, **settings: Unpack[_settings.Settings]) -> None:
        copies: list[BinaryIO] = []
        self._close_copies = weakref.finalize(self, _dataset.close, copies)
        data = _dataset.resolve(data, not settings.get("shuffle", True), copies)
        self._open(None, {"data": data, **settings})

    @classmethod
    def from_job(cls, path: _settings.Path, **settings: Unpack[_settings.Settings]) -> Self:
        """A loader for a TOML job file. `settings` override the file's, but `exclude` adds."""
        given: dict[str, Any] = {**settings, "job_file": path}
        if "data" in given and "shuffle" not in given:
            # A Dataset is resolved here, in a way that depends on `shuffle`.
            given["shuffle"] = _native.read_job_file(path).get("shuffle", True)
        return cls(given.pop("data", None), **given)

    @classmethod
    def attach(cls, socket: _settings.Path, **settings: Unpack[_settings.ReaderSettings]) -> Self:
        """Join a daemon started with `batchring serve`, at its path or "@name"."""
        loader = cls.__new__(cls)
        loader._close_copies = weakref.finalize(loader, _dataset.close, [])
        loader._open(os.fsencode(socket), settings)
        return loader

    def _open(self, socket: bytes | None, settings: Mapping[str, object]) -> None:
        device = str(settings.get("device"))
        on_gpu = device.startswith("cuda")
        torch = _arrays.import_torch(device) if on_gpu or device == "cpu" else None
        if on_gpu:
            settings = {**settings, "device": _cuda.start_cuda(torch, device)}
        if (state := settings.get("state")) is not None:
            settings = {**settings, "state": _settings.state_text(state)}
        request = (socket, _settings.encode(settings), *distributed_place())
        address, _ = _native.finish(lambda task: _native.begin_open(*request, task))
        self._reader = ctypes.c_void_p(address)
        self._close_reader = weakref.finalize(self, _close, self._reader)
        # At exit another thread may still wait in the reader, and the system closes it anyway.
        self._close_reader.atexit = False
        # Reentrant, so that a signal handler can save the state while its thread waits for a batch.
        self._lock = threading.RLock()
        self._loops = Loops()
        self._count: Count | None = None
        self._has_loaded = settings.get("state") is not None
        self._final: dict[str, dict[str, Any]] = {}
        form = _native.read_json(_native.describe, self._reader)
        view = _arrays.View(form)
        self._view, self._words = view.buffer, view.words
        self._bookmark_number, self._bookmark = -1, b""
        self._gpu: int | None = form["gpu"]
        form["settings"] |= {"packing": form["packing"], **form["of_job"]}
        self._reader_settings: Mapping[str, Any] = form["settings"]
        self._tokenizer: Mapping[str, Any] = form["tokenizer"]
        self._is_endless: bool = form["is_endless"]
        self._has_limits: bool = form["has_limits"]
        # Whether the position was set, and not reached by reading. A trainer clears it.
        self._is_moved = self._has_loaded
        self._ahead = _cuda.Ahead(form, torch, self._reader) if on_gpu else None
        if on_gpu:
            self._current_stream = _cuda.stream_getter(torch, form["gpu"])
        else:
            self._current_stream = partial(_cuda.stream_for_pinned, form["gpu"])
            self._make_batch = _arrays.host_maker(form, view, torch)
        _loaders.add(self)
        terms, world_size = self._terms(), self._reader_settings["world_size"]
        is_size_given = settings.get("world_size") is not None
        compares = self._reader_settings["compare_ranks"]
        self._member = _ranks.Member(terms, world_size, is_size_given, compares)
        self._leave_ranks = weakref.finalize(self, self._member.leave)
        self._leave_ranks.atexit = False
        if not is_size_given:
            _workers.check_rank_is_known(world_size)
        self._warn(stacklevel=4)

    def __iter__(self) -> Iterator[Batch]:
        """The batches up to the end of this epoch."""
        # Unlike a generator, this holds no batch and survives a Timeout or a KeyboardInterrupt.
        return iter(partial(self._next, Loop()), None)

    def __next__(self) -> Batch:
        """The next batch. An epoch's end raises `StopIteration` once; the next epoch follows."""
        if (batch := self._next(NEXT, stacklevel=3)) is None:
            raise StopIteration
        return batch

    def _next(self, loop: Loop, stacklevel: int = 2) -> Batch | None:
        """A batch, or None for an epoch's end."""
        if is_new := self._loops.unchecked() is not loop:
            is_new = self._check_take(loop)
        # A call into the driver may block, so only a reader without a GPU keeps the GIL.
        may_wait, stream = (0, 0) if self._gpu is None else (1, self._current_stream())
        ticket, ahead = next(_tickets), self._ahead
        try:
            while True:
                with self._lock:
                    take = _native.next_waiting if may_wait else _native.next_ready
                    status = take(self._reader, may_wait, stream, ticket, self._view)
                    if status == OK:
                        batch = ahead.hand_out(stream) if ahead else self._make_batch()
                        if self._words[BOOKMARK] != self._bookmark_number:
                            self._bookmark = _native.read_text(_native.bookmark, self._reader)
                            self._bookmark_number = self._words[BOOKMARK]
                        batch._bookmark = self._bookmark
                        if is_new:
                            self._loops = self._loops.joined_by(loop, batch)
                        self._loops.named_epoch = None
                        return batch
                    if status == END_OF_EPOCH:
                        loops = self._loops
                        has_ended = is_new and loops.have_ended(loop, self._count is not None)
                        self._loops = Loops(has_found_end=True)
                        is_again = has_ended or (loops.has_found_end and loop is not NEXT)
                        if is_again and self._stays_at_end():
                            self.rewind()
                            has_ended = True
                        if not has_ended:
                            return None
                        if loops.named_epoch is not None:
                            self.set_epoch(loops.named_epoch)
                        continue
                    if status != AGAIN:
                        self._check(status)
                    # A warning gives AGAIN until it is fetched, so making batches only delays it.
                    if not (ahead and ahead.make(stream)):
                        self._warn(stacklevel + 1)
                may_wait = 1
        except BaseException:
            # A signal handler may raise anywhere above, also when the reader has moved on.
            with self._lock:
                _native.take_back(self._reader, ticket)
            raise

    def _stays_at_end(self) -> bool:
        """After an epoch's end: whether limits have made it the stream's, so that none follows."""
        return self._has_limits and self._state()["step"] > 0

    def _check_take(self, loop: Loop) -> bool:
        """Raise if the next batch would be wrong for its taker. Returns whether the loop is new."""
        loops, member = self._loops, self._member
        if is_new := loops.last() is not loop:
            _read_ahead.check_callers()
            _workers.check_twins(member.terms, self._reader_settings["cp_rank"])
        member.check(self)
        if not is_new and not member.checks_every_batch:
            loops.unchecked = loops.last
        return is_new

    def _warn(self, stacklevel: int) -> None:
        while warning := _native.read_json(_native.warning, self._reader):
            warnings.warn(warning, RuntimeWarning, stacklevel=stacklevel)

    def state_dict(self) -> dict[str, Any]:
        """The position after the last batch returned, as plain JSON values. It needs no daemon."""
        with self._lock:
            state = self._state()
            if self._reader and self._has_ended_epoch(state):
                # The next loop would pass the end, and so must the first loop after a resume.
                named = self._loops.named_epoch
                at = partial(_native.state_at, state["epoch"] + 1 if named is None else named)
                return dict(_native.read_json(at, self._reader))
            return state

    def _state(self) -> dict[str, Any]:
        """Where the reader is, which may be before the end of an epoch that a loop has ended."""
        state = self._report("state_save")
        self._member.visit(state)
        return state

    def _has_ended_epoch(self, state: dict[str, Any]) -> bool:
        """Whether a loop that is over has counted its way to the end of an epoch, not the last."""
        if not (self._count and self._loops.is_one_over()) or self._has_limits:
            return False
        if self._count.epoch == state["epoch"]:
            return self._count.ends_at(state)
        # A program may keep the length of an earlier epoch, and then only the ring can tell.
        is_at_end = ctypes.c_bool()
        self._call(_native.is_at_end, ctypes.byref(is_at_end))
        return is_at_end.value

    def load_state_dict(self, state: Mapping[str, Any], *, replan: bool = False) -> None:
        """Go on from a saved state, or raise `StateError` and change nothing.

        With `replan`, the state may be of a job with other weights, sources or `seq_len`. Each
        source goes on where it was, and no token is lost or repeated.
        """
        self._move(_native.state_load, _settings.state_text(state).encode(), bool(replan))
        self._has_loaded = True
        self._forget_count()
        self._member.renew(self._terms())
        self._warn(stacklevel=3)

    def set_epoch(self, epoch: int) -> None:
        """Go to the start of `epoch`, unless the loader is inside it."""
        with self._lock:
            loops, state = self._loops, self._state()
            is_inside = state["epoch"] == epoch
            # A program may name the epoch before every step, which the ranks need not compare.
            is_idle = is_inside and state["step"] > 0
            self._move(_native.set_epoch, _whole_number("epoch", epoch), is_idle=is_idle)
            if not is_inside:
                self._forget_count()
            elif loops.count:
                # Only the next take shows whether a loop has ended this epoch.
                self._loops = replace(loops, named_epoch=epoch, unchecked=lambda: None)

    def rewind(self) -> None:
        """Go to the start of this epoch."""
        with self._lock:
            if self._loops.passed_epoch is not None:
                self.set_epoch(self._loops.passed_epoch)
            self._move(_native.rewind)
            self._forget_count()

    def reset(self) -> None:
        """Go to the start of epoch 0, so that every evaluation sees the same batches."""
        self._move(_native.reset)
        self._forget_count()
        self._has_loaded = False

    def skip_steps(self, steps: int) -> None:
        """Pass over optimizer steps, counting one that is begun. It stops at an epoch's end."""
        self._move(_native.skip_steps, _whole_number("steps", steps), is_idle=steps == 0)

    def count_steps(self) -> int:
        """The optimizer steps in this epoch. It tokenizes the whole epoch, and makes `len` work."""
        self._pass_end()
        return self._counted(again=True).steps

    def __len__(self) -> int:
        """This rank's batches in the epoch that the running loop gives, or else the next loop.

        It needs one `count_steps()`, and from then on counts each epoch in which it is asked.
        """
        if self._count is None:
            raise TypeError("the length is not known until count_steps() has read the data")
        return (self._counted() if self._reader else self._count).batches

    def _counted(self, again: bool = False) -> Count:
        def begin(task: object) -> int:
            self._call(_native.begin_count, task)
            return OK

        epoch = self._state()["epoch"]
        if again or not self._count or self._count.epoch != epoch:
            self._count = Count(epoch, *_native.finish(begin))
        return self._counted() if self._pass_end() else self._count

    def _forget_count(self) -> None:
        """A move may bring a state's replan or leave it behind, and then `len` counts again."""
        if self._count and self._has_loaded:
            self._count = self._count._replace(epoch=None)

    def _pass_end(self) -> bool:
        """Go to where the next loop begins, if one that is over has ended the counted epoch."""
        with self._lock:
            loops, state = self._loops, self._state()
            if not (loops.is_one_over() and self._count and self._count.ends_at(state)):
                return False
            self._next(NEXT)
            if loops.named_epoch is None:
                self._loops.passed_epoch = state["epoch"]
            else:
                self.set_epoch(loops.named_epoch)
            return True

    def check_ranks(self, gather: Callable[[str], Iterable[str]]) -> None:
        """Raise `SettingsError` on every rank if they differ in data, settings or position.

        Every rank must call it. `gather` takes this rank's string and returns those of all, as
        mpi4py's `comm.allgather` does. Under torch.distributed the first batch does this check.
        """
        for terms in gather(self._terms().text):
            self._compare_terms(terms)

    def _terms(self) -> Terms:
        text = ctypes.c_char_p()
        with self._lock:
            self._call(_native.terms, ctypes.byref(text))
            return Terms.parse((text.value or b"").decode())

    def _compare_terms(self, other: str) -> None:
        if not isinstance(other, str):
            raise SettingsError(f"gather must return every rank's string, and gave {other!r}")
        self._call(_native.terms_compare, other.encode())

    def __bool__(self) -> bool:
        return True

    def stats(self) -> dict[str, Any]:
        """What was delivered, and what was cut, dropped or skipped. It needs no daemon."""
        return self._report("stats")

    @property
    def fingerprint(self) -> str:
        """A digest of the files' names and sizes, the tokenizer, and the settings of the rows."""
        return str(self.stats()["fingerprint"])

    @property
    def sources(self) -> list[str]:
        """The sources' names, in the order that the field `source_ids` counts them."""
        return [source["name"] for source in self.stats()["sources"]]

    @property
    def vocab_size(self) -> int:
        """One more than the tokenizer's highest id, or 0 for token ids with no tokenizer."""
        return int(self.stats()["vocab_size"])

    def close(self) -> None:
        """Leave the daemon. Arrays stay valid, and `state_dict` and `stats` keep working."""
        with self._lock:
            try:
                self._final = {"state_save": self.state_dict(), "stats": self.stats()}
            finally:
                if self._ahead:
                    self._ahead.clear()
                self._close_reader()
                self._close_copies()
                self._leave_ranks()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object, _is_python_ending: Any = sys.is_finalizing) -> None:
        # A generator may leave its `with` when Python has emptied its modules, this one too.
        if not _is_python_ending():
            self.close()

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "a Loader cannot be pickled or copied: make one in each process, "
            "and pass state_dict() to carry its position over"
        )

    def _report(self, name: str) -> dict[str, Any]:
        with self._lock:
            if name in self._final:
                return copy.deepcopy(self._final[name])
            return dict(_native.read_json(getattr(_native, name), self._reader))

    def _call(self, function: Callable[..., int], *arguments: object) -> None:
        with self._lock:
            while (status := function(self._reader, *arguments)) == AGAIN:
                pass
            self._check(status)

    def _move(
        self, function: Callable[..., int], *arguments: object, is_idle: bool = False
    ) -> None:
        with self._lock:
            before = self._state() if self._member.start and not is_idle else None
            self._call(function, *arguments)
            self._loops = Loops()
            self._is_moved = True
            if before:
                self._member.move(before, self._report("state_save"))

    def _check(self, status: int) -> None:
        if status != OK and not self._reader:
            raise Error("this loader is closed")
        _native.check(status)


def _close(reader: ctypes.c_void_p) -> None:
    """Later calls pass NULL, which the library refuses."""
    address, reader.value = reader.value, None
    _native.close(address)


def _whole_number(name: str, value: int) -> int:
    """ctypes would wrap a number that does not fit."""
    if not 0 <= operator.index(value) < 2**64:
        raise SettingsError(f"{name} must be a whole number from 0, not {value}")
    return operator.index(value)


def _renew_locks() -> None:
    """A lock that another thread held at a fork would stay held for ever in the child."""
    for loader in _loaders:
        loader._lock = threading.RLock()


os.register_at_fork(after_in_child=_renew_locks)
