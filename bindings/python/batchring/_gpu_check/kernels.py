"""Each kernel beside a plain fill, and beside what torch offers in its place."""

import statistics
from collections.abc import Callable
from typing import Any

import torch

from .. import _native
from .._attention import fits_varlen
from .._loader import Loader
from . import attention
from .delivery import tensors_of
from .job import CYCLES_IN_2_MS, GPU_MODES, Job, Shape, Sizes
from .report import Report
from .steps import seconds_each

FILL_GOAL, TABLES_GOAL, ATTENTION_GOAL = 0.95, 20, 2.5


def measure(report: Report, job: Job, sizes: Sizes) -> None:
    for field, dtype, (rows, width) in sizes.kernels:
        what = {"default": "default fields", "dense_mask": f"dense_mask of {dtype}"}.get(
            field, field
        )
        report.measure(
            f"{what}, {rows} x {width}", beside_a_fill, job, field, dtype, (rows, width), sizes
        )
    for name, dropout in ("packed attention", 0.0), ("packed attention with dropout", 0.1):
        report.measure(name, packed_attention, job, sizes, dropout)
    # It compiles, and so takes longest.
    report.measure("block_mask beside create_block_mask", beside_torch, job, sizes)


def gpu_microseconds(work: Callable[[], object], runs: int) -> float:
    """The GPU's time alone: it is kept busy while Python puts the work on its stream."""
    times = []
    work()
    for _ in range(runs):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        torch.cuda._sleep(5 * CYCLES_IN_2_MS)
        start.record()
        work()
        end.record()
        torch.cuda.synchronize()
        times.append(start.elapsed_time(end) * 1000)
    return float(statistics.median(times))


def once_and_again(repeat: Callable[[int], object], sizes: Sizes) -> tuple[float, float]:
    """The time of `repeat(1)`, and what each further repeat adds. That leaves out any upload."""
    once = gpu_microseconds(lambda: repeat(1), sizes.runs)
    often = gpu_microseconds(lambda: repeat(1 + sizes.repeats), sizes.runs)
    # Noise may leave no difference. The mean, which errs on the slow side, then stands for it.
    return once, (often - once) / sizes.repeats if often > once else often / (1 + sizes.repeats)


def expansion(loader: Loader, sizes: Sizes) -> tuple[float, float]:
    """The kernels' time with their upload, and without."""

    def repeat(count: int) -> None:
        _native.repeat_kernels(count)
        try:
            next(loader)
        finally:
            _native.repeat_kernels(1)

    return once_and_again(repeat, sizes)


def open_for_timing(job: Job, shape: Shape, **settings: Any) -> Loader:
    """With two slots, a take launches one batch's kernels and no more."""
    return job.open(shape, **GPU_MODES["trainer-gpu"], slots=2, **settings)


def beside_a_fill(
    report: Report, name: str, job: Job, field: str, dtype: str, shape: Shape, sizes: Sizes
) -> None:
    form = {} if field == "default" else {"fields": [field], "mask_dtype": dtype}
    with open_for_timing(job, shape, **form) as loader:
        size = sum(tensor.nbytes for tensor in tensors_of(next(loader)))
        words = torch.empty(size // 4, dtype=torch.int32, device="cuda")
        _, fill = once_and_again(lambda count: [words.zero_() for _ in range(count)], sizes)
        with_upload, alone = expansion(loader, sizes)
    text = f"{alone:.1f} µs, {fill / alone:.0%} of a fill's speed"
    text += f"; {with_upload:.1f} µs with the upload"
    values = {"kernel_us": alone, "fill_us": fill, "with_upload_us": with_upload, "bytes": size}
    if field == "dense_mask":
        report.hold(name, text, f"{FILL_GOAL:.0%}", fill / alone >= FILL_GOAL, **values)
    else:
        report.add("measured", name, text, **values)


def beside_torch(report: Report, name: str, job: Job, sizes: Sizes) -> None:
    from torch.nn.attention.flex_attention import create_block_mask

    with open_for_timing(job, sizes.attention, fields=["segment_ids"]) as loader:
        segments = next(loader)["segment_ids"]

    def sees(row: Any, _: Any, query: Any, key: Any) -> Any:
        return (key <= query) & (segments[row, query] == segments[row, key])

    create, (rows, width) = torch.compile(create_block_mask), sizes.attention
    with attention.compiling():
        theirs = gpu_microseconds(
            lambda: create(sees, rows, None, width, width, device="cuda"), sizes.runs
        )
    with open_for_timing(job, sizes.attention, fields=["block_mask"]) as loader:
        with_upload, alone = expansion(loader, sizes)
    text = f"{theirs / with_upload:.1f} times as fast with the upload, {theirs / alone:.1f} without"
    values = {"kernel_us": alone, "with_upload_us": with_upload, "torch_us": theirs}
    report.hold(name, text, f"{TABLES_GOAL} times", theirs / with_upload >= TABLES_GOAL, **values)


def packed_attention(report: Report, name: str, job: Job, sizes: Sizes, dropout: float) -> None:
    """Forward and backward, beside `sdpa` under the dense mask.

    Each batch is new and the clock is the host's, so a kernel that plans for each shape shows.
    """
    inputs = attention.attention_inputs(sizes.attention, torch.bfloat16, 2, needs_grad=True)

    def microseconds(adapter: Callable[..., Any], fields: list[str] | None) -> float:
        with open_for_timing(job, sizes.attention, fields=fields) as loader:

            def work() -> None:
                adapter(next(loader), None, inputs, dropout).sum().backward()

            work()
            return seconds_each(work, sizes.repeats) * 1e6

    ours = microseconds(attention.packed, None)
    theirs = microseconds(attention.dense, ["dense_mask"])
    is_varlen = not dropout and fits_varlen(inputs[0], inputs[2])
    kernel = "varlen_attn" if is_varlen else "sdpa over documents"
    text = (
        f"{ours / 1000:.2f} ms by {kernel}, {theirs / ours:.1f} times as fast as sdpa under a mask"
    )
    is_met = theirs / ours >= ATTENTION_GOAL
    report.hold(name, text, f"{ATTENTION_GOAL} times", is_met, packed_us=ours, masked_us=theirs)
