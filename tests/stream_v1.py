"""The data of fixtures/stream-v1, and the digest of rows that its cases hold.

The cases were recorded with exactly these bytes, so what is here must never change.
"""

import functools
import hashlib
import itertools
import json
import shutil
import struct

import numpy as np
import support

FIXTURE = support.FIXTURES / "stream-v1"
READER = {"micro_batch_size": 8, "fields": ["input_ids", "labels", "position_ids"], "tail": "pad"}
WORDS = ["tide", "Bread", "naïve", "河", "it's", "1987", "over", " the", "…", "\n", "sails", "🙂"]


def size_of(number, longest):
    """From 1 to `longest`, in no simple order."""
    return 1 + (number * 2654435761 >> 7) % longest


def texts(name, count, longest=40):
    return [f"{name}.{n} {'ab' * size_of(n, longest)}" for n in range(count)]


def sentences(count):
    def sentence(n):
        return " ".join(WORDS[size_of(n * 31 + k, len(WORDS)) - 1] for k in range(size_of(n, 30)))

    return [f"{n}: {sentence(n)}" for n in range(count)]


def id_lists(count, longest, first=0):
    return [[first + n] * size_of(n, longest) for n in range(count)]


def conversations(contents):
    roles = ["user", "assistant", "user", "assistant"]
    return [
        [{"role": role, "content": f"{at}{content}"} for at, role in enumerate(roles[: 2 + n % 3])]
        for n, content in enumerate(contents)
    ]


def records(name, kib):
    """About that much JSON, mostly in a field that is not read: many blocks, and few tokens."""
    documents = enumerate(texts(name, kib // 2))
    return [{"text": text, "filler": "-" * (2000 - n % 2)} for n, text in documents]


def jsonl(values):
    return "".join(json.dumps(value) + "\n" for value in values).encode()


def megatron(prefix, documents, dtype, code):
    lengths = np.array([len(ids) for ids in documents], "<i4")
    offsets = (np.cumsum(lengths, dtype="<i8") - lengths) * np.dtype(dtype).itemsize
    header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, code, len(lengths), len(lengths) + 1)
    tables = [lengths, offsets.astype("<i8"), np.arange(len(lengths) + 1, dtype="<i8")]
    return {
        f"{prefix}.idx": header + b"".join(table.tobytes() for table in tables),
        f"{prefix}.bin": np.concatenate(documents).astype(dtype).tobytes(),
    }


def padded(archive, size):
    """A committed archive, made larger with bytes that hold no text. Its size sets its pace."""
    data = (FIXTURE / "data" / archive).read_bytes()
    room = size - len(data)
    if archive.endswith(".gz"):
        return data + bytes(room)
    return data + struct.pack("<II", 0x184D2A50, room - 8) + bytes(room - 8)


def generated_files():
    """Those that need no library, by their paths."""
    chats, prose = conversations(sentences(150)), sentences(600)
    groups = (FIXTURE / "data/groups.parquet").read_bytes()
    return {
        "plain/a.jsonl": jsonl(records("a", 2000)),
        "plain/b.jsonl": jsonl(records("b", 700)),
        "plain/c.jsonl": jsonl(records("c", 30)),
        "paced/a.jsonl.gz": padded("gzip/0.jsonl.gz", 3 << 16),
        "paced/b.jsonl.gz": padded("gzip/1.jsonl.gz", 7 << 16),
        "paced/c.jsonl.zst": padded("zstd/0.jsonl.zst", (1 << 16) + 1),
        "paced/d.jsonl.zst": padded("zstd/1.jsonl.zst", 300_000),
        "json/array.json": json.dumps(records("array", 900)).encode(),
        "json/small.json": json.dumps(records("small", 200)).encode(),
        "json/pretty.json": "".join(json.dumps(it, indent=1) for it in records("p", 600)).encode(),
        "json/wide.jsonl": jsonl(records("wide", 400)).decode().encode("utf-16-le"),
        "lines.txt": "\n".join(texts("line", 40_000, 12)).encode(),
        "paragraphs.txt": "\n\n".join(texts("one\ntwo", 5000, 100)).encode(),
        **{f"whole/{n}.txt": text.encode() for n, text in enumerate(prose[:300])},
        "tiny.ids": "".join(f"{n % 50021}\n" for n in range(1_150_000)).encode(),
        **megatron("megatron/a", id_lists(2500, 40), "<u2", 8),
        **megatron("megatron/b", id_lists(1100, 90, first=70_000), "<i4", 4),
        **megatron("megatron/c", id_lists(300, 9, first=3000), "<u2", 8),
        **{f"sources/{n}.parquet": groups for n in range(130)},
        "few.jsonl": jsonl({"text": text} for text in texts("few", 5, 9)),
        **{f"even/{n}.ids": jsonl([100 * n + k] * 3 for k in range(50)) for n in range(4)},
        "prose.jsonl": jsonl({"text": text, "meta": {"title": text[:20]}} for text in prose),
        "chats.jsonl": jsonl({"messages": chat} for chat in chats),
        "dialogs.jsonl": jsonl({"dialog": chat} for chat in chats),
        "answers.jsonl": jsonl({"q": text[:15], "a": text[15:] + "."} for text in prose),
    }


def files_at_limits():
    """Records that lie just within a limit of the reader, beside others that lie just past it."""

    def chat(**fields):
        question = {"role": "user", "content": "q", **fields}
        return json.dumps({"messages": [question, {"role": "assistant", "content": "a"}]}) + "\n"

    def nested(depth):
        return functools.reduce(lambda inner, _: [inner], range(depth), 0)

    def unclosed(depth):
        return '{"text": "deep", "x": ' + "[" * depth + '{"a": 1 {"text": "inside"}' + "]" * depth

    prose = jsonl({"text": text} for text in texts("after", 200)).decode()
    lines = ("x" * 1023 + "\r") * 1024
    longest_render = (1 << 20) + 16 * len(chat(spaces=1_000_000).strip()) - len("qa")
    files = {
        "numbers.txt": "7 8\n" * 1024 + "x\n9 9\n",
        "not-numbers.txt": ("7 8\n" * 1024)[:-1] + "x\n9 9\n",
        "returns.txt": lines + "\nlast",
        "not-returns.txt": lines[:-1] + "\nlast",
        "edges.txt": "".join(f"{n:<62}\n\n" for n in range(14_000)),
        "array.json": " " * ((16 << 20) + 4095) + '[{"text": "a"}]\n' + prose,
        "not-array.json": " " * ((16 << 20) + 4096) + '[{"text": "a"}]\n' + prose,
        "chat.jsonl": "\n" * 999 + chat() + prose,
        "not-chat.jsonl": "\n" * 1000 + chat() + prose,
        **{f"deep/{n}.json": f"[\n{unclosed(n)}}},\n{prose}]" for n in range(1020, 1026)},
        "renders.jsonl": "".join(
            [chat(value=nested(depth)) for depth in range(115, 123)]
            + [chat(spaces=longest_render + more) for more in (0, 1)]
            # The template's fuel lasts for 2790 rounds.
            + [chat(rounds=rounds) for rounds in (2770, 2810)]
            + [chat(indent=100)] * 20
        ),
    }
    return {f"limits/{name}": text.encode() for name, text in files.items()}


def lay_out(folder):
    """Puts the committed files and the generated ones into `folder`."""
    shutil.copytree(FIXTURE / "data", folder, dirs_exist_ok=True)
    for name, data in (generated_files() | files_at_limits()).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)
    return folder


def digest_of_next(loader, count):
    """Of the next `count` batches, which may lie in several epochs."""
    batches = itertools.chain.from_iterable(itertools.repeat(loader, count + 1))
    hashed = hashlib.sha256()
    for batch in itertools.islice(batches, count):
        hashed.update(struct.pack("<Q", batch.epoch))
        for field in READER["fields"]:
            hashed.update(batch[field].astype("<i4").tobytes())
    return hashed.hexdigest()[:32]
