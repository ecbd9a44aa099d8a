"""What a GPU batch costs in Python's time and in calls into the driver, measured without a GPU.

scripts/bench gpu_take

The driver is the tests' stand-in, whose calls do next to nothing, and torch makes CPU tensors. So
this is the time in Python, torch and the library, and a real driver adds its own.
"""

import collections
import ctypes
import importlib.util
import os
import runpy
import statistics
import subprocess
import tempfile
import time
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

import common

import batchring

MODES, ROUNDS, WARM_UP, TAKES = ["trainer-gpu", "daemon-gpu", "cpu"], 3, 100, 1000
JOB: Any = {"tokenizer": "builtin", "seq_len": 1024, "micro_batch_size": 4, "repeat": True}
COUNTED = {
    "uploads": "cuMemcpyHtoDAsync_v2",
    "launches": "cuLaunchKernel",
    "events recorded": "cuEventRecord",
    "events made": "cuEventCreate",
}


def build_driver(folder: Path) -> None:
    tests, nvidia = common.ROOT / "tests" / "gpu", importlib.util.find_spec("nvidia")
    assert nvidia and nvidia.submodule_search_locations, "torch brings NVIDIA's headers"
    header = next(Path(nvidia.submodule_search_locations[0]).glob("*/include/cuda.h"))
    translate = runpy.run_path(str(tests / "ptx_to_c.py"))["translate"]
    (folder / "kernels.c").write_text(translate((common.ROOT / "kernels/expand.ptx").read_text()))
    flags = ["-O1", "-shared", "-fPIC", f"-I{folder}", f"-I{header.parent}"]
    subprocess.run(["gcc", *flags, tests / "stand_in.c", "-o", folder / "libcuda.so.1"], check=True)


def open_on_stand_in(data: Path, mode: str) -> batchring.Loader:
    import torch

    pointer, from_dlpack = ctypes.pythonapi.PyCapsule_GetPointer, torch.from_dlpack
    pointer.restype, pointer.argtypes = ctypes.c_void_p, [ctypes.py_object, ctypes.c_char_p]

    def as_cpu_tensor(capsule: object) -> object:
        ctypes.c_int32.from_address(pointer(capsule, b"dltensor") + 8).value = 1
        return from_dlpack(capsule)

    stream, host = SimpleNamespace(cuda_stream=0), torch.device("cpu")
    torch.cuda.is_available = torch.cuda.is_initialized = torch.cuda.init = lambda: True
    torch.cuda.current_stream = torch.cuda.default_stream = lambda _: stream
    torch._C._cuda_getCurrentRawStream, torch.from_dlpack = abs, as_cpu_tensor
    with mock.patch("torch.device", lambda *_: host):
        return batchring.Loader(data, **JOB | {"device": "cuda:0", "expand_on": mode})


def take(loader: batchring.Loader, count: int) -> list[float]:
    """Each take's µs, after a millisecond asleep. That includes dropping the batch before."""
    batches, times = iter(loader), []
    for _ in range(count):
        time.sleep(0.001)
        started = time.perf_counter()
        _batch = next(batches)
        times.append((time.perf_counter() - started) * 1e6)
    return times


def take_times(data: Path, mode: str) -> list[float]:
    loader = open_on_stand_in(data, mode)
    times = take(loader, WARM_UP + TAKES)
    common.stop_daemon(loader)
    return times[WARM_UP:]


def print_calls(data: Path, mode: str) -> None:
    with tempfile.TemporaryDirectory() as traces:
        os.environ["STAND_IN_TRACE"] = traces
        loader = open_on_stand_in(data, mode)
        take(loader, WARM_UP)
        for trace in Path(traces).iterdir():
            os.truncate(trace, 0)
        take(loader, TAKES)
        for trace in sorted(Path(traces).iterdir()):
            calls = collections.Counter(trace.read_text().split())
            counts = ", ".join(f"{calls[name] / TAKES:.2f} {it}" for it, name in COUNTED.items())
            print(f"       in the {trace.name}: {calls.total() / TAKES:.2f} calls, with {counts}")
        common.stop_daemon(loader)


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        build_driver(folder)
        # One window holds all that is taken, so the daemon does not tokenize meanwhile.
        data = folder / "data.txt"
        data.write_text("".join("word " * (20 + it % 200) + "\n" for it in range(20_000)))
        os.environ.update(LD_LIBRARY_PATH=name, STAND_IN_IDLE="1", STAND_IN_REFUSALS="0")
        print(f"{common.machine()}; 4 x 1024, default fields; µs and driver calls a batch")
        for mode in MODES:
            rounds = [common.in_fresh_process(take_times, data, mode) for _ in range(ROUNDS)]
            means = [statistics.fmean(times) for times in rounds]
            medians = [statistics.median(times) for times in rounds]
            found = f"mean {common.spread(means, 0)}, median {common.spread(medians, 0)}"
            common.verdict(mode, found, "60", statistics.median(means) <= 60)
            common.in_fresh_process(print_calls, data, mode)


if __name__ == "__main__":
    main()
