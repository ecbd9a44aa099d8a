"""Hetu's steps from a global batch to buckets: sort, plan, and shift."""

import warnings
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from . import _checks
from ._bucket import Bucket
from ._checks import OutOfRange, Refused
from ._core import Ints, call


def get_sorted_batch_and_len(
    global_batch: ArrayLike, pad_token: int, *, lengths: ArrayLike | None = None
) -> tuple[NDArray[Any], Ints]:
    """A copy of the batch with its shortest rows first, and their lengths.

    Rows of equal length keep their order. A row ends where its trailing pads begin, so give
    `lengths` if a row may end in a real token that equals `pad_token`.
    """
    batch, found = _with_lengths(global_batch, pad_token, lengths)
    order = np.argsort(found, kind="stable")
    return batch[order], found[order]


def build_fake_batch_and_len(fake_seqlens: ArrayLike, pad_token: int) -> tuple[Ints, list[int]]:
    """Rows of zeros with these lengths, shortest first and padded, and the sorted lengths."""
    pad = _checks.token("pad_token", pad_token)
    if pad == 0:
        raise Refused("pad_token cannot be 0, because the fake tokens are zeros")
    lengths = np.sort(_checks.lengths("fake_seqlens", fake_seqlens))
    if not lengths.size:
        raise OutOfRange("fake_seqlens is empty: give at least one length")
    is_padding = np.arange(lengths[-1]) >= lengths[:, None]
    return is_padding * np.int64(pad), lengths.tolist()


def get_input_and_label_buckets(
    global_batch: ArrayLike,
    pad_token: int,
    batch_indices: ArrayLike,
    max_seqlen: int,
    alignment: int,
    *,
    lengths: ArrayLike | None = None,
) -> tuple[Bucket, Bucket]:
    """Buckets of the chosen rows without their last token, and without their first.

    Rows of fewer than two tokens have nothing to predict, and are skipped and counted.
    `lengths` is as in `get_sorted_batch_and_len`, with one for each row of the whole batch.
    """
    batch, found = _with_lengths(global_batch, pad_token, lengths)
    indices = _checks.array("batch_indices", batch_indices, 1, kinds="biu")
    try:
        rows, found = batch[indices], found[indices]
    except IndexError as cause:
        raise OutOfRange(f"batch_indices: {cause}") from None
    inputs, labels = (Bucket(pad_token, max_seqlen, alignment) for _ in range(2))
    for row, length in zip(rows, found.tolist(), strict=True):
        if length >= 2:
            inputs.add_data(row, length - 1)
            labels.add_data(row[1:], length - 1)
    inputs._skipped = labels._skipped = np.flatnonzero(found < 2).tolist()
    if inputs.skipped_rows():
        # The text has no count, so that Python shows it once and not at every step.
        message = "rows of fewer than two tokens are skipped; Bucket.skipped_rows() counts them"
        warnings.warn(message, stacklevel=2)
    return inputs, labels


def plan_packing(
    lengths: ArrayLike,
    max_seqlen: int,
    alignment: int = 1,
    *,
    replicas: int = 1,
    micro_batches: int | None = None,
    token_cost: int = 0,
) -> list[tuple[list[int], NDArray[np.int8]]]:
    """For each replica, its `batch_indices` and `batching_option_matrix`, of even cost.

    `lengths` are those of the global batch's rows, before the shift; rows of fewer than two
    tokens are left out. A sequence of `s` inputs costs `s * (s + token_cost)`. Each replica gets
    as few micro-batches as hold its rows, or exactly `micro_batches`. Every rank that calls this
    with the same arguments gets the same plan.
    """
    max_seqlen = _checks.whole("max_seqlen", max_seqlen, 1)
    alignment = _checks.whole("alignment", alignment, 1, max_seqlen)
    replicas = _checks.whole("replicas", replicas, 1)
    if micro_batches is not None:
        micro_batches = _checks.whole("micro_batches", micro_batches, 1)
    planner = {
        "capacity": max_seqlen - max_seqlen % alignment,
        "replicas": replicas,
        "micro_batches": micro_batches,
        "token_cost": _checks.whole("token_cost", token_cost),
    }
    reply = call("plan_packing", planner, _checks.lengths("lengths", lengths))
    replica_of, pack_of = reply.arrays()
    plans = []
    for replica in range(replicas):
        rows = np.flatnonzero(replica_of == replica)
        matrix = np.zeros((rows.size, pack_of[rows].max() + 1), np.int8)
        matrix[np.arange(rows.size), pack_of[rows]] = 1
        plans.append((rows.tolist(), matrix))
    return plans


def unpadded_lengths(joined_rows: ArrayLike, widths: ArrayLike, pad_token: int) -> Ints:
    """Each row's length up to its trailing pads."""
    pad = _checks.token("pad_token", pad_token)
    return call("unpadded_lengths", {"pad": pad}, joined_rows, widths).arrays()[0]


def _with_lengths(
    global_batch: ArrayLike, pad_token: int, lengths: ArrayLike | None
) -> tuple[NDArray[Any], Ints]:
    batch = _checks.array("global_batch", global_batch, 2)
    count, width = batch.shape
    if lengths is None:
        return batch, unpadded_lengths(batch, np.full(count, width), pad_token)
    given = _checks.lengths("lengths", lengths, width)
    if given.size != count:
        raise Refused(f"lengths has {given.size} entries, and global_batch has {count} rows")
    return batch, given
