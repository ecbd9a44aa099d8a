"""A source of long documents keeps to its weight, however often shares are counted anew."""

import itertools

import numpy as np
import pytest
import support

import batchring


@pytest.fixture(params=["equal", "a few huge"])
def job(request, tmp_path):
    lengths = [20_000] * 60 if request.param == "equal" else ([100] * 99 + [40_000]) * 30
    web = support.write_jsonl(tmp_path / "web.jsonl", ["w" * 199] * 9000)
    books = support.write_jsonl(tmp_path / "books.jsonl", ["b" * it for it in lengths])
    data = [{"path": web, "weight": 0.95}, {"path": books, "weight": 0.05}]
    reader = {"micro_batch_size": 16, "fields": ["source_ids", "input_ids"], "timeout_s": 120}
    return {"data": data, "tokenizer": "builtin", "seq_len": 512, "repeat": True} | reader


def count(loader, batches):
    sources = [batch["source_ids"].ravel() for batch in itertools.islice(loader, batches)]
    return np.bincount(np.concatenate(sources) + 1, minlength=3)[1:]


def test_under_short_epochs(job):
    with batchring.Loader(**job, epoch_tokens=40_000) as loader:
        tokens = count(loader, 2000)
    assert tokens[1] / tokens.sum() == pytest.approx(0.05, abs=0.015)


def test_under_a_replan_every_few_steps(job):
    tokens, sizes = 0, [{"shuffle_tokens": 30_000 + it} for it in (0, 1)]
    with batchring.Loader(**job, **sizes[0]) as one, batchring.Loader(**job, **sizes[1]) as other:
        for _ in range(150):
            tokens += count(one, 4)
            other.load_state_dict(one.state_dict(), replan=True)
            one, other = other, one
    assert tokens[1] / tokens.sum() == pytest.approx(0.05, abs=0.02)


def test_under_a_replan_before_every_epoch(job):
    job |= {"epoch_tokens": 40_000, "repeat": False}
    tokens, sizes = 0, [{"shuffle_tokens": 90_000 + it} for it in (0, 1)]
    with batchring.Loader(**job, **sizes[0]) as one, batchring.Loader(**job, **sizes[1]) as other:
        for _ in range(200):
            tokens += count(one, None)
            other.load_state_dict(one.state_dict(), replan=True)
            one, other = other, one
    assert tokens[1] / tokens.sum() == pytest.approx(0.05, abs=0.02)


def test_waiting_keeps_the_stream_a_function_of_the_position(job):
    job |= {"epoch_tokens": 200_000, "shuffle_tokens": 9000, "repeat": False}
    with batchring.Loader(**job) as loader, batchring.Loader(**job, workers=1) as other:
        batches = [(support.digest(it), loader.state_dict()) for _ in range(4) for it in loader]
        for (_, state), (expected, after) in itertools.pairwise(batches):
            if state["epoch"] == after["epoch"]:
                other.load_state_dict(state)
                assert support.digest(next(other)) == expected
        other.set_epoch(2)
        assert list(map(support.digest, other)) == [it for it, at in batches if at["epoch"] == 2]
