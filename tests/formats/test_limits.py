"""Large input within the limits works, and input past them is refused in little memory and time."""

import json
import os
import resource

import pyarrow as pa
import pytest
import saving
import support
from saving import gz, jsonl, parquet, save, zst

pytestmark = pytest.mark.slow

MIB = 1 << 20


def capped(command, path, *options, mib, status=0):
    """Runs a command that the kernel stops if it takes more memory or CPU than it should."""

    def cap():
        resource.setrlimit(resource.RLIMIT_DATA, (mib * MIB, mib * MIB))
        resource.setrlimit(resource.RLIMIT_CPU, (40, 40))
        resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))

    arguments = [command, path, "--workers=2", *options]
    if not any(option.startswith("--tokenizer") for option in options):
        arguments.append("--tokenizer=builtin")
    return support.cli(*arguments, preexec_fn=cap, status=status)


def counted(path, *options, mib):
    return json.loads(capped("inspect", path, "--json", *options, mib=mib).stdout)


@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("a.jsonl.zst", lambda text: zst(jsonl([text]))),
        ("a.json", lambda text: saving.array([text])),
        ("a.parquet", lambda text: parquet({"text": [text]})),
        ("a.txt", str.encode),
    ],
)
def test_a_document_of_50_mb(tmp_path, name, write):
    report = counted(save(tmp_path / name, write("word " * 10_000_000)), mib=900)
    assert (report["documents"], report["tokens"]) == (1, 50_000_001)


@pytest.mark.network
def test_a_real_tokenizer_takes_50_mb_and_8_mb_of_spaces(tmp_path):
    save(tmp_path / "a.jsonl.zst", zst(jsonl([" word" * 10_000_000, " " * 8_000_000])))
    gpt2 = support.hub_folder("openai-community/gpt2")
    lengths = counted(tmp_path, f"--tokenizer={gpt2}", mib=2000)["lengths"]
    # GPT-2 has a token for " word", and none for two spaces.
    assert (lengths["max"], lengths["min"]) == (10_000_001, 8_000_001)


@pytest.mark.network
def test_megabytes_of_spaces_where_the_first_regex_engine_gives_up(tmp_path):
    from tokenizers import Tokenizer

    text = "It's 12" + " " * 1_200_001 + "apples\n"
    smol = support.hub_folder("HuggingFaceTB/SmolLM2-135M-Instruct")
    path, out = save(tmp_path / "a.txt", text.encode()), tmp_path / "out"
    capped("prepare", path, f"--tokenizer={smol}", "--eos=none", f"--out={out}", mib=900)
    expected = Tokenizer.from_file(str(smol / "tokenizer.json")).encode(text).ids
    assert saving.read_megatron(out / "part-00000") == [expected]


@pytest.mark.parametrize("write", [jsonl, saving.array])
def test_8_mb_of_spaces_before_the_first_record(tmp_path, write):
    save(tmp_path / "a.json", b" " * 8_000_000 + write("ab"))
    save(tmp_path / "b.json.gz", gz(b"\n" * 8_000_000 + write("cd")))
    assert saving.read_texts(tmp_path)[0] == list("abcd")


def bomb(compress, opening, mebibytes, closing=b""):
    return compress(opening) + compress(b"a" * 16 * MIB) * (mebibytes // 16) + compress(closing)


@pytest.mark.parametrize(
    ("name", "compress", "opening", "expected"),
    [
        ("a.jsonl.gz", gz, b'{"text": "', "line 1: the line is longer than the limit of 256 MiB"),
        ("a.json.zst", zst, b'[\n{"text": "', "line 2: the record is longer than the limit"),
        ("a.txt.zst", zst, b"", "the file is longer than the limit of 256 MiB; to divide it"),
    ],
)
def test_a_record_that_inflates_without_end_is_refused(tmp_path, name, compress, opening, expected):
    path = save(tmp_path / name, bomb(compress, opening, 10_000 if compress is gz else 500_000))
    assert expected in capped("preview", path, mib=500, status=1).stderr


def test_large_text_files_are_read_ahead_one_for_each_worker(tmp_path):
    save(tmp_path / "0.txt", b"word " * (2 * MIB // 5))
    for number in range(1, 100):
        os.link(tmp_path / "0.txt", tmp_path / f"{number}.txt")
    job = {"data": tmp_path, "tokenizer": "builtin", "seq_len": 512, "micro_batch_size": 1}
    job["keep_duplicates"] = True

    def read_files(seed):
        with support.open_loader(job, workers=4, shuffle_tokens=MIB, seed=seed) as loader:
            next(iter(loader))
            daemon = support.daemon_of(loader)
            support.wait_until(lambda: support.is_asleep(daemon))
            return daemon.io_counters().read_chars // (2 * MIB)

    # Behind a worker that is denied its core the others rightly go further, so it is tried again.
    assert any(4 < read_files(seed) < 24 for seed in range(50))


@pytest.mark.parametrize("name", ["a.jsonl", "a.txt"])
def test_a_huge_file_without_a_line_feed_is_refused(tmp_path, name):
    path = save(tmp_path / name, b'{"text": "' if name == "a.jsonl" else b"Once " * 1000)
    os.truncate(path, 1 << 40)
    error = capped("preview", path, "--shuffle=false", mib=500, status=1).stderr
    assert "longer than the limit of 256 MiB" in error


def test_the_records_after_one_over_the_limit_are_read(tmp_path):
    path = save(tmp_path / "a.jsonl.zst", bomb(zst, b'{"text": "', 320, b'"}\n' + jsonl("b")))
    report = counted(path, mib=500)
    assert (report["bad_records"], report["documents"], report["tokens"]) == (1, 1, 2)


def test_a_parquet_value_over_the_limit_is_refused_undecoded(tmp_path):
    options = {"compression": "zstd", "use_dictionary": False, "write_statistics": False}
    path = save(tmp_path / "a.parquet", parquet({"text": ["a" * 260 * MIB]}, **options))
    assert "longer than the limit" in capped("preview", path, mib=100, status=1).stderr


def test_a_row_group_larger_than_memory(tmp_path):
    column = pa.chunked_array([[f"{n} " + "a" * 2000 for n in range(1000)]] * 150)
    options = {"use_dictionary": False, "row_group_size": len(column)}
    report = counted(save(tmp_path / "a.parquet", parquet({"text": column}, **options)), mib=100)
    assert report["documents"] == 150_000 and report["tokens"] > 300e6


def test_nesting_needs_no_stack(tmp_path):
    deep = b"[" * 2_000_000 + b"]" * 2_000_000
    records = [
        b'{"x": %s, "text": "a"}' % deep,
        b'{"input_ids": %s}' % deep,
        b'{"x": ' + deep[:999],
    ]
    save(tmp_path / "a.json", b"[" + b",\n".join(records))
    save(tmp_path / "b.jsonl", b"\n".join(records))
    report = counted(tmp_path, mib=200)
    assert (report["documents"], report["bad_records"]) == (2, 4)


def test_a_window_of_many_small_archives_takes_little_memory(tmp_path):
    for number, text in enumerate(saving.prose(0, 8000, 2000)):
        (tmp_path / f"{number}.jsonl.gz").write_bytes(gz(jsonl([text])))
    assert "documents 8000," in capped("preview", tmp_path, mib=200).stdout


def test_more_files_than_descriptors(tmp_path):
    for number in range(150):
        save(tmp_path / f"raw/{number}.jsonl.gz", gz(jsonl("a")))
        save(tmp_path / f"tables/{number}.parquet", parquet({"text": ["b"]}))
        saving.write_megatron(tmp_path / f"ids/{number}", [[1, 2]])
    folders = (f"{tmp_path}/{name}" for name in ("raw", "tables", "ids"))
    done = capped("prepare", *folders, f"--out={tmp_path}/out", mib=200)
    assert "450 documents, 900 tokens" in done.stdout


@pytest.mark.parametrize(
    ("more_header", "body", "cause"),
    [(64 * MIB, 0, "ends outside the file"), (0, 4096 * MIB + 8, "larger than 4 GiB")],
)
def test_an_arrow_message_just_past_its_limit_is_damage(tmp_path, more_header, body, cause):
    batch = pa.record_batch({"text": ["x" * 1000]})
    schema, message = batch.schema.serialize().to_pybytes(), batch.serialize().to_pybytes()
    end = 8 + int.from_bytes(message[4:8], "little")
    header, rows = message[8:end], message[end:]
    sizes = [size.to_bytes(8, "little") for size in (len(rows), body or len(rows))]
    header_bytes = more_header + 8 if more_header else len(header)
    with (tmp_path / "a.arrow").open("wb") as file:
        file.write(schema + message + message[:4] + header_bytes.to_bytes(4, "little"))
        start = file.tell()
        file.write(header.replace(*sizes))
        # The rest of both is a hole in the file.
        file.seek(start + header_bytes)
        file.write(rows)
        file.truncate(start + header_bytes + (body or len(rows)))
    assert cause in capped("preview", tmp_path / "a.arrow", mib=400, status=1).stderr


def test_a_stray_quote_and_a_row_of_delimiters_take_little_memory(tmp_path):
    rows = b"1\t\n" * 1_500_000
    path = save(tmp_path / "a.tsv.zst", zst(b'id\ttext\n1\t"ok\n' + rows))
    assert counted(path, mib=200)["empty_documents"] == 1_500_000
    path = save(tmp_path / "b.csv.zst", zst(b"id,text\n1,ok\n" + b"," * 100 * MIB))
    assert "line 3: the record is longer" in capped("preview", path, mib=600, status=1).stderr


def test_a_parquet_list_of_too_many_nulls_is_refused_undecoded(tmp_path):
    count = 34_000_000
    nulls = pa.Array.from_buffers(pa.null(), count, [None])
    column = pa.ListArray.from_arrays(pa.array([0, count], pa.int32()), nulls)
    path = save(tmp_path / "a.parquet", parquet({"text": ["a"], "v": column}))
    done = capped("preview", path, "--where=v", mib=200, status=1)
    assert "longer than the limit" in done.stderr
