"""What `holdout` keeps together, against hashlib."""

import hashlib
import json
import random
import re

import chats
import pytest
import support
import tables

import batchring

SHARE = 0.3
CHAT = {"chat_template": chats.TEMPLATE}


def is_held_out(*parts):
    digest = hashlib.sha256("\0".join(parts).encode()).digest()
    return int.from_bytes(digest[:8], "big") < SHARE * 2**64


def numbers(data, split="validation", **settings):
    """The number after the first # of each document in a split."""
    found = chats.read(data, holdout=SHARE, split=split, seq_len=256, **settings)[0]
    return [int(re.search(r"#(\d+)", chats.decode_builtin(ids))[1]) for ids, _ in found]


@pytest.mark.parametrize("kind", tables.ALL)
def test_a_text_is_divided_by_its_hash_whatever_the_order(tmp_path, kind):
    texts = random.Random(kind).choices([f"text {n}" for n in range(300)], k=350)
    data = [
        tables.write(tmp_path, kind, [{"text": it} for it in texts[n::2]], name=str(n))
        for n in range(2)
    ]
    for split in ("train", "validation"):
        found, counts = tables.read(data, holdout=SHARE, split=split, shuffle=True, seed=len(kind))
        wanted = [it for it in texts if is_held_out(it) == (split != "train")]
        assert sorted(found) == sorted(wanted)
        assert counts["held_out_records"] == len(texts) - len(wanted) > 0


def test_all_records_with_one_first_prompt_are_on_one_side_in_every_spelling(tmp_path):
    records = [
        record
        for n in range(40)
        for record in [
            {"messages": chats.turns(f"#{n}", "a")},
            {"messages": chats.turns(f"#{n}", "a", "more", "b", system="Be brief.")},
            {"instruction": f"#{n}", "output": "c"},
            {"prompt": f"#{n}", "completion": "d"},
        ]
    ]
    data = tables.write(tmp_path, "jsonl", records)
    for split in ("train", "validation"):
        wanted = [n for n in range(40) if is_held_out(f"#{n}") == (split != "train")]
        assert numbers(data, split, **CHAT, train_on="last") == sorted(wanted * 4)


def test_a_first_prompt_may_have_another_role_or_follow_an_empty_one(tmp_path):
    def chat(n, role, turns):
        first = chats.turns("", "Hello") if role == "user" else []
        asked = [{"role": role, "content": f"#{n}"}, {"role": "assistant", "content": "a"}]
        return {"messages": first + asked * turns}

    records = [chat(n, role, k) for n in range(40) for role in ("user", "client") for k in (1, 2)]
    wanted = [n for n in range(40) if is_held_out(f"#{n}")]
    assert numbers(tables.write(tmp_path, "jsonl", records), **CHAT) == sorted(wanted * 4)


def test_examples_without_a_prompt_and_content_by_request_are_hashed_whole(tmp_path):
    data = tables.write(
        tmp_path, "jsonl", [{"prompt": "", "completion": f"#{n}"} for n in range(40)]
    )
    assert numbers(data) == [n for n in range(40) if is_held_out("", f"#{n}", "")]
    data = tables.write(
        tmp_path, "jsonl", [{"messages": chats.turns(f"#{n}", "a")} for n in range(40)]
    )
    wanted = [n for n in range(40) if is_held_out("user", f"#{n}", "assistant", "a", "")]
    assert numbers(data, holdout_by="@content", **CHAT) == wanted


@pytest.mark.parametrize("kind", tables.ALL)
def test_templates_that_read_the_same_fields_give_the_same_split(tmp_path, kind):
    records = [{"text": f"#{n}", "stars": n % 5, "unread": n} for n in range(60)]
    data = tables.write(tmp_path, kind, records)
    wanted = [n for n in range(60) if is_held_out(str(n % 5), f"#{n}")]
    assert numbers(data, template="{{ text }}: {{ stars }}") == wanted
    other = {"prompt": "{{ record['stars'] }} stars?", "completion": "{{ text | upper }}"}
    assert numbers(data, template=other) == wanted
    assert numbers(data, template="{{ text }}!") == [n for n in range(60) if is_held_out(f"#{n}")]


@pytest.mark.parametrize("kind", tables.ALL)
def test_records_that_agree_in_holdout_by_fall_in_one_split(tmp_path, kind):
    records = [{"text": f"#{n}", "user": n // 4, "site": f"0{n % 7}/page"} for n in range(80)]
    data = tables.write(tmp_path, kind, records)
    wanted = [n for n in range(80) if is_held_out(str(n // 4))]
    assert numbers(data, holdout_by="user") == wanted
    assert numbers(data, "train", holdout_by="user") == [n for n in range(80) if n not in wanted]
    entry = {"path": data, "holdout_by": "[site.split('/')[0], user]", "where": "user > 2"}
    wanted = [n for n in range(12, 80) if is_held_out(f"0{n % 7}", str(n // 4))]
    assert numbers([entry], holdout_by="text", template="{{ text }}.") == wanted


def test_a_record_without_a_value_for_holdout_by_is_bad(tmp_path):
    records = [{"text": "a", "user": 1}] * 3 + [{"text": "b", "user": None}]
    data = tables.write(tmp_path, "jsonl", records)
    with pytest.raises(batchring.DataError, match="line 4: holdout_by gives null"):
        tables.read(data, holdout=1e-9, holdout_by="user")
    with pytest.raises(batchring.SettingsError, match="holdout_by needs holdout"):
        tables.read(data, holdout_by="user")


@pytest.mark.parametrize("replan", [False, True])
def test_a_state_resumes_only_under_its_own_split(tmp_path, replan):
    records = [{"prompt": f"#{n}", "completion": "a", "n": n} for n in range(40)]
    job = {"data": tables.write(tmp_path, "jsonl", records), "tokenizer": "builtin", "seq_len": 8}
    job |= {"holdout": SHARE, "micro_batch_size": 2}
    with support.open_loader(job, holdout_by="@content") as loader:
        next(loader)
        state = json.loads(json.dumps(loader.state_dict()))
    for by, message in (None, 'set holdout_by="@content"'), ("n", "has other files|data differs"):
        with pytest.raises(batchring.StateError, match=message):
            support.open_loader(job, holdout_by=by, state=state, replan=replan)


def test_a_chat_among_texts_changes_sides_under_no_saved_state(tmp_path):
    late = [{"text": f"#{n}"} for n in range(40)]
    late += [{"messages": chats.turns(f"#{n}", "a")} for n in range(40, 80)]
    data = [
        {"path": tables.write(tmp_path, "jsonl", late, name="late"), "holdout": SHARE, "weight": 9},
        {"path": tables.write(tmp_path, "jsonl", late[-1:], name="chat"), "weight": 1},
    ]
    job = {"data": data, "tokenizer": "builtin", "seq_len": 64, "micro_batch_size": 1, **CHAT}
    job |= {"shuffle": False, "shuffle_tokens": 64, "epoch_tokens": 2000, "on_error": "skip"}
    with support.open_loader(job, holdout_by="@content") as loader:
        state = loader.state_dict()
        assert len(list(loader)) > 20
    with pytest.raises(batchring.DataError, match=r'late.jsonl, line .*holdout_by="@content"'):
        support.read_rows(job, state=state)
