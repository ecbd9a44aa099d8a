"""Conversations for the tests, and ways to look at what is trained on."""

import importlib.util
import itertools
import json
import re
from pathlib import Path

import support
import tokenizers

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"

# For the builtin tokenizer, whose ids are bytes.
TEMPLATE = (
    "{% for m in messages %}<{{ m.role }}>{{ m.content }}{{ eos_token }}\n{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)
END = "<|endoftext|>"

# The templates that TRL installs.
FOLDER = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"
SOURCES = {path.stem: path.read_text() for path in sorted(FOLDER.glob("*.jinja"))}


def tokenizer_of_markers():
    """One token for each byte, and for all that looks like a special token in any template."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    core = tokenizers.Tokenizer(tokenizers.models.BPE({c: n for n, c in enumerate(alphabet)}, []))
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = tokenizers.decoders.ByteLevel()
    shapes = r"<[|｜][\w▁]+[|｜]?>|<\w+\|>|<\w+_of_\w+>|\[/?[A-Z_]{4,}\]|</?(?:assistant|user)>"
    core.add_special_tokens(sorted({"<s>", "</s>", *re.findall(shapes, "".join(SOURCES.values()))}))
    core.add_tokens(["<think>", "</think>"])
    return core


def turns(*contents, system=None):
    """Messages of the user and the assistant in turn."""
    roles = itertools.cycle(["user", "assistant"])
    first = [{"role": "system", "content": system}] if system else []
    return first + [{"role": next(roles), "content": content} for content in contents]


def chat(*messages, **more):
    return {"messages": list(messages), **more}


def say(role, content, **more):
    return {"role": role, "content": content, **more}


def write(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def read(data, **settings):
    """For each example in file order, its ids and which of them are trained on; and the stats."""
    job = {"data": data, "tokenizer": "builtin", "seq_len": 8192, "micro_batch_size": 1}
    with support.open_loader(job | {"packing": "pad", "shuffle": False}, **settings) as loader:
        found = []
        for batch in loader:
            ids, labels = (batch[name][0, : batch.num_tokens] for name in ("input_ids", "labels"))
            found.append((ids.tolist(), (labels != support.IGNORED).tolist()))
        return found, loader.stats()


def trained_runs(ids, mask, decode=None):
    """The text of each run of trained tokens."""
    runs = itertools.groupby(zip(ids, mask, strict=True), key=lambda pair: bool(pair[1]))
    return [(decode or decode_builtin)([id for id, _ in run]) for is_on, run in runs if is_on]


def decode_builtin(ids):
    return b"".join(END.encode() if id == 256 else bytes([id]) for id in ids).decode()
