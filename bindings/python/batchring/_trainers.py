"""What every trainer asks of its loaders."""

from collections.abc import Mapping
from typing import Any

from ._errors import SettingsError
from ._loader import Loader


def job_settings(loader: Loader) -> Mapping[str, Any]:
    """The settings that shape the loader's rows, even if it has attached to a daemon."""
    return dict(loader.state_dict()["fingerprint"]["settings"])


def refuse_ramp(loader: Loader, instead: str) -> None:
    """For a trainer that takes equally many batches in every step."""
    if isinstance(loader._reader_settings.get("global_batch_size"), list):
        raise SettingsError(
            "the Trainer takes equally many batches in every step, so it cannot follow a schedule "
            f"in global_batch_size: give one number, or {instead}"
        )


def check_rank(loader: Loader, rank: int, world_size: int) -> None:
    found = loader._reader_settings["rank"], loader._reader_settings["world_size"]
    if found != (rank, world_size):
        raise SettingsError(
            f"the loader is rank {found[0]} of {found[1]}, and the Trainer is process "
            f"{rank} of {world_size}: leave rank and world_size out, or give the Trainer's"
        )
