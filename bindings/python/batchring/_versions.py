"""The optional libraries, each imported when it is asked for and held to the versions that work."""

import importlib
import re

from ._errors import SettingsError


class MissingLibrary(SettingsError, ImportError):
    """Programs that try an optional import catch `ImportError`."""


def require(user: str, library: str, oldest: str, below: str, package: str | None = None) -> None:
    """Raises unless `library` imports, with a version from `oldest` and before `below`."""
    cure = f"pip install '{package or library}>={oldest},<{below}'"
    try:
        found = importlib.import_module(library).__version__
    except ImportError as cause:
        raise MissingLibrary(f"{user} needs {library} ({cause}): {cure}") from cause
    if not _numbers(oldest) <= _numbers(found) < _numbers(below):
        raise MissingLibrary(f"{user} does not support {library} {found}: {cure}")


def is_at_least(library: str, version: str) -> bool:
    return _numbers(importlib.import_module(library).__version__) >= _numbers(version)


def _numbers(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)[:3]]
