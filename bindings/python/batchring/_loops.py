"""The rule for a loop that stops at an epoch's last batch.

A reader reports an epoch's end after its last batch, and `islice(loader, len(loader))` stops
between the two. Once the program has counted the steps, a loop that takes all the batches since the
last end or move has ended the epoch, and the next loop begins another. Otherwise the next loop is
told of the end, because a program that reads in pieces or has loaded a state has no other way to
find it. A state that is saved once a loop has ended the epoch is at the start of the next.
"""

import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from ._batch import Batch
from ._errors import Error


class Loop:
    """Stands for one iterator over a loader. A loop runs for as long as this lives."""


# The calls of `next(loader)` are together one loop, which is told of every end.
NEXT = Loop()


@dataclass(slots=True)
class Loops:
    """The loops that have taken a batch since the loader's last move or end of epoch."""

    count: int = 0
    # The last of those loops, while it runs.
    last: Callable[[], Loop | None] = lambda: None
    # That loop again, once its batches need no more checks. A take looks at nothing else.
    unchecked: Callable[[], Loop | None] = lambda: None
    # Whether that loop took the epoch's first batch.
    began_epoch: bool = False
    # The epoch that `set_epoch` has named since the last batch, with the loader inside it.
    named_epoch: int | None = None
    # The epoch whose end `len` has passed, before any loop. `rewind` still means that epoch.
    passed_epoch: int | None = None
    # Whether the last thing that was taken is an end.
    has_found_end: bool = False

    def joined_by(self, loop: Loop, first: Batch) -> "Loops":
        began_epoch = first.step == first.micro_step == 0
        return Loops(self.count + 1, weakref.ref(loop), began_epoch=began_epoch)

    def is_one_over(self) -> bool:
        """Whether one loop has taken all those batches, and runs no more."""
        return self.count == 1 and not self.last()

    def have_ended(self, new: Loop, has_counted: bool) -> bool:
        """Whether the end of an epoch, which is the first thing that `new` finds, is theirs."""
        if self.count != 1 or new is NEXT:
            return False
        if self.began_epoch and not has_counted:
            raise Error(
                "the last loop took a whole epoch and stopped before its end, so this one may be "
                "meant to read the next epoch or to find that end. For the next epoch, call "
                "count_steps() before the first loop or set_epoch() before each; for the same one "
                "again, rewind(). To read an epoch in pieces, take them all from one iter(loader)"
            )
        return has_counted


class Count(NamedTuple):
    """The length of one epoch."""

    # None once a move may have changed the epoch's length.
    epoch: int | None
    steps: int
    batches: int

    def ends_at(self, state: dict[str, Any]) -> bool:
        return (state["epoch"], state["step"]) == (self.epoch, self.steps)
