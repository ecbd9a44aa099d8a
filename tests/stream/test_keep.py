"""`keep` gives each document its chance in each pass, by the draw of docs/internals/stream.md."""

import json
from collections import Counter

import pytest
import support
from records import tables
from saving import error_of, jsonl, save
from stream import ids, plans

import batchring

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def kept(source, chance, **where):
    """The tokens that a pass gives."""
    gone = {at for at, it in enumerate(source.ids) if not ids.is_kept(it, chance, **where)}
    return source.tokens_without(gone)


@pytest.mark.parametrize("kind", ["gzip", "megatron"])
def test_each_epoch_and_each_pass_draws_anew(tmp_path, kind):
    source = plans.Source(tmp_path, 0, kind, documents=120)
    job = {"data": str(source.path), "keep": 0.3, "seed": 7, "repeat": False}
    with plans.open_rank(job) as loader:
        epochs = [Counter(plans.take(loader)) for _ in range(2)]
        counts = loader.stats()["read"]
    assert epochs == [kept(source, 0.3, seed=7, epoch=epoch) for epoch in range(2)]
    assert (
        counts["unkept_tokens"]
        == (source.tokens - epochs[0]).total() + (source.tokens - epochs[1]).total()
    )
    assert 0.6 < counts["unkept_documents"] / counts["documents"] < 0.8

    passes = [kept(source, 0.3, seed=7, number=number) for number in range(3)]
    assert Counter(plans.run(job | {"max_passes": 3})[0]) == sum(passes, Counter())


def test_weights_count_the_tokens_that_are_kept(tmp_path):
    one, other = (plans.Source(tmp_path / str(it), it, "gzip", documents=300) for it in range(2))
    tokens, _ = plans.run({"data": [one.entry(1) | {"keep": 0.2}, other.entry(1)]}, steps=60)
    assert one.among(tokens).total() / len(tokens) == pytest.approx(0.5, abs=0.03)


def test_a_pass_that_gives_nothing_by_chance_stops_nothing(tmp_path):
    source = plans.Source(tmp_path, 0, "gzip", documents=2, files=1)
    assert not kept(source, 0.05) and not kept(source, 0.05, number=1)
    for data in str(source.path), [source.entry(1)]:
        assert set(plans.run({"data": data, "keep": 0.05}, steps=3)[0]) == set(source.tokens)
    with pytest.raises(batchring.DataError, match="exclude or keep leaves out every document"):
        plans.run({"data": [source.entry(1)], "keep": 1e-9}, steps=1)


def test_inspect_has_the_first_epochs_rows_and_the_mean_of_a_pass(tmp_path):
    source = plans.Source(tmp_path, 0, "gzip", documents=200)
    job = {"data": str(source.path), "keep": 0.25, "exclude": source.ids[:50], "repeat": False}
    with plans.open_rank(job) as loader:
        rows = sum(batch.num_rows for batch in loader)
    flags = ["--seq-len=16", "--shuffle-tokens=600", "--keep=0.25", f"--exclude={source.ids[:50]}"]
    report = json.loads(support.cli("inspect", tmp_path, *flags, "--tokens=1e4", "--json").stdout)
    assert report["packings"][0]["rows"] == rows
    expected = source.tokens_without(range(50)).total() / 4
    assert report["plan"]["sources"][0]["pass_tokens"] == pytest.approx(expected, abs=0.5)


def test_what_is_no_chance_is_refused(tmp_path):
    path = save(tmp_path / "a.jsonl", jsonl("ab"))
    for wrong in 0, 2, "-0.5", "nan", True, "":
        assert "keep must be a chance" in error_of(path, batchring.SettingsError, keep=wrong)
    options = ["--tokenizer=builtin", "--keep=0.5", "--out", tmp_path / "out"]
    assert "use where" in support.cli("prepare", path, *options, status=2).stderr


def scored(count):
    return [
        {"text": f"text {n}", "meta": {"score": n % 7 - 0.5}, "score": n % 7 - 0.5}
        for n in range(count)
    ]


@pytest.mark.parametrize("kind", tables.ALL)
def test_an_expression_gives_each_document_its_chance(tmp_path, kind):
    records = scored(200)
    path = tables.write(tmp_path, kind, records, rows_a_group=30)
    score = "score" if kind == "csv" else "meta.score"
    by_share = [
        it["text"] for it in records if ids.is_kept(ids.of_text(it["text"]), it["score"] / 5)
    ]
    assert tables.texts(path, keep=f"{score} / 5") == by_share
    texts, counts = tables.read(path, keep=f"{score} >= 4", where="score < 5")
    assert texts == [it["text"] for it in records if 4 <= it["score"] < 5]
    assert counts["unkept_documents"] == sum(it["score"] < 4 for it in records)


@pytest.mark.parametrize(("kind", "version"), [("parquet", 1), ("parquet", 2), ("arrow", 1)])
def test_the_columns_that_it_reads_move_no_position(tmp_path, kind, version):
    records = [
        {"prompt": f"{n}", "completion": "a", "notes": "-" * 40_000 * (n < 60)} for n in range(120)
    ]
    data = str(tables.write(tmp_path, kind, records, rows_a_group=20))
    job = {"data": data, "tokenizer": "builtin", "stream_version": version, "shuffle_files": 64}
    job |= {
        "shuffle_tokens": 60,
        "template": {"prompt": "{{ prompt }}", "completion": "{{ completion }}"},
    }

    def positions(**settings):
        with plans.open_rank(job | settings | {"repeat": False}) as loader:
            return [(plans.tokens_of(it), loader.state_dict()["sources"]) for it in loader]

    # Those of `where` do, which is why a replan cannot change it.
    assert positions(keep="notes != 'x'") == positions() != positions(where="notes != 'x'")


def test_a_replan_raises_the_bar(tmp_path):
    source = plans.Source(tmp_path, 0, "parquet", documents=200)
    score = f"input_ids[0] // {plans.IDS_A_DOCUMENT} % 5 + 1"
    job = {"data": str(source.path), "keep": f"({score}) / 5", "repeat": False}
    before, state = plans.run(job, steps=10)
    job["keep"] = f"{score} >= 5"
    with pytest.raises(batchring.StateError, match=r"keep differs.*replan=True"):
        plans.run(job, state, replan=False)
    best = source.tokens_without({at for at in range(200) if at % 5 != 4})
    assert Counter(plans.run(job, state)[0]) == best - Counter(before)


def test_it_leaves_held_out_splits_whole(tmp_path):
    records = scored(100)
    for name in "train", "valid", "test":
        (tmp_path / name).mkdir()
        tables.write(tmp_path / name, "jsonl", records[: 100 - len(name)])
    for settings in {"split": "validation", "holdout": 0.5}, {"split": "dev"}, {"split": "test"}:
        whole = tables.texts(tmp_path, **settings)
        assert tables.texts(tmp_path, **settings, keep="score >= 4") == whole
        assert tables.texts({"path": tmp_path, "keep": 0.1}, **settings) == whole
    best = [it["text"] for it in records[:95] if it["score"] >= 4]
    assert tables.texts(tmp_path, split="train", keep="score >= 4") == best


def test_a_record_without_a_chance_is_bad_and_keeps_its_place(tmp_path):
    records = [
        {"text": "a", "p": 1},
        {"text": "b", "p": None},
        {"text": "c", "p": 50},
        {"text": "d", "p": 1},
    ]
    path = tables.write(tmp_path, "jsonl", records)
    assert f"{path}, line 2: keep" in error_of(path, keep="p")
    assert "line 3: keep gives 50" in error_of(path, keep="p", exclude=[ids.of_text("b")])
    assert "line 3: keep gives 50" in error_of(path, keep="p", on_error="skip")
    texts, counts = tables.read(path, keep="p >= 1", on_error="skip")
    assert (texts, counts["bad_records"], counts["documents"]) == (["a", "c", "d"], 1, 4)

    assert 'no field "q"' in error_of(path, keep="q", on_error="skip")
    assert 'no field "q"' in error_of(path, keep="q / 5", on_error="skip")
    assert 'no column "q"' in error_of(tables.write(tmp_path, "parquet", records), keep="q")
    assert "keep" in error_of(path, batchring.SettingsError, keep="p +")
    assert "already tokenized" in error_of(support.FIXTURES / "prepared-v1", keep="p")
