"""Documents' ids as in docs/internals/stream.md, by the reference library of their hash."""

import itertools
import struct

import reference
import support
import xxhash


def of_bytes(data):
    return xxhash.xxh3_64_intdigest(data) >> 1 | 1 << 32


def of_text(text):
    return of_bytes(text.encode())


def of_tokens(tokens):
    return of_bytes(struct.pack(f"<{len(tokens)}q", *tokens))


def of_stored(path, number):
    data = path.read_bytes()
    file = of_bytes(data[:4096] + data[-4096:] + struct.pack("<Q", len(data)))
    return of_tokens([file, number])


def is_kept(found, chance, seed=0, epoch=0, number=0):
    """Whether `keep` lets the document with this id come in the pass of that number."""
    return reference.Generator(seed, 10, epoch, number, found).next() >> 11 < chance * 2**53


FIELDS = ["input_ids", "cu_seqlens", "attention_mask", "document_ids"]


def segments_of(batch):
    """The id and the tokens of each segment that is not padding."""
    tokens, mask = batch["input_ids"].ravel().tolist(), batch["attention_mask"].ravel().tolist()
    bounds = itertools.pairwise(batch["cu_seqlens"].tolist())
    for found, (start, end) in zip(batch["document_ids"].tolist(), bounds, strict=True):
        assert (found != 0) == (start < end and mask[start] == 1)
        if found:
            yield found, tokens[start:end]


def read(data, **settings):
    """The ids of an epoch's documents, in file order unless `settings` shuffle."""
    job = {"data": data, "tokenizer": "builtin", "seq_len": 512, "micro_batch_size": 64}
    job |= {"packing": "pad", "shuffle": False, "fields": FIELDS}
    with support.open_loader(job, **settings) as loader:
        return [found for batch in loader for found, _ in segments_of(batch)]
