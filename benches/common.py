"""What the benchmarks share: the job, its tokenizer, and readings of a daemon."""

import argparse
import functools
import json
import multiprocessing
import os
import platform
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

import corpus
import psutil

import batchring

ROOT, EXECUTABLE = Path(__file__).parent.parent, str(Path(sys.executable).with_name("batchring"))
TOKENIZER = "openai-community/gpt2"
EOS, SEQ_LEN, ROWS = 50256, 2048, 8
DOCUMENTS_A_CALL = 512
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "batchring", "benches")


Run = dict[str, float]
Result = TypeVar("Result")


def parser(description: str | None) -> argparse.ArgumentParser:
    made = argparse.ArgumentParser(description=description)
    about = 'a JSON Lines file of {"text": ...} records; by default one is built'
    made.add_argument("corpus", type=Path, nargs="?", help=about)
    made.add_argument("--rounds", type=int, default=5, help="timed runs of each contender")
    return made


def arguments(parser: argparse.ArgumentParser) -> argparse.Namespace:
    options = parser.parse_args()
    if options.corpus is None:
        options.corpus = CACHE / "corpus.jsonl"
        if not options.corpus.exists():
            corpus.build(options.corpus)
    options.corpus = options.corpus.resolve()
    return options


def texts_of(corpus: Path, enough_bytes: int = -1) -> list[str]:
    """The corpus's texts, or those of its first lines up to `enough_bytes`."""
    with corpus.open("rb") as file:
        return [json.loads(line)["text"] for line in file.readlines(enough_bytes)]


def as_json_lines(texts: list[str]) -> bytes:
    return "".join(json.dumps({"text": text}) + "\n" for text in texts).encode()


def in_fresh_process(function: Callable[..., Result], *arguments: object) -> Result:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
        return fresh.submit(with_default_start, function, *arguments).result()


def with_default_start(function: Callable[..., Result], *arguments: object) -> Result:
    """A spawned process would spawn its own workers too, where a trainer forks them."""
    multiprocessing.set_start_method("fork", force=True)
    return function(*arguments)


def better_of_two(run: Callable[[], Run]) -> Run:
    """A virtual machine is slow to provide memory that lay idle, and some engines take 1 GB."""
    return min(run(), run(), key=lambda it: it["seconds"])


@functools.cache
def bare_executable() -> str:
    command = ["cargo", "build", "--release", "--locked", "--bench=bare", "--message-format=json"]
    built = map(json.loads, subprocess.check_output(command, cwd=ROOT).splitlines())
    return str(next(it["executable"] for it in built if it.get("target", {}).get("name") == "bare"))


def build_take(folder: Path) -> Path:
    """A trainer in C; see take.c."""
    flags = subprocess.check_output([sys.executable, "-m", "batchring", "--c-flags"]).split()
    source, program = ROOT / "benches" / "take.c", folder / "take"
    subprocess.run(["cc", "-O2", source, *flags, "-o", program], check=True)
    return program


def run_bare(tokenizer_json: str, corpus: Path) -> Run:
    """`tokenizers` alone; see bare.rs."""
    command = [bare_executable(), tokenizer_json, str(corpus)]
    tokens, seconds = map(
        float, subprocess.run(command, capture_output=True, check=True).stdout.split()
    )
    return {"seconds": seconds, "rate": tokens / seconds / 1e6}


def run_fastokens(tokenizer_json: str, corpus: Path) -> Run:
    """fastokens on every core, from its loading on, over texts that are already in memory."""
    import fastokens

    texts = texts_of(corpus)
    started = time.perf_counter()
    tokenizer = fastokens.Tokenizer.from_file(tokenizer_json)
    calls = (texts[at : at + DOCUMENTS_A_CALL] for at in range(0, len(texts), DOCUMENTS_A_CALL))
    tokens = sum(len(tokenizer.encode_batch_flat(call)[0]) // 4 for call in calls)
    seconds = time.perf_counter() - started
    return {"seconds": seconds, "rate": tokens / seconds / 1e6}


def run_gigatoken(tokenizer_json: str, corpus: Path) -> Run:
    """gigatoken alone. It reads the file itself, and keeps the ids in memory."""
    import awkward  # noqa: F401
    import gigatoken

    started = time.perf_counter()
    source = gigatoken.JsonlFileSource([corpus])
    # In a process of `multiprocessing` it would use only one core.
    gigatoken.Tokenizer(tokenizer_json).encode_files(source, parallel=True)
    return {"seconds": time.perf_counter() - started}


def open_loader(corpus: Path, **settings: Any) -> batchring.Loader:
    job: Any = {"tokenizer": TOKENIZER, "seq_len": SEQ_LEN, "micro_batch_size": ROWS} | settings
    return batchring.Loader(corpus, **job)


def daemon_of(loader: batchring.Loader) -> psutil.Process:
    return psutil.Process(loader.stats()["daemon_pid"])


def stop_daemon(loader: batchring.Loader) -> None:
    """Close a loader and end its daemon, so that the next run pays for a start of its own."""
    daemon = daemon_of(loader)
    loader.close()
    end_daemon(daemon)


def end_daemon(daemon: psutil.Process) -> None:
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
