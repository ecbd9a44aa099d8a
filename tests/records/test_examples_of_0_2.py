"""A state of 0.2 keeps its rows under the setting that a refusal names, or restarts its window."""

import json
import re

import pytest
import support
from stream_v1 import READER, digest_of_next

import batchring

FIXTURE = support.FIXTURES / "examples-0.2"


@pytest.fixture
def case(name, monkeypatch):
    monkeypatch.chdir(FIXTURE)
    return json.loads((FIXTURE / f"{name}.json").read_text())


def open_at(case, **changes):
    return batchring.Loader(**READER | case["settings"] | changes, state=case["state"])


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("lost-system.jsonl", {"ignore_fields": ["system"]}),
        ("text-beside.jsonl", {"text_key": "text"}),
        ("zero-label.jsonl", {"ignore_fields": ["label"]}),
        ("copy.parquet", {}),
        ("copy.arrow", {}),
    ],
)
def test_the_same_rows_follow(case, changes):
    for setting in changes:
        with pytest.raises(batchring.DataError, match=setting), open_at(case) as loader:
            next(loader)
    with open_at(case, **changes) as loader:
        assert loader.stats()["repeated_on_resume"]["rows"] == 0
        assert digest_of_next(loader, 30) == case["rest"]


@pytest.mark.parametrize("name", ["printed.jsonl", "stop-after-tags.jsonl"])
def test_a_window_that_is_read_otherwise_starts_again(case):
    with pytest.warns(RuntimeWarning, match="starts again"), open_at(case) as loader:
        texts = [bytes(id for id in it["input_ids"][0].tolist() if id < 256) for it in loader]
    assert sorted(int(re.search(rb"#(\d+)#", it)[1]) for it in texts) == list(range(40))
