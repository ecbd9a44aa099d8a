"""`batchring inspect` says what a run will do."""

import json
import os

import numpy as np
import pytest
import saving
import support
from saving import gz, jsonl, parquet, save
from support import cli


def inspect(*arguments):
    return json.loads(cli("inspect", *arguments, "--tokenizer=builtin", "--json").stdout)


def warnings_of(*arguments):
    return {warning["kind"]: warning["message"] for warning in inspect(*arguments)["warnings"]}


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    """A folder, and its documents' lengths."""
    folder, texts = tmp_path_factory.mktemp("corpus"), saving.prose(0, 9000)
    save(folder / "a.jsonl", jsonl([*texts[:6000], "", "\ud800"]))
    save(folder / "b\x1b[2J.jsonl.gz", gz(jsonl([*texts[6000:], None])))
    save(folder / "README.md", b"about")
    return folder, np.array([4] + [len(text.encode()) + 1 for text in texts])


def test_it_counts_what_is_in_the_files(corpus):
    folder, lengths = corpus
    report = inspect(folder)
    assert [file["format"] for file in report["files"]] == ["jsonl", "jsonl, gzip"]
    assert report["files_passed_over"] == [str(folder / "README.md")]
    assert (report["version"], report["share_read"]) == (1, 1)
    assert (report["documents"], report["tokens"]) == (lengths.size, lengths.sum())
    assert report["empty_documents"] == report["bad_records"] == report["repaired_records"] == 1
    assert '.jsonl.gz, line 3001: "text" is null' in report["bad_record_messages"][0]

    percents = {"min": 0, "median": 50, "p90": 90, "p99": 99, "max": 100}
    expected = {n: np.percentile(lengths, p, method="inverted_cdf") for n, p in percents.items()}
    assert report["lengths"] == pytest.approx(expected | {"mean": lengths.mean()})
    assert [found["max"] for found in report["histogram"]] == [4, 8, 16, 32, 64, 128, 256, 512]
    for found in report["histogram"]:
        inside = lengths[(found["min"] <= lengths) & (lengths <= found["max"])]
        assert (found["documents"], found["tokens"]) == (inside.size, inside.sum())


@pytest.mark.parametrize("settings", [{}, {"overflow": "drop"}, {"overlap": 9}], ids=str)
def test_each_packing_has_the_figures_of_a_real_run(corpus, settings):
    job = {"data": corpus[0], "seq_len": 300, "shuffle_tokens": 90_000, "on_error": "skip"}
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in (job | settings).items()]
    packings = inspect(*flags, "--global-batch-size=48")["packings"]
    assert [found["packing"] for found in packings] == ["best-fit", "concat", "pad", "crop"]
    for found in packings:
        run = job | ({} if found["packing"] == "crop" else settings) | {"micro_batch_size": 48}
        with support.open_loader(run, tokenizer="builtin", packing=found["packing"]) as loader:
            steps, stats = sum(1 for _ in loader), loader.stats()
        read = stats["read"]
        assert found == {
            "packing": found["packing"],
            "rows": stats["rows"],
            "steps": steps,
            "fill": pytest.approx(stats["fill"]),
            "cut_documents": read["split_documents"] + read["cropped_documents"],
            "dropped_documents": read["dropped_documents"],
            "lost_tokens": read["dropped_tokens"] + read["cropped_tokens"],
        }


@pytest.mark.parametrize("name", ["a.jsonl", "a.jsonl.gz", "a.parquet", "a.bin"])
def test_a_sample_estimates_the_whole(tmp_path, name):
    texts = saving.prose(0, 30_000)
    if name == "a.bin":
        saving.write_megatron(tmp_path / "a", support.builtin_ids(texts))
    else:
        write = {"a.jsonl": jsonl, "a.parquet": lambda texts: parquet({"text": texts})}
        save(tmp_path / name, write.get(name, lambda texts: gz(jsonl(texts)))(texts))
    whole, sample = inspect(tmp_path), inspect(tmp_path, "--sample=20%")
    assert 0.2 <= sample["share_read"] < 0.3
    for figure in "documents", "tokens":
        assert sample[figure] == pytest.approx(whole[figure], rel=0.05)
    assert sample["packings"][0]["steps"] == pytest.approx(whole["packings"][0]["steps"], rel=0.05)


@pytest.mark.parametrize("kind", ["plain", "archives"])
def test_the_range_of_a_sample_holds_the_truth_and_is_no_wider_than_it_must_be(tmp_path, kind):
    """Each file has documents of its own length, and metadata of its own size."""
    rng = np.random.default_rng(0)
    for number in range(60 if kind == "plain" else 200):
        length, notes = rng.integers(50, 400, 2)
        count = (250_000 if kind == "plain" else 5000) // (length + notes)
        text = rng.bytes(count * length).hex()
        records = [{"text": text[n * length :][:length], "n": "-" * notes} for n in range(count)]
        lines = "".join(json.dumps(it) + "\n" for it in records).encode()
        name, data = (".jsonl", lines) if kind == "plain" else (".jsonl.gz", gz(lines))
        save(tmp_path / f"{number}{name}", data)
    whole = inspect(tmp_path)
    flags = [tmp_path, "--sample=15%", "--shuffle-files=16"]
    samples = [inspect(*flags, f"--seed={seed}") for seed in range(20)]
    for figure in "documents", "tokens":
        low, high = np.array([it["ranges"][figure] for it in samples]).T
        error = np.std([it[figure] for it in samples])
        assert np.sum((low <= whole[figure]) & (whole[figure] <= high)) >= 18
        assert np.mean(high - low) < 10 * error
    assert "ranges" not in whole and samples[0]["ranges"]["from_starts"] == (kind == "archives")
    low, high = samples[0]["ranges"]["tokens"]
    assert f"{low:,} to {high:,} tokens" in cli("inspect", *flags, "--tokenizer=builtin").stdout


def test_a_few_huge_documents_do_not_throw_a_sample_off(tmp_path):
    texts = [text * (3000 if n % 4000 == 0 else 1) for n, text in enumerate(["ab" * 90] * 12_000)]
    data, tokens = save(tmp_path / "a.jsonl", jsonl(texts)), sum(len(it) + 1 for it in texts)
    for seed in range(4):
        sample = inspect(data, "--sample=10%", f"--seed={seed}")
        assert sample["tokens"] == pytest.approx(tokens, rel=0.05)


def test_a_warning_about_one_source_of_a_mixture_speaks_of_that_source(tmp_path):
    save(tmp_path / "a.jsonl.gz", gz(jsonl(saving.prose(0, 300))))
    save(tmp_path / "b.jsonl", jsonl(saving.prose(1, 3000)))
    job = 'data = [{path = "a.jsonl.gz", weight = 1}, {path = "b.jsonl", weight = 1}]'
    flags = [save(tmp_path / "job.toml", job.encode()), "--repeat", "--shuffle-tokens=999"]
    warning = warnings_of(*flags)["poor-shuffle"]
    assert "a.jsonl.gz is 100% of its source" in warning
    assert warning in cli("preview", *flags, "--tokenizer=builtin").stdout


def test_it_warns_of_one_long_run_and_not_of_the_cures(tmp_path):
    texts, small_window = saving.prose(0, 3000), "--shuffle-tokens=50000"
    archive = save(tmp_path / "a.jsonl.gz", gz(jsonl(texts)))
    table = save(tmp_path / "a.parquet", parquet({"text": texts}))
    assert "batchring prepare" in warnings_of(archive, small_window)["poor-shuffle"]
    assert "smaller row groups" in warnings_of(table, small_window)["poor-shuffle"]

    save(table, parquet({"text": texts}, row_group_size=200))
    cli("prepare", archive, "--tokenizer=builtin", "--out", tmp_path / "prepared")
    for cured in table, tmp_path / "prepared", save(tmp_path / "a.jsonl", jsonl(texts)):
        assert warnings_of(cured, small_window) == {}

    # Zeros may follow a gzip member, and a sample never gets to them.
    os.truncate(archive, 1 << 30)
    assert "a resume may decode" in warnings_of(archive, "--sample=1e-9")["slow-resume"]


def test_it_warns_of_bad_records_and_no_documents(tmp_path):
    save(tmp_path / "train-0.jsonl", jsonl(["a", None]))
    empty = save(tmp_path / "validation/0.jsonl", jsonl([""]))
    assert set(warnings_of(tmp_path)) == {"bad-records"}
    assert warnings_of(tmp_path / "train*", "--on-error=skip") == {}
    assert "a job on this data fails" in cli("inspect", empty, "--tokenizer=builtin").stdout


def test_the_text_has_the_figures_and_no_control_characters(corpus):
    folder, lengths = corpus
    text = cli("inspect", folder, "--tokenizer=builtin", "--global-batch-size=8").stdout
    lines = [line.split() for line in text.splitlines()]
    assert ["tokens", f"{lengths.sum():,}"] in lines
    assert ["pad", "9,001", "1,126", f"{lengths.mean() / 2048:.2%}", "0", "0", "0"] in lines
    assert "README.md" in text and "line 3001" in text and "\x1b" not in text
