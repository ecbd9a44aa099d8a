"""The data of fixtures/stream-v2: that of version 1, and the kinds that came with version 2.

The cases were recorded with exactly these bytes, so what is here must never change.
"""

import importlib.util
import json
import os
import shutil
import struct
from pathlib import Path

import numpy as np
import stream_v1
import support
from stream_v1 import conversations, id_lists, jsonl, sentences, texts

FIXTURE = support.FIXTURES / "stream-v2"
EOS = 50256
# The families of templates, of those that TRL installs, and the special tokens that they write.
TEMPLATES = {
    "gemma3": "<start_of_turn> <end_of_turn>",
    "glm4moe": "[gMASK] <sop> <|system|> <|user|> <|assistant|> <|observation|>",
    "gptoss": "<|start|> <|message|> <|channel|> <|end|> <|call|> <|return|>",
    "llama3_1": "<|start_header_id|> <|end_header_id|> <|eot_id|> <|eom_id|> <|python_tag|>",
    "qwen2_5": "<|im_start|> <|im_end|>",
    "qwen3": "",
    "qwen3_training": "",
    "deepseekv3": "<｜User｜> <｜Assistant｜> <｜end▁of▁sentence｜>",
}


def reviews(count):
    return [
        {"text": text, "stars": 1 + n % 5, "product": f"p{n % 7}"}
        for n, text in enumerate(sentences(count))
    ]


def table(rows, delimiter):
    """Every cell is quoted. The filler makes many slices of few tokens."""
    rows = [[*rows[0], "filler"], *([*row.values(), "-" * 500] for row in rows)]
    return "".join(delimiter.join(f'"{it}"' for it in row) + "\r\n" for row in rows).encode()


def flat(documents, dtype):
    return np.concatenate([[*ids, EOS] for ids in documents]).astype(dtype).tobytes()


def spelled_chats():
    """Each question and answer in another tool's spelling."""
    call = {"name": "tide", "arguments": json.dumps({"port": "Brest"})}
    spellings = [
        lambda q, a: {"instruction": q, "input": "in", "output": a},
        lambda q, a: {"query": q, "response": a, "history": [["hi", "ho"]], "system": "Be brief."},
        lambda q, a: {
            "conversations": [{"from": "human", "value": q}, {"from": "gpt", "value": a}]
        },
        lambda q, a: {"messages": {"role": ["USER", "bot"], "content": [q, a]}},
        lambda q, a: {"prompt": q, "chosen": a, "rejected": "no"},
        lambda q, a: {"prompt": q, "completion": a, "label": len(a) % 2 == 0},
        lambda q, a: [
            {"role": "user", "content": [{"type": "text", "text": q}]},
            {"role": "assistant", "content": "wrong", "loss": False},
            {"role": "user", "content": 7},
            {"role": "assistant", "content": a},
        ],
        lambda q, a: {
            "functions": [{"name": "tide", "parameters": {}}],
            "messages": [
                {"role": "user", "content": q},
                {"role": "assistant", "content": "", "function_call": call},
                {"role": "observation", "content": "high"},
                {"role": "assistant", "content": a},
            ],
        },
    ]
    return [spellings[n % 8](f"q{n}", text) for n, text in enumerate(texts("a", 400))]


def spelled_ids():
    def spell(n, ids):
        mask = {"completion_mask": [int(at >= len(ids) // 2) for at in range(2 * len(ids))]}
        return {"input_ids": ids * 2} | (mask if n % 2 else {"seq_lengths": [len(ids)] * 2})

    return [spell(n, ids) for n, ids in enumerate(id_lists(400, 30))]


def chats_with_tools():
    """Plain turns, reasoning and calls, with arguments as an object and as a string."""
    port = {"type": "string", "description": "Où <exactly>"}
    parameters = {"type": "object", "properties": {"port": port}, "required": ["port"]}
    tool = {"name": "tide", "description": "Tells it", "parameters": parameters}

    def record(n, text):
        question = {"role": "user", "content": f"q{n}"}
        answer = {"role": "assistant", "content": f"{text} end"}
        arguments = {"port": "Brest", "days": n}
        function = {"name": "tide", "arguments": json.dumps(arguments) if n % 2 else arguments}
        call = {"id": "call00001", "type": "function", "function": function}
        calling = {"role": "assistant", "content": None if n % 4 < 2 else "", "tool_calls": [call]}
        result = {"role": "tool", "name": "tide", "tool_call_id": "call00001", "content": "high"}
        thinking = answer | {"reasoning_content": "so it is"}
        return [
            {"messages": [{"role": "system", "content": "Be brief."}, question, answer]},
            {"messages": [question, answer | {"weight": 0}, question, answer]},
            {"messages": [question, thinking, question, thinking], "enable_thinking": n % 2 == 0},
            {"prompt": [question, answer, question], "completion": [answer]},
            {
                "messages": [question, calling, result, answer],
                "tools": [{"type": "function", "function": tool}],
            },
        ][n % 5]

    return [record(n, text) for n, text in enumerate(sentences(80))]


def tokenizer_with_bos():
    """The files of a tokenizer that adds a BOS, as Llama's does. Each byte is its own id."""
    special = ["<s>", "</s>", *" ".join(TEMPLATES.values()).split()]
    vocab = {
        token: id for id, token in enumerate([*(f"<0x{n:02X}>" for n in range(256)), *special])
    }
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    pieces = [
        {"SpecialToken": {"id": "<s>", "type_id": 0}},
        {"Sequence": {"id": "A", "type_id": 0}},
    ]
    definition = {
        "version": "1.0",
        "added_tokens": [
            {"id": vocab[it], "content": it, "special": True} | flags for it in special
        ],
        "post_processor": {
            "type": "TemplateProcessing",
            "single": pieces,
            "pair": [*pieces, {"Sequence": {"id": "B", "type_id": 0}}],
            "special_tokens": {"<s>": {"id": "<s>", "ids": [256], "tokens": ["<s>"]}},
        },
        "decoder": {"type": "ByteFallback"},
        "model": {"type": "BPE", "vocab": vocab, "merges": [], "byte_fallback": True},
    }
    return {
        "with-bos/tokenizer.json": json.dumps(definition).encode(),
        "with-bos/tokenizer_config.json": b'{"bos_token": "<s>", "eos_token": "</s>"}',
    }


def files_for_tokenizers():
    """Some texts spell the special tokens that a tokenizer adds."""
    starts, ends = (
        ["", "<s>", "", "[CLS]", " <s>"],
        ["", "</s>", "<|endoftext|>", "[SEP]", "", " ", ""],
    )
    marked = [starts[n % 5] + text + ends[n % 7] for n, text in enumerate(sentences(300))]
    templates = Path(importlib.util.find_spec("trl").origin).with_name("chat_templates")
    return {
        "marked.jsonl": jsonl({"text": text} for text in marked),
        "marked-answers.jsonl": jsonl(
            {"prompt": it[:15], "completion": it[15:] + "."} for it in marked
        ),
        "tools.jsonl": jsonl(chats_with_tools()),
        **tokenizer_with_bos(),
        **{f"trl/{it}.jinja": (templates / f"{it}.jinja").read_bytes() for it in TEMPLATES},
    }


def files_to_prepare():
    chats = conversations(texts("", 90, 5))
    return {
        "raw/text.jsonl": jsonl({"text": text} for text in sentences(150)),
        **{f"raw/chats/{n}.jsonl": jsonl({"messages": it} for it in chats[n::3]) for n in range(3)},
    }


def stored_zstd(record, size):
    """A zstd file of `size` bytes: one short record that is not compressed, and then no text."""
    text = jsonl([record]).rjust(120)
    block = (len(text) << 3 | 1).to_bytes(3, "little")
    frame = struct.pack("<IBB", 0xFD2FB528, 0x20, len(text)) + block + text
    room = size - len(frame) - 8
    return frame + struct.pack("<II", 0x184D2A50, room) + bytes(room)


def padded_parquet(size):
    data = (stream_v1.FIXTURE / "data/groups.parquet").read_bytes()
    footer = len(data) - 8 - int.from_bytes(data[-8:-4], "little")
    return data[:footer] + bytes(size - len(data)) + data[footer:]


def files_at_limits():
    # So many lanes of one slice have lags that tie. The start opens the file in the middle.
    lanes = [{"text": f"lane {n}"} for n in range(1000)]
    lanes[500] = {"messages": conversations(["middle"])[0]}
    return {
        **{f"lanes/{n:03}.jsonl.zst": stored_zstd(it, 140) for n, it in enumerate(lanes)},
        # Beside this file, a single lane has slices of the greatest size.
        "heavy.jsonl.zst": stored_zstd({"input_ids": [1, 2, 3]}, 3 << 20),
        # Lines start at the last byte of each block. In edges.txt they start at the first.
        "limits/edges-less-1.txt": "".join(f"{n:<63}\n" for n in range(9000)).encode()[1:],
        "strands/kept.parquet": padded_parquet((64 << 10) - 1),
        "strands/shuffled.parquet": padded_parquet(64 << 10),
    }


def write_longest_arrow_header(path):
    """The last batch has a header of exactly 64 MiB, most of which is a hole in the file."""
    data, size = (FIXTURE / "data/arrow/a.arrow").read_bytes(), 64 << 20
    start = data.rindex(b"\xff" * 4, 0, -8) + 4
    end = start + 4 + int.from_bytes(data[start : start + 4], "little")
    with path.open("wb") as file:
        file.write(data[:start] + struct.pack("<I", size) + data[start + 4 : end])
        file.seek(start + 4 + size)
        file.write(data[end:])


def generated_files():
    documents, few = id_lists(3000, 200), id_lists(300, 40, first=5000)
    starting_with_eos = np.concatenate([[EOS, *ids] for ids in few]).astype("<u2")
    llm_c_header = struct.pack("<3i", 20240520, 1, len(starting_with_eos)).ljust(1024, b"\0")
    return {
        "tables/a.csv": table(reviews(1200), ","),
        "tables/b.csv": table(reviews(300), ";"),
        "tables/c.tsv": table(reviews(700), "\t"),
        "reviews.jsonl": jsonl(reviews(900)),
        "flat/narrow.bin": flat(documents, "<u2"),
        "flat/wide.bin": flat(documents[:1500], "<u4"),
        "flat/llm-c.bin": llm_c_header + starting_with_eos.tobytes(),
        "flat/trove.ds": flat(few, "<u2"),
        "flat/trove.ds.index": np.cumsum([len(ids) + 1 for ids in few], dtype="<u8").tobytes(),
        "spelled-chats.jsonl": jsonl(spelled_chats()),
        "spelled-ids.jsonl": jsonl(spelled_ids()),
        "books.jsonl": jsonl({"text": f"{n} " + "book " * (900 + 130 * n)} for n in range(12)),
        **files_for_tokenizers(),
        **files_to_prepare(),
        **files_at_limits(),
    }


def lay_out(folder):
    """Puts the files of both versions into `folder`."""
    shutil.copytree(FIXTURE / "data", stream_v1.lay_out(folder), dirs_exist_ok=True)
    for name, data in generated_files().items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)
        # A prepared folder remembers the times of its input.
        os.utime(folder / name, (0, 0))
    write_longest_arrow_header(folder / "longest-header.arrow")
    return folder
