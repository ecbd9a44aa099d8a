"""Each interface and feature beside its plain twin, on text that nothing was tuned to.

The text is in Chinese, Japanese, Arabic, Hindi and many other scripts, with emoji. Every job runs
on all of it, and on its first 100 kB, where the start decides. A figure is the twin's time over the
job's, with both starts. A tokenizer's twin reads as many bytes of the usual corpus.
"""

import itertools
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import common
import copies
import corpus
import numpy as np
import psutil
import shapes
from common import ROWS, SEQ_LEN, spread
from huggingface_hub import hf_hub_download
from objectives import MARKERS
from shapes import EXAMPLES, Shape
from torch.utils.data import DataLoader
from vocabularies import settings_of, tokenizer_json

from batchring import compat

GOAL, SMALL_BYTES, WINDOW, CHUNK = 1 / 3, 100_000, 128, 512
TOKENIZERS = ["GPT-2", "SmolLM2", "Llama 3", "ModernBERT", "BERT", "XLM-R"]

Job = Callable[[], tuple[float, float]]
"""Runs in the inputs' folder, and gives its seconds by the clock and of CPU time."""


def write_pairs(texts: list[str], folder: Path) -> None:
    parts = copies.examples(texts, 5)
    pairs = ({"prompt": a, "chosen": b + c, "rejected": d + e} for a, b, c, d, e in parts)
    copies.write_records(pairs, folder)


def write_ids(texts: list[str], folder: Path) -> None:
    """The texts' bytes stand for ids."""
    lines = (text.encode()[: 4 * WINDOW] for text in texts if len(text) > WINDOW)
    (folder / "ids.txt").write_text("".join(" ".join(map(str, it)) + "\n" for it in lines))


def write_inputs(texts: list[str], usual: Path) -> None:
    writers = {"plain": copies.with_fields, "escaped": copies.compressed("jsonl", bytes)}
    writers |= {"prompts": copies.prompts, "chats": copies.chats, "pairs": write_pairs}
    for name, write in (writers | {"ids": write_ids}).items():
        Path(name).mkdir()
        write(texts, Path(name))
    size, rng = Path("plain/data.jsonl").stat().st_size, random.Random(0)
    Path("usual").mkdir()
    copies.with_fields(common.texts_of(usual, size), Path("usual"))
    Path("exclude.txt").write_text("".join(f"{rng.getrandbits(63)}\n" for _ in range(size // 100)))
    command("prepare --out prepared", "SmolLM2")()
    loader(cache="full")()


def loader(data: Any = "plain", vocabulary: str = "GPT-2", **settings: Any) -> Job:
    return lambda: shapes.seconds(data, Shape(tokenizer=vocabulary, settings=settings))


def command(line: str, vocabulary: str = "GPT-2") -> Job:
    return lambda: shapes.seconds(Path("plain"), Shape(tokenizer=vocabulary, command=line))


def from_c(program: Path) -> Job:
    def run() -> tuple[float, float]:
        job = settings_of("GPT-2") | {"data": "plain", "seq_len": SEQ_LEN, "micro_batch_size": ROWS}
        started = time.perf_counter()
        stats = json.loads(subprocess.check_output([program, json.dumps(job), "once"]))
        seconds, daemon = time.perf_counter() - started, psutil.Process(stats["daemon_pid"])
        taken = seconds, common.cpu_seconds(daemon)
        common.end_daemon(daemon)
        return taken

    return run


def in_process(items: Callable[[], Iterable[object]]) -> Job:
    def run() -> tuple[float, float]:
        started, before = time.perf_counter(), time.process_time()
        for _ in items():
            pass
        return time.perf_counter() - started, time.process_time() - before

    return run


def vocab_and_merges() -> list[str]:
    return [hf_hub_download(common.TOKENIZER, it) for it in ("vocab.json", "merges.txt")]


def hetu() -> Job:
    vocab, merges = vocab_and_merges()

    def batches() -> Any:
        dataset = compat.HetuJsonDataset("plain", "text", SEQ_LEN, vocab, merges, overflow="split")
        return compat.build_data_loader(dataset, 0, ROWS, lossless=True)

    return in_process(batches)


def streaming(shuffle: bool) -> Job:
    """A first pass. The dataset is built beforehand."""

    def run() -> tuple[float, float]:
        dataset = compat.StreamingDataset("plain", tokenizer_json("GPT-2"), CHUNK)
        return in_process(lambda: DataLoader(dataset, 32, shuffle))()

    return run


def windows(shuffle: bool) -> Job:
    return in_process(lambda: compat.TokenIDDataset("ids/ids.txt", WINDOW, 256, 0, shuffle=shuffle))


def mixture(weight: Callable[[int], object]) -> Job:
    data = [{"path": f"escaped/{at:02}.jsonl", "weight": weight(at)} for at in range(copies.SHARDS)]
    return loader(data, max_passes=1)


def tables(program: Path) -> tuple[dict[str, Job], dict[str, dict[str, tuple[str, Job]]]]:
    """The jobs that are only twins, and the tables of the others, each with its twin's name."""
    no_tokenizer: dict[str, Any] = {"tokenizer": None, "eos": None}
    masked: dict[str, Any] = {"objective": "masked", "eos": "auto"}
    fields, run = ["input_ids", "labels", "position_ids"], f"{shapes.SEQ_LEN} --micro-batch-size 8"
    tokenizer = tokenizer_json("GPT-2")
    twins = {
        "Python": loader(),
        "Prepared data": loader("prepared", **no_tokenizer),
        "A loader of chunks": loader(
            seq_len=CHUNK, packing="pad", shuffle=False, micro_batch_size=32, device="cpu"
        ),
        "A loader of ids": loader(
            "ids", format="ids", seq_len=WINDOW + 1, packing="crop", **no_tokenizer
        ),
        **{f"{name}, usual text": loader("usual", name) for name in TOKENIZERS},
    }
    interfaces = {
        "C": ("Python", from_c(program)),
        "torch tensors": ("Python", loader(device="cpu")),
        "preview": ("Python", command(f"preview {shapes.SEQ_LEN}")),
        "inspect": ("Python", command(f"inspect {shapes.SEQ_LEN} --html page.html")),
        "trace": ("Python", command(f"trace {run} --steps 0-999999 --json --lines")),
        "prepare": ("Python", command("prepare --out out")),
        "HetuJsonDataset": ("Python", hetu()),
        "StreamingDataset, to build": (
            "Python",
            in_process(lambda: [compat.StreamingDataset("plain", tokenizer, CHUNK)]),
        ),
        "StreamingDataset": ("A loader of chunks", streaming(shuffle=False)),
        "StreamingDataset, shuffled": ("StreamingDataset", streaming(shuffle=True)),
        "TokenIDDataset": ("A loader of ids", windows(shuffle=False)),
        "TokenIDDataset, shuffled": ("TokenIDDataset", windows(shuffle=True)),
    }
    texts = {name: (f"{name}, usual text", loader("plain", name)) for name in TOKENIZERS}
    texts["vocab.json"] = ("Python", loader(tokenizer=vocab_and_merges()[0]))
    texts["Escaped JSON"] = ("Python", loader("escaped"))
    settings = {
        "An empty cache": ("Python", loader(cache="out")),
        "A full cache": ("Python", loader(cache="full")),
        "exclude, an id for 100 bytes": ("Python", loader(exclude="exclude.txt")),
        "carry": ("Python", loader(carry=["id", "score"])),
        "16 sources": ("Escaped JSON", mixture(lambda at: 1 + at % 3)),
        "16 sources in 50 phases": (
            "Escaped JSON",
            mixture(lambda at: [[phase**4, 1 + (at + phase) % 3] for phase in range(50)]),
        ),
        "A ramp": ("Python", loader(global_batch_size=[[0, 8], [2, 64], [10, 512]])),
        "block_mask": ("Python", loader(fields=[*fields, "block_mask"])),
        "dense_mask": ("Python", loader(fields=[*fields, "dense_mask"])),
    }
    objectives = {
        "Prompts": ("SmolLM2", loader("prompts", "SmolLM2", **EXAMPLES)),
        "Chats": ("SmolLM2", loader("chats", "SmolLM2", **EXAMPLES)),
        "Pairs": ("Prompts", loader("pairs", "SmolLM2", objective="pairs", **EXAMPLES)),
        "Masked": ("ModernBERT", loader("plain", "ModernBERT", **masked)),
        "fim_rate=1": ("SmolLM2", loader("plain", "SmolLM2", fim_rate=1, **MARKERS)),
        "fim_rate=0.5, prepared": (
            "Prepared data",
            loader("prepared", "SmolLM2", fim_rate=0.5, **MARKERS),
        ),
        "loss_weight": ("Python", loader(loss_weight="text | length / 1000", loss_per="document")),
    }
    return twins, {
        "Interface": interfaces,
        "Text or tokenizer": texts,
        "Setting": settings,
        "Objective": objectives,
    }


def measure(jobs: dict[str, Job], texts: list[str], usual: Path, rounds: int) -> dict[str, Any]:
    """Each job's times: by the clock and of CPU, and then by round."""
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        write_inputs(texts, usual)
        times = [[job() for job in jobs.values()] for _ in range(rounds)]
    return dict(zip(jobs, np.transpose(times, (1, 2, 0)), strict=True))


def main() -> bool:
    parser = common.parser(__doc__)
    parser.set_defaults(rounds=3)
    options = common.arguments(parser)
    warnings.simplefilter("ignore")
    if not (path := common.CACHE / "other-scripts.jsonl").exists():
        corpus.build(path, corpus.OTHER_SCRIPTS)
    print(f"{common.machine()}; {path.stat().st_size / 1e6:.0f} MB; medians and ranges")
    with tempfile.TemporaryDirectory() as folder:
        twins, by_title = tables(common.build_take(Path(folder)))
        rows = dict(itertools.chain.from_iterable(it.items() for it in by_title.values()))
        jobs = twins | {name: job for name, (_, job) in rows.items()}
        small, large = (
            measure(jobs, common.texts_of(path, size), options.corpus, options.rounds)
            for size in (SMALL_BYTES, -1)
        )
    first, whole = (spread(it["Python"][0].tolist(), 3) for it in (small, large))
    print(f"A loader in Python takes {first} s for the small input, and {whole} s for the large")
    least = {}
    for title, table in by_title.items():
        print(f"\n| {title} | Twin | Small | Large | Large, by CPU time |\n|---|---|---|---|---|")
        for name, (twin, _) in table.items():
            shares = [
                it.tolist() for it in (small[twin][0] / small[name][0], *large[twin] / large[name])
            ]
            print(f"| {name} | {twin} | {' | '.join(map(spread, shares))} |")
            least[name] = min(map(statistics.median, shares[:2]))
    print()
    under = ", ".join(f"{name} ({it:.2f})" for name, it in least.items() if it < GOAL)
    return common.verdict("under a third of its twin", under or "none", "none", not under)


if __name__ == "__main__":
    sys.exit(not main())
