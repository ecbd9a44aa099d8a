"""The older dataset interfaces: how fast they read and pack, and in how much memory."""

import re
import statistics
import sys
import tempfile
import threading
import time
import warnings
from pathlib import Path
from typing import Any

import common
import numpy as np
from common import SEQ_LEN, in_fresh_process, spread, verdict
from huggingface_hub import hf_hub_download

from batchring import compat

ID_FILE_BYTES, VOCAB_SIZE = 10**9, 39352


def daemon_rate(corpus: Path) -> float:
    """Tokens a second over one epoch of the main job, with the daemon's start."""
    started = time.perf_counter()
    loader = common.open_loader(corpus)
    tokens = sum(batch.num_tokens for batch in loader)
    seconds = time.perf_counter() - started
    common.stop_daemon(loader)
    return tokens / seconds


def dataset_rate(corpus: Path, vocabulary: tuple[str, str], overflow: Any) -> tuple[float, float]:
    """The corpus's tokens a second, all of which are tokenized, and the share that rows keep."""
    warnings.simplefilter("ignore")
    started = time.perf_counter()
    dataset = compat.HetuJsonDataset(corpus, "text", SEQ_LEN, *vocabulary, overflow=overflow)
    seconds = time.perf_counter() - started
    stats = dataset.stats()
    return stats["tokens"] / seconds, 1 - stats["truncated_tokens"] / stats["tokens"]


def check_building(corpus: Path, rounds: int) -> list[bool]:
    vocabulary = tuple(hf_hub_download(common.TOKENIZER, it) for it in ("vocab.json", "merges.txt"))
    # Untimed, so that every timed run finds the corpus and the tokenizer's files cached.
    daemon_rate(corpus)
    daemon: list[float] = []
    runs: dict[str, list[tuple[float, float]]] = {"truncate": [], "split": []}
    for _ in range(rounds):
        daemon.append(in_fresh_process(daemon_rate, corpus) / 1e6)
        for overflow, found in runs.items():
            found.append(in_fresh_process(dataset_rate, corpus, vocabulary, overflow))
    print(f"daemon: {spread(daemon, 1)} M tokens/s with start-up")
    met = []
    for overflow, found in runs.items():
        rates, kept = [rate / 1e6 for rate, _ in found], found[0][1]
        print(f'HetuJsonDataset, "{overflow}": {spread(rates, 1)} M tokens/s, {kept:.0%} kept')
        ratios = np.divide(rates, daemon).tolist()
        met.append(
            verdict("beside the daemon", spread(ratios), "0.6", statistics.median(ratios) >= 0.6)
        )
    return met


def packing_seconds(count: int) -> float:
    lengths = np.random.default_rng(0).lognormal(5, 1, count).astype(int).clip(1, SEQ_LEN)
    bucket = compat.Bucket(-1, SEQ_LEN, 128)
    for length in sorted(lengths.tolist()):
        bucket.add_data(np.arange(length), length)
    started = time.perf_counter()
    bucket.pack_data(None, False)
    seconds = time.perf_counter() - started
    assert sum(bucket.packed_valid_lengths()) == lengths.sum()
    return seconds


def check_packing(rounds: int) -> bool:
    runs = [
        [in_fresh_process(packing_seconds, it) for it in (10_000, 100_000)] for _ in range(rounds)
    ]
    small, large = 1000 * np.array(runs).T
    print(f"pack_data: {spread(small, 0)} ms for 10,000 sequences, {spread(large, 0)} for 100,000")
    ratios = (large / small).tolist()
    return verdict("pack_data's growth", spread(ratios, 1), "15", statistics.median(ratios) <= 15)


def private_mb() -> float:
    """Resident memory that no file backs."""
    status = Path("/proc/self/status").read_text()
    return int(re.findall(r"RssAnon:\s*(\d+) kB", status)[0]) * 1024 / 1e6


def write_ids(path: Path, line_length: int) -> None:
    ids = np.random.default_rng(0).integers(
        VOCAB_SIZE, size=(2_000_000 // line_length, line_length)
    )
    piece = "".join(" ".join(map(str, line)) + "\n" for line in ids.tolist()).encode()
    with path.open("wb") as file:
        while file.tell() < ID_FILE_BYTES:
            file.write(piece)


def read_ids(path: Path, window_size: int) -> tuple[float, str]:
    """The most memory that building and one whole shuffled pass add, sampled every 5 ms."""
    readings, done = [private_mb()], threading.Event()

    def watch() -> None:
        while not done.wait(0.005):
            readings.append(private_mb())

    threading.Thread(target=watch, daemon=True).start()
    started = time.perf_counter()
    dataset = compat.TokenIDDataset(path, window_size, VOCAB_SIZE, VOCAB_SIZE - 1, shuffle=True)
    built = time.perf_counter()
    count = sum(1 for _ in dataset)
    rate = count / (time.perf_counter() - built)
    done.set()
    assert count == len(dataset)
    summary = f"{count:,} lines indexed in {built - started:.1f} s; {rate:,.0f} windows/s shuffled"
    return max(readings) - readings[0], summary


def check_memory() -> bool:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "ids.txt")
        write_ids(path, line_length=192)
        added, summary = in_fresh_process(read_ids, path, 128)
        print(f"TokenIDDataset: {path.stat().st_size / 1e9:.2f} GB, {summary}")
    return verdict("its private memory beyond imports, MB", round(added), "100", added < 100)


def main() -> None:
    options = common.arguments(common.parser(__doc__))
    size = options.corpus.stat().st_size / 1e6
    print(f"{common.machine()}; {size:.0f} MB; medians and ranges")
    met = check_building(options.corpus, options.rounds)
    sys.exit(0 if all([*met, check_packing(options.rounds), check_memory()]) else 1)


if __name__ == "__main__":
    main()
