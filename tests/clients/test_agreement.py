"""Ranks that differ stop before their first batch, and ranks that agree are left in peace."""

import json
import shutil
import sys

import pytest
import support
from support import open_loader

import batchring

pytestmark = pytest.mark.slow

DIFFERENCES = {
    "data": "the data differs",
    "tokenizer": "the tokenizer differs",
    "seq_len": "seq_len was",
    "micro_batch_size": "micro_batch_size was",
    "global_batch_size": "global_batch_size was",
    "global_batch_tokens": "global_batch_tokens was",
    "world_size": "world_size was",
    "balance": "balance was",
    "tail": "tail was",
    "cp_size": "cp_size was",
}


@pytest.fixture(scope="module")
def job_and_changes(tmp_path_factory, numbers):
    folder = tmp_path_factory.mktemp("agreement")
    support.write_numbered(folder / "a.jsonl", [9] * 60)
    support.write_numbered(folder / "b.jsonl", [9] * 61)
    job = {"data": folder / "a.jsonl", "tokenizer": numbers, "seq_len": 16, "micro_batch_size": 2}
    changes = {
        "data": {"data": folder / "b.jsonl"},
        "tokenizer": {"tokenizer": "builtin"},
        "seq_len": {"seq_len": 32},
        "micro_batch_size": {"micro_batch_size": 1, "global_batch_size": 6},
        "global_batch_size": {"global_batch_size": 12},
        "global_batch_tokens": {"global_batch_tokens": 64},
        "world_size": {"rank": 2, "world_size": 4},
        "balance": {"balance": False},
        "tail": {"tail": "drop"},
        "cp_size": {"rank": 2, "world_size": 3, "cp_rank": 0, "cp_size": 2},
    }
    return job, changes


@pytest.fixture(scope="module")
def seen(job_and_changes, tmp_path_factory):
    """For each scene of agreement_ranks.py, what each rank saw."""
    folder = tmp_path_factory.mktemp("ranks")
    arguments = json.dumps([*job_and_changes, folder], default=str)
    script = support.ROOT / "tests/clients/agreement_ranks.py"
    support.run(sys.executable, script, arguments, env={"GLOO_SOCKET_IFNAME": "lo"})
    ranks = [json.loads((folder / f"{rank}.json").read_text()) for rank in range(3)]
    return {scene: [rank[scene] for rank in ranks] for scene in ranks[0]}


def is_error(outcome, words):
    return outcome.startswith("error: the ranks do not share one stream") and words in outcome


@pytest.mark.parametrize("name", DIFFERENCES)
def test_every_rank_says_what_differs(seen, name):
    outcomes = [rank[name] for rank in seen["one_rank_differs"]]
    assert all(is_error(outcome, DIFFERENCES[name]) for outcome in outcomes), outcomes


@pytest.mark.parametrize("scene", ["every_rank_differs", "a_second_group_with_a_file_store"])
def test_a_seed_for_each_rank_is_refused(seen, scene):
    assert all(is_error(outcome, "seed was") for outcome in seen[scene]), seen[scene]


@pytest.mark.parametrize(
    "scene",
    [
        "equal_ranks_do_not_wait_for_the_grace",
        "a_late_rank_agrees",
        "only_one_rank_opens",
        "extra_loaders_are_open_while_a_rank_is_late",
        "one_rank_reads_an_extra_loader",
        "loaders_are_opened_and_read_in_different_orders",
        "a_collected_loader_is_withdrawn",
        "smaller_groups_read_their_own_data",
        "all_ranks_move_and_do_not_wait_for_the_grace",
        "a_rank_moves_late",
        "one_rank_skips_to_where_the_others_load",
        "one_rank_looks_at_batches_and_goes_back",
        "one_rank_looks_at_a_batch_and_rewinds_after_a_collective",
        "one_rank_reads_on_alone",
        "later_batches_leave_the_store_alone",
        "ctrl_c_ends_the_wait",
        "a_forked_child_leaves_the_store_alone",
    ],
)
def test_no_false_alarm_and_no_hang(seen, scene):
    for rank in seen[scene]:
        assert set(rank if isinstance(rank, list) else [rank]) == {"ok"}


def test_a_rank_that_comes_after_the_grace_finds_the_difference_itself(seen):
    first, late, third = seen["a_late_rank_differs"]
    assert first == third == "ok" and is_error(late, 'rank 1: tail was "pad" and is "drop"')


def test_ranks_can_go_on_once_they_agree(seen):
    for before, after in seen["a_mistake_is_made_good"]:
        assert is_error(before, "tail was") and after == "ok"


def test_loaders_from_before_the_process_group_are_compared_too(seen):
    for equal, different, unplaced in seen["opened_before_the_group"]:
        assert equal == "ok" and is_error(different, "tail was")
        assert unplaced.startswith("error: this loader was made before init_process_group")


def test_a_difference_within_a_smaller_world_is_refused(seen):
    *agreeing, twin = seen["twins_differ"]
    assert agreeing == ["ok", "ok"] and is_error(twin, "seed was")
    outcomes = seen["ranks_of_a_smaller_world_have_data_of_their_own"]
    assert all(is_error(outcome, "the data differs") for outcome in outcomes), outcomes


def test_two_replicas_with_one_rank_are_refused(seen):
    first, single, third = seen["two_replicas_have_one_rank"]
    assert first == third and first.startswith("error: 2 of the 3 processes are rank 0 of 3")
    assert single == "ok"


def test_a_rank_that_may_still_come_is_no_excuse_for_other_data(seen):
    first, second, _ = seen["a_smaller_world_differs_while_a_process_opens_nothing"]
    assert is_error(second[0], "the data differs") and "compare_ranks=False" in second[0]
    assert first[1] == second[1] == "ok"


def test_replicas_that_train_on_the_same_rows_are_refused_and_no_others(seen):
    ranks = seen["replicas_are_all_rank_0_of_1"]
    for name in ranks[0]:
        refusals = [rank[name] for rank in ranks if rank[name] != "ok"]
        assert len(refusals) == (2 if name.startswith(("ddp", "fsdp")) else 0), name
        assert all("has 3 replicas, and two of them train on the same" in it for it in refusals)


def is_elsewhere(outcome, words=""):
    return outcome.startswith("error: the ranks are at different positions") and words in outcome


@pytest.mark.parametrize(
    ("move", "first", "in_a_run"),
    [
        ("load", "step 4 of epoch 0", "step 4 of epoch 0"),
        ("set_epoch", "step 0 of epoch 1", "step 0 of epoch 1"),
        ("skip_steps", "step 2 of epoch 0", "step 4 of epoch 0"),
        ("replan", "step 1 of epoch 0", "step 1 of epoch 0"),
    ],
)
def test_a_move_of_one_rank_is_refused(seen, move, first, in_a_run):
    for rank in seen["one_rank_moves_before_the_first_batch"]:
        assert is_elsewhere(rank[move], first), rank
    mover, *others = (rank[move] for rank in seen["one_rank_moves_in_a_run"])
    assert is_elsewhere(mover, f"went to {in_a_run}") and others == ["ok", "ok"]


@pytest.mark.parametrize(
    "scene",
    ["one_rank_opens_at_a_state", "one_rank_resumes_a_second_loader", "ranks_move_apart_in_a_run"],
)
def test_ranks_that_start_at_different_positions_are_refused(seen, scene):
    # A rank that starts where all have started before goes on without a look.
    outcomes = seen[scene][1:2] if "second" in scene else seen[scene]
    assert all(map(is_elsewhere, outcomes)), outcomes


def test_a_rank_that_rolls_back_alone_is_refused(seen):
    assert is_elsewhere(seen["one_rank_rolls_back"][0], "went to step 1 of epoch 0")
    assert is_elsewhere(seen["one_rank_rewinds"][0], "went to step 0 of epoch 0")


def test_a_replan_of_one_rank_is_refused_at_an_equal_step(seen):
    for outcome in seen["one_rank_replans_at_the_same_step"]:
        assert outcome.startswith("error: the ranks go on from different replans"), outcome


def test_terms_that_change_before_the_first_batch_no_longer_count(seen):
    assert seen["terms_change_on_one_rank"] == [2, 2, 2]


@pytest.mark.parametrize("name", DIFFERENCES)
def test_check_ranks_takes_any_all_gather(job_and_changes, name):
    job, changes = job_and_changes
    ranks = [open_loader(job, rank=rank, world_size=3) for rank in range(2)]
    ranks.append(open_loader(job | {"rank": 2, "world_size": 3, "fields": None} | changes[name]))
    sent = []
    for loader in ranks:
        loader.check_ranks(lambda terms: sent.append(terms) or [terms])
    ranks[0].check_ranks(lambda _: sent[:2])
    for loader in ranks:
        with pytest.raises(batchring.SettingsError, match=DIFFERENCES[name]):
            loader.check_ranks(lambda _: sent)


def compare(*loaders):
    sent = []
    for loader in loaders:
        loader.check_ranks(lambda terms: sent.append(terms) or sent)


def test_equal_steps_of_other_sizes_are_other_rows(job_and_changes):
    job = job_and_changes[0]
    ranks = [open_loader(job, rank=rank, world_size=2) for rank in range(2)]
    for loader, rows in zip(ranks, (2, 4), strict=True):
        former = open_loader(job, micro_batch_size=rows)
        next(former)
        loader.load_state_dict(former.state_dict())
    with pytest.raises(batchring.SettingsError, match="different rows in equally many steps"):
        compare(*ranks)


@pytest.mark.parametrize("steps", [1, 7, 40])
def test_a_rank_that_has_skipped_steps_agrees_with_one_that_has_read_them(job_and_changes, steps):
    job = job_and_changes[0] | {"repeat": True, "shuffle_tokens": 64, "world_size": 2}
    reading, skipping = (open_loader(job, rank=rank) for rank in range(2))
    for _ in range(steps):
        next(reading)
    skipping.skip_steps(steps)
    compare(reading, skipping)
    next(reading)
    with pytest.raises(batchring.SettingsError, match=f"from step {steps + 1} of epoch"):
        compare(reading, skipping)


def test_machines_may_have_replanned_with_their_sources_at_other_paths(job_and_changes, tmp_path):
    job, changes = job_and_changes
    ranks = []
    for rank in range(2):
        folder = tmp_path / f"machine-{rank}"
        folder.mkdir()
        paths = [shutil.copy(it["data"], folder) for it in (job, changes["data"])]
        data = [{"path": path, "weight": 1} for path in paths]
        mixed = job | {"data": data, "repeat": True, "rank": rank, "world_size": 2}
        mixed["shuffle_tokens"] = 256
        next(former := open_loader(mixed))
        ranks.append(open_loader(mixed, data=data[:1], state=former.state_dict(), replan=True))
    assert ranks[0].state_dict() != ranks[1].state_dict()
    compare(*ranks)


@pytest.mark.parametrize("gather", [lambda terms: terms, lambda _: [None], lambda _: ["{}"]])
def test_a_gather_that_gives_something_else_is_refused(job_and_changes, gather):
    with pytest.raises(batchring.SettingsError, match=r"not a rank's terms|every rank's string"):
        open_loader(job_and_changes[0]).check_ranks(gather)
