"""Packed attention, registered through transformers' interfaces for masks and for attention.

A model asks the first for one mask for each kind of layer, and hands that to the second. During a
call that brings a batch's boundaries, the mask is a `PackedMask`. In any other call both are
transformers' own, so `generate` and padded batches work as before.
"""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import (
    and_masks,
    eager_mask,
    packed_sequence_mask_function,
    sdpa_mask,
)

from .._attention import PackedMask, attend, attend_by

PACKED_SDPA = "batchring_sdpa"
PACKED_EAGER = "batchring_eager"
# For a model whose attention is its own code, which must get a tensor.
MASKED_EAGER = "batchring_mask"

# `call.segments` are those of the call in progress. Not every model passes the boundaries on to
# its layers, and none to its masks. Layers never read it, as checkpointing runs them again later.
call = threading.local()
# Were these first set by a call, `torch.compile` would compile the second call again.
call.segments, call.is_running = None, False


def _packed_mask(plain: Callable[..., Any], **options: Any) -> Any:
    segments = getattr(call, "segments", None)
    # `use_vmap` marks a rule of the model's own, which only its mask function can tell.
    if segments is None or options.get("use_vmap"):
        return _dense_mask(plain, **options)
    span = options.get("local_size")
    if not segments.is_causal:
        # A model that sees later tokens may have causal layers too.
        if "allow_is_bidirectional_skip" not in options or options.get("allow_is_causal_skip"):
            return _dense_mask(plain, **options)
        # To both sides, transformers' window leaves out the query itself.
        return PackedMask(segments, span and span + 1)
    is_chunked = span is not None and span == getattr(options["config"], "attention_chunk_size", 0)
    return PackedMask(segments, span, is_chunked)


def _dense_mask(plain: Callable[..., Any], **options: Any) -> Any:
    if (segments := getattr(call, "segments", None)) is not None:
        # transformers 4 names no device.
        device = options["device"] if "device" in options else options["cache_position"].device
        numbers = segments.numbers(options["batch_size"], options["kv_length"], device)
        rule = and_masks(options["mask_function"], packed_sequence_mask_function(numbers))
        options |= {"mask_function": rule, "allow_is_causal_skip": False}
        if "allow_is_bidirectional_skip" in options:
            options["allow_is_bidirectional_skip"] = False
    return plain(**options)


def _sdpa(
    module: Any, query: Any, key: Any, value: Any, attention_mask: Any, **options: Any
) -> Any:
    mask = attention_mask
    if isinstance(mask, PackedMask):
        if options.get("position_bias") is None:
            scale, dropout = options.get("scaling"), options.get("dropout", 0.0)
            return attend(query, key, value, mask, scale, dropout), None
        # A bias covers whole rows.
        mask = mask.dense(query.shape[0], query.shape[2], query.device)
    return sdpa_attention_forward(module, query, key, value, mask, **options)


def _eager(
    module: Any, query: Any, key: Any, value: Any, attention_mask: Any, **options: Any
) -> Any:
    # Each model has its own eager attention, with such things as capped scores and attention sinks.
    eager = sys.modules[type(module).forward.__module__].eager_attention_forward
    if not isinstance(attention_mask, PackedMask):
        return eager(module, query, key, value, attention_mask, **options)

    def kernel(query: Any, key: Any, value: Any, sees: Any) -> Any:
        if sees is None:
            sees = query.new_ones(query.shape[2], query.shape[2], dtype=torch.bool).tril()
        added = query.new_zeros(sees.shape).masked_fill(~sees, torch.finfo(query.dtype).min)
        return eager(module, query, key, value, added.view(-1, 1, *sees.shape[-2:]), **options)[0]

    return attend_by(kernel, query, key, value, attention_mask), None


def _unshared(attention: Callable[..., Any], module: Any, *arguments: Any, **options: Any) -> Any:
    """Attention alone must see a token that segments share in each of them."""
    mask = arguments[3] if len(arguments) > 3 else options.get("attention_mask")
    if not isinstance(mask, PackedMask) or mask.segments.shared is None:
        return attention(module, *arguments, **options)
    kept, places = (it.to(arguments[0].device) for it in mask.segments.shared)
    whole = (it.index_select(2, places) for it in arguments[:3])
    return attention(module, *whole, *arguments[3:], **options)[0].index_select(1, kept), None


for _name, _mask, _attention in [
    (PACKED_SDPA, partial(_packed_mask, sdpa_mask), partial(_unshared, _sdpa)),
    (PACKED_EAGER, partial(_packed_mask, eager_mask), partial(_unshared, _eager)),
    (MASKED_EAGER, partial(_dense_mask, eager_mask), _eager),
]:
    AttentionMaskInterface.register(_name, _mask)
    AttentionInterface.register(_name, _attention)
