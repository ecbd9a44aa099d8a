"""`demo`, `preview`, and what all commands have in common."""

import json
import re

import pytest
import support
from support import cli, write_jsonl

GPT2 = "openai-community/gpt2"


def test_the_demo_needs_nothing_and_leaves_nothing(tmp_path):
    env = {"HOME": tmp_path, "TMPDIR": tmp_path, "PATH": "/nowhere", "RANK": 1, "WORLD_SIZE": 2}
    shown = cli("demo", cwd=tmp_path, env=env).stdout
    daemon, reader = re.findall(r"pid (\d+)", shown)
    assert daemon != reader and len(re.findall(r"^row \d", shown, re.MULTILINE)) == 3

    passages = (support.ROOT / "src/cli/demo_corpus.txt").read_bytes()
    copies = int(re.findall(r"over (\d+) copies", shown)[0])
    assert f" {len(passages) * copies} tokens in " in shown and "M tokens/s" in shown
    assert not list(tmp_path.iterdir())


@pytest.mark.network
def test_preview_marks_segments_untrained_tokens_and_padding(tmp_path):
    data = write_jsonl(tmp_path / "data.jsonl", ["Hello world", "Bye now\x1b[2J"])
    shown = cli("preview", data, "--tokenizer", GPT2, "--seq-len", 12, "--shuffle=false").stdout
    assert shown.splitlines()[:8] == [
        "row 0: 11 tokens, 9 trained, 1 padding",
        "  segment 0..3",
        "    text ‹Hello› world<|endoftext|>",
        "    ids  ‹15496› 995 50256",
        "  segment 3..11",
        r"    text ‹By›e now\u{1b}[2J<|endoftext|>",
        "    ids  ‹3886› 68 783 215 58 17 41 50256",
        "  padding 11..12, id 50256",
    ]


def test_preview_shows_the_rows_that_a_loader_gets(numbered):
    job, _ = numbered(support.random_lengths(0, 50, 30), micro_batch_size=6, overlap=3, seed=9)
    flags = ["--tokenizer", job["tokenizer"], "--seq-len=16", "--overlap=3", "--seed=9"]
    rows = json.loads(cli("preview", job["data"], *flags, "--rows=6", "--json").stdout)["rows"]
    batch = next(iter(support.open_loader(job)))
    assert [row["input_ids"] for row in rows] == batch["input_ids"].tolist()
    assert [row["labels"] for row in rows] == batch["labels"].tolist()
    lengths = [[len(segment) for segment in row] for row in support.rows_of(batch)]
    assert [[segment["length"] for segment in row["segments"]] for row in rows] == lengths


def test_preview_json_of_version_1(tmp_path):
    data = write_jsonl(tmp_path / "data.jsonl", ["ab", "é"])
    flags = ["--tokenizer=builtin", "--seq-len=7", "--shuffle=false", "--json"]
    shown = json.loads(cli("preview", data, *flags).stdout)
    pinned = json.loads((support.FIXTURES / "preview-v1.json").read_text())
    assert shown.pop("read").items() >= pinned.pop("read").items() and shown == pinned


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["data.jsonl", "--tokenizer=builtin", "--seq-len=-4"], 2, "seq_len must be"),
        (["data.jsonl", "--tokeniser=builtin"], 2, "--tokenizer"),
        (["--tokenizer=builtin"], 2, "data is missing"),
        (["none.jsonl", "--tokenizer=builtin"], 1, "does not exist"),
        (["data.jsonl", "--tokenizer=builtin", "--text-key=body"], 1, 'its keys are ["text"]'),
    ],
)
def test_errors_go_to_stderr_with_a_status(tmp_path, arguments, status, message):
    write_jsonl(tmp_path / "data.jsonl", ["a"])
    done = cli("preview", *arguments, cwd=tmp_path, status=status)
    assert done.stdout == "" and done.stderr.startswith("error: ") and message in done.stderr


def test_a_closed_pipe_is_a_quiet_end(tmp_path, spawn):
    support.write_prose(tmp_path / "data.jsonl", 0, documents=2000)
    process = spawn(support.EXECUTABLE, "preview", tmp_path, "--tokenizer=builtin", "--rows=999")
    process.stdout.close()
    assert process.wait() == 0 and process.stderr.read() == ""
