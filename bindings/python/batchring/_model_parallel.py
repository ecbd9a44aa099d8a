"""Processes that together are one replica of a model must get the same batches."""

from __future__ import annotations

import sys
from collections.abc import Iterator

from ._errors import SettingsError

CURE = "give the loader the data-parallel rank and world_size"


def check_world_size(processes: int) -> None:
    """For a loader with a share for each process, raise if a library knows of fewer replicas."""
    for library, replicas in _replicas(processes):
        if replicas < processes:
            raise SettingsError(
                f"this loader gives each of the {processes} processes other rows, but {library} "
                f"splits the model, so its data-parallel size is {replicas}: {CURE}"
            )


def _replicas(processes: int) -> Iterator[tuple[str, int]]:
    megatron = sys.modules.get("megatron.core.parallel_state")
    if megatron and megatron.model_parallel_is_initialized():
        yield "Megatron", megatron.get_data_parallel_world_size()
    accelerate = sys.modules.get("accelerate.state")
    # Making an AcceleratorState to ask it would initialise one.
    if sizes := accelerate and accelerate.AcceleratorState._shared_state.get("parallelism_config"):
        yield "accelerate", processes // (sizes.tp_size * getattr(sizes, "cp_size", 1))
