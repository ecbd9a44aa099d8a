"""Every format gives the documents that were saved in it, however the file was saved."""

import codecs
import json
import struct

import pyarrow as pa
import pytest
import saving
import support
import zstandard
from saving import array, error_of, gz, jsonl, parquet, read, read_texts, save, zst

import batchring

TEXTS = ['a "quote" [{,}] \\', "naïve 漢字 😀", "raw \u2028 \u0085 and \0", " two\r\nlines\n", "x"]
CLEAN = jsonl(TEXTS, ensure_ascii=False)
BOM = codecs.BOM_UTF8
RECORDS = [{"id": n, "meta": {"text": [n, {}]}, "text": text} for n, text in enumerate(TEXTS)]


def halves(encode, data=CLEAN):
    """As two files joined with cat, cut in the middle of a record."""
    return encode(data[:20]) + encode(b"") + encode(data[20:])


def long_window(data):
    parameters = zstandard.ZstdCompressionParameters(window_log=31, enable_ldm=True)
    compressor = zstandard.ZstdCompressor(compression_params=parameters).compressobj()
    frame = compressor.compress(data) + compressor.flush()
    assert zstandard.get_frame_parameters(frame).window_size == 1 << 31
    return frame


SAVED = {
    "gzip.jsonl.gz": gz(CLEAN),
    "members.jsonl.gz": halves(gz),
    "padded.jsonl.gz": gz(CLEAN) + bytes(600),
    "zstd.jsonl.zst": zst(CLEAN),
    "frames.jsonl.zst": halves(zst),
    "skippable.jsonl.zst": halves(lambda part: struct.pack("<III", 0x184D2A50, 4, 0) + zst(part)),
    "long-window.jsonl.zst": long_window(CLEAN),
    "array.json": array(TEXTS),
    "array.json.gz": gz(array(TEXTS, indent=4)),
    "array.json.zst": zst(array(TEXTS)),
    "nested-pretty-array.json": json.dumps(RECORDS, indent=0).encode(),
    "strings.json": json.dumps(TEXTS).encode(),
    "joined-arrays.json": BOM + array(TEXTS[:2]) + b"\r\n[]\n" + BOM + array(TEXTS[2:]),
    "pretty.jsonl": "\n".join(json.dumps(record, indent=2) for record in RECORDS).encode(),
    "pretty-crlf.json": jsonl(TEXTS, indent="\t").replace(b"\n", b"\r\n"),
    "marks.jsonl": BOM + CLEAN.replace(b"\n", b"\n" + BOM),
    "marks.jsonl.gz": gz(BOM + jsonl(TEXTS[:2])) + gz(BOM + jsonl(TEXTS[2:])),
    "crlf-blank-unended.jsonl.gz": gz(b"\r\n" + CLEAN.replace(b"\n", b"\r\n \t\r\n").rstrip()),
    "returns.jsonl": CLEAN.replace(b"\n", b"\r"),
    "utf16.jsonl": CLEAN.decode().replace("\n", "\r\n").encode("utf-16"),
    "utf16-joined.jsonl": b"".join(jsonl([text]).decode().encode("utf-16") for text in TEXTS),
    "utf16-big.json": codecs.BOM_UTF16_BE + array(TEXTS, indent=1).decode().encode("utf-16-be"),
    "utf16-unmarked.jsonl.zst": zst(CLEAN.decode().encode("utf-16-le")),
    "not-numbers.json": json.dumps(
        [{"a": [float("nan"), -float("inf")][: n % 3] or n, "text": t} for n, t in enumerate(TEXTS)]
    ).encode(),
    "UPPER.JSONL.GZ": gz(CLEAN),
    "really-plain.jsonl.gz": CLEAN,
    "really-gzip.jsonl": gz(CLEAN),
    "really-zstd.gz": zst(CLEAN),
    "really-lines.json": CLEAN,
    "really-array.jsonl": array(TEXTS),
    "really-json.txt": CLEAN,
    "really-json.parquet": CLEAN,
    "really-parquet.jsonl": parquet({"text": TEXTS}),
    "odd [1] *?{é} 'name'\n.json.gz": gz(CLEAN),
    "no-extension": gz(array(TEXTS)),
}


@pytest.mark.parametrize("name", SAVED)
def test_a_file_as_people_save_it_reads_like_the_clean_one(tmp_path, name):
    texts, counts = read_texts(save(tmp_path / name, SAVED[name]))
    assert texts == TEXTS
    assert counts["bad_records"] == counts["empty_documents"] == counts["repaired_records"] == 0


PARQUET_OPTIONS = [
    *({"compression": codec} for codec in ["none", "snappy", "gzip", "brotli", "lz4", "zstd"]),
    {"data_page_version": "2.0", "write_page_checksum": True, "write_page_index": True},
    {"use_dictionary": False, "column_encoding": {"text": "DELTA_BYTE_ARRAY"}},
    {"use_dictionary": False, "column_encoding": {"text": "DELTA_LENGTH_BYTE_ARRAY"}},
    {"row_group_size": 7, "data_page_size": 1, "write_batch_size": 2},
]


@pytest.mark.parametrize("options", PARQUET_OPTIONS, ids=str)
def test_parquet_as_pyarrow_writes_it(tmp_path, options):
    texts = TEXTS * 9
    data = parquet({"n": range(45), "tags": [["a", None]] * 45, "text": texts}, **options)
    assert read_texts(save(tmp_path / "a.parquet", data))[0] == texts


@pytest.mark.parametrize(
    "column",
    [
        pa.array(TEXTS, pa.large_string()),
        pa.array(TEXTS).dictionary_encode(),
        pa.array([text.encode() for text in TEXTS]),
    ],
    ids=["large", "dictionary", "binary"],
)
def test_a_parquet_column_of_any_string_type_may_be_nested(tmp_path, column):
    nested = pa.StructArray.from_arrays([column, column], ["bodyguard", "body"])
    path = save(tmp_path / "a.parquet", parquet({"text": range(5), "page": nested}))
    assert read_texts(path, text_key="page.body")[0] == TEXTS


def test_only_the_needed_parquet_column_is_read(tmp_path):
    other = [b"\xaa" * 1000 + bytes([n]) for n in range(5)]
    data = parquet({"other": other, "text": TEXTS}, compression="none", write_statistics=False)
    start = data.index(other[0])
    ruined = data[:4] + b"\xff" * (start + 5000) + data[start + 5004 :]
    assert read_texts(save(tmp_path / "a.parquet", ruined))[0] == TEXTS


BOOK = "\n One é\nstill one \n\n \t\n\nTwo\n\nThree\nends\n"
UNITS = {
    "auto": [BOOK],
    "text": [BOOK],
    "lines": [" One é", "still one ", "Two", "Three", "ends"],
    "paragraphs": [" One é\nstill one ", "Two", "Three\nends"],
}
TYPED = {
    "a.txt": BOOK.encode(),
    "crlf.TXT": BOM + BOOK.replace("\n", "\r\n").replace("Two", "\ufeffTwo").encode(),
    "returns.txt": BOOK.replace("\n", "\r").encode(),
    "utf16.txt": BOOK.replace("\n", "\r\n").encode("utf-16"),
    "a.txt.gz": gz(BOOK.encode()),
}


@pytest.mark.parametrize("unit", UNITS)
def test_plain_text_gives_a_document_a_file_line_or_paragraph(tmp_path, unit):
    for name, data in TYPED.items():
        save(tmp_path / name, data)
    assert read_texts(tmp_path, format=unit, keep_duplicates=True)[0] == UNITS[unit] * len(TYPED)


def test_prose_that_opens_like_json_is_prose(tmp_path):
    texts = ["[1] A note\n", "{{Infobox}}\nText\n", '{"Well," she said}\nand left', "[]( a link"]
    for number, text in enumerate(texts):
        save(tmp_path / f"{number}.txt", text.encode())
    assert read_texts(tmp_path)[0] == texts


def test_surrogates_are_replaced_and_empty_documents_skipped_and_both_counted(tmp_path):
    save(tmp_path / "1.json", array(["a\ud800", "", "fine \ufffd"]))
    lone = '{"text": "b\udc00"}\n{"x": "\ud800", "text": "c"}\n'
    save(tmp_path / "2.jsonl", lone.encode("utf-16", "surrogatepass"))
    save(tmp_path / "3.parquet", parquet({"text": ["", "d"]}))
    save(tmp_path / "4.txt", b"")
    texts, counts = read_texts(sorted(tmp_path.iterdir()))
    assert texts == ["a\ufffd", "fine \ufffd", "b\ufffd", "c", "d"]
    assert (counts["repaired_records"], counts["empty_documents"]) == (2, 3)


def test_a_folder_from_a_hub_works_as_it_is(tmp_path):
    notes = ["README.md", "LICENSE", "dataset_infos.json", "load.py", "urls.txt", "_SUCCESS"]
    for name in [
        *notes,
        ".gitattributes",
        ".cache/huggingface/download/x.parquet",
        "data/._a.json",
    ]:
        save(tmp_path / name, b"not data")
    save(tmp_path / "data/train-00000.parquet", parquet({"text": TEXTS[:2]}))
    save(tmp_path / ".blobs/5f3a", zst(jsonl(TEXTS[2:])))
    (tmp_path / "data/train-00001.jsonl.zst").symlink_to("../.blobs/5f3a")
    assert read_texts(tmp_path)[0] == TEXTS
    job = {"data": tmp_path, "tokenizer": "builtin", "seq_len": 8, "micro_batch_size": 1}
    stats = support.read_rows(job)[1]
    assert (stats["files"], stats["files_passed_over"]) == (2, len(notes))


def test_a_readme_is_no_document_among_texts_unless_it_is_named(tmp_path):
    save(tmp_path / "README.md", b"about")
    save(tmp_path / "book.txt", b"story")
    assert read_texts(tmp_path)[0] == read_texts(tmp_path / "*")[0] == ["story"]
    assert read_texts(tmp_path / "README.md")[0] == ["about"]


IDS = [[5, 70_000, 0], [9], [1, 2, 3, 4]]
ID_FILES = {
    "a.txt": saving.id_lines(IDS),
    "typed.txt": BOM + b" 5\t70000  0 \r\n\r\n9\r\n1, 2, 3, 4",
    "lists.jsonl": "\n".join(map(json.dumps, IDS)).encode(),
    "lists.json": json.dumps(IDS, indent=1).encode(),
    "pandas.json": json.dumps([{"input_ids": [*map(float, ids)]} for ids in IDS]).encode(),
    "a.ids.gz": gz(saving.id_lines(IDS)),
    "a.jsonl": "\n".join(json.dumps({"text": "?", "input_ids": ids}) for ids in IDS).encode(),
    "a.json.zst": zst(json.dumps([{"input_ids": ids, "labels": 1} for ids in IDS]).encode()),
    "a.parquet": parquet({"text": ["?"] * 3, "input_ids": IDS}),
    "narrow.parquet": parquet(
        {"input_ids": pa.array(IDS, pa.large_list(pa.field("item", pa.uint32(), False)))},
        use_compliant_nested_type=False,
    ),
}


@pytest.mark.parametrize("name", ID_FILES)
def test_token_ids_need_no_tokenizer_and_are_taken_as_they_are(tmp_path, name):
    assert read(save(tmp_path / name, ID_FILES[name]), tokenizer=None)[0] == IDS


def test_ids_get_an_eos_only_if_it_is_named(tmp_path):
    path = save(tmp_path / "a.ids", b"5 6\n7 9\n")
    assert read(path)[0] == [[5, 6], [7, 9]]
    assert read(path, tokenizer=None, eos=9)[0] == [[5, 6, 9], [7, 9]]
    stored = [saving.write_megatron(tmp_path / "b", [[5]]), support.FIXTURES / "prepared-v1"]
    assert "b.bin is a Megatron file" in error_of(stored, batchring.SettingsError, eos=256)
    assert len(read(stored[1], eos=256)[0]) == 3


def test_a_record_with_text_and_ids_gives_what_the_settings_ask_for(tmp_path):
    columns = {"text": ["a"], "input_ids": [[7]], "tokens": [[8]]}
    record = json.dumps({key: values[0] for key, values in columns.items()}).encode()
    for path in save(tmp_path / "a.jsonl", record), save(tmp_path / "a.pq", parquet(columns)):
        assert read(path)[0] == support.builtin_ids("a")
        assert read(path, text_key="input_ids")[0] == read(path, tokenizer=None)[0] == [[7]]
        assert read(path, tokenizer=None, text_key="tokens")[0] == [[8]]


def test_text_without_a_tokenizer_is_never_skipped(tmp_path):
    path = save(tmp_path / "a.jsonl", b'{"input_ids": [1]}\n{"text": "a"}\n')
    error = error_of(path, batchring.SettingsError, tokenizer=None, on_error="skip")
    assert "tokenizer is missing" in error and "a.jsonl, line 2" in error


@pytest.mark.parametrize("dtype", ["u1", "i1", "<i2", "<u2", "<i4", "<i8"])
def test_megatron_files_of_every_integer_type(tmp_path, dtype):
    documents = [[1, 2, 127], [], [4], [5, 6, 7, 8, 9]]
    saving.write_megatron(tmp_path / "a.b", documents, dtype, sequences_a_document=2)
    for name in ["a.b", "a.b.bin", "a.b.idx", "a.*", ""]:
        found, counts = read(tmp_path / name, tokenizer=None)
        assert (found, counts["empty_documents"]) == ([ids for ids in documents if ids], 1)


def test_megatron_offsets_past_4_gib(tmp_path):
    hole = 2**30 + 3
    save(tmp_path / "a.idx", saving.megatron_index([2, hole, 3], range(4), "<i4"))
    with (tmp_path / "a.bin").open("wb") as sparse:
        sparse.write(struct.pack("<2i", 1, 2))
        sparse.seek(4 * (2 + hole))
        sparse.write(struct.pack("<3i", 100_000, 4, 5))
    documents, counts = read(tmp_path, tokenizer=None, overflow="drop")
    assert (documents, counts["dropped_tokens"]) == ([[1, 2], [100_000, 4, 5]], hole)


def test_line_endings_are_told_after_a_long_first_line(tmp_path):
    lines = ["x" * 5000, "a", "b"]
    old_mac = save(tmp_path / "a.txt", "\r".join(lines).encode())
    assert read_texts(old_mac, format="lines", seq_len=8192)[0] == lines
    lines[0] = "a stray\r" + lines[0]
    unix = save(tmp_path / "b.txt", "\n".join(lines).encode())
    assert read_texts(unix, format="lines", seq_len=8192)[0] == lines


def test_a_note_does_not_displace_a_folders_plain_data(tmp_path):
    save(tmp_path / "part-0.gz", gz(b"a\nb\n"))
    save(tmp_path / "sheet.md", b"note\n")
    save(tmp_path / "sizes.json", b'{"lines": 2}')
    assert read_texts(tmp_path, format="lines")[0] == ["a", "b", "note"]


def test_an_index_that_lists_no_documents_has_one_for_each_sequence(tmp_path):
    documents = [[5, 6, 7], [8, 9]]
    path = saving.write_megatron(tmp_path / "merged", documents)
    save(path.with_suffix(".idx"), saving.megatron_index([3, 2], [0], "<u2"))
    assert read(path)[0] == documents
