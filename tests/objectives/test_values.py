"""`carry`, `loss_weight`, `loss_per` and the weights of turns, against sums made here."""

import itertools
import json
import random
from collections import Counter

import chats
import numpy as np
import pytest
import support
from records import tables

import batchring

FIELDS = [*support.ALL_FIELDS, "document_ids"]


def records_of(count, longest=20, seed=0):
    """A token's id, divided by 100, is its record's number."""
    rng = random.Random(seed)
    return [
        {
            "input_ids": list(range(100 * n, 100 * n + rng.randint(2, longest))),
            "score": rng.choice([0, 0.5, 1, 3]),
            "meta": {"n": 2**40 + n},
        }
        for n in range(1, count + 1)
    ]


def job_of(folder, records, **settings):
    data = chats.write(folder / "data.jsonl", records)
    return {"data": data, "seq_len": 32, "micro_batch_size": 2, "fields": FIELDS} | settings


def batches_of(job, world_size=1, **settings):
    for rank in range(world_size):
        with batchring.Loader(**job | settings, rank=rank, world_size=world_size) as loader:
            yield from loader


def weights_by_record(batches):
    sums = Counter()
    for batch in batches:
        is_target = batch["shift_labels"] != support.IGNORED
        assert (is_target == (batch["loss_mask"] > 0)).all()
        assert is_target.sum() == batch.num_targets
        ids, weights = (batch[name][is_target] for name in ("input_ids", "loss_mask"))
        for id, weight in zip(ids, weights, strict=True):
            sums[int(id) // 100] += float(weight)
    return sums


@pytest.mark.parametrize("kind", tables.ALL)
def test_every_segment_has_its_records_values(tmp_path, kind):
    records = [
        {"text": chr(65 + n) * (n + 2), "n": n, "half": n / 2, "odd": n % 2 > 0} for n in range(30)
    ]
    job = {"data": tables.write(tmp_path, kind, records), "tokenizer": "builtin", "seq_len": 16}
    job |= {"micro_batch_size": 3, "carry": ["n", "half", "odd"], "max_segments": 30}
    seen = set()
    for batch in batches_of(job, fields=["input_ids", "cu_seqlens", "attention_mask", "n"]):
        assert list(batch)[3:] == job["carry"] and batch["n"].dtype == np.float64
        ids, is_real = batch["input_ids"].ravel(), batch["attention_mask"].ravel()
        for at, (start, end) in enumerate(itertools.pairwise(batch["cu_seqlens"])):
            n, half, odd = (batch[name][at] for name in job["carry"])
            assert (half, odd) == (n / 2, n % 2)
            if start == end or not is_real[start]:
                assert n == 0
            elif ids[start] != support.BUILTIN_EOS:
                assert n == ids[start] - 65
                seen.add(n)
    assert len(seen) == len(records)


@pytest.mark.parametrize(
    ("score", "settings", "said"),
    [
        (None, {"carry": "score"}, 'carry: "score" is null or missing'),
        ("high", {"carry": "score"}, '"high", not a number'),
        ([1], {"carry": "score"}, "not a number"),
        (float("nan"), {"carry": "score"}, "null or missing"),
        (2**53 + 1, {"carry": "score"}, "would round"),
        (-1, {"loss_weight": "score"}, "loss_weight gives -1"),
        (None, {"loss_weight": "score"}, "null or missing"),
    ],
)
def test_a_record_without_its_number_is_bad(tmp_path, score, settings, said):
    records = [it | {"score": 1} for it in records_of(5)]
    records[2]["score"] = score
    job = job_of(tmp_path, records, **settings)
    with pytest.raises(batchring.DataError, match=f"line 3: .*{said}"):
        list(batches_of(job))
    loader = batchring.Loader(**job, on_error="skip")
    assert set(weights_by_record(loader)) == {1, 2, 4, 5}
    assert loader.stats()["read"]["bad_records"] == 1


@pytest.mark.parametrize(
    "rows",
    [
        {},
        {"seq_len": 8},
        {"seq_len": 8, "overlap": 3, "packing": "pad"},
        {"seq_len": 8, "overflow": "truncate"},
        {"seq_len": 8, "packing": "crop"},
        {"seq_len": 8, "packing": "concat", "overlap": 1, "shuffle_tokens": 50},
    ],
)
def test_every_document_weighs_its_weight_on_any_world_size(tmp_path, rows):
    records = records_of(40)
    job = job_of(tmp_path, records, loss_weight="score", loss_per="document", **rows)
    expected = {n: it["score"] for n, it in enumerate(records, 1) if it["score"]}
    sums = []
    for world_size in (1, 3):
        batches = list(batches_of(job, world_size, global_batch_size=6))
        assert weights_by_record(batches) == pytest.approx(expected, rel=1e-6)
        steps = Counter()
        for batch in batches:
            steps[batch.step] += batch["loss_mask"].sum(dtype=np.float64)
        assert all(it.step_weight == pytest.approx(steps[it.step], rel=1e-12) for it in batches)
        sums.append({it.step: it.step_weight for it in batches})
    assert sums[0] == sums[1]


def test_documents_that_are_filled_in_the_middle_keep_their_values(tmp_path):
    records = [{"text": "abc" * n, "n": n} for n in range(1, 20)]
    job = job_of(tmp_path, records, tokenizer="builtin", carry="n", loss_weight="n")
    sums = Counter()
    for batch in batches_of(job, loss_per="document", fim_rate=0.7, fim_tokens=[1, 2, 3]):
        assert batch.step_weight == pytest.approx(batch["loss_mask"].sum())
        by_segment = np.add.reduceat(batch["loss_mask"].ravel(), batch["cu_seqlens"][:-1])
        for n, weight in zip(batch["n"], by_segment, strict=True):
            sums[n] += float(weight)
    assert sums == pytest.approx({n: n for n in range(20)})


def test_weights_leave_the_rows_alone_and_go_by_entry(tmp_path):
    records = records_of(20)
    parts = [chats.write(tmp_path / f"{at}.jsonl", records[at::2]) for at in range(2)]
    job = {"seq_len": 32, "micro_batch_size": 2}
    data = [{"path": parts[0], "loss_weight": 0.25}, parts[1]]
    plain = list(batches_of(job, data=parts))
    weighted = list(batches_of(job, data=data, loss_weight="score + 1"))
    assert list(weighted[0]) == [*plain[0], "loss_mask"] and not plain[0].is_weighted
    for was, now in zip(plain, weighted, strict=True):
        assert all((was[name] == now[name]).all() for name in was)
        assert was.step_weight == was.step_targets and now.is_weighted
        for id, weight in zip(now["input_ids"].ravel(), now["loss_mask"].ravel(), strict=True):
            n = id // 100
            assert weight in (0, 0.25 if n % 2 else records[n - 1]["score"] + 1)


def test_a_turn_has_its_own_weight(tmp_path):
    messages = chats.turns("a", "bb", "c", "dddd", "e", "f", "g", "hh")
    for at, flag in (1, {"weight": 0.5}), (5, {"weight": 0}), (7, {"loss_scale": "2"}):
        messages[at] |= flag
    data = chats.write(tmp_path / "a.jsonl", [{"messages": messages, "weight": 3}])
    job = {"data": data, "tokenizer": "builtin", "chat_template": chats.TEMPLATE, "seq_len": 128}
    job |= {"micro_batch_size": 1, "loss_weight": "weight"}

    def weights(**settings):
        mask = np.concatenate([it["loss_mask"].ravel() for it in batches_of(job, **settings)])
        return mask[mask > 0].tolist()

    turns = [0.5] * 3 + [1] * 5 + [2] * 3
    assert weights() == [3 * it for it in turns]
    assert weights(loss_per="document") == pytest.approx([3 * it / sum(turns) for it in turns])
    assert weights(ignore_fields="weight,loss_scale") == [3] * 11
    assert weights(train_on="last") == [6] * 3
    cut = {"seq_len": 7, "overlap": 1, "overflow": "split", "packing": "pad", "shuffle": False}
    assert weights(**cut) == weights()
    shares = [weights(cp_rank=rank, cp_size=2) for rank in range(2)]
    assert sorted(shares[0] + shares[1]) == sorted(weights())
    with pytest.raises(batchring.DataError, match=r"line 1: .*does not tell its answers apart"):
        weights(train_on="all")

    chats.write(data, [{"messages": messages}])
    assert weights(loss_weight=None, fields=["loss_mask"]) == turns
    with pytest.raises(batchring.DataError, match=r'line 1: .*only "loss_mask" can hold'):
        weights(loss_weight=None)
    options = ["--tokenizer", "builtin", "--chat-template", chats.TEMPLATE]
    assert "weight 0.5 then 1 then 2" in support.cli("preview", data, *options).stdout
    refusal = support.cli("prepare", data, *options, "--out", tmp_path / "out", status=1).stderr
    assert "line 1: an answer has a weight" in refusal


def test_what_would_lose_the_values_is_refused(tmp_path):
    job = job_of(tmp_path, records_of(3))
    for settings, said in [
        ({"loss_per": "document", "fields": ["input_ids", "labels"]}, "add it to fields"),
        ({"loss_weight": 0}, "above 0"),
        ({"carry": ["labels"]}, "a batch's own field"),
        ({"carry": list("abcdefghi")}, "the limit is 8"),
        ({"loss_weight": "score +"}, "loss_weight"),
    ]:
        with pytest.raises(batchring.SettingsError, match=said):
            batchring.Loader(**job | settings)
    for on_error in ("fail", "skip"):
        with pytest.raises(batchring.DataError, match='"scores"'):
            list(batches_of(job, carry="scores", on_error=on_error))


def test_prepared_data_takes_what_needs_no_fields(tmp_path):
    job, out = job_of(tmp_path, records_of(9)), tmp_path / "out"
    for flags in ["--carry", "score"], ["--loss-weight", "score"], ["--loss-per", "document"]:
        assert (
            flags[0][2:6]
            in support.cli("prepare", job["data"], *flags, "--out", out, status=2).stderr
        )
    file = tmp_path / "job.toml"
    file.write_text('data = "data.jsonl"\nseq_len = 32\nloss_weight = 2\nloss_per = "document"')
    support.cli("prepare", file, "--out", out)
    loader = batchring.Loader.from_job(out / "job.toml", micro_batch_size=2, fields=FIELDS)
    assert weights_by_record(loader) == pytest.approx(dict.fromkeys(range(1, 10), 2))
    with pytest.raises(batchring.DataError, match="no fields for carry"):
        list(batchring.Loader.from_job(out / "job.toml", micro_batch_size=2, carry="score"))


def test_the_commands_and_an_attached_reader_get_the_values(tmp_path, spawn):
    data = job_of(tmp_path, [records_of(1)[0] | {"score": 0.5}])["data"]
    flags = [data, "--seq-len", 32, "--carry", "meta.n", "--loss-weight", "score"]
    assert f"weight 0.5, meta.n {2**40 + 1}" in support.cli("preview", *flags).stdout
    support.cli("preview", *flags, "--html", tmp_path / "page.html")
    assert "weight 0.5" in (tmp_path / "page.html").read_text()
    [shown] = json.loads(support.cli("preview", *flags, "--json").stdout)["rows"][0]["segments"]
    assert (shown["weights"], shown["carry"]) == ([0.5], {"meta.n": 2**40 + 1})
    traced = json.loads(support.cli("trace", *flags, "--micro-batch-size", 1, "--json").stdout)
    assert (traced["loss_weight"], traced["carry"]) == (0.5, {"meta.n": 2**40 + 1})
    assert "is null or missing" in support.cli("inspect", data, "--carry", "m", status=1).stderr

    socket = tmp_path / "socket"
    spawn(support.EXECUTABLE, "serve", *flags, "--socket", socket)
    support.wait_until(socket.exists)
    with batchring.Loader.attach(socket, micro_batch_size=1) as loader:
        for _ in range(2):
            [batch] = loader
            assert batch["meta.n"][0] == 2**40 + 1 and batch["loss_mask"].max() == 0.5
            loader.reset()
    with pytest.raises(batchring.SettingsError, match="add it to fields"):
        batchring.Loader.attach(socket, micro_batch_size=1, fields=["labels"])


def test_the_cache_holds_the_values_of_each_setting(tmp_path):
    job = job_of(tmp_path, records_of(30))
    for settings in [
        {},
        {"loss_weight": "score"},
        {"loss_weight": "2 * score"},
        {"carry": "score"},
    ]:
        direct = list(map(support.digest, batches_of(job, **settings)))
        for workers in (1, 2):
            cached = batches_of(job, cache=tmp_path / "cache", workers=workers, **settings)
            assert list(map(support.digest, cached)) == direct


@pytest.mark.parametrize("has_cache", [False, True])
def test_a_replan_changes_the_settings_and_repeats_nothing(tmp_path, has_cache):
    """Every fifth record lacks its score, and so comes only under the plans that do not read it."""
    records = [it | {"score": 2 if n % 5 else None} for n, it in enumerate(records_of(60), 1)]
    job = job_of(tmp_path, records, on_error="skip", shuffle_tokens=200)
    job |= {"cache": tmp_path / "cache"} if has_cache else {}
    plans = [{"loss_weight": "score"}, {"loss_per": "document"}, {"carry": "score"}, {}]
    state, seen = None, Counter()
    for settings in plans:
        if state:
            with pytest.raises(
                batchring.StateError, match=r"(loss_\w+|carry) differs.*replan=True"
            ):
                batchring.Loader(**job | settings, state=state)
        loader = batchring.Loader(**job | settings, state=state, replan=True)
        weights = weights_by_record(itertools.islice(loader, 2 if settings else None))
        for n, weight in weights.items():
            targets = len(records[n - 1]["input_ids"]) - 1
            expected = {"loss_weight": 2 * targets, "loss_per": 1}.get(next(iter(settings), ""))
            assert weight == pytest.approx(expected or targets)
            assert n % 5 or "score" not in settings.values()
        state, seen = loader.state_dict(), seen + Counter(weights.keys())
    assert set(seen.values()) == {1} and all(n in seen for n in range(1, 61) if n % 5)
