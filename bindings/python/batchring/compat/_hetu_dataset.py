"""Hetu's dataset: JSON records, tokenized once and held without padding."""

import warnings
from collections.abc import Sequence
from typing import Any, Literal, SupportsIndex

import numpy as np
from numpy.typing import NDArray
from torch.utils.data import Dataset

from .._settings import Path
from . import _checks
from ._core import Ints, long_call
from ._files import OnError, absolute, announce

_LOSSES = {
    "truncated_tokens": 'documents are cut to one row; overflow="split" keeps all their tokens',
    "bad_records": "these records cannot be read and are skipped",
}


class HetuJsonDataset(Dataset):  # type: ignore[misc]
    """Rows of `max_seq_len + 1` GPT-2 ids, one for each document, padded with `pad_id()`.

    `json_file` holds JSON Lines or one JSON array, with the text under `key`. A longer document is
    cut, split into rows that share `overlap` tokens, or dropped, as `overflow` says. `add_eos`
    ends each document with `<|endoftext|>`. `on_error="skip"` passes over bad records.
    """

    def __init__(
        self,
        json_file: Path,
        key: str,
        max_seq_len: int,
        vocab_file: Path,
        merge_file: Path,
        *,
        overflow: Literal["truncate", "split", "drop"] = "truncate",
        overlap: int = 0,
        add_eos: bool = False,
        on_error: OnError = "fail",
        workers: int | None = None,
    ) -> None:
        width = _checks.whole("max_seq_len", max_seq_len, 0, 2**24 - 1) + 1
        job = {
            "data": absolute("json_file", json_file, pattern=True),
            "text_key": key,
            "seq_len": width,
            "overflow": overflow,
            "overlap": overlap,
            "on_error": on_error,
            "workers": workers,
        }
        arguments = {
            "job": job,
            "vocab_file": absolute("vocab_file", vocab_file),
            "merge_file": absolute("merge_file", merge_file),
            "add_eos": bool(add_eos),
        }
        reply = long_call("read_rows", arguments)
        found = reply.value()
        self._pad_id: int = found["pad_id"]
        self._stats: dict[str, int] = found["stats"]
        ids, starts, lengths = reply.arrays()
        self.data: Sequence[Any] = PaddedRows(ids, starts, lengths, width, self._pad_id)
        if found["doubt"]:
            warnings.warn(found["doubt"], stacklevel=2)
        announce(self._stats, _LOSSES)

    def pad_id(self) -> int:
        """The number of entries in the vocabulary. No text gives this id."""
        return self._pad_id

    def stats(self) -> dict[str, int]:
        """The documents and tokens that were read, and those that were cut, split or left out."""
        return dict(self._stats)

    def __len__(self) -> int:
        return len(self.data)

    def __getitem__(self, index: Any) -> Ints:
        if isinstance(self.data, PaddedRows) and not isinstance(index, slice):
            return self.data.array(index)
        return np.array(self.data[index], np.int64)


class PaddedRows(Sequence[Any]):
    """A read-only list of full-width rows, each of them made when it is asked for."""

    def __init__(
        self, ids: NDArray[Any], starts: Ints, lengths: Ints, width: int, pad: int
    ) -> None:
        self._ids, self._starts, self.lengths = ids, starts, lengths
        self._width, self._pad = width, pad

    def array(self, index: SupportsIndex) -> Ints:
        at = _checks.index(index, len(self))
        start, length = self._starts[at], self.lengths[at]
        row = np.full(self._width, self._pad, np.int64)
        row[:length] = self._ids[start : start + length]
        return row

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return [self[at] for at in range(len(self))[index]]
        return self.array(index).tolist()

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, (list, PaddedRows)):
            return NotImplemented
        return len(self) == len(other) and all(a == b for a, b in zip(self, other, strict=True))
