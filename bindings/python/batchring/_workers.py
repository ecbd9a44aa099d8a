"""Notices DataLoader workers that would all give the same batches.

A worker cannot tell alone: its siblings may have files or ranks of their own. So each binds an
abstract socket named for what it reads, and then looks for the same name among the others. Of two
that read the same, at least the later one finds the other. The kernel frees the names.
"""

import contextlib
import hashlib
import os
import socket
import sys
import warnings

# The bound socket of each process and worker. Only a worker's first loader gets one, which stays
# after that loader closes: a sibling may start late, and in a later epoch may rightly take over
# this worker's files.
_names: dict[tuple[int, int], socket.socket] = {}


def warn_of_twins(share: str, stacklevel: int) -> None:
    """`share` is equal for two loaders exactly if they give the same rows."""
    data = sys.modules.get("torch.utils.data")
    worker = data.get_worker_info() if data else None
    if worker is None or worker.num_workers == 1 or (os.getpid(), worker.id) in _names:
        return
    # torch draws one seed for a set of workers, and adds each one's number to it.
    team = f"{os.getppid()} {worker.seed - worker.id} {share}"
    stem = f"\0batchring-worker-{hashlib.sha256(team.encode()).hexdigest()[:32]}-"
    own = _names[os.getpid(), worker.id] = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
    # This worker's forerunner holds the name if it had the same seed and has not yet ended.
    with contextlib.suppress(OSError):
        own.bind(f"{stem}{worker.id}")
    siblings = (f"{stem}{number}" for number in range(worker.num_workers) if number != worker.id)
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as probe:
        has_twin = any(probe.connect_ex(name) == 0 for name in siblings)
    if has_twin:
        warnings.warn(
            f"the {worker.num_workers} DataLoader workers each make the same Loader, so every "
            "token comes once for each worker. The daemon already works in parallel: set "
            "num_workers=0, or give each worker its own rank and world_size",
            RuntimeWarning,
            stacklevel=stacklevel + 1,
        )
