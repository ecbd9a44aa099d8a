"""`chunk_text`."""

import itertools

import numpy as np
import pytest
import torch

from batchring import SettingsError
from batchring.compat import chunk_text


def plain_chunks(ids, size, overlap=0):
    starts = range(0, max(len(ids) - overlap, min(len(ids), 1)), size - overlap)
    return [ids[start : start + size] for start in starts]


def test_chunks_of_every_small_size():
    for count, size in itertools.product(range(14), range(1, 6)):
        for overlap in range(size):
            ids = list(range(count))
            kept = plain_chunks(ids, size, overlap)
            assert chunk_text(ids, size, overlap=overlap) == kept
            padded = chunk_text(ids, size, overlap=overlap, remainder="pad", pad_id=-1)
            assert padded == [chunk + [-1] * (size - len(chunk)) for chunk in kept]
            whole = chunk_text(ids, size, overlap=overlap, remainder="drop")
            assert whole == [chunk for chunk in kept if len(chunk) == size]


@pytest.mark.parametrize("form", [range, np.arange, torch.arange])
def test_by_default_nothing_is_lost_and_chunks_are_plain_lists(form):
    chunks = chunk_text(form(1025))
    assert chunks == [list(range(512)), list(range(512, 1024)), [1024]]
    assert type(chunks[0][0]) is int


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"chunk_size": 0}, "chunk_size must be a whole number from 1"),
        ({"chunk_size": 4, "overlap": 4}, "overlap must be a whole number from 0 to 3"),
        ({"overlap": -1}, "overlap must be"),
        ({"remainder": "cut"}, "remainder must be one of"),
        ({"remainder": "pad"}, "pad_id"),
        ({"token_ids": "some text"}, "token_ids must be a 1-D array"),
        ({"token_ids": [[1, 2]]}, "token_ids must be a 1-D array"),
    ],
)
def test_impossible_settings_are_refused(arguments, message):
    with pytest.raises(SettingsError, match=message):
        chunk_text(**{"token_ids": [1, 2]} | arguments)
