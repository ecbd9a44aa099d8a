"""CSV, Arrow, other writers' Parquet, and `datasets`, against the libraries that wrote them."""

import csv
import datetime
import gzip
import io
import os
import random
import sys
import types

import chats
import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import support
import tables

import batchring

HARD = ['a, b; "c"\td', "two\nlines\n\nmore", "é漢🙂 ", '"', "007", "NaN"]
rng = random.Random(0)
MANY = [f"{n}:{rng.randbytes(rng.randrange(100)).hex()}" + rng.choice(HARD) for n in range(9000)]


def as_csv(texts, **dialect):
    rows = [["id", "text", "note"], *([n, text, ""] for n, text in enumerate(texts))]
    csv.writer(out := io.StringIO(), **dialect).writerows(rows)
    return out.getvalue()


def test_csv_as_people_save_it(tmp_path):
    files = {
        "commas.csv": as_csv(HARD).encode(),
        "semicolons.CSV": as_csv(HARD, delimiter=";").encode("utf-8-sig"),
        "excel.csv": ("sep=;\n" + as_csv(HARD, delimiter=";") + ";;\r\n").encode(),
        "quoted.csv": as_csv(HARD, quoting=csv.QUOTE_ALL, lineterminator="\n").encode("utf-8-sig"),
        "mac.csv": as_csv(HARD, lineterminator="\r", quoting=csv.QUOTE_ALL).encode(),
        "unicode.tsv": as_csv(HARD, delimiter="\t").encode("utf-16"),
        "packed.csv.gz": gzip.compress(as_csv(HARD).encode()),
        "packed.tsv.zst": pa.compress(as_csv(HARD, delimiter="\t").encode(), "zstd", asbytes=True),
    }
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)
    assert tables.texts(tmp_path, keep_duplicates=True) == HARD * len(files)


def test_a_space_after_each_delimiter_is_no_part_of_a_cell(tmp_path):
    (tmp_path / "a.csv").write_text('n, text\n1, one\n2, "two"\n3,"th, ree"\n')
    assert tables.texts(tmp_path, on_error="skip") == ["one", "th, ree"]


def test_one_column_and_tabs_without_quoting_keep_every_character(tmp_path):
    (tmp_path / "a.csv").write_text('text\nyes, no; maybe\n"two\nlines"\n')
    (tmp_path / "b.tsv").write_text('text\tn\n"Hi," I said\t1\n"open\t2\nlast\t3\n')
    assert tables.texts(tmp_path) == [
        "yes, no; maybe",
        "two\nlines",
        '"Hi," I said',
        '"open',
        "last",
    ]


def test_files_that_were_joined_give_no_header_as_a_document(tmp_path):
    (tmp_path / "a.csv").write_bytes(
        as_csv(HARD).encode("utf-8-sig") * 2 + as_csv(["text"]).encode()
    )
    assert tables.texts(tmp_path) == [*HARD, *HARD, "text"]


def test_a_row_may_lack_its_last_cells(tmp_path):
    (tmp_path / "a.csv").write_text("text,score,note\na,5,x\nb,4\nc\nd,1,\n")
    assert tables.texts(tmp_path) == ["a", "b", "c", "d"]
    assert tables.texts(tmp_path, where="score | default(9) > 3") == ["a", "b", "c"]
    with pytest.raises(batchring.DataError, match='line 4: template: "score" is null or missing'):
        tables.read(tmp_path, template="{{ text }}{{ score }}")


@pytest.mark.parametrize(("name", "end"), [("a.csv", "\r\n"), ("a.tsv", "\n")])
def test_a_file_that_is_cut_off_in_its_last_row_is_no_short_row(tmp_path, name, end):
    def save(text):
        text = text.replace(",", "\t") if name == "a.tsv" else text
        (tmp_path / name).write_text(text.replace("\n", end), newline="")
        return tmp_path / name

    with pytest.raises(batchring.DataError, match=r"line 3: .*cut off"):
        tables.read(save("text,score\na,5\nb"))
    for rows in "a,5\nb\n", "a,5\nb,", "a\nb", "a,5\nb\n ":
        assert tables.texts(save("text,score\n" + rows)) == ["a", "b"]


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_quotes_in_tsv_merge_no_rows_unless_format_says_so(tmp_path, end):
    lines = ["text\tpage", '"I will go\t0', "The boat left.\t1", 'For good."\t2', '"Bye"\t3']
    (tmp_path / "a.tsv").write_text(end.join(lines), newline="")
    with pytest.raises(batchring.DataError, match=r"line 2: .*tsv-unquoted.*tsv-quoted"):
        tables.read(tmp_path, on_error="skip")
    assert tables.texts(tmp_path, format="tsv-unquoted") == [it[:-2] for it in lines[1:]]
    merged = (end if "\n" in end else "\n").join(lines[1:4])[1:-3]
    assert tables.texts(tmp_path, format="tsv-quoted") == [merged, "Bye"]
    (tmp_path / "a.tsv").write_text(end.join(lines[:3]), newline="")
    assert tables.texts(tmp_path) == ['"I will go', "The boat left."]


@pytest.mark.parametrize(
    ("content", "said", "kept"),
    [
        ("id,text,note\n1,a,\n2,b, c,\n3,d,x\n", "line 3: the row has 4 cells", ["a", "d"]),
        ("id,text,note\n1,1,000 m,\n2,b,x\n", "line 2: the row has 4 cells", ["b"]),
        ("id,text,note\n1,a, b,\n2,c\n", "line 2: the row has 4 cells", ["c"]),
        ("id,text,note\n1,a,x,\n2,b,c,,\n3,d,,\n", "line 3: the row has 5 cells", ["a", "d"]),
        ("text,note,n\nTotal,,1\nb,x,2\nTotal,,3", "line 4: .* row of totals", ["Total", "b"]),
        ("id;text;n\r\n1;a;1,5\r\nSumme:;1;1,5 €\r\n;;\r\n", "line 3: .* totals", ["a"]),
    ],
)
def test_a_row_that_may_have_shifted_or_holds_totals_is_bad(tmp_path, content, said, kept):
    (tmp_path / "a.csv").write_bytes(content.encode())
    with pytest.raises(batchring.DataError, match=said):
        tables.read(tmp_path)
    found, counts = tables.read(tmp_path, on_error="skip")
    assert (found, counts["bad_records"]) == (kept, 1)


def test_rows_that_only_resemble_those_are_records(tmp_path):
    files = [
        "sep=,\n" + "id,text\n1,a,\n2, b,\n" * 2,
        "text,n\nc,,,\nTotal,1\nd,2\nTotal,recall\n",
        "id,text,n\n1,e,2\nTotal,,2\n",
        "text\nTotal\n",
    ]
    for n, content in enumerate(files):
        (tmp_path / f"{n}.csv").write_text(content)
    assert tables.texts(tmp_path) == [*["a", " b"] * 2, "c", "Total", "d", "Total", "e", "Total"]


def test_a_joined_file_with_other_columns_first_stops_the_job(tmp_path):
    (tmp_path / "a.csv").write_text("id,text\n1,a\n\ufefftext,id\nb,2\n")
    with pytest.raises(batchring.DataError, match=r"line 3: .*columns in another order"):
        tables.read(tmp_path, on_error="skip")


@pytest.mark.parametrize(
    ("content", "encoding", "form"),
    [
        (as_csv(HARD, delimiter="\t"), "utf-16", "tsv"),
        (as_csv(["a" * 9000], delimiter="\t"), "utf-8", "tsv"),
        (as_csv(HARD, delimiter=";"), "utf-8-sig", "csv"),
        ("text\r\na\r\nb\r\n", "utf-16", "tsv"),
    ],
    ids=["unicode-text", "tabs", "semicolons", "one-column"],
)
def test_a_table_that_is_named_as_text_is_refused(tmp_path, content, encoding, form):
    (tmp_path / "a.txt").write_bytes(content.encode(encoding))
    with pytest.raises(batchring.DataError, match=f'table.*name it .{form}; .*format to "text"'):
        tables.read(tmp_path, on_error="skip")
    rows = csv.DictReader(io.StringIO(content), delimiter="\t" if form == "tsv" else ";")
    (tmp_path / "a.txt").rename(tmp_path / f"a.{form}")
    assert tables.texts(tmp_path, seq_len=9001) == [row["text"] for row in rows]


def test_excels_unicode_text_is_told_from_prose_whatever_its_columns(tmp_path):
    texts = ["text, then more\nof it, here\n", "\tOne\n\tTwo\n", "a\tb\nc\n", "text,more\nof it\n"]
    for n, text in enumerate(texts):
        (tmp_path / f"{n}.txt").write_text(text, encoding="utf-16")
    assert tables.texts(tmp_path) == texts
    (tmp_path / "9.txt").write_text('Frage\tAntwort\nWann?\t"Um\nneun"\n', encoding="utf-16")
    with pytest.raises(batchring.DataError, match=r"9\.txt is a table with tabs"):
        tables.read(tmp_path)
    assert len(tables.texts(tmp_path, format="text")) == 5


def test_a_file_that_is_not_utf8_says_so(tmp_path):
    files = {"a.csv": "résumé\nx\n", "a.jsonl": '{"text": "café"}\n', "a.txt": "a\ncafé\n"}
    for name, text in files.items():
        (tmp_path / name).write_bytes(text.encode("cp1252"))
        with pytest.raises(batchring.DataError, match=r"invalid UTF-8 .*another encoding"):
            tables.read(tmp_path / name)


def test_a_time_is_what_python_prints_in_parquet_and_arrow_whatever_its_unit(tmp_path):
    times = [datetime.datetime(2024, 1, 3), datetime.datetime(1969, 12, 31, 23, 59, 58)]
    kinds = [pa.timestamp(unit, zone) for unit in ("s", "ms", "us", "ns") for zone in (None, "UTC")]
    columns = {f"t{n}": pa.array(times, kind) for n, kind in enumerate(kinds)}
    columns["inner"] = pa.array(
        [[{"at": it}] for it in times], pa.list_(pa.struct({"at": kinds[6]}))
    )
    columns["day"] = pa.array([it.date() for it in times])
    columns["half"] = pa.array([0.5, 2.0]).cast(pa.float16())
    table = pa.table(columns)
    pq.write_table(table, tmp_path / "a.parquet")
    pq.write_table(table, tmp_path / "b.parquet", use_deprecated_int96_timestamps=True)
    with pa.ipc.new_stream(tmp_path / "c.arrow", table.schema) as stream:
        stream.write_table(table)
    template = (
        "".join(f"{{{{ t{n} }}}}," for n in range(8)) + "{{ inner[0].at }},{{ day }},{{ half }}"
    )
    rows = [
        f"{it}," * 9 + f"{it.date()},{half}" for it, half in zip(times, [0.5, 2.0], strict=True)
    ]
    job = {"template": template, "keep_duplicates": True}
    assert tables.texts(tmp_path, **job) == rows * 3
    assert tables.texts(tmp_path, **job, where="t6 >= '2024-01-03'") == rows[:1] * 3


def test_a_row_of_a_few_bytes_cannot_stand_for_endless_values(tmp_path):
    nulls = pa.Array.from_buffers(pa.null(), 2**31 - 1, [None])
    offsets = pa.array([0, 2**31 - 2, 2**31 - 1])
    table = pa.table({"text": ["a", "b"], "v": pa.LargeListArray.from_arrays(offsets, nulls)})
    with pa.ipc.new_stream(tmp_path / "a.arrow", table.schema) as stream:
        stream.write_table(table)
    for recipe in {"where": "v | length"}, {"template": "{{ text * v | length }}"}:
        found, counts = tables.read(tmp_path / "a.arrow", **recipe, on_error="skip")
        assert (found, counts["bad_records"]) == (["b"], 1)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (b"2,a,b", "line 4: the row has 3 cells and the header 2"),
        (b'2,"a" b', "line 4: a quoted cell does not end with its quote"),
        (b"2,\xe9", 'line 4: invalid UTF-8 in the column "text": .* save it as UTF-8'),
        (b"2", "line 4: the row has 1 cells and the header 2"),
    ],
)
def test_a_broken_row_is_named_or_skipped(tmp_path, row, message):
    (tmp_path / "data.csv").write_bytes(b'n,text\n1,"a\nb"\n' + row + b"\n3,c\n")
    with pytest.raises(batchring.DataError, match=message):
        tables.read(tmp_path)
    found, counts = tables.read(tmp_path, on_error="skip")
    assert (found, counts["bad_records"]) == (["a\nb", "c"], 1)


@pytest.mark.filterwarnings("ignore:.*only be read from its start")
@pytest.mark.parametrize("kind", ["csv", "csv.gz", "arrow"])
def test_a_large_table_shuffles_and_resumes(tmp_path, kind):
    records = [{"text": text, "n": n} for n, text in enumerate(MANY)]
    data = tables.write(tmp_path, kind.removesuffix(".gz"), records, rows_a_group=700)
    if kind == "csv.gz":
        content, data = gzip.compress(data.read_bytes(), 1), tmp_path / "data.csv.gz"
        data.write_bytes(content)
    assert tables.texts(data) == MANY
    job = {"data": data, "tokenizer": "builtin", "seq_len": 256, "micro_batch_size": 256}
    job |= {"shuffle_tokens": 100_000}
    with support.open_loader(job) as loader:
        seen = [(support.rows_of(batch), loader.state_dict()) for batch in loader]
    found = [ids for rows, _ in seen for row in rows for ids in row]
    assert sorted(found) == sorted(support.builtin_ids(MANY))
    with support.open_loader(job, workers=1) as loader:
        loader.load_state_dict(seen[9][1])
        assert [support.rows_of(batch) for batch in loader] == [rows for rows, _ in seen[10:]]


def test_arrow_in_every_container_and_type_of_string(tmp_path):
    strings = [pa.array(HARD, kind) for kind in (pa.string(), pa.large_string(), pa.string_view())]
    columns = [*strings, strings[0].dictionary_encode(), strings[0].cast(pa.binary())]
    codecs = [None, "zstd", "lz4", None, "zstd"]
    for n, (column, codec) in enumerate(zip(columns, codecs, strict=True)):
        table = pa.table({"when": pa.array(range(6), pa.duration("s")), "text": column})
        for name, writer in {"arrow": pa.ipc.new_stream, "feather": pa.ipc.new_file}.items():
            options = pa.ipc.IpcWriteOptions(compression=codec)
            with writer(tmp_path / f"{n}.{name}", table.schema, options=options) as file:
                file.write_table(table, max_chunksize=4)
    assert tables.texts(tmp_path, keep_duplicates=True) == HARD * 10


def test_damage_to_arrow_is_an_error_of_the_data_and_never_a_crash(tmp_path):
    records = [{"messages": chats.turns(text, "Yo")} for text in HARD]
    sound, rng = (
        tables.write(tmp_path, "arrow", records, rows_a_group=3).read_bytes(),
        random.Random(1),
    )
    outcomes = set()
    for _ in range(60):
        content = bytearray(sound[: rng.choice([len(sound), rng.randrange(8, len(sound))])])
        content[rng.randrange(len(content))] = rng.choice([0, 0x7F, 0xFF])
        (tmp_path / "data.arrow").write_bytes(content)
        job = [tmp_path, "--tokenizer=builtin", f"--chat-template={chats.TEMPLATE}"]
        with support.popen(support.EXECUTABLE, "inspect", *job) as process:
            assert "panic" not in process.communicate()[1]
        outcomes.add(process.returncode)
    assert outcomes == {0, 1}


def test_parquet_with_the_two_level_lists_of_older_writers(tmp_path):
    # pyarrow cannot write them, but by the format's rules a wrapper named "array" is the element.
    record = {"text": "a", "tags": ["x", "y"]}
    data = tables.write(tmp_path, "parquet", [record, record | {"tags": []}])
    content = data.read_bytes()
    size = int.from_bytes(content[-8:-4], "little")
    footer = content[-8 - size : -8].replace(b"\x04list", b"\x05array")
    data.write_bytes(content[: -8 - size] + footer + len(footer).to_bytes(4, "little") + b"PAR1")
    template = "{{ text }}{% for tag in tags %}{{ tag.element }}{% endfor %}"
    assert tables.texts(data, template=template) == ["axy", "a"]


def test_parquet_with_json_text_and_empty_pages(tmp_path):
    text = pa.ExtensionArray.from_storage(pa.json_(), pa.array(['"one\\ntwo"', '{"a": 1}']))
    pq.write_table(pa.table({"text": text}), tmp_path / "json.parquet")
    assert tables.texts(tmp_path / "json.parquet") == ["one\ntwo", '{"a": 1}']

    lists = [[rng.randrange(99) for _ in range(rng.randrange(1, 40))] for _ in range(200)]
    options = {"data_page_size": 16, "write_batch_size": 7, "max_rows_per_page": 2}
    for version in ("1.0", "2.0"):
        path = tmp_path / f"{version}.parquet"
        pq.write_table(pa.table({"input_ids": lists}), path, data_page_version=version, **options)
        assert support.read_documents(path, tokenizer=None) == lists


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved")
    parts = {"train": MANY[:2500], "test": HARD}
    parts = {name: {"text": texts, "n": range(len(texts))} for name, texts in parts.items()}
    whole = datasets.DatasetDict({it: datasets.Dataset.from_dict(parts[it]) for it in parts})
    whole.save_to_disk(folder, num_shards={"train": 2, "test": 1})
    return folder


def test_a_saved_data_set_has_its_splits_and_not_its_caches(saved):
    datasets.load_from_disk(saved)["test"].map(lambda it: {"text": "cached"})
    assert list(saved.glob("test/cache-*.arrow"))
    assert tables.texts(saved, split="test") == tables.texts(saved / "test") == HARD
    assert tables.texts(saved / "test/*.arrow") == HARD
    assert tables.texts(saved / "test/cache-*") == ["cached"] * len(HARD)
    assert tables.texts(saved, split="train") == MANY[:2500]
    parts = [tables.texts(saved, holdout=0.1, split=split) for split in ("train", "validation")]
    assert sorted(parts[0] + parts[1]) == sorted(MANY[:2500])
    with pytest.raises(batchring.SettingsError, match='has no split "validation"'):
        tables.read(saved, split="validation")


def copies():
    links = [os.path.realpath(f"/proc/self/fd/{fd}") for fd in os.listdir("/proc/self/fd")]
    return sum("batchring-dataset" in link for link in links)


@pytest.mark.parametrize(
    ("change", "is_copied"),
    [
        (lambda it: it, False),
        (lambda it: it.filter(lambda row: row["n"] % 3 == 0), False),
        (lambda it: it.select(range(1200, 1300)), False),
        (lambda it: it.shuffle(seed=1).select(range(50)), False),
        (lambda it: it.map(lambda row: {"text": row["text"].upper()}), False),
        (
            lambda it: (
                it.map(lambda row: {"up": f"{row['n']}!"})
                .remove_columns("text")
                .rename_column("up", "text")
            ),
            False,
        ),
        (lambda it: it.select([5, 5, 2]), True),
        (lambda it: it.remove_columns("text").add_column("text", MANY[-2500:]), True),
        (lambda it: datasets.Dataset.from_dict(it[:99]).shuffle(seed=2), True),
    ],
)
def test_a_dataset_gives_its_own_rows_and_leaves_nothing(saved, change, is_copied):
    dataset = change(datasets.load_from_disk(saved)["train"])
    expected, before = list(dataset["text"]), sorted(saved.rglob("*"))
    assert tables.texts(dataset) == expected
    job = {"data": dataset, "tokenizer": "builtin", "seq_len": 256, "micro_batch_size": 64}
    with support.open_loader(job) as loader:
        assert copies() == is_copied
        found = [ids for batch in loader for row in support.rows_of(batch) for ids in row]
    assert sorted(found) == sorted(support.builtin_ids(expected))
    assert (copies(), sorted(saved.rglob("*"))) == (0, before)


def test_a_dataset_in_memory_resumes_in_another_loader_and_mixes(saved):
    def job(texts):
        data = [{"path": datasets.Dataset.from_dict({"text": texts}), "weight": 1}]
        data.append({"path": datasets.load_from_disk(saved)["test"], "weight": 1})
        return {"data": data, "tokenizer": "builtin", "seq_len": 64, "micro_batch_size": 2}

    options = {"repeat": True, "shuffle_tokens": 2000}
    with support.open_loader(job(MANY[:50]), **options) as first:
        next(first)
        with support.open_loader(job(MANY[:50]), **options) as second:
            second.load_state_dict(first.state_dict())
            assert support.digest(next(second)) == support.digest(next(first))
        with support.open_loader(job(MANY[49::-1]), **options) as other:
            assert other.fingerprint != first.fingerprint


def test_a_projects_own_package_may_be_named_datasets(saved, monkeypatch):
    monkeypatch.setitem(sys.modules, "datasets", types.ModuleType("datasets"))
    assert tables.texts(saved / "test") == HARD


def test_what_is_not_one_dataset_is_refused(saved):
    whole = datasets.load_from_disk(saved)
    cases = {"choose one of": whole, "IterableDataset": whole["test"].to_iterable_dataset()}
    for message, data in (cases | {"transform": whole["test"].with_transform(dict)}).items():
        with pytest.raises(batchring.SettingsError, match=message):
            tables.read(data)
