"""`prepare` and the folders of older releases, which read some records otherwise."""

import json
import os
import shutil
from pathlib import Path

import chats
import pyarrow
import pytest
from chats import TEMPLATE, turns
from saving import parquet, read, read_megatron, save
from support import cli

FIXTURE = Path(__file__).parents[1] / "fixtures/misread-v1"
CHATS = ["--tokenizer=builtin", "--chat-template", TEMPLATE]
FLAGS = {
    "clean": CHATS,
    "system": CHATS,
    "completion-mask": [],
    "skipped": [*CHATS, "--on-error=skip"],
}


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def arguments(tmp_path, name, kind):
    """A copy of a folder of 0.1, and the command that made it."""
    data = shutil.copy(FIXTURE / f"data/{name}.jsonl", tmp_path)
    os.utime(data, (0, 0))
    out = shutil.copytree(FIXTURE / f"prepared/{name}-{kind}", tmp_path / "out")
    return out, ["prepare", data, *FLAGS[name], "--out", out]


def forget_reading(file):
    """Makes a manifest or a plan one of 0.2."""
    fields = json.loads(file.read_text())
    del fields["reading"]
    file.write_text(json.dumps(fields))


@pytest.mark.parametrize("name", FLAGS)
def test_a_finished_folder_of_0_1_opens_but_is_done_only_if_it_is_right(tmp_path, name):
    out, command = arguments(tmp_path, name, "finished")
    before = contents(out)
    if name == "clean":
        assert "already prepared: 120 documents" in cli(*command).stdout
    else:
        assert "misread 7 of the records: remove it" in cli(*command, status=1).stderr
    assert contents(out) == before
    assert read(out, tokenizer=None)[0] == read_megatron(out / "part-00000")


@pytest.mark.parametrize("name", ["system", "completion-mask", "skipped"])
def test_a_folder_of_0_2_over_the_same_records_is_done(tmp_path, name):
    out, command = arguments(tmp_path, name, "finished")
    shutil.rmtree(out)
    cli(*command)
    forget_reading(out / "batchring.json")
    assert "already prepared: 120 documents" in cli(*command).stdout


@pytest.mark.parametrize("name", ["clean", "system"])
def test_an_unfinished_folder_of_0_1_is_not_continued(tmp_path, name):
    out, command = arguments(tmp_path, name, "unfinished")
    before = contents(out)
    for shard in "1/2", "0/1":
        assert "remove it and prepare" in cli(*command, "--shard", shard, status=2).stderr
    assert contents(out) == before


def test_stream_version_1_starts_no_folder(tmp_path):
    job = [FIXTURE / "data/clean.jsonl", *CHATS, "--out", tmp_path / "out"]
    assert "only resumes" in cli("prepare", *job, "--stream-version=1", status=2).stderr
    assert not (tmp_path / "out").exists()


def test_a_folder_of_0_2_is_not_continued_over_records_that_it_misread(tmp_path):
    for name in "ab":
        save(tmp_path / f"data/{name}.csv", b"text,score\nlow,1\nhigh,4\n")
    command = ["prepare", tmp_path / "data", "--tokenizer=builtin", "--out", tmp_path / "out"]
    command.append("--where=score | default(0) >= 3")
    cli(*command, "--shard=0/2")
    forget_reading(tmp_path / "out/.batchring-prepare/plan.json")
    assert "begun by release 0.2" in cli(*command, "--shard=1/2", status=1).stderr


QUESTION, ANSWER = turns("q", "a")
CHAT = {"messages": [QUESTION, ANSWER]}
PAIR = {"prompt": "q", "completion": "a"}
IDS = {"input_ids": [5, 6, 7, 8]}
CALL = {"name": "tide", "arguments": {"x": 1}}
WRAPPED = {"type": "function", "function": CALL}
# It writes names, tools and calls, and takes content as a string or as parts.
RICH = (
    "{{ tools | tojson }}{% for m in messages %}<{{ m.role }}{{ m.name }}>"
    "{{ m.content if m.content is string else m.content | map(attribute='text') | join }}"
    "{% if m.tool_calls %}{{ m.tool_calls | tojson }}{% endif %}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)


def answered(**members):
    return {"messages": [QUESTION, ANSWER | members]}


def sharegpt(speaker="gpt", value="a", **members):
    answer = {"from": speaker, "value": value, **members}
    return {"conversations": [{"from": "human", "value": "q"}, answer]}


# Each kind has a template, records that 0.1 read as they are read today, and others.
KINDS = {
    "sharegpt": (
        RICH,
        [
            sharegpt(),
            sharegpt(weight=0, markdown="a"),
            sharegpt() | {"system": "s"},
            sharegpt("function_call", json.dumps(CALL)),
        ],
        [
            sharegpt("GPT"),
            sharegpt(name="Ann"),
            sharegpt() | {"system_prompt": "s"},
            sharegpt("function_call", json.dumps({"name": "f", "arguments": "{}"})),
        ],
    ),
    "messages": (
        RICH,
        [
            answered(weight=0),
            answered(loss=True),
            answered(tool_calls=[]),
            answered(tool_calls=[WRAPPED]),
            answered(content=[{"type": "text", "text": "a"}]),
            CHAT | {"chosen": "a", "score": float("nan"), "label": True},
            CHAT | {"tools": [WRAPPED], "enable_thinking": True},
        ],
        [
            answered(loss=False),
            answered(role="gpt"),
            answered(tool_calls=[{"function": CALL}]),
            answered(content=float("nan")),
            answered(content={"a": 1}),
            CHAT | {"system": "s"},
            CHAT | {"chosen": "b"},
            CHAT | {"label": False},
            CHAT | {"functions": [CALL]},
            {"conversation": CHAT["messages"]},
        ],
    ),
    "a plain template": (
        TEMPLATE,
        [CHAT | {"functions": []}, sharegpt(name="Ann")],
        [
            answered(content=[{"type": "text", "text": "a"}]),
            answered(tool_calls=[WRAPPED]),
            CHAT | {"functions": [CALL]},
        ],
    ),
    "pairs": (
        TEMPLATE,
        [PAIR | {"history": [], "input": ""}, PAIR | {"prompt": [QUESTION]}],
        [
            PAIR | {"system": None},
            PAIR | {"input": "i"},
            PAIR | {"history": [["q", "a"]]},
            PAIR | {"completion": 4},
            {"instruction": "q", "output": "a"},
        ],
    ),
    "bad in both": (
        TEMPLATE,
        [
            {"messages": [{"role": "human", "content": "q"}, {"role": "assistant"}]},
            {"instruction": "q", "output": "a", "chosen": "b"},
            {"instruction": "q", "output": "a", "label": False},
            IDS | {"labels": [1]},
        ],
        [],
    ),
    "ids": (
        TEMPLATE,
        [
            IDS | {"completion_mask": [1] * 4, "position_ids": [0, 1, 2, 3], "seq_lengths": [4]},
            IDS | {"labels": [-100, -100, 7, 8], "loss_mask": [0, 0, 1, 1]},
        ],
        [
            IDS | {"completion_mask": [0, 0, 1, 1]},
            IDS | {"completion_mask": [1]},
            IDS | {"attention_mask": [True] * 4},
            IDS | {"attention_mask": [1, 1, 2, 2]},
        ],
    ),
}


def check_misread(data, template, count):
    """Checks how many records 0.1 misread, which `prepare` says of a folder that differs."""
    out = data.with_suffix(".out")
    command = ["prepare", data, "--tokenizer=builtin", "--chat-template", template, "--out", out]
    cli(*command, "--on-error=skip")
    forget_reading(out / "batchring.json")
    with (out / "part-00000.bin").open("r+b") as tokens:
        tokens.write(b"\1")
    if count:
        assert f"which misread {count} of" in cli(*command, status=1).stderr
    else:
        assert "already prepared" in cli(*command).stdout


@pytest.mark.parametrize("kind", KINDS)
def test_exactly_the_records_that_0_1_read_otherwise_are_known(tmp_path, kind):
    template, alike, otherwise = KINDS[kind]
    for name, records, count in ("alike", alike, 0), ("otherwise", otherwise, len(otherwise)):
        data = chats.write(tmp_path / f"{name}.jsonl", [CHAT, *records])
        check_misread(data, template, count)


def test_a_parquet_column_of_json_was_misread(tmp_path):
    texts = pyarrow.array(['"a"', '"b"'], pyarrow.json_())
    check_misread(save(tmp_path / "a.parquet", parquet({"text": texts})), TEMPLATE, 2)
