"""The adapters on real attention kernels, against `sdpa` in 32 bits under the dense mask."""

import contextlib
import importlib
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.nn.functional import scaled_dot_product_attention

from .._attention import PackedMask, Segments, attend
from .._batch import Batch
from .job import Job, Shape
from .report import Report, UnavailableError

SHAPE = (2, 390)
FIELDS = ["input_ids", "labels", "position_ids", "cu_seqlens", "dense_mask", "block_mask"]
WINDOW = 130
# The error that each type allows, as a share of the norm.
ERRORS = {torch.float32: 2e-3, torch.float16: 5e-3, torch.bfloat16: 2e-2}

# From a batch, its sliding window, and queries, keys and values as [rows, heads, width, size], to
# results as [rows, width, heads, size].
Adapter = Callable[[Batch, int | None, list[Any]], Any]


def check(report: Report, job: Job) -> None:
    for name, adapter, dtype, key_heads in [
        ("for_transformers, packed attention in 32 bits", packed, torch.float32, 2),
        ("for_transformers, packed attention in 16 bits", packed, torch.bfloat16, 2),
        ("for_varlen, torch's varlen_attn", torch_varlen, torch.bfloat16, 8),
        ("for_varlen, flash-attn", flash_attn, torch.bfloat16, 2),
        ("dense_mask, sdpa in 16 bits", dense, torch.float16, 8),
    ]:
        report.check(name, expect_sdpa, job, adapter, dtype, key_heads, True)
    # Compiling the backward pass too would take as long as all the other checks.
    report.check(
        "for_flex, compiled flex_attention", expect_sdpa, job, flex, torch.float16, 8, False
    )


def attention_inputs(shape: Shape, dtype: Any, key_heads: int, needs_grad: bool) -> list[Any]:
    """Queries, keys and values."""
    options = {"dtype": dtype, "device": "cuda", "requires_grad": needs_grad}
    return [torch.randn(shape[0], it, shape[1], 64, **options) for it in (8, key_heads, key_heads)]


def expect_sdpa(job: Job, adapter: Adapter, dtype: Any, key_heads: int, needs_grad: bool) -> None:
    """Holds the results to `sdpa`, and with `needs_grad` the gradients too."""
    for own, window in itertools.product((job, job.masked()), (None, WINDOW)):
        with own.open(
            SHAPE, fields=FIELDS, sliding_window=window, device="cuda", slots=2
        ) as loader:
            batch = next(loader)
        inputs = attention_inputs(SHAPE, dtype, key_heads, needs_grad)
        results = (
            adapter(batch, window, inputs).float(),
            dense(batch, window, [it.float() for it in inputs]),
        )
        weights = torch.randn_like(results[1])
        found, expected = (
            (it, *(torch.autograd.grad(it, inputs, weights) if needs_grad else ()))
            for it in results
        )
        for ours, theirs in zip(found, expected, strict=True):
            error = float((ours - theirs).detach().float().norm() / theirs.detach().float().norm())
            if not error < ERRORS[dtype]:
                raise AssertionError(
                    f"off by {error:.2g}, with {own.settings} and a window of {window}"
                )


def dense(batch: Batch, _: int | None, inputs: list[Any], dropout: float = 0.0) -> Any:
    query, *others = inputs
    # As transformers does it under a mask.
    key, value = (it.repeat_interleave(query.shape[1] // it.shape[1], 1) for it in others)
    mask = batch["dense_mask"]
    return scaled_dot_product_attention(query, key, value, mask, dropout).transpose(1, 2)


def packed(batch: Batch, window: int | None, inputs: list[Any], dropout: float = 0.0) -> Any:
    given, (query, key, value) = batch.for_transformers(), inputs
    is_masked = batch._reader["is_masked"]
    segments = Segments(given["cu_seq_lens_q"], given["max_length_q"], not is_masked)
    mask = PackedMask(segments, window and window + is_masked)
    return attend(query, key, value, mask, dropout=dropout)


def torch_varlen(batch: Batch, _: int | None, inputs: list[Any]) -> Any:
    return by_varlen("torch.nn.attention.varlen", "varlen_attn", inputs, batch.for_varlen("torch"))


def flash_attn(batch: Batch, _: int | None, inputs: list[Any]) -> Any:
    return by_varlen("flash_attn", "flash_attn_varlen_func", inputs, batch.for_varlen())


def by_varlen(module: str, function: str, inputs: list[Any], arguments: dict[str, Any]) -> Any:
    if torch.cuda.get_device_capability() < (8, 0):
        raise UnavailableError("it needs a card from Ampere on")
    try:
        kernel = getattr(importlib.import_module(module), function)
    except (ImportError, AttributeError) as error:
        raise UnavailableError(error) from None
    by_token = (it.transpose(1, 2).flatten(0, 1) for it in inputs)
    return kernel(*by_token, **arguments).unflatten(0, SHAPE)


def flex(batch: Batch, _: int | None, inputs: list[Any]) -> Any:
    from torch.nn.attention.flex_attention import flex_attention

    # Only the compiled kernel reads the block tables.
    with compiling():
        return torch.compile(flex_attention)(*inputs, block_mask=batch.for_flex()).transpose(1, 2)


@contextlib.contextmanager
def compiling() -> Iterator[None]:
    """Skips what is inside on a machine where `torch.compile` does not work."""
    # The errors of the compiler's back end share this base, that for a missing Triton among them.
    from torch._dynamo.exc import ShortenTraceback

    try:
        yield
    except ShortenTraceback as error:
        reason = str(error).partition("\n")[0]
        raise UnavailableError(
            f"torch.compile, which needs a C compiler, failed: {reason}"
        ) from None
