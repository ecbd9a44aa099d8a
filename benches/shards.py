"""Compressed and Parquet shards: how well they mix, how fast they are read, and how soon."""

import gzip
import itertools
import json
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import common
import datasets
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import zstandard
from common import SEQ_LEN, spread, texts_of, verdict
from formats import time_epoch, time_prepare
from huggingface_hub import hf_hub_download

SHARDS, TOPICS, STEP_ROWS = 160, 10, 256
KINDS = ["jsonl.zst", "jsonl.gz", "parquet"]
FIRST_LETTER, LETTERS_A_TOPIC = ord("#"), 5


def encode(kind: str, texts: Sequence[str]) -> bytes:
    if kind == "parquet":
        pq.write_table(pa.table({"text": texts}), sink := pa.BufferOutputStream())
        return bytes(sink.getvalue())
    lines = "".join(json.dumps({"text": it}, ensure_ascii=False) + "\n" for it in texts).encode()
    if kind == "jsonl.gz":
        return gzip.compress(lines, 6)
    return zstandard.compress(lines) if kind == "jsonl.zst" else lines


def save_shards(kind: str, texts: Sequence[str], folder: Path) -> Path:
    folder.mkdir()
    edges = [len(texts) * at // SHARDS for at in range(SHARDS + 1)]
    for number, (start, end) in enumerate(itertools.pairwise(edges)):
        (folder / f"{number:03}.{kind}").write_bytes(encode(kind, texts[start:end]))
    return folder


def sorted_topics(corpus: Path) -> list[str]:
    """Documents with the corpus's lengths, in which every letter tells the topic."""
    rng = np.random.default_rng(0)
    lengths = rng.permutation([min(len(it), 4 * SEQ_LEN) + 1 for it in texts_of(corpus)])
    lowest = FIRST_LETTER + LETTERS_A_TOPIC * (np.arange(len(lengths)) * TOPICS // len(lengths))
    return [
        rng.integers(low, low + LETTERS_A_TOPIC, length, np.uint8).tobytes().decode()
        for low, length in zip(lowest, lengths, strict=True)
    ]


def distance(steps: Iterable[np.ndarray]) -> float:
    """The mean total variation distance of steps of letters from their sum, the last step aside."""
    letters = slice(FIRST_LETTER, FIRST_LETTER + TOPICS * LETTERS_A_TOPIC)
    found = np.array([np.bincount(it.ravel(), minlength=256)[letters] for it in steps])
    counts = found.reshape(len(found), TOPICS, -1).sum(2)
    shares = counts[:-1] / counts[:-1].sum(1, keepdims=True)
    return float(np.abs(shares - counts.sum(0) / counts.sum()).sum(1).mean() / 2)


def distance_concatenated(texts: Iterable[str]) -> float:
    letters, step = np.frombuffer("".join(texts).encode(), np.uint8), STEP_ROWS * SEQ_LEN
    return distance(letters[at : at + step] for at in range(0, len(letters), step))


def distance_loaded(folder: Path, **settings: int) -> float:
    loader = common.open_loader(
        folder, tokenizer="builtin", micro_batch_size=STEP_ROWS, fields=["input_ids"], **settings
    )
    found = distance(batch["input_ids"] for batch in loader)
    common.stop_daemon(loader)
    return found


def check_mixing(corpus: Path, scratch: Path, _: int) -> list[bool]:
    texts, met = sorted_topics(corpus), []
    for kind in KINDS:
        found = distance_loaded(save_shards(kind, texts, scratch / kind))
        met.append(verdict(f"mixing of {kind}", f"{found:.3f}", "0.25", found <= 0.25))
    shards = scratch / KINDS[0]
    for settings in [{"shuffle_files": it} for it in (160, 16, 8, 4)]:
        print(f"mixing, {settings}: {distance_loaded(shards, **settings):.3f}")
    order = np.random.default_rng(1).permutation(len(texts))
    print(f"mixing, a full shuffle: {distance_concatenated(texts[at] for at in order):.3f}")
    files = sorted(map(str, shards.iterdir()))
    stream = datasets.load_dataset("json", data_files=files, split="train", streaming=True)
    for size in 1000, 10_000:
        found = distance_concatenated(it["text"] for it in stream.shuffle(0, buffer_size=size))
        print(f"mixing, datasets {datasets.__version__} with a buffer of {size}: {found:.3f}")
    return met


def check_rates(corpus: Path, scratch: Path, rounds: int) -> list[bool]:
    tokenizer_json, texts = hf_hub_download(common.TOKENIZER, "tokenizer.json"), texts_of(corpus)
    folders = [save_shards(kind, texts, scratch / kind) for kind in ["jsonl", *KINDS]]
    os.sync()
    jobs: dict[str, Callable[[Path], float]] = {
        "an epoch": lambda folder: time_epoch(folder).rate,
        "prepare": lambda folder: time_prepare(folder, tokenizer_json, scratch / "prepared"),
    }
    met = []
    for job, measure in jobs.items():
        rates = np.array([[measure(folder) for folder in folders] for _ in range(rounds)]).T
        print(f"{job}, plain: {spread(rates[0].tolist(), 1)} M tokens/s")
        for kind, shares in zip(KINDS, (rates[1:] / rates[0]).tolist(), strict=True):
            goal = 0.65 if kind == "jsonl.gz" else 0.85
            is_met = statistics.median(shares) >= goal
            met.append(verdict(f"{job}, {kind} over plain", spread(shares), str(goal), is_met))
    return met


def time_start(folder: Path) -> tuple[float, float, int]:
    """Seconds and peak MB until the first batch, and the bytes of a state."""
    started = time.perf_counter()
    loader = common.open_loader(folder)
    next(iter(loader))
    seconds = time.perf_counter() - started
    found = seconds, common.peak_memory_mb(common.daemon_of(loader))
    state = json.dumps(loader.state_dict())
    common.stop_daemon(loader)
    return *found, len(state)


def check_start(corpus: Path, scratch: Path, rounds: int) -> list[bool]:
    """Either corpus fills the first window. The listing is included."""
    texts, folders = texts_of(corpus), {count: scratch / str(count) for count in (3000, 30_000)}
    shards = [encode(KINDS[0], texts[at::3000][:12]) for at in range(3000)]
    for count, folder in folders.items():
        folder.mkdir()
        for number, shard in zip(range(count), itertools.cycle(shards)):
            (folder / f"{number:05}.{KINDS[0]}").write_bytes(shard)
    os.sync()
    few, many = np.array(
        [[time_start(it) for it in folders.values()] for _ in range(rounds)]
    ).T.swapaxes(0, 1)
    print(
        f"first batch: {spread(few[0])} s and {spread(many[0])} s; a state: {many[2].max():.0f} B"
    )
    return [
        verdict(f"{what}, 30,000 shards over 3,000", spread(it), "2", statistics.median(it) <= 2)
        for what, it in zip(["time", "memory"], (many / few)[:2].tolist(), strict=True)
    ]


CHECKS = {"mixing": check_mixing, "rates": check_rates, "start": check_start}


def main() -> None:
    parser = common.parser(__doc__)
    parser.add_argument("--only", choices=CHECKS)
    options = common.arguments(parser)
    print(f"{common.machine()}; {options.corpus.stat().st_size / 1e6:.0f} MB; medians and ranges")
    met = []
    for name in [options.only] if options.only else CHECKS:
        with tempfile.TemporaryDirectory() as scratch:
            met += CHECKS[name](options.corpus, Path(scratch), options.rounds)
    sys.exit(0 if all(met) else 1)


if __name__ == "__main__":
    main()
