"""`python -m batchring --check-gpu`: is every GPU path right on this card, and how fast is it?"""

import hashlib
import tempfile
from pathlib import Path

import torch

from .._native import FOLDER
from . import attention, delivery, kernels, steps
from .job import FULL_SIZE, Job, Sizes
from .report import Report


def main(as_json: bool = False, sizes: Sizes = FULL_SIZE) -> int:
    """Returns 1 if any result is wrong. A goal that is missed is shown, and is no failure."""
    report = Report(as_json)
    if not torch.cuda.is_available():
        report.add("failed", "start", "torch finds no usable GPU; see `batchring doctor`")
        return 1
    library = hashlib.sha256((FOLDER / "libbatchring.so").read_bytes()).hexdigest()[:12]
    about = {"gpu": torch.cuda.get_device_name(), "torch": torch.__version__, "library": library}
    report.add("info", "machine", ", ".join(map(" ".join, about.items())), **about)

    with tempfile.TemporaryDirectory() as folder:
        small = Job(Path(folder, "small.jsonl"), documents=60, longest=600)
        delivery.check(report, small, sizes)
        attention.check(report, small)
        report.begin_timing()
        large = Job(Path(folder, "large.jsonl"), documents=200, longest=sizes.attention[1])
        steps.measure(report, large, sizes)
        kernels.measure(report, large, sizes)
    return report.end()
