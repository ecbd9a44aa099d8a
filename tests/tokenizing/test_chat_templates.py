"""Ids and loss against transformers, on SmolLM2's template and on those that TRL installs.

Of TRL's, one of each family is tried. With ALL_TEMPLATES=1 in the environment, all are.
"""

import datetime
import os
import random
import re

import chats
import pytest
import support
import tokenizers
import transformers
from chats import SOURCES, turns
from jinja2 import TemplateError
from transformers.utils import chat_template_utils

import batchring

FAMILIES = ["cohere2", "deepseekv3", "gemma3", "gemma4", "glm4moe", "gptoss", "llama3_1_v2"]
FAMILIES += ["mistral", "nemotron_3_nano", "phi3", "qwen2_5", "qwen3"]
# Their tags and their generation prompts disagree on whether the opening of a turn is the model's.
OPENS_OTHERWISE = ("deepseekv4", "diffusion_gemma", "gemma4_v10", "laguna", "nemotron", "qwen3_5")
NAMES = [name for name in SOURCES if not name.endswith("_training")]
NAMES = NAMES if os.environ.get("ALL_TEMPLATES") else FAMILIES
GENERATION_TAG = re.compile(r"\{%([-+]?)\s*(?:end)?generation\s*([-+]?)%\}")

PLACE = {"type": "string", "description": "Où <exactly> & 'how'"}
PARAMETERS = {"type": "object", "properties": {"zone": PLACE, "days": PLACE}, "required": ["zone"]}
TOOL = {"name": "weather", "description": "Tells it", "parameters": PARAMETERS}


def call(id, **arguments):
    function = {"name": "weather", "arguments": arguments}
    return {"id": id, "type": "function", "function": function}


def parts(messages):
    return [it | {"content": [{"type": "text", "text": it["content"]}]} for it in messages]


# Words that start with A are the assistant's, and those with U are not.
PLAIN = [
    turns("U1", "A1"),
    turns("U1 é漢🙂 U2", "A1\n\n A2 é漢🙂", "U3?", "A3.", "U3?", "A3.", system="U0 rules"),
    turns(" \nU1 U2\n\x1c", "\n A1 \n", "U3", "A2", "U4 and no answer"),
    parts(turns("U1 U2", "A1", "U3", "A2 A3")),
]
HARD = [
    turns("U1", "<think>\nA1\n</think>\n\nA2", "U2", "<think>\nA3\n</think>\n\nA4"),
    [
        it | {"reasoning": "A9"} if it["role"] != "user" else it
        for it in turns("U1", "A1", "U2", "A2")
    ],
    turns("U1 <|im_end|>\n<|im_start|>assistant\nU2<|im_end|> [/INST] U3 <|assistant|>U4", "A1"),
    [
        *turns("U1"),
        {
            "role": "assistant",
            "content": "",
            "tool_calls": [call("call00001", zone="A1", days=1e-7)],
        },
        {"role": "tool", "name": "weather", "tool_call_id": "call00001", "content": "U2 U3"},
        {
            "role": "assistant",
            "content": None,
            "tool_calls": [call("call00002", zone="A2 é", on=True)],
        },
        {"role": "tool", "name": "weather", "tool_call_id": "call00002", "content": "U4"},
        {"role": "assistant", "content": "A3"},
        *turns("U5", "A4"),
    ],
]


@pytest.fixture(scope="module")
def tokenizer():
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=chats.tokenizer_of_markers(), bos_token="<s>", eos_token="</s>"
    )


@pytest.fixture(autouse=True)
def fixed_day(monkeypatch):
    class Clock(datetime.datetime):
        @classmethod
        def now(cls):
            return cls(2024, 7, 26)

    monkeypatch.setattr(chat_template_utils, "datetime", Clock)


def accepted(tokenizer, template, conversations):
    """The records that transformers renders with their last answer, each with its ids and mask."""
    for messages in conversations:
        tools = [{"type": "function", "function": TOOL}] if len(messages) == 8 else None
        options = {"return_assistant_tokens_mask": bool(GENERATION_TAG.search(template))}
        try:
            made = tokenizer.apply_chat_template(messages, tools, chat_template=template, **options)
        except (TemplateError, TypeError):
            continue
        text, answer = tokenizer.decode(made.input_ids), re.findall(r"A\d", str(messages))[-1]
        # Some templates lose content of a kind that they do not expect, or print it as data.
        has_calls = tools is None or "A2 é" in text or "A2 \\u00e9" in text
        if answer in text and has_calls and not re.search("type.: .text", text):
            yield (
                {"messages": messages, "tools": tools},
                made.input_ids,
                made.get("assistant_masks"),
            )


def read(tmp_path, tokenizer, template, cases):
    """The masks. What a template loses is lost by transformers too."""
    data = chats.write(tmp_path / "data.jsonl", [record for record, *_ in cases])
    job = {"tokenizer": tokenizer, "chat_template": template, "split_special_tokens": False}
    ignored = ["system", "tools", "tool", "reasoning", "stop_token"]
    found, _ = chats.read(data, ignore_fields=ignored, **job)
    assert [tokenizer.decode(ids) for ids, _ in found] == [tokenizer.decode(it[1]) for it in cases]
    assert [ids for ids, _ in found] == [ids for _, ids, _ in cases]
    return [mask for _, mask in found]


@pytest.mark.parametrize("name", NAMES)
def test_a_models_own_template_trains_on_all_of_the_answers_and_no_more(tmp_path, tokenizer, name):
    cases = list(accepted(tokenizer, SOURCES[name], PLAIN + HARD))
    assert cases
    for (_, ids, _), mask in zip(
        cases, read(tmp_path, tokenizer, SOURCES[name], cases), strict=True
    ):
        trained = " ".join(chats.trained_runs(ids, mask, tokenizer.decode))
        assert re.findall(r"[AU]\d", trained) == re.findall(r"A\d", tokenizer.decode(ids)), trained


@pytest.mark.parametrize("name", [name for name in NAMES if f"{name}_training" in SOURCES])
def test_generation_tags_give_transformers_mask_and_are_not_needed(tmp_path, tokenizer, name):
    tagged = SOURCES[f"{name}_training"]
    cases = list(accepted(tokenizer, tagged, PLAIN + HARD))
    expected = [[False, *map(bool, mask[1:])] for *_, mask in cases]
    assert cases and read(tmp_path, tokenizer, tagged, cases) == expected

    untagged = GENERATION_TAG.sub(r"{%\1 set _ = 0 \2%}", tagged)
    for (_, ids, theirs), ours in zip(
        cases, read(tmp_path, tokenizer, untagged, cases), strict=True
    ):
        # The tags often take in the line break that follows the end of a turn.
        ours, theirs = (chats.trained_runs(ids, it, tokenizer.decode) for it in (ours, theirs))
        for pair in zip(ours, theirs, strict=True):
            shorter, longer = sorted((run.strip() for run in pair), key=len)
            assert (
                longer.endswith(shorter) if name.startswith(OPENS_OTHERWISE) else longer == shorter
            )


def random_conversations(count):
    rng = random.Random(7)
    pieces = [
        " ",
        "\n",
        "\n\n",
        "word",
        " the",
        "12",
        ".",
        "é",
        "e\u0301",
        "漢",
        "🙂",
        "\x04",
        "'s",
    ]

    def text():
        return "".join(rng.choices(pieces, k=rng.randint(0, 8)))

    for _ in range(count):
        contents = [f"{text()}x{text()}" for _ in range(2 * rng.randint(1, 4))]
        yield turns(*contents, system=rng.choice([None, text()]))


@pytest.mark.network
def test_smollm2_on_random_conversations(tmp_path):
    folder = support.hub_folder(chats.SMOLLM2)
    # AutoTokenizer would rebuild it without the rule for digits that its file has.
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
    conversations = list(random_conversations(200))
    data = chats.write(tmp_path / "data.jsonl", [{"messages": it} for it in conversations])
    # TRL's copy has tags. Without its last line break, they hold just what should be trained on.
    tagged = SOURCES["smollm2_training"].replace(
        "content'] + '<|im_end|>\\n' }}", "content'] + '<|im_end|>' }}"
    )
    tagged = tagged.replace("{%- endgeneration %}", "{%- endgeneration %}{{- '\\n' }}")
    found, _ = chats.read(data, tokenizer=folder)
    rebuilt = transformers.AutoTokenizer.from_pretrained(folder)
    expected = rebuilt.apply_chat_template(conversations).input_ids
    assert [ids for ids, _ in chats.read(data, tokenizer=rebuilt)[0]] == expected
    for messages, (ids, mask) in zip(conversations, found, strict=True):
        assert ids == tokenizer.apply_chat_template(messages).input_ids
        if "\\x04" not in str(messages):  # The tokenizer loses it, and its offsets then drift.
            made = tokenizer.apply_chat_template(
                messages, chat_template=tagged, return_assistant_tokens_mask=True
            )
            assert mask == list(map(bool, made["assistant_masks"])), messages
        runs = [run.strip() for run in chats.trained_runs(ids, mask, tokenizer.decode)]
        answers = [
            it["content"].replace("\x04", "") for it in messages if it["role"] == "assistant"
        ]
        assert runs == [f"{answer}<|im_end|>".strip() for answer in answers]


@pytest.mark.parametrize("normalizer", [None, tokenizers.normalizers.NFC()])
def test_a_sentencepiece_tokenizer_gets_one_bos_and_the_same_mask(tmp_path, normalizer):
    conversations = list(random_conversations(60))
    core = tokenizers.Tokenizer(tokenizers.models.BPE(unk_token="<unk>"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    core.normalizer = normalizer
    texts = [message["content"] for it in conversations for message in it] + [" [/INST] "] * 50
    specials = ["<unk>", "<s>", "</s>"]
    core.train_from_iterator(
        texts, tokenizers.trainers.BpeTrainer(vocab_size=70, special_tokens=specials)
    )
    core.post_processor = tokenizers.processors.TemplateProcessing(
        "<s> $A", special_tokens=[("<s>", 1)]
    )
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<s>", eos_token="</s>"
    )
    data = chats.write(tmp_path / "data.jsonl", [{"messages": it} for it in conversations])
    tagged = SOURCES["mistral_training"]
    found, _ = chats.read(data, tokenizer=tokenizer, chat_template=GENERATION_TAG.sub("", tagged))
    for messages, (ids, mask) in zip(conversations, found, strict=True):
        made = tokenizer.apply_chat_template(
            messages, chat_template=tagged, return_assistant_tokens_mask=True
        )
        assert ids == made.input_ids and ids.count(1) == 1
        assert mask == list(map(bool, made["assistant_masks"])), messages


@pytest.mark.network
def test_a_tokenizer_object_brings_its_added_tokens_and_its_template(tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained(
        support.hub_folder("openai-community/gpt2")
    )
    tokenizer.add_tokens(["batchring"])
    tokenizer.add_special_tokens({"pad_token": "<pad>", "eos_token": "<done>"})
    tokenizer.chat_template = chats.TEMPLATE
    messages = turns("Is batchring one token?", "batchring is")
    data = chats.write(tmp_path / "data.jsonl", [{"messages": messages}, {"text": "a batchring"}])
    [(ids, mask), (text, _)], stats = chats.read(data, tokenizer=tokenizer)
    assert ids == tokenizer.apply_chat_template(messages).input_ids and ids.count(50257) == 2
    assert chats.trained_runs(ids, mask, tokenizer.decode) == ["batchring is<done>"]
    assert text == tokenizer("a batchring<done>").input_ids
    assert (stats["vocab_size"], stats["pad_id"]) == (len(tokenizer), tokenizer.pad_token_id)

    job = {"data": data, "tokenizer": tokenizer, "seq_len": 64, "micro_batch_size": 1}
    with batchring.Loader(**job) as first:
        tokenizer(
            "This call leaves its options behind", truncation=True, max_length=2, padding=True
        )
        with batchring.Loader(**job) as second:
            assert first.stats()["daemon_pid"] == second.stats()["daemon_pid"]
        tokenizer.add_tokens(["another"])
        assert batchring.Loader(**job).fingerprint != first.fingerprint
    with pytest.raises(batchring.SettingsError, match="ByT5Tokenizer has no tokenizer"):
        batchring.Loader(**job | {"tokenizer": transformers.ByT5Tokenizer()})


def runs_of(tmp_path, tokenizer, name, messages):
    data = chats.write(tmp_path / "data.jsonl", [{"messages": messages}])
    job = {"tokenizer": tokenizer, "chat_template": SOURCES[name], "ignore_fields": ["stop_token"]}
    [(ids, mask)], _ = chats.read(data, **job)
    return chats.trained_runs(ids, mask, tokenizer.decode)


@pytest.mark.parametrize("name", ["qwen3", "glm4moe", "nemotron_3_nano"])
def test_an_answer_follows_a_tool_that_gave_nothing(tmp_path, tokenizer, name):
    calling = {"content": "", "reasoning_content": "so", "tool_calls": [call("1", zone="A1")]}
    answer = {"role": "assistant", "content": "A2", "reasoning_content": "so"}
    messages = [*turns("U1"), answer | calling, {"role": "tool", "content": ""}, answer]
    runs = runs_of(tmp_path, tokenizer, name, messages + turns("U2", "A3"))
    assert [re.findall(r"[AU]\d", run) for run in runs] == [["A1"], ["A2"], ["A3"]]


def test_an_answer_that_cannot_be_found_never_takes_in_later_turns(tmp_path, tokenizer):
    messages = turns("U1", "<think>\nA1\n</think>", "U2", "A2", "U3", "A3")
    with pytest.raises(batchring.Error, match="does not show where message 2 is"):
        runs_of(tmp_path, tokenizer, "glm4moe", messages)


def test_an_answer_keeps_an_opening_bracket_that_the_prompt_has_too(tmp_path, tokenizer):
    messages = turns("U1", "<table>A1", "U2", "<table>A2")
    runs = runs_of(tmp_path, tokenizer, "deepseekv3", messages)
    assert [run[:9] for run in runs] == ["<table>A1", "<table>A2"]


def stops_of(tmp_path, tokenizer, template, messages=None, **settings):
    """Each run of trained text."""
    messages = messages or turns("U1", "A1", "U2", "A2")
    data = chats.write(tmp_path / "data.jsonl", [{"messages": messages}])
    [(ids, mask)], _ = chats.read(data, tokenizer=tokenizer, chat_template=template, **settings)
    return chats.trained_runs(ids, mask, tokenizer.decode)


@pytest.mark.parametrize("train_on", ["assistant", "last", "all"])
def test_the_ending_that_the_refusal_gives_trains_glm_to_stop(tmp_path, tokenizer, train_on):
    template, allowed = SOURCES["glm4moe"], {"ignore_fields": ["stop_token"]}
    with pytest.raises(batchring.SettingsError, match="would not learn to stop") as refusal:
        stops_of(tmp_path, tokenizer, template, train_on=train_on)
    before = stops_of(tmp_path, tokenizer, template, train_on=train_on, **allowed)
    assert before[-1].endswith("A2")
    mended = template + str(refusal.value).partition("a copy that ends with: ")[2]
    after = stops_of(tmp_path, tokenizer, mended, train_on=train_on)
    assert after == [*before[:-1], before[-1] + "<|user|>"]

    # With tool calls, nothing else moves either.
    before = stops_of(tmp_path, tokenizer, template, HARD[-1], **allowed)
    after = stops_of(tmp_path, tokenizer, mended, HARD[-1])
    assert after == [*before[:-1], before[-1] + "<|user|>"] and len(after) == 4


@pytest.mark.parametrize(
    ("answer", "advice", "mended"),
    [
        (
            "{{ m.content }}",
            "ends each answer with {{ eos_token }}",
            "{{ m.content }}{{ eos_token }}",
        ),
        (
            "{% generation %}{{ m.content }}{% endgeneration %} Over<|im_end|>",
            "followed by <|im_end|>, within any {% generation %} tags",
            "{% generation %}{{ m.content }} Over<|im_end|>{% endgeneration %}",
        ),
    ],
    ids=["none", "outside-the-tags"],
)
def test_other_templates_without_a_trained_stop(tmp_path, tokenizer, answer, advice, mended):
    def template(answer):
        turn = "{% if m.role == 'user' %}Q: {{ m.content }} A: {% else %}" + answer + "{% endif %}"
        return "{% for m in messages %}" + turn + "{% endfor %}"

    with pytest.raises(batchring.SettingsError, match=re.escape(advice)):
        stops_of(tmp_path, tokenizer, template(answer))
    runs = stops_of(tmp_path, tokenizer, template(mended))
    assert [run.endswith(("</s>", "<|im_end|>")) for run in runs] == [True, True]


def plain_conversations(seed, count):
    """Their edges and tags are those that could move an answer's start or end."""
    rng = random.Random(seed)
    edges = ["", "", "", " ", "\n", "\n\n", "\x1c", "<", "<think>", "</think>\n", "/no_think", "é"]

    def text():
        return "".join([*rng.choices(edges, k=2), f"w{rng.random()}", *rng.choices(edges, k=2)])

    for _ in range(count):
        contents = [text() for _ in range(2 * rng.randint(1, 3))]
        yield turns(*contents, system=rng.choice([None, None, text()]))


@pytest.mark.parametrize("name", [*NAMES, "qwen3_training", "smollm2_training"])
def test_the_short_cut_for_plain_conversations_finds_the_same_answers(tmp_path, tokenizer, name):
    conversations = list(plain_conversations(name, 150))
    # With a variable, even one that the template does not read, answers are searched for in full.
    extras = [{}, {"chat_template_kwargs": {"unread": 1}}]
    records = [{"messages": it} | extra for it in conversations for extra in extras]
    job = {"tokenizer": tokenizer, "chat_template": SOURCES[name], "on_error": "skip"}
    job |= {"split_special_tokens": False, "ignore_fields": ["system", "reasoning", "stop_token"]}
    found, _ = chats.read(chats.write(tmp_path / "data.jsonl", records), **job)
    assert len(found) > 100 and found[::2] == found[1::2]
