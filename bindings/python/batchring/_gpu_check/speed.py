"""The kernels beside the card's limits and torch's own, and what each mode costs a trainer."""

import itertools
import statistics
import time
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch.nn.attention.flex_attention import create_block_mask
from torch.nn.functional import scaled_dot_product_attention

from .._attention import PackedMask, Segments, attend, fits_varlen
from .._errors import Error
from .correctness import SLEEP_CYCLES, attention_inputs
from .job import GPU_MODES, Job, kill_daemon


class Sizes(NamedTuple):
    rows: int
    seq_len: int
    hidden: int
    steps: int


FULL_SIZE = Sizes(rows=8, seq_len=8192, hidden=4096, steps=30)


def report(job: Job, sizes: Sizes) -> None:
    shape = {"seq_len": sizes.seq_len, "micro_batch_size": sizes.rows, "repeat": True}
    print(f"batches of {sizes.rows} x {sizes.seq_len}; medians", flush=True)
    for measure in (memory, dense_mask, block_tables, packed_attention, training):
        try:
            measure(job, shape, sizes)
        except (Error, RuntimeError) as error:
            print(f"{measure.__name__} was not measured: {error}", flush=True)


def show(what: str, found: str, goal: str, met: bool) -> None:
    print(f"{'met   ' if met else 'MISSED'} {what}: {found} (goal: {goal})", flush=True)


def gpu_milliseconds(work: Callable[[], object], runs: int) -> float:
    """The GPU's time alone: it is kept busy while Python puts the work on its stream."""
    times = []
    for _ in range(runs):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        torch.cuda._sleep(4 * SLEEP_CYCLES)
        start.record()
        work()
        end.record()
        torch.cuda.synchronize()
        times.append(start.elapsed_time(end))
    return float(statistics.median(times))


def expand_milliseconds(job: Job, shape: dict[str, Any], runs: int, **settings: Any) -> float:
    """The upload of a compact batch, and the kernels."""
    with job.open(**shape, **GPU_MODES["trainer-gpu"], slots=2, **settings) as loader:
        return gpu_milliseconds(iter(loader).__next__, runs)


def dense_mask(job: Job, shape: dict[str, Any], sizes: Sizes) -> None:
    for dtype in (torch.bool, torch.bfloat16):
        size = sizes.rows * sizes.seq_len**2 * dtype.itemsize
        ours = expand_milliseconds(job, shape, sizes.steps, fields=["dense_mask"], mask_dtype=dtype)
        fill = gpu_milliseconds(
            torch.empty(size // 4, dtype=torch.int32, device="cuda").zero_, sizes.steps
        )
        rates = f"{size / ours / 1e6:.0f} GB/s with the upload, {fill / ours:.0%} of a plain fill"
        show(f"dense mask, {dtype}", rates, "80%", fill / ours >= 0.8)


def block_tables(job: Job, shape: dict[str, Any], sizes: Sizes) -> None:
    segments = next(iter(job.open(**shape, fields=["segment_ids"], device="cpu")))[
        "segment_ids"
    ].cuda()

    def sees(row: Any, _: Any, query: Any, key: Any) -> Any:
        return (key <= query) & (segments[row, query] == segments[row, key])

    create, sides = torch.compile(create_block_mask), (sizes.seq_len, sizes.seq_len)
    theirs = gpu_milliseconds(
        lambda: create(sees, sizes.rows, None, *sides, device="cuda"), sizes.steps
    )
    ours = expand_milliseconds(job, shape, sizes.steps, fields=["block_mask"])
    found = f"{ours:.3f} ms, {theirs / ours:.1f} times as fast as compiled create_block_mask"
    show("block tables", found, "10 times", theirs / ours >= 10)


def packed_attention(job: Job, shape: dict[str, Any], sizes: Sizes) -> None:
    with job.open(**shape, fields=["cu_seqlens", "dense_mask"], device="cuda", slots=2) as loader:
        batch = next(loader)
    query, key, value = attention_inputs(sizes.rows, sizes.seq_len, torch.bfloat16)

    def packed() -> None:
        mask = PackedMask(Segments(batch["cu_seqlens"], batch.max_seqlen))
        attend(query, key, value, mask).sum().backward()

    def dense() -> None:
        # As transformers does it under a mask.
        keys, values = key.repeat_interleave(4, 1), value.repeat_interleave(4, 1)
        scaled_dot_product_attention(query, keys, values, batch["dense_mask"]).sum().backward()

    ours, theirs = (gpu_milliseconds(work, sizes.steps) for work in (packed, dense))
    kernel = "varlen_attn" if fits_varlen(query, value) else "sdpa over documents"
    found = f"{ours:.2f} ms by {kernel}, {theirs / ours:.1f} times as fast as sdpa under a mask"
    show("packed attention", found, "2.5 times", theirs / ours >= 2.5)


def training(job: Job, shape: dict[str, Any], sizes: Sizes) -> None:
    def weights(rows: int) -> Any:
        made = torch.randn(rows, sizes.hidden, device="cuda", dtype=torch.bfloat16) / 64
        return made.requires_grad_()

    table, layers = weights(257), [weights(sizes.hidden) for _ in range(8)]

    def seconds(batches: Iterable[Any]) -> float:
        torch.cuda.synchronize()
        started = time.perf_counter()
        for batch in itertools.islice(batches, sizes.steps):
            state = torch.nn.functional.embedding(batch["input_ids"], table)
            for layer in layers:
                state = (state @ layer).relu()
            state.sum().backward()
        torch.cuda.synchronize()
        return time.perf_counter() - started

    for name, mode in GPU_MODES.items():
        with job.open(**shape | mode) as loader:
            resident = [
                {"input_ids": it["input_ids"].clone()}
                for it in itertools.islice(loader, sizes.steps)
            ]
            seconds(resident)
            runs = [(seconds(resident), seconds(loader)) for _ in range(5)]
        slowed = statistics.median(fed / still - 1 for still, fed in runs)
        found = f"{slowed:+.2%} on a step of {runs[0][0] / sizes.steps * 1000:.0f} ms"
        show(f"training, {name}", found, "under 1%", slowed < 0.01)


def memory(job: Job, shape: dict[str, Any], _: Sizes) -> None:
    """It counts the whole card, so other work on it spoils the figure."""

    def free() -> int:
        torch.cuda.synchronize()
        return int(torch.cuda.mem_get_info()[0])

    # The daemon of the checks before must not leave in the middle of a measurement.
    time.sleep(3)
    for name, mode in GPU_MODES.items():
        torch.cuda.empty_cache()
        before = free()
        with job.open(**shape | mode) as loader:
            held = list(itertools.islice(loader, 2))
            print(f"       GPU memory, {name}: {(before - free()) / 2**20:.0f} MiB", flush=True)
            held.clear()
            kill_daemon(loader)
