"""What the processes of a run tell each other, in the store of torch.distributed's default group.

A loader's terms are all that its ranks must agree on. `ID` is a digest of them without the
position. `AT` is a digest of the position, either alone or with the position that was left for it.

| Key               | Holds                                                                  |
|-------------------|------------------------------------------------------------------------|
| `ID/RANK`         | how many processes have opened these terms as this data-parallel rank  |
| `ID/RANK/INPUTS`  | how many of those have given a model inputs with this digest           |
| `ID`              | how many ranks have opened these terms                                 |
| `ID/AT/RANK`      | how often this rank has started to read at this position               |
| `ID/AT`           | how many ranks have started there                                      |
| `ID/AT/process/N` | nothing: it is there if this process has started there                 |
| `ID/differs`      | a note: two starts, from a process that found them to differ           |
| `process/N`       | the ids that a process has opened, and each open loader's latest start |
"""

from __future__ import annotations

import hashlib
import json
import os
import time
import uuid
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

_LONGEST_PAUSE_S = 0.2
# A process looks at this many others on each side, so the store's load is linear in the world.
# If any two processes differ, two neighbours do.
_NEIGHBOURS = 8


class Terms(NamedTuple):
    id: str
    rank: int
    data: str
    # The key `ID/AT`.
    position: str
    epoch: int
    # The step, and the batch in it.
    batch: tuple[int, int]
    text: str

    @classmethod
    def parse(cls, text: str) -> Terms:
        fields = json.loads(text)
        id, at, data = fields["id"], fields["position"], fields["fingerprint"]["data"]
        position = f"{id}/{hashlib.sha256(json.dumps(at).encode()).hexdigest()[:32]}"
        batch = at["step"], at["micro_step"]
        return cls(id, fields["rank"], data, position, at["epoch"], batch, text)

    def is_at_batch_of(self, other: Terms) -> bool:
        # Under `repeat`, a rank that has skipped steps learns its epoch only with its next batch.
        return self.batch == other.batch and (self.epoch == other.epoch or self.batch[0] > 0)


class Start(NamedTuple):
    """A loader's first batch, or its first after a move."""

    # Where it was before it moved, or else which of its process's loaders of these terms it is.
    origin: str
    terms: Terms

    @property
    def move(self) -> str:
        """The key `ID/AT`, with the origin."""
        return f"{self.terms.position} from {self.origin}"


class Record(NamedTuple):
    """What one process has posted."""

    process: int
    opened: list[str]
    starts: list[Start]


class Board:
    """Access to the store. A board is never kept, or it would outlast `destroy_process_group`."""

    def __init__(self, distributed: Any) -> None:
        self.group = distributed.group.WORLD
        self.process: int = distributed.get_rank()
        self.size: int = distributed.get_world_size()
        # torchrun keeps one store through its restarts.
        prefix = f"batchring/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}"
        store = distributed.distributed_c10d._get_default_store()
        self.store = distributed.PrefixStore(prefix, store)

    def post(
        self, opened: set[tuple[str, int]], before: set[tuple[str, int]], starts: list[Start]
    ) -> None:
        """`opened` has the id and rank of this process's loaders, and `before` had them last."""
        record = {"opened": [id for id, _ in opened], "starts": _plain(starts)}
        self.store.set(f"process/{self.process}", json.dumps(record))
        for id, rank in opened - before:
            self._count_in(id, rank)
        for id, rank in before - opened:
            if self.store.add(f"{id}/{rank}", -1) == 0:
                self.store.add(id, -1)

    def post_start(self, start: Start) -> None:
        for key in start.move, start.terms.position:
            self.store.set(f"{key}/process/{self.process}", "started")
            self._count_in(key, start.terms.rank)

    def has_started(self, process: int, key: str) -> bool:
        return bool(self.store.check([f"{key}/process/{process}"]))

    def count(self, key: str) -> int:
        return int(self.store.add(key, 0))

    def wait_for_ranks(
        self, terms: Terms, key: str, ranks: int, old_note: Any, grace_s: float
    ) -> bool:
        """Whether `key` counts `ranks` ranks before a note comes or the grace ends."""
        deadline, pause = time.monotonic() + grace_s, 0.001
        while self.count(key) < ranks:
            if time.monotonic() >= deadline or self.note(terms) != old_note:
                return False
            time.sleep(pause := min(2 * pause, _LONGEST_PAUSE_S))
        return True

    def neighbours(self) -> list[Record]:
        near = range(self.process - _NEIGHBOURS, self.process + _NEIGHBOURS + 1)
        return list(self._records(sorted({number % self.size for number in near} - {self.process})))

    def _records(self, processes: Iterable[int]) -> Iterator[Record]:
        for number in processes:
            record = self._read(f"process/{number}") or {"opened": [], "starts": []}
            yield Record(number, record["opened"], _parse(record["starts"]))

    def note(self, terms: Terms) -> tuple[str, list[Start]]:
        """What makes the last note on these terms unique, and the starts that it names."""
        unique, starts = self._read(f"{terms.id}/differs") or ("", [])
        return unique, _parse(starts)

    def leave_notes(self, *starts: Start) -> None:
        """Tell all readers of these starts, who may not be neighbours, or may look only later."""
        for id in {start.terms.id for start in starts}:
            self.store.set(f"{id}/differs", json.dumps([uuid.uuid4().hex, _plain(starts)]))

    def _count_in(self, key: str, rank: int) -> None:
        if self.store.add(f"{key}/{rank}", 1) == 1:
            self.store.add(key, 1)

    def _read(self, key: str) -> Any:
        """The key's JSON, or None. The store's `get` alone would wait for a missing key."""
        return json.loads(self.store.get(key)) if self.store.check([key]) else None


def _plain(starts: Iterable[Start]) -> list[list[str]]:
    return [[start.origin, start.terms.text] for start in starts]


def _parse(starts: list[list[str]]) -> list[Start]:
    return [Start(origin, Terms.parse(text)) for origin, text in starts]
