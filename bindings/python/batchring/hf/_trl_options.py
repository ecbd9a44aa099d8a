"""TRL applies some options while it prepares a data set, so with a Loader they would do nothing."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from .._errors import SettingsError


def refuse_options(config: Any, kind: type, settings: Mapping[str, str]) -> None:
    """`settings` has the loader's setting for each such option of a `kind` of configuration."""
    for name, setting in settings.items():
        if is_set(config, kind, name):
            raise SettingsError(
                f"the loader makes the batches, so {name} would have no effect: "
                f"leave it out, and use the loader's {setting}"
            )


def is_set(config: Any, kind: type, name: str) -> bool:
    default = getattr(kind, name)
    return bool(getattr(config, name, default) != default)
