"""`batchring prepare` writes the raw files' documents once, whatever interrupts it."""

import fcntl
import json
import os
import pty
import resource
import shutil
import signal
import sys

import pytest
import saving
import support
from saving import array, error_of, gz, jsonl, parquet, read, save
from support import IGNORED, builtin_ids, cli, open_loader

import batchring

WORK = ".batchring-prepare"


def prepare(data, out, *options, **keywords):
    paths = data if isinstance(data, list) else [data]
    return cli("prepare", *paths, "--tokenizer=builtin", "--out", out, *options, **keywords)


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.fixture(scope="module")
def raw(tmp_path_factory):
    """Files of several formats, and their documents."""
    folder, parts = tmp_path_factory.mktemp("raw"), [saving.prose(n, 2500) for n in range(5)]
    save(folder / "0.jsonl.gz", gz(jsonl(parts[0])))
    save(folder / "1.jsonl", jsonl(parts[1]))
    save(folder / "2.parquet", parquet({"text": parts[2]}, row_group_size=900))
    saving.write_megatron(folder / "3", builtin_ids(parts[3]))
    save(folder / "4.json", array(parts[4]))
    return sorted(folder.iterdir()), [ids for part in parts for ids in builtin_ids(part)]


def test_the_folder_has_the_raw_documents_and_needs_no_tokenizer(tmp_path, raw):
    files, documents = raw
    tokens = sum(map(len, documents))
    assert f"12,500 documents, {tokens:,} tokens" in prepare(files, tmp_path / "out").stdout
    parts = {f"part-00000.{ending}" for ending in ("bin", "idx", "origins")}
    assert set(contents(tmp_path / "out")) == {"batchring.json", "batchring.origins", *parts}
    assert saving.read_megatron(tmp_path / "out/part-00000") == documents

    moved = (tmp_path / "out").rename(tmp_path / "moved")
    job = {"seq_len": 100, "micro_batch_size": 64, "shuffle": False, "shuffle_tokens": 50_000}
    expected = support.read_digests(job, data=files, tokenizer="builtin")
    assert support.read_digests(job, data=moved) == expected
    assert support.read_digests(job, data=moved / "*", tokenizer="builtin") == expected
    with open_loader(job, data=moved) as loader:
        assert (loader.vocab_size, loader.stats()["pad_id"]) == (257, 256)


@pytest.mark.network
def test_the_ids_are_those_of_the_tokenizers_library(tmp_path):
    from tokenizers import Tokenizer

    texts, folder = (
        ["Hello world", "naïve 漢字 😀\n\n  x"],
        support.hub_folder("openai-community/gpt2"),
    )
    prepared = tmp_path / "out"
    cli(
        "prepare",
        save(tmp_path / "a.jsonl", jsonl(texts)),
        "--tokenizer",
        folder,
        "--out",
        prepared,
    )
    encode = Tokenizer.from_file(str(folder / "tokenizer.json")).encode
    assert saving.read_megatron(prepared / "part-00000") == [[*encode(t).ids, 50256] for t in texts]


def test_ids_past_16_bits_are_kept(tmp_path):
    cli("prepare", save(tmp_path / "a.ids", b"65535 65536\n7"), "--out", tmp_path / "out")
    assert read(tmp_path / "out", tokenizer=None)[0] == [[65535, 65536], [7]]


@pytest.mark.parametrize("shards", [3, 40])
def test_shards_at_the_same_time_give_the_same_documents(tmp_path, raw, spawn, shards):
    files, documents = raw
    command = [support.EXECUTABLE, "prepare", *files, "--tokenizer=builtin", "--out", tmp_path]
    prepare(files, tmp_path, f"--shard=1/{shards}")
    for data in tmp_path, tmp_path.parent / f"{tmp_path.name[:-1]}[{tmp_path.name[-1]}]":
        assert "is not finished" in error_of(data)
    others = [spawn(*command, f"--shard={index}/{shards}") for index in range(shards) if index != 1]
    assert [(process.wait(), process.stderr.read()) for process in others] == [(0, "")] * len(
        others
    )
    assert read(tmp_path, tokenizer=None)[0] == documents
    sizes = [path.stat().st_size for path in tmp_path.glob("*.bin")]
    assert len(sizes) >= 3 and 0 < min(sizes) <= max(sizes) < sum(sizes) / 2
    assert not (tmp_path / WORK).exists()


@pytest.fixture(scope="module", params=["a.jsonl", "a.jsonl.gz"])
def large(request, tmp_path_factory):
    """Data that prepares to 20 MB, and what it prepares to."""
    folder, data = tmp_path_factory.mktemp("large"), jsonl([*saving.prose(0, 2499), None]) * 20
    path = save(folder / request.param, gz(data) if request.param.endswith("gz") else data)
    assert "bad records skipped: 20" in prepare(path, folder / "out", "--on-error=skip").stdout
    return path, contents(folder / "out")


def limit_files_to(size, on_signal):
    def apply():
        signal.signal(signal.SIGXFSZ, on_signal)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))

    return apply


def test_it_continues_after_a_kill_and_a_full_disk(tmp_path, large):
    path, expected = large
    arguments = path, tmp_path, "--on-error=skip"
    # The kernel kills it in the middle of a write.
    killed = limit_files_to(11_000_001, signal.SIG_DFL)
    prepare(*arguments, preexec_fn=killed, status=-signal.SIGXFSZ)
    assert "is not finished" in error_of(tmp_path)
    # What was saved is not written again, so a mark made in it survives.
    with (tmp_path / WORK / "part-00000.bin").open("r+b") as partial:
        partial.write(b"\7\0")

    full = limit_files_to(17_000_001, signal.SIG_IGN)
    assert "Make room" in prepare(*arguments, preexec_fn=full, status=1).stderr
    (tmp_path / WORK / "part-00000.idx").symlink_to("/dev/full")
    assert "No space left on device" in prepare(*arguments, status=1).stderr
    assert "is not finished" in error_of(tmp_path)
    (tmp_path / WORK / "part-00000.idx").unlink()

    prepare(*arguments)
    marked = b"\7\0" + expected["part-00000.bin"][2:]
    assert contents(tmp_path) == expected | {"part-00000.bin": marked}


def test_it_continues_after_a_kill_among_the_last_renames(tmp_path, raw):
    prepare(raw[0], tmp_path, "--shard=0/2")
    (tmp_path / WORK / "part-00000.idx").rename(tmp_path / "part-00000.idx")
    (tmp_path / WORK / "part-00000.bin").rename(tmp_path / "part-00000.bin")
    assert "is not finished" in error_of(tmp_path / "part-00000")
    prepare(raw[0], tmp_path, "--shard=1/2")
    assert read(tmp_path)[0] == raw[1]


def test_finished_or_begun_work_is_never_mixed_with_other_work(tmp_path):
    path, out = save(tmp_path / "a.jsonl", jsonl("ab")), tmp_path / "out"
    prepare(path, out, "--shard=0/2")
    assert "begun in 2 shards" in prepare(path, out, status=2).stderr
    assert "another tokenizer" in prepare(path, out, "--shard=1/2", "--eos=none", status=2).stderr
    with (out / WORK / "part-00001.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        assert "another process" in prepare(path, out, "--shard=1/2", status=1).stderr
    prepare(path, out, "--shard=1/2")
    before = contents(out)
    assert "already prepared: 2 documents" in prepare(path, out).stdout

    save(path, jsonl("xy"))
    assert "the files have changed" in prepare(path, out, status=2).stderr
    assert "has other files in it" in prepare(path, tmp_path, status=2).stderr
    assert "inside the data folder" in prepare(tmp_path, tmp_path / "new", status=2).stderr
    assert "matched by the data" in prepare(tmp_path / "a*", tmp_path / "a", status=2).stderr
    assert "I from 0 to N-1" in prepare(path, out, "--shard=2/2", status=2).stderr
    assert contents(out) == before


def test_a_pair_that_the_manifest_does_not_list_is_refused(tmp_path):
    prepare(save(tmp_path / "a.jsonl", jsonl("ab")), tmp_path / "out")
    saving.write_megatron(tmp_path / "out" / "part-00007", [[1, 2]])
    assert "part-00007.bin is not in its folder's batchring.json" in error_of(tmp_path / "out")


def test_bad_data_stops_it_and_corrected_data_goes_through(tmp_path):
    path, out = save(tmp_path / "a.jsonl", jsonl([None])), tmp_path / "out"
    assert f"{path}, line 1" in prepare(path, out, status=1).stderr
    assert "gives no tokens" in prepare(path, out, "--on-error=skip", status=1).stderr
    assert contents(out) == {}
    prepare(save(path, jsonl(["a", "", "\ud800"])), out)
    counts = json.loads((out / "batchring.json").read_text())["counts"]
    expected = {"documents": 2, "tokens": 6, "empty_documents": 1, "repaired_records": 1}
    assert counts == expected | {"bad_records": 0}


LABELLED = [
    {"input_ids": [1, 2, 3, 4], "labels": [IGNORED, IGNORED, 3, IGNORED]},
    {"input_ids": [5, 6], "labels": [IGNORED, 6]},
    {"text": "hi"},
]


@pytest.fixture
def version_1(tmp_path):
    return shutil.copytree(support.FIXTURES / "prepared-v1", tmp_path / "v1")


def test_version_1_is_read_and_written_with_its_loss_mask(tmp_path, version_1):
    with open_loader(
        {"data": version_1, "seq_len": 10, "micro_batch_size": 1}, shuffle=False
    ) as it:
        (batch,) = it
        assert batch["input_ids"].tolist() == [[1, 2, 3, 4, 5, 6, 104, 105, 256, 256]]
        trained = [label for label in batch["labels"][0].tolist() if label != IGNORED]
        assert (trained, batch.step_targets) == ([3, 6, 105, 256], 4)
    path = save(tmp_path / "a.jsonl", "\n".join(map(json.dumps, LABELLED)).encode())
    os.utime(path, (0, 0))
    prepare(path, tmp_path / "out")
    expected, found = contents(version_1), contents(tmp_path / "out")
    added = contents(support.FIXTURES / "origins-v1")
    assert json.loads(found["batchring.origins"]) == [str(path)]
    added["batchring.origins"] = found["batchring.origins"]
    manifest = json.loads(expected.pop("batchring.json")) | {"reading": "0.3"}
    manifest["files"] += [{"name": name, "bytes": len(data)} for name, data in added.items()]
    assert json.loads(found.pop("batchring.json")) == manifest
    assert found == expected | added


@pytest.mark.parametrize("name", ["part-00000.bin", "part-00000.idx", "part-00000.untrained"])
def test_a_folder_that_was_copied_in_part_is_refused(version_1, name):
    save(version_1 / name, (version_1 / name).read_bytes()[:-16])
    assert f"{name} has " in error_of(version_1)
    (version_1 / name).unlink()
    assert f"{name} is missing" in error_of(version_1)


def test_a_later_version_or_another_tokenizer_is_refused(version_1, numbers):
    assert "prepared with the tokenizer" in error_of(version_1, batchring.Error, tokenizer=numbers)
    assert "another eos" in error_of(version_1, batchring.SettingsError, eos="none")
    save(version_1 / "batchring.json", b'{"version": 2}')
    assert "has version 2" in error_of(version_1)


def test_a_rank_reads_only_its_own_tokens(tmp_path, large):
    for name, data in large[1].items():
        save(tmp_path / name, data)
    # With `repeat` no epoch ends, and the ring bounds what is read ahead.
    job = {"data": tmp_path, "seq_len": 512, "micro_batch_size": 1, "slots": 2, "repeat": True}
    with open_loader(job, rank=5, world_size=64) as loader:
        tokens = sum(batch.num_tokens for _, batch in zip(range(300), loader, strict=False))
        read_bytes = support.daemon_of(loader).io_counters().read_chars
    assert 2 * tokens <= read_bytes < 2 * tokens + 100_000 < len(large[1]["part-00000.bin"]) / 32


def test_a_terminal_gets_a_progress_bar_and_a_log_does_not(tmp_path, raw):
    assert prepare(raw[0], tmp_path / "logged").stderr == ""
    ours, theirs = pty.openpty()
    prepare(raw[0], tmp_path / "shown", stderr=theirs, env={"TERM": "xterm"})
    os.close(theirs)
    with open(ours, "rb", buffering=0) as terminal:
        assert b"% of " in terminal.read(4096)


@pytest.mark.slow
def test_the_ray_example(tmp_path, raw, ray_environment):
    example = support.ROOT / "examples" / "ray_prepare.py"
    options = ["--shards=3", *raw[0], "--tokenizer=builtin", "--out=out"]
    done = support.run(sys.executable, example, *options, cwd=tmp_path, env=ray_environment)
    assert "12,500 documents" in done.stdout
    assert read(tmp_path / "out", tokenizer=None)[0] == raw[1]
