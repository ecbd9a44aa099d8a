"""A changed plan through every client; job files from Python; and `reset`."""

import json
import uuid
from pathlib import Path

import pytest
import support
from stream import plans

import batchring

READER = {"micro_batch_size": 6}


@pytest.fixture
def sources(tmp_path):
    return [plans.Source(tmp_path / name, at, documents=200) for at, name in enumerate("ab")]


@pytest.fixture
def state(sources):
    return plans.run({"data": [it.entry(1) for it in sources]}, steps=7)[1]


@pytest.fixture
def job_file(sources, tmp_path):
    (tmp_path / "job.toml").write_text("""
        seq_len = 32
        repeat = true
        shuffle_tokens = 600
        data = [{ path = "b", weight = [[0, 1], [1e3, 4]] }, { path = "a", weight = 2 }]
    """)
    return tmp_path / "job.toml"


@pytest.fixture
def replanned(job_file, state):
    with batchring.Loader.from_job(job_file, **READER) as loader:
        loader.load_state_dict(state, replan=True)
        yield loader


def next_rows(loader):
    return next(loader)["input_ids"].tolist()


def test_c_replans(tmp_path, sources, state, replanned):
    data = [sources[1].entry([[0, 1], [1e3, 4]]), sources[0].entry(2)]
    job = json.dumps({"data": data, "seq_len": 32, "repeat": True, "shuffle_tokens": 600} | READER)
    program = support.build_c("tests/c/resume.c", tmp_path)
    assert "replan" in support.run(program, job, json.dumps(state), status=1).stderr
    printed = support.run(program, job, json.dumps(state), "replan").stdout
    assert list(map(int, printed.split())) == [it for row in next_rows(replanned) for it in row]


def test_an_attached_reader_replans_and_leaves_the_others_alone(job_file, state, replanned, spawn):
    address = f"@batchring-test-{uuid.uuid4()}"
    spawn(support.EXECUTABLE, "serve", job_file, "--socket", address).stdout.readline()
    one, other, later = (batchring.Loader.attach(address, **READER) for _ in range(3))
    one.load_state_dict(state, replan=True)
    assert next_rows(one) == next_rows(replanned)
    assert next_rows(other) == next_rows(batchring.Loader.from_job(job_file, **READER))
    later.load_state_dict(one.state_dict())
    assert next_rows(later) == next_rows(replanned)


def test_a_new_daemon_goes_on_with_the_replan(job_file, replanned):
    state = replanned.state_dict()
    expected = [next_rows(replanned) for _ in range(200)]
    replanned.load_state_dict(state)
    found = [next_rows(replanned)]
    support.kill(support.daemon_of(replanned))
    with pytest.warns(RuntimeWarning, match="died"):
        found += [next_rows(replanned) for _ in expected[1:]]
    assert found == expected


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_torchs_checkpoints_carry_states_into_a_fresh_one(tmp_path, job_file, state, replanned):
    import torch.distributed.checkpoint as dcp

    dcp.save({"data": state}, checkpoint_id=tmp_path / "before")
    with batchring.Loader.from_job(job_file, **READER) as loader:
        saved = {"data": loader.state_dict()}
        dcp.load(saved, checkpoint_id=tmp_path / "before")
        loader.load_state_dict(saved["data"], replan=True)
        assert next_rows(loader) == next_rows(replanned)
        dcp.save({"data": loader}, checkpoint_id=tmp_path / "after")
    with batchring.Loader.from_job(job_file, **READER) as loader:
        dcp.load({"data": loader}, checkpoint_id=tmp_path / "after")
        assert next_rows(loader) == next_rows(replanned)


def test_preview_traces_a_step_after_a_replan_to_its_lines(tmp_path, sources, job_file, replanned):
    (tmp_path / "state").write_text(json.dumps(replanned.state_dict()))
    replanned.skip_steps(2)
    flags = ["--micro-batch-size=6", "--state", tmp_path / "state", "--step=9", "--json"]
    shown = json.loads(support.cli("preview", job_file, *flags).stdout)["rows"]
    assert [row["input_ids"] for row in shown] == next_rows(replanned)
    for row in shown:
        for segment in row["segments"]:
            path, line = segment["origin"].split(", line ")
            record = json.loads(Path(path).read_text().splitlines()[int(line) - 1])
            assert row["input_ids"][segment["start"]] in record["input_ids"]


def test_reset_gives_the_first_batches_again(job_file, replanned, sources):
    first = next_rows(batchring.Loader.from_job(job_file, **READER))
    for _ in range(2):
        replanned.reset()
        assert next_rows(replanned) == first
    with batchring.Loader(sources[0].path, seq_len=64, **READER) as loader:
        epoch = list(map(support.digest, loader))
        next(loader)
        loader.reset()
        assert list(map(support.digest, loader)) == epoch


def test_from_job_takes_paths_beside_the_file_and_settings_over_it(job_file, tmp_path, monkeypatch):
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir(tmp_path / "elsewhere")
    with batchring.Loader.from_job("../job.toml", seq_len=8, **READER) as loader:
        assert loader.sources == ["b", "a"] and next(loader)["input_ids"].shape == (6, 8)
    with pytest.raises(batchring.SettingsError, match=r"none\.toml"):
        batchring.Loader.from_job("none.toml", **READER)
    job_file.write_text("seq_len = 8\nseq_len 9")
    with pytest.raises(batchring.SettingsError, match=r"job\.toml.*line 2"):
        batchring.Loader.from_job(job_file, **READER)
