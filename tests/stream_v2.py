"""The data of fixtures/stream-v2: that of version 1, and the kinds that came with version 2.

The cases were recorded with exactly these bytes, so what is here must never change.
"""

import json
import shutil
import struct

import numpy as np
import stream_v1
import support
from stream_v1 import id_lists, jsonl, sentences, texts

FIXTURE = support.FIXTURES / "stream-v2"
EOS = 50256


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
    }


def lay_out(folder):
    """Puts the files of both versions into `folder`."""
    shutil.copytree(FIXTURE / "data", stream_v1.lay_out(folder), dirs_exist_ok=True)
    for name, data in generated_files().items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)
    return folder
