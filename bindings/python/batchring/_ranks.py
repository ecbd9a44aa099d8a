"""The comparison of ranks' terms, through the store of torch.distributed's default group.

A loader's terms are all that its ranks must agree on, and their id is a digest of that.

A collective would hang unless every process opened the same loaders in the same order. So a
process only posts what it opens and reads, and never waits for another beyond a grace. A rank that
comes after the grace finds the difference itself, while the others wait for its gradients.

| Key            | Holds                                                                 |
|----------------|-----------------------------------------------------------------------|
| `ID/RANK`      | how many processes have opened these terms as this data-parallel rank |
| `ID`           | how many ranks have opened these terms                                |
| `ID/differs`   | a note: the other terms, from a process that found the two to differ  |
| `process/N`    | the ids that a process has opened, and the terms that it is reading   |
"""

from __future__ import annotations

import contextlib
import json
import os
import sys
import threading
import time
import uuid
import warnings
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from ._errors import SettingsError

_GRACE_S = 5.0
_LONGEST_PAUSE_S = 0.2
# A process looks at this many others on each side, so the store's load is linear in the world.
# If any two processes differ, two neighbours do.
_NEIGHBOURS = 8
# The process that serves the store may have finished, which is no fault of this one's data.
_STORE_IS_GONE = (RuntimeError, OSError)
# Linux's PF_FORKNOEXEC, among the flags in /proc/self/stat.
_FORKED_WITHOUT_EXEC = 0x40


class Terms(NamedTuple):
    id: str
    rank: int
    text: str

    @classmethod
    def parse(cls, text: str) -> Terms:
        fields = json.loads(text)
        return cls(fields["id"], fields["rank"], text)


class Member:
    """One loader's part in the comparison."""

    def __init__(self, terms: Terms, world_size: int, is_place_given: bool) -> None:
        self.terms, self.world_size, self._is_place_given = terms, world_size, is_place_given
        self.is_reading = self._is_checked = self._is_known_to_all = False
        if world_size > 1:
            with _changing() as process:
                process.members.append(self)

    def renew(self, terms: Terms) -> None:
        """Take the terms that the loader has after loading a state."""
        if terms != self.terms:
            with _changing():
                self.terms = terms
                self.is_reading = self._is_checked = self._is_known_to_all = False

    def leave(self) -> None:
        if self in _process.members:
            # Nothing is posted if all ranks have opened these terms: they can alarm nobody, and the
            # store may have gone by the end of a run.
            with _changing(posts=not self._is_known_to_all) as process:
                process.members.remove(self)
                process.past.add(self.terms[:2])

    def check(self, compare: Callable[[str], None], stacklevel: int) -> None:
        """Compare before the first batch. `compare` raises what differs from another's terms."""
        if self._is_checked or not (board := _Board.find()):
            return
        problem = None
        if self.world_size == 1 and not self._is_place_given:
            problem = (
                "this loader was made before init_process_group, and no launcher told it its rank, "
                f"so it reads the whole stream, not one share in {board.size}: make it later, "
                "or give rank and world_size"
            )
        elif self in _process.members and (other := self._find_other_terms(board)):
            try:
                compare(other)
            except SettingsError as difference:
                if self.world_size == board.size:
                    raise
                problem = f"unless its processes are meant to read different data, {difference}"
        self._is_checked = True
        if problem:
            warnings.warn(problem, RuntimeWarning, stacklevel=stacklevel + 1)

    def _find_other_terms(self, board: _Board) -> str | None:
        with _changing() as process:
            self.is_reading = True
            process.past.add(self.terms[:2])
        with contextlib.suppress(*_STORE_IS_GONE):
            if board.wait_for_ranks(self.terms, min(self.world_size, board.size)):
                self._is_known_to_all = self.world_size == board.size
                return None
            known = {id for id, _ in process.opened()}
            for other in board.terms_of_strangers(self.terms):
                if other.id not in known:
                    board.leave_notes(self.terms, other)
                    return other.text
        return None


@dataclass
class _Process:
    # Reentrant, as the garbage collector may make a member leave while its thread holds the lock.
    lock: threading.RLock = field(default_factory=threading.RLock)
    members: list[Member] = field(default_factory=list)
    # The id and rank of loaders that were read or closed. A slower rank may yet open the same.
    past: set[tuple[str, int]] = field(default_factory=set)
    # What each process group's store has been told of `opened`.
    posted: weakref.WeakKeyDictionary[Any, set[tuple[str, int]]] = field(
        default_factory=weakref.WeakKeyDictionary
    )
    # A group from before a fork shares its store's connection with the parent.
    inherited: weakref.WeakSet[Any] = field(default_factory=weakref.WeakSet)

    def opened(self) -> set[tuple[str, int]]:
        return self.past | {member.terms[:2] for member in self.members[:]}


class _Board:
    """Access to the store. A board is never kept, or it would outlast `destroy_process_group`."""

    def __init__(self, distributed: Any) -> None:
        self.group = distributed.group.WORLD
        self.process: int = distributed.get_rank()
        self.size: int = distributed.get_world_size()
        # torchrun keeps one store through its restarts.
        prefix = f"batchring/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}"
        store = distributed.distributed_c10d._get_default_store()
        self.store = distributed.PrefixStore(prefix, store)

    @classmethod
    def find(cls) -> _Board | None:
        distributed = _distributed()
        if not distributed or distributed.group.WORLD in _process.inherited:
            return None
        return cls(distributed) if distributed.get_world_size() > 1 else None

    def post(self, process: _Process) -> None:
        opened = process.opened()
        posted, process.posted[self.group] = process.posted.get(self.group, set()), opened
        record = {
            "opened": [id for id, _ in opened],
            "reading": [member.terms.text for member in process.members[:] if member.is_reading],
        }
        self.store.set(f"process/{self.process}", json.dumps(record))
        for id, rank in opened - posted:
            if self.store.add(f"{id}/{rank}", 1) == 1:
                self.store.add(id, 1)
        for id, rank in posted - opened:
            if self.store.add(f"{id}/{rank}", -1) == 0:
                self.store.add(id, -1)

    def wait_for_ranks(self, terms: Terms, ranks: int) -> bool:
        """Whether `ranks` ranks open these terms before a new note comes or the grace ends."""
        deadline, pause = time.monotonic() + _GRACE_S, 0.001
        old_note = self._read(f"{terms.id}/differs")
        while self.store.add(terms.id, 0) < ranks:
            if time.monotonic() > deadline or self._read(f"{terms.id}/differs") != old_note:
                return False
            time.sleep(pause := min(2 * pause, _LONGEST_PAUSE_S))
        return True

    def terms_of_strangers(self, terms: Terms) -> Iterator[Terms]:
        """What is being read by processes that have never opened `terms`."""
        near = range(self.process - _NEIGHBOURS, self.process + _NEIGHBOURS + 1)
        for number in sorted({number % self.size for number in near}):
            record = self._read(f"process/{number}")
            if record and terms.id not in record["opened"]:
                yield from map(Terms.parse, record["reading"])
        if note := self._read(f"{terms.id}/differs"):
            yield Terms.parse(note["terms"])

    def leave_notes(self, one: Terms, other: Terms) -> None:
        """Tell all readers of either terms, who may not be neighbours, or may look only later."""
        for reader, stranger in (one, other), (other, one):
            note = {"terms": stranger.text, "unique": uuid.uuid4().hex}
            self.store.set(f"{reader.id}/differs", json.dumps(note))

    def _read(self, key: str) -> Any:
        """The key's JSON, or None. The store's `get` alone would wait for a missing key."""
        return json.loads(self.store.get(key)) if self.store.check([key]) else None


@contextlib.contextmanager
def _changing(posts: bool = True) -> Iterator[_Process]:
    """This process's loaders, which are posted after the change if there is a store."""
    with _process.lock:
        yield _process
        with contextlib.suppress(*_STORE_IS_GONE):
            if posts and (board := _Board.find()):
                board.post(_process)


def _distributed() -> Any:
    """torch.distributed if it is up. This never imports torch."""
    module = sys.modules.get("torch.distributed")
    return module if module and module.is_available() and module.is_initialized() else None


def _forget_parent() -> None:
    global _process
    _process = _Process()
    if distributed := _distributed():
        _process.inherited.add(distributed.group.WORLD)


def _is_forked() -> bool:
    flags = Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[6]
    return bool(int(flags) & _FORKED_WITHOUT_EXEC)


_process = _Process()
os.register_at_fork(after_in_child=_forget_parent)
# A child that imports this package only after its fork has missed the hook.
if _distributed() and _is_forked():
    _forget_parent()
