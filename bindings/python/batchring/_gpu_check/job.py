"""What the checks share: the ways to a GPU, and a job made of random text."""

import json
import os
import random
import signal
import time
from pathlib import Path
from typing import Any

from .._loader import Loader

GPU_MODES: dict[str, dict[str, Any]] = {
    place: {"device": "cuda", "expand_on": place} for place in ("daemon-gpu", "trainer-gpu", "cpu")
}
HOST_MODES: dict[str, dict[str, Any]] = {
    "pinned host": {"device": "cpu", "pin": True},
    "pinned host, daemon-gpu": {"device": "cpu", "pin": True, "expand_on": "daemon-gpu"},
}


class Job:
    def __init__(self, path: Path, documents: int, longest: int) -> None:
        rng = random.Random(0)
        texts = (rng.randbytes(rng.randint(1, longest // 2)).hex() for _ in range(documents))
        path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
        self.path = path

    def open(self, **settings: Any) -> Loader:
        fixed: Any = {"tokenizer": "builtin", "rank": 0, "world_size": 1, "timeout_s": 120}
        return Loader(self.path, **fixed | settings)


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
