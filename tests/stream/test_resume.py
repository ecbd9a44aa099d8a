"""A saved state goes on with exactly the batches that would have come."""

import hashlib
import itertools
import json
import random
import shutil

import pytest
import support
from support import digest, open_loader, rows_of

import batchring
from batchring import StateError


@pytest.fixture
def job(numbered):
    return numbered(support.random_lengths(0, 40, 30), shuffle_tokens=100)[0]


def endless(loader):
    """Batches, and None at each epoch's end."""
    while True:
        yield from loader
        yield None


def take(loader, count):
    return [batch and digest(batch) for batch in itertools.islice(endless(loader), count)]


def resumed(job, state, **settings):
    loader = open_loader(job, **settings)
    loader.load_state_dict(json.loads(json.dumps(state)))
    return loader


def mixture(job):
    other = job["data"].with_name("other.jsonl")
    support.write_numbered(other, [5, 40, 7], first=10_000)
    return [{"path": job["data"], "weight": 2}, {"path": other, "weight": 1}]


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"packing": "concat", "overlap": 3},
        {"packing": "concat", "shuffle_tokens": 1, "repeat": True},
        {"packing": "crop", "tail": "drop", "micro_batch_size": 3},
        {"packing": "pad", "overflow": "drop", "shuffle": False, "alignment": 4},
        {"rank": 1, "world_size": 2, "micro_batch_size": 1, "global_batch_size": 6},
        {"packing": "pad", "global_batch_tokens": 50},
        {"data": mixture, "repeat": True},
        {"data": mixture, "epoch_tokens": 500, "packing": "concat", "global_batch_size": 4},
    ],
    ids=lambda settings: "-".join(settings) or "default",
)
def test_a_run_stopped_after_every_batch_equals_the_straight_run(job, settings):
    job |= {name: value(job) if callable(value) else value for name, value in settings.items()}
    straight, states, expected = open_loader(job), [], []
    for _ in range(70):
        states.append(straight.state_dict())
        expected += take(straight, 1)
    assert states[-1]["epoch"] > 0 or states[-1]["sources"][0] > 0

    state = states[0]
    for done in range(60):
        with resumed(job, state) as loader:
            assert loader.state_dict() == state == states[done]
            first, state = take(loader, 1), loader.state_dict()
            assert first + take(loader, 9) == expected[done : done + 10]


@pytest.mark.parametrize("repeat", [False, True])
def test_each_step_may_be_taken_by_another_world(job, repeat):
    job |= {"repeat": repeat, "packing": "concat"}
    rows = [row for it in itertools.islice(open_loader(job), 100) for row in rows_of(it)]
    rng, state, done = random.Random(0), open_loader(job).state_dict(), 0
    while done < min(len(rows), 100):
        world, micro, accumulate = rng.randint(1, 3), rng.randint(1, 2), rng.randint(1, 2)
        size = world * micro * accumulate
        deal = {"world_size": world, "micro_batch_size": micro, "global_batch_size": size}
        deal |= {"workers": rng.choice([1, 2, 7]), "balance": rng.random() < 0.5}
        ranks = [resumed(job, state, rank=rank, **deal) for rank in range(world)]
        step = [row for it in ranks for b in itertools.islice(it, accumulate) for row in rows_of(b)]
        assert sorted(step) == sorted(rows[done : done + size])
        state, done = ranks[0].state_dict(), done + size
        assert all(rank.state_dict() == state for rank in ranks)


def test_resuming_deep_in_the_data_reads_little_of_it(tmp_path):
    file = tmp_path / "data.jsonl"
    support.write_prose(file, 0, documents=15_000, longest=4000)
    job = {"data": file, "tokenizer": "builtin", "seq_len": 2048, "micro_batch_size": 16}
    job |= {"shuffle_tokens": 200_000, "workers": 1, "slots": 2}
    with open_loader(job) as loader:
        take(loader, 800)
        state, expected = loader.state_dict(), take(loader, 3)
        support.kill(support.daemon_of(loader))
    with resumed(job, state) as loader:
        assert take(loader, 3) == expected and state["epoch"] == 0
        assert support.daemon_of(loader).io_counters().read_chars < file.stat().st_size / 4


def test_a_state_inside_a_step_needs_the_same_deal(job):
    with open_loader(job, global_batch_size=4) as loader:
        take(loader, 1)
        with pytest.raises(
            StateError, match="micro_batch_size 2, global_batch_size 4, world_size 1"
        ):
            resumed(job, loader.state_dict(), global_batch_size=8)


def test_the_state_is_small_and_outlives_the_daemon_and_the_loader(job):
    job |= {"repeat": True, "slots": 2}
    expected = take(open_loader(job), 20)
    with open_loader(job) as loader:
        found = take(loader, 5)
        support.kill(support.daemon_of(loader))
        state = loader.state_dict()
    assert len(json.dumps(state)) < 1000 and loader.state_dict() == state
    assert found + take(resumed(job, state), 15) == expected


def test_moved_data_and_a_moved_tokenizer_resume(tmp_path, job):
    support.write_numbered(tmp_path / "sub" / "more.jsonl", [9] * 9, first=10_000)
    with open_loader(job, data=tmp_path) as loader:
        take(loader, 7)
        state, expected = loader.state_dict(), take(loader, 30)
    moved = {
        "data": shutil.copytree(tmp_path, f"{tmp_path}-moved", copy_function=shutil.copyfile),
        "tokenizer": shutil.copytree(job["tokenizer"], tmp_path / "tokenizer"),
    }
    with resumed(job | moved, state) as again:
        assert take(again, 30) == expected and again.fingerprint == loader.fingerprint


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"seed": 1}, "seed was 0 and is 1"),
        ({"seq_len": 32, "packing": "pad"}, 'packing was "best-fit" and is "pad"; seq_len was 16'),
        ({"shuffle_tokens": 101}, "shuffle_tokens was 100"),
        ({"repeat": True}, "repeat was false"),
        ({"eos": "none"}, "the tokenizer differs"),
        ({"tokenizer": "builtin"}, "the tokenizer differs"),
        ("grown", "the data differs"),
        ("added", "the data differs"),
    ],
)
def test_a_state_of_another_stream_says_what_changed(tmp_path, job, change, message):
    job |= {"data": tmp_path}
    with open_loader(job) as loader:
        take(loader, 3)
    if isinstance(change, str):
        with (tmp_path / ("data.jsonl" if change == "grown" else "new.jsonl")).open("a") as file:
            file.write('{"text": "5"}\n')
        change = {}
    other = open_loader(job | change)
    with pytest.raises(StateError) as raised:
        other.load_state_dict(loader.state_dict())
    assert message in str(raised.value)
    assert take(other, 3) == take(open_loader(job | change), 3)


def test_a_damaged_state_of_format_1_is_an_error_or_a_place_and_never_a_hang(job):
    loader = open_loader(job, packing="concat")
    take(loader, 9)
    state = support.in_format_1(loader.state_dict())
    with pytest.raises(StateError, match="upgrade batchring"):
        loader.load_state_dict(state | {"version": 3})
    for damaged in [None, [], {}, {"version": object()}, state | {"sources": []}]:
        with pytest.raises(StateError):
            loader.load_state_dict(damaged)

    refused = 0
    for name, value in itertools.product(
        state, [None, -1, "1", 7, 2**31, 2**61, 2**64, [2**40] * 4]
    ):
        try:
            loader.load_state_dict(state | {name: value})
            take(loader, 2)
        except StateError:
            refused += 1
    assert refused > 5 * len(state)


def test_set_epoch_and_rewind(job):
    with open_loader(job) as loader:
        epochs = [[digest(batch) for batch in loader] for _ in range(4)]
    with open_loader(job) as loader:
        loader.set_epoch(3)
        assert take(loader, 2) == epochs[3][:2]
        loader.set_epoch(3)
        assert take(loader, 2) == epochs[3][2:4]
        loader.rewind()
        assert [digest(batch) for batch in loader] == epochs[3]
        loader.set_epoch(1)
        assert [digest(batch) for batch in loader] == epochs[1]
        with pytest.raises(batchring.SettingsError, match="from 0"):
            loader.set_epoch(-1)


def test_the_usual_epoch_loop_resumes_from_any_checkpoint(job):
    def train(loader):
        for epoch in range(loader.state_dict()["epoch"], 2):
            loader.set_epoch(epoch)
            for batch in loader:
                yield digest(batch), loader.state_dict()

    straight = list(train(open_loader(job)))
    for done, (_, state) in enumerate(straight):
        assert list(train(resumed(job, state))) == straight[done + 1 :]


@pytest.mark.parametrize("repeat", [False, True])
def test_skipped_steps_are_passed_over_and_stay_skipped(job, repeat):
    job |= {"global_batch_size": 4, "repeat": repeat}
    expected = take(open_loader(job), 60)
    with open_loader(job) as loader:
        take(loader, 3)
        loader.skip_steps(5)
        assert take(resumed(job, loader.state_dict()), 20) == expected[12:32]
        assert take(loader, 2) == expected[12:14] and loader.stats()["skipped_steps"] == 5
        loader.skip_steps(20)
        assert take(loader, 5) == expected[54 if repeat else expected.index(None) :][:5]


@pytest.mark.parametrize("tail", ["pad", "drop"])
def test_count_steps_makes_len_work_and_keeps_the_place(job, tail):
    job |= {"rank": 1, "world_size": 2, "global_batch_size": 8, "tail": tail}
    batches = support.read_digests(job)
    with open_loader(job) as loader:
        with pytest.raises(TypeError, match="count_steps"):
            len(loader)
        first = take(loader, 3)
        assert 2 * loader.count_steps() == len(loader) == len(batches)
        assert first + [digest(batch) for batch in loader] == batches
    with pytest.raises(batchring.SettingsError, match="no end"):
        open_loader(job, repeat=True).count_steps()


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_a_loader_fits_torch_distributed_checkpoint(tmp_path, job):
    import torch.distributed.checkpoint as checkpoint

    job |= {"data": mixture(job), "repeat": True, "global_batch_size": 4}
    with open_loader(job) as loader, open_loader(job) as fresh:
        take(loader, 31)
        checkpoint.save({"data": loader}, checkpoint_id=tmp_path / "saved")
        checkpoint.load({"data": fresh}, checkpoint_id=tmp_path / "saved")
        assert take(fresh, 20) == take(loader, 20)
        with pytest.raises(StateError, match="seed was 0"):
            other = {"data": open_loader(job, seed=1)}
            checkpoint.load(other, checkpoint_id=tmp_path / "saved")


def write_pinned_corpus(folder):
    """Several blocks of text that no library's generator can change."""
    for name, documents in [("a", 2500), ("b", 40)]:
        hashes = [hashlib.sha256(f"{name}{n}".encode()) for n in range(documents)]
        texts = [(it.hexdigest() * 16)[: 1 + it.digest()[0] ** 2 // 64] for it in hashes]
        support.write_jsonl(folder / f"{name}.jsonl", texts)


PINNED = json.loads((support.FIXTURES / "state-v1.json").read_text())


@pytest.mark.parametrize("case", PINNED)
def test_states_of_version_1_go_on_with_the_same_bytes(tmp_path, monkeypatch, case):
    """Users' checkpoints depend on this fixture: add cases to it, and never change one."""
    write_pinned_corpus(tmp_path)
    monkeypatch.chdir(tmp_path)
    pinned = PINNED[case]
    straight = open_loader(pinned["settings"], stream_version=1)
    take(straight, pinned["batches_before"])
    for loader in (straight, resumed(pinned["settings"], pinned["state"])):
        following = json.dumps(take(loader, 200))
        assert hashlib.sha256(following.encode()).hexdigest() == pinned["following"]
        assert loader.fingerprint == pinned["fingerprint"]


def test_a_state_with_a_setting_of_a_later_version_is_refused(job):
    with open_loader(job) as loader:
        state = support.in_format_1(loader.state_dict())
        state["fingerprint"]["settings"]["later_setting"] = 7
        with pytest.raises(StateError, match="later_setting was 7 and is null"):
            loader.load_state_dict(state)
