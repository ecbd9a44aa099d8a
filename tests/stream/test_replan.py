"""What a replan keeps, what it counts, and what it refuses."""

import json
import shutil
from collections import Counter

import chats
import numpy as np
import pytest
import support
from stream import plans
from stream.plans import open_rank, rest_of, run, take

import batchring

pytestmark = pytest.mark.filterwarnings("ignore:.*only be read from its start")


@pytest.fixture
def web(tmp_path):
    return plans.Source(tmp_path / "web", 0, "zstd")


@pytest.fixture
def code(tmp_path):
    return plans.Source(tmp_path / "code", 1, "parquet")


@pytest.fixture
def math(tmp_path):
    return plans.Source(tmp_path / "math", 2, "gzip")


def mix(*pairs, **settings):
    return {"data": [source.entry(weight) for source, weight in pairs], **settings}


def test_without_the_argument_a_changed_plan_is_refused_with_what_changed(web, code, math):
    _, state = run(mix((web, 3), (code, 1)), steps=5)
    for job, said in [
        (mix((web, 1), (code, 1)), 'the weight of "web" was 3.0 and is 1.0'),
        (mix((web, 3), (math, 1)), '"code" was removed; "math" was added'),
        (mix((code, 1), (web, 3)), "another order"),
        (mix((web, 3), (code, 1), seq_len=32), "seq_len"),
    ]:
        with pytest.raises(batchring.StateError, match=f"{said}.*replan=True"):
            run(job, state, replan=False)


@pytest.mark.parametrize("change", ["seed", "shuffle", "files", "inside a step", "damage"])
def test_what_cannot_keep_the_promise_is_refused_and_moves_nothing(web, code, change):
    _, state = run(mix((web, 3), (code, 1)), steps=5)
    job, said = mix((web, 1), (code, 1)), change
    if change in ("seed", "shuffle"):
        job[change] = {"seed": 1, "shuffle": False}[change]
    elif change == "files":
        (code.path / "part-0.parquet").unlink()
        said = '"code" has other files'
    elif change == "inside a step":
        with open_rank(mix((web, 3), (code, 1))) as loader:
            next(loader)
            state = loader.state_dict()
    else:
        state["fingerprint"]["data"] += '\n{"epoch": 0}'
        said = "not a state|damaged"
    with open_rank(job) as loader:
        tokens, before = take(loader, 2), loader.state_dict()
        with pytest.raises(batchring.StateError, match=said):
            loader.load_state_dict(state, replan=True)
        assert loader.state_dict() == before
        assert tokens + take(loader, 2) == run(job, steps=4)[0]


@pytest.mark.parametrize("keeps_source", [True, False])
def test_another_tokenizer_is_refused(tmp_path, numbered, keeps_source):
    job, other = numbered([9] * 99)[0], numbered([9] * 50, "other.jsonl")[0]
    _, state = run(job, steps=2)
    with pytest.raises(batchring.StateError, match="tokenizer differs"):
        run((job if keeps_source else other) | {"tokenizer": "builtin", "seq_len": 32}, state, 1)


def test_under_the_same_job_it_is_a_plain_resume(web, code):
    job = mix((web, 3), (code, 1))
    _, state = run(job, steps=5)
    assert run(job, state, 9) == run(job, state, 9, replan=False)


def test_every_world_size_and_every_later_resume_gets_the_same_stream(web, code):
    _, state = run(mix((web, 3), (code, 1)), steps=5)
    job = mix((code, 2), (web, 1), seq_len=24)
    straight, end = run(job, state, 20)
    assert end["step"] == 25
    for steps in (0, 1, 7):
        tokens, saved = run(job, state, steps, world_size=3)
        assert Counter(tokens) == Counter(straight[: len(tokens)])
        assert run(job, saved, 20 - steps, replan=False) == (straight[len(tokens) :], end)


def test_the_rest_of_a_split_document_comes_and_is_counted(web):
    job = {"data": str(web.path), "repeat": False}
    before, state = run(job, steps=3)
    given = set(before)
    partly = [ids for ids in web.documents if 0 < len(given.intersection(ids)) < len(ids)]
    with open_rank(job | {"seq_len": 64}) as loader:
        loader.load_state_dict(state, replan=True)
        steps, after = loader.count_steps(), take(loader)
        assert Counter(before + after) == web.tokens
        assert loader.stats()["read"]["continued_documents"] == len(partly) > 0
        assert loader.stats()["batches"] == 6 * (steps - 3)
        assert Counter(take(loader)) == web.tokens


def test_the_rest_of_a_conversation_keeps_its_loss(tmp_path):
    records = [{"messages": chats.turns("Q" * (1 + n % 30), "A" * (1 + n % 40))} for n in range(60)]
    job = {"data": chats.write(tmp_path / "chats.jsonl", records), "tokenizer": "builtin"}
    job |= {"chat_template": chats.TEMPLATE, "micro_batch_size": 4, "overflow": "split"}
    with batchring.Loader(**job, seq_len=16) as old, batchring.Loader(**job, seq_len=128) as new:
        batches = [next(old) for _ in range(20)]
        new.load_state_dict(old.state_dict(), replan=True)
        batches += list(new)
    ids, labels, positions = (
        np.concatenate([batch[field].ravel() for batch in batches])
        for field in ("input_ids", "labels", "position_ids")
    )
    assert (ids == ord("A")).sum() == sum(1 + n % 40 for n in range(60))
    assert (labels[(ids == ord("A")) & (positions > 0)] == ord("A")).all()
    assert ord("Q") not in labels


def test_a_source_that_returns_goes_on_where_it_was_even_after_a_move(web, code, math, tmp_path):
    first, state = run(mix((web, 1), (code, 1)), steps=9)
    second, state = run(mix((web, 1), (math, 1)), state, 9)
    code.path = code.path.rename(tmp_path / "away")
    third, state = run(mix((math, 1), seq_len=8), state, 9)
    returned = {"path": str(code.path), "name": "code"}
    rest = run({"data": returned, "repeat": False}, state)[0]
    assert code.among(first + second + third + rest) == code.tokens


def test_a_removed_source_is_needed_once_unless_its_weight_was_0(web, code):
    before, state = run(mix((web, 1), (code, 1)), steps=9)
    between, idle = run(mix((web, 1), (code, 0)), state, 2)
    shutil.rmtree(code.path)
    with pytest.raises(batchring.StateError, match=r'"code" is not in this job.*weight of 0'):
        run(mix((web, 1)), state, 1)
    assert web.among(before + between + rest_of(web, idle)) == web.tokens


@pytest.mark.parametrize("kept", ["weights", "only source"])
def test_a_state_of_0_1_is_replanned_if_its_digest_tells_its_sources(web, code, kept):
    first = mix((web, 3), (code, 1)) if kept == "weights" else {"data": str(web.path)}
    before, state = run(first | {"stream_version": 1}, steps=9)
    after, state = run(mix((web, 3), (code, 1), seq_len=32), support.in_format_1(state), 5)
    assert state["fingerprint"]["stream_version"] == 1
    for source in (web, code):
        assert source.among(before + after + rest_of(source, state)) == source.tokens


def test_any_other_state_of_0_1_says_what_it_needs(web, code):
    before, state = run(mix((web, 1), (code, 1), stream_version=1), steps=9)
    state = support.in_format_1(state)
    with pytest.raises(batchring.StateError, match="under the job that saved it, save it again"):
        run(mix((web, 2), (code, 1)), state, 1)
    state = run(mix((web, 1), (code, 1)), state, 0, replan=False)[1]
    assert web.among(before + rest_of(web, state)) == web.tokens


def test_a_seventeenth_source_does_not_move_the_others(tmp_path):
    """In stream version 1, the number of sources sets how many shards each reads side by side."""
    sources = [plans.Source(tmp_path / f"s{n}", n, "gzip", 120, files=10) for n in range(17)]
    before, state = run(mix(*((it, 1) for it in sources[:16]), stream_version=1), steps=100)
    after, state = run(mix(*((it, 1) for it in sources)), state, 20)
    assert sources[5].among(before + after + rest_of(sources[5], state)) == sources[5].tokens


def test_epochs_and_schedules_go_on_after_a_replan(web, code):
    job = mix((web, 1), (code, 0), epoch_tokens=3000, repeat=False)
    with open_rank(job) as loader:
        before = take(loader) + take(loader, 10)
        state = loader.state_dict()
    job["data"] = [web.entry([[0, 1], [7500, 0]]), code.entry([[0, 0], [7500, 1]])]
    with open_rank(job) as loader:
        loader.load_state_dict(state, replan=True)
        rest, third, fourth = take(loader), take(loader), take(loader)
    assert len(before + rest) == pytest.approx(6000, abs=100) and not code.among(rest)
    assert code.among(third).total() == pytest.approx(1500, abs=100)
    assert not web.among(fourth)


def test_a_replan_far_into_a_run_reads_no_earlier_window(tmp_path):
    source = plans.Source(tmp_path / "web", 0, documents=12_000, files=12)
    job = {"data": str(source.path), "shuffle": False, "repeat": False}
    with open_rank(job | {"micro_batch_size": 512, "global_batch_size": 512}) as loader:
        before, state = take(loader, 28), loader.state_dict()
        support.kill(support.daemon_of(loader))
    with open_rank(job | {"seq_len": 32}) as loader:
        loader.load_state_dict(state, replan=True)
        read = support.daemon_of(loader).io_counters().read_chars
        assert Counter(before + take(loader)) == source.tokens
    assert read < sum(it.stat().st_size for it in source.path.iterdir()) / 2


def test_a_state_stays_small_and_keeps_its_keys(tmp_path):
    def shape(value):
        return {key: shape(it) for key, it in value.items()} if isinstance(value, dict) else None

    sources = [plans.Source(tmp_path / f"s{n}", n, "zstd", 9000, longest=90) for n in range(3)]
    settings = {"seq_len": 64, "shuffle_tokens": 400_000, "micro_batch_size": 512}
    settings["global_batch_size"] = 512
    _, fresh = run(mix(*((it, 1) for it in sources), **settings), steps=0)
    _, state = run(mix(*((it, 1) for it in sources), **settings), steps=6)
    for weight in range(2, 5):
        _, state = run(
            mix((sources[0], weight), *((it, 1) for it in sources[1:]), **settings), state, 1
        )
        assert shape(state) == shape(fresh) and len(json.dumps(state)) < 16_000
