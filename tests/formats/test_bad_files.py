"""What is wrong with a file is said with its place, or skipped and counted, and never misread."""

import bz2
import io
import json
import lzma
import random
import struct
import tarfile
import zipfile

import numpy as np
import pyarrow as pa
import pytest
import saving
import support
from saving import array, error_of, gz, jsonl, parquet, read, read_texts, save, zst

import batchring

A, B = b'{"text": "a"}', b'{"text": "b"}'
INVALID = pa.array([b"a", b"\xff", b"b"])

# Each has one bad record between "a" and "b".
BAD_TEXT = {
    "null.jsonl.gz": (gz(jsonl(["a", None, "b"])), 'line 2: "text" is null'),
    "number.jsonl.zst": (zst(b"\n" + jsonl(["a", 1, "b"])), 'line 3: "text" is a number'),
    "list.json": (array(["a", [1], "b"], indent=1), 'line 5: "text" is a list'),
    "far.json": (b"[" + A + b" " * 99 + b", 7, " + B + b"]", "line 1, column 116: the record is"),
    "broken.jsonl.gz": (gz(A + b'\n{"text": "x\n' + B), "line 2: invalid JSON at column"),
    "first.jsonl": (b'{"text": "x\n' + A + b"\n" + B, "line 1: invalid JSON at column"),
    "unclosed.json": (b"[\n" + A + b',\n{"text": "x",\n' + B + b"]", "line 3: invalid JSON"),
    "unquoted.json": (b"[\n" + A + b',\n{"text": "x},\n' + B + b"]", "line 3: invalid JSON"),
    "latin1.json": (b"[" + A + b',\n{"text": "\xe9"},' + B + b"]", "line 2: invalid UTF-8"),
    "cut.json": (b"[" + A + b"," + B + b',\n{"text": "c', "line 2: the JSON is not closed"),
    "cut-between.json": (b"[" + A + b",\n" + B + b",\n", "line 3: the JSON is not closed"),
    "cut.utf16.jsonl": (jsonl("abc").decode().encode("utf-16")[:-1], "line 3: invalid UTF-8"),
    "null.parquet": (parquet({"text": ["a", None, "b"]}), 'row 2: "text" is null'),
    "latin1.parquet": (parquet({"text": INVALID}, row_group_size=1), "row 2: invalid UTF-8"),
    "cut.jsonl.gz": (gz(jsonl("ab")) + gz(jsonl("c"))[:14], "line 3: the gzip archive is cut off"),
    "cut.jsonl.zst": (
        zst(jsonl("ab")) + zst(jsonl("c"))[:9],
        "line 3: the zstd archive is cut off",
    ),
    "tail.jsonl.gz": (gz(jsonl("ab")) + b"something else", "line 3: the gzip archive is damaged"),
}


@pytest.mark.parametrize("name", BAD_TEXT)
def test_a_bad_record_is_named_or_else_counted(tmp_path, name):
    data, expected = BAD_TEXT[name]
    path = save(tmp_path / name, data)
    assert f"{path}, {expected}" in error_of(path)
    texts, counts = read_texts(path, on_error="skip")
    assert (texts, counts["bad_records"]) == (["a", "b"], 1)


def records(**middle):
    return "\n".join(map(json.dumps, [{"input_ids": [1]}, middle, {"input_ids": [2]}])).encode()


# Each has one bad record between [1] and [2].
BAD_IDS = {
    "large.ids": (
        b"1\n3 257\n2",
        "line 2: the id 257 is outside the vocabulary, which is 0 to 256",
    ),
    "negative.ids": (b"1\n-3\n2", "line 2: the id -3 is outside"),
    "word.ids": (b"1\n3 x4\n2", 'line 2: "x4" is not a token id'),
    "return.ids": (b"1\n3\r4\n2", 'line 2: "3\\r4" is not a token id'),
    "huge.ids": (b"1\n18446744073709551617\n2", 'line 2: "18446744073709551617" is not a token id'),
    "wraps.jsonl": (records(input_ids=[2**32 + 1]), "line 2: the id 4294967297 is outside"),
    "nan.jsonl": (records(input_ids=[float("nan")]), 'line 2: "input_ids" holds a frac'),
    "null.jsonl": (records(input_ids=None), 'line 2: "input_ids" is null'),
    "short.jsonl": (records(input_ids=[3, 4], labels=[4]), 'line 2: "labels" has 1 values for 2'),
    "shifted.jsonl": (records(input_ids=[3, 4], labels=[4, -100]), "line 2: label 0 is 4"),
    "null.parquet": (parquet({"input_ids": [[1], None, [2]]}), 'row 2: "input_ids" is null'),
    "hole.parquet": (parquet({"input_ids": [[1], [None], [2]]}), 'row 2: "input_ids" holds null'),
    "large.parquet": (
        parquet({"input_ids": [[1], [999], [2], []]}),
        "row 2: the id 999 is outside",
    ),
}


@pytest.mark.parametrize("name", BAD_IDS)
def test_bad_ids_are_named_or_else_counted(tmp_path, name):
    data, expected = BAD_IDS[name]
    path = save(tmp_path / name, data)
    assert f"{path}, {expected}" in error_of(path)
    documents, counts = read(path, on_error="skip")
    assert (documents, counts["bad_records"]) == ([[1], [2]], 1)


def test_invalid_utf8_in_a_text_file_names_its_line(tmp_path):
    path = save(tmp_path / "a.txt", b"one\n\ntwo\ncaf\xe9\n")
    assert f"{path}: invalid UTF-8 in line 4" in error_of(path)
    assert f"{path}, line 4: invalid UTF-8" in error_of(path, format="lines")


@pytest.mark.parametrize("compress", [gz, zst])
def test_a_long_archive_that_is_cut_off_gives_all_before_the_cut(tmp_path, compress):
    texts = saving.prose(0, 6000)
    whole = compress(jsonl(texts))
    path = save(tmp_path / "a.jsonl.gz", whole[: len(whole) * 3 // 4])
    found, counts = read_texts(path, on_error="skip", workers=1)
    assert (found, counts) == read_texts(path, on_error="skip", workers=5)
    assert len(found) > 3500 and found == texts[: len(found)] and counts["bad_records"] == 1
    assert f"line {len(found) + 1}: the " in error_of(path)


def test_a_wrong_checksum_is_noticed(tmp_path):
    data = bytearray(gz(jsonl("ab")))
    data[-6] ^= 1
    assert "checksum" in error_of(save(tmp_path / "a.gz", data))
    options = {"compression": "none", "write_page_checksum": True, "write_statistics": False}
    data = parquet({"text": ["first", "second"]}, row_group_size=1, **options)
    path = save(tmp_path / "a.parquet", data.replace(b"first", b"fIrst"))
    assert "row 1: rows 1 to 1 cannot be read" in error_of(path)
    assert read_texts(path, on_error="skip")[0] == ["second"]


def test_a_page_on_which_the_parquet_library_panics_is_one_quiet_bad_record(tmp_path):
    options = {"compression": "none", "use_dictionary": False, "write_statistics": False}
    delta = {"column_encoding": {"text": "DELTA_LENGTH_BYTE_ARRAY"}, "row_group_size": 1}
    data = parquet({"text": ["first", "b"]}, **options, **delta)
    path = save(tmp_path / "a.parquet", data.replace(b"\x0afirst", b"\x7efirst"))
    done = support.cli("inspect", path, "--tokenizer=builtin")
    assert "row 1: rows 1 to 1 cannot be read" in done.stdout and done.stderr == ""


def archived(kind):
    buffer = io.BytesIO()
    if kind == "zip":
        with zipfile.ZipFile(buffer, "w") as archive:
            archive.writestr("a.jsonl", A)
    else:
        with tarfile.open(fileobj=buffer, mode="w") as archive:
            archive.addfile(tarfile.TarInfo("a.jsonl"))
    return buffer.getvalue()


def saved_by(write):
    buffer = io.BytesIO()
    write(buffer)
    return buffer.getvalue()


POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 12\n"
NOT_READ = {
    "a.parquet": (POINTER, "a Git LFS pointer"),
    "a.txt": (POINTER, "a Git LFS pointer"),
    "a.jsonl.bz2": (bz2.compress(A), "bzip2"),
    "a.jsonl.xz": (lzma.compress(A), "xz"),
    "a.zip": (archived("zip"), "a zip archive"),
    "a.tar.gz": (gz(archived("tar")), "a tar archive"),
    "a.jsonl.gz": (gz(gz(A)), "compressed twice"),
    "a.parquet.gz": (gz(parquet({"text": ["a"]})), "a Parquet file, compressed"),
    "a.npy": (saved_by(lambda f: np.save(f, [1])), "a NumPy array"),
    "a.json": (b"<!DOCTYPE html>\n<html>Not found", "a web page"),
    "a.jsonl": (A.decode().encode("utf-32"), "UTF-32"),
    "a.bin": (struct.pack("<4H", 104, 105, 106, 10), "not one of a Megatron .bin and .idx pair"),
    "a.idx": (saving.megatron_index([1], [0, 1], "<u2"), "a Megatron index without its .bin"),
    "cut.parquet": (parquet({"text": ["a"]})[:-9], "a Parquet file that is cut off"),
    "empty.parquet": (b"", "empty"),
}


@pytest.mark.parametrize("name", NOT_READ)
def test_what_is_not_read_is_called_what_it_is_and_never_skipped(tmp_path, name):
    data, expected = NOT_READ[name]
    path = save(tmp_path / name, data)
    assert f"{path} is {expected}" in error_of(tmp_path, on_error="skip")


def arrow_of(new, texts):
    """An Arrow file or stream with a batch for each text."""
    table, sink = pa.table({"text": list(texts)}), io.BytesIO()
    with new(sink, table.schema) as writer:
        writer.write_table(table, max_chunksize=1)
    return sink.getvalue()


def with_zeroed_header(data):
    at = data.rindex(b"\xff" * 4, 0, data.rindex(b"\xff" * 4 + bytes(4)))
    return data[:at] + bytes(8) + data[at + 8 :]


STREAM = arrow_of(pa.ipc.new_stream, "ab")
ENDS_EARLY = {
    "zeros in a file": with_zeroed_header(arrow_of(pa.ipc.new_file, "ab")),
    "zeros in a stream": with_zeroed_header(STREAM),
    "joined streams": STREAM * 2,
}


@pytest.mark.parametrize("name", ENDS_EARLY)
def test_arrow_rows_after_an_end_mark_are_not_lost_in_silence(tmp_path, name):
    path = save(tmp_path / "a.arrow", ENDS_EARLY[name])
    assert "it has an end mark before its end" in error_of(path)


@pytest.mark.parametrize("end", [b"", bytes(4), STREAM[-8:] + bytes(56)], ids=len)
def test_an_arrow_stream_may_end_without_a_mark_with_an_old_one_or_with_padding(tmp_path, end):
    assert read_texts(save(tmp_path / "a.arrow", STREAM[:-8] + end))[0] == ["a", "b"]


def test_a_missing_or_wrong_parquet_column_is_named(tmp_path):
    path = save(tmp_path / "a.parquet", parquet({"body": ["a"], "n": [1], "tags": [["a"]]}))
    assert 'no column "text"; its columns are ["body", "n", "tags"]' in error_of(path)
    assert 'the column "n" holds INT64' in error_of(path, text_key="n")
    assert 'the column "tags" holds lists' in error_of(path, text_key="tags")


def test_numbers_among_texts_are_not_guessed_at(tmp_path):
    save(tmp_path / "1.txt", b"a story")
    save(tmp_path / "2.txt", b"42")
    assert "2.txt is numbers, which may be token ids" in error_of(tmp_path)
    assert "2.txt looks like token ids" in error_of(tmp_path, tokenizer=None)
    assert read_texts(tmp_path, format="text")[0] == ["a story", "42"]


ALL_BAD = {
    "a.jsonl.gz": gz(jsonl([None, ""])),
    "cut.jsonl.zst": zst(jsonl("a"))[:7],
    "a.parquet": parquet({"text": pa.array([None, ""], pa.string())}),
    "none.parquet": parquet({"text": pa.array([], pa.string())}),
    "a.json": b"[]",
    "a.ids": b"999\n",
}


@pytest.mark.parametrize("name", ALL_BAD)
@pytest.mark.parametrize("endless", [{}, {"repeat": True}, {"epoch_tokens": 9}], ids=str)
def test_a_job_in_which_every_record_is_skipped_fails(tmp_path, name, endless):
    path = save(tmp_path / name, ALL_BAD[name])
    assert f"{path} gives no tokens" in error_of(path, on_error="skip", **endless)


def patched(path, offset, data):
    content = path.read_bytes()
    path.write_bytes(content[:offset] + data + content[offset + len(data) :])


@pytest.mark.parametrize(
    ("damage", "expected"),
    [
        (lambda at: patched(at / "a.idx", 0, b"TNT"), "does not start as a Megatron index"),
        (lambda at: patched(at / "a.idx", 9, b"\2"), "version 2"),
        (lambda at: patched(at / "a.idx", 17, b"\6"), "token type, 6,"),
        (lambda at: patched(at / "a.idx", 18, b"\xff" * 8), "its header asks for"),
        (lambda at: save(at / "a.idx", (at / "a.idx").read_bytes()[:-1]), "its header asks for"),
        (
            lambda at: save(at / "a.bin", bytes(6)),
            "describes 8 bytes of tokens, and the .bin has 6",
        ),
        (lambda at: save(at / "a.idx", POINTER), "Git LFS pointer"),
    ],
)
def test_a_megatron_pair_that_does_not_add_up_is_refused_at_the_start(tmp_path, damage, expected):
    saving.write_megatron(tmp_path / "a", [[1], [3, 4], [2]])
    damage(tmp_path)
    error = error_of(tmp_path, on_error="skip")
    assert f"{tmp_path}/a.idx: " in error and expected in error


@pytest.mark.parametrize("length", [1, 3, -1])
def test_an_inconsistent_idx_entry_is_a_bad_record(tmp_path, length):
    path = saving.write_megatron(tmp_path / "a", [[1], [3, 4], [2]])
    patched(tmp_path / "a.idx", 34 + 4, struct.pack("<i", length))
    assert f"{path}, document 2: the .idx is inconsistent" in error_of(path)
    documents, counts = read(path, on_error="skip")
    assert (documents, counts["bad_records"]) == ([[1], [2]], 1)


@pytest.mark.parametrize("stray", [257, -1, 2**32])
def test_a_megatron_id_outside_the_vocabulary_stops_the_job(tmp_path, stray):
    path = saving.write_megatron(tmp_path / "a", [[1], [3, stray]], "<i8")
    error = error_of(path, on_error="skip")
    assert f"{path}, document 2: the id " in error and "outside the vocabulary" in error


@pytest.mark.parametrize("victim", ["a.bin", "a.idx", "a.gz", "a.parquet"])
def test_a_file_that_shrinks_under_the_daemon_is_an_error_and_never_skipped(tmp_path, victim):
    texts = saving.prose(0, 30_000)
    if victim == "a.gz":
        save(tmp_path / victim, gz(jsonl(texts)))
    elif victim == "a.parquet":
        save(tmp_path / victim, parquet({"text": texts}, data_page_size=9999))
    else:
        saving.write_megatron(tmp_path / "a", [[7] * 20] * 30_000)
    job = {"data": tmp_path, "tokenizer": "builtin", "seq_len": 64, "micro_batch_size": 4}
    with support.open_loader(job, shuffle_tokens=999, workers=1, on_error="skip") as loader:
        next(iter(loader))
        save(tmp_path / victim, b"short")
        with pytest.raises(batchring.DataError, match=f"{victim} was modified"):
            list(loader)


def test_mutated_files_give_documents_or_a_data_error(tmp_path):
    """A quick fuzzing of every reader, through the executable. A crash has another status."""
    texts = saving.prose(1, 20, 40)
    ids = {"input_ids": [[1, 2], [3]] * 9, "labels": [[-100, 2], [3]] * 9}
    checked = {"write_page_checksum": True, "store_schema": False}
    # Each with its number of documents, if its checksums or counts must show any loss.
    samples = [
        (gz(array(texts)), 20),
        (zst(jsonl(texts)), None),
        (array(texts, indent=1).decode().encode("utf-16"), None),
        (parquet({"text": texts}, **checked), 20),
        (parquet(ids, compression="none", **checked), 18),
        (parquet(ids, compression="none", store_schema=False), None),
    ]
    rng, outcomes = random.Random(0), set()
    for _ in range(120):
        sample, documents = rng.choice(samples)
        data = bytearray(sample)
        for _ in range(rng.randint(1, 3)):
            data[rng.randrange(len(data))] = rng.choice([0, 0xFF, rng.randrange(256)])
        command = ["preview", save(tmp_path / "a.json", data), "--tokenizer=builtin", "--json"]
        with support.popen(support.EXECUTABLE, *command, "--on-error=skip") as process:
            shown, errors = process.communicate()
        assert "panicked" not in errors and "internal error" not in errors
        if process.returncode != 0:
            assert process.returncode == 1 and str(tmp_path) in errors
            outcomes.add("refused")
            continue
        read = json.loads(shown)["read"]
        outcomes.add("skipped" if read["bad_records"] else "read")
        assert read["bad_records"] or documents in (None, read["documents"])
    assert outcomes == {"refused", "skipped", "read"}


@pytest.mark.parametrize("name", ["a.jsonl.gz", "a.zst"])
def test_an_archive_of_no_bytes_is_a_failed_download(tmp_path, name):
    save(tmp_path / "good.jsonl", jsonl("a"))
    save(tmp_path / name, b"")
    assert f"{name} is empty, so it is not a valid archive" in error_of(tmp_path, on_error="skip")


@pytest.mark.parametrize("beside", [{"labels": [["a", "b"]]}, {"attention_mask": [[[1], [1]]]}])
def test_a_parquet_list_beside_the_ids_is_never_ignored(tmp_path, beside):
    path = save(tmp_path / "a.parquet", parquet({"input_ids": [[5, 6]], **beside}))
    assert f'"{next(iter(beside))}" is not a list of integers' in error_of(path)


def test_what_a_named_format_cannot_be(tmp_path):
    page = save(tmp_path / "a.jsonl", b"<!DOCTYPE html>\n<p>Not found</p>\n" + A)
    assert "is a web page" in error_of(page, format="jsonl", on_error="skip")
    wide = save(tmp_path / "a.txt", "I\u2019m a text without its mark".encode("utf-16-le"))
    assert "is UTF-16 text without a byte-order mark" in error_of(wide)
