"""Token ids to chunks of one size."""

from typing import Literal, TypeAlias

from numpy.typing import ArrayLike

from .._errors import SettingsError
from . import _checks
from ._core import call

Remainder: TypeAlias = Literal["keep", "pad", "drop"]


def chunk_text(
    token_ids: ArrayLike,
    chunk_size: int = 512,
    *,
    overlap: int = 0,
    remainder: Remainder = "keep",
    pad_id: int | None = None,
) -> list[list[int]]:
    """Consecutive lists of `chunk_size` ids, each beginning with `overlap` ids of the one before.

    A shorter last chunk is kept as it is, padded with `pad_id`, or dropped, as `remainder` says.
    """
    ids = _checks.array("token_ids", token_ids, 1)
    size = _checks.whole("chunk_size", chunk_size, 1)
    arguments = chunking(size, overlap, remainder)
    if (remainder == "pad") != (pad_id is not None):
        raise SettingsError('give remainder="pad" and pad_id together, or neither')
    padding = [] if pad_id is None else [_checks.token("pad_id", pad_id)]
    starts, ends = call("chunk", arguments, [ids.size]).arrays()
    bounds = zip(starts.tolist(), ends.tolist(), strict=True)
    return [ids[start:end].tolist() + padding * (size - end + start) for start, end in bounds]


def chunking(size: int, overlap: int, remainder: Remainder) -> dict[str, int]:
    """The checked settings, as the core takes them."""
    return {
        "size": size,
        "overlap": _checks.whole("overlap", overlap, 0, size - 1),
        "drop_short": _checks.choice("remainder", remainder, "keep", "pad", "drop") == "drop",
    }
