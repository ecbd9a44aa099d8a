"""Libraries that cannot lie beside the others, in folders that a process puts before them."""

import hashlib
import os
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import support

CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "batchring"


class Overlay(NamedTuple):
    pip_arguments: list[str]
    preamble: str


OLDEST_TRANSFORMERS = Overlay(
    ["transformers==4.57.6", "huggingface-hub==0.36.2", "tokenizers==0.22.2"],
    # The newest transformers installs this package, with which the oldest would fetch kernels.
    "sys.modules['kernels'] = None",
)
MEGATRON = Overlay(
    [
        "megatron-core==0.21.0",
        "--python-version=3.12",
        "--only-binary=:all:",
        "--ignore-requires-python",
    ],
    # It asks for Python 3.12, of which the tested parts use only this.
    "import typing, typing_extensions; typing.override = typing_extensions.override",
)


def install(arguments):
    """The folder with these packages and none of their needs, which is kept for later runs."""
    name = hashlib.sha256(repr((arguments, sys.version_info[:2])).encode()).hexdigest()[:16]
    folder = CACHE / f"overlay-{name}"
    if not folder.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=CACHE) as scratch:
            pip = [sys.executable, "-m", "pip", "install", "--no-deps", "--no-compile"]
            support.run(*pip, "--target", f"{scratch}/packages", *arguments)
            Path(scratch, "packages").rename(folder)
    return folder


def run_tests(overlay, file, tmp_path):
    """Runs a file of tests in a process that has the overlay, and returns pytest's report."""
    program = f"import sys, pytest; {overlay.preamble}; sys.exit(pytest.main())"
    options = ["-q", "-p", "no:cacheprovider", "-p", "timeout", f"--basetemp={tmp_path / 'inner'}"]
    env = {"PYTHONPATH": f"{install(overlay.pip_arguments)}:{os.environ['PYTHONPATH']}"}
    # The newer hub client has a plugin, which the older one would be asked for.
    env["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = 1
    # An overlay is installed without bytecode, so the first run keeps that of what it imports.
    env["PYTHONDONTWRITEBYTECODE"] = ""
    command = [sys.executable, "-c", program, *options, Path(__file__).with_name(file)]
    return support.run(*command, env=env).stdout
