"""Checks of arguments, with errors that name the argument."""

import operator
import reprlib
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._errors import SettingsError
from ._core import Ints

MAX_LENGTH = 2**31 - 1
MAX_INTEGER = 2**63 - 1


class Refused(SettingsError, AssertionError):
    """Raised where Hetu has an assertion, so that handlers written for Hetu still catch it."""


class OutOfRange(SettingsError, IndexError):
    """Raised where Hetu raises IndexError, so that handlers written for Hetu still catch it."""


def whole(name: str, value: Any, least: int = 0, most: int = MAX_LENGTH) -> int:
    try:
        # People write large counts as 1e6.
        exact = isinstance(value, float) and value.is_integer()
        number = int(value) if exact else operator.index(value)
    except TypeError:
        number = least - 1
    if isinstance(value, bool) or not least <= number <= most:
        shown = reprlib.repr(value)
        raise Refused(f"{name} must be a whole number from {least} to {most}, not {shown}")
    return number


def token(name: str, value: Any) -> int:
    """A token id, which may be negative if it is for padding."""
    return whole(name, value, -MAX_INTEGER, MAX_INTEGER)


def choice(name: str, value: object, *allowed: str) -> str:
    if not isinstance(value, str) or value not in allowed:
        listed = ", ".join(map(repr, allowed))
        raise SettingsError(f"{name} must be one of {listed}, not {reprlib.repr(value)}")
    return value


def array(name: str, value: Any, dimensions: int, kinds: str = "iu") -> NDArray[Any]:
    """An array, a tensor or nested lists as an array, without a copy where that can be."""
    try:
        found = np.asarray(value)
    except (TypeError, ValueError, RuntimeError) as cause:
        raise Refused(f"{name} cannot be read as a {dimensions}-D array: {cause}") from None
    if found.ndim != dimensions:
        raise Refused(f"{name} must be a {dimensions}-D array, and has the shape {found.shape}")
    if not found.size and found.dtype.kind not in kinds:
        return found.astype(np.int64)
    if found.dtype.kind not in kinds:
        wanted = "numbers" if "f" in kinds else "integers"
        raise Refused(f"{name} must hold {wanted}, not {found.dtype}")
    return found


def lengths(name: str, value: Any, most: int = MAX_LENGTH) -> Ints:
    found = array(name, value, 1)
    if (wrong := np.flatnonzero((found < 0) | (found > most))).size:
        raise Refused(f"{name}[{wrong[0]}] is {found[wrong[0]]}, and must be from 0 to {most}")
    return found.astype(np.int64)


def index(value: Any, count: int) -> int:
    """A position among `count` items; negative ones count from the end, as in a list."""
    position = operator.index(value)
    if not -count <= position < count:
        raise IndexError(f"index {position} is out of range for {count} items")
    return position % count
