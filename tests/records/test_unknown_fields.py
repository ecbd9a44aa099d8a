"""Content under names that no form knows, the schemas of tools, and text that spells messages."""

import json
import random
import string

import chats
import pytest
import tables
from chats import END, SOURCES, TEMPLATE, turns

import batchring

HI, YO = HELLO = turns("Hi", "Yo")
PAIR = {"instruction": "Hi", "output": "Yo"}
PROSE = "The ferry leaves the north pier at nine, and it waits for the last train to come in."
CALL = {"type": "function", "function": {"name": "tide", "arguments": {"port": "Brest"}}}


def chat(*messages, **more):
    return {"messages": list(messages or HELLO), **more}


def read(data, **settings):
    return chats.read(data, **{"chat_template": TEMPLATE, "workers": 1} | settings)


def texts(data, **settings):
    return [chats.decode_builtin(ids) for ids, _ in read(data, **settings)[0]]


def each_apart(folder, kind, records):
    """A table has one type for each column, so each record gets its own."""
    return [tables.write(folder, kind, [it], f"{n:03}") for n, it in enumerate(records)]


BESIDE_A_PAIR = {
    "rationale": "Twice 7.",
    "Explanation": "7*2=14",
    "Complex_CoT": "Twice 7.",
    "reasoningTrace": ["Take 7.", "Double it."],
    "sql_context": "CREATE TABLE t (a INT)",
    "option_a": "the Nile",
    "B": "the Amazon",
    "exp": PROSE,
    "src": "The cat sleeps.",
    "句": "猫在沙发上睡觉。",
    "sentence2": "the cat sleeps",
    "解析": "渡轮九点从北码头出发，并且会等最后一班火车进站之后再开。",
    "found": [{"text": PROSE, "score": 0.9}],
    "extra": {"reasoning": "Twice 7."},
    "output_2": PROSE,
    "choices": {"text": ["Nile", "Amazon"], "label": ["A", "B"]},
    "options": {"A": "Nile", "B": "Amazon"},
    "image": "0017.jpg",
}
BESIDE_MESSAGES = {
    "rationale": "Twice 7.",
    "reasoning": {"steps": ["Take 7.", "Double it."]},
    "retrieved_context": ["Boats leave at nine."],
    "sys_prompt": "Be brief.",
    "available_tools": [{"name": "tide", "description": "High water"}],
    "images": ["a"],
    "audios": [{"path": "a.wav"}],
    "image_url": "https://example.org/a.png?size=2",
    "loss_mask": [0, 0],
    "weights": [0.5],
}
ON_A_TURN = {
    "rationale": "Twice 7.",
    "inner_voice": PROSE,
    "extra": {"thought": "Twice 7."},
    "final_answer": "It is 14.",
    "audio": "reply.wav",
    "train_on": False,
    "mask": 1,
    "label": False,
}
CONTENT = [(key, PAIR | {key: it}) for key, it in BESIDE_A_PAIR.items()]
CONTENT += [(key, chat(**{key: it})) for key, it in BESIDE_MESSAGES.items()]
CONTENT += [(key, chat(HI, YO | {key: it})) for key, it in ON_A_TURN.items()]
CONTENT += [
    ("hint", {"conversation": [{"human": "Hi", "assistant": "Yo", "hint": "Be kind."}]}),
    ("rationale", chat(*turns([{"text": "Hi"}], [{"text": "Yo", "rationale": "Twice 7."}]))),
]


@pytest.mark.parametrize("kind", tables.ALL)
def test_content_under_any_name_is_refused_until_it_is_ignored(tmp_path, kind):
    files = each_apart(tmp_path, kind, [PAIR, *(record for _, record in CONTENT)])
    [clean], stats = read(files, on_error="skip")
    assert stats["read"]["bad_records"] == len(CONTENT)
    names = [[], *([name] for name, _ in CONTENT)]
    entries = [{"path": it, "ignore_fields": own} for it, own in zip(files, names, strict=True)]
    assert read(entries)[0] == [clean] * len(files)


def test_prose_under_a_random_name_is_never_lost_in_silence(tmp_path):
    rng = random.Random(0)
    places = [
        lambda it: PAIR | it,
        lambda it: {"prompt": "Hi", "completion": "Yo"} | it,
        lambda it: chat(HI | it, YO),
        lambda it: chat(HI, YO | it),
    ]
    shapes = [lambda it: it, lambda it: [it], lambda it: {"zq": it}, lambda it: json.dumps([it])]
    names = ["".join(rng.choices(string.ascii_letters, k=rng.randint(6, 12))) for _ in range(40)]
    records = [rng.choice(places)({name: rng.choice(shapes)(PROSE)}) for name in names]
    data = chats.write(tmp_path / "data.jsonl", [chat(), *records])
    assert len(read(data, on_error="skip")[0]) == 1
    assert len(read(data, ignore_fields=names)[0]) == 41


@pytest.mark.parametrize("name", ["rationale", "text"])
def test_keys_that_are_set_do_not_hide_the_other_fields(tmp_path, name):
    record = {"question": "Hi", "answer": "Yo", "other_answer": PROSE, name: PROSE}
    data = tables.write(tmp_path, "csv", [record])
    keys = {"prompt_key": "question", "completion_key": "answer"}
    with pytest.raises(batchring.DataError, match=f'"{name}" would not .* "{name}" to ignore_f'):
        read(data, **keys)
    assert texts(data, **keys, ignore_fields=[name]) == [f"HiYo{END}"]


def test_a_turns_member_that_the_template_writes_is_not_lost(tmp_path):
    data = chats.write(tmp_path / "a.jsonl", [chat(HI, YO | {"rationale": "Twice 7."})])
    template = TEMPLATE.replace("{{ m.content }}", "{{ m.rationale }}{{ m.content }}")
    assert "Twice 7.Yo" in texts(data, chat_template=template)[0]


# These are modelled on the columns of public data sets.
ANYWHERE = {
    "id": "oasst1_17",
    "source_url": "https://example.org/a?b=c",
    "source_document": PROSE,
    "model_name": "Llama 3.1 405B Instruct",
    "created_at": "2024-01-03 09:30:00",
    "language": "Brazilian Portuguese",
    "license": PROSE,
    "title": PROSE,
    "category": "Open QA",
    "vendor": "Acme Inc.",
    "subcategory": "Science and technology",
    "operating_system": "Ubuntu 24.04",
    "image": "swebench/sweb.eval.x86_64.django:latest",
    "avatarUrl": "https://example.org/a.png",
    "reasoning_effort": "very high",
    "finish_reason": "max tokens",
    "notes": PROSE,
    "quality_explanation": PROSE,
    "llm_judgement": PROSE,
    "review": {"score": 4, "rationale": PROSE, "reasoning": PROSE},
    "metadata": {"context": PROSE},
    "constraints": [PROSE],
    "unit_tests": PROSE,
    "original_question": PROSE,
    "agent": "Mozilla/5.0 (Windows NT 10.0; Win64; x64) AppleWebKit/537.36 (KHTML, like Gecko)",
    "embedding": [0.5, 0.25],
    "target_tools": "tide, ferry",
    "training_step": 0,
    "has_image": True,
}
METADATA = [
    PAIR | ANYWHERE,
    chat(**ANYWHERE),
    chat(HI | ANYWHERE, YO | ANYWHERE),
    PAIR | {"output_en": PROSE, "en_instruction": PROSE, "formatted": f"{PROSE} Hi Yo"},
    chat(problem=PROSE, solution=PROSE, generations=[PROSE], knowledge=PROSE, persona=PROSE),
    chat(rating=4, rationale=PROSE, weights=[1], attention_mask=[1, 1, 1, 0]),
    {"prompt": [HI], "chosen": "Yo", "rejected": "No", "rationale": PROSE, "all": [PROSE]},
]


@pytest.mark.parametrize("kind", tables.ALL)
def test_metadata_needs_no_setting(tmp_path, kind):
    binary = [PAIR | {"blob": b"\xff", "more": {"a": "x", "b": b"\xff"}}]
    records = [PAIR, *METADATA, *binary * (kind in ("parquet", "arrow"))]
    clean, *others = read(each_apart(tmp_path, kind, records))[0]
    assert others == [clean] * (len(records) - 1)


@pytest.mark.parametrize("kind", ["parquet", "arrow"])
def test_the_bytes_of_a_tables_media_are_in_the_account(tmp_path, kind):
    records = [chat(image_1=None), chat(image_1={"bytes": b"\xff\xd8", "path": None})]
    data = tables.write(tmp_path, kind, records)
    with pytest.raises(batchring.DataError, match=r'row 2: its "image_1" .* only text'):
        read(data)
    assert len(read(data, ignore_fields=["image_1"])[0]) == 2


def tool(parameters):
    return {"name": "tide", "description": "High water", "parameters": parameters}


PORT = {"harbour": {"type": "string", "description": "Where it is"}}


def schema(properties):
    return {"type": "object", "properties": properties}


def test_a_template_may_lose_no_parameter_of_a_tool(tmp_path):
    inner = schema({"at": schema(PORT)})
    listed = schema({"at": {"type": "array", "items": schema(PORT)}})
    defined = schema({"at": {"$ref": "#/$defs/At"}}) | {"$defs": {"At": schema(PORT)}}
    shapes = [schema(PORT), inner, listed, defined, PORT, schema({})]
    data = chats.write(tmp_path / "a.jsonl", [chat(tools=[tool(it)]) for it in shapes])
    writing = "{% for t in tools or [] %}{{ t.function.name }} {{ t.function.description }} MORE"
    writing += "{% endfor %}" + TEMPLATE
    whole = "{{ t.function.parameters | tojson"
    assert len(read(data, chat_template=writing.replace("MORE", whole + " }}"))[0]) == len(shapes)
    for lost in "harbour", "Where it is":
        template = writing.replace("MORE", f"{whole} | replace('{lost}', '') }}}}")
        assert read(data, chat_template=template, on_error="skip")[1]["read"]["documents"] == 1
    said = 'the parameter "harbour" of the tool "tide".*"parameters" to ignore_fields'
    with pytest.raises(batchring.DataError, match=said):
        read(data, chat_template=writing)
    assert len(read(data, chat_template=writing, ignore_fields=["parameters"])[0]) == len(shapes)
    with pytest.raises(batchring.DataError, match="the tools"):
        read(data, ignore_fields=["parameters"])


def test_what_the_template_adds_is_not_written_twice(tmp_path):
    def result(text):
        return {"role": "tool", "content": text}

    calling = YO | {"content": "", "tool_calls": [CALL, CALL]}
    thinking = YO | {"reasoning_content": "Hm."}
    written = f"<tool_call>\n{json.dumps(CALL['function'])}\n</tool_call>\n" * 2
    tagged = [f"<tool_response>\n{it}\n</tool_response>" for it in ("noon", "six")]
    plain = [result("noon"), result("six")]
    records = [
        chat(HI, calling, *plain, thinking),
        chat(HI, calling, *map(result, tagged), thinking),
        chat(HI, calling, result("\n".join(tagged) + "\n"), thinking),
        chat(HI, YO | {"content": written.strip()}, result("".join(tagged)), thinking),
        chat(HI, calling | {"content": written}, *plain, thinking),
        chat(HI, calling, *plain, thinking | {"content": "<think>\nHm.\n</think>\n\nYo"}),
        chat(HI, calling, *plain, YO | {"additional_kwargs": {"reasoning_content": "Hm."}}),
        chat(HI, YO | {"content": "", "additional_kwargs": calling}, *plain, thinking),
        chat(HI, calling, *plain, {"role": "thinking", "content": "Hm."}, YO),
    ]
    data = chats.write(tmp_path / "a.jsonl", records)
    template = SOURCES["qwen3"].replace("<|im_end|>", END)
    clean, *others = read(data, chat_template=template)[0]
    assert others == [clean] * (len(records) - 1)
    # A template that adds no tags leaves those of the data.
    data = chats.write(tmp_path / "b.jsonl", [chat(*HELLO, result(tagged[0]), YO)])
    assert tagged[0] in texts(data)[0]


def test_a_prompt_or_an_answer_that_spells_messages_is_read_or_refused(tmp_path):
    prompts = [
        json.dumps({"model": "m", "temperature": 0, "messages": [HI]}),
        str({"conversations": [{"from": "human", "value": "Hi"}]}),
        json.dumps({"input": [HI]}, indent=1),
        json.dumps(json.dumps([HI])),
        str([("user", "Hi")]),
        json.dumps([{"type": "text", "text": "Hi"}], indent=1),
        {"messages": [HI]},
    ]
    answers = [{"choices": [{"message": YO}]}, {"message": YO, "done": True}, {"output": [YO]}]
    records = [{"prompt": it, "completion": "Yo"} for it in prompts]
    records += [{"prompt": "Hi", "completion": json.dumps(it)} for it in answers]
    records += [chat(["user", "Hi"], ["assistant", "Yo"])]
    clean, *others = read(chats.write(tmp_path / "a.jsonl", [chat(), *records]))[0]
    assert others == [clean] * len(records)

    image = {"type": "image_url", "image_url": {"url": "a.png"}}
    prompts = [
        json.dumps({"messages": [HI], "tools": [tool({})]}),
        json.dumps({"request": {"history": [HI]}}),
        json.dumps({"messages": HELLO})[:-9],
        json.dumps([{"content": "Hi", "role": "user"}, YO])[:-9],
        json.dumps([{"role": "user", "body": "Hi"}]),
        f"{json.dumps(HI)}\n{json.dumps(YO)}",
        "[HumanMessage(content='Hi')]",
        json.dumps([{"type": "text", "text": "Hi"}, image]),
    ]
    records = [{"prompt": it, "completion": "Yo"} for it in prompts]
    records += [chat(HI, YO | {"content": json.dumps(YO)})]
    prompts = [f"Explain {json.dumps(HELLO)}", f"[INST] {HELLO}", '{"name": "Ann", "role": "user"}']
    prompts += ['[["name", "id"], ["Ann", "7"]]', '"Hi," said the user']
    records += [{"prompt": it, "completion": "Yo"} for it in prompts]
    data = chats.write(tmp_path / "b.jsonl", records)
    assert texts(data, on_error="skip") == [f"{it}Yo{END}" for it in prompts]


@pytest.mark.parametrize("kind", tables.ALL)
def test_texts_that_spell_messages_need_a_setting_in_any_file(tmp_path, kind):
    spelled = [json.dumps(HELLO), json.dumps([{"content": "Hi", "role": "user"}, YO])]
    spelled += [json.dumps(chat()), str(HELLO)]
    pages = [{"text": spelled[n // 10] if n % 10 == 0 else "A page."} for n in range(40)]
    pages = tables.write(tmp_path, kind, pages, "a")
    one = tables.write(tmp_path, kind, [{"text": spelled[0]}], "b")
    talks = tables.write(tmp_path, kind, [{"text": it} for it in spelled], "c")
    assert len(read([pages, one])[0]) == 41
    for data, name in ([pages, talks], talks.name), (one, one.name):
        with pytest.raises(batchring.DataError, match=f'{name}.*set messages_key="text"'):
            read(data, on_error="skip")
    late = [{"text": "A page."}] * 9 + [{"text": spelled[0]}] * 30
    with pytest.raises(batchring.DataError, match="set messages_key"):
        read(tables.write(tmp_path, kind, late, "d"))
    code = tables.write(tmp_path, kind, [{"text": spelled[0]}, {"text": "x = 1"}], "e")
    assert len(read(code)[0]) == 2
    assert texts(talks, text_key="text") == [it + END for it in spelled]
    assert [chats.trained_runs(*it) for it in read(talks, messages_key="text")[0]] == [
        [f"Yo{END}"]
    ] * len(spelled)
