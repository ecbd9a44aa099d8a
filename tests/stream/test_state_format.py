"""States of format 2 go on with the rows that they first gave; see fixtures/state-v2/write.py."""

import json

import pytest
import support
from state_v2 import CASES, lay_out
from stream_v1 import READER, digest_of_next

import batchring

RECORDED = json.loads((support.FIXTURES / "state-v2/cases.json").read_text())


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return lay_out(tmp_path_factory.mktemp("states"))


@pytest.mark.parametrize("name", RECORDED)
def test_a_recorded_state_goes_on_with_the_recorded_rows(data, monkeypatch, name):
    monkeypatch.chdir(data)
    settings = READER | CASES[name][0] | {"replan": False}
    with batchring.Loader(**settings, state=RECORDED[name]["state"]) as loader:
        assert digest_of_next(loader, 200) == RECORDED[name]["after"]
        assert loader.stats()["repeated_on_resume"] == {"rows": 0, "documents": 0}


def test_the_runs_and_their_replans_give_the_recorded_rows(data, monkeypatch):
    monkeypatch.chdir(data)
    state = None
    for name, (settings, batches) in CASES.items():
        start = {"state": state} if settings.get("replan") else {}
        with support.new_loader(**READER | settings | start) as loader:
            assert digest_of_next(loader, batches) == RECORDED[name]["before"], name
            state = loader.state_dict()
