"""Each version of the stream gives the rows and fingerprints that it first gave, to every client.

The write.py beside each version's cases says how they were recorded.
"""

import itertools
import json
import shutil
import uuid

import pytest
import support
from chats import TEMPLATE
from stream_v1 import FIXTURE, READER, digest_of_next
from stream_v2 import lay_out

import batchring

pytestmark = pytest.mark.filterwarnings("ignore:.*only be read from its start")
CASES = sorted(support.FIXTURES.glob("stream-v*/cases/*.json"))
RUNS = {
    it.stem: json.loads(it.read_text()) for it in sorted(support.FIXTURES.glob("states-*/*.json"))
}
STOPS = {f"{run}-{stop['name']}": stop for run, stops in RUNS.items() for stop in stops}
REPLANS = {
    f"{run}-{stop['name']}": (before, stop)
    for run, stops in RUNS.items()
    for before, stop in itertools.pairwise(stops)
    if "replanned" in stop
}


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


# These have examples that the recorded runs truncated.
LONG = ["answers.jsonl", "marked-answers.jsonl", "dialogs.jsonl", "limits/renders.jsonl"]
LONG += ["chats.jsonl", "chats.parquet", "wide-chats.parquet"]


def has_long_examples(settings):
    data = settings["data"]
    return data in LONG or (
        "chat_template" in settings and '"path": "chats.jsonl"' in json.dumps(data)
    )


def open_at(stop, truncates=True):
    """Where a default has changed, this adds the setting that gives the recorded meaning."""
    settings = stop["settings"]
    if "holdout" in json.dumps(settings):
        settings = settings | {"holdout_by": "@content"}
    if truncates and settings["data"] in LONG:
        settings = {"overflow": "truncate"} | settings
    elif truncates and has_long_examples(settings):
        cut = [
            it | {"overflow": "truncate"} if it["path"] in LONG else it for it in settings["data"]
        ]
        settings = settings | {"data": cut}
    if settings["data"] in ("tables", ["reviews.jsonl", "tables/a.csv", "arrow"]):
        settings = settings | {"keep_duplicates": True}
    if settings["data"] in ("marked.jsonl", "marked-answers.jsonl"):
        settings = {"split_special_tokens": False} | settings
    if isinstance(entries := settings["data"], list):
        is_ids = [isinstance(it, dict) and it["path"] == "limits/numbers.txt" for it in entries]
        pairs = zip(entries, is_ids, strict=True)
        settings = settings | {"data": [it | {"format": "ids"} if ids else it for it, ids in pairs]}
    if settings["data"] == "wide-chats.parquet":
        settings = settings | {"ignore_fields": ["context"]}
    if settings["data"] == "spelled-chats.jsonl":
        settings = settings | {"on_error": "skip"}  # For the records whose label is false.
    if settings["data"] in ("tools.jsonl", "spelled-chats.jsonl", "limits/renders.jsonl"):
        settings = settings | {"ignore_fields": ["reasoning", "tools", "stop_token"]}
    return batchring.Loader(**READER | settings, timeout_s=120)


def state_of(stop, data):
    """A recorded state has /data for the folder that holds the data."""
    return json.loads(json.dumps(stop["state"]).replace("/data/", f"{data}/"))


def at_start(state):
    """The state that the same release would have saved before the run's first batch."""
    counts = dict.fromkeys(["carried", "epoch", "micro_step", "row", "step", "window"], 0)
    return state | counts | {"sources": [0] * len(state["sources"])}


def test_a_run_from_the_start_gives_the_recorded_rows(case):
    with open_at(case) as loader:
        # Version 1 starts no run. It only resumes.
        if case["state"]["fingerprint"]["stream_version"] == 1:
            loader.load_state_dict(at_start(case["state"]))
        check_rows(loader, case["before"])
        check_rows(loader, case["after"])


def test_a_recorded_state_goes_on_with_the_recorded_rows(case):
    with open_at(case) as loader:
        loader.load_state_dict(case["state"])
        check_rows(loader, case["after"])
        fingerprint = loader.fingerprint
    # Another overflow is another fingerprint.
    if has_long_examples(case["settings"]):
        with open_at(case, truncates=False) as loader:
            loader.load_state_dict(at_start(case["state"]))
            fingerprint = loader.fingerprint
    assert fingerprint == case["fingerprint"]


@pytest.mark.parametrize("replan", [False, True])
@pytest.mark.parametrize("name", ["recipe-held-out", "recipes-of-entries"])
def test_a_state_of_0_2_is_refused_until_the_job_names_its_split(data, monkeypatch, name, replan):
    monkeypatch.chdir(data)
    case = json.loads((support.FIXTURES / f"stream-v2/cases/{name}.json").read_text())
    with pytest.raises(batchring.StateError, match='set holdout_by="@content"'):
        batchring.Loader(**READER | case["settings"], state=case["state"], replan=replan)


@pytest.mark.parametrize("version", ["stream-v1", "stream-v2"])
def test_recorded_replans_and_their_states_give_the_recorded_rows(data, monkeypatch, version):
    monkeypatch.chdir(data)
    case = json.loads((support.FIXTURES / version / "cases/small-source-repeats.json").read_text())
    # A replan needs a state that names its sources, so this one is saved again.
    with batchring.Loader(**case["settings"], **READER, state=case["state"]) as loader:
        state = loader.state_dict()
    for plan in json.loads((support.FIXTURES / f"replan-v1/{version}.json").read_text()):
        with batchring.Loader(**case["settings"] | plan["changes"], **READER) as loader:
            loader.load_state_dict(state, replan=True)
            check_rows(loader, plan["rows"])
            state = state_of(plan, data)
            loader.load_state_dict(state)
            check_rows(loader, plan["after"])


@pytest.mark.parametrize("stop", STOPS.values(), ids=STOPS)
def test_a_state_of_0_2_goes_on_with_the_recorded_rows_even_if_saved_again(data, monkeypatch, stop):
    monkeypatch.chdir(data)
    with open_at(stop) as loader:
        loader.load_state_dict(state_of(stop, data))
        check_rows(loader, stop["next"])
        saved = json.dumps(loader.state_dict())
        check_rows(loader, stop["after"])
    with open_at(stop) as loader:
        loader.load_state_dict(json.loads(saved))
        check_rows(loader, stop["after"])


@pytest.mark.parametrize(("before", "stop"), REPLANS.values(), ids=REPLANS)
def test_a_replan_of_a_state_of_0_2_gives_the_recorded_rows(data, monkeypatch, before, stop):
    monkeypatch.chdir(data)
    with open_at(stop) as loader:
        loader.load_state_dict(state_of(before, data), replan=True)
        for rows in "replanned", "next", "after":
            check_rows(loader, stop[rows])


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize(
    "name",
    [
        "stream-v1/cases/plain-and-archives.json",
        "stream-v1/cases/small-source-repeats.json",
        "stream-v2/cases/plain-and-archives.json",
        "stream-v2/cases/small-source-repeats.json",
        "version-1-roster-absent-bookmark",
        "absent-sources-absent-bookmark",
        "concat-carried-within-the-backlog",
        "steps-of-rows-inside-after-a-replan",
    ],
)
def test_a_recorded_state_loads_through_torchs_checkpoint(data, monkeypatch, tmp_path, name):
    import torch.distributed.checkpoint as checkpoint

    monkeypatch.chdir(data)
    stop = STOPS.get(name) or json.loads((support.FIXTURES / name).read_text())
    checkpoint.save({"data": state_of(stop, data)}, checkpoint_id=tmp_path)
    with open_at(stop) as loader:
        checkpoint.load({"data": loader}, checkpoint_id=tmp_path)
        if "next" in stop:
            check_rows(loader, stop["next"])
        check_rows(loader, stop["after"])


@pytest.mark.parametrize("name", ["shards", "unfinished"])
def test_prepare_leaves_or_finishes_a_folder_of_0_2(data, tmp_path, name):
    def files(folder):
        return {it.name: it.read_bytes() for it in folder.glob("part-*") if it.suffix != ".origins"}

    out = shutil.copytree(data / "prepared-0.2" / name, tmp_path / "out")
    flags = ["--tokenizer", "builtin", "--chat-template", TEMPLATE, "--out", out]
    # This was the default then, so it names the same work.
    for shard, more in ("0/3", []), ("2/3", ["--split-special-tokens=false"]):
        support.cli("prepare", data / "raw/chats", *flags, *more, "--shard", shard)
    assert (out / "batchring.json").exists()
    assert files(out) == files(data / "prepared-0.2/shards")
    # The shards that 0.2 began go by number, beside those that have their ids.
    job = {"data": out, "seq_len": 4096, "micro_batch_size": 64, "fields": ["document_ids"]}
    assert next(batchring.Loader(**job))["document_ids"].any()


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
