"""Each version of the stream gives the rows and fingerprints that it first gave, to every client.

The write.py beside each version's cases says how they were recorded.
"""

import json
import uuid

import pytest
import support
from stream_v1 import FIXTURE, READER, digest_of_next
from stream_v2 import lay_out

import batchring

pytestmark = pytest.mark.filterwarnings("ignore:.*(only be read from its start|would come twice)")
CASES = sorted(support.FIXTURES.glob("stream-v*/cases/*.json"))


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return lay_out(tmp_path_factory.mktemp("streams"))


def as_param(case):
    is_on_hub = "/" in (json.loads(case.read_text())["settings"].get("tokenizer") or "")
    marks = [pytest.mark.network] if is_on_hub else []
    return pytest.param(case, id=f"{case.parts[-3]}-{case.stem}", marks=marks)


@pytest.fixture(params=list(map(as_param, CASES)))
def case(request, data, monkeypatch):
    monkeypatch.chdir(data)
    return json.loads(request.param.read_text())


def check_rows(loader, recorded):
    assert digest_of_next(loader, recorded["batches"]) == recorded["digest"]


def test_a_run_from_the_start_gives_the_recorded_rows(case):
    version = case["state"]["fingerprint"]["stream_version"]
    job = case["settings"] | READER | {"stream_version": version}
    with batchring.Loader(**job, timeout_s=120) as loader:
        assert loader.fingerprint == case["fingerprint"]
        check_rows(loader, case["before"])
        check_rows(loader, case["after"])


def test_a_recorded_state_goes_on_with_the_recorded_rows(case):
    with batchring.Loader(**case["settings"], **READER, timeout_s=120) as loader:
        loader.load_state_dict(case["state"])
        assert loader.fingerprint == case["fingerprint"]
        check_rows(loader, case["after"])


@pytest.mark.parametrize("version", ["stream-v1", "stream-v2"])
def test_recorded_replans_and_their_states_give_the_recorded_rows(data, monkeypatch, version):
    monkeypatch.chdir(data)
    case = json.loads((support.FIXTURES / version / "cases/small-source-repeats.json").read_text())
    state = case["state"]
    for plan in json.loads((support.FIXTURES / f"replan-v1/{version}.json").read_text()):
        with batchring.Loader(**case["settings"] | plan["changes"], **READER) as loader:
            loader.load_state_dict(state, replan=True)
            check_rows(loader, plan["rows"])
            state = json.loads(json.dumps(plan["state"]).replace("/data/", f"{data}/"))
            loader.load_state_dict(state)
            check_rows(loader, plan["after"])


def test_a_state_of_version_1_needs_no_setting_in_c_serve_or_preview(data, tmp_path, spawn):
    case = json.loads((FIXTURE / "cases/plain-and-archives.json").read_text())
    job = case["settings"] | {"data": [str(data / it) for it in case["settings"]["data"]]}
    flags = [f"--{key.replace('_', '-')}={it}" for key, it in job.items() if key != "data"]
    address, state = f"@batchring-test-{uuid.uuid4()}", json.dumps(case["state"])
    spawn(support.EXECUTABLE, "serve", *job["data"], *flags, "--socket", address).stdout.readline()

    with (
        batchring.Loader.attach(address, **READER) as old,
        batchring.Loader.attach(address, **READER) as new,
    ):
        old.load_state_dict(case["state"])
        check_rows(old, case["after"])
        assert new.state_dict()["fingerprint"]["stream_version"] == 2
        old.load_state_dict(case["state"])
        rows = next(old)["input_ids"].tolist()

    program = support.build_c("tests/c/resume.c", tmp_path)
    printed = support.run(program, json.dumps(job | READER), state).stdout
    assert list(map(int, printed.split())) == [it for row in rows for it in row]

    (tmp_path / "state").write_text(state)
    flags += ["--micro-batch-size=8", "--state", tmp_path / "state", "--json"]
    shown = json.loads(support.cli("preview", *job["data"], *flags).stdout)
    assert [row["input_ids"] for row in shown["rows"]] == rows
