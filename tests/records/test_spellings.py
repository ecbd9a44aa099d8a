"""Records in the spellings of other tools give what transformers and TRL give for clean ones."""

import json

import chats
import pytest
import support
import tables
import transformers
from chats import chat, say, turns

import batchring

PORT = {"port": "Brest"}
TIDE = {"name": "tide", "arguments": PORT}
SCHEMA = {"name": "tide", "parameters": {"type": "object", "required": ["port"]}}
TOOLS = [{"type": "function", "function": SCHEMA}]
HELLO = turns("Hi", "Yo")
ASK = turns("When?")


def calling(*functions, content="", **more):
    calls = [{"type": "function", "function": function} for function in functions]
    return say("assistant", content, tool_calls=calls, **more)


def sharegpt(**said):
    return [{"from": role, "value": value} for role, value in said.items()]


CALL = chat(*ASK, calling(TIDE))
USE = chat(*ASK, calling(TIDE, TIDE), say("tool", "noon"), say("assistant", "At noon."))
LONG = chat(*turns("Hi", "Yo", "2+2?", "4"))
TERSE = chat(*turns("Hi", "Yo", system="Be terse."))
TEXT = json.dumps(TIDE)
TO_TIDE = {"channel": "commentary", "recipient": "functions.tide"}
NOON = {"type": "tool_result", "tool_use_id": "t1", "content": "noon"}

# Each with the name that `inspect` gives it, and its clean twin.
TWINS = [
    ("arguments", chat(*ASK, calling(TIDE | {"arguments": json.dumps(PORT)})), CALL),
    ("arguments", chat(*ASK, calling(TIDE | {"arguments": json.dumps(json.dumps(PORT))})), CALL),
    ("call", chat(*ASK, say("assistant", None, function_call=TIDE)), CALL),
    ("call", chat(*ASK, say("assistant", "", tool_calls=f"[{TEXT}]")), CALL),
    (
        "call",
        chat(*ASK, say("assistant", [{"type": "tool_use", "name": "tide", "input": PORT}])),
        CALL,
    ),
    ("call", chat(*ASK, say("function_call", f"<tool_call>\n{TEXT}\n</tool_call>")), CALL),
    (
        "call",
        chat(
            *ASK, *[say("tool_call", TEXT)] * 2, say("tool_response", "noon"), USE["messages"][-1]
        ),
        USE,
    ),
    (
        "call",
        chat(*ASK, say("assistant", "Wait."), say("tool_call", TEXT)),
        chat(*ASK, calling(TIDE, content="Wait.")),
    ),
    (
        "call",
        {
            "conversations": sharegpt(
                human="When?", function_call=f"<think>\nLook.\n</think>\n\n{TEXT}"
            )
        },
        chat(*ASK, calling(TIDE, reasoning_content="Look.")),
    ),
    ("tools", CALL | {"tools": json.dumps([SCHEMA])}, CALL | {"tools": TOOLS}),
    ("tools", CALL | {"functions": [SCHEMA]}, CALL | {"tools": TOOLS}),
    ("tools", CALL | {"tools": [{"type": "function", **SCHEMA}]}, CALL | {"tools": TOOLS}),
    (
        "parts",
        chat(
            *turns([{"type": "text", "text": it} for it in "Hi"], [{"type": "text", "value": "Yo"}])
        ),
        chat(*HELLO),
    ),
    (
        "parts",
        chat(
            *turns(
                "Hi",
                [{"type": "thinking", "thinking": "Hm."}, {"type": "output_text", "text": "Yo"}],
            )
        ),
        chat(HELLO[0], HELLO[1] | {"reasoning_content": "Hm."}),
    ),
    ("number", chat(*turns("Hi", "Yo", "2+2?", 4)), LONG),
    ("role", chat(say("SYSTEM", "Be terse."), say("Human", "Hi"), say("model", "Yo")), TERSE),
    ("sharegpt", {"conversation": sharegpt(User="Hi", GPT="Yo")}, chat(*HELLO)),
    ("system", chat(*HELLO, system="Be terse."), TERSE),
    ("system", {"system": "Be terse.", "prompt": "Hi", "completion": "Yo"}, TERSE),
    ("system", {"system": "Be terse.", "prompt": HELLO[:1], "completion": HELLO[1:]}, TERSE),
    ("alpaca", {"instruction": "Hi", "input": "", "output": "Yo", "system": "Be terse."}, TERSE),
    (
        "alpaca",
        {"instruction": "Say", "input": "cat", "output": "chat"},
        chat(*turns("Say\ncat", "chat")),
    ),
    (
        "alpaca",
        {"instruction": "Say", "context": "cat", "response": "chat"},
        chat(*turns("Say\ncat", "chat")),
    ),
    ("alpaca", {"instruction": "Hi", "input": float("nan"), "output": "Yo"}, chat(*HELLO)),
    ("query", {"query": "2+2?", "response": "4", "history": [["Hi", "Yo"]]}, LONG),
    (
        "exchanges",
        {"conversation": [{"human": "Hi", "assistant": "Yo"}, {"human": "2+2?", "assistant": "4"}]},
        LONG,
    ),
    (
        "object-of-lists",
        {"messages": {"role": ["user", "assistant"], "content": ["Hi", "Yo"]}},
        chat(*HELLO),
    ),
    ("input", {"instructions": "Be terse.", "input": "Hi", "output": HELLO[1:]}, TERSE),
    ("letter-case", {"Messages": HELLO}, chat(*HELLO)),
    ("printed", {"prompt": str(HELLO[:1]), "completion": json.dumps(HELLO[1:])}, chat(*HELLO)),
    ("answer", chat(HELLO[0], completion="Yo"), chat(*HELLO)),
    (
        "reasoning",
        chat(HELLO[0], HELLO[1] | {"reasoning_content": "", "reasoning": "Hm."}),
        chat(HELLO[0], HELLO[1] | {"reasoning_content": "Hm."}),
    ),
    ("responses", chat(*ASK, {"type": "function_call", **TIDE}), CALL),
    ("harmony", chat(*ASK, say("assistant", json.dumps(PORT), **TO_TIDE)), CALL),
    ("bedrock", chat(*ASK, say("assistant", [{"toolUse": {"name": "tide", "input": PORT}}])), CALL),
    (
        "gemini",
        {"contents": [{"parts": [{"text": "Hi"}]}, {"role": "model", "parts": [{"text": "Yo"}]}]},
        chat(*HELLO),
    ),
    (
        "tool-result",
        chat(*USE["messages"][:2], say("user", [NOON]), USE["messages"][-1]),
        USE,
    ),
    ("bare-list", HELLO, chat(*HELLO)),
    (
        "chosen",
        chat(HELLO[0], chosen=sharegpt(gpt="Yo")[0], rejected=sharegpt(gpt="No")[0]),
        chat(*HELLO),
    ),
    (
        "chosen",
        {"prompt": HELLO[:1], "chosen": HELLO[1:], "rejected": turns("Hi", "No")[1:]},
        chat(*HELLO),
    ),
    ("chosen", {"prompt": "Hi", "chosen": HELLO, "rejected": turns("Hi", "No")}, chat(*HELLO)),
    ("chosen", {"chosen": HELLO, "rejected": turns("Hi", "No")}, chat(*HELLO)),
]


@pytest.fixture(scope="module")
def smol():
    return transformers.AutoTokenizer.from_pretrained(chats.SMOLLM2)


def template(name):
    return chats.SOURCES[name]


def trained(tmp_path, records, kind="jsonl", **settings):
    data = tables.write(tmp_path, kind, records)
    found, stats = chats.read(data, **{"chat_template": chats.TEMPLATE} | settings)
    runs = [chats.trained_runs(*example) for example in found]
    return [[run.removesuffix(chats.END) for run in it] for it in runs], stats["read"]


@pytest.mark.network
def test_each_spelling_gives_the_ids_and_the_loss_that_transformers_gives_its_twin(tmp_path, smol):
    source = template("qwen3_training")
    data = chats.write(tmp_path / "data.jsonl", [record for _, record, _ in TWINS])
    found, stats = chats.read(data, tokenizer=smol, chat_template=source)
    for (_, record, twin), (ids, mask) in zip(TWINS, found, strict=True):
        options = {"chat_template": source, "return_assistant_tokens_mask": True}
        made = smol.apply_chat_template(twin["messages"], twin.get("tools"), **options)
        assert smol.decode(ids) == smol.decode(made.input_ids), record
        assert (ids, mask) == (made.input_ids, made.assistant_masks), record
    assert stats["read"]["respelled_records"] == len(TWINS)


@pytest.mark.parametrize("kind", ["parquet", "arrow"])
def test_a_table_gives_what_json_gives(tmp_path, kind):
    files = []
    for number, (_, record, _) in enumerate(TWINS):
        try:
            made = tables.write(tmp_path, kind, [record], name=f"{number:02}")
        except (TypeError, ValueError, AttributeError):
            continue  # No table holds it.
        files.append([made, tables.write(tmp_path, "jsonl", [record], name=f"{number:02}")])
    assert len(files) > 25
    job = {"chat_template": template("qwen3"), "ignore_fields": ["stop_token"]}
    found, expected = (chats.read(list(data), **job)[0] for data in zip(*files, strict=True))
    assert found == expected


def test_inspect_and_preview_name_and_count_the_spellings(tmp_path):
    data = chats.write(tmp_path / "data.jsonl", [record for _, record, _ in TWINS])
    job = [data, "--tokenizer=builtin", f"--chat-template={chats.FOLDER / 'qwen3.jinja'}"]
    job.append("--ignore-fields=stop_token")
    for command in ("inspect", "preview"):
        report = json.loads(support.cli(command, *job, "--json", "--seq-len=2048").stdout)
        counts = {it["name"]: it["records"] for it in report["spellings"]}
        assert set(counts) == {name for name, *_ in TWINS}
        assert (counts["alpaca"], counts["tools"], counts["chosen"]) == (4, 3, 4)
        assert '4  alpaca: "instruction"' in support.cli(command, *job, "--seq-len=2048").stdout


@pytest.mark.parametrize("text", ["{0}\n{0}\n", "[{0},\n{0}]"])
def test_a_file_of_bare_lists_of_messages(tmp_path, text):
    (tmp_path / "data.json").write_text(text.format(json.dumps(turns("Hi " * 2000, "Yo"))))
    found, _ = chats.read(tmp_path / "data.json", chat_template=chats.TEMPLATE)
    assert [chats.trained_runs(*it) for it in found] == [["Yo" + chats.END]] * 2


def test_every_flag_of_a_turn_leaves_it_out_of_the_loss(tmp_path):
    off = [{"weight": 0}, {"weight": "0"}, {"loss": False}, {"train": False}, {"training": "False"}]
    off += [{"loss_weight": 0.0}, {"loss_mask": 0}, {"step_loss_mask": 0}, {"masked": True}]
    flags = [*off, {"weight": 1}, {"loss": True}, {"train": None}, {"masked": False}]
    records = [chat(HELLO[0], HELLO[1] | flag, *turns("2+2?", "4")) for flag in flags]
    assert trained(tmp_path, records)[0] == [["4"]] * len(off) + [["Yo", "4"]] * 4


@pytest.mark.parametrize("kind", tables.ALL)
def test_an_answer_labelled_bad_is_counted_and_never_trained(tmp_path, kind):
    # Data sets are often sorted by their labels.
    def records(key):
        bad, good = ({"prompt": "2+2?", "completion": it, key: it == "4"} for it in "54")
        return [bad] * 1100 + [good]

    found, counts = trained(tmp_path, records("kto_tag"), kind)
    assert (found, counts["rejected_records"]) == ([["4"]], 1100)
    found, counts = trained(tmp_path, records("label"), kind, where="label")
    assert (found, counts["filtered_records"]) == ([["4"]], 1100)


def test_of_a_preference_only_the_chosen_answer_is_trained(tmp_path):
    good, bad = turns("Hi", "Yo", "2+2?", "4"), turns("Hi", "Yo", "2+2?", "5")
    records = [
        {"chosen": good, "rejected": bad},
        chat(*good[:3], chosen="4", rejected="5"),
        {"prompt": "2+2?", "chosen": "4", "rejected": "5"},
    ]
    assert trained(tmp_path, records)[0] == [["4"]] * 3


@pytest.mark.parametrize(
    ("record", "message"),
    [
        (chat(*turns([{"type": "image_url", "image_url": "a.png"}], "Yo")), 'type "image_url"'),
        (chat(*turns([{"type": "input_audio"}], "Yo")), "only text can be trained on"),
        (chat(*turns("<image>What?", "Yo"), images=["a.png"]), 'refer to "images"'),
        (chat(*HELLO, chosen="No"), "different answers: set messages_key"),
        ({"prompt": "Hi", "completion": "Yo", "chosen": "No"}, "set completion_key"),
        ({"question": "Hi", "chosen": "Yo"}, "set prompt_key"),
        (chat(*ASK, calling(TIDE | {"arguments": "{port"})), "arguments that are not JSON"),
        (chat(HELLO[0], HELLO[1] | {"train_detail": [{"train": False}]}), '"train_detail"'),
        (chat(say("narrator", "Dusk."), *HELLO), 'drops .* role "narrator" in message 1'),
        ({"input_ids": [1, 2], "seq_lengths": [3]}, '"seq_lengths" does not add up'),
        ({"input_ids": [1, 2], "loss_mask": [1]}, '"loss_mask" has 1 values for 2'),
    ],
)
def test_what_is_ambiguous_or_not_text_is_a_bad_record(tmp_path, record, message):
    job = {"chat_template": template("qwen2_5"), "ignore_fields": ["stop_token"]}
    with pytest.raises(batchring.DataError, match=f"line 2: .*{message}"):
        trained(tmp_path, [chat(*HELLO), record], **job)


@pytest.mark.parametrize("kind", tables.ALL)
def test_masks_and_lengths_beside_ids_give_the_labels_of_trl(tmp_path, kind):
    from trl.trainer.sft_trainer import DataCollatorForLanguageModeling

    record = {"input_ids": [10, 11, 12, 13, 20, 21, 22], "seq_lengths": [4, 3]}
    record |= {"completion_mask": [0, 0, 1, 1, 1, 1, 1], "assistant_masks": [1, 1, 1, 0, 1, 1, 1]}
    job = {"data": tables.write(tmp_path, kind, [record]), "seq_len": 7, "micro_batch_size": 1}
    with support.open_loader(job, shuffle=False, packing="concat") as loader:
        [batch] = loader
    masks = zip(
        record["input_ids"], record["completion_mask"], record["assistant_masks"], strict=True
    )
    labels = [id if all(bits) else support.IGNORED for id, *bits in masks]
    collate = DataCollatorForLanguageModeling(pad_token_id=0, padding_free=True)
    expected = collate([record | {"labels": labels}])
    for name in ("input_ids", "labels", "position_ids"):
        assert batch[name].tolist() == expected[name].tolist()


@pytest.mark.parametrize("kind", tables.NESTED)
def test_masks_of_floats_and_booleans(tmp_path, kind):
    record = {"input_ids": [9, 10, 11, 12], "attention_mask": [0.0, 1.0, 1.0, 1.0]}
    data = tables.write(tmp_path, kind, [record | {"loss_mask": [False, True, False, True]}])
    assert chats.read(data, tokenizer=None)[0] == [([10, 11, 12], [False, False, True])]


@pytest.mark.network
def test_a_text_that_starts_with_bos_gets_no_second(tmp_path):
    name = "openai-community/gpt2"
    gpt2 = transformers.AutoTokenizer.from_pretrained(name, bos_token="<s>", add_bos_token=True)
    pairs = [{"prompt": it, "completion": " you"} for it in ("<s>Hi", "Hi")]
    data = chats.write(tmp_path / "data.jsonl", [*pairs, {"text": "<s>Hi you"}])
    found, stats = chats.read(data, tokenizer=gpt2)
    assert [ids for ids, _ in found] == [[*gpt2("Hi you").input_ids, gpt2.eos_token_id]] * 3
    assert found[0] == found[1] and stats["read"]["respelled_records"] == 2


@pytest.mark.network
def test_a_template_that_wants_strings_of_json_or_parts_gets_them(tmp_path, smol):
    source = template("deepseekv3")
    twin = [*ASK, calling(TIDE | {"arguments": json.dumps(PORT)}, content=None)]
    data = chats.write(
        tmp_path / "data.jsonl", [chat(*twin), chat(*ASK, calling(TIDE, content=None))]
    )
    job = {"tokenizer": smol, "chat_template": source, "ignore_fields": ["stop_token"]}
    first, second = chats.read(data, **job)[0]
    assert first == second and json.dumps(PORT) in smol.decode(first[0])

    source = chats.TEMPLATE.replace("m.content", "m.content[0].text")
    assert trained(tmp_path, [chat(*HELLO)], chat_template=source)[0] == [["Yo"]]


@pytest.mark.parametrize(
    ("record", "settings", "message"),
    [
        (chat(*ASK), {"ignore_fields": ["answer"]}, "1 of the first 2 examples .* no answer"),
        (
            chat(*turns("Hi" * 40, "Yo")),
            {"seq_len": 40, "overflow": "truncate"},
            "answers start past seq_len 40",
        ),
    ],
)
def test_the_loader_warns_of_what_may_not_be_meant(tmp_path, record, settings, message):
    data = chats.write(tmp_path / "data.jsonl", [chat(*HELLO), record])
    job = {"data": data, "tokenizer": "builtin", "seq_len": 256, "micro_batch_size": 1}
    with pytest.warns(RuntimeWarning, match=message):
        support.open_loader(job | settings, chat_template=chats.TEMPLATE).close()


def test_a_system_prompt_beside_a_completion_needs_a_template(tmp_path):
    records = [{"system": "Be terse.", "prompt": f"{n}+1=", "completion": "more"} for n in range(4)]
    job = {"data": chats.write(tmp_path / "data.jsonl", records), "tokenizer": "builtin"}
    job |= {"seq_len": 16, "micro_batch_size": 1, "shuffle": False, "packing": "pad"}
    with pytest.raises(batchring.SettingsError, match=r"no chat template.*set template to"):
        support.open_loader(job)
    template = {"prompt": "{{ prompt }}", "completion": "{{ completion }}"}
    with support.open_loader(job, template=template) as loader:
        assert support.rows_of(next(loader)) == [support.builtin_ids(["0+1=more"])]
