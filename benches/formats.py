"""Other formats beside plain JSON Lines, `prepare` beside bare tokenizing, and both at scale.

Copies of the corpus go to a temporary folder, which needs 30 times its size.
"""

import gzip
import itertools
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import common
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import zstandard
from common import EXECUTABLE, spread, texts_of, verdict
from huggingface_hub import hf_hub_download

SHARE_OF_PLAIN = {"jsonl.zst": 0.8, "parquet": 0.8, "jsonl.gz": 0.65}
SMALL_FILES, RANKS = 100_000, 64


class Run(NamedTuple):
    rate: float
    peak_mb: float


def save_as(kind: str, corpus: Path, copies: int, scratch: Path) -> Path:
    """One file with each library's defaults; for Parquet that is snappy and huge row groups."""
    path = scratch / f"{copies}.{kind}"
    if kind == "parquet":
        pq.write_table(
            pa.table({"text": pa.chunked_array([pa.array(texts_of(corpus))] * copies)}), path
        )
        return path
    encoders: dict[str, Callable[[bytes], bytes]] = {
        "jsonl": bytes,
        "jsonl.gz": lambda data: gzip.compress(data, 6),
        "jsonl.zst": zstandard.compress,
    }
    with path.open("wb") as file:
        file.writelines(itertools.repeat(encoders[kind](corpus.read_bytes()), copies))
    return path


def time_epoch(data: Path, **settings: Any) -> Run:
    """Millions of tokens a second, with the daemon's start."""
    started = time.perf_counter()
    loader = common.open_loader(data, **settings)
    tokens = sum(batch.num_tokens for batch in loader)
    rate = tokens / (time.perf_counter() - started) / 1e6
    peak_mb = common.peak_memory_mb(common.daemon_of(loader))
    common.stop_daemon(loader)
    return Run(rate, peak_mb)


def time_prepare(data: Path, tokenizer_json: str, out: Path) -> float:
    """Seconds from the command's start until all is safely on disk."""
    shutil.rmtree(out, ignore_errors=True)
    os.sync()
    started = time.perf_counter()
    command = [EXECUTABLE, "prepare", data, "--tokenizer", tokenizer_json, "--out", out]
    subprocess.run(list(map(str, command)), check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - started


def check_rates(corpus: Path, _: str, scratch: Path, rounds: int) -> list[bool]:
    files = {"jsonl": corpus} | {kind: save_as(kind, corpus, 1, scratch) for kind in SHARE_OF_PLAIN}
    os.sync()
    rates = np.array([[time_epoch(path).rate for path in files.values()] for _ in range(rounds)]).T
    for kind, row in zip(files, rates, strict=True):
        print(f"{kind:10} {spread(row.tolist(), 1)} M tokens/s")
    shares = zip(SHARE_OF_PLAIN.items(), (rates[1:] / rates[0]).tolist(), strict=True)
    return [
        verdict(f"{kind} over plain", spread(found), str(goal), statistics.median(found) >= goal)
        for (kind, goal), found in shares
    ]


def check_prepare(corpus: Path, tokenizer_json: str, scratch: Path, rounds: int) -> list[bool]:
    def ratio() -> float:
        theirs = common.better_of_two(
            lambda: common.in_fresh_process(common.run_gigatoken, tokenizer_json, corpus)
        )
        ours = min(time_prepare(corpus, tokenizer_json, scratch / "prepared") for _ in range(2))
        return theirs["seconds"] / ours

    ratios = [ratio() for _ in range(rounds)]
    is_met = statistics.median(ratios) >= 2
    return [verdict("prepare beside gigatoken alone", spread(ratios), "2", is_met)]


def check_scale(corpus: Path, tokenizer_json: str, scratch: Path, _: int) -> list[bool]:
    met = []
    for kind in ["jsonl", *SHARE_OF_PLAIN, "prepared"]:
        runs, cacheless = [], []
        for copies in 1, 10:
            data = save_as("jsonl" if kind == "prepared" else kind, corpus, copies, scratch)
            if kind == "prepared":
                seconds = time_prepare(data, tokenizer_json, scratch / kind)
                print(f"prepare, {copies} times the corpus: {seconds:.1f} s")
            os.sync()
            is_raw = kind != "prepared"
            runs.append(time_epoch(data) if is_raw else time_epoch(scratch / kind, tokenizer=None))
            # Without a cache of words to fill, what is left is the loader's own memory.
            cacheless += [time_epoch(data, tokenizer="builtin").peak_mb] if kind == "jsonl" else []
            data.unlink()
        once, tenfold = runs
        found = (
            f"{once.rate:.1f} to {tenfold.rate:.1f} M tokens/s, "
            f"{once.peak_mb:.0f} to {tenfold.peak_mb:.0f} MB"
        )
        is_flat = tenfold.rate >= 0.8 * once.rate and tenfold.peak_mb <= 1.2 * once.peak_mb
        met.append(verdict(f"{kind} at ten times", found, "no worse by 20%", is_flat))
        if cacheless:
            print(f"       with the builtin tokenizer: {cacheless[0]:.0f} to {cacheless[1]:.0f} MB")
    return met


def check_small_files(corpus: Path, _: str, scratch: Path, rounds: int) -> list[bool]:
    met, texts = [], texts_of(corpus)
    encoders: dict[str, Callable[[str], bytes]] = {
        "txt": str.encode,
        "jsonl.gz": lambda text: gzip.compress(json.dumps({"text": text}).encode(), 1),
    }
    for kind, encode in encoders.items():
        folder = scratch / "small"
        folder.mkdir()
        for number, text in zip(range(SMALL_FILES), itertools.cycle(texts)):
            (folder / f"{number}.{kind}").write_bytes(encode(text))
        os.sync()
        seconds = []
        for _round in range(rounds):
            started = time.perf_counter()
            loader = common.open_loader(folder, format="text" if kind == "txt" else "auto")
            next(iter(loader))
            seconds.append(time.perf_counter() - started)
            common.stop_daemon(loader)
        what = f"first batch of {SMALL_FILES:,} .{kind} files, s"
        met.append(verdict(what, spread(seconds), "5", statistics.median(seconds) <= 5))
        shutil.rmtree(folder)
    return met


def daemon_seconds(prepared: Path, ranks: range) -> float:
    """The daemon's CPU time for an epoch of these ranks, which read in step."""
    loaders = [
        common.open_loader(prepared, tokenizer=None, rank=at, world_size=RANKS) for at in ranks
    ]
    for _ in zip(*loaders, strict=True):
        pass
    seconds = common.cpu_seconds(common.daemon_of(loaders[0]))
    for loader in loaders[1:]:
        loader.close()
    common.stop_daemon(loaders[0])
    return seconds


def check_ranks(corpus: Path, tokenizer_json: str, scratch: Path, rounds: int) -> list[bool]:
    data, prepared = save_as("jsonl", corpus, 10, scratch), scratch / "prepared"
    time_prepare(data, tokenizer_json, prepared)
    data.unlink()
    pairs = [
        [daemon_seconds(prepared, range(count)) for count in (1, RANKS)] for _ in range(rounds)
    ]
    one, everyone = np.array(pairs).T.tolist()
    print(f"daemon's CPU for ten corpora: one rank {spread(one)} s, all {spread(everyone)} s")
    shares = np.divide(one, everyone).tolist()
    what = f"one rank over {RANKS}"
    return [verdict(what, spread(shares, 3), "0.1", statistics.median(shares) < 0.1)]


CHECKS = {
    "rates": check_rates,
    "prepare": check_prepare,
    "scale": check_scale,
    "small-files": check_small_files,
    "ranks": check_ranks,
}


def main() -> None:
    parser = common.parser(__doc__)
    parser.add_argument("--only", nargs="+", choices=CHECKS, default=list(CHECKS))
    options = common.arguments(parser)
    tokenizer_json = hf_hub_download(common.TOKENIZER, "tokenizer.json")
    print(f"{common.machine()}; {options.corpus.stat().st_size / 1e6:.0f} MB; medians and ranges")
    # Untimed, so that every timed run finds the corpus and the tokenizer's files cached.
    time_epoch(options.corpus)
    met = []
    for name in options.only:
        with tempfile.TemporaryDirectory() as scratch:
            met += CHECKS[name](options.corpus, tokenizer_json, Path(scratch), options.rounds)
    sys.exit(0 if all(met) else 1)


if __name__ == "__main__":
    main()
