"""A state of 0.2 starts its window again if that holds a text to which 0.2 gave wrong ids."""

import itertools
import json
import re
import warnings
from pathlib import Path

import pytest
import support
from stream_v1 import READER, digest_of_next
from tokenizers import Tokenizer

import batchring

CASES = sorted((support.FIXTURES / "misread-0.2").glob("*/case.json"))
ALL_MISREAD = ("eos-with-two-ids", "pair-with-bos")


@pytest.fixture(params=CASES, ids=lambda path: path.parent.name)
def case(request, monkeypatch):
    monkeypatch.chdir(request.param.parent)
    return json.loads(request.param.read_text())


def open_at(case, state, **changes):
    if Path.cwd().name == "two-ids":  # Its texts end with a special token, which is meant as one.
        changes["split_special_tokens"] = False
    if Path.cwd().name == "digits-in-chats":  # Its template ends an answer with no special token.
        changes["ignore_fields"] = ["stop_token"]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return batchring.Loader(**READER | case["settings"] | changes, state=state)


@pytest.mark.parametrize(
    "case",
    [it for it in CASES if it.parent.name not in ALL_MISREAD],
    ids=lambda path: path.parent.name,
    indirect=True,
)
def test_a_window_without_such_a_text_goes_on_with_the_same_rows(case):
    rest = case["before"]["rest_of_window"]
    with open_at(case, case["before"]["state"]) as loader:
        assert loader.stats()["repeated_on_resume"]["rows"] == 0
        assert digest_of_next(loader, rest["batches"]) == rest["digest"]


def test_a_window_with_such_a_text_starts_again_and_loses_no_document(case):
    saved, tokenizer = case["holding"], Tokenizer.from_file("tokenizer.json")
    with open_at(case, saved["state"], fields=support.ALL_FIELDS) as loader:
        assert loader.stats()["repeated_on_resume"]["rows"] == saved["state"]["row"] > 0
        rows = [row for batch in loader for row in support.rows_of(batch)]
    texts = [tokenizer.decode(ids).replace(" ", "") for ids in itertools.chain(*rows)]
    numbers = [int(re.findall(r"#([\d,]+)#", text)[0].replace(",", "")) for text in texts]
    assert len(numbers) == len(set(numbers))
    assert {*numbers, *saved["delivered"]} == set(range(120))


def test_a_state_with_quoted_tokens_keeps_its_rows_with_the_setting(monkeypatch):
    monkeypatch.chdir(support.FIXTURES / "misread-0.2/quoted-token")
    case = json.loads(Path("case.json").read_text())
    state, rest = case["holding"]["state"], case["holding"]["rest_of_window"]
    with open_at(case, state, data={"path": "data.jsonl", "split_special_tokens": False}) as loader:
        assert digest_of_next(loader, rest["batches"]) == rest["digest"]
    with pytest.raises(batchring.StateError, match="had one split_special_tokens for all entries"):
        open_at(case, state, data={"path": "data.jsonl", "split_special_tokens": True})
