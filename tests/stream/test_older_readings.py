"""A state goes on with the same rows, unless its release read its window otherwise."""

import hashlib
import itertools
import json
import re
import warnings

import pytest
import support
from chats import TEMPLATE
from stream import plans
from stream_v1 import READER, digest_of_next

import batchring

FIXTURE = support.FIXTURES / "misread-v1"
CASES = sorted(FIXTURE.glob("cases/*.json"))


@pytest.fixture(params=CASES, ids=lambda path: path.stem)
def case(request, monkeypatch):
    monkeypatch.chdir(FIXTURE / "data")
    case = json.loads(request.param.read_text())
    if request.param.stem.startswith("label-false"):
        case["settings"]["on_error"] = "skip"  # Such records are refused now.
    return case


def open_at(case, state=None, **changes):
    """The loader, and the warnings that a window starts again."""
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        loader = batchring.Loader(**READER | case["settings"] | changes, state=state, timeout_s=120)
    return loader, [it for it in said if "starts again" in str(it.message)]


def documents(loader):
    """The ids and labels of each document in the rest of the epoch, with its record's number."""
    found = []
    for batch in loader:
        ids, labels = (batch[name].ravel().tolist() for name in ("input_ids", "labels"))
        for start, end in itertools.pairwise(batch["cu_seqlens"].tolist()):
            if batch["attention_mask"].ravel()[start]:
                spelled = re.search(rb"#(\d+)#", bytes(it for it in ids[start:end] if it < 256))
                number = int(spelled[1]) if spelled else (ids[start] - 1000) % 500
                found.append((number, tuple(ids[start:end]), tuple(labels[start:end])))
    return found


@pytest.mark.parametrize("replan", [False, True])
@pytest.mark.parametrize("stop", ["before", "holding", "past"])
def test_no_document_is_lost_and_each_is_read_as_today(case, stop, replan):
    fields = {"fields": support.ALL_FIELDS}
    with open_at(case, **fields)[0] as loader:
        today = set(documents(loader))
    changes = {"replan": True, "seq_len": 2 * case["settings"]["seq_len"]} if replan else {}
    loader, warned = open_at(case, case[stop]["state"], **fields, **changes)
    with loader:
        rest, repeated = documents(loader), loader.stats()["repeated_on_resume"]
    window = case[stop]["state"]["window"]
    # What 0.1 skipped in earlier windows was left out by the user's setting.
    first = min(case["windows"][window])
    owed = {it for it in today if it[0] >= first and it[0] not in case[stop]["delivered"]}
    assert owed <= set(rest) <= today and len(rest) == len(set(rest))
    if stop == "holding":
        assert warned and repeated["rows"] == case[stop]["state"]["row"] > 0
        again = {it[0] for it in rest} & set(case[stop]["delivered"])
        assert len(again - set(case["windows"][window])) <= repeated["documents"]


@pytest.mark.parametrize("stop", ["before", "past"])
def test_a_window_that_was_read_alike_goes_on_with_the_same_rows(case, stop):
    if case["settings"]["data"].startswith("label-false"):
        case["settings"] |= {"on_error": "fail", "ignore_fields": ["label"]}  # As 0.1 read them.
    loader, warned = open_at(case, case[stop]["state"])
    with loader:
        assert not warned and loader.stats()["repeated_on_resume"]["rows"] == 0
        for rows in ["rest_of_window", "rest_of_epoch"][: 1 + (stop == "past")]:
            assert digest_of_next(loader, case[stop][rows]["batches"]) == case[stop][rows]["digest"]


def test_a_window_starts_again_only_once(case):
    with open_at(case, case["holding"]["state"])[0] as loader:
        next(loader)
        again, warned = open_at(case, loader.state_dict())
        with again:
            assert not warned and digest_of_next(again, 5) == digest_of_next(loader, 5)


# It was saved after one batch of pairs, which needed no template as `system` was left out.
STATE_WITHOUT_TEMPLATE = """{"version": 1, "epoch": 0, "step": 1, "micro_step": 0, "window": 0,
"row": 4, "carried": 0, "sources": [0, 0, 0, 0], "deal": [0, 0, 0, 0, 0], "fingerprint": {
"stream_version": 1, "data": "a0ac244a8aa923c54d9067a7beb629af",
"tokenizer": "9f12f9bfd3f8d2b6ed75d4fe16f65b41", "settings": {"epoch_tokens": null,
"overflow": "auto", "overlap": 0, "packing": "best-fit", "repeat": false, "seed": 0, "seq_len": 256,
"shuffle": true, "shuffle_tokens": 16777216}}}"""


@pytest.mark.parametrize("how", ["opened", "loaded", "replanned"])
def test_a_state_of_0_1_may_gain_the_template_that_its_records_need_now(how, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    pairs = ({"system": "s", "prompt": f"#{n}#", "completion": "a" * 50} for n in range(500))
    (tmp_path / "pairs.jsonl").write_text("".join(json.dumps(it) + "\n" for it in pairs))
    state = json.loads(STATE_WITHOUT_TEMPLATE)
    job = {"data": "pairs.jsonl", "tokenizer": "builtin", "chat_template": TEMPLATE}
    job |= {"seq_len": 256, "micro_batch_size": 4, "tail": "pad", "fields": support.ALL_FIELDS}
    job |= {"opened": {"state": state}, "loaded": {"stream_version": 1}}.get(
        how, {"state": state, "replan": True, "seq_len": 512}
    )
    with pytest.warns(RuntimeWarning, match="starts again"), batchring.Loader(**job) as loader:
        if how == "loaded":
            loader.load_state_dict(state)
        assert sorted(it[0] for it in documents(loader)) == list(range(500))


def as_if_saved_by(release, state, **changes):
    """The state with another document, and the checksum of docs/internals/stored-formats.md."""
    document = json.loads(state["fingerprint"]["data"]) | {"saved_by": release} | changes
    del document["checksum"]
    fingerprint, compact = state["fingerprint"], {"separators": (",", ":")}
    names = "epoch step micro_step window row carried sources deal".split()  # noqa: SIM905
    keys = [fingerprint[name] for name in ("stream_version", "tokenizer", "settings")]
    keys = json.dumps([*keys, [state[name] for name in names]], sort_keys=True, **compact)
    members = json.dumps(document, **compact)[1:]
    parts = (len(it).to_bytes(8, "little") + it.encode() for it in (keys, members))
    checksum = hashlib.sha256(b"".join(parts)).hexdigest()[:16]
    return state | {"fingerprint": fingerprint | {"data": f'{{"checksum":"{checksum}",{members}'}}


def test_a_later_release_goes_by_the_windows_digest(tmp_path):
    source = plans.Source(tmp_path / "web", 0)
    job = {"data": str(source.path), "repeat": False}
    before, state = plans.run(job, steps=30)
    assert state["row"] > 0
    expected = plans.run(job, state, replan=False)[0]
    assert plans.run(job, as_if_saved_by("0.2.9", state), replan=False)[0] == expected

    with plans.open_rank(job) as loader:
        with pytest.warns(RuntimeWarning, match="starts again"):
            loader.load_state_dict(as_if_saved_by("0.2.9", state, window_digest=7))
        assert loader.stats()["repeated_on_resume"]["rows"] == state["row"]
        assert set(before + plans.take(loader)) == set(source.tokens)


def test_a_state_from_a_window_that_started_again_goes_on_in_it(tmp_path):
    data = support.write_jsonl(tmp_path / "a.jsonl", [f"text {n}" for n in range(500)])
    job = {"data": data, "tokenizer": "builtin"}
    job |= {"seq_len": 64, "micro_batch_size": 2, "global_batch_size": 4}
    with batchring.Loader(**job) as loader:
        next(loader), next(loader)
        state = as_if_saved_by("0.1.99", loader.state_dict(), window_digest=7)
    with pytest.warns(RuntimeWarning, match="starts again"):
        loader = batchring.Loader(**job, state=state)
    with loader:
        next(loader)
        with batchring.Loader(**job, state=loader.state_dict()) as again:
            assert next(again)["input_ids"].tolist() == next(loader)["input_ids"].tolist()
