"""`python -m batchring --check-gpu`: is every GPU path right on this card, and how fast is it?"""

import tempfile
from pathlib import Path

import torch

from . import correctness, speed
from .job import Job


def main(sizes: speed.Sizes = speed.FULL_SIZE) -> int:
    """Returns 1 if any result is wrong. A goal that is missed is shown, and is no failure."""
    if not torch.cuda.is_available():
        print("torch finds no usable GPU; see `batchring doctor`")
        return 1
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        failures = correctness.check(Job(Path(folder, "small.jsonl"), documents=60, longest=600))
        large = Job(Path(folder, "large.jsonl"), documents=200, longest=sizes.seq_len)
        speed.report(large, sizes)
    print(f"{failures} checks failed" if failures else "every check passed")
    return int(failures > 0)
