"""The account of examples: each piece is in its place and each answer stops, or it is an error."""

import collections
import json
import random
import re

import chats
import pytest
import support
import tables
from chats import END, SOURCES, TEMPLATE, chat, say, turns
from forms import FORMS, WORD, Talk

import batchring

pytestmark = pytest.mark.filterwarnings("ignore:.*nothing to train on")

HELLO = turns("Hi", "Yo")
CALLS = [{"type": "function", "function": {"name": "tide", "arguments": {"port": "Brest"}}}]
CALLING = {"role": "assistant", "content": "", "tool_calls": CALLS}
THINKING = {"role": "assistant", "content": "Yo", "reasoning_content": "Hm."}
PAIR = {"prompt": "Hi", "completion": "Yo"}
ALPACA = {"instruction": "Hi", "output": "Yo"}


@pytest.fixture(scope="module")
def markers(tmp_path_factory):
    """The settings for a tokenizer with every template's markers, and that tokenizer."""
    core, folder = chats.tokenizer_of_markers(), tmp_path_factory.mktemp("markers")
    core.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text('{"bos_token": "<s>", "eos_token": "</s>"}')
    return {"tokenizer": folder, "workers": 1}, core


def decoder(core):
    return lambda ids: core.decode(ids, skip_special_tokens=False)


@pytest.mark.parametrize("name", SOURCES)
def test_each_word_of_a_random_record_is_in_its_place_or_the_record_is_bad(tmp_path, markers, name):
    (job, core), rng = markers, random.Random(name)
    talks = [Talk(rng, n, is_plain=n < 3) for n in range(24)]
    records = [rng.choice(FORMS)(it) | {"source": "M1z", "meta": {"a": ["M2z"]}} for it in talks]
    data = chats.write(tmp_path / "data.jsonl", records)
    job = job | {"chat_template": SOURCES[name], "on_error": "skip"}
    # GLM's own templates close no turn, which has its own test.
    must_stop = not name.startswith("glm") or name.endswith("_training")
    found, stats = chats.read(data, ignore_fields=[] if must_stop else ["stop_token"], **job)
    specials = [it.content for it in core.get_added_tokens_decoder().values() if it.special]
    numbers = []
    for ids, mask in found:
        runs = chats.trained_runs(ids, mask, decoder(core))
        rest = chats.trained_runs(ids, [not it for it in mask], decoder(core))
        trained, untrained = (set(WORD.findall(" ".join(it))) for it in (runs, rest))
        numbers.append(int(min(trained)[1:-1]) // 100)
        talk = talks[numbers[-1]]
        owed = set(talk.words()) - (set(talk.earlier_reasoning()) - trained - untrained)
        assert trained == {it for it in owed if it[0] in "TAC"}, records[numbers[-1]]
        assert untrained == owed - trained, records[numbers[-1]]
        for answer in (it["text"] for it in talk.turns if it.get("calls") == []):
            word = answer.split()[-1]
            after = next(run.partition(word)[2] for run in runs if word in run)
            assert any(token in after for token in specials) or not must_stop
    assert numbers[:3] == [0, 1, 2] and len(numbers) + stats["read"]["bad_records"] == len(talks)


@pytest.mark.parametrize("name", ["qwen3", "qwen3_training"])
def test_every_form_gives_what_its_clean_twin_gives(tmp_path, markers, name):
    rng = random.Random(1)
    talks = [Talk(rng, n) for n in range(30)]
    records = [form(talk) for talk in talks for form in FORMS]
    data = chats.write(tmp_path / "data.jsonl", records)
    found = iter(chats.read(data, chat_template=SOURCES[name], **markers[0])[0])
    for talk in talks:
        given = {form.__name__: next(found) for form in FORMS}
        assert [form for form, it in given.items() if it != given["openai"]] == [], talk.turns


@pytest.mark.parametrize("kind", ["parquet", "arrow"])
def test_a_table_of_each_form_gives_what_json_gives(tmp_path, markers, kind):
    rng = random.Random(2)
    talks, files = [Talk(rng, n) for n in range(6)], collections.defaultdict(list)
    for form in FORMS:
        records = [form(it) for it in talks]
        keys = dict.fromkeys(key for record in records for key in record)
        for it in (kind, "jsonl"):
            files[it].append(tables.write(tmp_path, it, [keys | r for r in records], form.__name__))
    job = markers[0] | {"chat_template": SOURCES["qwen3"]}
    found, expected = (chats.read(it, **job)[0] for it in files.values())
    assert found == expected and len(found) == len(FORMS) * len(talks)


def own(old, new):
    return TEMPLATE.replace(old, new)


ONLY_TURNS = own("in messages", "in messages if m.role in ('user', 'assistant')")
TAGGED = own("{{ m.content }}{{ eos_token }}", "{% generation %}{{ m.content }}{{ eos_token }}")
TAGGED = TAGGED.replace("\n", "{% endgeneration %}\n\n")
TWICE = [*turns("Hi"), CALLING | {"tool_calls": CALLS * 2}]

# Each with its template, what the message says, and the name that lets it pass.
LOSSES = [
    (chat(say("system", "Hush."), *HELLO), ONLY_TURNS, "system prompt in message 1", "system"),
    (chat(*HELLO, say("tool", {"a": 1}), HELLO[1]), ONLY_TURNS, "result in message 3", "tool"),
    (chat(say("narrator", "Dusk."), *HELLO), ONLY_TURNS, 'role "narrator"', "narrator"),
    (chat(*turns("One two", "Yo")),
     own("content", "content | replace('One', '')"), "question", "user"),
    (chat(*turns("Hi", "Ho ho")),
     own("content", "content | replace('Ho', '')"), "answer", "assistant"),
    (chat(HELLO[0], THINKING), TEMPLATE, "reasoning in message 2", "reasoning"),
    (chat(HELLO[0], THINKING, *HELLO), TEMPLATE, "reasoning in message 2", "reasoning"),
    (chat(HELLO[0], THINKING | {"reasoning_content": "Yo"}), TEMPLATE, "reasoning", "reasoning"),
    (chat(*turns("Hi", "<think>Hm.</think>Yo")), "deepseek_r1_distill", "reasoning", "reasoning"),
    (chat(*turns("Hi", 'Use split("</think>").')), "qwen3", "garbles the answer", "assistant"),
    (chat(*TWICE), "gptoss", 'call of "tide" in message 2', "tool_calls"),
    (chat(HELLO[0], CALLING | {"content": "Wait."}), "llama3_1", "words beside", "assistant"),
    (chat(HELLO[0], HELLO[1] | {"function_calls": "f(1)"}),
     "qwen3", "function_calls", "function_calls"),
    (chat(*HELLO, tools=[{"name": "tide"}]), TEMPLATE, "the tools", "tools"),
    (chat(*HELLO, chat_template_kwargs={"documents": ["Log"]}), TEMPLATE, "documents", "documents"),
    (chat(HELLO[0] | {"context": "Log"}, HELLO[1]), TEMPLATE, '"context" in message 1', "context"),
    (chat(say("tool", [{"type": "tool-result", "x": 1}]), *HELLO),
     TEMPLATE, "a part of", "tool-result"),
    (chat(*turns("Hi", [{"text": "So", "functionCall": {"name": "f"}}])),
     "qwen3", "another kind", "text"),
    (chat(*turns("Hi", " \n")), TEMPLATE, "answer in message 2 is empty", "answer"),
    (PAIR | {"completion": ""}, TEMPLATE, "completion is empty", "answer"),
    (chat(HELLO[0], say("asistant", "Oh"), *HELLO), TEMPLATE, "gets no loss", "asistant"),
    (chat(HELLO[0], THINKING | {"reasoning_content": "Let me see."}, *HELLO),
     "qwen3_5_nothink_training", "no loss to the reasoning", "reasoning"),
    (chat(HELLO[0], say("agent", "Yo")), TEMPLATE, "no answer", "answer"),
    (ALPACA | {"input": [31, 17]}, TEMPLATE, 'its "input" would not', "input"),
    (ALPACA | {"context": {"a": "Log"}}, TEMPLATE, 'its "context"', "context"),
    (ALPACA | {"input": "a", "Input": "Log"}, TEMPLATE, 'its "Input"', "Input"),
    (ALPACA | {"question": "Why?"}, TEMPLATE, 'its "question"', "question"),
    (ALPACA | {"reasoning": "Hm."}, TEMPLATE, 'its "reasoning"', "reasoning"),
    (ALPACA | {"history": "Earlier"}, TEMPLATE, 'its "history"', "history"),
    ({"query": "Hi", "response": "Yo", "context": "Log"}, TEMPLATE, 'its "context"', "context"),
    (PAIR | {"tools": [{"name": "tide"}]}, TEMPLATE, 'its "tools"', "tools"),
    (chat(say("system", "A"), *HELLO, system="Hush."), TEMPLATE, 'its "system"', "system"),
    (chat(*HELLO, system={"rule": "Hush."}), TEMPLATE, 'its "system"', "system"),
    (chat(*HELLO, *turns("Why?"), answer="So."), TEMPLATE, "completion_key", "answer"),
    (chat(*HELLO, *turns("Why?"), choices=[{"message": say("assistant", "So.")}]),
     TEMPLATE, "would not", "choices"),
    (chat(HELLO[0] | {"attachments": [{"text": "Log"}]}, HELLO[1]),
     TEMPLATE, "in message 1", "attachments"),
    (chat(HELLO[0], HELLO[1] | {"toolInvocations": [{"toolName": "tide"}]}),
     TEMPLATE, "in message 2", "toolInvocations"),
    (ALPACA | {"options": ["Yo", "No"]}, TEMPLATE, 'its "options"', "options"),
    (PAIR | {"chat_history": turns("Why?", "So.")}, TEMPLATE, "would not", "chat_history"),
    (chat(*HELLO, chat_template_kwargs={"custom_instructions": "Hush."}),
     "qwen3", "variable", "system"),
    (chat(*HELLO, chat_template_kwargs={"xml_tools": ["tide"]}), "qwen3", "variable", "tools"),
    (chat(*HELLO, completion="No"), TEMPLATE, 'its "completion"', "completion"),
    (chat(*HELLO, conversations=turns("Why?", "So")), TEMPLATE, "would not", "conversations"),
    (chat(HELLO[0], HELLO[1] | {"text": "No"}), TEMPLATE, 'differs from its "content"', "text"),
    (chat(HELLO[0], THINKING | {"thinking": "So."}), "qwen3", "differs from its", "thinking"),
    (chat(*turns([{"text": "Hi"}, {"widget": {}}], "Yo")), TEMPLATE, 'type "widget"', "widget"),
    (chat(*turns("Hi", {"mood": "calm"})), TEMPLATE, "an object as its content", "content"),
    (chat({"type": "web_search_call"}, *HELLO), TEMPLATE, "are not read", "web_search_call"),
    (chat(HELLO[0], CALLING | {"tool_calls": [{"name": "f", "kwargs": {"a": 1}}]}),
     "qwen3", "rename", "kwargs"),
    (chat(HELLO[0], HELLO[1] | {"loss": 0.01}), TEMPLATE, '"loss" of 0.01', "loss"),
    (chat(HELLO[0], HELLO[1] | {"Weight": -1}), TEMPLATE, '"weight" of -1', "weight"),
    (chat(*HELLO, weight=0), TEMPLATE, '"weight" of 0', "weight"),
    (PAIR | {"sample_weight": "2.5"}, TEMPLATE, '"sample_weight" of 2.5', "sample_weight"),
    (PAIR | {"label": False}, TEMPLATE, 'set where to "label"', "label"),
    (chat(*HELLO, label=0), TEMPLATE, 'set where to "label"', "label"),
]  # fmt: skip


@pytest.mark.parametrize(("record", "template", "said", "name"), LOSSES)
def test_a_loss_is_refused_by_name_until_ignore_fields_allows_it(
    tmp_path, markers, record, template, said, name
):
    data = chats.write(tmp_path / "data.jsonl", [chat(*HELLO), record])
    job = markers[0] | {"chat_template": SOURCES.get(template, template)}
    with pytest.raises(batchring.DataError, match=f'line 2: .*{said}.*"{name}" to ignore_fields'):
        chats.read(data, **job)
    counts = chats.read(data, ignore_fields=[name], **job)[1]["read"]
    assert (counts["documents"], counts["bad_records"]) == (2, 0)


def test_an_answer_beside_messages_is_read_by_its_key(tmp_path):
    data = chats.write(tmp_path / "a.jsonl", [chat(*HELLO, *turns("Why?"), answer="So.")])
    keys = {"messages_key": "messages", "completion_key": "answer"}
    [example], _ = chats.read(data, chat_template=TEMPLATE, **keys)
    assert chats.trained_runs(*example) == ["Yo" + END, "So." + END]


@pytest.mark.parametrize("kind", ["jsonl", "csv"])
def test_unknown_names_of_a_question_and_its_answer_lead_to_their_settings(tmp_path, kind):
    with pytest.raises(batchring.DataError, match="prompt_key and completion_key, or template"):
        chats.read(tables.write(tmp_path, kind, [{"question": "Hi", "answer": "Yo"}]))


def test_the_loss_must_cover_the_answers_and_nothing_else(tmp_path):
    data = chats.write(tmp_path / "data.jsonl", [chat(*HELLO, *turns("Why?", "So"))])
    last = TAGGED.replace("{% generation %}", "{% if loop.last %}{% generation %}")
    last = last.replace("generation %}\n", "generation %}{% else %}{{ m.content }}{% endif %}")
    for template, said in (
        (TAGGED, "puts the loss on the question"),
        (last, "no loss to the answer"),
    ):
        with pytest.raises(batchring.DataError, match=said):
            chats.read(data, chat_template=template)


def test_metadata_and_copies_need_no_setting(tmp_path, markers):
    turn = {"name": "Ann", "channel": "email", "timestamp": 17, "value": 0.7, "thinking": False}
    records = [
        chat(HELLO[0] | turn | {"weight": 0.3}, HELLO[1] | turn | {"text": "Yo", "weight": 1.0}),
        chat(*HELLO, id=7, source="web", answer="42", question="Hello?", label="greeting"),
        chat(*HELLO, weight=1, context=4096, reasoning="off", thinking={"type": "enabled"}),
        chat(*HELLO, prompt="Hi", response="Yo", system="", history=[], conversation="c-17"),
        chat(*HELLO, conversations=[{"from": "human", "value": "Hi"}], prompt="<user>Hi"),
        chat(*HELLO, label=True, weight="heavy", _input="cache"),
        chat(*HELLO, prompt=" h\r\ni", choices=["A", "B"], target="B"),
        chat(*HELLO, chat_template_kwargs={"custom_instructions": "", "xml_tools": []}),
        chat(*HELLO, chat_template_kwargs={"custom_instructions": None}),
        chat(HELLO[0], HELLO[1] | {"thought": "Yo", "action": "ls"}),
        ALPACA | {"options": {"temperature": 0.7}, "answer": "42"},
        chat(HELLO[0], completion="Yo"),
        {"Instruction": "Hi", "OUTPUT": "Yo", "notes": "checked"},
        {"input": HELLO[:1], "output": "Yo", "reasoning": "on", "system_prompt": None},
        {"prompt": json.dumps(HELLO[:1]), "completion": str(HELLO[1:])},
        chat(HELLO[0], say("assistant", None, refusal="Yo")),
        chat(HELLO[0], say("assistant", '[{"type": "text", "text": "Yo"}]')),
    ]
    data = chats.write(tmp_path / "data.jsonl", [chat(*HELLO), *records])
    first, *others = chats.read(data, chat_template=SOURCES["qwen3"], **markers[0])[0]
    assert others == [first] * len(records)

    texts = [{"messages": 12}, {"conversation": "c-17"}, {"prompt": "Write."}, {"contents": "x"}]
    texts += [{"input_ids": [1, 2], "labels": [1, 2]}]
    data = chats.write(tmp_path / "texts.jsonl", [{"text": "ab"} | it for it in texts])
    assert [ids for ids, _ in chats.read(data)[0]] == [[97, 98, 256]] * len(texts)


def test_what_only_looks_like_messages_stays_text_and_a_torn_list_is_bad(tmp_path):
    staff = '[{"role": "engineer", "content": "Ann"}]'
    data = chats.write(tmp_path / "a.jsonl", [PAIR | {"completion": staff}])
    assert chats.trained_runs(*chats.read(data)[0][0]) == [staff + END]
    for completion, said in (str(HELLO)[:40] + "...", "cut off"), (str(HELLO), "a whole conver"):
        data = chats.write(tmp_path / "b.jsonl", [PAIR, PAIR | {"completion": completion}])
        with pytest.raises(batchring.DataError, match=f"line 2: .*{said}"):
            chats.read(data)
    template = {"prompt": "{{ prompt }}", "completion": "{{ completion }}"}
    assert chats.trained_runs(*chats.read(data, template=template)[0][1]) == [str(HELLO) + END]


def test_ignore_fields_holds_for_one_entry_for_flags_and_for_a_stopped_run(tmp_path):
    told = [chat(*turns(f"Q{n}", "Yo", system="Hush." * (n == 150))) for n in range(200)]
    a, b = (chats.write(tmp_path / f"{name}.jsonl", told) for name in "ab")
    refusing = "{{ raise_exception('No') if messages[0].role == 'system' }}" + TEMPLATE
    allowed = {"path": a, "ignore_fields": ["system"]}
    for template in ONLY_TURNS, refusing:
        assert len(chats.read(allowed, chat_template=template)[0]) == 200
    with pytest.raises(batchring.DataError, match=r"b\.jsonl, line 151"):
        chats.read([allowed, b], chat_template=ONLY_TURNS)
    with pytest.raises(batchring.DataError, match=r"a\.jsonl, line 151"):
        chats.read(
            allowed | {"ignore_fields": []}, chat_template=ONLY_TURNS, ignore_fields="system"
        )
    with pytest.raises(batchring.SettingsError, match="ignore_fields must be a list of names"):
        chats.read(a, ignore_fields=True)
    flags = ["--tokenizer=builtin", "--chat-template", ONLY_TURNS, "--ignore-fields=tools,system"]
    assert "Q" in support.cli("preview", a, *flags).stdout

    job = {"data": a, "tokenizer": "builtin", "chat_template": ONLY_TURNS, "seq_len": 64}
    job |= {"micro_batch_size": 1, "packing": "pad", "shuffle": False, "shuffle_tokens": 500}
    with support.open_loader(job) as loader:
        next(loader)
        state = loader.state_dict()
    with support.open_loader(job, state=state, ignore_fields=["system"]) as loader:
        assert len(list(loader)) == 199


@pytest.mark.parametrize("kind", tables.ALL)
def test_a_record_that_can_be_read_in_two_ways_needs_a_setting(tmp_path, kind):
    def trained(data, **settings):
        return chats.trained_runs(*chats.read(data, chat_template=TEMPLATE, **settings)[0][0])

    ids = {"input_ids": [*b"HiYo"], "labels": [-100, -100, *b"Yo"]}
    for number, (record, said, setting, answer) in enumerate(
        [
            (chat(*HELLO), '"messages".*messages_key', {"messages_key": "messages"}, f"Yo{END}"),
            (ALPACA, '"output".*ignore_fields', {"ignore_fields": ["text"]}, f"Yo{END}"),
            (ids, '"labels".*text_key', {"text_key": "input_ids"}, "Yo"),
        ]
    ):
        data = tables.write(tmp_path, kind, [record | {"text": "HiYo"}], name=f"{number}")
        with pytest.raises(batchring.DataError, match=f'both "text" and .*{said}'):
            trained(data)
        assert trained(data, **setting) == [answer]
        assert trained(data, text_key="text") == [f"iYo{END}"]
    data = tables.write(tmp_path, kind, [chat(*HELLO, input_ids=ids["input_ids"])], name="ids")
    with pytest.raises(batchring.DataError, match='both "input_ids" and "messages"'):
        trained(data)
    data = tables.write(tmp_path, kind, [{"text": "ab", "messages": 3, "conversation": "c"}], "m")
    assert trained(data) == [f"b{END}"]


@pytest.mark.parametrize("kind", tables.ALL)
def test_a_tables_other_columns_are_in_the_account(tmp_path, kind):
    for name, value in ("weight", 0.5), ("Context", "Log"):
        data = tables.write(tmp_path, kind, [PAIR | {name: value}], name=name)
        with pytest.raises(batchring.DataError, match=f'"{name}" to ignore_fields'):
            chats.read(data)


def test_a_stop_token_just_after_the_tags_is_trained(tmp_path):
    answer = "{% if m.role == 'user' %}{{ m.content }}{% else %}{% generation %}{{ m.content }}"
    template = own("{{ m.content }}", answer + "{% endgeneration %}{% endif %} ")
    data = chats.write(tmp_path / "data.jsonl", [chat(*HELLO, *HELLO)])
    [found], _ = chats.read(data, chat_template=template)
    assert chats.trained_runs(*found) == [f"Yo {END}"] * 2


def test_every_answer_needs_its_stop_token(tmp_path):
    at_the_end = own("{{ eos_token }}", "{{ eos_token if loop.last }}")
    data = chats.write(tmp_path / "data.jsonl", [chat(*HELLO), chat(*HELLO, *HELLO)])
    with pytest.raises(batchring.DataError, match=r"line 2: .*no stop token .* message 2"):
        chats.read(data, chat_template=at_the_end)


def test_a_tools_data_stays_data_and_its_parts_become_text(tmp_path, markers):
    many = {f"k{n}": n for n in range(100)}
    data = [{"type": "ferry", "time": 9}, [{"text": "a", "score": 1}], [], many]
    parts = [{"type": "text", "text": "noon"}, [{"type": "tool_result", "tool_result": "noon"}]]
    records = [chat(HELLO[0], CALLING, say("tool", it), HELLO[1]) for it in data + parts]
    path = chats.write(tmp_path / "data.jsonl", records)
    found, _ = chats.read(path, chat_template=SOURCES["qwen3"], **markers[0])
    results = [re.search("_response>\n(.*)", decoder(markers[1])(ids))[1] for ids, _ in found]
    assert results == [*map(json.dumps, data), "noon", "noon"]


def test_olmos_own_template_gets_calls_and_tools_as_they_are_written(tmp_path, markers):
    calls, tools = "tide(port='Brest', days=[1,2])", '[{"name":"tide"}]'
    messages = [say("system", "Hush.", functions=tools), HELLO[0]]
    messages += [say("assistant", None, function_calls=calls), say("environment", "noon"), HELLO[1]]
    data = chats.write(tmp_path / "data.jsonl", [chat(*messages)])
    [(ids, _)], _ = chats.read(data, chat_template=SOURCES["olmo3_instruct"], **markers[0])
    pattern = f"{re.escape(tools)}.*{re.escape(calls)}.*environment\nnoon"
    assert re.search(pattern, decoder(markers[1])(ids), re.DOTALL)
