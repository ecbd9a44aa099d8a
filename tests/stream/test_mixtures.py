"""Weights are shares of tokens."""

import itertools
import random
from collections import Counter

import numpy as np
import pytest
import reference
import support
from support import open_loader, read_rows, write_jsonl

import batchring

JOB = {"tokenizer": "builtin", "seq_len": 512, "micro_batch_size": 16, "eos": "none"}


def lettered(folder, letter, lengths, weight):
    """A source in which every token is one letter."""
    path = write_jsonl(folder / f"{letter}.jsonl", (letter * length for length in lengths))
    return {"path": path, "weight": weight}


def shares(batches, letters):
    counts = sum(np.bincount(batch["input_ids"].ravel(), minlength=257) for batch in batches)
    tokens = counts[[ord(letter) for letter in letters]]
    return tokens / tokens.sum()


@pytest.mark.parametrize("seed", range(8))
def test_a_mixture_equals_the_reference(tmp_path, numbered, seed):
    rng = random.Random(seed)
    weights, data, sources = rng.choice([(1, 1), (1, 2, 5), (3, 1)]), [], []
    settings = {"seq_len": 16, "seed": seed, "epoch_tokens": 900, "shuffle_tokens": 200}
    settings |= rng.choice([{}, {"packing": "concat"}, {"packing": "crop"}, {"overflow": "drop"}])
    for index, weight in enumerate(weights):
        lengths = [2, *support.random_lengths(rng.random(), rng.randint(1, 40), 30)]
        job, documents = numbered(lengths, f"{index}.jsonl", first=3 + 2000 * index, **settings)
        data.append({"path": job["data"], "weight": weight})
        sources.append([documents])
    stream = reference.Stream(sources, weights=weights, **settings)
    with open_loader(job, data=data) as loader:
        for epoch in range(2):
            rows = [row for batch in loader for row in support.rows_of(batch)]
            assert rows == [[ids for ids, _ in row] for row in stream.rows(epoch)]


def test_three_documents_hold_their_share_beside_a_large_source(tmp_path):
    data = [
        lettered(tmp_path, "a", [5, 90, 2000], 0.3),
        lettered(tmp_path, "b", support.random_lengths(0, 20_000, 400), 0.7),
    ]
    with open_loader(JOB, data=data, epoch_tokens=2_000_000) as loader:
        assert shares(loader, "ab") == pytest.approx([0.3, 0.7], rel=0.01)
        small, large = loader.stats()["sources"]
    assert (small["path"], large["passes"]) == (str(tmp_path / "a.jsonl"), 0)
    assert small["passes"] == pytest.approx(600_000 / 2095, abs=2)
    assert (small["share"], large["share"]) == pytest.approx((0.3, 0.7), rel=0.01)


def test_a_thousandth_holds_in_an_endless_stream(tmp_path):
    lengths = support.random_lengths(0, 3000, 100)
    data = [lettered(tmp_path, "a", lengths, 0.001), lettered(tmp_path, "b", lengths, 0.999)]
    loader = open_loader(JOB, data=data, repeat=True, shuffle_tokens=50_000, fields=["input_ids"])
    assert shares(itertools.islice(loader, 2500), "ab") == pytest.approx([0.001, 0.999], rel=0.01)


def test_shares_count_what_is_kept(tmp_path):
    data = [lettered(tmp_path, "a", [10_000] * 9, 1), lettered(tmp_path, "b", [20] * 9, 1)]
    loader = open_loader(JOB, data=data, epoch_tokens=200_000, overflow="truncate")
    assert shares(loader, "ab") == pytest.approx([0.5, 0.5], rel=0.01)


def test_each_source_gives_all_its_documents_before_any_again(tmp_path):
    texts = support.write_prose(tmp_path / "a.jsonl", 0, documents=3000)
    data = [{"path": tmp_path / "a.jsonl", "weight": 3}, lettered(tmp_path, "z", [50], 1)]
    rows, _ = read_rows(JOB, data=data, epoch_tokens=2_000_000)
    seen = Counter(bytes(segment).decode() for row in rows for segment in row)
    assert {seen[text] for text in texts} == {2, 3}


def test_500_sources_in_bounded_memory_and_descriptors(tmp_path, numbers):
    rng, data = random.Random(0), []
    for id in range(100, 600):
        texts = [f"{id} " * rng.randint(1, 12) for _ in range(20)]
        path = write_jsonl(tmp_path / f"{id}.jsonl", texts)
        data.append({"path": path, "weight": 1 + id % 3})
    job = JOB | {"data": data, "tokenizer": numbers, "epoch_tokens": 2_000_000, "workers": 2}
    counts, descriptors = np.zeros(600), []
    with open_loader(job, shuffle_tokens=100_000) as loader:
        daemon = support.daemon_of(loader)
        for batch in loader:
            counts += np.bincount(batch["input_ids"].ravel(), minlength=600)
            descriptors.append(daemon.num_fds())
        assert max(descriptors) < 16 and daemon.memory_info().rss < 100e6
        reported = [source["tokens"] for source in loader.stats()["sources"]]
    weights = np.array([entry["weight"] for entry in data])
    assert counts[100:] / counts[100:].sum() == pytest.approx(weights / weights.sum(), rel=0.01)
    assert reported == counts[100:].tolist()


def test_an_empty_source_is_an_error_and_not_a_hang(tmp_path):
    data = [lettered(tmp_path, "a", [5], 1), lettered(tmp_path, "b", [0], 1)]
    with pytest.raises(batchring.DataError, match=r"b\.jsonl gives no tokens"):
        read_rows(JOB, data=data, repeat=True)
