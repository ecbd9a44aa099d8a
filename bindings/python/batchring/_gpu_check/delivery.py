"""Every mode against the CPU twin, in calm and under stress."""

import contextlib
import itertools
import warnings
from collections.abc import Mapping
from typing import Any

import torch

from .._errors import GpuError
from .job import CYCLES_IN_2_MS, GPU_MODES, HOST_MODES, Job, Shape, Sizes, kill_daemon
from .report import Report

FIELDS = [
    *["input_ids", "labels", "position_ids", "cu_seqlens", "shift_labels", "loss_mask"],
    *["attention_mask", "segment_ids", "source_ids", "document_ids", "dense_mask", "block_mask"],
]
FORMS: list[dict[str, Any]] = [
    {"fields": FIELDS, "mask_dtype": "bool", "max_segments": 80},
    {"fields": FIELDS, "mask_dtype": "float32", "sliding_window": 130},
    {"fields": FIELDS, "mask_dtype": "float16", "alignment": 1, "ignore_index": -1},
    {"fields": FIELDS, "mask_dtype": "bfloat16", "alignment": 1, "sliding_window": 1},
    {"fields": ["input_ids", "shift_labels", "position_ids"], "cp_rank": 1, "cp_size": 3},
]


def check(report: Report, job: Job, sizes: Sizes) -> None:
    for shape in sizes.checked:
        size, modes = "{} x {}".format(*shape), GPU_MODES | HOST_MODES
        with contextlib.ExitStack() as stack:
            # This loader keeps one daemon and one context for all the checks of the shape.
            try:
                anchor = stack.enter_context(job.open(shape, expand_on="daemon-gpu"))
            except GpuError as error:
                report.add("failed", f"daemon-gpu, {size}", str(error))
                modes = {name: mode for name, mode in modes.items() if "daemon-gpu" not in name}
                anchor = stack.enter_context(job.open(shape))
            for name, mode in modes.items():
                report.check(f"{name}: every field, {size}", every_field, job, shape, mode)
            if shape != sizes.checked[-1]:
                kill_daemon(anchor)
                continue
            report.check("auto: needs no fallback", auto_needs_no_fallback, job, shape)
            for name, mode in modes.items():
                report.check(f"{name}: the default ring", default_ring, job, shape, mode, sizes)
                report.check(f"{name}: slow streams", slow_streams, job, shape, mode, sizes)
                report.check(f"{name}: no take in a graph", no_take_in_a_graph, job, shape, mode)
            report.check("pinned host: a prefetcher", prefetcher, job, shape, sizes)
            report.check("every mode: kept batches", kept_batches, job, shape, modes)
    shape = sizes.checked[0]
    others = {"masked": job.masked(), "weighted": job.weighted(), "pairs": job.paired(shape)}
    for kind, other in others.items():
        check_kernels(report, kind, other, shape)


def check_kernels(report: Report, kind: str, job: Job, shape: Shape) -> None:
    """The two modes that run kernels, on a job with other fields."""
    with job.open(shape) as anchor:
        for name in ("trainer-gpu", "daemon-gpu"):
            report.check(f"{name}: every field, {kind}", every_field, job, shape, GPU_MODES[name])
        kill_daemon(anchor)


def tensors_of(batch: Mapping[str, Any]) -> list[Any]:
    nested = (value.values() if isinstance(value, dict) else [value] for value in batch.values())
    return list(itertools.chain(*nested))


def expect_twin(job: Job, shape: Shape, found: list[list[Any]], **settings: Any) -> None:
    """Holds `found` to the stream's first batches."""
    with job.open(shape, **settings, device="cpu", slots=2) as twin:
        for tensors, batch in zip(found, twin, strict=False):
            for tensor, expected in zip(tensors, tensors_of(batch), strict=True):
                if tensor.dtype != expected.dtype or not torch.equal(tensor.cpu(), expected):
                    raise AssertionError(f"{batch!r} differs from the CPU twin, with {settings}")


def every_field(job: Job, shape: Shape, mode: dict[str, Any]) -> None:
    for form in FORMS:
        if shape[1] % (2 * form.get("cp_size", 1)) and "cp_size" in form:
            continue
        with job.open(shape, **form, **mode, slots=2) as loader:
            found = [tensors_of(batch) for batch in itertools.islice(loader, 3)]
            expect_twin(job, shape, found, **form)
            spoil(found)


def spoil(batches: list[list[Any]]) -> None:
    """Memory is used again, and right bytes left in it would pass a kernel that writes nothing."""
    for tensor in itertools.chain(*batches):
        tensor.view(torch.uint8).fill_(0xA5)


def copied(tensors: list[Any], mode: dict[str, Any]) -> list[Any]:
    """Copies on the GPU, which are made when the current stream gets to them."""
    if mode["device"] == "cpu":
        return [tensor.cuda(non_blocking=True) for tensor in tensors]
    return [tensor.clone() for tensor in tensors]


def default_ring(job: Job, shape: Shape, mode: dict[str, Any], sizes: Sizes) -> None:
    """Only a large ring has long bursts, and many batches that are made at one take."""
    with job.open(shape, **mode) as loader:
        batches = itertools.islice(loader, 4 * sizes.stressed)
        copies = [copied(tensors_of(batch), mode) for batch in batches]
    expect_twin(job, shape, copies)


def slow_streams(job: Job, shape: Shape, mode: dict[str, Any], sizes: Sizes) -> None:
    """Each batch is dropped long before the GPU reads it."""
    default, side, other = torch.cuda.default_stream(), torch.cuda.Stream(), torch.cuda.Stream()
    is_host = mode["device"] == "cpu"
    # Each pair has the stream that takes a batch and the one that uses it. In this list they change
    # between batches that were made together.
    changing = [(side, side)] * 5 + [(other, other)] * 2
    for streams in [(default, default)], [(side, side)], [(side, default)], changing:
        with job.open(shape, **mode, slots=8) as loader:
            copies, batches = [], iter(loader)
            for taking, using in itertools.islice(itertools.cycle(streams), sizes.stressed):
                with torch.cuda.stream(taking):
                    tensors = tensors_of(next(batches))
                if is_host and not tensors[0].is_pinned():
                    raise AssertionError("torch does not see the ring as pinned")
                using.wait_stream(taking)
                with torch.cuda.stream(using):
                    torch.cuda._sleep(CYCLES_IN_2_MS)
                    copies.append(copied(tensors, mode))
        torch.cuda.synchronize()
        expect_twin(job, shape, copies)


def prefetcher(job: Job, shape: Shape, sizes: Sizes) -> None:
    """Each batch is copied on a stream that did not take it, and dropped long before that runs."""
    copies, side = [], torch.cuda.Stream()
    with job.open(shape, **HOST_MODES["pinned host"], slots=8) as loader:
        for batch in itertools.islice(loader, sizes.stressed):
            with torch.cuda.stream(side):
                torch.cuda._sleep(CYCLES_IN_2_MS)
                copies.append(tensors_of(batch.to("cuda", non_blocking=True)))
    torch.cuda.synchronize()
    expect_twin(job, shape, copies)


def no_take_in_a_graph(job: Job, shape: Shape, mode: dict[str, Any]) -> None:
    """The refusal loses no batch."""
    with job.open(shape, **mode, slots=8) as loader:
        found = [tensors_of(next(loader)) for _ in range(3)]
        # torch warns of a graph that is empty.
        with warnings.catch_warnings(), torch.cuda.graph(torch.cuda.CUDAGraph()):
            warnings.simplefilter("ignore")
            with contextlib.suppress(GpuError):
                next(loader)
                raise AssertionError("a batch was taken during a capture")
        found += [tensors_of(next(loader)) for _ in range(3)]
        expect_twin(job, shape, found)


def kept_batches(job: Job, shape: Shape, modes: dict[str, dict[str, Any]]) -> None:
    """More batches than slots are kept, past a seek, the daemon's death and the loader's end."""
    kept = []
    with contextlib.ExitStack() as stack:
        for mode in modes.values():
            loader = stack.enter_context(job.open(shape, **mode, slots=8))
            for count in (12, 3):
                loader.rewind()
                kept.append([tensors_of(batch) for batch in itertools.islice(loader, count)])
        kill_daemon(loader)
    for batches in kept:
        expect_twin(job, shape, batches)


def auto_needs_no_fallback(job: Job, shape: Shape) -> None:
    with job.open(shape, device="cuda") as loader:
        if (mode := loader.stats()["expand_on"]) != "trainer-gpu":
            raise AssertionError(f"auto chose {mode}")
