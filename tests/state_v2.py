"""The data and the jobs of fixtures/state-v2.

The cases were recorded with exactly these, so what is here must never change.
"""

from stream_v1 import id_lists, jsonl, megatron, records, size_of, texts

JOB = {"tokenizer": "builtin", "seq_len": 128, "shuffle_tokens": 5000, "seed": 5, "repeat": True}
LISTED = [f"many/{n}.jsonl" for n in range(300)]
STEERED = {"exclude": ["web/1.jsonl", 2**40, 2**62], "keep": "(text | length) % 4 / 3"}


def mixture(**weights):
    paths = {name: LISTED if name == "many" else name for name in weights}
    return JOB | {"data": [{"path": paths[it], "name": it, "weight": weights[it]} for it in paths]}


# Each has its settings, and the batches before its state. A replan goes on from the case before it.
CASES = {
    "one-source": (JOB | {"data": "web"}, 30),
    "only-source-removed": (mixture(books=1, many=3) | {"replan": True}, 20),
    "long-list-removed": (mixture(web=9, books=1) | {"replan": True, "packing": "concat"}, 7),
    "inside-a-step": (JOB | {"data": "web", "global_batch_size": 24}, 10),
    "many-large-files": (JOB | {"data": "large"}, 3),
    "megatron": (JOB | {"data": "stored", "tokenizer": None}, 9),
    "stream-version-1": (JOB | {"data": "web", "stream_version": 1}, 30),
    "short-epochs": (mixture(web=9, books=1) | {"epoch_tokens": 9000}, 900),
    "longer-epochs": (mixture(web=7, books=3) | {"epoch_tokens": 20_000}, 900),
    "exclude-and-keep": (mixture(web=7, books=3) | STEERED, 25),
    "exclude-and-keep-lifted": (mixture(web=7, books=3) | {"replan": True}, 20),
}


def lay_out(folder):
    books = [f"{n}" + "b" * (400 + size_of(n, 500 if n % 7 else 9000)) for n in range(400)]
    large = jsonl(records("large", 270))
    files = {
        **{f"web/{n}.jsonl": jsonl(records(str(n), 600)) for n in range(3)},
        **{path: jsonl({"text": it} for it in texts(path, 3)) for path in LISTED},
        **{f"large/{n}.jsonl": jsonl([{"text": str(n)}]) + large for n in range(300)},
        **megatron("stored/a", id_lists(2500, 40), "<u2", 8),
        "books/a.jsonl": jsonl({"text": text} for text in books),
    }
    for name, data in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)
    return folder
