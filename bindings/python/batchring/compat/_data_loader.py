"""Hetu's loader: consecutive rows, in batches of so many rows or so many tokens."""

import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader

from . import _checks
from ._checks import MAX_INTEGER, Refused
from ._core import Ints, call
from ._global_batch import unpadded_lengths
from ._hetu_dataset import PaddedRows

# Rows of a foreign dataset that are held at once while their lengths are found.
_ROWS_AT_ONCE = 1024


def build_data_loader(
    dataset: Any,
    consumed_samples: int,
    global_batch_size: int | None = None,
    global_token_num: int | None = None,
    *,
    lossless: bool = False,
) -> "BatchLoader | None":
    """A DataLoader over the rows from `consumed_samples` on, in order.

    With `global_batch_size` a batch is one int64 tensor. With `global_token_num` it is a list of
    int64 arrays, the last of them cut so that the batch has exactly that many real tokens. Rows
    that do not fill a last batch are dropped. `lossless` cuts no row and drops none. The loader's
    `stats()` counts what is lost.
    """
    if dataset is None:
        return None
    if (global_batch_size is None) == (global_token_num is None):
        raise Refused("give exactly one of global_batch_size and global_token_num")
    first = _checks.whole("consumed_samples", consumed_samples, 0, MAX_INTEGER)
    if first >= len(dataset):
        raise Refused(
            f"no rows are left: the dataset has {len(dataset)}, and consumed_samples is {first}"
        )
    if global_token_num is None:
        size = _checks.whole("global_batch_size", global_batch_size, 1)
        loader = _by_samples(dataset, first, size, lossless)
    else:
        budget = _checks.whole("global_token_num", global_token_num, 1, MAX_INTEGER)
        loader = _by_tokens(dataset, first, budget, lossless)
    if lost := ", ".join(f"{name}={count}" for name, count in loader.stats().items() if count):
        warnings.warn(f"the loader loses data ({lost}); lossless=True keeps it", stacklevel=2)
    return loader


class BatchLoader(DataLoader):  # type: ignore[misc]
    """A DataLoader that knows what it leaves out."""

    _losses: dict[str, int]

    def stats(self) -> dict[str, int]:
        """The rows and tokens of one pass that are cut to the budget or dropped at the end."""
        return dict(self._losses)


def _by_samples(dataset: Any, first: int, size: int, lossless: bool) -> BatchLoader:
    tail = 0 if lossless else (len(dataset) - first) % size
    rows = range(first, len(dataset) - tail)
    loader = BatchLoader(dataset, batch_size=size, sampler=rows, collate_fn=_stack)
    loader._losses = {"cut_rows": 0, "cut_tokens": 0, "tail_rows": tail}
    if hasattr(dataset, "pad_id"):
        loader._losses["tail_tokens"] = int(_lengths_from(dataset, rows.stop).sum())
    return loader


def _by_tokens(dataset: Any, first: int, budget: int, lossless: bool) -> BatchLoader:
    if not hasattr(dataset, "pad_id"):
        kind = type(dataset).__name__
        raise Refused(f"global_token_num needs a dataset with pad_id(), and a {kind} has none")
    arguments = {"budget": budget, "lossless": bool(lossless)}
    reply = call("token_batches", arguments, _lengths_from(dataset, first))
    ends, last_lengths = reply.arrays()
    batches = _TokenBatches(first, first + ends, last_lengths)
    loader = BatchLoader(_CutRows(dataset), batch_sampler=batches, collate_fn=list)
    loader._losses = reply.value()
    return loader


def _stack(rows: list[Any]) -> torch.Tensor:
    return torch.from_numpy(_checks.array("a batch of the dataset's rows", rows, 2)).long()


def _lengths_from(dataset: Any, first: int) -> Ints:
    """The lengths of the rows from `first` on."""
    rows = getattr(dataset, "data", dataset)
    if isinstance(rows, PaddedRows):
        return rows.lengths[first : len(dataset)]
    found = [np.empty(0, np.int64)]
    for start in range(first, len(dataset), _ROWS_AT_ONCE):
        indices = range(start, min(start + _ROWS_AT_ONCE, len(dataset)))
        some = [_checks.array(f"row {index} of the dataset", rows[index], 1) for index in indices]
        widths = [row.size for row in some]
        found.append(unpadded_lengths(np.concatenate(some), widths, dataset.pad_id()))
    return np.concatenate(found)


class _TokenBatches:
    """Each batch's row numbers. The last comes with the number of tokens that it keeps."""

    def __init__(self, first: int, ends: Ints, last_lengths: Ints) -> None:
        self._first, self._ends, self._last_lengths = first, ends, last_lengths

    def __len__(self) -> int:
        return len(self._ends)

    def __iter__(self) -> Iterator[list[int | tuple[int, int]]]:
        start = self._first
        for end, kept in zip(map(int, self._ends), map(int, self._last_lengths), strict=True):
            yield [*range(start, end - 1), (end - 1, kept)]
            start = end


class _CutRows(torch.utils.data.Dataset):  # type: ignore[misc]
    """Copies of a dataset's rows, so that cutting one leaves the dataset as it is."""

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset

    def __len__(self) -> int:
        return len(self.dataset)

    def pad_id(self) -> int:
        return int(self.dataset.pad_id())

    def __getitem__(self, key: int | tuple[int, int]) -> Ints:
        index, kept = key if isinstance(key, tuple) else (key, None)
        row = np.asarray(self.dataset[index]).astype(np.int64)
        if kept is not None:
            row[kept:] = self.pad_id()
        return row
