"""A fault of one machine is never a bad record or an absent file, and holds up no other reader."""

import re
import signal
import threading
from pathlib import Path

import psutil
import pyarrow as pa
import pytest
import saving
import support
import zstandard
from saving import gz, jsonl, parquet, save
from support import open_loader, wait_until, write_jsonl

import batchring

JOB = {"tokenizer": "builtin", "seq_len": 8, "micro_batch_size": 1}


@pytest.fixture
def host(tmp_path_factory, monkeypatch):
    """host(macro): daemons started from now on have that fault of tests/c/restricted_host.c."""

    def restrict(macro):
        library = support.build_restriction(macro, tmp_path_factory.mktemp("host"))
        monkeypatch.setenv("LD_PRELOAD", str(library))

    return restrict


def test_no_memory_for_a_zstd_window_is_never_skipped(tmp_path, host):
    wide = zstandard.ZstdCompressionParameters(window_log=27)
    packer = zstandard.ZstdCompressor(compression_params=wide).compressobj()
    second_frame = packer.compress(jsonl("b" * 9)) + packer.flush()
    path = save(tmp_path / "a.jsonl.zst", saving.zst(jsonl("a" * 2000)) + second_frame)
    assert len(saving.read_texts(path)[0]) == 2009
    host("REFUSED_SIZES=bytes >= 100 << 20")
    error = saving.error_of(path, batchring.Error, on_error="skip")
    assert f"no memory to decompress {path}" in error


def write_table(path, texts, codec):
    if path.suffix == ".parquet":
        return save(path, parquet({"text": texts}, compression=codec, use_dictionary=False))
    table, options = pa.table({"text": texts}), pa.ipc.IpcWriteOptions(compression=codec)
    with pa.ipc.new_stream(path, table.schema, options=options) as writer:
        writer.write_table(table)
    return path


@pytest.mark.parametrize("name", ["a.arrow", "a.parquet", "a.jsonl.zst"])
def test_no_memory_for_a_zstd_decoder_is_never_skipped(tmp_path, host, name):
    """The libraries of tables panic then, as they do on some damaged files."""
    path, texts = tmp_path / name, ["a" * 100] * 9
    if name.endswith("zst"):
        save(path, saving.zst(jsonl(texts)))
    else:
        write_table(path, texts, "zstd")
    assert saving.read_texts(path)[0] == texts
    # A decoder's state has about 96,000 bytes.
    host("REFUSED_SIZES=bytes > 95000 && bytes < 97000")
    error = saving.error_of(path, batchring.Error, on_error="skip")
    assert re.search(f"no memory to decompress {path}|{path}: out of memory", error)


@pytest.mark.filterwarnings("ignore:the daemon")
@pytest.mark.parametrize(
    ("name", "codec"),
    [
        *[("a.arrow", it) for it in (None, "zstd", "lz4")],
        *[("a.parquet", it) for it in ("zstd", "lz4", "gzip", "brotli", "snappy")],
    ],
)
def test_no_memory_for_a_tables_text_is_never_skipped(tmp_path, host, name, codec):
    """A library that cannot report the lack ends the daemon, which skips nothing either."""
    path = write_table(tmp_path / name, ["a" * 7_777_000], codec)
    host("REFUSED_SIZES=bytes >= 7777000 && bytes < 20000000")
    error = saving.error_of(path, batchring.Error, on_error="skip")
    assert re.search(f"no memory to decompress {path}|memory allocation of .* failed", error)


@pytest.mark.parametrize(
    ("data", "unreachable"),
    [("*/a.bin", "/two"), ("*/*.bin", "/two"), ("one/a.bin", ".untrained"), ("one/a", ".idx")],
)
def test_a_path_that_cannot_be_reached_is_not_taken_for_absent(tmp_path, host, data, unreachable):
    for folder in ("one", "two"):
        saving.write_megatron(tmp_path / folder / "a", [[1, 2]])
    host(f'UNREACHABLE="{unreachable}"')
    error = saving.error_of(tmp_path / data, on_error="skip")
    assert unreachable in error and "Input/output error" in error


def test_a_listing_that_hangs_holds_up_no_reader(tmp_path, host):
    write_jsonl(tmp_path / "data/a.jsonl", "abc")
    job, stall = JOB | {"data": tmp_path / "data"}, tmp_path / "stall"
    host(f'STALL_WHILE="{stall}"')
    with open_loader(job) as running:
        expected, daemon = list(map(support.digest, running)), support.daemon_of(running)
        threads = daemon.num_threads()
        stall.touch()
        try:
            for _ in range(3):
                with pytest.raises(batchring.Timeout):
                    open_loader(job, timeout_s=0.2)
            running.set_epoch(0)
            assert list(map(support.digest, running)) == expected and running.count_steps() > 0
            # Those who gave up have left one listing under way, and one that waits for its turn.
            wait_until(lambda: daemon.num_threads() <= threads + 2)
            late = []
            opener = threading.Thread(target=lambda: late.extend(support.read_digests(job)))
            opener.start()
        finally:
            stall.unlink()
        opener.join()
        assert late == expected


@pytest.mark.parametrize(
    "call",
    [
        "loader.set_epoch(1); next(loader)",
        "loader.count_steps()",
        "batchring.Loader(**job)",
        "loader.load_state_dict(other)",
    ],
)
def test_ctrl_c_ends_the_wait_for_a_stopped_daemon_with_a_huge_request(tmp_path, spawn, call):
    code = f"""
    job["data"] = [job["data"]] * 9000
    loader = batchring.Loader(**job)
    other = support.in_format_1(loader.state_dict())
    other["fingerprint"]["data"] = "other"
    print(loader.stats()["daemon_pid"])
    input()
    try:
        print("waiting")
        {call}
    except KeyboardInterrupt:
        print("interrupted")
    input()
    print(len(list(loader)))
    """
    job = JOB | {"data": write_jsonl(tmp_path / "a.jsonl", ["1234567"] * 5)}
    trainer = spawn(*support.python_command(code, job))
    daemon = psutil.Process(int(trainer.stdout.readline()))
    support.suspend(daemon)
    try:
        print(file=trainer.stdin, flush=True)
        assert trainer.stdout.readline() == "waiting\n"
        wait_until(lambda: support.is_polling(trainer.pid))
        trainer.send_signal(signal.SIGINT)
        assert trainer.stdout.readline() == "interrupted\n"
    finally:
        daemon.resume()
    assert trainer.communicate("\n")[0] == "5\n"


@pytest.mark.parametrize("named_by", ["setting", "host"])
def test_no_named_ring_waits_for_a_reader_that_has_asked_to_seek(tmp_path, host, named_by):
    job = JOB | {"data": write_jsonl(tmp_path / "a.jsonl", "abc")}
    if named_by == "host":
        host("WITHOUT_MEMFD")
    with open_loader(job, ring_backing="named" if named_by == "setting" else "auto") as loader:
        loader.set_epoch(1)
        log = Path(loader.stats()["log"])
        wait_until(lambda: "epoch=1" in log.read_text())
        loader.count_steps()
        assert not list(Path("/dev/shm").glob(f"batchring-{loader.stats()['daemon_pid']}-*"))
        assert next(loader).epoch == 1 and loader.stats()["ring_backing"] == "named"


LINE = b'{"text": "' + b"a" * 1011 + b'"}\n'


def test_a_bad_record_deep_in_a_plain_file_is_reported_without_reading_up_to_it(tmp_path):
    path = save(tmp_path / "a.jsonl", LINE * 100_000 + (b"!" + LINE) * 40_000)
    with open_loader(JOB, data=path, seed=1, workers=1) as loader:
        with pytest.raises(batchring.DataError, match=r"a\.jsonl, byte \d+") as raised:
            next(loader)
        assert support.daemon_of(loader).io_counters().read_chars < 50 << 20
    command = re.search("`(.*)`", str(raised.value))[1].replace("FILE", str(path))
    assert support.run("sh", "-c", command).stdout.encode() == b"!" + LINE


def test_an_archive_is_decoded_once_to_name_a_line(tmp_path):
    path = save(tmp_path / "a.jsonl.gz", gz(jsonl(saving.prose(0, 20_000)) + b"!\n"))
    with open_loader(JOB, data=path, shuffle=False) as loader:
        with pytest.raises(batchring.DataError, match="line 20001:"):
            next(loader)
        assert support.daemon_of(loader).io_counters().read_chars < 1.5 * path.stat().st_size


@pytest.mark.parametrize("format", ["auto", "text", "lines"])
@pytest.mark.parametrize(
    "text",
    ["PAR1 is a receptor.", "BZh is a mark.", "ARROW1 is a trial.", "%PDF-1.7 is a version."],
)
def test_prose_that_starts_like_a_binary_format_is_prose(tmp_path, text, format):
    save(tmp_path / "a.txt", text.encode())
    save(tmp_path / "b.txt.gz", gz(text.encode()))
    assert saving.read_texts(tmp_path / "*", format=format)[0] == [text] * 2
    path = save(tmp_path / "real.txt", parquet({"text": [text]}))
    assert "is a Parquet file" in saving.error_of(path, format="text")
