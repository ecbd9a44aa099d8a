"""What tells a loop that has finished its epoch from one that has only paused.

A reader reports the end of an epoch after its last batch, and `islice(loader, len(loader))` stops
between the two. The next loop would then get that end and no batch. That is right for a program
that reads in pieces until one comes out short, and after a state is loaded. So the end is skipped
only if a single loop took all the batches, and `len` has been asked since the last batch.
"""

import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple


class Loop:
    """Stands for one iterator over a loader, and lives as long as that does."""


@dataclass
class Loops:
    """The loops that have read since the loader's last move or end of epoch."""

    count: int = 0
    # The last of those loops, while its iterator lives.
    last: Callable[[], Loop | None] = lambda: None
    # Whether `len` was asked inside the only loop, at the epoch's last batch.
    is_finished: bool = False
    # The epoch whose end `len` has skipped, until a loop begins. `rewind` still means that epoch.
    passed_epoch: int | None = None

    def add(self, loop: Loop) -> None:
        self.count, self.last, self.passed_epoch = self.count + 1, weakref.ref(loop), None


class Count(NamedTuple):
    """The length of one epoch."""

    state: dict[str, Any]
    steps: int
    batches: int

    def covers(self, state: dict[str, Any]) -> bool:
        return all(state[key] == self.state[key] for key in ("epoch", "fingerprint"))

    def ends_at(self, state: dict[str, Any]) -> bool:
        return self.covers(state) and state["step"] == self.steps
