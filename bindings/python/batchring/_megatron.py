"""A batch in the two forms that megatron-core takes: by row, and as a context-parallel share."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from ._adapters import Reader, need_whole_rows, shifted_labels, tensors, weights
from ._errors import SettingsError

if TYPE_CHECKING:
    from ._batch import Batch


def by_row(batch: Batch, reader: Reader) -> dict[str, Any]:
    import torch

    if reader["cp_size"] > 1:
        raise SettingsError(
            "for_megatron() needs whole rows, because a loader with cp_size cuts each row into "
            "shares and Megatron cuts each document: make the loader without cp_size, and let "
            "Megatron cut the batch or call for_megatron(cp_rank=..., cp_size=...)"
        )
    inputs, boundaries = _by_token(batch)
    rows, width = inputs["tokens"].shape
    starts = boundaries[:-1]
    row = starts // width
    column = torch.arange(len(starts), device=row.device) - torch.searchsorted(row, row)
    # The empty segments of `max_segments` fall in a spare row.
    table = boundaries.new_full((rows + 1, width + 1), width)
    table[row, column.clamp(max=width)] = starts % width
    inputs |= {"cu_seqlens": table[:rows], "max_seqlen": table[:rows].diff().amax(1)}
    if "dense_mask" in batch:
        [mask] = tensors(batch, "for_megatron", "dense_mask")
        inputs["attention_mask"] = mask != 0 if mask.is_floating_point() else ~mask
    return inputs


def share(batch: Batch, reader: Reader, rank: int | None, size: int | None) -> dict[str, Any]:
    """Each segment is padded to 2 x `size` equal chunks, of which a rank gets two, end to end."""
    import torch

    need_whole_rows(reader, "for_megatron")
    if rank is None or size is None or not 0 <= rank < size:
        raise SettingsError(
            f"give cp_rank and cp_size together, with the rank from 0 and below the size, "
            f"not {rank} and {size}"
        )
    inputs, boundaries = _by_token(batch)
    boundaries = boundaries.unique_consecutive()
    lengths = boundaries.diff()
    # One rank has nothing to balance, and needs no padding.
    chunk_count, own = (2 * size, [rank, 2 * size - 1 - rank]) if size > 1 else (1, [0])
    chunk_lengths = (lengths + chunk_count - 1) // chunk_count
    padded = boundaries.new_zeros(len(boundaries))
    padded[1:] = (chunk_lengths * chunk_count).cumsum(0)

    segment = torch.repeat_interleave(chunk_lengths * len(own))
    offset = torch.arange(len(segment), device=segment.device) - padded[segment] // size
    chunk_length = chunk_lengths[segment]
    chunk = offset.new_tensor(own)[offset // chunk_length]
    position = chunk * chunk_length + offset % chunk_length
    is_padding = position >= lengths[segment]
    token = (boundaries[segment] + position).masked_fill(is_padding, 0)
    return {
        **{
            name: it.flatten()[token].masked_fill(is_padding, 0)[None]
            for name, it in inputs.items()
        },
        "cu_seqlens": boundaries[None],
        "cu_seqlens_padded": padded[None],
        "max_seqlen": padded.diff().max()[None],
    }


def _by_token(batch: Batch) -> tuple[dict[str, Any], Any]:
    if "pairs" in batch:
        raise SettingsError(
            "for_megatron() would train on the rejected answers too: leave objective out"
        )
    names = ("input_ids", "position_ids", "cu_seqlens")
    tokens, positions, boundaries = tensors(batch, "for_megatron", *names)
    targets = shifted_labels(batch, "for_megatron")
    inputs = {
        "tokens": tokens,
        # Megatron looks every label up, and leaves it to loss_mask to ignore some.
        "labels": targets.clamp(min=0),
        "loss_mask": (targets >= 0).float(),
        "position_ids": positions,
    }
    return inputs | weights(batch), boundaries
