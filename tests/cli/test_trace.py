"""`batchring trace`, against what the ranks of a run were given."""

import itertools
import json

import chats
import pytest
import saving
import support
from saving import array, gz, jsonl, parquet, save, zst
from support import cli

import batchring

FIELDS = ["input_ids", "attention_mask", "cu_seqlens", "document_ids", "source_ids"]
JOB = """
tokenizer = "builtin"
seq_len = 64
shuffle_tokens = 2000
epoch_tokens = 12_000
data = [{ path = "web", weight = 2 }, { path = "books", weight = 1 }]
"""


def trace(*arguments, **options):
    return list(map(json.loads, cli("trace", *arguments, "--json", **options).stdout.splitlines()))


def flags_of(settings):
    return [f"--{name.replace('_', '-')}={json.dumps(it)}" for name, it in settings.items()]


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    """A job file, and each document's text by its file and its line or row."""
    folder, texts = tmp_path_factory.mktemp("trace"), {}

    def write(name, encode, first=1, stride=1):
        own = [f"{name}{it}" for it in saving.prose(len(texts), 25, longest=150)]
        save(folder / name, encode(own))
        texts.update({(str(folder / name), first + stride * n): it for n, it in enumerate(own)})

    write("web/a.jsonl", lambda it: b"\xef\xbb\xbf" + jsonl(it).replace(b"\n", b"\r\n\n"), stride=2)
    write("web/b.jsonl.gz", lambda it: gz(jsonl(it)))
    write("web/c.jsonl.zst", lambda it: zst(jsonl(it[:9])) + zst(jsonl(it[9:])))
    write("books/d.parquet", lambda it: parquet({"text": it}, row_group_size=7))
    write("books/e.json", lambda it: array(it, indent=1), first=2, stride=3)
    write("books/f.csv", lambda it: "\n".join(["text", *(f'"{t}"' for t in it)]).encode(), first=2)
    return save(folder / "job.toml", JOB.encode()), texts


def segments_of(batch):
    """The row, the column, the source, the document's id and the tokens of each segment."""
    width, ids = batch["input_ids"].shape[1], batch["input_ids"].ravel().tolist()
    bounds = itertools.pairwise(batch["cu_seqlens"].tolist())
    for (start, end), id in zip(bounds, batch["document_ids"].tolist(), strict=True):
        if id:
            source = ["web", "books"][batch["source_ids"].ravel()[start]]
            yield *divmod(start, width), source, str(id), ids[start:end]


def run_ranks(job_file, settings):
    """Each segment by its step, rank, micro-step, row and column; and each step's state."""
    seen, states = {}, {}
    loaders = [
        batchring.Loader.from_job(job_file, rank=rank, fields=FIELDS, **settings)
        for rank in range(settings["world_size"])
    ]
    for rank, loader in enumerate(loaders):
        with loader:
            for batch in loader:
                for row, column, *rest in segments_of(batch):
                    seen[batch.step, rank, batch.micro_step, row, column] = rest
                states[batch.step + 1] = loader.state_dict()
    return seen, states


def as_delivered(documents, texts):
    """What the lines say that the ranks got, with the tokens taken from the files."""
    found = {}
    for it in documents:
        text = texts[it["file"], it.get("line") or it["row"]]
        [ids] = support.builtin_ids([text])
        assert it["tokens"] == sum(segment["length"] for segment in it["segments"])
        assert (it["document_tokens"], it["first_words"][:9]) == (len(ids), text[:9])
        for at in it["segments"]:
            place = it["step"], it["rank"], at["micro_step"], at["row"], at["column"]
            found[place] = [it["source"], it["id"], ids[at["start"] :][: at["length"]]]
    return found


@pytest.mark.parametrize(
    "deal",
    [
        {"global_batch_size": 12},
        {"global_batch_size": [[0, 6], [5, 18]], "balance": False},
        {"global_batch_tokens": 700},
    ],
    ids=str,
)
def test_it_lists_what_each_rank_got_with_its_file_and_line(tmp_path, corpus, deal):
    job_file, texts = corpus
    settings = deal | {"micro_batch_size": 2, "world_size": 3}
    seen, states = run_ranks(job_file, settings)
    flags = [job_file, *flags_of(settings)]
    assert as_delivered(trace(*flags, "--steps=0-999"), texts) == seen

    state = save(tmp_path / "state.json", json.dumps(states[3]).encode())
    some = trace(*flags, "--state", state, "--steps=4-7", "--rank=2")
    expected = {at: it for at, it in seen.items() if 4 <= at[0] <= 7 and at[1] == 2}
    assert as_delivered(some, texts) == expected
    assert {it["step"] for it in trace(*flags, "--state", state)} == {3}


def test_it_follows_a_replan_that_excludes_a_document(tmp_path, corpus):
    job_file, texts = corpus
    settings = {"micro_batch_size": 4, "world_size": 1}
    junk = trace(job_file, *flags_of(settings), "--steps=6")[0]["id"]
    replan = {"state": run_ranks(job_file, settings)[1][5], "replan": True, "exclude": [int(junk)]}
    seen, states = run_ranks(job_file, settings | replan)
    state = save(tmp_path / "state.json", json.dumps(states[6]).encode())
    flags = [job_file, *flags_of(settings), f"--exclude=[{junk}]"]
    found = trace(*flags, "--state", state, "--steps=6-999")
    assert as_delivered(found, texts) == {at: it for at, it in seen.items() if at[0] >= 6}
    assert junk not in {it["id"] for it in found} and trace(*flags, "--id", junk)[0]["id"] == junk


def test_a_prepared_job_leads_back_to_the_raw_records(tmp_path, corpus):
    job_file, texts = corpus
    cli("prepare", job_file, "--out", tmp_path / "out")
    prepared, settings = tmp_path / "out/job.toml", {"micro_batch_size": 8, "world_size": 1}
    documents = trace(prepared, *flags_of(settings), "--steps=0-999")
    assert as_delivered(documents, texts) == run_ranks(prepared, settings)[0]
    [whole] = trace(prepared, "--id", documents[0]["id"])
    assert whole["file"] == documents[0]["file"] and whole["text"].startswith(whole["first_words"])


@pytest.fixture
def few(tmp_path):
    texts = ["short", "one\ntwo \x1b[2J" + " and so on" * 9]
    data = save(tmp_path / "a\x1b.jsonl", jsonl(texts))
    return [data, "--tokenizer=builtin", "--seq-len=40", "--shuffle=false", "--packing=concat"]


def test_a_document_has_one_line_of_text_in_a_step(tmp_path, few):
    flags = [*few, "--micro-batch-size=2", "--steps=0-2"]
    short, long, _ = (it["id"] for it in trace(*flags))
    done, path = cli("trace", *flags), f"{tmp_path}/a\\u{{1b}}.jsonl"
    words = r"one\ntwo \u{1b}[2J and so on and so on and so on and s"
    cells = [[it.strip() for it in line.split("  ") if it] for line in done.stdout.splitlines()]
    assert cells == [
        ["step", "rank", "source", "id", "tokens", "record", "text"],
        ["0", "0", r"a\u{1b}.jsonl", short, "6", f"{path}, line 1", "short<|endoftext|>"],
        ["0", "0", r"a\u{1b}.jsonl", long, "74/103", f"{path}, line 2", words],
        ["1", "0", r"a\u{1b}.jsonl", long, "29/103", f"{path}, line 2", words],
    ]
    assert "ends before step 2" in done.stderr


def test_an_id_shows_its_document_whole(few):
    flags = [*few, "--micro-batch-size=2"]
    id, text = trace(*flags)[1]["id"], "one\ntwo \x1b[2J" + " and so on" * 9
    [found] = trace(*few[:2], "--id", id)
    assert (found["line"], [found["input_ids"]]) == (2, support.builtin_ids([text]))
    assert found["text"] == text + chats.END and "step" not in found
    assert [it["step"] for it in trace(*flags, "--steps=0-1", "--id", id)] == [0, 1]
    shown = cli("trace", *few, "--id", id).stdout
    assert shown.endswith("\n\n" + text.replace("\x1b", r"\u{1b}") + chats.END + "\n")


@pytest.mark.parametrize(
    ("flags", "status", "message"),
    [
        (["--id=7"], 2, "as trace prints it"),
        ([f"--id={1 << 40}"], 1, "no document of this job"),
        ([f"--id={1 << 40}", "--steps=0"], 1, "leave --steps out"),
        (["--steps=5-4"], 2, "the first and the last"),
        (["--steps=9-12"], 2, "ends before step 9"),
        (["--rank=1"], 2, "rank and world_size together"),
    ],
)
def test_what_cannot_be_found_is_an_error(few, flags, status, message):
    done = cli("trace", *few, "--micro-batch-size=2", *flags, status=status)
    assert message in done.stderr and done.stdout == ""


def test_conversations_go_by_their_answers_and_token_files_by_their_numbers(tmp_path):
    records = [{"messages": chats.turns("Who?", it, system="Be brief. " * 9)} for it in "AB"]
    data, flags = chats.write(tmp_path / "a.jsonl", records), ["--seq-len=400", "--shuffle=false"]
    flags.append("--micro-batch-size=1")
    found = trace(data, *flags, "--tokenizer=builtin", "--chat-template", chats.TEMPLATE)
    assert [it["first_words"] for it in found] == [f"{it}{chats.END}\n" for it in "AB"]

    saving.write_megatron(tmp_path / "b", [[104, 105, 33], [111, 107]])
    for decoding, words in (
        ([], ["104 105 33", "111 107"]),
        (["--decode-with=builtin"], ["hi!", "ok"]),
    ):
        found = trace(tmp_path / "b", *flags, *decoding)
        assert [(it["document"], it["first_words"]) for it in found] == list(enumerate(words, 1))


@pytest.mark.slow
def test_lines_far_into_a_file_are_counted_only_when_asked_for(tmp_path):
    """Most of the file is holes, each a bad record, which only the count of lines has to read."""
    data, line, lines = tmp_path / "a.jsonl", 1 << 18, 9000
    with data.open("wb") as file:
        for number in range(lines):
            file.seek(number * line)
            file.write(b"\n" * (number > 0) + jsonl([str(number)] * (1 if number else 300)))
    flags = ["--tokenizer=builtin", "--seq-len=8", "--shuffle-tokens=60", "--on-error=skip"]
    flags += [data, "--micro-batch-size=8"]
    done = cli("trace", *flags, "--json")
    assert "Add --lines" in done.stderr
    for quick, full in zip(done.stdout.splitlines(), trace(*flags, "--lines"), strict=True):
        number = int(full["first_words"].removesuffix(chats.END))
        assert (json.loads(quick)["byte"], full["line"]) == (number * line + 2, 2 * number + 300)
