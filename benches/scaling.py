"""What would hold back a larger machine or a faster trainer: serial work, a slow block, a take."""

import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import common
from common import ROWS, SEQ_LEN, spread, verdict

SLOW_BLOCK_BYTES = 16 << 20


def serial_shares(corpus: Path) -> tuple[float, float]:
    """Of the daemon's CPU time: the thread that plans windows, and one reader's own thread."""
    loader = common.open_loader(corpus)
    daemon = common.daemon_of(loader)

    def seconds_by_name() -> dict[str, float]:
        tasks = Path(f"/proc/{daemon.pid}/task").iterdir()
        read = ((task / "comm", task / "schedstat") for task in tasks)
        return {name.read_text().strip(): int(ns.read_text().split()[0]) / 1e9 for name, ns in read}

    # It has loaded the tokenizer, which is done once.
    loading = seconds_by_name()["reader"]
    for _ in loader:
        pass
    # The next epoch's first window is counted whole, in both.
    time.sleep(2)
    status = subprocess.check_output([common.EXECUTABLE, "status", "--json"])
    [ours] = (it for it in json.loads(status)["daemons"] if it["pid"] == daemon.pid)
    total, reader = common.cpu_seconds(daemon) - loading, seconds_by_name()["reader"] - loading
    common.stop_daemon(loader)
    return 100 * ours["work_s_by_stage"]["pack"] / total, 100 * reader / total


def write_slow_block(corpus: Path, path: Path) -> None:
    """The corpus, after one document that is as long as 64 blocks."""
    with corpus.open("rb") as file, path.open("wb") as out:
        texts = [json.loads(line)["text"] for line in file.readlines(SLOW_BLOCK_BYTES)]
        out.write(json.dumps({"text": "\n".join(texts)}).encode() + b"\n")
        out.writelines(file)


def busy_cores(corpus: Path) -> float:
    """Until the first batch of a stream in file order."""
    loader = common.open_loader(corpus, shuffle=False)
    daemon = common.daemon_of(loader)
    started, cpu = time.perf_counter(), common.cpu_seconds(daemon)
    next(iter(loader))
    cores = (common.cpu_seconds(daemon) - cpu) / (time.perf_counter() - started)
    common.stop_daemon(loader)
    return cores


def python_take(corpus: Path, device: str | None) -> float:
    """Microseconds to take a waiting batch, get three fields, and drop the one before."""
    loader, times = common.open_loader(corpus, device=device, slots=64), []
    batches = iter(loader)
    for _ in range(50):
        while loader.stats()["ready"] < 30:
            next(batches)
            time.sleep(0.005)
        started = time.perf_counter()
        for batch in itertools.islice(batches, 30):
            batch["input_ids"], batch["labels"], batch["position_ids"]
        times.append((time.perf_counter() - started) / 30 * 1e6)
    common.stop_daemon(loader)
    return statistics.median(times)


def c_takes(corpus: Path, folder: Path, rounds: int) -> list[list[float]]:
    program = common.build_take(folder)
    job = {"data": str(corpus), "tokenizer": common.TOKENIZER, "seq_len": SEQ_LEN}
    command = [str(program), json.dumps(job | {"micro_batch_size": ROWS, "slots": 64})]
    return [list(map(float, subprocess.check_output(command).split())) for _ in range(rounds)]


def main() -> None:
    options = common.arguments(common.parser(__doc__))
    corpus, rounds = options.corpus, range(options.rounds)
    print(f"{common.machine()}; medians and ranges")
    planning, reader = zip(*(serial_shares(corpus) for _ in rounds), strict=True)
    met = [verdict("serial share, %", spread(planning), "0.5", statistics.median(planning) <= 0.5)]
    print(f"       a reader's own thread, %: {spread(reader)}")
    for device in (None, "cpu"):
        found = spread([python_take(corpus, device) for _ in rounds], 1)
        print(f"       a waiting batch from Python with device={device}, µs: {found}")
    with tempfile.TemporaryDirectory() as folder:
        write_slow_block(corpus, slow := Path(folder, "slow.jsonl"))
        cores, goal = [busy_cores(slow) for _ in rounds], 0.85 * (os.cpu_count() or 1)
        is_busy = statistics.median(cores) >= goal
        met.append(verdict("cores busy behind a slow block", spread(cores), f"{goal}", is_busy))
        whole, waiting = zip(*c_takes(corpus, Path(folder), options.rounds), strict=True)
    print(f"       a batch from C, µs: {spread(whole)}; one that is waiting: {spread(waiting)}")
    sys.exit(0 if all(met) else 1)


if __name__ == "__main__":
    main()
