"""Weights of 0, weights that follow a schedule, and the sources' names."""

import itertools
import json

import numpy as np
import pytest
import saving
import support

import batchring

JOB = {"seq_len": 1000, "micro_batch_size": 10, "fields": ["source_ids"], "timeout_s": 120}


@pytest.fixture(scope="module")
def paths(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sources")
    documents = [[1] * length for length in support.random_lengths(0, 400, 3000)]
    return [saving.write_megatron(folder / name, documents) for name in "abc"]


def mix(paths, *weights):
    return [{"path": path, "weight": it} for path, it in zip(paths, weights, strict=False)]


def sources_of(loader, tokens):
    """The source of each of the next tokens, over any number of epochs."""
    found, count = [], 0
    for batch in itertools.chain.from_iterable(itertools.repeat(loader)):
        found.append(batch["source_ids"][batch["source_ids"] >= 0])
        if (count := count + len(found[-1])) >= tokens:
            return np.concatenate(found)


def shares(sources, start, end):
    return pytest.approx(np.bincount(sources[start:end], minlength=3) / (end - start), abs=0.02)


@pytest.mark.parametrize("shuffle_tokens", [20_000, 1 << 24])
@pytest.mark.parametrize("epochs", [{"repeat": True}, {"epoch_tokens": 700_000}])
def test_shares_follow_a_schedule_within_two_points(paths, shuffle_tokens, epochs):
    data = mix(paths, [[0, 9], [1.5e6, 2]], [[0, 1], [1.5e6, 8], [3e6, 0]], [[0, 0], [3e6, 6]])
    with batchring.Loader(data, **JOB, **epochs, shuffle_tokens=shuffle_tokens) as loader:
        sources = sources_of(loader, 4_000_000)
    assert shares(sources, 0, 1_500_000) == [0.9, 0.1, 0]
    assert shares(sources, 1_500_000, 2_500_000) == [0.2, 0.8, 0]
    assert shares(sources, 3_000_000, 4_000_000) == [0.25, 0, 0.75]
    assert 2 not in sources[:2_980_000] and 1 not in sources[3_020_000:]


def test_shares_follow_a_replan_within_two_points(paths):
    with batchring.Loader(mix(paths, 99, 1), **JOB, repeat=True, shuffle_tokens=4e6) as loader:
        sources_of(loader, 2_000_000)
        state = loader.state_dict()
    with batchring.Loader(mix(paths, 2, 5, 3), **JOB, repeat=True, shuffle_tokens=4e6) as loader:
        loader.load_state_dict(state, replan=True)
        assert shares(sources_of(loader, 1_000_000), 0, 1_000_000) == [0.2, 0.5, 0.3]


def test_a_resume_at_any_step_of_a_schedule_gives_the_same_batches(paths):
    data = mix(paths, [[0, 9], [25_000, 0], [60_000, 1]], 1, [[0, 0], [26_000, 4]])
    job = JOB | {"data": data, "epoch_tokens": 45_000, "repeat": True, "shuffle_tokens": 15_000}
    with batchring.Loader(**job) as loader, batchring.Loader(**job) as resumed:
        states, digests = zip(
            *((loader.state_dict(), support.digest(next(loader))) for _ in range(12)), strict=True
        )
        for at, state in enumerate(states):
            resumed.load_state_dict(state)
            assert tuple(support.digest(next(resumed)) for _ in digests[at:]) == digests[at:]


@pytest.mark.parametrize(
    ("weights", "said"),
    [
        ([[[0, 1], [9, 2], [5, 3]], 1], "5 tokens after 9: sort"),
        ([[[0, 1], [0, 2]], 1], "0 tokens after 0"),
        ([[[0, 1], [-5, 2]], 1], "neither below 0"),
        ([[[0, -1]], 1], "neither below 0"),
        ([[[0, 1], [0.5, 2]], 1], "whole number"),
        ([[[5, 1]], 1], "starts at 5 tokens"),
        ([[], 1], "a schedule such as"),
        ([-1, 1], "a number from 0"),
        ([0, 0], "every weight is 0 from 0"),
        ([[[0, 1], [1e9, 0]], 0], "every weight is 0 from 1000000000"),
    ],
)
def test_a_bad_schedule_is_refused_before_any_file_is_read(weights, said):
    with pytest.raises(batchring.SettingsError, match=said):
        batchring.Loader(mix(["missing", "absent"], *weights), **JOB, repeat=True)


@pytest.mark.parametrize(
    ("names", "weight", "said"),
    [("aa", 1, 'two entries have the name "a"'), ("ab", None, "one source")],
)
def test_names_that_cannot_be_told_apart_are_refused(paths, names, weight, said):
    data = [it | {"name": name} for it, name in zip(mix(paths, weight, weight), names, strict=True)]
    with pytest.raises(batchring.SettingsError, match=said):
        batchring.Loader(data, **JOB, repeat=True)


def test_default_names_are_distinct(tmp_path):
    parts = ["en/train.ids", "de/train.ids", "more.ids", "more.ids", "last.ids"]
    files = [saving.save(tmp_path / part, b"1 2 3\n") for part in parts]
    data = mix(files, 1, 1, 1, 1, 1)
    data[-1]["name"] = 'my "own"'
    with batchring.Loader(data, **JOB, epoch_tokens=1500) as loader:
        assert loader.sources == [*parts[:3], "more.ids#2", 'my "own"']
        list(loader)
        found = loader.stats()["sources"][0]
        assert (found["name"], found["tokens"], found["share"]) == (parts[0], 300, 0.2)

        daemons = json.loads(support.cli("status", "--json").stdout)["daemons"]
        (daemon,) = (it for it in daemons if it["pid"] == loader.stats()["daemon_pid"])
        assert [it["name"] for it in daemon["readers"][0]["sources"]] == loader.sources
        assert "de/train.ids" in support.cli("status").stdout
        metrics = support.cli("status", "--prometheus").stdout
        assert any(
            "source_tokens{" in it and r'name="my \"own\""' in it for it in metrics.split("\n")
        )
