"""Steps are dealt to ranks without a row lost, doubled or left waiting."""

import itertools
import json
import random

import numpy as np
import pytest
import support
from support import IGNORED, open_loader, read_digests, read_rows, rows_of


@pytest.fixture
def job(numbered):
    return numbered(support.random_lengths(0, 150, 30), shuffle_tokens=300)[0]


def read_world(job, world_size, **settings):
    """For each step of an epoch: each rank's batches."""

    def steps(rank):
        batches = open_loader(job, rank=rank, world_size=world_size, **settings)
        return [list(step) for _, step in itertools.groupby(batches, lambda batch: batch.step)]

    return list(zip(*map(steps, range(world_size)), strict=True))


def rows_in(step):
    return [row for batches in step for batch in batches for row in rows_of(batch)]


def cost(batches):
    return sum(len(segment) ** 2 for row in rows_in([batches]) for segment in row)


@pytest.mark.parametrize("seed", range(12))
def test_a_step_has_the_same_rows_however_it_is_dealt(job, seed):
    rng = random.Random(seed)
    world, micro, accumulate = rng.randint(1, 5), rng.randint(1, 3), rng.randint(1, 3)
    size, tail = world * micro * accumulate, rng.choice(["pad", "drop"])
    settings = {"micro_batch_size": micro, "global_batch_size": size, "tail": tail}
    steps = read_world(job, world, **settings, balance=rng.random() < 0.7)

    rows = read_rows(job)[0]
    assert len(steps) == (len(rows) + (size - 1) * (tail == "pad")) // size
    for number, step in enumerate(steps):
        assert sorted(rows_in(step)) == sorted(rows[number * size : (number + 1) * size])
        targets = sum((batch["labels"] != IGNORED).sum() for it in step for batch in it)
        places = [(number, at, at == accumulate - 1, targets) for at in range(accumulate)]
        for batches in step:
            assert [(b.step, b.micro_step, b.ends_step, b.step_targets) for b in batches] == places
            assert all(b["attention_mask"][: b.num_rows].any(1).all() for b in batches)


@pytest.mark.parametrize(("tail", "rows"), [("pad", [2, 2, 2, 1]), ("drop", [2, 2, 2])])
def test_seven_rows_on_two_ranks_end_together(numbered, tail, rows):
    job, _ = numbered([16] * 7, micro_batch_size=1, tail=tail)
    steps = read_world(job, 2)
    assert [left.num_rows + right.num_rows for [left], [right] in steps] == rows
    if tail == "pad":
        [filler] = [batch for [batch] in steps[-1] if batch.num_rows == 0]
        assert (filler["labels"] == IGNORED).all() and filler.step_targets == 15


def test_without_balance_batches_go_round_the_ranks_in_stream_order(job):
    steps = read_world(job, 3, global_batch_size=12, balance=False)
    in_turn = [rows_in(zip(*step, strict=True)) for step in steps]
    assert list(itertools.chain(*in_turn)) == read_rows(job)[0]


def test_balance_evens_ranks_and_micro_batches(numbered):
    rng = random.Random(0)
    lengths = [2 + int(rng.random() ** 3 * 62) for _ in range(640)]
    job, _ = numbered(lengths, seq_len=64, packing="pad", micro_batch_size=8, global_batch_size=128)

    def excess(balance):
        steps = read_world(job, 4, balance=balance)
        costs = np.array([[[cost([batch]) for batch in rank] for rank in step] for step in steps])
        ranks = costs.sum(2)
        return (ranks.max(1) / ranks.mean(1)).mean(), (costs.max(2) / costs.mean(2)).mean()

    (ranks, batches), (ranks_in_order, batches_in_order) = excess(True), excess(False)
    assert ranks < 1.01 < 1.2 < ranks_in_order and batches < 1.1 < 1.4 < batches_in_order


@pytest.mark.parametrize("tail", ["pad", "drop"])
@pytest.mark.parametrize("world", [1, 3])
def test_a_step_can_have_a_budget_of_tokens(job, world, tail):
    job |= {"packing": "pad", "tail": tail}
    expected, current = [], []
    for row in read_rows(job, tail="pad")[0]:
        current.append(row)
        if sum(len(segment) for [segment] in current) >= 70:
            expected, current = [*expected, current], []
    expected += [current] if tail == "pad" else []

    steps = read_world(job, world, global_batch_tokens=70)
    assert current and [sorted(rows_in(step)) for step in steps] == list(map(sorted, expected))
    for step, rows in zip(steps, expected, strict=True):
        ends = [False] * ((len(rows) - 1) // (2 * world)) + [True]
        assert all([batch.ends_step for batch in batches] == ends for batches in step)

    loader = open_loader(job, rank=0, world_size=world, global_batch_tokens=70)
    assert (loader.count_steps(), len(loader)) == (len(steps), sum(len(it[0]) for it in steps))


def test_twins_and_separate_daemons_get_the_same_bytes(job):
    place = {"rank": 1, "world_size": 3, "global_batch_size": 12}
    loaders = [open_loader(job, **place, workers=workers) for workers in (1, 1, 7)]
    twin, other_twin, elsewhere = (loader.stats()["daemon_pid"] for loader in loaders)
    assert twin == other_twin != elsewhere
    for batches in zip(*loaders, strict=True):
        assert len({support.digest(batch) for batch in batches}) == 1


@pytest.mark.parametrize(("cp_size", "alignment"), [(2, None), (4, None), (2, 4)])
def test_context_parallel_ranks_get_zigzag_shares_of_the_whole(job, cp_size, alignment):
    fields = [name for name in support.ALL_FIELDS if name != "labels"]
    job |= {"fields": fields, "alignment": alignment, "packing": "pad", "overlap": 3}
    shares = [open_loader(job, cp_rank=rank, cp_size=cp_size) for rank in range(cp_size)]
    for whole, *parts in zip(open_loader(job), *shares, strict=True):
        for rank, part in enumerate(parts):
            for name, array in whole.items():
                if name != "cu_seqlens":
                    chunks = np.split(array, 2 * cp_size, axis=1)
                    array = np.hstack([chunks[rank], chunks[-1 - rank]])
                np.testing.assert_array_equal(part[name], array, strict=True)
            assert part.num_targets == part["loss_mask"].sum()
            assert part.step_targets == whole.step_targets
        assert sum(part.num_tokens for part in parts) == whole.num_tokens


def test_ranks_that_start_at_once_share_one_daemon_and_one_reading(tmp_path):
    file = tmp_path / "data.jsonl"
    texts = support.write_prose(file, 0, documents=4000, longest=2000)
    job = {"data": file, "tokenizer": "builtin", "seq_len": 2048, "micro_batch_size": 1}
    code = """
    import multiprocessing, psutil

    def rank(number):
        barrier.wait()
        loader = support.open_loader(job, rank=number, world_size=64, shuffle_tokens=500_000)
        barrier.wait()
        tokens = 0
        for batch in loader:
            tokens += batch.num_tokens
            barrier.wait()
        daemon = support.daemon_of(loader)
        return daemon.pid, tokens, daemon.io_counters().read_chars

    barrier = multiprocessing.Barrier(64, timeout=120)
    with multiprocessing.get_context("fork").Pool(64) as pool:
        print(json.dumps(pool.map(rank, range(64), chunksize=1)))
    """
    done = support.run(*support.python_command(code, job))
    daemons, tokens, bytes_read = zip(*json.loads(done.stdout), strict=True)
    assert len(set(daemons)) == 1 and sum(tokens) == sum(len(text) + 1 for text in texts)
    # The next epoch's start is read ahead.
    assert max(bytes_read) < 2.2 * file.stat().st_size


def test_a_late_rank_gets_the_files_that_the_run_began_with(job):
    job |= {"data": job["data"].parent, "world_size": 2}
    expected = read_digests(job, rank=1)
    with open_loader(job, rank=0) as early:
        list(early)
        support.write_numbered(job["data"] / "added.jsonl", [9] * 5)
        with open_loader(job, rank=1) as late:
            assert late.stats()["daemon_pid"] == early.stats()["daemon_pid"]
            assert [support.digest(batch) for batch in late] == expected
