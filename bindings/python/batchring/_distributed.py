"""torch.distributed, if the program has started it. torch is never imported here."""

import sys
from typing import Any


def torch_distributed() -> Any:
    module = sys.modules.get("torch.distributed")
    return module if module and module.is_available() and module.is_initialized() else None


def distributed_place() -> tuple[int, int]:
    """The rank and world size, or a size of 0."""
    distributed = torch_distributed()
    return (distributed.get_rank(), distributed.get_world_size()) if distributed else (0, 0)
