"""A batch in the forms that trainers take. torch is imported only when one is asked for."""

from __future__ import annotations

from collections.abc import Container, Mapping
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from . import _accelerate
from ._errors import SettingsError
from ._native import CONSTANTS

if TYPE_CHECKING:
    from ._batch import Batch

IGNORED_LABEL = -100
BY_TOKEN = ("input_ids", "labels", "position_ids")

# The checked settings of the reader that a batch came from, its job's `packing`, and what that job
# adds to a batch.
Reader: TypeAlias = Mapping[str, Any]


def for_transformers(batch: Batch, reader: Reader, flatten: bool) -> dict[str, Any]:
    need_whole_rows(reader, "for_transformers")
    *by_token, boundaries = tensors(batch, "for_transformers", *BY_TOKEN, "cu_seqlens")
    if reader["ignore_index"] != IGNORED_LABEL:
        by_token[1] = usual_labels(by_token[1])
    if reader["has_pairs"]:
        # The model's own loss would teach it the rejected answers too.
        by_token[1] = None
    targets = _step_targets(batch, reader, boundaries)
    if "averaged_batches" not in reader:
        targets = _accelerate.allow_for(targets, step_batches(reader), batch.ends_step)
    longest = _longest(batch, reader, "for_transformers")
    return transformers_inputs(by_token, boundaries, longest, targets, flatten) | weights(batch)


def weights(batch: Batch) -> dict[str, Any]:
    """The argument by which a prepared model weighs its targets, unless all weigh 1."""
    return {"loss_mask": as_tensor(batch["loss_mask"])} if batch.is_weighted else {}


def usual_labels(labels: Any) -> Any:
    """The labels for a library that knows only the default `ignore_index`."""
    return labels.masked_fill(labels < 0, IGNORED_LABEL)


def note(batch: Batch, reader: Reader, ids: Any) -> dict[str, Any]:
    """What a prepared model needs to know when it is called with these `input_ids`."""
    known: dict[str, Any] = {"is_packed": packs_rows(reader), "carry": reader["carry"]}
    known |= {"is_masked": reader["is_masked"], "has_labels": has_labels(batch), **weights(batch)}
    try:
        need_whole_rows(reader, "model")
        positions, boundaries = tensors(batch, "model", "position_ids", "cu_seqlens")
    except SettingsError as lack:
        return known | {"lack": str(lack)}
    return known | {
        "position_ids": positions if positions.shape == ids.shape else positions.view_as(ids),
        "cu_seqlens": boundaries,
        "longest": positions.shape[1] if _has_fixed_shapes(reader) else batch.max_seqlen,
        "targets": _step_targets(batch, reader, boundaries),
        "has_usual_labels": reader["ignore_index"] == IGNORED_LABEL,
        "has_trainer": "averaged_batches" in reader,
        "step_batches": step_batches(reader),
        "ends_step": batch.ends_step,
    }


def _step_targets(batch: Batch, reader: Reader, boundaries: Any) -> Any:
    # Ranks average their gradients, and Lightning averages over a step's batches too. Dividing the
    # step's targets by those numbers cancels both.
    targets = (batch.step_weight or 1) / reader["world_size"] / reader.get("averaged_batches", 1)
    if not _has_fixed_shapes(reader):
        return targets
    import torch

    return boundaries.new_full((), targets, dtype=torch.float32)


def step_batches(reader: Reader) -> int | None:
    """The number of one rank's batches in a step, if all steps have the same."""
    rows = reader.get("global_batch_size")
    at_once: int = reader["micro_batch_size"] * reader["world_size"]
    return rows // at_once if isinstance(rows, int) else None


def has_labels(fields: Container[str]) -> bool:
    return "labels" in fields or "shift_labels" in fields


def packs_rows(reader: Reader) -> bool:
    return reader["packing"] not in ("pad", "crop") or bool(reader["has_pairs"])


def transformers_inputs(
    by_token: list[Any], boundaries: Any, longest: int, targets: Any, flatten: bool
) -> dict[str, Any]:
    inputs = {name: it for name, it in zip(BY_TOKEN, by_token, strict=True) if it is not None}
    if flatten:
        inputs = {name: tensor.view(1, -1) for name, tensor in inputs.items()}
        inputs["seq_idx"] = ((inputs["position_ids"] == 0).cumsum(1) - 1).int()
    return inputs | {
        # transformers finds the boundaries in position_ids, but only if it gets neither a cache
        # nor an attention_mask. It then also applies each layer's own sliding window.
        "use_cache": False,
        "cu_seq_lens_q": boundaries,
        "cu_seq_lens_k": boundaries,
        "max_length_q": longest,
        "max_length_k": longest,
        "num_items_in_batch": targets,
    }


def for_varlen(batch: Batch, reader: Reader, kernel: str) -> dict[str, Any]:
    need_whole_rows(reader, "for_varlen")
    [boundaries] = tensors(batch, "for_varlen", "cu_seqlens")
    longest = _longest(batch, reader, "for_varlen")
    keys, is_causal = reader["sliding_window"], not reader["is_masked"]
    # The kernels count the keys before the query, and a causal window counts the query too.
    window = ((keys or 0) - 1, 0) if is_causal else (keys or -1, keys or -1)
    if kernel == "flash-attn":
        ends = {"cu_seqlens_q": boundaries, "cu_seqlens_k": boundaries}
        sizes = {"max_seqlen_q": longest, "max_seqlen_k": longest}
        return ends | sizes | {"causal": is_causal, "window_size": window if keys else (-1, -1)}
    if kernel == "torch":
        # With two objects, torch keeps causal attention from cuDNN: see `without_plans`.
        ends = {"cu_seq_q": boundaries, "cu_seq_k": boundaries[:]}
        return ends | {"max_q": longest, "max_k": longest, "window_size": window}
    raise SettingsError(f'kernel must be "flash-attn" or "torch", not {kernel!r}')


def for_flex(batch: Batch, reader: Reader) -> Any:
    from torch.nn.attention.flex_attention import BlockMask

    tables, positions = tensors(batch, "for_flex", "block_mask", "position_ids")
    width, is_masked = positions.shape[1], reader["is_masked"]
    # How far back each query sees. It is a copy, so the rule keeps no slot of the ring.
    reach = positions.clamp(max=(reader["sliding_window"] or width) - (not is_masked))

    def looks_back(row: Any, head: Any, query: Any, key: Any) -> Any:
        return (key <= query) & (query - key <= reach[row, query])

    def looks_around(row: Any, head: Any, query: Any, key: Any) -> Any:
        return looks_back(row, head, query, key) | looks_back(row, head, key, query)

    return BlockMask(
        **{name: as_tensor(table) for name, table in tables.items()},
        seq_lengths=(width, width),
        BLOCK_SIZE=(CONSTANTS["block_tokens"],) * 2,
        mask_mod=looks_around if is_masked else looks_back,
    )


def moved(arrays: Mapping[str, Any], device: Any, non_blocking: bool) -> dict[str, Any]:
    import torch

    # A tensor's `to` would also take a type, and turn the ids into that.
    if not isinstance(device, (str, int, torch.device)):
        raise SettingsError(f'to() takes a device, such as "cuda", and not {device!r}')
    return {
        name: moved(array, device, non_blocking)
        if isinstance(array, Mapping)
        else as_tensor(array).to(device, non_blocking=non_blocking)
        for name, array in arrays.items()
    }


def shifted_labels(batch: Batch, caller: str) -> Any:
    """The target at each position, from either field of labels."""
    if "labels" in batch and "shift_labels" not in batch:
        # A row's first label is always ignored, so it serves as the last target.
        return as_tensor(batch["labels"]).roll(0 if batch._reader["is_masked"] else -1, 1)
    return tensors(batch, caller, "shift_labels")[0]


def tensors(batch: Batch, caller: str, *names: str) -> list[Any]:
    """Fields as torch tensors over the same memory."""
    if missing := [name for name in names if name not in batch]:
        raise SettingsError(
            f"{caller}() needs {' and '.join(missing)}: "
            f"make the loader with fields={[*batch, *missing]}"
        )
    return [as_tensor(batch[name]) for name in names]


def as_tensor(array: Any) -> Any:
    import torch

    return torch.from_numpy(array) if isinstance(array, np.ndarray) else array


def _has_fixed_shapes(reader: Reader) -> bool:
    return reader.get("max_segments") is not None


def _longest(batch: Batch, reader: Reader, caller: str) -> int:
    """A bound on the segments' lengths. With fixed shapes it is fixed too, to avoid recompiling."""
    if _has_fixed_shapes(reader):
        return int(tensors(batch, caller, "input_ids")[0].shape[1])
    return batch.max_seqlen


def need_whole_rows(reader: Reader, caller: str) -> None:
    if reader["cp_size"] > 1:
        raise SettingsError(f"{caller}() needs whole rows: make the loader without cp_size")
