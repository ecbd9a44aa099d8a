"""`batchring prepare job.toml`, and looking at what it wrote."""

import json
import re
import shutil

import pytest
import saving
import support
from saving import jsonl, save
from support import cli

import batchring

MIXTURE = """
tokenizer = "builtin"
seq_len = 64
epoch_tokens = 30_000
packing = "pad"
shuffle = false
seed = 5
text_key = "body"

[[data]]
path = "web.jsonl"
weight = [[0, 3], [1e4, 1]]
holdout = 0.2
where = "body[0] != '7'"

[[data]]
name = "../Test/*"
path = "code"
weight = 1
text_key = "text"
"""


def write_bodies(path, count):
    support.write_jsonl(path, [f"{n} of {path.stem}" for n in range(count)], key="body")


@pytest.fixture
def job_file(tmp_path):
    write_bodies(tmp_path / "web.jsonl", 500)
    for split in "train", "validation", "test":
        save(tmp_path / f"code/{split}.jsonl", jsonl(f"{n} for {split}" for n in range(50)))
    return save(tmp_path / "job.toml", MIXTURE.encode())


def run_of(job_file, **settings):
    fields = [*support.ALL_FIELDS, "source_ids"]
    with batchring.Loader.from_job(job_file, micro_batch_size=64, fields=fields, **settings) as it:
        return [support.digest(batch) for batch in it], [s["name"] for s in it.stats()["sources"]]


def folders_in(out):
    return {str(it.parent.relative_to(out)) for it in out.rglob("batchring.json")}


def test_a_prepared_mixture_gives_the_rows_of_the_raw_one_on_both_sides(tmp_path, job_file):
    out = tmp_path / "out"
    assert "job.toml" not in cli("prepare", job_file, "--out", out, "--shard=1/2").stdout
    assert "not finished" in saving.error_of(out, tokenizer=None)
    assert f"{out}/job.toml" in cli("prepare", job_file, "--out", out, "--shard=0/2").stdout
    sides = {f"{it}/{side}" for it in ("web-jsonl", "Test") for side in ("train", "validation")}
    assert folders_in(out) == sides and not list(out.rglob(".*"))

    moved = out.rename(tmp_path / "moved")
    for split in {}, {"split": "validation"}:
        assert run_of(moved / "job.toml", **split) == run_of(job_file, **split)


def test_a_source_may_hold_nothing_out(tmp_path):
    saving.save(tmp_path / "tiny.jsonl", saving.jsonl(["a"]))
    saving.save(tmp_path / "web.jsonl", saving.jsonl(f"text {n}" for n in range(50)))
    text = """tokenizer = "builtin"\nseq_len = 16\nmax_passes = 1\nshuffle = false\nholdout = 0.2
        [[data]]\npath = "tiny.jsonl"\nweight = 1\nholdout = 1e-9
        [[data]]\npath = "web.jsonl"\nweight = 1"""
    job = saving.save(tmp_path / "job.toml", text.encode())
    for shard in "0/2", "1/2":
        cli("prepare", job, "--out", tmp_path / "out", "--shard", shard)
    for settings in {}, {"split": "validation"}, {"split": "validation", "exclude": [2**40 + 1]}:
        assert run_of(tmp_path / "out/job.toml", **settings) == run_of(job, **settings)
    for path in job, tmp_path / "out/job.toml":
        report = json.loads(
            cli("inspect", path, "--split=validation", "--tokens=9", "--json").stdout
        )
        assert [it["tokens"] for it in report["plan"]["sources"]] == [0, 9]
        assert report["warnings"] == []


def test_every_setting_is_either_spent_or_passed_on(tmp_path, job_file):
    """A new setting belongs in one of these, and if it is spent, in the command's own list too."""
    spent = {"format": "jsonl", "config": "none", "split": "train", "keep_duplicates": True}
    spent |= {"shuffle_files": 3, "where": "body", "holdout": 0.1}
    spent |= {"holdout_by": "body", "ignore_fields": "x", "id_key": "body", "exclude": [2**40]}
    spent |= {"tokenizer": "builtin", "bos": "auto", "eos": "auto", "split_special_tokens": True}
    spent |= {"chat_template": "{{ messages }}", "train_on": "all", "on_error": "skip"}
    spent |= {"cache": str(tmp_path / "cache"), "cache_bytes": 1 << 30}
    instead_of_text = {"messages_key": "m", "prompt_key": "p", "completion_key": "c"}
    passed_on = {"keep": 0.5, "pad_id": 1, "seq_len": 32, "packing": "pad", "overflow": "split"}
    passed_on |= {"overlap": 2, "shuffle": True, "seed": 3, "shuffle_tokens": 99, "repeat": False}
    passed_on |= {"stream_version": 2, "epoch_tokens": 999, "max_passes": 2, "max_tokens": 9999}
    passed_on |= {"workers": 1, "objective": "next-token", "loss_weight": 2, "loss_per": "token"}
    # The tests of each objective prepare its data.
    others = {"carry", "mask_rate", "fim_rate", "fim_spm_rate", "fim_tokens"}
    flags = re.findall(r"^ +--([a-z-]+)", cli("prepare", "--help").stdout, re.MULTILINE)
    names = {flag.replace("-", "_") for flag in flags} - {"out", "shard", "job", "data"}
    assert names == {*spent, *instead_of_text, "text_key", "template", *passed_on, *others}

    save(tmp_path / "chat.jsonl", b'{"p": "a", "c": "b", "body": "c"}')
    data = [{"path": "web.jsonl", "text_key": "body"}]
    data += [{"path": "web.jsonl", "template": "{{ body }}"}]
    data.append({"path": "chat.jsonl", "split": "train", "holdout": 1e-9, **instead_of_text})

    def lines(settings):
        return [f"{name} = {json.dumps(value)}" for name, value in settings.items()]

    entries = [line for it in data for line in ["[[data]]", "weight = 1", *lines(it)]]
    job_file.write_text("\n".join(lines(spent | passed_on) + entries))
    cli("prepare", job_file, "--out", tmp_path / "out")
    top, *entries = (tmp_path / "out/job.toml").read_text().split("[[data]]")
    assert set(top.strip().splitlines()[1:]) == set(lines(passed_on))
    assert [re.findall(r"(\w+) =", it) for it in entries] == [["name", "path", "weight"]] * 3


def test_a_source_is_added_and_no_job_file_is_replaced(tmp_path, job_file):
    out, written = tmp_path / "out", tmp_path / "out/job.toml"
    cli("prepare", job_file, "--out", out)
    first = written.read_text()
    assert cli("prepare", job_file, "--out", out).stdout.count("already prepared") == 4

    # This source is too small to have a document on the other side.
    write_bodies(tmp_path / "tiny.jsonl", 1)
    job_file.write_text(MIXTURE + '[[data]]\npath = "tiny.jsonl"\nweight = 0.1\nholdout = 1e-9\n')
    done = cli("prepare", job_file, "--out", out, status=2)
    assert done.stdout.count("already prepared") == 4 and "remove or rename it" in done.stderr
    assert written.read_text() == first
    written.unlink()
    cli("prepare", job_file, "--out", out)
    assert run_of(written) == run_of(job_file)


def test_one_source_is_one_folder_or_its_two_splits(tmp_path, job_file):
    job_file.write_text('data = "web.jsonl"\ntext_key = "body"\nseq_len = 32\nshuffle = false')
    for name, settings, folders in [
        ("plain", {}, {"."}),
        ("both", {"holdout": 0.5}, {"train", "validation"}),
        ("one", {"holdout": 0.5, "split": "validation"}, {"."}),
    ]:
        settings["tokenizer"] = "builtin"
        flags = [f"--{key}={value}" for key, value in settings.items()]
        cli("prepare", job_file, *flags, "--out", tmp_path / name)
        assert folders_in(tmp_path / name) == folders
        assert run_of(tmp_path / name / "job.toml") == run_of(job_file, **settings)


def test_a_folder_that_has_one_side_of_a_holdout_stays_as_it_is(tmp_path, job_file):
    job_file.write_text('data = "web.jsonl"\nseq_len = 32\nshuffle = false')
    settings = {"tokenizer": "builtin", "text_key": "body", "holdout": 0.5}
    flags = ["--tokenizer=builtin", "--text-key=body", "--holdout=0.5", "--out", tmp_path / "out"]
    cli("prepare", tmp_path / "web.jsonl", *flags)
    assert "already prepared" in cli("prepare", job_file, *flags).stdout
    assert run_of(tmp_path / "out/job.toml") == run_of(job_file, **settings)


def test_a_mistake_is_found_before_anything_is_written(tmp_path, job_file):
    notes = save(tmp_path / "out/notes.txt", b"mine")
    assert "has other files" in cli("prepare", job_file, "--out", notes.parent, status=2).stderr
    job_file.write_text(MIXTURE + '[[data]]\npath = "none.jsonl"\nweight = 1\n')
    assert "none.jsonl" in cli("prepare", job_file, "--out", tmp_path / "new", status=1).stderr
    job_file.write_text('tokenizer = "builtin"\ndata = [{path = "code", keep = 0.5}, "web.jsonl"]')
    error = cli("prepare", job_file, "--out", tmp_path / "new", status=2).stderr
    assert "cannot differ in keep" in error
    assert list(notes.parent.iterdir()) == [notes] and not (tmp_path / "new").exists()


def test_a_preview_of_a_prepared_folder_has_the_text(tmp_path, numbers):
    tokenizer = shutil.copytree(numbers, tmp_path / "tokenizer")
    data, out = save(tmp_path / "a.jsonl", jsonl(["5 6 7", "8 9"])), tmp_path / "out"
    cli("prepare", data, "--tokenizer", tokenizer, "--out", out)

    def texts(*arguments):
        done = cli("preview", *arguments, "--shuffle=false", "--json")
        return [it["text"] for it in json.loads(done.stdout)["rows"][0]["segments"]], done.stderr

    expected = texts(data, "--tokenizer", tokenizer)
    assert texts(out) == expected and "5 6 7" in expected[0][0]
    moved = tokenizer.rename(tmp_path / "moved")
    shown, warning = texts(out)
    assert shown == ["", ""] and "give --decode-with" in warning
    assert texts(out, "--decode-with", moved) == expected
    assert "not those that made" in cli("preview", out, "--decode-with=builtin", status=2).stderr
