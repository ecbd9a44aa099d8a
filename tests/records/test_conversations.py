"""Conversations and completions: their forms, what is trained on, and what goes wrong."""

import gzip
import json
import shutil

import chats
import pyarrow
import pyarrow.parquet
import pytest
import support
from chats import END, TEMPLATE, turns

import batchring

TALK = turns("Hi", "Hello", "Two?", "2", system="Be brief")
DOUBLING = "{% set n = namespace(s='x' * 999) %}{% for _ in range(99) %}"
DOUBLING += "{% set n.s = TWICE %}{% endfor %}"
TOOL_TEMPLATE = "{{ tools | tojson }}" + TEMPLATE.replace(
    "{{ m.content }}", "{{ m.content }}{{ m.tool_calls | tojson if m.tool_calls }}"
)


@pytest.fixture
def trained(tmp_path):
    """trained(*records, **settings): for each example, the runs of text that are trained on."""

    def read(*records, **settings):
        data = chats.write(tmp_path / "data.jsonl", records)
        found, read.stats = chats.read(data, **{"chat_template": TEMPLATE} | settings)
        read.texts = [chats.decode_builtin(ids) for ids, _ in found]
        return [chats.trained_runs(*example) for example in found]

    return read


def test_every_form_of_a_conversation_reads_alike(trained):
    names = {"system": "system", "user": "human", "assistant": "gpt"}
    sharegpt = [{"from": names[it["role"]], "value": it["content"]} for it in TALK]
    forms = [
        {"messages": TALK, "prompt": "Hi", "id": 1},
        {"messages": json.dumps(TALK), "text": None},
        {"conversations": TALK},
        {"conversations": sharegpt},
        {"conversations": sharegpt[1:], "system": "Be brief"},
        {"prompt": TALK[:2], "completion": TALK[2:]},
    ]
    assert trained(*forms) == [[f"Hello{END}", f"2{END}"]] * len(forms)
    assert set(trained.texts) == {"".join(f"<{it['role']}>{it['content']}{END}\n" for it in TALK)}


@pytest.mark.parametrize("tags", [False, True])
def test_which_answers_are_trained_on(trained, tags):
    tagged = TEMPLATE.replace(
        "{{ m.content }}{{ eos_token }}",
        "{% if m.role == 'assistant' %}{% generation %}{{ m.content + eos_token }}"
        "{% endgeneration %}{% else %}{{ m.content + eos_token }}{% endif %}\n",
    )
    template = {"chat_template": tagged if tags else TEMPLATE}
    weighted = {"messages": [*TALK[:4], TALK[4] | {"weight": 0}]}
    split = {"prompt": TALK[:4], "completion": "2"}
    assert trained(weighted, split, **template) == [[f"Hello{END}"], [f"2{END}"]]
    assert trained({"messages": TALK}, train_on="last", **template) == [[f"2{END}"]]
    assert trained({"messages": TALK}, train_on="all", **template) == [[trained.texts[0][1:]]]


def test_odd_conversations(trained):
    answer, question = ({"role": role, "content": "x"} for role in ("assistant", "user"))
    quoting = turns(f"a{END}\n<assistant>b Zq7batchring0x1Q", "c", "", "", "d", " e ")
    records = [
        [answer, question, answer],
        [question, answer, answer],
        quoting,
        turns("q", "a") * 2000,
    ]
    job = {"seq_len": 1 << 16, "ignore_fields": ["answer"]}
    assert trained(*({"messages": it} for it in records), **job) == [
        [f"x{END}"] * 2,
        [f"x{END}"] * 2,
        [f"c{END}", END, f" e {END}"],
        [f"a{END}"] * 2000,
    ]


def test_a_template_without_a_generation_prompt_or_special_tokens(trained):
    template = "{% for m in messages %}{{ m.role }}: {{ m.content }} (over)\n{% endfor %}"
    job = {"chat_template": template, "ignore_fields": ["stop_token"]}
    assert trained({"messages": TALK}, **job) == [[" Hello (over)", " 2 (over)"]]


def test_a_completion_is_trained_on_with_its_eos_and_needs_no_template(trained):
    pair = {"prompt": "1+1=", "completion": "2"}
    assert trained(pair, pair | {"completion": ""}, chat_template=None, ignore_fields="answer") == [
        [f"2{END}"]
    ]
    assert trained.texts == [f"1+1=2{END}"] and trained.stats["read"]["dropped_documents"] == 1
    assert trained(pair, chat_template="{% broken") == [[f"2{END}"]]
    assert trained(pair, train_on="all") == [[f"+1=2{END}"]]


@pytest.mark.parametrize("of_job", ["assistant", "last", "all"])
def test_an_entrys_train_on_does_for_its_files_what_the_jobs_does_for_all(tmp_path, of_job):
    pair = {"prompt": "1+1=", "completion": "2"}
    pyarrow.parquet.write_table(pyarrow.table({"messages": [TALK]}), tmp_path / "b.parquet")
    entries = [
        {"path": chats.write(tmp_path / "a.jsonl", [{"messages": TALK}, pair])},
        {"path": tmp_path / "b.parquet"},
        {"path": chats.write(tmp_path / "c.jsonl", [{"q": "Q", "a": "A"}])}
        | {"template": {"prompt": "{{ q }}?", "completion": "{{ a }}"}},
    ]
    plain = chats.write(tmp_path / "d.jsonl", [{"messages": TALK}, pair])

    def read(data, train_on):
        return chats.read(data, chat_template=TEMPLATE, train_on=train_on)[0]

    for own in {"assistant", "last", "all"} - {of_job}:
        found = read([*(entry | {"train_on": own} for entry in entries), plain], of_job)
        assert found == read(entries, own) + read(plain, of_job) != read([*entries, plain], of_job)


def test_an_entrys_train_on_is_checked_and_is_part_of_the_fingerprint(tmp_path):
    path = chats.write(tmp_path / "data.jsonl", [{"messages": TALK}])
    job = {"tokenizer": "builtin", "chat_template": TEMPLATE, "seq_len": 99, "micro_batch_size": 1}

    def fingerprint(path=path, **entry):
        with support.open_loader(job, data={"path": path, **entry}) as loader:
            return loader.fingerprint

    assert fingerprint() == fingerprint(train_on="assistant")
    assert len({fingerprint(), fingerprint(train_on="last"), fingerprint(train_on="all")}) == 3
    with pytest.raises(batchring.SettingsError, match=r"train_on.*assistant"):
        fingerprint(train_on="answers")
    job = {"seq_len": 99, "micro_batch_size": 1}
    with pytest.raises(batchring.DataError, match="train_on apply when data is prepared"):
        fingerprint(support.FIXTURES / "prepared-v1", train_on="last")


def test_keys_choose_among_a_records_fields(trained):
    record = {"text": "plain", "a": {"chat": TALK[:3]}, "q": "Q", "completion": "C"}
    assert trained(record) == [[f"lain{END}"]]
    assert trained(record, messages_key="a.chat") == [[f"Hello{END}"]]
    assert trained(record, prompt_key="q") == [[f"C{END}"]]
    with pytest.raises(batchring.DataError, match=r'line 1: no key "x".*see messages_key'):
        trained(record, messages_key="x")
    with pytest.raises(batchring.SettingsError, match="text_key cannot go with"):
        trained(record, messages_key="x", text_key="y")


def test_a_truncated_answer_keeps_its_loss_and_an_example_without_any_is_dropped(trained):
    cut, late, none = turns("q", "0123456789"), turns("q" * 30, "a"), turns("q", "a")
    none[1]["weight"] = 0
    records = [{"messages": it} for it in (cut, late, none, [])] + [{"text": "t" * 30}]
    assert trained(*records, seq_len=24, overflow="truncate") == [["0123"], ["t" * 23]]
    read = trained.stats["read"]
    kinds = ("truncated", "dropped", "empty", "split")
    assert [read[f"{kind}_documents"] for kind in kinds] == [2, 2, 1, 0]
    lost = read["truncated_tokens"] + read["dropped_tokens"]
    assert read["tokens"] == trained.stats["tokens"] + lost
    assert trained(records[0], seq_len=24, overflow="split") == [["0123"], [f"56789{END}"]]
    with pytest.raises(batchring.DataError, match="every example is dropped"):
        trained(records[1], seq_len=24, overflow="truncate")


def tool_records():
    tools = [{"name": "add", "z": 1.5, "a": [1, 2]}, {"name": "now"}]
    calls = [{"type": "function", "function": {"name": "add", "arguments": {"y": 1, "x": "é"}}}]
    used = [*turns("Sum?"), {"role": "assistant", "content": "", "tool_calls": calls}]
    used += [{"role": "tool", "content": "3"}, {"role": "assistant", "content": "Three"}]
    plain = [{"messages": turns(f"q{n}", "a" * (n % 90 + 1)), "tools": None} for n in range(3000)]
    return [{"messages": used, "tools": tools}, *plain]


def test_sharegpts_function_calls_become_tool_calls(trained):
    record = tool_records()[0]
    call = json.dumps(record["messages"][1]["tool_calls"][0]["function"])
    said = [("human", "Sum?"), ("function_call", call), ("observation", "3"), ("gpt", "Three")]
    shared = [{"from": speaker, "value": value} for speaker, value in said]
    other = {"conversations": shared, "tools": json.dumps(record["tools"])}
    calls = json.dumps(record["messages"][1]["tool_calls"], ensure_ascii=False)
    assert trained(record, other, chat_template=TOOL_TEMPLATE) == [[calls + END, f"Three{END}"]] * 2
    assert trained.texts[0] == trained.texts[1]


def test_every_format_and_prepared_data_give_the_same_examples(tmp_path):
    records, job = tool_records(), {"chat_template": TOOL_TEMPLATE, "seq_len": 256}
    job |= {"overflow": "truncate"}
    records += [{"messages": turns("q" * size, "a" * 99), "tools": None} for size in (200, 300)]
    lines = chats.write(tmp_path / "a.jsonl", records)
    expected, stats = chats.read(lines, **job)
    assert len(expected) == len(records) - 1 and stats["read"]["truncated_documents"] >= 1

    text = "\ufeff" + json.dumps(records, indent=2, ensure_ascii=False).replace("\n", "\r\n")
    (tmp_path / "b.json.gz").write_bytes(gzip.compress(text.encode()))
    table = pyarrow.Table.from_pylist(records).append_column("id", [range(len(records))])
    pyarrow.parquet.write_table(table, tmp_path / "c.parquet", row_group_size=1700)
    as_json = {
        key: pyarrow.array([it[key] and list(map(json.dumps, it[key])) for it in records]).cast(
            pyarrow.list_(pyarrow.json_())
        )
        for key in ("messages", "tools")
    }
    pyarrow.parquet.write_table(pyarrow.table(as_json), tmp_path / "d.parquet")
    for name in ("b.json.gz", "c.parquet", "d.parquet"):
        assert chats.read(tmp_path / name, **job)[0] == expected, name

    flags = ["--tokenizer", "builtin", "--chat-template", TOOL_TEMPLATE]
    support.cli("prepare", tmp_path / "c.parquet", *flags, "--out", tmp_path / "prepared")
    assert (
        chats.read(tmp_path / "prepared", tokenizer=None, seq_len=256, overflow="truncate")[0]
        == expected
    )
    report = json.loads(support.cli("inspect", lines, *flags, "--seq-len", 256, "--json").stdout)
    [padded] = [it for it in report["packings"] if it["packing"] == "pad"]
    assert (padded["rows"], padded["dropped_documents"]) == (len(expected), 1)


def test_packed_conversations_resume_and_count_their_targets(tmp_path):
    job = {"data": chats.write(tmp_path / "a.jsonl", tool_records()[1:]), "tokenizer": "builtin"}
    job |= {
        "chat_template": TEMPLATE,
        "seq_len": 512,
        "micro_batch_size": 8,
        "shuffle_tokens": 50_000,
    }
    with support.open_loader(job) as loader:
        batches = [
            (support.digest(it), it.num_targets, it["loss_mask"].sum(), loader.state_dict())
            for it in loader
        ]
    digests, targets, sums, states = zip(*batches, strict=True)
    assert targets == sums and sum(targets) == sum(n % 90 + 2 for n in range(3000))
    with support.open_loader(job, workers=1) as loader:
        loader.load_state_dict(states[20])
        assert tuple(map(support.digest, loader)) == digests[21:]
    for change in [{"train_on": "last"}, {"chat_template": TOOL_TEMPLATE}]:
        with pytest.raises(batchring.StateError, match=next(iter(change))):
            support.open_loader(job | change).load_state_dict(states[20])


def test_a_template_is_no_part_of_a_job_of_text(numbered):
    job, _ = numbered([5])
    changed = support.open_loader(job, chat_template="{{ broken", train_on="all", overflow="split")
    assert changed.fingerprint == support.open_loader(job).fingerprint


@pytest.mark.network
def test_where_a_models_template_is_found(tmp_path, trained):
    folder = shutil.copytree(support.hub_folder("openai-community/gpt2"), tmp_path / "model")
    (folder / "tokenizer_config.json").chmod(0o644)
    records = [{"messages": TALK}, {"messages": TALK, "tools": [{}]}]
    data = chats.write(tmp_path / "data.jsonl", records)

    def first_ids(**settings):
        return [ids[0] for ids, _ in chats.read(data, tokenizer=folder, **settings)[0]]

    with pytest.raises(batchring.SettingsError, match="has no chat template: set chat_template"):
        first_ids()
    # In GPT-2's vocabulary the digit d has the id 15 + d.
    named = [
        {"name": "tool_use", "template": f"1{TEMPLATE}"},
        {"name": "default", "template": f"0{TEMPLATE}"},
    ]
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": named}))
    assert first_ids() == [15, 16]
    (folder / "chat_template.jinja").write_text(f"2{TEMPLATE}")
    assert first_ids() == [17, 17]
    (tmp_path / "own.jinja").write_text(f"\ufeff{{% if true %}}\r\n3{{% endif %}}{TEMPLATE}\r\n")
    assert first_ids(chat_template=tmp_path / "own.jinja") == [18, 18]


@pytest.mark.parametrize(
    ("template", "said"),
    [
        ("{% for m in messages %}\n{{ m.content }", "fails in its line 2"),
        ("{{ messages[0].content }}", "leaves out message 2"),
        ("{{ messages | length }}", "does not show where message 2 is"),
        ("{% generation %}x{% endgeneration %}" + TEMPLATE, "answer is not in what"),
        ("{{ raise_exception('No \x1b way') }}", r"No \S+ way"),
        ("{% for a in range(9999) %}{% for b in range(9999) %}{% endfor %}{% endfor %}", "limit"),
        ("{{ 'x' * 10**7 }}", "limit"),
        (DOUBLING.replace("TWICE", "n.s + n.s"), "limit"),
        (DOUBLING.replace("TWICE", "[n.s, n.s]") + "{{ n.s | tojson(indent=9) }}", "limit"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "recursion limit"),
        ("nowhere.jinja", "nowhere.jinja does not exist"),
    ],
)
def test_a_template_that_cannot_serve_is_refused_at_the_start(tmp_path, template, said):
    data = chats.write(tmp_path / "data.jsonl", [{"messages": turns("q", "a")}])
    job = {"tokenizer": "builtin", "seq_len": 64, "micro_batch_size": 1, "on_error": "skip"}
    with pytest.raises(batchring.SettingsError, match=said):
        batchring.Loader(data, chat_template=template, **job)


@pytest.mark.parametrize(
    ("record", "said"),
    [
        ({"messages": 3}, '"messages" is a number, not a list of messages'),
        ({"messages": ["Hi"]}, 'message 1 of "messages" is a string'),
        (
            {"messages": [*TALK, {"content": "x"}]},
            'message 6 of "messages" has no string under "role"',
        ),
        ({"messages": [{"role": "user", "body": "x"}]}, 'message 1 of "messages" has no content'),
        ({"messages": TALK, "tools": "none"}, '"tools" is a string, not a list'),
        ({"prompt": "x", "completion": None}, '"completion" is null, not a string'),
        ({"prompt": True, "completion": "x"}, '"prompt" is a boolean'),
        ({"messages": turns("refuse", "x")}, "the chat template fails in its line 1: Refused"),
        ({"messages": turns("recurse", "x")}, "the chat template fails.*recursion limit"),
    ],
)
def test_a_bad_example_is_named_or_skipped(trained, record, said):
    template = (
        "{% if messages[0].content == 'refuse' %}{{ raise_exception('Refused') }}{% endif %}"
        "{% macro f() %}{{ f() }}{% endmacro %}{{ f() if messages[0].content == 'recurse' }}"
    ) + TEMPLATE
    with pytest.raises(batchring.DataError, match=f"data.jsonl, line 1: {said}"):
        trained(record, {"messages": TALK}, chat_template=template)
    assert len(trained(record, {"messages": TALK}, chat_template=template, on_error="skip")) == 1
    assert trained.stats["read"]["bad_records"] == 1


def test_settings_and_data_that_do_not_go_together(trained):
    with pytest.raises(batchring.SettingsError, match="tokenizer is missing"):
        trained({"messages": TALK}, tokenizer=None)
    with pytest.raises(batchring.DataError, match=r"line 2: .*as an entry of data of their own"):
        trained({"text": "plain"}, {"messages": TALK})


def test_preview_shows_what_is_trained_on(tmp_path):
    data = chats.write(tmp_path / "data.jsonl", [{"messages": turns("Hi", "Hello")}])
    shown = support.cli("preview", data, "--tokenizer", "builtin", "--chat-template", TEMPLATE)
    assert rf"‹<user>Hi{END}\n<assistant>›Hello{END}‹\n›" in shown.stdout
