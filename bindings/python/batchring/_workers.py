"""Refuses loaders in DataLoader workers that would give the same rows as other workers.

A worker cannot tell alone: its siblings may have files or ranks of their own. So each binds an
abstract socket named for what it reads, and then looks for the same name among the others. Of two
that read the same, at least the later one finds the other. The kernel frees the names.
"""

import contextlib
import hashlib
import multiprocessing
import os
import socket
import sys
from typing import Any

from ._board import Terms
from ._errors import SettingsError

# The name and the bound socket of each process and worker. Only the first loader that a worker
# reads gets one, which stays after that loader closes: a sibling may start late, and in a later
# epoch may rightly take over this worker's files.
_names: dict[tuple[int, int], tuple[str, socket.socket]] = {}


def check_rank_is_known(world_size: int) -> None:
    """For a loader that was given no `world_size`, and has found this one."""
    if not _worker() or multiprocessing.get_start_method() == "fork" or "WORLD_SIZE" in os.environ:
        return
    # The variables of srun or mpirun count its tasks, and not the processes that a task starts.
    is_childs_child = ":" in multiprocessing.current_process().name
    if world_size == 1 or is_childs_child:
        raise SettingsError(
            "this loader is in a DataLoader worker that was spawned, where torch.distributed "
            "cannot tell it its rank, so all ranks could read the same rows: give rank and "
            "world_size, which are 0 and 1 in a run of one process, or set num_workers=0"
        )


def check_twins(terms: Terms, cp_rank: int) -> None:
    """Twins have the same data and rank. Another seed would only give the same tokens shuffled."""
    if (worker := _worker()) is None or worker.num_workers == 1:
        return
    # torch draws one seed for a set of workers, and adds each one's number to it.
    team = f"{os.getppid()} {worker.seed - worker.id} {terms.data} {terms.rank} {cp_rank}"
    stem = f"\0batchring-worker-{hashlib.sha256(team.encode()).hexdigest()[:32]}-"
    if (key := (os.getpid(), worker.id)) not in _names:
        _names[key] = stem, (own := socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM))
        # This worker's forerunner holds the name if it had the same seed and has not yet ended.
        with contextlib.suppress(OSError):
            own.bind(f"{stem}{worker.id}")
    if _names[key][0] != stem:
        return
    siblings = (f"{stem}{number}" for number in range(worker.num_workers) if number != worker.id)
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as probe:
        if any(probe.connect_ex(name) == 0 for name in siblings):
            raise SettingsError(
                f"the {worker.num_workers} DataLoader workers each read the same data as the same "
                "rank, so every token would come once for each worker. The daemon already works in "
                "parallel: set num_workers=0, or give each worker its own rank and world_size"
            )


def _worker() -> Any:
    data = sys.modules.get("torch.utils.data")
    return data.get_worker_info() if data else None
