"""A state must be whole and its data unchanged, and nothing is read before it."""

import base64
import functools
import itertools
import json
import operator
import os
import random
import resource
import shutil

import pytest
import saving
import support
from stream import plans
from stream.plans import open_rank, run, take

import batchring
from batchring import StateError

pytestmark = pytest.mark.filterwarnings("ignore:.*only be read from its start")


@pytest.fixture
def web(tmp_path):
    return plans.Source(tmp_path / "web", 0, "zstd")


@pytest.fixture
def replanned(web, tmp_path):
    """A mixture, and a state of it that has every part."""
    code, math = (plans.Source(tmp_path / name, 1 + n, "gzip") for n, name in enumerate("cm"))
    _, state = run({"data": [it.entry(1) for it in (web, code, math)]}, steps=5)
    job = {"data": [web.entry(1), code.entry(2)], "packing": "concat"}
    return job, run(job, state, 3)[1]


def test_a_loader_opens_at_a_state(replanned, web, tmp_path):
    job, state = replanned
    for changes, replan in ({}, False), ({"seq_len": 32}, True):
        with open_rank(job | changes | {"state": state, "replan": replan}) as loader:
            assert loader.state_dict()["step"] == state["step"]
            assert (take(loader, 9), loader.state_dict()) == run(job | changes, state, 9)
    with pytest.raises(StateError, match=r"seq_len was 16 and is 32.*replan=True"):
        open_rank(job | {"state": state, "seq_len": 32})
    with open_rank(job | {"state": None, "replan": True}) as loader:
        assert take(loader, 2) == run(job, steps=2)[0]


def test_c_opens_at_a_state(replanned, tmp_path):
    job, state = replanned
    settings = plans.JOB | job | {"micro_batch_size": 6, "state": state}
    with batchring.Loader(**settings) as loader:
        expected = next(loader)["input_ids"].ravel().tolist()
    printed = support.run(support.build_c("tests/c/resume.c", tmp_path), json.dumps(settings))
    assert list(map(int, printed.stdout.split())) == expected


@pytest.mark.parametrize("how", ["state", "load_state_dict", "set_epoch"])
def test_nothing_is_read_for_a_position_that_is_left(tmp_path, how):
    file = tmp_path / "data.jsonl"
    support.write_prose(file, 0, documents=8000, longest=4000)
    job = {"data": file, "tokenizer": "builtin", "seq_len": 2048, "micro_batch_size": 64}
    job |= {"shuffle_tokens": 1_500_000, "workers": 1, "slots": 2, "shuffle": False}
    with support.open_loader(job) as loader:
        for _ in loader:
            if (state := loader.state_dict())["window"] == 9:
                break
        support.kill(support.daemon_of(loader))
    with support.open_loader(job, state=state if how == "state" else None) as loader:
        daemon = support.daemon_of(loader)
        if how == "load_state_dict":
            loader.load_state_dict(state)
        elif how == "set_epoch":
            loader.set_epoch(5)
        support.wait_until(lambda: support.is_asleep(daemon))
        # One window has 1.5 MB, and the workers read a few blocks beyond it.
        most = 500_000 if how == "set_epoch" else 3_000_000
        assert daemon.io_counters().read_chars < most
        assert next(loader).epoch == (5 if how == "set_epoch" else 0)


def paths_in(value, path=()):
    members = value.items() if isinstance(value, dict) else enumerate(value)
    for key, member in members:
        is_nested = isinstance(member, (dict, list))
        yield from paths_in(member, (*path, key)) if is_nested else [(*path, key)]


def test_any_edit_or_cut_is_refused_and_changes_nothing(replanned):
    job, state = replanned
    rng, text, edited = random.Random(0), state["fingerprint"]["data"], []
    for *parents, key in paths_in(state):
        edited.append(json.loads(json.dumps(state)))
        holder = functools.reduce(operator.getitem, parents, edited[-1])
        holder[key] = holder[key] + "0" if isinstance(holder[key], str) else (holder[key] or 0) + 1
    for at in rng.sample(range(len(text)), 150):
        for damaged in text[:at], text[:at] + chr(ord(text[at]) ^ 1) + text[at + 1 :]:
            edited.append(state | {"fingerprint": state["fingerprint"] | {"data": damaged}})
    edited += [{key: it for key, it in state.items() if key != lost} for lost in state]
    edited.append(state | {"version": 1})
    with open_rank(job) as loader:
        for damaged, replan in itertools.product(edited, [False, True]):
            with pytest.raises(StateError):
                loader.load_state_dict(damaged, replan=replan)
        assert take(loader, 2) == run(job, steps=2)[0]


def test_a_state_may_be_stored_with_its_keys_in_any_order(replanned):
    def backwards(value):
        is_dict = isinstance(value, dict)
        return {key: backwards(value[key]) for key in reversed(value)} if is_dict else value

    job, state = replanned
    assert run(job, backwards(state), 3, replan=False) == run(job, state, 3, replan=False)


def test_only_concat_carries_tokens_from_window_to_window(web):
    job = {"data": str(web.path)}
    state = support.in_format_1(run(job, steps=9)[1])
    state["fingerprint"]["data"] += '\n"web"'
    with pytest.raises(StateError, match="not in this data"):
        run(job, state | {"carried": 2**31}, 1, replan=False)


def leb128(number):
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + leb128(number >> 7)


@pytest.mark.parametrize(
    "bomb", ["text", "numbers", "nesting", "whole documents", "entries", "parts", "bytes"]
)
def test_an_absurd_state_is_refused_in_little_memory(web, bomb):
    job = {"data": str(web.path)}
    state = support.in_format_1(run(job, steps=1)[1])
    if bomb in ("text", "numbers", "nesting"):
        nested = functools.reduce(lambda inner, _: [inner], range(500), 0)
        state["sources"] = {"text": "x" * 40_000_000, "numbers": [0] * 4_000_000}.get(bomb, nested)
    else:
        numbers = {
            "whole documents": leb128(1) + leb128(3 * (2**29 - 2)),
            "entries": leb128(2**28) + bytes(2**28),
            "parts": leb128(2**25) + b"\1" * (3 * 2**25),
            "bytes": leb128(1) + bytes(2**28),
        }[bomb]
        start = {"number": 0, "width": 64, "epoch": 0, "is_short": False, "cursor": [0, 0, 0, 9]}
        start |= {"clear_pass": 1, "backlog": base64.b64encode(saving.zst(numbers)).decode()}
        start["backlog"] = start["backlog"].rstrip("=")
        replan = {"epoch": 0, "step": 1, "window": 2**40 + 1, "clock": 9, "epoch_tokens": 9}
        state["fingerprint"]["data"] += f'\n"web"\n{json.dumps(replan | {"bookmarks": [start]})}'
        state |= {"window": 2**40 + 1, "sources": start["cursor"]}
    with open_rank(job) as loader:
        before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        with pytest.raises(StateError, match="damaged"):
            loader.load_state_dict(state)
        assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before < 200_000
        with open(f"/proc/{loader.stats()['daemon_pid']}/status") as status:
            assert int(status.read().split("VmHWM:")[1].split()[0]) < 200_000


def write_equal_documents(path, kind, numbers):
    """However the documents are ordered, the file has the same size."""
    documents = [[100_000 + number] * 8 for number in numbers]
    if kind == "megatron":
        plans.write_megatron(path, documents)
    elif kind == "parquet":
        options = {"compression": "none", "use_dictionary": False, "write_statistics": False}
        saving.save(
            path.with_suffix(".parquet"), saving.parquet({"input_ids": documents}, **options)
        )
    else:
        saving.save(path.with_suffix(".jsonl"), plans.records(documents))


@pytest.mark.parametrize("replan", [False, True])
@pytest.mark.parametrize("kind", ["plain", "parquet", "megatron"])
@pytest.mark.parametrize("part", [slice(0, 8000), slice(7000, 8000)], ids=["all", "its end"])
def test_a_file_rewritten_at_its_size_and_time_is_refused(tmp_path, kind, part, replan):
    numbers, folder = list(range(8000)), tmp_path / "data"
    write_equal_documents(folder / "a", kind, range(10_000, 18_000))
    write_equal_documents(folder / "b", kind, numbers)
    job = {"data": str(folder), "shuffle": False}
    _, state = run(job, steps=4)
    before = {file: file.stat() for file in folder.iterdir()}
    numbers[part] = reversed(numbers[part])
    write_equal_documents(folder / "b", kind, numbers)
    for file, was in before.items():
        assert file.stat().st_size == was.st_size
        os.utime(file, ns=(was.st_atime_ns, was.st_mtime_ns))
    with pytest.raises(StateError, match="other content"):
        run(job | {"seq_len": 32} if replan else job, state, 1, replan=replan)


@pytest.mark.parametrize("replan", [False, True])
@pytest.mark.parametrize("steps", [3, 4], ids=["inside a window", "at its edge"])
def test_a_change_in_the_window_is_refused_though_no_sample_shows_it(tmp_path, steps, replan):
    numbers = list(range(8000))
    write_equal_documents(tmp_path / "data/a", "plain", numbers)
    job = {"data": str(tmp_path / "data"), "shuffle": False, "shuffle_tokens": 8 * 48}
    _, state = run(job, steps=steps)
    assert (state["row"] == 0) == (steps == 4)
    numbers[40], numbers[60] = 60, 40
    write_equal_documents(tmp_path / "data/a", "plain", numbers)
    with pytest.raises(StateError, match="other documents lie at its position"):
        run(job | {"seq_len": 32} if replan else job, state, 1, replan=replan)


def test_files_that_were_touched_or_written_again_alike_resume(web):
    job = {"data": str(web.path)}
    _, state = run(job, steps=9)
    expected = run(job, state, 9, replan=False)
    shutil.rmtree(web.path)
    plans.Source(web.path, 0, "zstd")
    assert run(job, state, 9, replan=False) == expected


def test_stream_version_1_starts_no_run_and_still_resumes(web):
    job = plans.JOB | {"data": str(web.path), "micro_batch_size": 6, "stream_version": 1}
    with batchring.Loader(**job) as loader:
        for _ in range(2):
            with pytest.raises(batchring.SettingsError, match="starts no run"):
                next(loader)
            loader.load_state_dict(loader.state_dict())
        loader.load_state_dict(support.in_format_1(loader.state_dict()))
        assert next(loader).step == 0
        with batchring.Loader(**job, state=loader.state_dict()) as resumed:
            assert next(resumed).step == 1
    assert (
        "starts no run" in support.cli("preview", web.path, "--stream-version=1", status=2).stderr
    )


def test_a_loader_that_opens_at_an_unstarted_state_goes_to_any_epoch(numbered):
    job = numbered([9] * 40)[0]
    with batchring.Loader(**job) as straight:
        state = straight.state_dict()
        epochs = [list(map(support.digest, straight)) for _ in range(3)]
    for epoch in (0, 2):
        with batchring.Loader(**job, state=state) as loader:
            loader.set_epoch(epoch)
            assert list(map(support.digest, loader)) == epochs[epoch]
