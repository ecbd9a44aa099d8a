"""The installed header and library, from C and C++."""

import itertools
import json
import math
import re
import shutil
import uuid
from collections import Counter
from pathlib import Path

import pytest
import support
from stream import ids

import batchring
from batchring import _native

LIBRARY = Path(batchring.__file__).with_name("libbatchring.so")
HEADER = LIBRARY.with_name("include") / "batchring.h"
RELEASED = ["header-v1", "header-0.2", "header-0.3"]
C99, CPP = ["gcc", "-std=c99"], ["g++", "-std=c++11", "-x", "c++"]
VALGRIND = ["valgrind", "-q", "--error-exitcode=9", "--leak-check=full"]
VALGRIND += ["--errors-for-leak-kinds=definite,indirect", "--show-possibly-lost=no"]
CHECKERS = [
    pytest.param([], id="plain"),
    pytest.param(
        VALGRIND,
        id="valgrind",
        marks=pytest.mark.skipif(not shutil.which("valgrind"), reason="valgrind is not installed"),
    ),
]


def bigram_losses(job):
    """What the example should print, from the same batches in Python."""
    pairs, seen = Counter(), Counter()
    with support.open_loader(job) as loader:
        for epoch in range(2):
            losses = []
            for segment in (it for batch in loader for row in support.rows_of(batch) for it in row):
                for pair in itertools.pairwise(segment):
                    losses.append(-math.log((pairs[pair] + 1) / (seen[pair[0]] + 257)))
                    pairs[pair] += 1
                    seen[pair[0]] += 1
            yield f"epoch {epoch}: {len(losses)} targets, loss {sum(losses) / len(losses):.4f}"
        yield loader.state_dict()


@pytest.mark.parametrize("checker", CHECKERS)
@pytest.mark.parametrize("compiler", [C99, CPP], ids=["c99", "c++"])
def test_the_example_starts_a_daemon_and_trains(tmp_path, compiler, checker):
    support.write_prose(tmp_path / "data.jsonl", 0, documents=200)
    job = {"data": "data.jsonl", "tokenizer": "builtin", "seq_len": 256, "micro_batch_size": 8}
    program = support.build_c("examples/train.c", tmp_path, compiler)
    # Without a PATH, the library must find the executable that was installed with it.
    command = [*map(shutil.which, checker[:1]), *checker[1:], program, json.dumps(job)]
    done = support.run(*command, cwd=tmp_path, env={"PATH": "/usr/bin:/bin"})

    *epochs, state = done.stdout.splitlines()
    found = [*epochs, json.loads(state.removeprefix("state: "))]
    assert found == list(bigram_losses(job | {"data": tmp_path / "data.jsonl"}))


def test_a_job_file_with_limits_runs_under_a_ramp(tmp_path):
    for name, first in ("a", 10), ("b", 20):
        lines = (json.dumps({"input_ids": [first + n] * 4}) + "\n" for n in range(5))
        (tmp_path / f"{name}.jsonl").write_text("".join(lines))
    (tmp_path / "job.toml").write_text(f"""
        seq_len = 4
        shuffle = false
        repeat = true
        exclude = {ids.of_tokens([10] * 4)}
        data = [
            {{ path = "a.jsonl", weight = 1, max_passes = 2 }},
            {{ path = "b.jsonl", weight = 1, max_tokens = 12 }},
        ]
    """)
    settings = {"job_file": "job.toml", "exclude": [ids.of_tokens([11] * 4)]}
    settings |= {"micro_batch_size": 1, "global_batch_size": [[0, 1], [2, 2], [3, 5]]}
    program = support.build_c("tests/c/steps.c", tmp_path)

    def run(skipped):
        lines = support.run(program, json.dumps(settings), str(skipped), cwd=tmp_path).stdout
        return [tuple(map(int, line.split())) for line in lines.splitlines()]

    batches = run(0)
    assert [step for step, _ in batches] == [0, 1, 2, 2, 3, 3, 3, 3, 3]
    assert sorted(first for _, first in batches) == [12, 12, 13, 13, 14, 14, 20, 21, 22]
    assert run(3) == batches[4:]


def test_the_example_reports_an_error(tmp_path):
    job = {"data": "none.jsonl", "tokenizer": "builtin", "seq_len": 8, "micro_batch_size": 1}
    done = support.run(
        support.build_c("examples/train.c", tmp_path), json.dumps(job), cwd=tmp_path, status=1
    )
    assert done.stderr == f"error: {tmp_path}/none.jsonl does not exist: check the path\n"


@pytest.mark.parametrize("checker", CHECKERS)
def test_the_headers_promises(tmp_path, numbered, spawn, checker):
    check_contract(tmp_path, numbered, spawn, checker, C99)


@pytest.mark.parametrize("release", RELEASED)
def test_a_program_built_with_a_released_header_runs(tmp_path, numbered, spawn, release):
    # The first folder that has the header wins.
    check_contract(tmp_path, numbered, spawn, [], [*C99, f"-I{support.FIXTURES / release}"])
    assert (b"batchring_terms" in (tmp_path / "program").read_bytes()) == (release != "header-v1")


@pytest.mark.parametrize("release", RELEASED)
def test_all_that_a_released_header_declares_is_declared_alike_and_exported(release):
    def code_of(header):
        return " ".join(re.sub(r"(?s:/\*.*?\*/)|//.*|#.*", "", header.read_text()).split())

    def declarations(code):
        return {part.strip() for part in re.split(r"[;{}]|(?<=\d),", code)}

    old, new = code_of(support.FIXTURES / release / "batchring.h"), code_of(HEADER)
    assert declarations(old) <= declarations(new)
    # A batch may gain members at its end. An array may not, as the caller allocates it.
    assert re.search(r"struct batchring_batch \{[^}]*", old)[0] in new
    assert re.search(r"struct batchring_array \{[^}]*\}", old)[0] in new
    functions = set(re.findall(r"(batchring_\w+)\(", old))
    exported = support.run("nm", "--dynamic", "--defined-only", LIBRARY).stdout.split()
    assert len(functions) >= 14 and functions <= set(exported)


def test_the_package_numbers_the_statuses_as_the_header_does():
    statuses = re.findall(r"BATCHRING_(\w+) = (-?\d+)", HEADER.read_text().split("}")[0])
    assert _native.CONSTANTS["statuses"] == {f"BATCHRING_{name}": int(it) for name, it in statuses}
    known = {name.replace("_", ""): int(number) for name, number in statuses}
    errors = {error.__name__.upper(): number for number, error in _native._ERRORS.items()}
    others = {"OK": _native.OK, "ENDOFEPOCH": _native.END_OF_EPOCH, "SLOTSHELD": _native.AGAIN}
    assert known == errors | others | {"ERROR": -1}


def check_contract(tmp_path, numbered, spawn, checker, compiler):
    job, _ = numbered([16] * 10, micro_batch_size=1)
    address = f"@batchring-test-{uuid.uuid4()}"
    flags = ["--tokenizer", job["tokenizer"], "--seq-len=16", "--socket", address]
    spawn(support.EXECUTABLE, "serve", job["data"], *flags).stdout.readline()
    loader = batchring.Loader(**job)
    loader.skip_steps(3)

    program = support.build_c("tests/c/contract.c", tmp_path, compiler)
    done = support.run(*checker, program, address, json.dumps(loader.state_dict()))
    state, row = done.stdout.splitlines()
    assert list(map(int, row.split())) == next(iter(loader))["input_ids"][0].tolist()
    loader.load_state_dict(json.loads(state))
    assert (loader.state_dict()["epoch"], loader.state_dict()["step"]) >= (0, 4)


def test_the_library_is_small_and_exports_only_its_own_names():
    assert LIBRARY.stat().st_size <= 1_700_000
    symbols = support.run("nm", "--dynamic", "--defined-only", LIBRARY).stdout.splitlines()
    assert symbols and all(" batchring_" in symbol for symbol in symbols)
    # A crate that is linked leaves its paths in its panic messages.
    crates = set(re.findall(rb"/([a-z_-]+)-\d+\.\d+\.\d+[^/]*/src/", LIBRARY.read_bytes()))
    assert b"serde_json" in crates and not crates & {
        b"tk-encode",
        b"reqwest",
        b"tokio",
        b"parquet",
    }
