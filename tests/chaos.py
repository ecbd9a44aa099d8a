"""Kills and stalls daemons and ranks at random, and holds what comes to the straight stream; then
reads a million batches, and watches memory and descriptors. The tests run both at a small size,
and `scripts/bench faults` at full size.
"""

import argparse
import contextlib
import hashlib
import itertools
import json
import multiprocessing
import random
import tempfile
import time
import warnings
from collections import Counter
from collections.abc import Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import psutil

import batchring

STEP_ROWS = 12
PATIENCE_S = 240


def write_job(folder: Path) -> dict[str, Any]:
    """Small windows and short epochs, so that faults fall on every kind of boundary."""
    rng = random.Random(0)
    for name, documents in [("a", 1500), ("b", 30)]:
        texts = (rng.randbytes(rng.randint(1, 200)).hex() for _ in range(documents))
        (folder / name).write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return {
        "data": [{"path": folder / "a", "weight": 4}, {"path": folder / "b", "weight": 1}],
        "format": "jsonl",
        "tokenizer": "builtin",
        "seq_len": 128,
        "packing": "concat",
        "shuffle_tokens": 20_000,
        "epoch_tokens": 150_000,
        "global_batch_size": STEP_ROWS,
        "fields": ["input_ids", "labels", "position_ids"],
        "timeout_s": PATIENCE_S,
    }


def steps_of(loader: batchring.Loader) -> Iterator[tuple[tuple[int, int], list[bytes]]]:
    """Each step's epoch and number, and a digest of each of this rank's rows in it, for ever."""
    rows = []
    for batch in itertools.chain.from_iterable(loader for _ in itertools.count()):
        for row in range(batch.num_rows):
            rows.append(hashlib.md5(b"".join(it[row].tobytes() for it in batch.values())).digest())
        if batch.ends_step:
            yield (batch.epoch, batch.step), rows
            rows = []


def run_rank(settings: dict[str, Any], state: Any, pipe: Connection) -> None:
    """Takes a step whenever it is told to, as a trainer's collectives would have it."""
    warnings.simplefilter("ignore")
    loader = batchring.Loader(**settings)
    if state:
        loader.load_state_dict(state)
    for step in steps_of(loader):
        pipe.send((step, loader.state_dict()))
        pipe.recv()


class Chaos:
    def __init__(self, job: dict[str, Any], seed: int) -> None:
        self.job, self.rng = job, random.Random(seed)
        self.events: Counter[str] = Counter()
        self.state: Any = None
        self.ranks: list[tuple[Any, Connection]] = []
        # Another number of workers gives the straight stream a daemon of its own.
        self.straight = steps_of(batchring.Loader(**job, micro_batch_size=STEP_ROWS, workers=1))
        with batchring.Loader(**job, micro_batch_size=1, workers=2) as loader:
            self.daemon_command = psutil.Process(loader.stats()["daemon_pid"]).cmdline()

    def run(self, kills: int) -> Counter[str]:
        try:
            while self.events["daemons killed"] < kills:
                self.start_world()
                for _ in range(self.rng.randint(1, 12)):
                    self.take_step(disturbed=True)
                    for _ in range(self.rng.randrange(8)):
                        self.take_step(disturbed=False)
                self.end_world()
        finally:
            self.end_world()
        return self.events

    def start_world(self) -> None:
        world, context = self.rng.choice([1, 2, 3, 4]), multiprocessing.get_context("fork")
        sizes = [size for size in (1, 2, 3) if STEP_ROWS % (size * world) == 0]
        deal = {"world_size": world, "micro_batch_size": self.rng.choice(sizes), "workers": 2}
        deal |= {"slots": self.rng.choice([2, 3, 8]), "balance": self.rng.random() < 0.5}
        for rank in range(world):
            ours, theirs = context.Pipe()
            settings = self.job | deal | {"rank": rank}
            process = context.Process(target=run_rank, args=(settings, self.state, theirs))
            process.start()
            theirs.close()
            self.ranks.append((process, ours))
        self.events["worlds"] += 1

    def end_world(self) -> None:
        for process, pipe in self.ranks:
            process.kill()
            process.join()
            pipe.close()
            self.events["ranks killed"] += 1
        self.ranks.clear()

    def take_step(self, disturbed: bool) -> None:
        # A second fault soon after a kill meets the next daemon while it starts.
        for _ in range(self.rng.randint(1, 2) if disturbed else 0):
            time.sleep(self.rng.random() ** 2 * 0.02)
            with contextlib.suppress(psutil.NoSuchProcess):
                self.disturb()
        reports = []
        for _, pipe in self.ranks:
            if not pipe.poll(PATIENCE_S):
                raise AssertionError(f"a rank hangs after {self.state}")
            reports.append(pipe.recv())
        place, expected = next(self.straight)
        found = sorted(row for (_, rows), _ in reports for row in rows)
        if found != sorted(expected) or any(it != place for (it, _), _ in reports):
            raise AssertionError(f"step {place} differs from the straight stream's")
        if any(state != reports[0][1] for _, state in reports):
            raise AssertionError(f"the ranks' states differ after step {place}")
        self.state = reports[0][1]
        self.events["steps compared"] += 1
        for _, pipe in self.ranks:
            pipe.send(None)

    def disturb(self) -> None:
        # The command holds a digest of this very job, so no other daemon can be hit.
        everyone = psutil.process_iter(["name"])
        candidates = (it for it in everyone if it.info["name"] == "batchring")
        daemons = [it for it in candidates if command_of(it) == self.daemon_command]
        if self.rng.random() < 0.2:
            stalled = self.rng.choice(
                [*daemons, psutil.Process(self.rng.choice(self.ranks)[0].pid)]
            )
            stalled.suspend()
            time.sleep(self.rng.random() * 0.02)
            stalled.resume()
            self.events["stalls"] += 1
        elif daemons:
            self.rng.choice(daemons).kill()
            self.events["daemons killed"] += 1


def command_of(process: psutil.Process) -> list[str]:
    try:
        return process.cmdline()
    except psutil.Error:
        return []


def endure(job: dict[str, Any], batches: int) -> list[list[tuple[int, int]]]:
    """After each tenth of the batches: the reader's and the daemon's kilobytes and descriptors."""
    with batchring.Loader(**job, micro_batch_size=1, repeat=True) as loader:
        both, readings = [psutil.Process(), psutil.Process(loader.stats()["daemon_pid"])], []
        for _ in range(10):
            for batch in itertools.islice(loader, batches // 10):
                if batch.ends_step:
                    loader.state_dict()
            readings.append([(it.memory_info().rss // 1000, it.num_fds()) for it in both])
    return readings


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=1000)
    parser.add_argument("--batches", type=int, default=1_000_000)
    parser.add_argument("--seed", type=int, default=random.randrange(10**6))
    options = parser.parse_args()
    print(f"seed {options.seed}", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        job = write_job(Path(folder))
        events = Chaos(job, options.seed).run(options.kills)
        print(
            "no row lost, repeated or changed:", ", ".join(f"{n} {it}" for it, n in events.items())
        )
        readings = endure(job, options.batches)
    for name, column in zip(["reader", "daemon"], zip(*readings, strict=True), strict=True):
        print(
            f"{name}, kB and descriptors after each tenth of {options.batches:,} batches:", *column
        )


if __name__ == "__main__":
    main()
