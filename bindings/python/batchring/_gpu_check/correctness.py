"""Every mode against the CPU twin, in calm and under stress."""

import itertools
import traceback
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch.nn.functional import scaled_dot_product_attention

from .._attention import PackedMask, Segments, attend
from .job import GPU_MODES, HOST_MODES, Job, kill_daemon

FIELDS = [
    *["input_ids", "labels", "position_ids", "cu_seqlens", "shift_labels", "loss_mask"],
    *["attention_mask", "segment_ids", "source_ids", "dense_mask", "block_mask"],
]
SHAPES: list[dict[str, Any]] = [
    {"mask_dtype": "bool", "max_segments": 50},
    {"mask_dtype": "float32", "sliding_window": 130},
    {"mask_dtype": "float16", "alignment": 1},
    {"mask_dtype": "bfloat16", "alignment": 1, "sliding_window": 1},
    {"fields": ["input_ids", "shift_labels", "position_ids"], "cp_rank": 1, "cp_size": 3},
]
SMALL: dict[str, Any] = {"seq_len": 390, "micro_batch_size": 2, "overlap": 5, "slots": 3}
# The error that each type allows, as a share of the norm. 16 bits take the variable-length kernel.
ATTENTION_ERRORS = {torch.float32: 2e-3, torch.bfloat16: 2e-2}

# About 5 ms, which is far longer than the daemon takes to refill a slot.
SLEEP_CYCLES = 10_000_000


def tensors_of(batch: Mapping[str, Any]) -> list[Any]:
    nested = (value.values() if isinstance(value, dict) else [value] for value in batch.values())
    return list(itertools.chain(*nested))


def expect_twin(
    job: Job, found: Iterable[list[Any]], count: int | None = None, **settings: Any
) -> None:
    """Holds `found` to the first `count` batches, or to the whole epoch."""
    twin = job.open(**SMALL | settings | {"device": "cpu"})
    for tensors, batch in zip(found, itertools.islice(twin, count), strict=True):
        for tensor, expected in zip(tensors, tensors_of(batch), strict=True):
            if tensor.dtype != expected.dtype or not torch.equal(tensor.cpu(), expected):
                raise AssertionError(f"{batch!r} differs from the CPU twin, with {settings}")


def every_field(job: Job, mode: dict[str, Any]) -> None:
    for shape in SHAPES:
        settings = {"fields": FIELDS} | shape
        with job.open(**SMALL | settings | mode) as loader:
            expect_twin(job, map(tensors_of, itertools.islice(loader, 4)), 4, **settings)


def slow_streams(job: Job, mode: dict[str, Any]) -> None:
    """Each batch is dropped long before the GPU reads it."""
    default, side, is_host = (
        torch.cuda.default_stream(),
        torch.cuda.Stream(),
        mode["device"] == "cpu",
    )
    for taking, using in [(default, default), (side, side), (side, default)]:
        with job.open(**SMALL | mode) as loader:
            copies, batches = [], iter(loader)
            while True:
                with torch.cuda.stream(taking):
                    tensors = tensors_of(next(batches, {}))
                if not tensors:
                    break
                if is_host and not tensors[0].is_pinned():
                    raise AssertionError("torch does not see the ring as pinned")
                using.wait_stream(taking)
                with torch.cuda.stream(using):
                    torch.cuda._sleep(SLEEP_CYCLES)
                    copies.append(
                        [it.cuda(non_blocking=True) if is_host else it.clone() for it in tensors]
                    )
        torch.cuda.synchronize()
        expect_twin(job, copies)


def kept_batches(job: Job, mode: dict[str, Any]) -> None:
    """More batches than slots are kept, past a seek, the daemon's death and the loader's end."""
    with job.open(**SMALL | mode) as loader:
        kept = [tensors_of(batch) for batch in loader]
        loader.set_epoch(0)
        again = [tensors_of(batch) for batch in itertools.islice(loader, 3)]
        kill_daemon(loader)
    expect_twin(job, kept)
    expect_twin(job, again, 3)


def auto_needs_no_fallback(job: Job, mode: dict[str, Any]) -> None:
    with job.open(**SMALL | mode) as loader:
        if (place := loader.stats()["expand_on"]) != "trainer-gpu":
            raise AssertionError(f"auto chose {place}")


def packed_attention(job: Job, mode: dict[str, Any]) -> None:
    """Results and gradients, against `sdpa` in 32 bits under the loader's own dense mask."""
    for dtype, window in itertools.product(ATTENTION_ERRORS, [None, 130]):
        settings = {"fields": ["cu_seqlens", "dense_mask"], "sliding_window": window}
        with job.open(**SMALL | settings | mode, max_segments=50) as loader:
            batch = next(loader)
        rows, _, width, _ = batch["dense_mask"].shape
        query, key, value = inputs = attention_inputs(rows, width, dtype)
        mask = PackedMask(Segments(batch["cu_seqlens"], batch.max_seqlen), window)
        packed = attend(query, key, value, mask).float()
        dense = scaled_dot_product_attention(
            query.float(), key.float(), value.float(), batch["dense_mask"], enable_gqa=True
        ).transpose(1, 2)

        weights = torch.randn_like(dense)
        found, expected = (
            (it, *torch.autograd.grad(it, inputs, weights)) for it in (packed, dense)
        )
        for ours, theirs in zip(found, expected, strict=True):
            error = float((ours - theirs).detach().float().norm() / theirs.detach().float().norm())
            if not error < ATTENTION_ERRORS[dtype]:
                raise AssertionError(f"off by {error:.2g} in {dtype}, with a window of {window}")


def attention_inputs(rows: int, width: int, dtype: Any) -> list[Any]:
    """Queries, keys and values, with four queries to a key."""
    return [
        torch.randn(rows, heads, width, 64, dtype=dtype, device="cuda", requires_grad=True)
        for heads in (8, 2, 2)
    ]


def check(job: Job) -> int:
    """Prints each result, and returns the number of failures."""
    checks = itertools.product(
        (GPU_MODES | HOST_MODES).items(), [every_field, slow_streams, kept_batches]
    )
    failures = 0
    once = [
        (("auto", {"device": "cuda"}), run) for run in (auto_needs_no_fallback, packed_attention)
    ]
    for (name, mode), run in [*checks, *once]:
        try:
            run(job, mode)
            verdict = "ok    "
        except Exception:
            traceback.print_exc()
            verdict, failures = "FAILED", failures + 1
        print(f"{verdict} {name}: {run.__name__.replace('_', ' ')}", flush=True)
    return failures
