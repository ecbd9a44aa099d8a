"""The number of a dataset's next pass, agreed between a process and its DataLoader workers.

Workers get copies of a dataset, so a plain counter would start at the same value in every epoch,
and `set_epoch` would never reach persistent workers. The count lives in a nameless file instead.
"""

import fcntl
import json
import multiprocessing
import os
import tempfile
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from multiprocessing.context import get_spawning_popen
from multiprocessing.reduction import DupFd
from typing import Any, NamedTuple

from torch.utils.data import get_worker_info

# A pass is forgotten when all its workers have joined it, which those that were killed never do.
_OPEN_PASSES = 64


class Start(NamedTuple):
    epoch: int
    skip: int


class Epochs:
    """The count. Each process but a worker has its own, so that ranks may share one dataset."""

    def __init__(self, start: Start, inherited: Any = None) -> None:
        self._start = start
        if inherited is None:
            with tempfile.TemporaryFile() as file:
                self._descriptor = os.dup(file.fileno())
        else:
            self._descriptor = inherited.detach()
        weakref.finalize(self, os.close, self._descriptor)

    def __reduce__(self) -> tuple[Any, ...]:
        with self._state() as state:
            start = Start(*state["next"])
        return Epochs, (start, None if get_spawning_popen() is None else DupFd(self._descriptor))

    def set(self, start: Start) -> None:
        with self._state() as state:
            state.update(next=start, open=[])

    def begin(self) -> Start:
        """Begin a pass, or join the one that another worker of the same loader has begun."""
        worker = get_worker_info()
        me, count = (0, 1) if worker is None else (worker.id, worker.num_workers)
        # torch draws one seed for a set of workers, and adds each one's number to it.
        team = None if worker is None else [worker.seed - me, count]
        with self._state() as state:
            passes = state["open"]
            found = next((it for it in passes if it["team"] == team and me in it["absent"]), None)
            if found is None:
                found = {"team": team, "start": state["next"], "absent": list(range(count))}
                passes.append(found)
                state["next"] = Start(found["start"][0] + 1, 0)
            found["absent"].remove(me)
            state["open"] = [it for it in passes if it["absent"]][-_OPEN_PASSES:]
        return Start(*found["start"])

    @contextmanager
    def _state(self) -> Iterator[dict[str, Any]]:
        parent = multiprocessing.parent_process() if get_worker_info() else None
        owner = str(os.getpid() if parent is None else parent.pid)
        # The kernel releases this lock if its holder dies.
        fcntl.lockf(self._descriptor, fcntl.LOCK_EX)
        try:
            size = os.fstat(self._descriptor).st_size
            owners = json.loads(os.pread(self._descriptor, size, 0) or "{}")
            state = owners.setdefault(owner, {"next": self._start, "open": []})
            yield state
            self._start = Start(*state["next"])
            os.pwrite(self._descriptor, json.dumps(owners).encode().ljust(size), 0)
        finally:
            fcntl.lockf(self._descriptor, fcntl.LOCK_UN)
