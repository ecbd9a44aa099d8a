"""Order, packing and fields: the daemon's batches are those that the manual specifies."""

import itertools
import random
from collections import Counter

import numpy as np
import pytest
import reference
import support
from support import EOS, IGNORED, open_loader, read_digests, read_rows, read_segments

import batchring

PACKINGS = ["best-fit", "concat", "pad", "crop"]


def random_settings(rng):
    seq_len, packing = rng.choice([1, 2, 8, 12, 24, 64]), rng.choice(PACKINGS)
    overflow = "split" if packing == "crop" else rng.choice(["split", "split", "truncate", "drop"])
    overlaps = overflow == "split" and packing != "crop" and rng.random() < 0.5
    return {
        "seq_len": max(seq_len, 2) if overflow == "drop" else seq_len,
        "packing": packing,
        "overflow": overflow,
        "overlap": rng.randrange(seq_len) if overlaps else 0,
        "shuffle": rng.random() < 0.8,
        "seed": rng.getrandbits(64),
        "shuffle_tokens": rng.choice([1, 40, 300, 2**24]),
    }


def ids_only(rows):
    return [[ids for ids, _ in row] for row in rows]


@pytest.mark.parametrize("seed", range(60))
def test_every_field_equals_the_reference(numbered, seed):
    rng = random.Random(seed)
    settings, size = random_settings(rng), rng.randint(1, 5)
    lengths = [2, *support.random_lengths(seed, rng.randint(0, 60), rng.choice([6, 30, 100]))]
    alignment = rng.choice([None, *(n for n in (1, 2, 4) if settings["seq_len"] % n == 0)])
    job, documents = numbered(lengths, **settings, micro_batch_size=size, alignment=alignment)
    stream = reference.Stream([[documents]], **settings)

    with open_loader(job) as loader:
        for epoch in range(2):
            rows = list(stream.rows(epoch))
            steps = [rows[first : first + size] for first in range(0, len(rows), size)]
            for step, (real, batch) in enumerate(zip(steps, loader, strict=True)):
                tokens = [sum(len(ids) for ids, _ in row) for row in real]
                width = -(-max(tokens) // alignment) * alignment if alignment else job["seq_len"]
                expected = reference.fields(real + [[]] * (size - len(real)), width)
                assert {name: array.tolist() for name, array in batch.items()} == expected
                assert (batch.epoch, batch.step, batch.micro_step) == (epoch, step, 0)
                assert (batch.num_rows, batch.num_tokens) == (len(real), sum(tokens))
                assert batch.num_targets == batch.step_targets == np.sum(expected["loss_mask"])
                assert batch.max_seqlen == np.diff(expected["cu_seqlens"]).max()


@pytest.mark.parametrize("seed", range(30))
def test_the_counts_account_for_every_token(numbered, seed):
    rng = random.Random(-seed)
    lengths = [2, *support.random_lengths(seed, 50, 70)]
    job, documents = numbered(lengths, **random_settings(rng), tail=rng.choice(["pad", "drop"]))
    rows, stats = read_rows(job, micro_batch_size=3)
    read, delivered = stats["read"], [id for row in rows for segment in row for id in segment]

    assert (read["documents"], read["tokens"]) == (len(documents), sum(lengths))
    assert (stats["rows"], stats["tokens"]) == (len(rows), len(delivered))
    lost = sum(read[f"{cause}_tokens"] for cause in ("truncated", "cropped", "dropped", "tail"))
    assert read["tokens"] + read["repeated_tokens"] == stats["tokens"] + lost
    assert stats["tokens"] + stats["padding_tokens"] == stats["batches"] * 3 * job["seq_len"]
    if not lost and not job["overlap"]:
        assert Counter(delivered) == Counter(itertools.chain(*documents))


@pytest.mark.parametrize("packing", PACKINGS)
def test_many_blocks_and_windows_for_any_number_of_workers(tmp_path, packing):
    files = [tmp_path / name for name in ("a.jsonl", "a/b.jsonl", "b.jsonl")]
    blocks = []
    for seed, file in enumerate(files):
        texts = support.write_prose(file, seed, documents=700, longest=1500)
        blocks += reference.blocks_of(file, support.builtin_ids(texts))
    settings = {"seq_len": 1024, "packing": packing, "seed": 5, "shuffle_tokens": 100_000}
    job = {"data": tmp_path, "tokenizer": "builtin", "micro_batch_size": 16, **settings}

    assert len(blocks) > 6
    assert read_rows(job)[0] == ids_only(reference.Stream([blocks], **settings).rows(0))
    one, two, seven = (read_digests(job, workers=workers) for workers in (1, 2, 7))
    assert one == two == seven


def test_the_example_in_the_manual(numbered):
    job, ([a, b, c], [d, e]) = numbered([3, 2], seq_len=6, micro_batch_size=1, shuffle=False)
    [batch] = open_loader(job)
    X = IGNORED
    assert {name: (str(array.dtype), array.tolist()) for name, array in batch.items()} == {
        "input_ids": ("int64", [[a, b, c, d, e, support.PAD]]),
        "labels": ("int64", [[X, b, c, X, e, X]]),
        "position_ids": ("int64", [[0, 1, 2, 0, 1, 0]]),
        "cu_seqlens": ("int32", [0, 3, 5, 6]),
        "shift_labels": ("int64", [[b, c, X, e, X, X]]),
        "loss_mask": ("float32", [[1, 1, 0, 1, 0, 0]]),
        "attention_mask": ("int64", [[1, 1, 1, 1, 1, 0]]),
        "segment_ids": ("int32", [[0, 0, 0, 1, 1, 2]]),
    }
    [batch] = batchring.Loader(**job)
    assert list(batch) == ["input_ids", "labels", "position_ids", "cu_seqlens"]


def test_padding_with_eos_changes_only_the_padding(numbered):
    job, _ = numbered(support.random_lengths(0, 30, 20))
    for usual, batch in zip(open_loader(job), open_loader(job, pad_id=EOS), strict=True):
        assert (
            batch["input_ids"] == np.where(batch["attention_mask"], usual["input_ids"], EOS)
        ).all()
        assert all((batch[name] == usual[name]).all() for name in batch if name != "input_ids")


def test_best_fit_cuts_no_document_that_fits(numbered):
    job, documents = numbered(support.random_lengths(1, 500, 16))
    rows, stats = read_rows(job)
    assert sorted(itertools.chain(*rows)) == documents
    assert stats["fill"] > 0.97 and stats["read"]["split_documents"] == 0


def test_unshuffled_concat_is_the_file_with_one_padded_row(numbered):
    lengths = support.random_lengths(2, 200, 40)
    job, documents = numbered(lengths, packing="concat", shuffle=False, shuffle_tokens=50)
    rows = [list(itertools.chain(*row)) for row in read_rows(job)[0]]
    assert list(itertools.chain(*rows)) == list(itertools.chain(*documents))
    assert {len(row) for row in rows[:-1]} == {16}


def test_overlap_trains_each_token_once(numbered):
    job, [document] = numbered([100], packing="pad", overlap=5)
    labels = np.concatenate([batch["labels"].ravel() for batch in open_loader(job)])
    assert sorted(labels[labels != IGNORED]) == sorted(document[1:])


def test_crops_reach_every_start_over_the_epochs(numbered):
    job, [document] = numbered([20], packing="crop", micro_batch_size=1)
    with open_loader(job) as loader:
        crops = {tuple(batch["input_ids"][0].tolist()) for _ in range(80) for batch in loader}
    assert crops == {tuple(document[start : start + 16]) for start in range(5)}


def test_each_epoch_and_each_seed_has_its_own_order(numbered):
    job, documents = numbered([8] * 100, packing="pad")
    with open_loader(job) as loader:
        orders = [[row[0] for it in loader for row in support.rows_of(it)] for _ in range(2)]
    orders += [read_segments(job, seed=1), read_segments(job, shuffle=False)]
    assert all(sorted(order) == documents for order in orders)
    assert len({str(order) for order in orders}) == 4 and orders[-1] == documents


def test_repeat_crosses_epochs_without_filler(numbered):
    job, _ = numbered([8] * 7, packing="pad", micro_batch_size=3)
    with open_loader(job) as loader:
        rows = [row for _ in range(3) for batch in loader for row in support.rows_of(batch)]
    batches = list(itertools.islice(open_loader(job, repeat=True), 7))
    assert [row for batch in batches for row in support.rows_of(batch)] == rows
    assert [(it.epoch, it.step) for it in batches] == [(step * 3 // 7, step) for step in range(7)]


def test_a_loop_after_a_break_goes_on(numbered):
    job, _ = numbered([16] * 10)
    with open_loader(job) as loader:
        first = [support.digest(batch) for batch in itertools.islice(loader, 2)]
        assert first + [support.digest(batch) for batch in loader] == read_digests(job)


@pytest.mark.parametrize(("tail", "batches"), [("pad", 1), ("drop", 0)])
def test_data_smaller_than_a_batch(numbered, tail, batches):
    job, _ = numbered([3], seq_len=2048, micro_batch_size=8, tail=tail)
    with open_loader(job) as loader:
        for _ in range(2):
            assert [(it.num_rows, it.num_tokens) for it in loader] == [(1, 3)] * batches
        assert loader.stats()["read"]["tail_tokens"] == 6 * (1 - batches)
