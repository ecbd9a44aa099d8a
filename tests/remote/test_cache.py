"""`cache` never changes a row, and saves the work that it promises to."""

import contextlib
import gzip
import itertools
import json
import os
import random
import shutil
import stat
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import corpora
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import support
import zstandard
from caching import ROOMY, check, entries, read
from corpora import JOB, jsonl, texts, write

import batchring


def held_bytes(cache):
    return sum(file.stat().st_size for file in cache.glob("batchring-cache/?/*"))


@pytest.mark.parametrize("format", corpora.FORMATS)
def test_every_format_gives_its_rows_and_states_and_serves_another_run(cache, corpus, format):
    settings = corpora.settings_for(format)
    first = check(cache, corpus / format, **settings)
    other = {"seed": 1, "seq_len": 4096, "packing": "concat"}
    second = check(cache, corpus / format, **settings | other)
    if format in ("prepared", "ds"):
        assert not entries(cache)
    else:
        assert first["misses"] > 0 and first["written_bytes"] > 0
        assert second["hits"] > 0 and (second["misses"], second["damaged"]) == (0, 0)


def write_uneven_table(path, rng):
    """Groups of all sizes, and rows that compress so well that slices come in parts."""
    schema = pa.schema({"text": pa.string(), "score": pa.int64()})
    with pq.ParquetWriter(write(path, b""), schema, use_dictionary=False) as writer:
        for rows, repeats in [(3, 1), (400, 1), (1, 1), (40, 4000), (90, 1)] + [(2, 1)] * 20:
            column = [text[:20] * repeats + text for text in texts(rng.random(), rows, 300)]
            column[0] = None if rows == 90 else ""
            scores = [rng.randrange(6) for _ in column]
            writer.write_table(pa.table({"text": column, "score": scores}, schema))


def test_a_table_is_cut_as_each_seed_cuts_it(cache, tmp_path):
    for number in range(2):
        write_uneven_table(tmp_path / f"data/{number}.parquet", random.Random(number))
    job = {"where": "score > 0", "keep": "score / 5", "on_error": "skip", "seq_len": 16384}
    job |= {"overflow": "truncate", "fields": ["input_ids", "document_ids"], "micro_batch_size": 2}
    runs = [{"shuffle": False}, {"shuffle_files": 1}, {"seed": 1}, {"seed": 2, "shuffle_files": 4}]
    misses = [check(cache, tmp_path / "data", **job | run)["misses"] for run in runs]
    assert misses[0] > 0 and misses[1:] == [0, 0, 0]


def test_large_groups_and_archives_are_entered_in_the_middle(cache, tmp_path):
    documents = texts(5, 9000, 1000)
    write(tmp_path / "bucket/deep/a.jsonl.gz", gzip.compress(jsonl(documents), 1))
    table = pa.table({"text": [text * 2 for text in documents]})
    pq.write_table(table, write(tmp_path / "bucket/deep/b.parquet", b""))
    job = JOB | {"data": "s3://bucket/deep", "fields": ["input_ids"], "seq_len": 128}
    job |= {"overflow": "truncate", "shuffle_tokens": 50_000}
    expected, _ = read(**job)
    assert read(**job, cache=cache)[0] == expected
    digests, states = zip(*expected[0], strict=True)
    with support.open_loader(job, cache=cache, state=states[-40]) as loader:
        assert [support.digest(batch) for batch in loader] == list(digests[-39:])
        # Timing decides how much more of a file's first bytes a start reads ahead than the last.
        smaller = min(file.stat().st_size for file in (tmp_path / "bucket/deep").iterdir())
        assert loader.stats()["network"]["bytes"] < smaller / 2


def test_the_next_epoch_fetches_nothing(cache, server):
    with support.open_loader(JOB, data="s3://bucket/jsonl", cache=cache) as loader:
        first = sum(batch.num_tokens for batch in loader)
        server.requests.clear()
        assert sum(batch.num_tokens for batch in loader) == first
    assert server.requests == []


def test_a_cache_that_cannot_be_written_costs_only_time(tmp_path, corpus):
    (tmp_path / "file").touch()
    for cache in (tmp_path / "file", "/proc/no-folder"):
        with pytest.warns(RuntimeWarning, match=f"the cache in {cache} cannot be used"):
            assert check(cache, corpus / "txt")["written_bytes"] == 0


@pytest.mark.parametrize("pattern", ["", "*", "**/*"])
def test_a_cache_among_the_data_is_no_part_of_it(pattern, corpus, tmp_path):
    data = shutil.copytree(corpus / "zst", tmp_path / "data")
    expected = read(data / pattern)[0]
    for folder in (data, data / "cache", data / "cache"):
        assert read(data / pattern, cache=folder)[0] == expected
    # Other users of the data must be able to list it.
    assert entries(folder) and folder.stat().st_mode == (tmp_path / "lab").stat().st_mode


def test_a_rank_reads_only_its_own_tokens_and_mends_what_is_damaged(cache, corpus):
    job = {"data": corpus / "gz", "world_size": 8, "rank": 3, "micro_batch_size": 2}
    written = check(cache, **job)["written_bytes"]
    assert 0 < check(cache, **job)["read_bytes"] < written / 3
    for entry in entries(cache):
        with entry.open("r+b") as file:
            file.seek(entry.stat().st_size // 2)
            file.write(bytes(100_000))
    assert check(cache, **job)["damaged"] == len(entries(cache))
    assert check(cache, **job)["damaged"] == 0


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shards")
    for number in range(24):
        documents = texts(number, 150)
        if number % 3 == 0:
            pq.write_table(pa.table({"text": documents}), folder / f"{number}.parquet")
        elif number % 3 == 1:
            write(folder / f"{number}.jsonl.zst", zstandard.compress(jsonl(documents)))
        else:
            write(folder / f"{number}.jsonl", jsonl(documents * 6))
    return folder


def machines(stack, job, count, first_bytes):
    """A loader for each rank, each with a daemon of its own."""
    ranks = [{"rank": rank, "cache_bytes": first_bytes + rank} for rank in range(count)]
    return [stack.enter_context(support.open_loader(job, world_size=count, **it)) for it in ranks]


def test_machines_fetch_and_tokenize_everything_once(cache, shards, tmp_path):
    shutil.copytree(shards, tmp_path / "bucket/shards")
    job = JOB | {"data": "s3://bucket/shards", "fields": ["input_ids"]}
    alone = read(**job, cache=tmp_path / "alone")[1]
    expected = [support.read_digests(job, rank=rank, world_size=3) for rank in range(3)]
    all_stats = []

    def runs_undisturbed():
        """A machine that is held up for seconds loses entries to another, which counts twice."""
        folder = cache / str(room := next(ROOMY))
        with contextlib.ExitStack() as stack, ThreadPoolExecutor() as threads:
            loaders = machines(stack, job | {"cache": folder}, 3, 3 * room)
            assert list(threads.map(lambda it: list(map(support.digest, it)), loaders)) == expected
            all_stats[:] = [loader.stats() for loader in loaders]
            return not any("took over" in Path(it["log"]).read_text() for it in all_stats)

    support.wait_until(runs_undisturbed)
    for part, count in ("cache", "misses"), ("network", "bytes"):
        assert sum(it[part][count] for it in all_stats) < 1.5 * alone[part][count]


def harm(cache, rng):
    files = [*cache.glob("batchring-cache/*/*")]
    for file in rng.sample(files, min(len(files), rng.choice([1, 3, 99]))):
        with contextlib.suppress(FileNotFoundError), file.open("r+b") as opened:
            size = os.fstat(opened.fileno()).st_size
            match rng.choice(["flip", "cut", "delete", "swap"]):
                case "flip":
                    opened.seek(rng.randrange(size + 1))
                    opened.write(rng.randbytes(rng.choice([1, 5000])))
                case "cut":
                    opened.truncate(rng.randrange(size + 1))
                case "delete":
                    file.unlink()
                case "swap":
                    opened.write(rng.choice(files).read_bytes())


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("seed", "room"), [(1, 1 << 30), (2, 3_000_000)])
def test_no_mishap_changes_a_row(cache, shards, seed, room):
    rng, steps, count = random.Random(seed), 60, 3
    job = JOB | {"data": shards, "seed": seed, "repeat": True, "fields": ["input_ids", "labels"]}
    job |= {"shuffle_files": 4}
    expected = []
    for rank in range(count):
        with support.open_loader(job, rank=rank, world_size=count) as loader:
            expected.append([support.digest(batch) for batch in itertools.islice(loader, steps)])

    mishaps = ["kill", "stall"] * 2 + ["harm"] * 8 + ["clear", "remove"]
    at_step = dict(zip([1, 0, *rng.sample(range(2, steps), 12)], mishaps, strict=True))
    found = [[] for _ in range(count)]
    with contextlib.ExitStack() as stack:
        loaders = machines(stack, job | {"cache": cache}, count, room)

        def catch_up(rank, step):
            while len(found[rank]) <= step:
                found[rank].append(support.digest(next(loaders[rank])))

        for step in range(steps):
            victim = rng.randrange(count)
            catch_up(victim, step)
            daemon = support.daemon_of(loaders[victim])
            match at_step.get(step):
                case "kill":
                    support.kill(daemon)
                    # It has come to the next daemon once the ring is empty.
                    catch_up(victim, step + loaders[victim].stats()["slots"] + 1)
                case "stall":
                    support.suspend(daemon)
                    try:
                        catch_up((victim + 1) % count, step + 20)
                    finally:
                        daemon.resume()
                case "harm":
                    harm(cache, rng)
                case "clear":
                    cache.mkdir(exist_ok=True)
                    support.cli("cache", cache, "--clear")
                case "remove":
                    shutil.rmtree(cache, ignore_errors=True)
            for rank in range(count):
                catch_up(rank, step)
        assert sum(loader.stats()["cache"]["hits"] for loader in loaders) > 0
    assert [digests[:steps] for digests in found] == expected


def test_it_stays_within_its_bound_and_reclaims_what_was_left(cache, shards, corpus):
    check(cache, corpus / "txt")
    old = entries(cache)
    left = [old[0].with_suffix(".claim"), cache / "batchring-cache/machines/1-2-3"]
    others = write(cache / "other.txt", b"not ours")
    for file in left:
        os.utime(write(file, bytes(1000)), (0, 0))
    job = JOB | {"data": shards, "fields": ["input_ids"], "shuffle_files": 2}
    with support.open_loader(job, cache=cache, cache_bytes=2_000_000) as loader:
        assert sum(1 for _ in loader) > 0
        assert loader.stats()["cache"]["written_bytes"] > 2_000_000
        support.kill(support.daemon_of(loader))
    assert 0 < sum(entry.stat().st_size for entry in entries(cache)) <= 2_000_000
    assert not any(file.exists() for file in old + left) and others.exists()


def test_the_claim_of_a_dead_machine_is_taken_over(cache, corpus):
    check(cache, corpus / "zst")
    claims = [entry.rename(entry.with_suffix(".claim")) for entry in entries(cache)]
    assert check(cache, corpus / "zst")["misses"] == len(claims)
    assert not any(claim.exists() for claim in claims)


def test_many_machines_that_are_alive_and_bring_nothing_hold_nobody_up(cache, tmp_path):
    """To wait for each of them in turn would pass the deadline."""
    for number in range(64):
        write(tmp_path / f"data/{number}.jsonl.zst", zstandard.compress(jsonl(texts(number, 2))))
    job, folder = JOB | {"data": tmp_path / "data"}, cache / "batchring-cache/machines"
    expected = read(**job)[0]
    with support.open_loader(job, cache=cache) as loader:
        support.kill(support.daemon_of(loader))
    job_id = next(folder.iterdir()).name.split("-")[1]
    support.cli("cache", cache, "--clear")
    # Their clocks are an hour ahead, so their signs of life are fresh whenever they are seen.
    for peer in range(1, 201):
        write(folder / f"{peer:x}-{job_id}-{int(time.time() + 3600) * 1000:x}", b"")
    found, stats = read(**job, cache=cache)
    assert found == expected and "took over" in Path(stats["log"]).read_text()


def test_it_is_private_and_holds_no_secret(cache, server):
    for password in ("pass-word", "another"):
        url = server.url.replace("://", f"://user:{password}@")
        data = f"{url}/signed/bucket/zst/a/0.jsonl.zst?signature={server.signature}"
        with support.open_loader(JOB, data=data, cache=cache) as loader:
            assert sum(1 for _ in loader) > 0
            support.kill(support.daemon_of(loader))
    # Not even the job's digest depends on the password.
    jobs = [file.name.split("-")[1] for file in cache.glob("batchring-cache/machines/*")]
    assert entries(cache) and jobs == jobs[:1] * 2
    for path in cache.rglob("*"):
        with contextlib.suppress(FileNotFoundError):
            assert stat.S_IMODE(path.stat().st_mode) & 0o077 == 0
            held = os.fsencode(path) + (path.read_bytes() if path.is_file() else b"")
            assert b"pass-word" not in held and server.signature.encode() not in held


def test_a_second_run_asks_the_hub_only_for_the_commit(cache, corpus, server):
    # A run from the hub without a cache would read ahead for a while after it is closed.
    data, expected = "hf://datasets/lab/corpus/parquet", corpora.stream(corpus / "parquet", seed=1)
    read(data, cache=cache)
    found, stats = corpora.read(data, seed=1, cache=cache)
    assert found == expected and stats["network"]["requests"] == 1
    assert server.count("/revision/") == 2


def test_prepared_data_is_fetched_in_large_ranges_once(cache, server):
    job = JOB | {"data": "s3://bucket/prepared", "tokenizer": None}
    with support.open_loader(job, cache=cache) as loader:
        assert sum(1 for _ in loader) > 0
        support.wait_until(lambda: any(it.stat().st_size > 100_000 for it in entries(cache)))
    expected = read(**job, seed=1)[0]

    def fetches_no_tokens():
        server.requests.clear()
        assert read(**job, seed=1, cache=cache)[0] == expected
        return not any(it.method == "GET" and it.path.endswith(".bin") for it in server.requests)

    # Ranges are kept in the background, so a run this short may end before its last one is.
    support.wait_until(fetches_no_tokens)
    for entry in entries(cache):
        with entry.open("r+b") as file:
            file.seek(entry.stat().st_size // 2)
            file.write(b"harm")
    assert check(cache, **job)["damaged"] > 0


def test_status_and_the_command_show_it_and_the_command_clears_it(cache, corpus):
    check(cache, corpus / "zst")
    with support.open_loader(JOB, data=corpus / "zst", cache=cache) as loader:
        assert sum(1 for _ in loader) > 0
        pid = loader.stats()["daemon_pid"]
        assert loader.stats()["cache"]["hits"] == 3
        assert "cache   3 hits, 0 misses, 0 damaged" in support.cli("status", pid).stdout
        metrics = support.cli("status", pid, "--prometheus").stdout
        assert f'batchring_cache_hits_total{{daemon="{pid}"}} 3\n' in metrics
    shown = json.loads(support.cli("cache", cache, "--json").stdout)
    assert shown["entries"] == 3 and 0 <= shown["bytes"] - held_bytes(cache) < 3 * 4096
    for folder in (cache, cache / "batchring-cache"):
        assert support.cli("cache", folder).stdout.startswith("3 entries, ")
    assert support.cli("cache", cache, "--clear").stdout.startswith("removed 3 entries, ")
    assert not entries(cache)
    assert "is not a folder" in support.cli("cache", cache / "none", status=2).stderr


def test_its_settings_are_checked_and_start_at_a_job_file(tmp_path, corpus):
    wrong = {"give its folder": {"cache_bytes": 9}, "cannot be a URL": {"cache": "s3://bucket/c"}}
    wrong |= {"whole number": {"cache": tmp_path, "cache_bytes": "10GB"}}
    for message, settings in wrong.items():
        with pytest.raises(batchring.SettingsError, match=message):
            batchring.Loader(corpus / "txt", **JOB | settings)
    text = f'data = "{corpus}/txt"\ntokenizer = "builtin"\nseq_len = 64\ncache = "kept"\n'
    job_file = write(tmp_path / "job/job.toml", text.encode())
    with batchring.Loader.from_job(job_file, micro_batch_size=1) as loader:
        next(loader)
    assert entries(tmp_path / "job/kept")
