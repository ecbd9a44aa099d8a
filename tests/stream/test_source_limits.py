"""`max_passes` and `max_tokens`: sources that stop, and streams that end."""

import itertools
import json
import random
from collections import Counter

import numpy as np
import psutil
import pytest
import reference
import support
from stream import plans
from support import open_loader, rows_of

import batchring

LONGEST = 50


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    """Small ones, in every kind of file."""
    folder, kinds = tmp_path_factory.mktemp("sources"), enumerate(plans.WRITERS)
    return [plans.Source(folder / kind, at, kind, documents=20 + 25 * at) for at, kind in kinds]


def times(count, source):
    return Counter(dict.fromkeys(source.tokens, count))


@pytest.mark.parametrize("seed", range(10))
def test_limited_sources_equal_the_reference(numbered, seed):
    rng = random.Random(seed)
    weights, data, blocks, limits = rng.choice([(1,), (1, 1), (1, 2, 5), (3, 1)]), [], [], []
    settings = {"seq_len": 16, "seed": seed, "shuffle_tokens": 200, "repeat": True}
    settings |= [{}, {"packing": "concat"}, {"packing": "crop"}, {"overflow": "drop"}][seed % 4]
    for index, weight in enumerate(weights):
        lengths = [2, *support.random_lengths(rng.random(), rng.randint(1, 40), 30)]
        job, documents = numbered(lengths, f"{index}.jsonl", first=3 + 2000 * index, **settings)
        both = [("max_passes", rng.randint(1, 3)), ("max_tokens", rng.randint(1, 900))]
        limits.append(dict(rng.sample(both, rng.randint(1, 2))))
        data.append({"path": job["data"], "weight": weight if weights[1:] else None, **limits[-1]})
        blocks.append([documents])
    stream = reference.Stream(blocks, weights=weights, limits=limits, **settings)
    with open_loader(job, data=data) as loader:
        rows = [row for batch in loader for row in rows_of(batch)]
    assert rows == [[ids for ids, _ in row] for row in stream.rows(0)]


@pytest.mark.parametrize(
    "end", ["repeat = true", "epoch_tokens = 1e6", "repeat = true\nepoch_tokens = 99"]
)
def test_one_loader_validates_a_mixture_again_and_again(sources, tmp_path, end):
    weights = ["5", "0.01", "[[0, 0], [1e9, 3]]", "1\nmax_passes = 2"]
    entries = [
        f'[[data]]\npath = "{it.path}"\nweight = {w}'
        for it, w in zip(sources, weights, strict=False)
    ]
    file = tmp_path / "job.toml"
    file.write_text("\n".join(["seq_len = 64", "holdout = 0.3", end, *entries]))
    settings = {"split": "validation", "micro_batch_size": 2, "workers": 1}
    settings |= {"fields": ["input_ids", "attention_mask", "source_ids"]}
    ranks = [
        batchring.Loader.from_job(file, **settings, max_passes=1, rank=rank, world_size=2)
        for rank in range(2)
    ]
    assert len({loader.stats()["daemon_pid"] for loader in ranks}) == 1
    tokens = []
    for loader in ranks:
        digests = []
        for batch in loader:
            digests.append(support.digest(batch))
            tokens += plans.tokens_of(batch)
            is_real = batch["attention_mask"] == 1
            assert (batch["source_ids"] == batch["input_ids"] // plans.IDS_A_SOURCE)[is_real].all()
        assert [source["passes"] for source in loader.stats()["sources"]] == [1] * 4
        assert list(map(support.digest, loader)) == digests
        assert (loader.count_steps(), len(loader)) == (len(digests),) * 2
        for _ in range(2):
            assert list(map(support.digest, itertools.islice(loader, len(loader)))) == digests

    data = [str(source.path) for source in sources[:4]]
    trained = plans.run({"data": data, "holdout": 0.3, "repeat": False})[0]
    assert Counter(tokens + trained) == sum((it.tokens for it in sources[:4]), Counter())
    with pytest.raises(batchring.SettingsError, match="max_passes would not apply"):
        batchring.Loader.from_job(file, **settings, max_passes=3)


def test_max_tokens_takes_a_fixed_sample_and_reads_little_else(tmp_path):
    path = tmp_path / "huge.jsonl"
    support.write_prose(path, 0, 2000)
    text = path.read_bytes()
    path.write_bytes(text * 100)
    job = {"data": path, "tokenizer": "builtin", "seq_len": 512, "max_tokens": 3000, "workers": 1}
    with open_loader(job, micro_batch_size=2) as loader:
        rows = [row for batch in loader for row in rows_of(batch)]
        assert 3000 <= loader.stats()["tokens"] < 3000 + 410
        daemon = psutil.Process(loader.stats()["daemon_pid"])
        assert daemon.io_counters().read_chars < 25 * len(text)
        assert [row for batch in loader for row in rows_of(batch)] == rows
    assert support.read_rows(job, micro_batch_size=5, repeat=True)[0] == rows


def test_a_source_stops_after_two_passes_and_the_others_share_its_part(sources):
    small, one, other = sources[:3]
    data = [small.entry(6) | {"max_passes": 2}, one.entry(1), other.entry(3)]
    with plans.open_rank({"data": data, "epoch_tokens": 1000}) as loader:
        tokens = plans.take(loader, 150)
        with pytest.raises(batchring.SettingsError, match="has no end"):
            loader.count_steps()
    assert small.among(tokens) == times(2, small)
    assert other.among(tokens).total() / one.among(tokens).total() == pytest.approx(3, rel=0.1)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_phase_starts_level_after_a_source_has_stopped_and_early_after_all_have(sources):
    weights = [1, [[0, 1], [8000, 1], [1e9, 0]], [[0, 0], [8000, 1], [1e9, 0]], [[0, 0], [1e9, 1]]]
    most = [500, 9500, 2000, 3000]
    data = [
        it.entry(w) | {"max_tokens": n} for it, w, n in zip(sources, weights, most, strict=False)
    ]
    for packing in ["best-fit", "concat"]:
        tokens = plans.run({"data": data, "packing": packing, "shuffle_tokens": 300})[0]
        drawn = np.array(tokens) // plans.IDS_A_SOURCE
        assert all(0 <= extra < LONGEST for extra in np.bincount(drawn) - most)
        assert set(drawn[2000:7900]) == {1} and set(drawn[-2900:]) == {3}
        # Only what completes a last row of "concat" comes before its phase.
        assert (drawn[:12_000] == 3).sum() < (16 if packing == "concat" else 1)
        assert (drawn[8100:10_000] == 2).mean() == pytest.approx(0.5, abs=0.1)


@pytest.mark.parametrize("tail", ["pad", "drop"])
def test_a_stream_that_has_ended_stays_so_until_a_replan_raises_its_limit(sources, tail):
    source = sources[1]
    job = {"data": str(source.path), "max_passes": 2, "tail": tail, "global_batch_size": 14}
    with plans.open_rank(job) as loader:
        tokens, state = plans.take(loader), loader.state_dict()
        assert next(loader, None) is next(loader, None) is None and loader.state_dict() == state
        dropped = loader.stats()["read"]["tail_tokens"]
        assert len(tokens) + dropped == 2 * source.tokens.total() and (dropped > 0) == (
            tail == "drop"
        )
        loader.reset()
        loader.skip_steps(10**6)
        assert plans.take(loader) == []
    assert plans.run(job, state, world_size=2, replan=False) == ([], state)
    assert plans.run(job | {"max_passes": 1}, state)[0] == []
    with pytest.raises(batchring.StateError, match=r"max_passes was 2 and is 3\. .*replan=True"):
        plans.run(job | {"max_passes": 3}, state, replan=False)
    more, last = plans.run(job | {"max_passes": 3, "tail": "pad"}, state)
    assert Counter(more) == source.tokens and last["step"] > state["step"]


def test_passes_are_exact_through_replans_at_every_step(sources):
    one, other = sources[:2]
    data = [one.entry(3) | {"max_passes": 2}, other.entry(1)]
    jobs = [{"data": data, "max_passes": 1, "repeat": False, "seq_len": 48 + at} for at in range(2)]
    jobs[1] |= {"packing": "concat", "data": data[::-1]}
    tokens, state = [], None
    for job in itertools.cycle(jobs):
        more, state = plans.run(job, state, steps=1)
        if not more:
            break
        tokens += more
    assert Counter(tokens) == times(2, one) + other.tokens


@pytest.mark.parametrize("steps", [0, 3])
def test_a_limit_that_a_replan_adds_counts_an_only_sources_earlier_epochs(sources, steps):
    one, other = sources[:2]
    with plans.open_rank({"data": str(one.path), "repeat": False}) as loader:
        tokens = plans.take(loader) + plans.take(loader) + plans.take(loader, steps)
        state = loader.state_dict()
    assert plans.run({"data": str(one.path), "max_passes": 2}, state)[0] == []
    more, state = plans.run({"data": [other.entry(1), one.entry(1)]}, state, steps=1)
    rest = plans.run({"data": [one.entry(1)], "max_passes": 4}, state)[0]
    assert one.among(tokens + more + rest) == times(4, one)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_limit_is_refused_where_earlier_epochs_were_not_counted(sources):
    one, other, idle, new = sources[:4]
    with plans.open_rank({"data": str(one.path), "repeat": False}) as loader:
        plans.take(loader)
        state = loader.state_dict()
    with pytest.raises(batchring.StateError, match=r"max_tokens cannot hold .* Give max_passes"):
        plans.run({"data": str(one.path), "max_tokens": 99}, state)
    # The count outlasts a time in which the source is not in the job.
    away = plans.run({"data": [other.entry(1)]}, state, steps=1)[1]
    assert Counter(plans.run({"data": [one.entry(1)], "max_passes": 2}, away)[0]) == one.tokens

    data = [one.entry(1), other.entry(1), idle.entry(0)]
    state = plans.run({"data": data, "epoch_tokens": 300}, steps=12)[1]
    assert state["epoch"] > 0
    once = [it.entry(50) | {"max_passes": 1} for it in (idle, new)]
    tokens, later = plans.run({"data": [other.entry(1), *once]}, state, steps=2)
    assert idle.among(tokens) and new.among(tokens)
    for saved, limit in itertools.product([state, later], ["max_passes", "max_tokens"]):
        with pytest.raises(batchring.StateError, match=f"{limit} cannot hold .* a weight of 0"):
            plans.run({"data": [one.entry(1) | {limit: 2}, other.entry(1)]}, saved, steps=1)


def test_a_replan_takes_no_passes_off_for_the_number_of_a_limited_runs_epoch(sources):
    job = {"data": str(sources[0].path), "repeat": False, "max_passes": 2}
    with plans.open_rank(job) as loader:
        loader.set_epoch(1)
        tokens, state = plans.take(loader, 1), loader.state_dict()
    assert Counter(tokens + plans.run(job | {"seq_len": 32}, state)[0]) == times(2, sources[0])


def test_a_loop_over_epochs_cannot_take_a_source_past_its_limit(sources):
    job = {"data": str(sources[0].path), "repeat": False, "max_passes": 2}
    with plans.open_rank(job) as loader:
        loader.set_epoch(0)
        assert Counter(plans.take(loader)) == times(2, sources[0])
        with pytest.raises(batchring.SettingsError, match="epoch 1 would start every source"):
            loader.set_epoch(1)


def test_short_epochs_cannot_take_a_source_past_its_limit(sources):
    data = [sources[0].entry(1) | {"max_passes": 1}, sources[1].entry(1)]
    with plans.open_rank({"data": data, "repeat": False, "epoch_tokens": 3000}) as loader:
        tokens = plans.take(loader)
        assert (
            3000 <= len(tokens) < 3000 + LONGEST and sources[0].among(tokens) == sources[0].tokens
        )
        with pytest.raises(
            batchring.SettingsError, match="epoch 1 would start every source afresh"
        ):
            next(loader)
        loader.reset()
        assert plans.take(loader) == tokens


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(
    "end", [{"max_passes": 1}, {"max_tokens": 900, "epoch_tokens": 1e6, "repeat": False}]
)
def test_a_mixture_is_validated_without_a_source_that_holds_nothing_out(sources, end):
    data = [sources[1].entry(5) | {"holdout": 1e-9}, sources[2].entry(1)]
    job = {"data": data, "holdout": 0.5, "split": "validation", "shuffle_tokens": 200} | end
    expected = plans.run(job | {"data": [data[0] | {"weight": 0}, data[1]]})[0]
    with plans.open_rank(job) as loader:
        for _ in range(2):
            assert plans.take(loader) == expected
        assert [it["tokens"] > 0 for it in loader.stats()["sources"]] == [False, True]
    before, state = plans.run(job, steps=3)
    assert before + plans.run(job, state, replan=False)[0] == expected


def test_a_source_that_gives_nothing_is_not_passed_over_in_silence(sources):
    data = [sources[0].entry(1), sources[1].entry(1)]
    job = {"data": data, "holdout": 0.5, "split": "validation", "max_passes": 1}
    said = r"gzip gives no tokens: its split .* is empty, as holdout leaves 45 .* Raise holdout"
    with pytest.raises(batchring.DataError, match=said):
        plans.run(job | {"holdout": 1e-9})
    with pytest.raises(batchring.SettingsError, match="give data with only the other sources"):
        plans.run(job | {"holdout": None})
    data[1] = sources[1].entry(1) | {"exclude": sources[1].ids}
    with pytest.raises(batchring.DataError, match="gzip gives no tokens: exclude or keep"):
        plans.run(job)


def test_prepare_passes_limits_on_in_a_job_file_and_refuses_them_without(sources, tmp_path):
    one, other = sources[:2]
    file, out = tmp_path / "job.toml", tmp_path / "out"
    file.write_text(f"""
        seq_len = 16
        max_passes = 1
        data = [
            {{ path = "{one.path}", weight = 1, max_passes = 2 }},
            {{ path = "{other.path}", weight = 1 }},
        ]
    """)
    support.cli("prepare", file, "--out", out)
    settings = {"micro_batch_size": 8, "fields": ["input_ids", "attention_mask"]}
    with batchring.Loader.from_job(out / "job.toml", **settings) as loader:
        assert Counter(plans.take(loader)) == times(2, one) + other.tokens
    refused = support.cli(
        "prepare", one.path, "--max-tokens", 9, "--out", tmp_path / "no", status=2
    )
    assert "give max_passes and max_tokens to the job that reads it" in refused.stderr


def test_ranks_compare_limits_and_a_job_without_them_saves_no_trace_of_them(sources):
    job = {"data": [sources[0].entry(1), sources[1].entry(1)]}
    plain, limited = plans.open_rank(job, 2), plans.open_rank(job | {"max_tokens": 9}, 2, rank=1)
    assert "max_" not in json.dumps(plain.state_dict())
    others = []
    plain.check_ranks(lambda terms: others.append(terms) or [])
    with pytest.raises(batchring.SettingsError, match="max_tokens was none and is 9,9"):
        limited.check_ranks(lambda terms: [terms, *others])


@pytest.mark.parametrize(
    ("data", "settings", "said"),
    [
        ("a", {"max_passes": 0}, "max_passes must be a whole number from 1"),
        ({"path": "a", "max_passes": 1.5}, {}, "max_passes must be a whole number from 1"),
        ("a", {"max_tokens": "1M"}, "max_tokens must be a whole number from 1"),
        ([{"path": "a", "max_passes": 2}, "b"], {}, "entries without weights are one source"),
        (
            [{"path": "a", "weight": 1, "max_passes": 2}, {"path": "b", "weight": 1}],
            {},
            "the mixture has no end",
        ),
    ],
)
def test_wrong_limits_are_refused(data, settings, said):
    with pytest.raises(batchring.SettingsError, match=said):
        batchring.Loader(data, seq_len=8, micro_batch_size=1, **settings)
