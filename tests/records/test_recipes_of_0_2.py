"""States of 0.2 over records that it read otherwise lose none, and repeat none needlessly."""

import json
import re

import pytest
import support

import batchring

FOLDER = support.FIXTURES / "recipes-0.2"
CASES = json.loads((FOLDER / "cases.json").read_text())


@pytest.fixture(autouse=True)
def in_folder(monkeypatch):
    monkeypatch.chdir(FOLDER)


def numbers(settings, state=None):
    with support.open_loader(settings, state=state) as loader:
        texts = [bytes(row[0][:-1]).decode() for batch in loader for row in support.rows_of(batch)]
    return [int(re.match(r"#(\d+)#", text)[1]) for text in texts]


@pytest.mark.parametrize("name", sorted(set(CASES) - {"share"}))
def test_only_a_window_with_such_a_record_starts_again(name):
    settings, before, among = (CASES[name][key] for key in ("settings", "before", "among"))
    whole = numbers(settings)
    assert numbers(settings, before["state"]) == [n for n in whole if n > before["last"]]
    with pytest.warns(RuntimeWarning, match="starts again"):
        rest = numbers(settings, among["state"])
    assert rest[0] <= among["last"] and rest == whole[-len(rest) :]


def test_a_share_whose_last_digit_moved_is_named():
    settings, stop = CASES["share"]["settings"], CASES["share"]["before"]
    with pytest.raises(batchring.StateError, match="set holdout=") as refusal:
        numbers(settings, stop["state"])
    settings = settings | {"holdout": float(re.search(r"holdout=(0\.\d+)", str(refusal.value))[1])}
    assert numbers(settings, stop["state"]) == [n for n in numbers(settings) if n > stop["last"]]
