import functools
import importlib.util
import json
import sys
from pathlib import Path

import ptx_to_c
import pytest
import support

FOLDER = Path(__file__).parent
PTX = (support.ROOT / "kernels" / "expand.ptx").read_text()
SANITIZE = ["-fsanitize=address,integer-divide-by-zero", "-fno-sanitize-recover", "-g"]


def cuda_header_folder():
    """NVIDIA's own header holds the stand-in's prototypes and layouts to the real ones."""
    folders = importlib.util.find_spec("nvidia").submodule_search_locations
    return next(it for folder in folders for it in Path(folder).glob("*/include/cuda.h")).parent


@pytest.fixture(scope="session")
def build_driver(tmp_path_factory):
    """build_driver(ptx): a folder with a stand-in libcuda that runs that PTX."""

    @functools.cache
    def build(ptx):
        folder = tmp_path_factory.mktemp("driver")
        (folder / "kernels.c").write_text(ptx_to_c.translate(ptx))
        flags = ["-O2", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-Wall", "-Wno-unused"]
        flags += [f"-I{folder}", f"-I{cuda_header_folder()}"] + ["-DPLANTED"] * (ptx != PTX)
        support.run("gcc", *flags, *SANITIZE, FOLDER / "stand_in.c", "-o", folder / "libcuda.so.1")
        (folder / "libcuda.so").symlink_to("libcuda.so.1")
        return folder

    return build


@pytest.fixture
def on_stand_in(build_driver, tmp_path_factory):
    """on_stand_in(**variables): the environment of a process that finds the stand-in.

    The test fails if the stand-in or AddressSanitizer found a fault in any such process.
    """
    findings = tmp_path_factory.mktemp("findings")
    runtimes = [f"-print-file-name={name}" for name in ("libasan.so", "libstdc++.so")]
    preload = " ".join(support.run("gcc", it).stdout.strip() for it in runtimes)

    def environment(ptx=PTX, **variables):
        return {
            "LD_LIBRARY_PATH": build_driver(ptx),
            "LD_PRELOAD": preload,
            "ASAN_OPTIONS": f"detect_leaks=0:log_path={findings}/sanitizer",
            "UBSAN_OPTIONS": f"log_path={findings}/sanitizer",
            "STAND_IN_FINDINGS": findings,
            "CUDA_VISIBLE_DEVICES": "",
        } | variables

    environment.findings = findings
    yield environment
    assert [file.read_text() for file in findings.iterdir()] == []


@pytest.fixture(scope="session")
def trainer_program(build_driver, tmp_path_factory):
    program = tmp_path_factory.mktemp("trainer") / "trainer"
    flags = support.run(sys.executable, "-m", "batchring", "--c-flags").stdout.split()
    flags += [f"-I{cuda_header_folder()}", f"-L{build_driver(PTX)}", "-lcuda"]
    support.run("gcc", *SANITIZE, FOLDER / "trainer.c", *flags, "-o", program)
    return program


@pytest.fixture
def train(trainer_program, on_stand_in, tmp_path):
    """train(job, **settings): runs trainer.c. The result has `stats`, the bytes that the trainer's
    stream `saw`, and in `expected` those of each batch from the CPU twin."""

    def run(job, way="", env=None, status=0, **settings):
        # A daemon of its own, without the stand-in. NumPy has no bfloat16, so torch reads the twin.
        twin = support.open_loader(job, workers=1, device="cpu")
        batches = [support.arrays_of(batch) for batch in twin]
        job = {"fields": support.ALL_FIELDS, "workers": 2, "timeout_s": 120} | job | settings
        arguments = [tmp_path / "seen", json.dumps(job, default=str), way, *batches[0]]
        done = support.run(trainer_program, *arguments, env=on_stand_in(**env or {}), status=status)
        if status == 0:
            done.stats, done.saw = json.loads(done.stdout), (tmp_path / "seen").read_bytes()
        done.expected = [b"".join(map(bytes_of, batch.values())) for batch in batches]
        return done

    return run


def bytes_of(tensor):
    import torch

    return tensor.view(torch.uint8).numpy().tobytes()
