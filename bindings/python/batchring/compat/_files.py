"""What the datasets that read files share: their job, their losses, and their open files."""

import glob
import os
import re
import warnings
from collections.abc import Mapping
from typing import Any, Literal, TypeAlias

from numpy.typing import ArrayLike

from .._errors import DataError, SettingsError
from .._settings import Path
from ._core import BadData, Reply, call, long_call

OnError: TypeAlias = Literal["fail", "skip"]


class NoSuchFile(DataError, FileNotFoundError):
    """The originals raise FileNotFoundError."""


def absolute(name: str, path: Path, *, pattern: bool = False) -> str:
    """A path that stays right when the working folder changes."""
    if not isinstance(path, (str, bytes, os.PathLike)) or not os.fspath(path):
        raise SettingsError(f"{name} must be a path, not {path!r:.60}")
    # The message leaves the URL out, as it may hold a secret.
    if re.match(r"\w+://", os.fsdecode(path)):
        raise SettingsError(
            f"{name} is a URL, and batchring.compat reads only local files: download the data, "
            "or read it with batchring.Loader"
        )
    found = os.path.join(os.getcwd(), os.path.expanduser(os.fsdecode(path)))
    if not os.path.exists(found) and not (pattern and glob.has_magic(os.fsdecode(path))):
        raise NoSuchFile(f"{name}: there is no file {found!r}")
    return found


def announce(counts: Mapping[str, int], losses: Mapping[str, str]) -> None:
    """Warn of each count among `losses` that is not 0, with the advice that goes with it."""
    for name, advice in losses.items():
        if counts[name]:
            warnings.warn(f"{name}={counts[name]}: {advice}", stacklevel=3)


class IndexedFiles:
    """Files and a sparse index of their items. A copy opens them again when it is first read."""

    def __init__(self, description: Mapping[str, object]) -> None:
        indexed = long_call("index", description)
        found = indexed.value()
        self.stats: dict[str, int] = found["stats"]
        self.count: int = found["count"]
        self._stamp: str = found["stamp"]
        self._description = description
        self._index = indexed.arrays()
        self._opened: Reply | None = indexed

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_opened": None}

    def call(
        self, name: str, arguments: Mapping[str, object], *arrays: ArrayLike, long: bool = False
    ) -> Reply:
        if self._opened is None:
            opened = long_call("open", self._description)
            if opened.value()["stamp"] != self._stamp:
                raise BadData(
                    f"{self._description['path']!r} or its tokenizer has changed since the "
                    "dataset was built: build it again"
                )
            self._opened = opened
        request = long_call if long else call
        return request(name, arguments, *self._index, *arrays, subject=self._opened)
