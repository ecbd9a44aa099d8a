"""Where files lie never changes the rows."""

import contextlib
import gzip
import json
import random
import re
import shutil
import threading
from urllib.parse import quote

import corpora
import numpy as np
import psutil
import pyarrow as pa
import pytest
import servers
import support
import zstandard
from corpora import FORMATS, JOB, final_traffic, settings_for, stream

import batchring
from batchring import compat


def urls(server, folder):
    files = [path for path in (server.folder / "bucket" / folder).rglob("*.*") if path.is_file()]
    wanted = [path for path in files if path.suffix != ".md" and ".hidden" not in path.parts]
    beside = ("batchring.json", "origins", "index", "loss")
    wanted = [path for path in wanted if not path.name.endswith(beside)]
    return [f"{server.url}/files/{path.relative_to(server.folder)}" for path in wanted]


@pytest.mark.parametrize("format", FORMATS)
def test_every_format_from_every_store(format, corpus, server, s3):
    settings = settings_for(format)
    local = stream(corpus / format, **settings)
    places = ["s3://real", "gs://bucket", "az://bucket", "hf://datasets/lab/corpus"]
    for data in [*(f"{place}/{format}" for place in places), urls(server, format)]:
        assert stream(data, **settings) == local, data


@pytest.mark.parametrize("format", ["prepared", "ds"])
def test_stored_documents_have_the_same_ids_in_a_bucket(format, corpus):
    settings = settings_for(format) | {"fields": ["input_ids", "document_ids"], "keep": 0.5}
    assert stream(f"s3://bucket/{format}", **settings) == stream(corpus / format, **settings)


@pytest.mark.parametrize("settings", [{"shuffle": False}, {"stream_version": 1}], ids=str)
def test_other_orders(settings, corpus):
    folders, settings = ["jsonl", "zst", "parquet"], settings | {"keep_duplicates": True}
    local = stream([corpus / it for it in folders], **settings)
    assert stream([f"s3://bucket/{it}/" for it in folders], **settings) == local


@pytest.mark.parametrize(
    "pattern", ["zst/*/*.zst", "**/?.jsonl", "jsonl/a/0.jsonl", "{gz,zst}/e", "jsonl/a/b c+d.jsonl"]
)
def test_globs_match_what_they_match_locally(pattern, corpus, s3):
    places = [corpus, "s3://real", "hf://datasets/lab/corpus"]
    local, on_s3, on_hub = (stream(f"{it}/{pattern}", keep_duplicates=True) for it in places)
    assert on_s3 == on_hub == local


def test_markers_of_folders_are_not_files(corpus, s3):
    s3.create_dir("real/marked/sub")
    s3.copy_file("real/jsonl/a/0.jsonl", "real/marked/sub/0.jsonl")
    assert stream("s3://real/marked") == stream(corpus / "jsonl/a/0.jsonl")


def test_a_mixture_of_places_and_a_state_that_moves(corpus):
    def job(*paths):
        data = [{"path": path, "weight": weight} for weight, path in enumerate(paths, 1)]
        return JOB | {"data": data, "epoch_tokens": 1_500_000}

    near = job(corpus / "zst", corpus / "parquet", corpus / "jsonl")
    far = job("s3://bucket/zst", "hf://datasets/lab/corpus/parquet", corpus / "jsonl")
    expected = support.read_digests(near)
    for first, second in [(near, far), (far, near)]:
        with support.open_loader(first) as loader:
            digests = [support.digest(batch) for _, batch in zip(range(9), loader, strict=False)]
            state = loader.state_dict()
        with support.open_loader(second) as loader:
            loader.load_state_dict(state)
            assert digests + [support.digest(batch) for batch in loader] == expected


def test_local_and_remote_files_in_one_source(corpus):
    mixed = support.read_documents([corpus / "jsonl/a", "s3://bucket/zst/e"])
    assert mixed == support.read_documents(corpus / "jsonl")


def test_the_commands_take_urls(tmp_path, corpus):
    (tmp_path / "job.toml").write_text('data = "s3://bucket/zst"\ntokenizer = "builtin"\n')
    remote = ["--job", tmp_path / "job.toml"]
    local = [corpus / "zst", "--tokenizer=builtin"]
    rows = [
        json.loads(support.cli("preview", *it, "--json").stdout)["rows"] for it in (remote, local)
    ]
    assert rows[0][0]["input_ids"] == rows[1][0]["input_ids"]
    assert "s3://bucket/zst" in support.cli("inspect", *remote).stdout
    for name, job in [("far", remote), ("near", local)]:
        support.cli("prepare", *job, "--out", tmp_path / name)
    far, near = (
        [it.read_bytes() for it in (tmp_path / name).glob("*.bin")] for name in ("far", "near")
    )
    assert far == near != []


def test_a_c_program_takes_a_url(tmp_path, corpus, s3):
    program = support.build_c("examples/train.c", tmp_path)
    far, near = (
        support.run(program, json.dumps(JOB | {"data": f"{place}/txt"})).stdout.split("state: ")
        for place in ("s3://real", corpus)
    )
    assert far[0] == near[0] and "epoch 1" in far[0]
    # A state holds samples only of local files, so the rest of it is compared.
    far, near = (json.loads(it[1]) for it in (far, near))
    assert far["fingerprint"].pop("data") and near["fingerprint"].pop("data")
    assert far == near


@pytest.mark.parametrize(
    "dataset",
    [
        lambda url: compat.HetuJsonDataset(url, "text", 16, url, url),
        lambda url: compat.StreamingDataset(url, "builtin", 16),
        lambda url: compat.TokenIDDataset(url, 16, 300, 0),
    ],
    ids=["hetu", "streaming", "token ids"],
)
def test_the_older_interfaces_refuse_a_url(dataset, server):
    with pytest.raises(batchring.SettingsError, match=r"is a URL.*batchring\.Loader") as caught:
        dataset(f"{server.url}/files/bucket/jsonl/a/0.jsonl?signature=secret")
    assert "secret" not in str(caught.value) and not server.requests


def test_stored_tokens_that_fit_in_memory_are_fetched_once(tmp_path, server):
    # The file has two parts of 8 MiB and a short one.
    documents = list(np.random.default_rng(0).integers(0, 256, (90, 100_000)))
    corpora.write_datatrove(tmp_path / "tokens/a.ds", documents)
    (tmp_path / "tokens/a.ds.loss").unlink()
    job = JOB | {"seq_len": 1 << 16, "micro_batch_size": 4, "shuffle_tokens": 10**7}
    with (
        support.open_loader(job, data=tmp_path / "tokens") as local,
        support.open_loader(job, data="s3://tokens") as remote,
    ):

        def epoch_needs_no_request():
            before = len(server.requests)
            assert list(map(support.digest, remote)) == list(map(support.digest, local))
            return len(server.requests) == before

        support.wait_until(epoch_needs_no_request)


def test_a_short_run_does_not_copy_stored_tokens(tmp_path):
    corpora.write_datatrove(tmp_path / "tokens/a.ds", [np.zeros(1 << 20)] * 12)
    (tmp_path / "tokens/a.ds.loss").unlink()
    job = JOB | {"seq_len": 1 << 17, "micro_batch_size": 1, "slots": 2}
    with support.open_loader(job, data="s3://tokens") as loader:
        next(iter(loader))
        assert final_traffic(loader)["bytes"] < 8 << 20


def meet(server, count, is_wanted):
    """Holds the wanted requests until `count` are there together. The list then has them."""
    together, met = threading.Barrier(count, timeout=60), []

    def intercept(request):
        if is_wanted(request) and not met:
            with contextlib.suppress(threading.BrokenBarrierError):
                together.wait()
                met.append(request)
                together.abort()

    server.intercept = intercept
    return met


def test_loss_masks_are_fetched_side_by_side(corpus, server):
    met = meet(server, 10, lambda it: it.headers["Range"] and it.path.endswith(".loss"))
    assert stream("s3://bucket/ds", workers=1) == stream(corpus / "ds")
    assert met


def test_only_the_needed_columns_are_fetched(corpus):
    stored = sum(file.stat().st_size for file in corpus.glob("parquet/**/*.parquet"))
    # The text is less than a fifth of the files, and the daemon begins on a second epoch.
    with support.open_loader(JOB, data="s3://bucket/parquet") as loader:
        list(loader)
        assert final_traffic(loader)["bytes"] < stored / 2


def test_ranks_share_one_download(corpus):
    stored = sum(file.stat().st_size for file in corpus.glob("zst/**/*.zst"))
    job = JOB | {"data": "s3://bucket/zst", "world_size": 2, "shuffle_tokens": 10**7}
    with support.open_loader(job, rank=0) as first, support.open_loader(job, rank=1) as second:
        assert len(list(zip(first, second, strict=True))) > 1
        # The daemon may have begun on the next epoch.
        assert stored <= final_traffic(second)["bytes"] <= 2.2 * stored


@pytest.mark.filterwarnings("ignore:.*only be read from its start")
def test_a_resume_deep_in_a_zstd_file_takes_few_requests(tmp_path, server):
    shard = zstandard.compress(corpora.jsonl(corpora.texts(0, 20_000)), 1)
    job = JOB | {"data": corpora.write(tmp_path / "deep/a.jsonl.zst", shard), "slots": 2}
    with support.open_loader(job) as local, support.open_loader(job, data="s3://deep") as remote:
        local.skip_steps(local.count_steps() * 9 // 10)
        remote.load_state_dict(local.state_dict())
        assert support.digest(next(remote)) == support.digest(next(local))
        # The file has about 140 zstd blocks.
        assert final_traffic(remote)["requests"] < 60


def test_the_first_batch_needs_no_more_requests_from_more_shards(tmp_path, server):
    server.page_size, shard = 1000, zstandard.compress(corpora.jsonl(corpora.texts(0, 300)))
    first = corpora.write(tmp_path / "first.jsonl.zst", shard)
    (tmp_path / "many").mkdir()
    for number in range(3000):
        (tmp_path / f"many/{number}.jsonl.zst").hardlink_to(first)
    with support.open_loader(JOB, data="s3://many", workers=1, shuffle_tokens=70_000) as loader:
        next(iter(loader))
        final_traffic(loader)
        assert len({request.path for request in server.requests}) < 250


@pytest.mark.parametrize(
    ("data", "words"),
    [
        ("s3://real/nothing", "s3://real/nothing does not exist"),
        ("s3://real/zst/*.parquet", "no file matches"),
        ("gs://nothing/x", "no such bucket"),
        ("ftp://host/x", "unknown kind"),
        ("hf://lab/corpus", "hf://datasets/ORG/NAME"),
        ("{url}/files/bucket/zst/*.zst", "give the URL of each"),
        ("{url}/files/nothing.jsonl", "does not exist"),
    ],
)
def test_a_wrong_url(data, words, server, s3):
    with pytest.raises(batchring.Error, match=words.replace("*", r"\*")):
        stream(data.format(url=server.url))


def test_a_server_without_ranges_serves_small_files_only(tmp_path, corpus, server):
    server.has_ranges = False
    assert stream(urls(server, "parquet")) == stream(corpus / "parquet")
    corpora.write(tmp_path / "large.jsonl", b"\n" * (9 << 20))
    with pytest.raises(batchring.DataError, match="does not serve ranges"):
        stream(f"{server.url}/files/large.jsonl")


def test_a_local_job_starts_no_network_thread(corpus):
    with support.open_loader(JOB, data=corpus / "zst") as loader:
        next(iter(loader))
        tasks = support.Path(f"/proc/{loader.stats()['daemon_pid']}/task")
        threads = support.run("sh", "-c", f"cat {tasks}/*/comm; true").stdout
        assert "worker" in threads and "network" not in threads and "fetcher" not in threads
        assert loader.stats()["network"]["requests"] == 0


def test_indexes_that_cannot_fit_in_memory_are_refused_unread(tmp_path, server):
    corpora.write(tmp_path / "tokens/a.bin", bytes(2))
    with (tmp_path / "tokens/a.idx").open("wb") as sparse:
        sparse.truncate(psutil.virtual_memory().total)
    with pytest.raises(batchring.SettingsError, match=r"indexes of the remote files need \d+ MiB"):
        stream("s3://tokens", tokenizer=None)
    assert not any(request.headers["Range"] for request in server.requests)


def test_a_small_file_may_come_in_chunks(tmp_path, server):
    content = corpora.jsonl(corpora.texts(0, 30))
    server.intercept = lambda request: (200, {"Transfer-Encoding": "chunked"}, content)
    local = corpora.write(tmp_path / "a.jsonl", content)
    assert stream(f"{server.url}/a.jsonl") == stream(local)
    content = b"\n" * (9 << 20)
    with pytest.raises(batchring.DataError, match="does not serve ranges"):
        stream(f"{server.url}/b.jsonl")


def write_odd_names(folder, url):
    """Files whose order changes with their escapes, and their URLs."""
    names = ["a b.jsonl", "a#1.jsonl", "a+[x]?.jsonl", "a100%.jsonl", "z.jsonl", "\u00e9.jsonl"]
    for seed, name in enumerate(names):
        corpora.write(folder / "odd" / name, corpora.jsonl(corpora.texts(seed, 40)))
    return [f"{url}/files/odd/{quote(name)}" for name in names]


def test_escaped_urls_give_the_rows_of_their_local_copies(tmp_path, server):
    assert stream(write_odd_names(tmp_path, server.url)) == stream(tmp_path / "odd")


def test_a_state_of_0_2_keeps_the_escapes_if_told_to(tmp_path, server):
    urls = write_odd_names(tmp_path, server.url)
    saved = json.loads((support.ROOT / "tests/fixtures/escaped-urls-0.2.json").read_text())
    with (
        support.open_loader(saved["job"], data=urls) as loader,
        pytest.raises(batchring.StateError, match="set #escaped at the end of each web URL"),
    ):
        loader.load_state_dict(saved["state"])
    with support.open_loader(saved["job"], data=[f"{url}#escaped" for url in urls]) as loader:
        loader.load_state_dict(saved["state"])
        assert next(loader)["input_ids"].tolist() == saved["next"]


@pytest.mark.parametrize("scheme", ["s3", "az"])
def test_a_key_with_two_slashes_stops_only_a_job_that_would_read_it(
    scheme, tmp_path, server, monkeypatch
):
    for name in "en/a.jsonl", "logs/run.log":
        corpora.write(tmp_path / "slashes/web" / name, corpora.jsonl(["a story"]))
    listed = servers.entries
    odd = {"web/logs/run.log": ["web/logs//run.log", "web/logs/./run.log"]}

    def entries(*arguments):
        return [key for name in listed(*arguments) for key in odd.get(name, [name])]

    monkeypatch.setattr(servers, "entries", entries)
    expected = stream(tmp_path / "slashes/web/en/a.jsonl")
    assert stream(f"{scheme}://slashes/web/*/*.jsonl") == expected
    odd = {"web/en/a.jsonl": ["web/en//a.jsonl"]}
    with pytest.raises(batchring.DataError, match=r'"web/en//a.jsonl" has .* rename it'):
        stream(f"{scheme}://slashes/web/**/*.jsonl")


def test_an_object_that_google_would_unpack(tmp_path, server):
    lines = corpora.jsonl(corpora.texts(0, 50))
    local = corpora.write(tmp_path / "packed/a.jsonl", gzip.compress(lines))

    def intercept(request):
        is_unpacked = (
            request.path.endswith(".jsonl") and request.headers["Accept-Encoding"] != "gzip"
        )
        return (200, {}, lines) if is_unpacked else None

    server.intercept = intercept
    assert stream("gs://packed/a.jsonl") == stream(local)


def is_read(request):
    return request.headers["Range"] not in (None, "bytes=0-0")


@pytest.mark.parametrize("stage", ["looked up", "listed", "opened"])
def test_the_sources_of_a_mixture_are_opened_side_by_side(stage, tmp_path, server):
    for number in range(40):
        corpora.write(tmp_path / f"mix/{number}/a.jsonl", corpora.jsonl(corpora.texts(number, 9)))
    stages = {
        "looked up": lambda it: it.method == "HEAD",
        "listed": lambda it: "prefix" in it.query and "max-keys" not in it.query,
        "opened": is_read,
    }
    met = meet(server, 40, stages[stage])
    far, near = (
        stream([{"path": f"{it}/{n}", "weight": 1} for n in range(40)], epoch_tokens=100_000)
        for it in ("s3://mix", tmp_path / "mix")
    )
    assert met and far == near


@pytest.mark.parametrize("name", ["a.csv", "a.jsonl", "a.parquet"])
@pytest.mark.parametrize("is_alone", [False, True])
def test_a_small_source_is_not_fetched_again_in_each_pass(name, is_alone, tmp_path, corpus):
    table = pa.table({"text": corpora.texts(0, 20, 200), "other": corpora.texts(1, 20, 2000)})
    file = corpora.write(tmp_path / "small" / name, b"")
    {
        "a.csv": lambda: pa.csv.write_csv(table, file),
        "a.jsonl": lambda: file.write_text("\n".join(map(json.dumps, table.to_pylist()))),
        "a.parquet": lambda: pa.parquet.write_table(table, file),
    }[name]()
    data = [{"path": f"s3://small/{name}", "weight": 1}, {"path": corpus / "jsonl", "weight": 4}]
    job = JOB | {"repeat": True, "workers": 1, "micro_batch_size": 4, "shuffle_tokens": 120_000}
    with support.open_loader(job, data=data[: 2 - is_alone], slots=2) as loader:
        next(loader)
        stats = loader.stats()
    assert stats["sources"][0]["passes"] >= 4
    assert stats["network"]["bytes"] <= 2 * file.stat().st_size


def write_batches(path, batches, new_writer=pa.ipc.new_stream):
    with new_writer(corpora.write(path, b""), batches[0].schema) as writer:
        for batch in batches:
            writer.write_batch(batch)


@pytest.mark.parametrize("new_writer", [pa.ipc.new_stream, pa.ipc.new_file])
def test_the_headers_of_an_arrow_file_are_fetched_side_by_side(new_writer, tmp_path, server):
    # The other column holds Arrow streams, whose headers lie where a search finds them.
    write_batches(tmp_path / "inner", [pa.record_batch({"text": ["inner"]})] * 3)
    inner, rng = (tmp_path / "inner").read_bytes(), random.Random(0)
    filler = [bytes(8 * rng.randint(9_000, 15_000)) + inner * (n % 3 == 0) for n in range(150)]
    batches = [pa.record_batch({"text": [str(n)], "other": [it]}) for n, it in enumerate(filler)]
    write_batches(tmp_path / "arrow/a.arrow", batches, new_writer)
    # These ranges start between 1 and 10 MB, and so after the schema and before the footer.
    met = meet(server, 6, lambda it: re.match(r"bytes=\d{7}-", it.headers.get("Range", "")))
    # The job is refused once the file's headers are known.
    with pytest.raises(batchring.DataError, match="nothing"):
        stream("s3://arrow/a.arrow", text_key="nothing")
    assert met
    assert stream("s3://arrow/a.arrow") == stream(tmp_path / "arrow/a.arrow")


def test_small_arrow_batches_come_in_large_ranges(tmp_path, server):
    batches = [pa.record_batch({"text": [str(n)], "other": [bytes(30_000)]}) for n in range(500)]
    write_batches(tmp_path / "arrow/a.arrow", batches)
    with pytest.raises(batchring.DataError, match="nothing"):
        stream("s3://arrow/a.arrow", text_key="nothing")
    assert len(server.requests) < 20


def test_the_ids_of_prepared_documents_count_as_an_index(tmp_path, corpus):
    folder, huge = tmp_path / "tokens", psutil.virtual_memory().total
    shutil.copytree(corpus / "prepared", folder)
    ids, manifest = folder / "part-00000.origins", folder / "batchring.json"
    manifest.write_text(re.sub(rf": ?{ids.stat().st_size}\b", f": {huge}", manifest.read_text()))
    with ids.open("r+b") as sparse:
        sparse.truncate(huge)
    assert stream("s3://tokens", tokenizer=None, fields=["input_ids"])
    with pytest.raises(batchring.SettingsError, match="indexes of the remote files need"):
        stream("s3://tokens", tokenizer=None, fields=["input_ids", "document_ids"])
