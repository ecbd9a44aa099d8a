"""What the benchmarks share: the job, its tokenizer, and readings of a daemon."""

import argparse
import os
import platform
import re
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import psutil

import batchring

TOKENIZER = "openai-community/gpt2"
EOS, SEQ_LEN, ROWS = 50256, 2048, 8
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "batchring", "benches")


def arguments(description: str | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("corpus", type=Path, help='a JSON Lines file of {"text": ...} records')
    parser.add_argument("--rounds", type=int, default=5, help="timed runs of each contender")
    return parser.parse_args()


def open_loader(corpus: Path, **settings: Any) -> batchring.Loader:
    job: Any = {"tokenizer": TOKENIZER, "seq_len": SEQ_LEN, "micro_batch_size": ROWS} | settings
    return batchring.Loader(corpus, **job)


def daemon_of(loader: batchring.Loader) -> psutil.Process:
    return psutil.Process(loader.stats()["daemon_pid"])


def stop_daemon(loader: batchring.Loader) -> None:
    """Close a loader and end its daemon, so that the next run pays for a start of its own."""
    daemon = daemon_of(loader)
    loader.close()
    daemon.kill()
    while daemon.is_running() and daemon.status() != psutil.STATUS_ZOMBIE:
        psutil.wait_procs([daemon], timeout=0.02)


def peak_memory_mb(process: psutil.Process) -> float:
    status = Path(f"/proc/{process.pid}/status").read_text()
    return int(re.findall(r"VmHWM:\s*(\d+) kB", status)[0]) * 1024 / 1e6


def cpu_seconds(process: psutil.Process) -> float:
    times = process.cpu_times()
    return times.user + times.system


def machine() -> str:
    models = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    cores, usable = os.cpu_count(), len(os.sched_getaffinity(0))
    if usable != cores:
        raise SystemExit("the daemon ignores taskset: limit the cores with a container's cpuset")
    return f"{cores} cores of {models[0] if models else platform.machine()}"


def spread(values: Sequence[float], digits: int = 2) -> str:
    low, middle, high = min(values), statistics.median(values), max(values)
    return f"{middle:.{digits}f} ({low:.{digits}f} to {high:.{digits}f})"


def verdict(what: str, found: object, goal: str, met: bool) -> bool:
    print(f"{'ok    ' if met else 'MISSED'} {what}: {found} (goal: {goal})", flush=True)
    return met
