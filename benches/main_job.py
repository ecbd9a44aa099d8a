"""batchring beside other loaders: one epoch of shuffled, packed batches, as torch tensors."""

import importlib
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import chart
import common
import numpy as np
import peers
import torch
import vocabularies
from common import ROWS, SEQ_LEN, Run, in_fresh_process, spread, verdict
from peers import Batches, Data

import batchring

# A slow loader is stopped after this long, and the rest of its epoch is taken to go as fast.
MOST_SECONDS = 8
OFFLINE = {
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "LITDATA_DISABLE_VERSION_CHECK": "1",
    "ENABLE_PYGRAIN_PROMETHEUS_TELEMETRY": "false",
}


@dataclass(frozen=True)
class Contender:
    name: str
    load: Callable[[Data, int], Batches]
    imports: str = ""
    """Modules that are imported before the clock starts."""
    has_workers: bool = True


def from_raw_text(data: Data, _: int) -> Batches:
    return common.open_loader(data.corpus, device="cpu")


def from_prepared(data: Data, _: int) -> Batches:
    return common.open_loader(data.folder / "prepared", tokenizer=None, device="cpu")


RAW = [
    Contender("batchring", from_raw_text, has_workers=False),
    Contender("Hand-tuned NumPy", peers.hand_tuned, "fastokens"),
    Contender("DataLoader", peers.data_loader, "fastokens"),
    Contender("Zephon", peers.zephon, "fastokens zephon.pipeline zephon.io zephon.work"),
    Contender("Grain", peers.grain, "fastokens grain"),
    Contender("datasets and TRL", peers.datasets_with_trl, "fastokens trl.trainer.sft_trainer"),
]
TOKENIZED = [
    Contender("batchring, prepared", from_prepared, has_workers=False),
    Contender("LitData", peers.litdata, "litdata"),
    Contender("memmap slices", peers.memmap_slices, has_workers=False),
]


def measure(contender: Contender, data: Data, workers: int) -> Run:
    """Reads one element of each tensor, as a stand-in for the trainer."""
    for module in contender.imports.split():
        importlib.import_module(module)
    torch.set_num_threads(1)
    count, first, cpu, started = 0, 0.0, 0.0, time.perf_counter()
    batches = contender.load(data, workers)
    for batch in batches:
        now = time.perf_counter() - started
        if count == 0:
            first, cpu = now, time.process_time()
        count += 1
        for name in peers.FIELDS:
            if name in batch:
                batch[name].numpy()[-1, -1]
        if now > first + MOST_SECONDS:
            break
    run = {"first": first, "trainer_us": (time.process_time() - cpu) / (count - 1) * 1e6}
    # Padding is not counted as speed.
    tokens = (data.folder / "tokens.bin").stat().st_size // 2
    left = max(tokens / (ROWS * SEQ_LEN) - count, 0)
    run["rate"] = tokens / (now + left * (now - first) / (count - 1)) / 1e6
    if isinstance(batches, batchring.Loader):
        run["daemon_mb"] = common.peak_memory_mb(common.daemon_of(batches))
        common.stop_daemon(batches)
    return run


def best_workers(contender: Contender, data: Data) -> int:
    """These runs are not reported. They also bring every file into the page cache."""
    choices = [0, os.cpu_count() or 1] if contender.has_workers else [0]
    rates = {it: in_fresh_process(measure, contender, data, it)["rate"] for it in choices}
    print(f"{contender.name}, M tokens/s by workers:", {it: round(rates[it], 1) for it in rates})
    return max(rates, key=rates.__getitem__)


def copy_rate() -> float:
    """Million tokens a second, if all that a loader did was to copy three int64 fields."""
    source, target = np.ones(1 << 25, np.int64), np.ones(1 << 25, np.int64)
    started = time.perf_counter()
    np.copyto(target, source)
    return source.size / 3 / (time.perf_counter() - started) / 1e6


def compare(data: Data, rounds: int, picture: Path | None) -> bool:
    contenders = RAW + TOKENIZED
    workers = {it.name: best_workers(it, data) for it in contenders}
    runs: dict[str, list[Run]] = {it.name: [] for it in contenders}
    bare, copying = [], []
    for _ in range(rounds):
        bare.append(
            in_fresh_process(common.run_fastokens, data.tokenizer_json, data.corpus)["rate"]
        )
        for it in contenders:
            runs[it.name].append(in_fresh_process(measure, it, data, workers[it.name]))
        copying.append(copy_rate())

    def column(name: str, key: str = "rate") -> list[float]:
        return [run[key] for run in runs[name]]

    def beside(name: str, other: list[float], key: str = "rate") -> list[float]:
        return [ours / theirs for ours, theirs in zip(column(name, key), other, strict=True)]

    print("| | Workers | M tokens/s | batchring is | First batch, s | Trainer's CPU, µs |")
    for group in (RAW, TOKENIZED):
        for name in (it.name for it in group):
            cells = [spread(column(name), 1), spread(beside(group[0].name, column(name)))]
            cells += [spread(column(name, "first")), spread(column(name, "trainer_us"), 0)]
            print(f"| {name} | {workers[name]} | {' | '.join(cells)} |")
    print(f"fastokens alone: {spread(bare, 1)}; copying alone: {spread(copying, 0)}")
    if picture:
        titles = {"From raw JSON Lines": RAW, "From tokenized files": TOKENIZED}
        rates = {title: {it.name: column(it.name) for it in titles[title]} for title in titles}
        picture.write_text(chart.bars(rates, "million tokens a second, start-up included"))

    ours, prepared = RAW[0].name, TOKENIZED[0].name
    cpu = beside(ours, column("memmap slices", "trainer_us"), "trainer_us")
    least = [
        ("beside the hand-tuned loader", beside(ours, column("Hand-tuned NumPy")), 2.5),
        ("beside bare tokenizing", beside(ours, bare), 0.85),
        ("prepared, beside LitData", beside(prepared, column("LitData")), 4),
    ]
    most = [
        ("the trainer's CPU, beside memmap slices'", cpu, 1),
        ("the first batch, s", column(ours, "first"), 0.6),
        ("the daemon's peak memory, MB", column(ours, "daemon_mb"), 400),
    ]
    met = [
        verdict(it, spread(of), f"{goal}", statistics.median(of) >= goal) for it, of, goal in least
    ]
    met += [
        verdict(it, spread(of), f"{goal}", statistics.median(of) <= goal) for it, of, goal in most
    ]
    shares = beside(prepared, column("memmap slices"))
    what = "prepared, beside memmap slices"
    met.append(verdict(what, spread(shares), "0.8 in every round", min(shares) >= 0.8))
    return all(met)


def main() -> None:
    parser = common.parser(__doc__)
    parser.add_argument("--chart", type=Path, help="also draw the rates into this SVG file")
    options = common.arguments(parser)
    print(f"{common.machine()}; {options.corpus.stat().st_size / 1e6:.0f} MB; medians and ranges")
    with tempfile.TemporaryDirectory() as folder:
        data = Data(options.corpus, vocabularies.tokenizer_json("GPT-2"), Path(folder))
        job = [str(data.corpus), f"--tokenizer={common.TOKENIZER}", f"--out={folder}/prepared"]
        subprocess.run([common.EXECUTABLE, "prepare", *job], check=True)
        os.environ.update(OFFLINE)
        in_fresh_process(peers.write_forms, data)
        sys.exit(0 if compare(data, options.rounds, options.chart) else 1)


if __name__ == "__main__":
    main()
