"""What each mode costs a trainer: memory, Python's time, and time added to a step."""

import itertools
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch

from .job import GPU_MODES, Job, Sizes
from .report import Report

GOALS_US = {"trainer-gpu": 20, "cpu": 20, "daemon-gpu": 30}
TAKE_GOAL_US = 60


def measure(report: Report, job: Job, sizes: Sizes) -> None:
    for what, run in {
        "GPU memory, {} x {}".format(*sizes.attention): memory,
        "Python's time, {} x {}".format(*sizes.step): python_time,
        "a step bound by the GPU": gpu_bound,
        "a step bound by the host": host_bound,
    }.items():
        for mode in GPU_MODES:
            report.measure(f"{mode}: {what}", run, job, mode, sizes)


def memory(report: Report, name: str, job: Job, mode: str, sizes: Sizes) -> None:
    """It counts the whole card, so other work on it spoils the figure."""

    def free() -> int:
        torch.cuda.synchronize()
        return int(torch.cuda.mem_get_info()[0])

    before = free()
    with job.open(sizes.attention, **GPU_MODES[mode]) as loader:
        for _ in itertools.islice(loader, sizes.stressed):
            pass
        mebibytes = (before - free()) / 2**20
    report.add("measured", name, f"{mebibytes:.0f} MiB", mebibytes=mebibytes)


def python_time(report: Report, name: str, job: Job, mode: str, sizes: Sizes) -> None:
    """To take a waiting batch and drop the one before, after a millisecond asleep."""
    times = []
    with job.open(sizes.step, **GPU_MODES[mode]) as loader:
        batches = iter(loader)
        for _ in range(3 * sizes.steps):
            time.sleep(0.001)
            started = time.perf_counter()
            _batch = next(batches)
            times.append((time.perf_counter() - started) * 1e6)
    # One take in several makes the others' tensors, which the median leaves out.
    mean, median = statistics.fmean(times[sizes.steps :]), statistics.median(times[sizes.steps :])
    text, goal = f"{mean:.0f} µs a batch, median {median:.0f}", f"{TAKE_GOAL_US} µs"
    report.hold(name, text, goal, mean <= TAKE_GOAL_US, mean_us=mean, median_us=median)


def gpu_bound(report: Report, name: str, job: Job, mode: str, sizes: Sizes) -> None:
    text, values = added_to_a_step(job, mode, sizes, sizes.hidden)
    report.hold(name, text, f"{GOALS_US[mode]} µs", values["added_us"] <= GOALS_US[mode], **values)


def host_bound(report: Report, name: str, job: Job, mode: str, sizes: Sizes) -> None:
    text, values = added_to_a_step(job, mode, sizes, hidden=8)
    report.add("measured", name, text, **values)


def added_to_a_step(job: Job, mode: str, sizes: Sizes, hidden: int) -> tuple[str, dict[str, float]]:
    """Beside batches that are on the card already, in alternating runs."""
    step = step_of(hidden, sizes)

    def microseconds(batches: Iterator[Any]) -> float:
        return seconds_each(lambda: step(next(batches)["input_ids"]), sizes.steps) * 1e6

    with job.open(sizes.step, **GPU_MODES[mode]) as loader:
        fed = iter(loader)
        resident = itertools.cycle(
            [{"input_ids": next(fed)["input_ids"].clone()} for _ in range(4)]
        )
        microseconds(fed)
        pairs = [(microseconds(resident), microseconds(fed)) for _ in range(sizes.runs)]
    added = sorted(with_loader - without for without, with_loader in pairs)
    middle, step_us = statistics.median(added), statistics.median(it for it, _ in pairs)
    text = f"{middle:+.0f} µs ({added[0]:.0f} to {added[-1]:.0f}) on {step_us / 1000:.1f} ms"
    return text, {
        "added_us": middle,
        "least_us": added[0],
        "most_us": added[-1],
        "step_us": step_us,
    }


def step_of(hidden: int, sizes: Sizes) -> Callable[[Any], None]:
    """An embedding, and as many matrix products as take `step_s` on this machine."""
    table, weights, state = (
        torch.randn(rows, hidden, device="cuda", dtype=torch.float16)
        for rows in (257, hidden, sizes.step[0] * sizes.step[1])
    )
    product_s = min(seconds_each(lambda: state @ weights, sizes.repeats) for _ in range(3))
    products = max(1, round(sizes.step_s / product_s))

    def step(ids: Any) -> None:
        embedded = torch.nn.functional.embedding(ids.flatten(), table)
        for _ in range(products):
            embedded @ weights

    return step


def seconds_each(work: Callable[[], object], count: int) -> float:
    torch.cuda.synchronize()
    started = time.perf_counter()
    for _ in range(count):
        work()
    torch.cuda.synchronize()
    return (time.perf_counter() - started) / count
