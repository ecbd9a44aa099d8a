"""The network's faults change no token."""

import collections
import ctypes
import itertools
import json
import time
from pathlib import Path

import corpora
import psutil
import pytest
import support
from corpora import JOB, final_traffic, read, settings_for, stream
from prometheus_client.parser import text_string_to_metric_families

import batchring

MISHAPS = ["reset", (500, {}), (429, {"Retry-After": 0}), (503, {}), "cut", "cut"]


def fail_first_tries(server, share):
    """The first requests meet a mishap, and then one in `share`. The same request later does not.

    No batch comes without the first ones. How many others precede the last batch is left to chance.
    """
    mishaps, count, seen = itertools.cycle(MISHAPS), itertools.count(), set()

    def intercept(request):
        key = (request.method, request.path, str(request.query), request.headers["Range"])
        if key in seen:
            return None
        seen.add(key)
        number = next(count)
        return next(mishaps) if number < len(MISHAPS) or number % share == 0 else None

    server.intercept = server.storage.intercept = intercept


@pytest.mark.filterwarnings("ignore:the trainer waited")
@pytest.mark.parametrize(
    ("place", "format"),
    [
        ("s3://bucket", "jsonl"),
        ("s3://bucket", "parquet"),
        ("hf://datasets/lab/corpus", "zst"),
        ("az://bucket", "prepared"),
    ],
)
def test_faults_are_never_bad_records(place, format, corpus, server, setenv):
    setenv(AZURE_SKIP_SIGNATURE="true")
    fail_first_tries(server, 15 if format == "prepared" else 3)
    settings = settings_for(format) | {"on_error": "skip"}
    found, stats = read(f"{place}/{format}", **settings)
    assert found == stream(corpus / format, **settings)
    assert stats["network"]["retries"] > 3 and stats["read"]["bad_records"] == 0


@pytest.mark.filterwarnings("ignore:the trainer waited")
def test_an_answer_that_stalls_is_asked_for_again(corpus, server, setenv):
    setenv(HF_HUB_DOWNLOAD_TIMEOUT=5)
    mishaps = iter(["stall"])
    server.storage.intercept = lambda request: next(mishaps, None)
    found, stats = read("hf://datasets/lab/corpus/txt", on_error="skip")
    assert found == stream(corpus / "txt") and stats["network"]["retries"] > 0


def test_the_pause_that_a_server_asks_for_is_kept(corpus, server):
    times = []

    def intercept(request):
        times.append(time.monotonic())
        return (429, {"RateLimit": '"api";r=0;t=1'}) if len(times) == 1 else None

    server.intercept = intercept
    assert stream("hf://datasets/lab/corpus/txt") == stream(corpus / "txt")
    assert times[1] - times[0] >= 1


@pytest.mark.filterwarnings("ignore:the trainer waited")
@pytest.mark.parametrize("ending", ["jsonl", "jsonl.zst"])
@pytest.mark.parametrize("has_cache", [False, True])
def test_an_outage_is_an_error_and_the_state_resumes(ending, has_cache, tmp_path, server, setenv):
    setenv(BATCHRING_NETWORK_PATIENCE_S=1)
    for number in range(80):
        content = corpora.jsonl(corpora.texts(number, 4))
        content = corpora.zstandard.compress(content) if ending.endswith("zst") else content
        corpora.write(tmp_path / f"many/{number:02}.{ending}", content)
    job = JOB | {"on_error": "skip", "micro_batch_size": 2}
    job |= {"shuffle_tokens": 9000, "shuffle_files": 4}
    remote = job | {"data": "s3://many", "cache": tmp_path / "cache" if has_cache else None}
    # No start opens this file, so the stream meets the outage however far ahead the daemon reads.
    server.page_size, lost, digests = 1000, f"/many/54.{ending}", []
    server.intercept = lambda request: (503, {}) if request.path == lost else None
    with support.open_loader(remote) as loader:
        with pytest.raises(batchring.NetworkError, match=rf"s3:/{lost}.*503 after \d+ tries"):
            for batch in loader:
                digests.append(support.digest(batch))
        state = loader.state_dict()
    assert digests
    server.intercept = lambda request: None
    with support.open_loader(remote, state=state) as loader:
        digests += [support.digest(batch) for batch in loader]
    assert digests == support.read_digests(job, data=tmp_path / "many")


@pytest.mark.parametrize("how", ["modified", "deleted"])
@pytest.mark.parametrize("store", ["s3", "web"])
def test_an_object_that_changes_is_named(how, store, tmp_path, server, s3):
    content = corpora.jsonl(corpora.texts(0, 100))
    file, key = tmp_path / "changing.jsonl", f"real/{how}/changing.jsonl"

    def put(content):
        file.write_bytes(content)
        with s3.open_output_stream(key) as out:
            out.write(content)

    put(content * 4)
    url = f"s3://{key}" if store == "s3" else f"{server.url}/files/changing.jsonl"
    with support.open_loader(JOB, data=url, repeat=True, on_error="skip", workers=1) as loader:
        next(iter(loader))
        if how == "modified":
            put(content.replace(b"a", b"b") * 4)
        else:
            file.unlink()
            s3.delete_file(key)
        words = f"{url}: it was {how} after the job started"
        with pytest.raises(batchring.DataError, match=words) as caught:
            collections.deque(itertools.islice(loader, 3000), 0)
    assert caught.type is batchring.DataError


OUTAGE = (503, {"Retry-After": 9000})


@pytest.mark.parametrize(
    ("format", "ending"),
    [
        *[
            (it, f".{it}")
            for it in ("jsonl", "zst", "gz", "parquet", "json", "txt", "csv", "arrow")
        ],
        *[("npy", ".npy"), ("ds", ".index"), ("ds", ".loss"), ("ds", ".ds")],
        *[("prepared", ".json"), ("prepared", ".idx"), ("prepared", ".bin"), ("jsonl", "bucket")],
    ],
)
def test_an_outage_is_told_from_bad_data_whatever_is_being_read(format, ending, server):
    def intercept(request):
        return OUTAGE if request.method == "GET" and request.path.endswith(ending) else None

    server.intercept = intercept
    with pytest.raises(batchring.NetworkError, match=r"s3://bucket/.*503 and asks for a pause"):
        stream(f"s3://bucket/{format}", on_error="skip", **settings_for(format))


@pytest.mark.parametrize(("status", "words"), [(403, "credentials"), (404, "no such bucket")])
def test_a_refusal_is_no_outage(status, words, server):
    server.intercept = lambda request: (status, {})
    with pytest.raises(batchring.DataError, match=words) as caught:
        stream("s3://bucket/jsonl")
    assert caught.type is batchring.DataError


@pytest.mark.parametrize(
    ("format", "ending", "answered"),
    [("prepared", ".bin", 0), ("prepared", ".idx", 0), ("ds", ".loss", 0), ("jsonl", ".jsonl", 3)],
)
def test_a_reader_that_leaves_during_an_outage_is_let_go(
    format, ending, answered, server, setenv, spawn
):
    """The thread that serves the reader waits, or the one that opens the job, or a fetcher."""
    setenv(BATCHRING_NETWORK_PATIENCE_S=9000)
    stalled = (429, {"Retry-After": 900})

    def has_begun():
        return server.count(ending) > answered

    server.intercept = lambda it: stalled if it.path.endswith(ending) and has_begun() else None
    job = JOB | {"data": f"s3://bucket/{format}", "repeat": True} | settings_for(format)
    reader = spawn(*support.python_command("for _ in batchring.Loader(**job): pass", job))
    support.wait_until(has_begun)
    [daemon] = [
        it
        for it in psutil.process_iter(["name", "environ"])
        if it.info["name"] == "batchring"
        and (it.info["environ"] or {}).get("HF_ENDPOINT") == server.url
    ]
    try:
        support.wait_until(lambda: support.is_asleep(daemon))
        reader.kill()
        support.wait_until(lambda: support.has_ended(daemon))
    finally:
        support.kill(daemon)


def test_a_c_program_gets_a_status_for_an_outage(server):
    server.intercept = lambda request: OUTAGE
    library = ctypes.CDLL(str(Path(batchring.__file__).with_name("libbatchring.so")))
    settings, reader = json.dumps(JOB | {"data": "s3://bucket/txt"}).encode(), ctypes.c_void_p()
    assert library.batchring_open(settings, ctypes.byref(reader)) == -7
    header = (support.ROOT / "bindings/c/include/batchring.h").read_text()
    assert "BATCHRING_NETWORK_ERROR = -7" in header


def test_a_server_that_never_answered_is_not_waited_for(server):
    server.close()
    with pytest.raises(
        batchring.NetworkError, match=r"no connection to 127\.0\.0\.1.*Check the address"
    ):
        stream(f"{server.url}/files/a.jsonl")


def test_status_and_metrics_show_the_traffic(server):
    server.intercept = lambda request: (503, {}) if len(server.requests) == 1 else None
    with support.open_loader(JOB, data="s3://bucket/txt") as loader:
        list(loader)
        pid, own = loader.stats()["daemon_pid"], loader.stats()["network"]

        support.wait_until(lambda: final_traffic(loader)["requests"] == len(server.requests))
        shown = final_traffic(loader)
        families = text_string_to_metric_families(support.cli("status", "--prometheus").stdout)
        samples = [sample for family in families for sample in family.samples]
        metrics = {it.name: it.value for it in samples if it.labels["daemon"] == str(pid)}
        assert "1 retries" in support.cli("status").stdout
    assert own["retries"] == shown["retries"] == metrics["batchring_network_retries_total"] == 1
    assert 0 < own["requests"] <= shown["requests"] == len(server.requests)
    assert own["bytes"] > 0 and own["wait_s"] >= 0.25
