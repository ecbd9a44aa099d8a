"""The comparison of ranks' terms, at a loader's first batch and at its first after a move.

A collective would hang unless every process opened, moved and read the same loaders in the same
order. So a process only posts what it opens and where it starts to read, and never waits for
another beyond a grace. A rank that comes after the grace finds the difference itself, while the
others wait for its gradients.

Between starts a rank posts nothing, so one that has not moved looks like one that is late. The rank
that has moved tells them apart: it cannot take steps together with one that is late.
"""

from __future__ import annotations

import contextlib
import math
import os
import sys
import threading
import weakref
from collections import Counter, deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, Protocol

from ._board import Board, Start, Terms
from ._distributed import torch_distributed
from ._errors import SettingsError
from ._model_parallel import check_world_size
from ._replicas import ReplicaWatch

_GRACE_S = 5.0
# After this many steps with collectives between them, a rank that has not moved is not just late.
_JOINT_STEPS = 3
# A loader that takes this many batches without those steps is being read alone.
_WATCHED_BATCHES = 10_000
# The process that serves the store may have finished, which is no fault of this one's data.
_STORE_IS_GONE = (RuntimeError, OSError)
# Linux's PF_FORKNOEXEC, among the flags in /proc/self/stat.
_FORKED_WITHOUT_EXEC = 0x40


class Compared(Protocol):
    """What the comparison needs of a loader."""

    def _state(self) -> dict[str, Any]: ...

    def _terms(self) -> Terms: ...

    def _compare_terms(self, other: str) -> None: ...


@dataclass
class _Watch:
    """How far a loader has come since a start that some ranks did not share."""

    # The board's key for the ranks that share it.
    key: str
    # The move of the start before it, if all ranks are known to have read from there.
    last_move: str | None
    collectives: int
    step: int
    joint_steps: int = 0
    batches: int = 0


class Member:
    """One loader's part in the comparison."""

    def __init__(self, terms: Terms, world_size: int, is_size_given: bool, compares: bool) -> None:
        self.world_size, self._is_size_given, self._compares = world_size, is_size_given, compares
        self._replicas: ReplicaWatch | None = None
        self._begin_with(terms)
        if world_size > 1 and compares:
            with _changing() as process:
                process.members.append(self)

    def _begin_with(self, terms: Terms) -> None:
        self.terms = terms
        self.start: Start | None = None
        self._watch: _Watch | None = None
        self._origin: str | None = None
        self._shared_move: str | None = None
        self._is_checked = self._is_known_to_all = self._has_moved = self._has_returned = False
        self._had_company = True
        # Positions that it has been at, each with the number of collectives until then.
        self._visited: deque[tuple[int, str]] = deque(maxlen=64)

    def renew(self, terms: Terms) -> None:
        """Take the terms that the loader has after loading a state."""
        if terms.id != self.terms.id:
            with _changing():
                self._begin_with(terms)

    def visit(self, state: Mapping[str, Any]) -> None:
        """Note a position to which the loader may return, after it has been read alone."""
        if self.start and self._is_checked:
            self._visited.append((_collectives(), _position(state)))

    def move(self, before: Mapping[str, Any], after: Mapping[str, Any]) -> None:
        origin, position = _position(before), _position(after)
        if self._is_checked or position != origin:
            # What one rank does alone has no collective in it.
            self._has_returned = (_collectives(), position) in self._visited
        if self._is_checked:
            self._origin, self._has_moved, self._is_checked, self._watch = origin, True, False, None

    @property
    def checks_every_batch(self) -> bool:
        return bool(self._watch or (self._replicas and self._replicas.is_open))

    def leave(self) -> None:
        if self in _process.members:
            # Nothing is posted if all ranks have opened these terms: they can alarm nobody, and the
            # store may have gone by the end of a run.
            with _changing(posts=not self._is_known_to_all) as process:
                process.members.remove(self)
                process.past.add(self.terms[:2])

    def check(self, loader: Compared) -> None:
        """Raise if the loader's next batch is not its share of a step that all ranks agree on."""
        if self._watch:
            self._look_again(self._watch, loader)
        if not self._is_checked and (board := _find_board()):
            self._check_start(board, loader)
        if self._replicas:
            self._replicas.before_batch()

    def _check_start(self, board: Board, loader: Compared) -> None:
        if self.world_size != board.size and not self._is_size_given:
            raise SettingsError(
                "this loader was made before init_process_group, so it reads one share in "
                f"{self.world_size} of the stream, and there are {board.size} processes: make it "
                "later, or give rank and world_size"
            )
        if self.world_size == board.size:
            check_world_size(board.size)
        elif self._compares and not self._replicas:
            count_in = partial(_count_in, self.terms)
            self._replicas = ReplicaWatch(self.terms.rank, self.world_size, count_in)
        if self in _process.members:
            start = self._start_at(loader._terms())
            with contextlib.suppress(*_STORE_IS_GONE):
                self._meet(board, start, loader)
            _process.moves.add(start.move)
        self._is_checked = True
        if self.start:
            self.visit(loader._state())

    def _start_at(self, terms: Terms) -> Start:
        with _changing() as process:
            if self._origin is None:
                process.begun[terms.id] += 1
                self._origin = f"loader {process.begun[terms.id]}"
            self.start = start = Start(self._origin, terms)
            process.past.add(terms[:2])
        return start

    def _meet(self, board: Board, start: Start, loader: Compared) -> None:
        terms, ranks = start.terms, min(self.world_size, board.size)
        old_note = board.note(terms)
        # The count of a position that was started from before says nothing of this time.
        is_again = board.has_started(board.process, terms.position)
        key = start.move if is_again and self._has_moved else terms.position
        board.post_start(start)
        grace_s = _GRACE_S if self._had_company and not self._has_returned else 0
        have_started = board.wait_for_ranks(terms, key, ranks, old_note, grace_s)
        have_opened = have_started or board.count(terms.id) >= ranks
        self._is_known_to_all = have_opened and self.world_size == board.size
        if not have_opened:
            self._compare_streams(board, start, loader)
            self._check_share(board)
        # If this rank has stayed where it was, those that have not will look at it.
        if not have_started and start.origin != _position(loader._state()):
            note = board.note(terms)
            for other in _others(board, terms.id, key) + (note[1] if note != old_note else []):
                if other.origin == start.origin and other.move not in _process.moves:
                    _compare(board, start, other, loader)
        if not self._has_returned:
            self._had_company = have_started
            if not have_started:
                self._watch = _Watch(key, self._shared_move, _collectives(), terms.batch[0])
        is_first = start.move not in _process.moves if self._has_moved else not is_again
        self._shared_move = start.move if have_started and is_first else None

    def _compare_streams(self, board: Board, start: Start, loader: Compared) -> None:
        """Compare with what is read by processes that have never opened these terms."""
        id, known = start.terms.id, {id for id, _ in _process.opened()}
        starts = [it for near in board.neighbours() if id not in near.opened for it in near.starts]
        strangers = [it for it in starts + board.note(start.terms)[1] if it.terms.id not in known]
        if not strangers:
            return
        other = next((it for it in strangers if it.terms.data == start.terms.data), strangers[0])
        try:
            _compare(board, start, other, loader)
        except SettingsError as difference:
            if self.world_size == board.size:
                raise
            raise SettingsError(
                f"{difference}. If groups of processes are meant to differ, let all meet at a "
                "barrier once they have made their loaders, or set compare_ranks=False"
            ) from None

    def _check_share(self, board: Board) -> None:
        """A rank is missing. Raise if this one has more processes than its share."""
        id, rank = self.terms[:2]
        count = board.count(f"{id}/{rank}")
        if self.world_size <= board.size and count > math.ceil(board.size / self.world_size):
            raise SettingsError(
                f"{count} of the {board.size} processes are rank {rank} of {self.world_size}, so "
                "they get the same rows, and another rank's rows are never read: give each "
                "data-parallel replica its own rank, which counts over all machines"
            )

    def _look_again(self, watch: _Watch, loader: Compared) -> None:
        watch.batches += 1
        collectives = _collectives()
        if collectives != watch.collectives and (step := loader._state()["step"]) != watch.step:
            watch.collectives, watch.step = collectives, step
            watch.joint_steps += 1
        if watch.joint_steps >= _JOINT_STEPS and self.start and (board := _find_board()):
            with contextlib.suppress(*_STORE_IS_GONE):
                self._check_others_have_moved(board, self.start.terms, watch)
        elif watch.batches < _WATCHED_BATCHES:
            return
        self._watch = None

    def _check_others_have_moved(self, board: Board, terms: Terms, watch: _Watch) -> None:
        def elsewhere() -> list[Start]:
            others = _others(board, terms.id, watch.key)
            return [
                it
                for it in others
                if it.move == watch.last_move or not it.terms.is_at_batch_of(terms)
            ]

        self._had_company = board.count(watch.key) >= min(self.world_size, board.size)
        if self._had_company or not elsewhere():
            return
        # NCCL counts a collective when it is queued, and a late rank may not have joined it yet.
        if (cuda := sys.modules["torch"].cuda).is_initialized():
            cuda.synchronize()
        if others := elsewhere():
            raise SettingsError(
                "the ranks are at different positions, so rows are repeated and lost: this one, "
                f"rank {terms.rank}, went to step {terms.batch[0]} of epoch {terms.epoch}, and "
                f"{_JOINT_STEPS} steps later rank {others[0].terms.rank} has not. Load the same "
                "state on every rank, and call set_epoch, skip_steps and rewind on all of them "
                "alike; a loader that one process reads alone needs rank=0 and world_size=1"
            )


@dataclass
class _Process:
    # Reentrant, as the garbage collector may make a member leave while its thread holds the lock.
    lock: threading.RLock = field(default_factory=threading.RLock)
    members: list[Member] = field(default_factory=list)
    # The id and rank of loaders that were read or closed. A slower rank may yet open the same.
    past: set[tuple[str, int]] = field(default_factory=set)
    # The moves that its loaders have read on from. A slower rank may yet make the same.
    moves: set[str] = field(default_factory=set)
    # How many loaders of each id have begun to read.
    begun: Counter[str] = field(default_factory=Counter)
    # The keys under which it has counted a model's inputs. Two of its loaders may have the same.
    inputs: set[str] = field(default_factory=set)
    # What each process group's store has been told of `opened`.
    posted: weakref.WeakKeyDictionary[Any, set[tuple[str, int]]] = field(
        default_factory=weakref.WeakKeyDictionary
    )
    # A group from before a fork shares its store's connection with the parent.
    inherited: weakref.WeakSet[Any] = field(default_factory=weakref.WeakSet)

    def opened(self) -> set[tuple[str, int]]:
        return self.past | {member.terms[:2] for member in self.members[:]}


def _others(board: Board, id: str, key: str) -> list[Start]:
    """The latest starts, under the terms `id`, of the neighbours that `key` has not counted."""
    near = [it for it in board.neighbours() if it.starts and not board.has_started(it.process, key)]
    return [start for it in near for start in it.starts if start.terms.id == id]


def _compare(board: Board, start: Start, other: Start, loader: Compared) -> None:
    try:
        loader._compare_terms(other.terms.text)
    except SettingsError:
        board.leave_notes(start, other)
        raise


def _count_in(terms: Terms, inputs: str) -> int:
    """How many processes have given a model these `inputs` as this rank, this one included."""
    key = f"{terms.id}/{terms.rank}/{inputs}"
    with contextlib.suppress(*_STORE_IS_GONE):
        if key not in _process.inputs and (board := _find_board()):
            _process.inputs.add(key)
            return int(board.store.add(key, 1))
    return 1


def _position(state: Mapping[str, Any]) -> str:
    return " ".join(str(state[name]) for name in ("epoch", "step", "micro_step", "window", "row"))


def _collectives() -> int:
    """A number that grows with each collective of the default group, or 0 if it keeps none."""
    if distributed := torch_distributed():
        with contextlib.suppress(AttributeError, RuntimeError):
            return int(distributed.group.WORLD._get_sequence_number_for_group())
    return 0


def _find_board() -> Board | None:
    distributed = torch_distributed()
    if not distributed or distributed.group.WORLD in _process.inherited:
        return None
    return Board(distributed) if distributed.get_world_size() > 1 else None


@contextlib.contextmanager
def _changing(posts: bool = True) -> Iterator[_Process]:
    """This process's loaders, which are posted after the change if there is a store."""
    with _process.lock:
        yield _process
        with contextlib.suppress(*_STORE_IS_GONE):
            if posts and (board := _find_board()):
                opened, before = _process.opened(), _process.posted.get(board.group, set())
                _process.posted[board.group] = opened
                board.post(opened, before, [it.start for it in _process.members[:] if it.start])


def _forget_parent() -> None:
    global _process
    _process = _Process()
    if distributed := torch_distributed():
        _process.inherited.add(distributed.group.WORLD)


def _is_forked() -> bool:
    flags = Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[6]
    return bool(int(flags) & _FORKED_WITHOUT_EXEC)


_process = _Process()
os.register_at_fork(after_in_child=_forget_parent)
# A child that imports this package only after its fork has missed the hook.
if torch_distributed() and _is_forked():
    _forget_parent()
