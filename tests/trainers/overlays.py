"""Libraries that cannot lie beside the others, in folders that a process puts before them."""

import hashlib
import os
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import support

FOLDER = Path(__file__).parent
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "batchring"


class Overlay(NamedTuple):
    pip_arguments: list[str]
    preamble: str = "pass"
    # Packages that it imports and that the tested parts do not use. Each gets a stand-in.
    unused: tuple[str, ...] = ()


# For libraries that ask for Python 3.12, of which the tested parts use only this.
AS_IF_3_12 = "import typing, typing_extensions; typing.override = typing_extensions.override"


OLDEST_TRANSFORMERS = Overlay(
    ["transformers==4.57.6", "huggingface-hub==0.36.2", "tokenizers==0.22.2"],
    # The newest transformers installs this package, with which the oldest would fetch kernels.
    "sys.modules['kernels'] = None",
)
MEGATRON = Overlay(
    [
        "megatron-core==0.21.0",
        "megatron-bridge==0.8.0",
        "--python-version=3.12",
        "--only-binary=:all:",
        "--ignore-requires-python",
    ],
    AS_IF_3_12,
)
# What LLaMA-Factory 0.9.5 pins. The tests need no more of it than that.
LLAMA_FACTORY = Overlay(
    [
        *("transformers==5.6.0", "trl==0.24.0", "accelerate==1.11.0", "peft==0.18.1"),
        *("huggingface-hub==1.33.0", "tokenizers==0.22.2", "httpcore", "httpx"),
    ],
    "sys.modules['kernels'] = None",
)
AXOLOTL = Overlay(
    [
        *("transformers==5.20.1", "trl==1.14.1", "accelerate==1.15.0", "peft==0.21.2"),
        *("axolotl==0.21.0", "axolotl-contribs-lgpl==0.0.7", "axolotl-contribs-mit==0.0.6"),
        *(
            "addict",
            "colorama",
            "fire",
            "httpcore",
            "httpx",
            "python-dotenv",
            "pillow",
            "termcolor",
        ),
        "--ignore-requires-python",
    ],
    f"{AS_IF_3_12}; sys.modules['kernels'] = None",
    ("bitsandbytes", "fastcore", "posthog", "numba", "evaluate", "wandb"),
)
TITAN = Overlay(
    [
        *("torchtitan==0.5.0", "grain==0.2.18", "spmd_types==0.3.1"),
        # Its own pins of these two are not published, so they are the releases before.
        *("torch_remat==0.2.2", "torch_checkpointing==0.1.1"),
        *("absl-py", "array-record", "cloudpickle", "einops", "etils", "importlib_resources"),
        *("pillow", "portpicker", "zipp"),
    ],
    unused=("renderers", "tensorboard", "torch.utils.tensorboard"),
)
LITGPT = Overlay(
    ["litgpt==0.5.13", "jsonargparse==4.41.0", "docstring-parser", "typeshed-client"],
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


def run_tests(overlays, tmp_path, *tests):
    """Runs tests of this folder in a process that has the overlays. All must pass."""
    lines = ["import sys, pytest, stand_ins", *(it.preamble for it in overlays)]
    lines += [f"sys.meta_path.insert(0, stand_ins.StandIns({it.unused}))" for it in overlays]
    program = "\n".join([*lines, "sys.exit(pytest.main())"])
    options = ["-q", "-p", "no:cacheprovider", "-p", "timeout", f"--basetemp={tmp_path / 'inner'}"]
    folders = [*(install(it.pip_arguments) for it in overlays), FOLDER, os.environ["PYTHONPATH"]]
    env = {"PYTHONPATH": ":".join(map(str, folders))}
    # The newer hub client has a plugin, which the older one would be asked for.
    env["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = 1
    # An overlay is installed without bytecode, so the first run keeps that of what it imports.
    env["PYTHONDONTWRITEBYTECODE"] = ""
    command = [sys.executable, "-c", program, *options, *(f"{FOLDER}/{it}" for it in tests)]
    report = support.run(*command, env=env).stdout
    assert " passed" in report and "skipped" not in report
