"""`batch.state` is what `state_dict()` gave right after that batch, whenever it is asked for."""

import itertools
import pickle
import random

import pytest
import support

import batchring

STEPS = [
    {"global_batch_size": 4},
    {"global_batch_tokens": 70, "rank": 1, "world_size": 2},
    {"global_batch_size": [[0, 2], [3, 4]]},
    # The ramp goes on through several epochs.
    {"global_batch_size": [[0, 2], [40, 4]], "repeat": True},
]


@pytest.fixture
def job(numbered):
    return numbered(support.random_lengths(0, 60, 20), shuffle_tokens=200)[0]


@pytest.mark.parametrize("steps", STEPS)
def test_it_equals_the_state_at_its_time_through_moves(job, steps):
    rng, seen = random.Random(0), []
    with batchring.Loader(**job, **steps) as loader:
        for number in range(200):
            if number > 100 and rng.random() < 0.1:
                moves = [("rewind",), ("skip_steps", 2), ("load_state_dict", rng.choice(seen)[1])]
                name, *arguments = rng.choice([*moves, ("reset",)])
                getattr(loader, name)(*arguments)
            if (batch := next(loader, None)) is not None:
                seen.append((batch, loader.state_dict()))
    assert len({(state["epoch"], state["window"]) for _, state in seen}) > 5
    assert [batch.state for batch, _ in seen] == [state for _, state in seen]


def test_it_follows_a_replan_and_a_new_daemon(job):
    with batchring.Loader(**job) as loader:
        state = next(itertools.islice(loader, 7, None)).state
    with batchring.Loader(**job | {"seq_len": 24}, slots=2) as loader:
        next(loader)
        loader.load_state_dict(state, replan=True)
        assert next(loader).state == loader.state_dict()
        support.kill(support.daemon_of(loader))
        with pytest.warns(RuntimeWarning, match="died"):
            assert all(batch.state == loader.state_dict() for batch in loader)


def test_a_trainer_that_reads_ahead_resumes_from_a_copy_of_its_batch(job):
    with batchring.Loader(**job) as loader:
        batches = list(loader)
    trained = pickle.loads(pickle.dumps(batches[4]))
    assert support.read_digests(job, fields=None, state=trained.state) == [
        support.digest(batch) for batch in batches[5:]
    ]
