"""Writes documents in each format, with libraries that share no code with batchring."""

import gzip
import itertools
import json
import random
import struct

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import support
import zstandard

import batchring

MEGATRON_TYPES = {"u1": 1, "i1": 2, "<i2": 3, "<i4": 4, "<i8": 5, "<f8": 6, "<u2": 8}


def prose(seed, count, longest=400):
    """Distinct one-line documents."""
    rng = random.Random(seed)
    return [f"{seed}.{n} é{rng.randbytes(rng.randrange(longest // 2)).hex()}" for n in range(count)]


def jsonl(texts, **options):
    return "".join(json.dumps({"text": text}, **options) + "\n" for text in texts).encode()


def array(texts, **options):
    return json.dumps([{"text": text} for text in texts], **options).encode()


def gz(data):
    return gzip.compress(data, 1, mtime=0)


def zst(data):
    return zstandard.ZstdCompressor(1, write_checksum=True).compress(data)


def parquet(columns, **options):
    sink = pa.BufferOutputStream()
    pq.write_table(pa.table(columns), sink, **options)
    return sink.getvalue().to_pybytes()


def id_lines(documents):
    return "".join(" ".join(map(str, ids)) + "\n" for ids in documents).encode()


def megatron_index(lengths, boundaries, dtype):
    offsets = (np.cumsum(lengths, dtype="<i8") - lengths) * np.dtype(dtype).itemsize
    header = struct.pack("<QBQQ", 1, MEGATRON_TYPES[dtype], len(lengths), len(boundaries))
    tables = [np.array(lengths, "<i4"), offsets.astype("<i8"), np.array(boundaries, "<i8")]
    return b"".join([b"MMIDIDX\0\0", header, *(table.tobytes() for table in tables)])


def write_megatron(prefix, documents, dtype="<u2", sequences_a_document=1):
    pieces = [np.array_split(np.array(ids, dtype), sequences_a_document) for ids in documents]
    sequences = list(itertools.chain.from_iterable(pieces))
    boundaries = range(0, len(sequences) + 1, sequences_a_document)
    index = megatron_index([len(ids) for ids in sequences], boundaries, dtype)
    save(prefix.with_name(f"{prefix.name}.idx"), index)
    return save(prefix.with_name(f"{prefix.name}.bin"), b"".join(s.tobytes() for s in sequences))


def read_megatron(prefix):
    """The documents of a pair with one sequence each, with every field of the index checked."""
    index = prefix.with_suffix(".idx").read_bytes()
    _, code, count, _ = struct.unpack_from("<QBQQ", index, 9)
    dtype = next(name for name, known in MEGATRON_TYPES.items() if known == code)
    lengths = np.frombuffer(index, "<i4", count, 34)
    assert index == megatron_index(lengths, range(count + 1), dtype)
    tokens = np.fromfile(prefix.with_suffix(".bin"), dtype)
    assert tokens.size == lengths.sum()
    return [ids.tolist() for ids in np.split(tokens, np.cumsum(lengths))[:-1]]


def save(path, data):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data)
    return path


def read(data, **settings):
    """The documents in file order, and the counts of what was read."""
    job = {"tokenizer": "builtin", "seq_len": 512, "micro_batch_size": 64, "data": data}
    rows, stats = support.read_rows(job | {"packing": "pad", "shuffle": False}, **settings)
    return [segment for row in rows for segment in row], stats["read"]


def read_texts(data, **settings):
    documents, counts = read(data, **settings)
    assert all(ids[-1] == support.BUILTIN_EOS for ids in documents)
    return [bytes(ids[:-1]).decode() for ids in documents], counts


def error_of(data, kind=batchring.DataError, **settings):
    try:
        read(data, **settings)
    except kind as error:
        return str(error)
    raise AssertionError("it was read without an error")
