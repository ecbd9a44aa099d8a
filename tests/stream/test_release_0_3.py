"""What release 0.3 stored and printed, with real tokenizers; see fixtures/release-0.3/write.py."""

import json
import shutil

import pytest
import release_0_3 as release
import support
from release_0_3 import BATCHES_AFTER, FIXTURE, RUNS, digest_of_next

pytestmark = [pytest.mark.network, pytest.mark.filterwarnings("error::RuntimeWarning")]
RECORDED = json.loads((FIXTURE / "runs.json").read_text())


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return release.lay_out(tmp_path_factory.mktemp("release"))


@pytest.fixture(autouse=True)
def inside(folder, monkeypatch):
    monkeypatch.chdir(folder)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("name", RUNS)
def test_a_job_file_and_its_state_give_the_recorded_rows(name, tmp_path):
    import torch.distributed.checkpoint as checkpoint

    run, recorded = RUNS[name], RECORDED[name]
    # The two loaders are open together, so that one daemon serves both.
    with release.open_run(run, state=recorded["state"]) as resumed:
        assert digest_of_next(resumed, BATCHES_AFTER) == recorded["after"]
        assert resumed.stats()["repeated_on_resume"] == {"rows": 0, "documents": 0}
        assert resumed.fingerprint == recorded["fingerprint"]

        with release.start_run(run, RECORDED) as started:
            assert digest_of_next(started, run.batches_before) == recorded["before"]
            assert digest_of_next(started, BATCHES_AFTER) == recorded["after"]
            checkpoint.save({"data": recorded["state"]}, checkpoint_id=tmp_path)
            checkpoint.load({"data": started}, checkpoint_id=tmp_path)
            assert digest_of_next(started, BATCHES_AFTER) == recorded["after"]


def contents(folder):
    files = (it for it in folder.rglob("*") if it.is_file())
    return {str(it.relative_to(folder)): it.read_bytes() for it in files}


def test_prepare_leaves_a_prepared_job_as_it_is(tmp_path):
    out = shutil.copytree("prepared/job", tmp_path / "out")
    support.cli("prepare", "jobs/held-out.toml", "--out", out)
    assert contents(out) == contents(FIXTURE / "prepared/job")


def test_prepare_finishes_a_folder(tmp_path):
    def parts(folder):
        return {name: data for name, data in contents(folder).items() if name.startswith("part-")}

    out = shutil.copytree("prepared/unfinished", tmp_path / "out")
    support.cli(*release.PREPARE_IN_SHARDS, "--shard=0/2", "--out", out)
    assert (out / "batchring.json").exists()
    assert parts(out) == parts(FIXTURE / "prepared/shards")


def read_printed(name):
    return list(map(json.loads, (FIXTURE / f"printed/{name}.jsonl").read_text().splitlines()))


def leaves(value, path=()):
    """Each value by its path. A message is for people, and may be reworded."""
    if isinstance(value, dict):
        members = ((key, it) for key, it in value.items() if key != "message")
    elif isinstance(value, list):
        members = [("length", len(value)), *enumerate(value)]
    else:
        return {path: value}
    return {at: leaf for key, it in members for at, leaf in leaves(it, (*path, key)).items()}


@pytest.mark.parametrize("name", release.COMMANDS)
def test_a_command_prints_all_that_it_printed(name):
    recorded = leaves(read_printed(name))
    today = leaves(release.printed_by(*release.COMMANDS[name]))
    assert {path: today[path] for path in recorded} == recorded


def test_reports_keep_their_keys():
    for name, report in release.reports().items():
        [recorded] = read_printed(name)
        assert leaves(recorded).keys() <= leaves(report).keys(), name
        assert report.get("version") == recorded.get("version"), name
