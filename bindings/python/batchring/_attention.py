"""Attention that computes only within the segments of a packed batch.

Queries, keys and values are [rows, heads, width, size], and results [rows, width, heads, size].
"""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

# Attends within each row. Its last argument is true where a query sees a key; None means causal.
Kernel: TypeAlias = Callable[[Any, Any, Any, Any], Any]

# Before torch 2.12, varlen_attn takes no grouped queries.
_HAS_VARLEN = torch.__version__ >= "2.12"
# A group's segments are padded to its longest, which is less than √2 times its shortest.
_GROUPS_PER_DOUBLING = 2
_WITHOUT_PLANS = {
    SDPBackend.FLASH_ATTENTION: torch.backends.cuda.flash_sdp_enabled,
    SDPBackend.EFFICIENT_ATTENTION: torch.backends.cuda.mem_efficient_sdp_enabled,
    SDPBackend.MATH: torch.backends.cuda.math_sdp_enabled,
}


class _Groups(NamedTuple):
    """The segments as a few padded batches, which take a few calls where segments take hundreds."""

    shapes: list[tuple[int, int]]
    gather: Any
    """For each position in those batches, laid end to end, the token that goes there."""
    scatter: Any
    """For each token, its position in those batches."""
    are_real: Any
    """For each position in those batches, whether it is not padding."""


class SharedTokens(NamedTuple):
    """For a model that gets a batch in one row, with each token that segments share only once."""

    kept: Any
    """For each token of that row, its place in the batch."""
    places: Any
    """For each token of the batch, its place in that row."""


class Segments:
    """A batch's `cu_seqlens` and a bound on its segments' lengths. All layers share one."""

    def __init__(self, boundaries: Any, longest: int, is_causal: bool = True) -> None:
        self.boundaries, self.longest, self.is_causal = boundaries, longest, is_causal
        self.shared: SharedTokens | None = None
        self._groups: dict[Any, _Groups] = {}

    def numbers(self, rows: int, width: int, device: Any) -> Any:
        """The number of each token's segment."""
        boundaries = self.boundaries.to(device)
        tokens = torch.arange(rows * width, dtype=boundaries.dtype, device=device)
        return torch.searchsorted(boundaries[1:], tokens, right=True).view(rows, width)

    def groups(self, device: Any) -> _Groups:
        if device not in self._groups:
            shapes, *tensors = _group(self.boundaries.tolist())
            self._groups[device] = _Groups(shapes, *(it.to(device) for it in tensors))
        return self._groups[device]


class PackedMask:
    """What one kind of layer sees of each segment, in place of a mask over the whole row.

    With a `span`, a query sees only so many keys, itself included; or if `is_chunked`, only the
    keys in its own chunk of that size. If segments are not causal, that holds for each side.
    """

    def __init__(self, segments: Segments, span: int | None = None, is_chunked: bool = False):
        self.segments, self.span, self.is_chunked = segments, span, is_chunked

    def within(self, are_real: Any) -> Any:
        """The mask of a group's segments, or None if that is plainly causal."""
        length, is_causal = are_real.shape[1], self.segments.is_causal
        if self.span is None or length <= self.span:
            return None if is_causal else are_real[:, None, None]
        positions = torch.arange(length, device=are_real.device)
        sees = self._sees(positions[:, None], positions)
        # Padding sees padding, so that no query is without a key.
        return sees if is_causal else sees & (are_real[:, None, :, None] <= are_real[:, None, None])

    def dense(self, rows: int, width: int, device: Any) -> Any:
        """The mask of whole rows, as [rows, 1, width, width]."""
        numbers = self.segments.numbers(rows, width, device)
        tokens = torch.arange(rows * width, device=device).view(rows, width)
        positions = tokens - self.segments.boundaries.to(device)[numbers]
        is_own = numbers[:, :, None] == numbers[:, None, :]
        return (is_own & self._sees(positions[:, :, None], positions[:, None, :]))[:, None]

    def _sees(self, query: Any, key: Any) -> Any:
        if not self.segments.is_causal:
            return (key - query).abs() < (self.span or math.inf)
        if self.span is None:
            return key <= query
        first = query - query % self.span if self.is_chunked else query - self.span + 1
        return (first <= key) & (key <= query)


def attend(
    query: Any,
    key: Any,
    value: Any,
    mask: PackedMask,
    scale: float | None = None,
    dropout: float = 0.0,
) -> Any:
    """Attend with torch's variable-length kernel where that applies, and else with `sdpa`."""
    # Under autocast, rotary embeddings leave queries and keys in 32 bits.
    if torch.is_autocast_enabled(query.device.type):
        dtype = torch.get_autocast_dtype(query.device.type)
        query, key, value = query.to(dtype), key.to(dtype), value.to(dtype)
    if dropout == 0 and not mask.is_chunked and fits_varlen(query, value):
        with without_plans(query):
            return _attend_varlen(query, key, value, mask, scale)

    def sdpa(query: Any, key: Any, value: Any, sees: Any) -> Any:
        # On a GPU, `enable_gqa` with a mask or in 32 bits would choose the slowest kernel.
        if (repeats := query.shape[1] // key.shape[1]) > 1:
            key, value = key.repeat_interleave(repeats, 1), value.repeat_interleave(repeats, 1)
        return scaled_dot_product_attention(
            query, key, value, sees, dropout, is_causal=sees is None, scale=scale
        ).transpose(1, 2)

    with without_plans(query):
        return attend_by(sdpa, query, key, value, mask)


def without_plans(query: Any) -> contextlib.AbstractContextManager[Any]:
    """Keeps torch from cuDNN's attention, unless the program allows no other.

    torch prefers it on H100 and later cards. It builds a plan for each count of sequences and
    longest length, which takes longer than many batches, and packed batches keep bringing new ones.
    """
    allowed = list(_WITHOUT_PLANS) if query.is_cuda else []
    if allowed and not torch.compiler.is_compiling():
        allowed = [kernel for kernel, is_enabled in _WITHOUT_PLANS.items() if is_enabled()]
    return sdpa_kernel(allowed) if allowed else contextlib.nullcontext()


def attend_by(kernel: Kernel, query: Any, key: Any, value: Any, mask: PackedMask) -> Any:
    """Attend with a kernel that knows nothing of segments, by giving it each segment as a row."""
    (rows, _, width, _), device = query.shape, query.device
    if torch.compiler.is_compiling():
        # Groups have other shapes in every batch, and each would be compiled anew.
        return kernel(query, key, value, mask.dense(rows, width, device)).contiguous()

    shapes, gather, scatter, are_real = mask.segments.groups(device)
    sizes = [count * length for count, length in shapes]
    parts = (_by_token(it).index_select(0, gather).split(sizes) for it in (query, key, value))
    results = []
    for shape, real, *inputs in zip(shapes, are_real.split(sizes), *parts, strict=True):
        queries, keys, values = (it.unflatten(0, shape).transpose(1, 2) for it in inputs)
        results.append(kernel(queries, keys, values, mask.within(real.view(shape))).flatten(0, 1))
    return torch.cat(results).index_select(0, scatter).unflatten(0, (rows, width))


def fits_varlen(query: Any, value: Any) -> bool:
    """Whether torch's flash kernel takes tensors of this device, type and head size."""
    size = query.shape[-1]
    return bool(
        _HAS_VARLEN
        and query.is_cuda
        and query.dtype in (torch.float16, torch.bfloat16)
        and size == value.shape[-1] <= 256
        and size % 8 == 0
        and torch.cuda.get_device_capability(query.device) >= (8, 0)
    )


def _attend_varlen(query: Any, key: Any, value: Any, mask: PackedMask, scale: float | None) -> Any:
    from torch.nn.attention.varlen import varlen_attn

    boundaries = mask.segments.boundaries.to(query.device, torch.int32)
    longest = mask.segments.longest
    # The kernel counts the keys before the query, and `span` counts the query too.
    keys_before = -1 if mask.span is None else mask.span - 1
    result = varlen_attn(
        *map(_by_token, (query, key, value)),
        *(boundaries, boundaries, longest, longest),
        scale=scale,
        window_size=(keys_before, 0 if mask.segments.is_causal else keys_before),
        enable_gqa=query.shape[1] != key.shape[1],
    )
    return result.unflatten(0, (query.shape[0], query.shape[2]))


def _by_token(tensor: Any) -> Any:
    """The tensor as [tokens, heads, size], over the flattened rows."""
    return tensor.transpose(1, 2).flatten(0, 1)


def _group(boundaries: list[int]) -> _Groups:
    alike: dict[int, list[tuple[int, int]]] = {}
    for start, end in itertools.pairwise(boundaries):
        if end > start:
            size = math.ceil(math.log2(end - start) * _GROUPS_PER_DOUBLING)
            alike.setdefault(size, []).append((start, end))

    shapes, tokens, are_real = [], [], []
    for members in alike.values():
        starts, ends = torch.tensor(members, device="cpu").T[..., None]
        padded = starts + torch.arange(int((ends - starts).max()), device="cpu")
        shapes.append(tuple(padded.shape))
        # Padding repeats a segment's last token. No real query sees it.
        tokens.append(torch.minimum(padded, ends - 1).flatten())
        are_real.append((padded < ends).flatten())
    gather, mask = torch.cat(tokens), torch.cat(are_real)
    real = mask.nonzero().flatten()
    return _Groups(shapes, gather, real[gather[real].argsort()], mask)
