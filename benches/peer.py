"""The loader to beat: NumPy and fastokens, tuned by hand, in the trainer's process.

It indexes the lines, shuffles them all, tokenizes 512 documents a call on every core, and cuts
the concatenated ids into batches with whole-array operations.
"""

import mmap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import fastokens
import numpy as np
import orjson
import torch
from common import EOS, ROWS, SEQ_LEN

DOCUMENTS_A_CALL = 512


def batches(corpus: Path, tokenizer_json: str) -> Iterator[dict[str, Any]]:
    with corpus.open("rb") as file:
        data = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)
    bounds = [0]
    while bounds[-1] < len(data):
        bounds.append(data.find(b"\n", bounds[-1]) + 1 or len(data))
    order = np.random.default_rng(0).permutation(len(bounds) - 1).tolist()
    tokenizer = fastokens.Tokenizer.from_file(tokenizer_json)

    pending: Any = np.empty(0, np.uint32)
    for first in range(0, len(order), DOCUMENTS_A_CALL):
        lines = order[first : first + DOCUMENTS_A_CALL]
        texts = [orjson.loads(data[bounds[line] : bounds[line + 1]])["text"] for line in lines]
        flat, offsets = tokenizer.encode_batch_flat(texts)
        ends = np.frombuffer(offsets, np.int64)[1:]
        pending = np.concatenate([pending, np.insert(np.frombuffer(flat, np.uint32), ends, EOS)])
        usable = pending.size - pending.size % (ROWS * SEQ_LEN)
        if usable:
            for ids, labels, positions in zip(*expand(pending[:usable]), strict=True):
                yield {"input_ids": ids, "labels": labels, "position_ids": positions}
            pending = pending[usable:]


def expand(tokens: Any) -> Any:
    """Ids, labels and positions as one tensor of [3, batches, rows, tokens]."""
    fields = np.empty((3, tokens.size), np.int64)
    ids, labels, positions = fields
    starts = np.union1d(np.arange(0, tokens.size, SEQ_LEN), np.flatnonzero(tokens[:-1] == EOS) + 1)
    ids[:] = labels[:] = tokens
    labels[starts] = -100
    # A running sum of ones, set back to zero at each start.
    positions.fill(1)
    positions[starts] = 1 - np.diff(starts, prepend=-1)
    np.cumsum(positions, out=positions)
    return torch.from_numpy(fields).view(3, -1, ROWS, SEQ_LEN)
