"""What the checks share: the ways to a GPU, their sizes, and a job made of random text."""

import copy
import json
import os
import random
import signal
import time
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

from .._loader import Loader

# The daemon's comes last, so that its context is not on the card while the others are measured.
GPU_MODES: dict[str, dict[str, Any]] = {
    mode: {"device": "cuda", "expand_on": mode} for mode in ("trainer-gpu", "cpu", "daemon-gpu")
}
HOST_MODES: dict[str, dict[str, Any]] = {
    "pinned host": {"device": "cpu", "pin": True},
    "pinned host, daemon-gpu": {"device": "cpu", "pin": True, "expand_on": "daemon-gpu"},
}
# For `torch.cuda._sleep`. It is far longer than the daemon takes to refill a slot.
CYCLES_IN_2_MS = 4_000_000

# A batch's rows and their width.
Shape: TypeAlias = tuple[int, int]


class Sizes(NamedTuple):
    """How much is checked and timed."""

    # Batches of these shapes are held to the CPU twin.
    checked: list[Shape]
    # The batches that go through a ring of 8 slots behind slow streams.
    stressed: int
    # A timed step's batch, its matrices' side, its length, and the steps in a run.
    step: Shape
    hidden: int
    step_s: float
    steps: int
    # Each timed kernel's field, mask type and shape; and how often it runs between two events.
    kernels: list[tuple[str, str, Shape]]
    repeats: int
    # The batch on which attention and the block tables are compared with torch's own.
    attention: Shape
    # A figure is the median of this many.
    runs: int


FULL_SIZE = Sizes(
    checked=[(2, 390), (16, 33), (1, 1024)],
    stressed=40,
    step=(4, 1024),
    hidden=4096,
    step_s=0.0025,
    steps=200,
    kernels=[
        *(("default", "bool", it) for it in [(8, 2048), (8, 8192), (4, 131072)]),
        *(("dense_mask", "bool", it) for it in [(8, 8192), (8, 2048), (8, 4095), (64, 512)]),
        ("dense_mask", "bfloat16", (8, 8192)),
        *(("block_mask", "bool", it) for it in [(8, 8192), (1, 131072)]),
    ],
    repeats=20,
    attention=(8, 8192),
    runs=5,
)


class Job:
    def __init__(self, path: Path, documents: int, longest: int) -> None:
        rng = random.Random(0)
        texts = (rng.randbytes(rng.randint(1, longest // 2)).hex() for _ in range(documents))
        records = ({"text": text, "n": len(text) % 7 / 3} for text in texts)
        path.write_text("".join(json.dumps(record) + "\n" for record in records))
        self.path, self.settings = path, {"tokenizer": "builtin", "overlap": 5}

    def masked(self) -> "Job":
        """The same texts under a masked objective, with a token for each of their characters."""
        tokens = ["[MASK]", *"0123456789abcdef"]
        model = {"type": "BPE", "vocab": {it: id for id, it in enumerate(tokens)}, "merges": []}
        flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
        mask = {"id": 0, "content": tokens[0], "special": True, **flags}
        file = self.path.with_name("tokenizer.json")
        # A daemon takes a file that was written again for another.
        if not file.exists():
            file.write_text(json.dumps({"version": "1.0", "added_tokens": [mask], "model": model}))
        job = copy.copy(self)
        job.settings = {"tokenizer": file, "objective": "masked"}
        return job

    def weighted(self) -> "Job":
        """The same texts, each with a weight and a value of its own."""
        job = copy.copy(self)
        job.settings = self.settings | {"carry": "n", "loss_weight": "n", "loss_per": "document"}
        return job

    def paired(self, shape: Shape) -> "Job":
        """A single step of pairs, whose third batch is filler and has none."""
        job, (rows, width) = copy.copy(self), shape
        job.path = self.path.with_name("pairs.jsonl")
        pairs = (
            {"prompt": "?", "chosen": "a" * (width // 8), "rejected": "b" * (n % 3), "n": n}
            for n in range(3 * rows)
        )
        job.path.write_text("".join(json.dumps(pair) + "\n" for pair in pairs))
        job.settings = {"tokenizer": "builtin", "objective": "pairs", "carry": "n"}
        job.settings |= {"repeat": False, "global_batch_size": 3 * rows}
        return job

    def open(self, shape: Shape, **settings: Any) -> Loader:
        """A loader, endless unless it has pairs. Those of one width share a daemon."""
        fixed: Any = {"rank": 0, "world_size": 1, "timeout_s": 60}
        fixed |= {"micro_batch_size": shape[0], "seq_len": shape[1], "repeat": True}
        return Loader(self.path, **fixed | self.settings | settings)


def kill_daemon(loader: Loader) -> None:
    """Returns once it has gone, and its GPU memory with it."""
    pid = loader.stats()["daemon_pid"]
    os.kill(pid, signal.SIGKILL)
    try:
        while len(os.listdir(f"/proc/{pid}/task")) > 1 or os.listdir(f"/proc/{pid}/fd"):
            time.sleep(0.01)
    except OSError:
        pass
    time.sleep(0.2)
