"""One corpus in every format, and what the tests of remote data ask of any of them."""

import gzip
import json
import random

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import support
import zstandard

JOB = {"tokenizer": "builtin", "seq_len": 2048, "micro_batch_size": 32, "shuffle_tokens": 200_000}
# These show every token, boundary and loss span. The other fields are made of the same.
JOB |= {"fields": ["input_ids", "labels", "cu_seqlens"]}
FORMATS = ["jsonl", "zst", "gz", "parquet", "json", "txt", "csv", "arrow", "chats"]
FORMATS += ["prepared", "npy", "ds"]
END = 256
CHAT_TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token }}{% endfor %}"


def texts(seed, count, length=900):
    rng = random.Random(seed)
    return [rng.randbytes(rng.randint(1, length)).hex() for _ in range(count)]


def jsonl(documents):
    return "".join(json.dumps({"text": text}) + "\n" for text in documents).encode()


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)
    return path


def write_datatrove(path, documents):
    ids = np.concatenate(documents).astype("uint16")
    write(path, ids.tobytes())
    np.cumsum(list(map(len, documents)), dtype="uint64").tofile(f"{path}.index")
    (ids % 7 > 0).tofile(f"{path}.loss")


def write_all(folder):
    """A folder for each of FORMATS, with files of several blocks in subfolders."""
    for number, name in enumerate(["a/0", "a/b c+d", "e/f/2"]):
        documents = texts(number, 700)
        lines = write(folder / f"jsonl/{name}.jsonl", jsonl(documents)).read_bytes()
        write(folder / f"zst/{name}.jsonl.zst", zstandard.compress(lines))
        write(folder / f"gz/{name}.json.gz", gzip.compress(lines, 1))
        write(folder / f"json/{name}.json", json.dumps([{"text": it} for it in documents]).encode())
        write(folder / f"txt/{name}.txt", documents[0].encode())
        table = pa.table({"other": texts(9, 700, 3000), "text": documents, "more": documents})
        pq.write_table(table, write(folder / f"parquet/{name}.parquet", b""), row_group_size=150)
        pyarrow.csv.write_csv(table.select(["text"]), write(folder / f"csv/{name}.csv", b""))
        with pa.ipc.new_stream(write(folder / f"arrow/{name}.arrow", b""), table.schema) as writer:
            writer.write_table(table.slice(0, 300), max_chunksize=100)
        ids = [[*it.encode(), END] for it in documents[:200]]
        np.save(write(folder / f"npy/{name}.npy", b""), np.concatenate(ids).astype("uint16"))
        write_datatrove(folder / f"ds/{name}.ds", ids[:20])
        turns = [[("user", it[:50]), ("assistant", it[50:300])] for it in documents[:200]]
        chats = [[{"role": role, "content": text} for role, text in it] for it in turns]
        pq.write_table(pa.table({"messages": chats}), write(folder / f"chats/{name}.parquet", b""))
    write(folder / "jsonl/.hidden/x.jsonl", b"not data")
    write(folder / "jsonl/README.md", b"Not data either.")
    long = write(folder / "long.jsonl", jsonl(texts(3, 60, 5000)))
    support.cli("prepare", long, "--tokenizer=builtin", "--out", folder / "prepared")
    long.unlink()


def settings_for(format):
    if format == "chats":
        return {"chat_template": CHAT_TEMPLATE, "train_on": "all", "ignore_fields": "answer"}
    return {"tokenizer": None} if format == "prepared" else {}


def read(data, **settings):
    """The fingerprint and each batch's digest, and the loader's stats."""
    with support.open_loader(JOB | {"data": data}, **settings) as loader:
        digests = [support.digest(batch) for batch in loader]
        return [loader.stats()["fingerprint"], *digests], loader.stats()


def stream(data, **settings):
    return read(data, **settings)[0]


def final_traffic(loader):
    """What `status` shows of the network once the daemon has read ahead as far as it will.

    Before that, the figures depend on whether the daemon or its reader is the quicker.
    """
    daemon, shown = support.daemon_of(loader), []

    def is_final():
        if not support.is_asleep(daemon):
            return False
        daemons = json.loads(support.cli("status", "--json").stdout)["daemons"]
        shown.append(next(it["network"] for it in daemons if it["pid"] == daemon.pid))
        return shown[-2:-1] == shown[-1:]

    support.wait_until(is_final)
    return shown[-1]
