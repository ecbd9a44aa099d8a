"""Which files a job takes, and what it says about records that it cannot use."""

import json
import os
import re

import pytest
import support
from support import builtin_ids, open_loader, read_documents, write_jsonl

from batchring import DataError, SettingsError

JOB = {"tokenizer": "builtin", "seq_len": 64, "micro_batch_size": 1, "packing": "pad"}


@pytest.fixture
def tree(tmp_path, monkeypatch):
    """Files that each hold their own name, in the working folder."""
    for name in ["b.jsonl", "a.jsonl", "B.JSONL", "sub/c.jsonl", "sub/deep/d.ndjson", ".hid.jsonl"]:
        write_jsonl(tmp_path / name, [name])
    (tmp_path / "README.md").write_text("# About\n")
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.mark.parametrize(
    ("data", "names"),
    [
        ("a.jsonl", "a.jsonl"),
        (".", "B.JSONL a.jsonl b.jsonl sub/c.jsonl sub/deep/d.ndjson"),
        ("*.jsonl", "a.jsonl b.jsonl"),
        ("**/*.jsonl", "a.jsonl b.jsonl sub/c.jsonl"),
        ("s?b/{c,x}.jsonl", "sub/c.jsonl"),
        (["b.jsonl", "a.jsonl"], "a.jsonl b.jsonl"),
        (["a.jsonl", "[ab].jsonl", "sub/../a.jsonl"], "a.jsonl b.jsonl"),
        (".hid.jsonl", ".hid.jsonl"),
    ],
)
def test_files_come_once_each_in_byte_order(tree, data, names):
    assert read_documents(data) == builtin_ids(names.split())


def test_what_a_folder_leaves_out_is_counted(tree):
    stats = open_loader(JOB, data=tree).stats()
    assert (stats["files"], stats["files_passed_over"]) == (5, 1)


def test_records_are_not_taken_for_a_companion_of_datatroves_tokens(tmp_path):
    write_jsonl(tmp_path / "a.jsonl", ["a"])
    write_jsonl(tmp_path / "b.ds.jsonl", ["b"])
    assert read_documents(tmp_path) == read_documents(tmp_path / "*") == builtin_ids("ab")


def test_a_name_with_glob_characters_is_a_name(tmp_path):
    file = write_jsonl(tmp_path / "run [1]" / "dätä *.jsonl", ["x"])
    assert read_documents(file) == read_documents(file.parent / "*.jsonl") == builtin_ids("x")


def test_text_key_goes_into_objects_and_can_differ_by_entry(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"text": "no", "meta": {"body": "nested"}}\n')
    write_jsonl(tmp_path / "b.jsonl", ["flat"], key="content")
    data = [tmp_path / "a.jsonl", {"path": tmp_path / "b.jsonl", "text_key": "content"}]
    assert read_documents(data, text_key="meta.body") == builtin_ids(["nested", "flat"])


def test_a_document_longer_than_many_blocks(tmp_path):
    texts = ["before", "long " * 300_000, "after"]
    file = write_jsonl(tmp_path / "data.jsonl", texts)
    assert read_documents(file, seq_len=2**21, micro_batch_size=1, slots=2) == builtin_ids(texts)


def test_a_file_as_windows_and_python_save_it(tmp_path):
    lines = ['\ufeff{"text": "one"}', "", '{"score": NaN, "text": "two \\ud83d"}', '{"text": ""}']
    (tmp_path / "data.jsonl").write_bytes("\r\n".join([*lines, '{"text": "é"}']).encode())
    rows, stats = support.read_rows(JOB, data=tmp_path, shuffle=False)
    assert [row[0] for row in rows] == builtin_ids(["one", "two \ufffd", "é"])
    assert (stats["read"]["repaired_records"], stats["read"]["empty_documents"]) == (1, 1)


BAD_LINES = [
    (b'{"text": "cut off', "invalid JSON at column 17"),
    (b'{"text": null}', '"text" is null, not a string'),
    (b'{"text": 7}', '"text" is a number, not a string'),
    (b'{"text": "\xff"}', "invalid UTF-8 at byte 11"),
    (b'{"body": "x", "id": 1}', 'no key "text" in this record; its keys are ["body", "id"]'),
    (b'"text"', "not a JSON object"),
]


@pytest.mark.parametrize(("line", "cause"), BAD_LINES)
def test_a_bad_record_is_named_or_counted(tmp_path, line, cause):
    file = tmp_path / "data.jsonl"
    file.write_bytes(b'{"text": "a"}\n\n' + line + b'\n{"text": "b"}\n')
    with pytest.raises(DataError) as raised:
        read_documents(file)
    assert f"{file}, line 3: " in str(raised.value) and cause in str(raised.value)
    assert "on_error" in str(raised.value)

    rows, stats = support.read_rows(JOB, data=file, on_error="skip", shuffle=False)
    assert [row[0] for row in rows] == builtin_ids("ab") and stats["read"]["bad_records"] == 1


def test_a_bad_record_fails_where_the_stream_reaches_it_and_the_run_can_go_on(tmp_path):
    texts = [f"{number:09}" for number in range(30_000)]
    file = write_jsonl(tmp_path / "data.jsonl", [*texts[:20_000], None, *texts[20_000:]])
    job = JOB | {"data": file, "shuffle": False, "shuffle_tokens": 10_000, "micro_batch_size": 500}
    loader, rows = open_loader(job), []
    with pytest.raises(DataError, match="line 20001"):
        for batch in loader:
            rows += support.rows_of(batch)
    assert len(rows) == 20_000

    with open_loader(job, on_error="skip") as resumed:
        resumed.load_state_dict(loader.state_dict())
        rows += [row for batch in resumed for row in support.rows_of(batch)]
    assert [row[0] for row in rows] == builtin_ids(texts)


@pytest.mark.parametrize("repeat", [False, True])
@pytest.mark.parametrize(
    ("content", "settings", "cause"),
    [
        ("", {}, "no records"),
        ('{"text": ""}\n', {}, "only empty ones"),
        ('{"body": "x"}\n', {"on_error": "skip"}, 'its keys are ["body"]'),
        ('{"text": "long"}\n', {"seq_len": 2, "overflow": "drop"}, "longer than seq_len"),
    ],
)
def test_a_job_without_tokens_fails(tmp_path, content, settings, cause, repeat):
    (tmp_path / "data.jsonl").write_text(content)
    with pytest.raises(DataError, match=re.escape(cause)):
        read_documents(tmp_path / "data.jsonl", repeat=repeat, **settings)


def test_data_that_is_not_there(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "empty").mkdir()
    for data, cause in [
        ("missing.jsonl", "missing.jsonl does not exist"),
        ("*.jsonl", "no file matches"),
        ("empty", "has no"),
        ("pipe", "is a pipe"),
    ]:
        with pytest.raises(DataError, match=cause):
            open_loader(JOB, data=tmp_path / data)
    with pytest.raises(SettingsError, match="is a URL"):
        open_loader(JOB, data="ftp://server/data.jsonl")


def test_messages_escape_what_the_data_holds(tmp_path):
    (tmp_path / "\x1b[31m.jsonl").write_text(json.dumps({"\x1b[2J\u202e": 1, "x" * 10**6: 2}))
    with pytest.raises(DataError) as raised:
        read_documents(tmp_path)
    assert str(raised.value).isprintable() and len(str(raised.value)) < 1000


@pytest.mark.parametrize("change", ["append", "rewrite", "truncate", "delete"])
def test_a_file_that_changes_during_a_run(tmp_path, change):
    file = tmp_path / "data.jsonl"
    support.write_prose(file, 0, documents=4000, longest=4000)
    job = JOB | {"data": file, "seq_len": 4096, "shuffle_tokens": 10_000, "workers": 1, "slots": 2}
    with open_loader(job) as loader:
        next(iter(loader))
        if change == "delete":
            file.unlink()
        elif change == "truncate":
            os.truncate(file, 1000)
        else:
            with file.open("ab" if change == "append" else "r+b") as out:
                out.write(b'{"text": "9')
        with pytest.raises(DataError, match=r"data\.jsonl (was modified|does not exist)"):
            list(loader)


def test_a_running_loader_keeps_its_files_when_another_finds_more(tmp_path):
    write_jsonl(tmp_path / "a.jsonl", ["one", "two"])
    with open_loader(JOB, data=tmp_path) as first:
        batch = next(iter(first))
        write_jsonl(tmp_path / "b.jsonl", ["added"])
        assert open_loader(JOB, data=tmp_path).count_steps() == 3
        first.rewind()
        assert support.digest(next(iter(first))) == support.digest(batch)
        assert first.count_steps() == 2


@pytest.mark.filterwarnings("ignore:the daemon")
def test_a_file_rewritten_at_the_same_size_is_noticed_by_the_next_daemon(tmp_path):
    file = write_jsonl(tmp_path / "a.jsonl", ["a"] * 50)
    os.utime(file, (0, 0))
    with open_loader(JOB, data=file, slots=2) as loader:
        next(iter(loader))
        support.kill(support.daemon_of(loader))
        write_jsonl(file, ["z"] * 50)
        with pytest.raises(DataError, match="a file was modified"):
            assert all(batch["input_ids"][0, 0] == ord("a") for batch in loader)


def test_a_new_loader_sees_the_files_as_they_are_now(tmp_path):
    write_jsonl(tmp_path / "a.jsonl", ["old"])
    with open_loader(JOB, data=tmp_path) as first:
        write_jsonl(tmp_path / "a.jsonl", ["new"])
        write_jsonl(tmp_path / "b.jsonl", ["added"])
        rows, stats = support.read_rows(JOB, data=tmp_path)
        assert stats["daemon_pid"] == first.stats()["daemon_pid"]
    assert sorted(row[0] for row in rows) == builtin_ids(["added", "new"])
