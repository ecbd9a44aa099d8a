"""A schedule in `global_batch_size`, and `skip_steps` under every kind of step."""

import itertools
import json
import random

import pytest
import support
from support import open_loader, read_rows, rows_of

import batchring

RAMP = [[0, 6], [3, 12], [4, 6], [7, 18]]


@pytest.fixture
def job(numbered):
    lengths = support.random_lengths(0, 150, 30)
    return numbered(lengths, shuffle_tokens=300, micro_batch_size=1, global_batch_size=RAMP)[0]


def size_of(step, ramp=RAMP):
    return [rows for start, rows in ramp if start <= step][-1]


def steps_of(batches):
    groups = itertools.groupby(batches, lambda batch: batch.step)
    return {step: [row for batch in group for row in rows_of(batch)] for step, group in groups}


def stream_of(job, count):
    with open_loader(job, global_batch_size=None) as loader:
        return [rows_of(batch)[0] for batch in itertools.islice(loader, count)]


@pytest.mark.parametrize("seed", range(4))
def test_each_step_has_its_rows_through_resumes_skips_and_world_sizes(job, seed):
    rng = random.Random(seed)
    job |= {"repeat": True}
    ramp = [[step, 6 * rng.randint(1, 4)] for step in [0, *sorted(rng.sample(range(1, 25), 6))]]
    ends = [0, *itertools.accumulate(size_of(step, ramp) for step in range(60))]
    rows, state, step = stream_of(job, ends[-1]), None, 0
    for _ in range(8):
        world, micro = rng.choice([(1, 1), (1, 3), (2, 1), (2, 3), (3, 2)])
        sizes = {"world_size": world, "micro_batch_size": micro, "global_batch_size": ramp}
        ranks = [open_loader(job | sizes, rank=rank, state=state) for rank in range(world)]
        skipped = rng.choice([0, 0, 1, 4])
        step += skipped
        for loader in ranks:
            loader.skip_steps(skipped)
        for _ in range(rng.randint(0, 3)):
            count = size_of(step, ramp) // (world * micro)
            batches = [next(loader) for loader in ranks for _ in range(count)]
            places = [(step, at, at == count - 1) for at in range(count)] * world
            assert [(it.step, it.micro_step, it.ends_step) for it in batches] == places
            assert sorted(steps_of(batches)[step]) == sorted(rows[ends[step] : ends[step + 1]])
            assert {it.step_targets for it in batches} == {sum(it.num_targets for it in batches)}
            step += 1
        state = ranks[0].state_dict()
        for loader in ranks:
            assert loader.state_dict() == state
            loader.close()
    assert state["epoch"] > 0 or state["row"] > 50, "the ramp should have crossed an epoch's end"


def test_a_state_inside_a_step_needs_that_steps_size_alone(job):
    with open_loader(job) as loader:
        loader.skip_steps(3)
        next(loader)
        state, rest = loader.state_dict(), [support.digest(next(loader)) for _ in range(11)]
    with open_loader(job, global_batch_size=12, state=state) as loader:
        assert [support.digest(next(loader)) for _ in range(11)] == rest
    with pytest.raises(batchring.StateError, match="global_batch_size 12"):
        open_loader(job, global_batch_size=[[0, 6], [4, 12]], state=state)


@pytest.mark.parametrize("tail", ["pad", "drop"])
def test_later_epochs_keep_the_last_size_and_all_are_counted(job, tail):
    with open_loader(job, tail=tail) as loader:
        for epoch, size in enumerate([size_of, lambda _: 18]):
            counted = loader.count_steps(), len(loader)
            batches = list(loader)
            sizes = [len(list(it)) for _, it in itertools.groupby(batches, lambda it: it.step)]
            assert sizes == [size(step) for step in range(len(sizes))] and len(sizes) > 7
            assert counted == (len(sizes), len(batches)) and batches[0].epoch == epoch
        loader.set_epoch(1)
        loader.skip_steps(2)
        assert support.digest(next(loader)) == support.digest(batches[36])

    with open_loader(job) as loader:
        loader.skip_steps(5)
        state = loader.state_dict()
    with open_loader(job, seq_len=32, state=state, replan=True) as loader:
        counted = loader.count_steps(), len(loader)
        rest = list(loader)
        assert counted == (rest[-1].step + 1, sum(map(size_of, range(5))) + len(rest))


def test_a_ramp_that_outlasts_the_first_epoch_does_not_start_again_or_jump(job):
    with open_loader(job, global_batch_size=[[0, 6], [100, 12]]) as loader:
        rows = [row for batch in loader for row in rows_of(batch)]
        assert rows == read_rows(job, global_batch_size=None)[0]
        with pytest.raises(batchring.SettingsError, match=r"at step 100, .* Set repeat"):
            next(loader)
        state = loader.state_dict()
    assert state["epoch"] == 1

    long = {"global_batch_size": [[0, 6], [100, 12]]}
    with open_loader(job, **long, state=state) as resumed, open_loader(job, **long) as moved:
        moved.set_epoch(1)
        for loader in resumed, moved:
            with pytest.raises(batchring.SettingsError, match=r"at step 100, .* Set repeat"):
                next(loader)
    with open_loader(job, global_batch_size=6, state=state) as loader:
        assert next(loader).epoch == 1


def test_a_ramp_that_has_ended_is_known_to_have_in_later_epochs(job):
    with open_loader(job) as loader, open_loader(job) as other:
        loader.skip_steps(7)
        loader.set_epoch(2)
        next(loader)
        state, batch = loader.state_dict(), support.digest(next(loader))
        other.set_epoch(2)
        other.load_state_dict(state)
        assert other.state_dict() == state and support.digest(next(other)) == batch
    with open_loader(job, state=state) as loader:
        assert support.digest(next(loader)) == batch
    longer = open_loader(job, global_batch_size=[[0, 6], [50, 18]], state=state)
    with longer, pytest.raises(batchring.SettingsError, match="at step 50, but the run made 7"):
        next(longer)


def test_ranks_compare_the_ramp_by_its_meaning(job):
    def check(ramp):
        ranks = [
            open_loader(job, rank=rank, world_size=2, global_batch_size=it)
            for rank, it in enumerate([RAMP, ramp])
        ]
        others = []
        ranks[1].check_ranks(lambda terms: others.append(terms) or [])
        ranks[0].check_ranks(lambda terms: [terms, *others])

    check(((0, 6), (1, 6), (3.0, 12), (4, 6), (7, 18), (1e9, 18)))
    with pytest.raises(
        batchring.SettingsError, match=r"global_batch_size was \[\[0,6\],\[3,12\]\]"
    ):
        check(RAMP[:2])


def test_the_commands_find_and_count_steps_under_a_ramp(job, tmp_path):
    with open_loader(job) as loader:
        steps = steps_of(loader)
    flags = ["--tokenizer", job["tokenizer"], "--seq-len", 16, "--shuffle-tokens", 300]
    flags += ["--global-batch-size", json.dumps(RAMP)]
    support.cli("inspect", job["data"], *flags, "--html", tmp_path / "page.html")
    report = json.loads(support.cli("inspect", job["data"], *flags, "--json").stdout)
    assert (report["global_batch_size"], report["packings"][0]["steps"]) == (RAMP, len(steps))
    flags += ["--micro-batch-size", 1, "--step", 8, "--json"]
    rows = json.loads(support.cli("preview", job["data"], *flags).stdout)["rows"]
    shown = [row["input_ids"][: 16 - row["padding"]] for row in rows]
    assert shown == [list(itertools.chain(*row)) for row in steps[8]]


@pytest.mark.parametrize(
    ("ramp", "said"),
    [
        ([], "or a schedule such as"),
        ([0, 4], r"each item of global_batch_size must be \[step, rows\].*not 0"),
        ([[0, 0]], r"not \[0,0\]"),
        ([[0, 4], [-1, 8]], r"not \[-1,8\]"),
        ([[0, 4], [2.5, 8]], r"not \[2.5,8\]"),
        ([[1, 4]], "starts at step 1"),
        ([[0, 4], [9, 8], [9, 16]], "step 9 after step 9"),
        ([[0, 4], [9, 7], [20, 8]], "global_batch_size 7 must be a multiple"),
        ([[step, 2] for step in range(5000)], "the limit is 4096"),
    ],
)
def test_a_wrong_schedule_is_refused(job, ramp, said):
    with pytest.raises(batchring.SettingsError, match=said):
        open_loader(job, micro_batch_size=2, global_batch_size=ramp)


@pytest.mark.parametrize("settings", [{"repeat": True}, {"tail": "pad"}, {"tail": "drop"}])
def test_skipped_steps_of_tokens_end_where_read_ones_do(job, settings):
    job |= {"packing": "pad", "global_batch_size": None, "global_batch_tokens": 70, **settings}
    with open_loader(job, rank=1, world_size=2) as loader:
        states, firsts = [loader.state_dict()], []
        for batch in itertools.islice(loader, 250):
            firsts += [support.digest(batch)] * (batch.micro_step == 0)
            states += [loader.state_dict()] * batch.ends_step
        rng, last = random.Random(0), len(states) - 1
        for _ in range(10):
            start, end = sorted(rng.sample(range(last), 2))
            loader.load_state_dict(states[start])
            if rng.random() < 0.5:
                assert not next(loader).ends_step
            before = loader.stats()["skipped_steps"]
            loader.skip_steps(end - start)
            assert loader.state_dict() == states[end]
            assert support.digest(next(loader)) == firsts[end]
            assert loader.stats()["skipped_steps"] == before + end - start

        with pytest.raises(batchring.SettingsError, match="absurd"):
            loader.skip_steps(2**63)
        if "tail" in settings:
            loader.skip_steps(10**9)
            assert loader.state_dict() == states[last] and list(loader) == []
            assert next(loader).epoch == 1
        else:
            assert states[last]["epoch"] > 0
