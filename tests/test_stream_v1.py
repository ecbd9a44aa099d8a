"""Version 1 of the stream gives the rows and fingerprints that the first release gave.

fixtures/stream-v1/write.py recorded the cases with that release.
"""

import json

import pytest
from stream_v1 import FIXTURE, READER, digest_of_next, lay_out

import batchring


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return lay_out(tmp_path_factory.mktemp("stream-v1"))


@pytest.fixture(params=sorted((FIXTURE / "cases").iterdir()), ids=lambda path: path.stem)
def case(request, data, monkeypatch):
    monkeypatch.chdir(data)
    return json.loads(request.param.read_text())


def check_rows(loader, recorded):
    assert digest_of_next(loader, recorded["batches"]) == recorded["digest"]


def test_a_run_from_the_start_gives_the_released_rows(case):
    with batchring.Loader(**case["settings"], **READER, stream_version=1, timeout_s=120) as loader:
        assert loader.fingerprint == case["fingerprint"]
        check_rows(loader, case["before"])
        check_rows(loader, case["after"])


def test_a_released_state_goes_on_with_the_released_rows(case):
    with batchring.Loader(**case["settings"], **READER, timeout_s=120) as loader:
        loader.load_state_dict(case["state"])
        assert loader.fingerprint == case["fingerprint"]
        check_rows(loader, case["after"])
