"""A new user's first run outside the checkout: from the wheel, from a git URL, and from C."""

import json
import os
import re
import shlex
import shutil
import sys

import pytest
import support
from support import ROOT, run

pytestmark = [pytest.mark.network, pytest.mark.slow]

# What the README's example needs beside it.
TEXTS = ["The ring holds the batch.", "The trainer reads it in place."] * 2000


def install_and_run_the_readme(folder, requirement, **variables):
    run(sys.executable, "-m", "venv", folder / "venv")
    python = folder / "venv/bin/python"
    run(python, "-m", "pip", "install", "--quiet", requirement, env=variables, timeout=1500)

    support.write_jsonl(folder / "examples" / "stories.jsonl", TEXTS)
    example = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[0]
    report = "print(loader.stats()['read']['documents'], batchring.__file__)"
    # The environment is not activated, so its executable is not on the PATH.
    shown = run(python, "-c", f"{example}\n{report}", cwd=folder, env={"PATH": "/usr/bin:/bin"})
    documents, location = shown.stdout.splitlines()[-1].split()
    assert int(documents) == len(TEXTS) and location.startswith(str(folder))
    version = run(python, "-c", "import batchring; print(batchring.__version__)", cwd=folder).stdout
    assert run(folder / "venv/bin/batchring", "--version").stdout == f"batchring {version}"
    assert "tokens/s" in run(folder / "venv/bin/batchring", "demo", cwd=folder).stdout
    assert list((folder / "venv").glob("lib/*/site-packages/batchring/include/batchring.h"))


def test_the_wheel(tmp_path):
    [wheel] = ROOT.glob("dist/batchring-*-py3-none-*.whl")
    install_and_run_the_readme(tmp_path, wheel)


@pytest.mark.timeout(1800)
@pytest.mark.skipif(not shutil.which("pkg-config"), reason="pkg-config is not installed")
def test_the_c_library_without_python(tmp_path):
    prefix = tmp_path / "a prefix"
    run(ROOT / "scripts/install-c", prefix.name, cwd=tmp_path, timeout=1500)
    found = {"PKG_CONFIG_PATH": f"{prefix}/lib/pkgconfig"}
    flags = shlex.split(run("pkg-config", "--cflags", "--libs", "batchring", env=found).stdout)
    run("cc", ROOT / "examples/train.c", *flags, "-lm", "-o", tmp_path / "train")

    data = support.write_jsonl(tmp_path / "data.jsonl", TEXTS)
    job = {"data": str(data), "tokenizer": "builtin", "seq_len": 256, "micro_batch_size": 8}
    # The library must find the executable that was installed with it.
    shown = run(tmp_path / "train", json.dumps(job), env={"PATH": "/usr/bin:/bin"}).stdout
    assert "epoch 1" in shown
    version = run("pkg-config", "--modversion", "batchring", env=found).stdout
    assert run(prefix / "bin/batchring", "--version").stdout == f"batchring {version}"


@pytest.mark.timeout(1800)
@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="this is not a git checkout")
def test_a_git_url(tmp_path):
    # A repository of its own, so that changes not yet committed are tested too.
    repository = tmp_path / "repository"
    listed = run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT)
    for name in filter(lambda name: (ROOT / name).is_file(), listed.stdout.split("\0")):
        (repository / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, repository / name)
    author = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for command in [["init"], ["add", "."], [*author, "commit", "--no-gpg-sign", "-m", "Copy"]]:
        run("git", *command, cwd=repository)

    # Cargo goes by the files' times. With the checkout's, it compiles again only if the clone lacks
    # a file of the wheel's build.
    hook = tmp_path / "hooks/post-checkout"
    hook.parent.mkdir()
    hook.write_text('#!/bin/sh\ngit ls-files -z | xargs -0 -I{} touch -r "$CHECKOUT/{}" {}\n')
    hook.chmod(0o755)
    variables = {"GIT_CONFIG_COUNT": 1, "GIT_CONFIG_KEY_0": "core.hooksPath"}
    variables |= {"GIT_CONFIG_VALUE_0": hook.parent, "CHECKOUT": ROOT}
    variables["CARGO_TARGET_DIR"] = os.environ.get("CARGO_TARGET_DIR", ROOT / "target")
    install_and_run_the_readme(tmp_path, f"git+file://{repository}", **variables)
