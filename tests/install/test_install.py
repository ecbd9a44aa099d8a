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


# This comes last, because it replaces the wheel's build, which the test above uses again.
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

    # This tests the packaging, so optimising the core again would only cost minutes. Cargo finds
    # the setting in a folder above pip's clone.
    (tmp_path / ".cargo").mkdir()
    packages = [
        "release.package.batchring",
        "client.package.batchring",
        "client.package.batchring-c",
    ]
    quick = "".join(f"profile.{it}.opt-level = 0\n" for it in packages)
    (tmp_path / ".cargo/config.toml").write_text(quick)
    compiled = os.environ.get("CARGO_TARGET_DIR", ROOT / "target")
    variables = {"CARGO_TARGET_DIR": compiled, "TMPDIR": tmp_path}
    install_and_run_the_readme(tmp_path, f"git+file://{repository}", **variables)
