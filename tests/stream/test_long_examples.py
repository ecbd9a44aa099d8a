"""Examples that are longer than a row: the refusal, each entry's `overflow`, and resuming."""

import collections
import json

import chats
import pytest
import support

import batchring

JOB = {"tokenizer": "builtin", "seq_len": 32, "micro_batch_size": 2, "shuffle": False}
JOB |= {"packing": "pad", "shuffle_tokens": 300}


def answers(path, long):
    """Completions of 10 tokens, but for those that `long` gives a length."""
    records = [
        {"prompt": f"{n:03}?", "completion": "a" * (long.get(n, 10) - 5)} for n in range(120)
    ]
    return chats.write(path, records)


def segments(loader):
    return [tuple(ids) for batch in loader for row in support.rows_of(batch) for ids in row]


def until_it_stops(job):
    """The segments before the refusal, and the last state."""
    seen = []
    with support.open_loader(job) as loader, pytest.raises(batchring.DataError, match="overflow"):
        for batch in loader:
            seen += segments([batch])
            state = loader.state_dict()
    return seen, state


def test_the_refusal_counts_them_and_names_the_length_that_holds_them(tmp_path):
    job = JOB | {"data": answers(tmp_path / "a.jsonl", {3: 33, 5: 32, 7: 50}), "on_error": "skip"}
    message = r'2 examples so far .*a.jsonl, line 4\. seq_len=50 .*"drop".*"truncate".*"split"'
    with pytest.raises(batchring.DataError, match=message):
        support.read_rows(job)
    assert len(support.read_segments(job, seq_len=50)) == 120
    assert len(support.read_segments(job, packing="crop")) == 120
    flags = ["--tokenizer=builtin", "--seq-len=32", "--json"]
    [warning] = json.loads(support.cli("inspect", job["data"], *flags).stdout)["warnings"]
    assert warning["kind"] == "long-examples" and "seq_len=50" in warning["message"]


def test_an_example_may_lose_tokens_that_are_not_trained(tmp_path):
    record = {"messages": chats.turns("q", "a", "and a long last question")}
    data = chats.write(tmp_path / "a.jsonl", [record])
    [(ids, mask)], _ = chats.read(data, chat_template=chats.TEMPLATE, seq_len=22)
    assert chats.trained_runs(ids, mask) == [f"a{chats.END}"]
    with pytest.raises(batchring.DataError, match="seq_len=22 would hold"):
        chats.read(data, chat_template=chats.TEMPLATE, seq_len=21)


def test_ids_with_a_loss_mask_are_examples_raw_or_prepared(tmp_path):
    ids = list(range(1, 41))
    masked = {"input_ids": ids, "labels": [-100] * 30 + ids[30:]}
    data, job = chats.write(tmp_path / "a.jsonl", [masked]), JOB | {"tokenizer": None}
    support.cli("prepare", data, "--out", tmp_path / "out")
    for path in data, tmp_path / "out":
        with pytest.raises(batchring.DataError, match=r'seq_len=40 .*overflow="split" is what'):
            support.read_rows(job, data=path)
    assert support.read_segments(job, data=data, overflow="split") == [ids[:32], ids[32:]]
    texts = [{"input_ids": ids, "labels": it} for it in (ids, [-100, *ids[1:]])]
    data = chats.write(tmp_path / "b.jsonl", texts)
    assert support.read_segments(job, data=data) == [ids[:32], ids[32:]] * 2


@pytest.mark.parametrize("is_mixture", [False, True])
def test_each_entry_has_its_own_overflow(tmp_path, is_mixture):
    entries = []
    for name, overflow in {"a": "drop", "b": "truncate", "c": None}.items():
        path = support.write_jsonl(tmp_path / f"{name}.jsonl", [name * 3, name * 39])
        entries.append({"path": path, "overflow": overflow} | ({"weight": 1} if is_mixture else {}))
    found = support.read_segments(JOB, data=entries[::-1], epoch_tokens=600)
    lengths = {(chr(ids[0]), len(ids)) for ids in found}
    assert lengths == {("a", 4), ("b", 4), ("b", 32), ("c", 4), ("c", 32), ("c", 8)}
    with pytest.raises(batchring.SettingsError, match="leave overflow out"):
        support.open_loader(JOB, data=entries, repeat=True, packing="crop")


@pytest.mark.parametrize("overflow", ["drop", "truncate", "split"])
@pytest.mark.parametrize("has_ids", [False, True])
def test_a_stopped_run_resumes_once_overflow_is_set(tmp_path, overflow, has_ids):
    data = answers(tmp_path / "a.jsonl", {70: 40, 100: 60})
    if has_ids:
        found = chats.read(data)[0]
        chats.write(data, [{"input_ids": ids, "loss_mask": mask} for ids, mask in found])
    seen, state = until_it_stops(JOB | {"data": data})
    with support.open_loader(JOB, data=data, overflow=overflow) as loader:
        whole = segments(loader)
    with support.open_loader(JOB, data={"path": data, "overflow": overflow}) as loader:
        loader.load_state_dict(state)
        later = loader.state_dict()
        assert seen + segments(loader) == whole
    if overflow != "split" or not has_ids:
        with pytest.raises(batchring.StateError, match=f'overflow was "{overflow}"'):
            support.open_loader(JOB, data=data, state=later)


@pytest.mark.filterwarnings("error")
def test_an_overflow_that_cuts_the_states_window_otherwise_loses_and_repeats_nothing(tmp_path):
    texts = [f"{n:03}" + "t" * (40 if n % 4 == 0 else 3) for n in range(60)]
    text = support.write_jsonl(tmp_path / "a.jsonl", texts)
    examples = answers(tmp_path / "b.jsonl", {100: 40})
    job = JOB | {"data": [text, examples]}
    with support.open_loader(job) as loader:
        seen, state = segments([next(loader), next(loader)]), loader.state_dict()
    with support.open_loader(job, overflow="truncate", state=state) as loader:
        rest = segments(loader)
    starts = collections.Counter(ids[:4] for ids in seen + rest)
    del starts[tuple(b"tttt")]
    assert len(starts) == 180 and set(starts.values()) == {1}

    # The commands follow such a state as the loader does.
    (tmp_path / "state.json").write_text(json.dumps(state))
    flags = [f"--{name.replace('_', '-')}={str(it).lower()}" for name, it in JOB.items()]
    flags += ["--overflow=truncate", "--state", tmp_path / "state.json", "--steps=2-9", "--json"]
    lines = support.cli("trace", text, examples, *flags).stdout.splitlines()
    traced = [json.loads(line)["first_words"][:4].encode() for line in lines]
    assert traced == [bytes(ids[:4]) for ids in rest[:16]]

    # Another entry's setting leaves the rows as they were, and a replan knows whose it was.
    job["data"] = [text, {"path": examples, "overflow": "drop"}]
    with support.open_loader(job) as loader:
        whole = segments(loader)
    with support.open_loader(job, state=state) as loader:
        seen += segments([next(loader) for _ in range(70)])
        assert seen == whole[: len(seen)]
        state = loader.state_dict()
    with support.open_loader(job, seq_len=48, state=state, replan=True) as loader:
        rest = segments(loader)
    assert [it for it in rest if len(it) != 40] == whole[len(seen) :]
