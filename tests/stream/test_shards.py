"""Compressed and Parquet shards come in the manual's order, mix well, and resume anywhere."""

import gzip
import itertools
import json
import os
import random
import zlib

import numpy as np
import pytest
import reference
import saving
import support
import zstandard
from reference_files import Files
from saving import gz, jsonl, parquet, save, zst
from support import builtin_ids, digest, open_loader, rows_of

import batchring

pytestmark = pytest.mark.filterwarnings("ignore:.*only be read from its start")


def in_pieces(data, rng, compress):
    """Members or frames that end anywhere, also inside a record."""
    cuts = sorted(rng.randrange(len(data) + 1) for _ in range(rng.choice([0, 0, 1, 6])))
    return b"".join(compress(data[a:b]) for a, b in itertools.pairwise([0, *cuts, len(data)]))


def zstd_stream(data, block_bytes=20_000):
    """A frame that does not state its size, in small blocks."""
    packer, starts = zstandard.ZstdCompressor(1).compressobj(), range(0, len(data), block_bytes)
    flush = zstandard.COMPRESSOBJ_FLUSH_BLOCK
    blocks = [packer.compress(data[at : at + block_bytes]) + packer.flush(flush) for at in starts]
    return b"".join(blocks) + packer.flush()


def write_random_source(folder, rng):
    """Files of any kinds and sizes, some of which shrink a hundredfold. Returns their documents."""
    documents, kinds = (
        {},
        rng.sample(["jsonl", "jsonl.gz", "jsonl.zst", "parquet"], rng.randint(1, 4)),
    )
    for number in range(rng.choice([1, 3, 12])):
        texts = [f"{folder.name}.{number}.{n}" for n in range(rng.choice([1, 9, 150, 400]))]
        filler = rng.choice([lambda: "", lambda: rng.randbytes(300).hex(), lambda: " " * 9000])
        lines = "".join(json.dumps({"text": text, "x": filler()}) + "\n" for text in texts).encode()
        match kind := rng.choice(kinds):
            case "jsonl":
                data = lines
            case "jsonl.gz":
                data = in_pieces(lines, rng, lambda it: gzip.compress(it, rng.choice([0, 1, 6])))
            case "jsonl.zst":
                data = in_pieces(lines, rng, rng.choice([zst, zstd_stream]))
            case "parquet":
                columns = {"text": texts, "x": [filler() for _ in texts]}
                data = parquet(columns, row_group_size=rng.choice([7, 60, 999]))
        documents[save(folder / f"{number:02}.{kind}", data)] = builtin_ids(texts)
    return documents


def random_job(folder, rng, version):
    """A job, and the reference's stream for it."""
    weights = rng.choice([None, None, [1], [3, 1], [1, 1, 2]])
    sources = [write_random_source(folder / str(n), rng) for n in range(len(weights or [1]))]
    tokens = sum(len(ids) for files in sources for own in files.values() for ids in own)
    settings = {
        "seq_len": rng.choice([9, 32]),
        "packing": rng.choice(["best-fit", "best-fit", "concat", "pad", "crop"]),
        "shuffle": rng.random() < 0.85,
        "seed": rng.getrandbits(64),
        "shuffle_tokens": rng.choice([200, 3000, 2**24]),
        "epoch_tokens": rng.choice([tokens // 5 + 1, 2 * tokens, *[None] * (not weights)]),
        "stream_version": version,
        "shuffle_files": rng.choice([1, 2, 5, 64]) if version > 1 else 64,
    }
    data = [
        {"path": folder / str(n), "weight": weight} for n, weight in enumerate(weights or [None])
    ]
    stream = reference.Stream(list(map(Files, sources)), weights=weights, **settings)
    return settings | {"data": data, "tokenizer": "builtin"}, stream


def ids_only(rows):
    return [[list(ids) for ids, _ in row] for row in rows]


@pytest.mark.parametrize(
    ("version", "seed"), [*((1, n) for n in range(8)), *((2, n) for n in range(30))]
)
def test_the_rows_are_those_of_the_reference(tmp_path, version, seed):
    rng = random.Random(seed)
    job, stream = random_job(tmp_path, rng, version)
    with open_loader(job, micro_batch_size=64, workers=rng.randint(1, 4)) as loader:
        for epoch in 0, 1, 6:
            loader.set_epoch(epoch)
            assert [row for it in loader for row in rows_of(it)] == ids_only(stream.rows(epoch))


@pytest.mark.parametrize("seed", range(100, 116))
def test_any_world_resumes_anywhere_with_every_token_once(tmp_path, seed):
    rng = random.Random(seed)
    job, stream = random_job(tmp_path, rng, 2)
    job |= {"on_error": rng.choice(["fail", "skip"]), "balance": False}
    expected, found = ids_only(stream.rows(1)), []
    with open_loader(job, micro_batch_size=1) as loader:
        loader.set_epoch(1)
        state = loader.state_dict()
    while len(found) < len(expected):
        world, steps = rng.randint(1, 3), rng.randint(1, 4)
        deal = {"world_size": world, "micro_batch_size": len(expected) // 30 + 1, "workers": world}
        ranks = [open_loader(job, rank=rank, **deal) for rank in range(world)]
        for rank in ranks:
            rank.load_state_dict(json.loads(json.dumps(state)))
        for step in itertools.islice(zip(*ranks, strict=True), steps):
            found += [row for batch in step for row in rows_of(batch)]
        state = ranks[0].state_dict()
        for rank in ranks:
            rank.close()
    assert found == expected


SHARD_WRITERS = {
    "jsonl.zst": lambda texts: zst(jsonl(texts)),
    "jsonl.gz": lambda texts: gz(jsonl(texts)),
    "parquet": lambda texts: parquet({"text": texts}, row_group_size=20),
}


def topic_distances(folder, kind, topics, **settings):
    """`topics` has each one's files, documents a file, and random bytes a document.

    Returns how far each step's topics are from the corpus's. A window is a twentieth of the data.
    """
    rng, counts = random.Random(0), np.array([files * documents for files, documents, _ in topics])
    for topic, (files, documents, noise) in enumerate(topics):
        texts = [f"{topic}{rng.randbytes(noise).hex()}".ljust(1999) for _ in range(documents)]
        first = save(folder / f"{topic}-000.{kind}", SHARD_WRITERS[kind](texts))
        for number in range(1, files):
            os.link(first, folder / f"{topic}-{number:03}.{kind}")
    job = {"data": folder, "tokenizer": "builtin", "seq_len": 2000, "micro_batch_size": 250}
    job["keep_duplicates"] = True
    with batchring.Loader(
        **job, shuffle_tokens=100 * counts.sum(), tail="drop", **settings
    ) as loader:
        steps = [
            np.bincount(it["input_ids"][:, 0] - ord("0"), minlength=len(topics)) for it in loader
        ]
    return np.abs(np.array(steps) / 250 - counts / counts.sum()).sum(1) / 2


@pytest.mark.parametrize("kind", SHARD_WRITERS)
def test_shards_that_are_sorted_by_topic_mix(tmp_path, kind):
    topics = [(16, 400, 200)] * 10
    assert topic_distances(tmp_path / "wide", kind, topics).mean() < 0.15
    assert topic_distances(tmp_path / "narrow", kind, topics, shuffle_files=3).mean() > 0.3


@pytest.mark.parametrize("kind", SHARD_WRITERS)
def test_unequal_sizes_and_compression_leave_no_end_to_one_topic(tmp_path, kind):
    distances = topic_distances(tmp_path, kind, [(1, 9000, 20), (90, 100, 400), (3, 3000, 900)])
    assert distances.max() < 0.3 and distances[-10:].mean() < 0.15


@pytest.mark.parametrize("kind", SHARD_WRITERS)
@pytest.mark.parametrize("files", [1, 8, 600])
def test_ten_epochs_of_a_tenth_see_most_documents(tmp_path, kind, files):
    rng, each = random.Random(0), 6000 // files
    for file in range(files):
        texts = [f"{file * each + n:05}{rng.randbytes(500).hex()}" for n in range(each)]
        save(tmp_path / f"{file}.{kind}", SHARD_WRITERS[kind](texts))
    job = {"tokenizer": "builtin", "seq_len": 5, "overflow": "truncate", "micro_batch_size": 600}
    with batchring.Loader(tmp_path, **job, epoch_tokens=5 * 600, shuffle_files=4) as loader:
        seen = {row.tobytes() for _ in range(10) for it in loader for row in it["input_ids"]}
    assert len(seen) > 0.7 * 6000


@pytest.mark.parametrize("packing", ["best-fit", "concat", "pad"])
@pytest.mark.parametrize("beside", [None, "large", "small"])
def test_a_small_source_is_used_up_before_it_repeats(tmp_path, packing, beside):
    rng, data = random.Random(0), [{"path": tmp_path / "a.ids", "weight": 1}]
    save(
        tmp_path / "a.ids", saving.id_lines([[n] + [0] * rng.randrange(60) for n in range(1, 3001)])
    )
    if beside:
        documents = [[0] * rng.randint(1, 900) for _ in range(3000 if beside == "large" else 70)]
        data += [{"path": save(tmp_path / "b.ids", saving.id_lines(documents)), "weight": 1}]
    job = {"seq_len": 512, "micro_batch_size": 8, "packing": packing, "shuffle_tokens": 2**21}
    with batchring.Loader(data, **job, repeat=True) as loader:
        numbers = (n for batch in loader for n in batch["input_ids"].ravel().tolist() if n)
        for _ in range(3):
            assert len(set(itertools.islice(numbers, 3000))) >= 0.95 * 3000
        stats = loader.stats()
    assert stats["sources"][0]["passes"] >= 3 and (packing == "pad" or stats["fill"] > 0.98)


def many_shards(folder, count):
    first = save(folder / "00000.jsonl.zst", zst(jsonl(saving.prose(0, 30))))
    for number in range(1, count):
        os.link(first, folder / f"{number:05}.jsonl.zst")
    data = {"path": folder, "keep_duplicates": True}
    return {"data": data, "tokenizer": "builtin", "seq_len": 512, "micro_batch_size": 4}


def test_a_start_reads_no_more_for_ten_times_the_shards(tmp_path):
    found = []
    for count in 1000, 10_000:
        job = many_shards(tmp_path / str(count), count)
        # How far several workers read ahead depends on which of them finishes first.
        with open_loader(job, shuffle_tokens=99_999, slots=2, workers=1) as loader:
            next(loader)
            support.wait_until(lambda: loader.stats()["ready"] == 2)
            support.wait_until(lambda: support.is_asleep(support.daemon_of(loader)))
            found.append(support.daemon_of(loader).io_counters().read_count)
            assert len(json.dumps(loader.state_dict())) < 1000
    assert found[1] < 1.5 * found[0] < 3000


LATE_FAULTS = {
    "a web page": ("jsonl.zst", b"<!DOCTYPE html>\n", "is a web page"),
    "a pointer": ("jsonl", b"version https://git-lfs.github.com/spec/v1\n", "is a Git LFS pointer"),
    "a cut table": ("parquet", parquet({"text": ["x"] * 9})[:-9], "is a Parquet file that is cut"),
    "another column": ("parquet", parquet({"body": ["x"]}), 'no column "text"'),
    "a cut archive": ("jsonl.gz", gz(jsonl("x"))[:12], "the gzip archive is cut off"),
    "numbers among prose": ("txt", b"1 2 3\n", "it is numbers, which may be token ids"),
}
LATE_WRITERS = SHARD_WRITERS | {"jsonl": jsonl, "txt": lambda texts: texts[0].encode()}


@pytest.mark.parametrize("fault", LATE_FAULTS)
def test_a_file_found_wrong_when_it_is_reached_is_the_same_on_every_rank(tmp_path, fault):
    kind, data, expected = LATE_FAULTS[fault]
    for number in range(200):
        save(tmp_path / f"{number:03}.{kind}", LATE_WRITERS[kind]([f"text {number}"]))
    path = save(tmp_path / f"101.{kind}", data)
    job = {"data": tmp_path, "tokenizer": "builtin", "seq_len": 9, "micro_batch_size": 1}
    job |= {"packing": "pad", "shuffle_tokens": 50, "world_size": 2}
    stops, documents = set(), []
    for rank in range(2):
        with open_loader(job, rank=rank, workers=1 + 3 * rank) as loader:
            with pytest.raises(batchring.DataError, match=expected) as raised:
                documents += (row[0] for batch in loader for row in rows_of(batch))
            stops.add((str(raised.value), json.dumps(loader.state_dict())))
        with open_loader(job, rank=rank, on_error="skip") as later:
            later.load_state_dict(loader.state_dict())
            documents += (row[0] for batch in later for row in rows_of(batch))
            assert later.stats()["read"]["bad_records"] == 1
    assert len(stops) == 1 and str(path) in stops.pop()[0]
    assert sorted(documents) == sorted(builtin_ids(f"text {n}" for n in range(200) if n != 101))
    shown = support.cli("inspect", tmp_path, "--tokenizer=builtin", status=int(kind != "jsonl.gz"))
    assert str(path) in shown.stdout + shown.stderr


@pytest.mark.parametrize("misnamed", [[101], range(200)], ids=["one", "all"])
@pytest.mark.parametrize(
    "form", [gz, lambda data: data.decode().encode("utf-16")], ids=["gzip", "utf-16"]
)
def test_files_whose_names_mislead_are_read_whole_and_resume(tmp_path, misnamed, form):
    texts = {n: saving.prose(n, 9000 if n == 101 else 1) for n in range(200)}
    for number, own in texts.items():
        save(
            tmp_path / f"{number:03}.jsonl", form(jsonl(own)) if number in misnamed else jsonl(own)
        )
    job = {"data": tmp_path, "tokenizer": "builtin", "seq_len": 512, "micro_batch_size": 256}
    with open_loader(job, shuffle_tokens=99_999) as loader:
        steps = [(rows_of(batch), loader.state_dict()) for batch in loader]
        found = [ids for rows, _ in steps for row in rows for ids in row]
        assert sorted(found) == sorted(builtin_ids(itertools.chain(*texts.values())))
        for (_, state), (rows, _) in reversed(list(itertools.pairwise(steps))):
            loader.load_state_dict(state)
            assert rows_of(next(loader)) == rows


@pytest.mark.parametrize("kind", ["jsonl.gz", "parquet"])
def test_a_short_epoch_that_enters_past_damage_stops_all_the_same(tmp_path, kind):
    texts = saving.prose(0, 5000)
    table = {"data_page_size": 999, "write_batch_size": 9, "write_page_checksum": True}
    data = bytearray(parquet({"text": texts}, use_dictionary=False, **table))
    if kind == "jsonl.gz":
        packer = zlib.compressobj(wbits=31)
        data = bytearray(packer.compress(jsonl(texts[:999])) + packer.flush(zlib.Z_FULL_FLUSH))
        data += b"\xff" * 4 * len(data)
    else:
        data[len(data) // 5 : len(data) // 4] = bytes(len(data) // 4 - len(data) // 5)
    job = {"data": save(tmp_path / f"a.{kind}", data), "tokenizer": "builtin", "seq_len": 512}
    with open_loader(job, micro_batch_size=1, epoch_tokens=999) as loader:
        loader.set_epoch(1)
        with pytest.raises(batchring.DataError, match=r"damaged|cannot be read"):
            next(loader)


@pytest.mark.parametrize("compress", [zst, zstd_stream])
def test_a_resume_starts_at_a_frame(tmp_path, compress):
    data = jsonl(saving.prose(0, 40_000)) + b"!\n"
    frames = (compress(data[at : at + 200_001]) for at in range(0, len(data), 200_001))
    path = save(tmp_path / "a.jsonl.zst", b"".join(frames))
    job = {"data": path, "tokenizer": "builtin", "seq_len": 512, "micro_batch_size": 64}
    job |= {"shuffle_tokens": 99_999, "slots": 2, "workers": 1}
    with open_loader(job, on_error="skip") as straight:
        steps = [(straight.state_dict(), digest(batch)) for batch in straight]
    with open_loader(job) as loader:
        daemon = support.daemon_of(loader)
        support.wait_until(lambda: support.is_asleep(daemon))
        before = daemon.io_counters().read_chars
        loader.load_state_dict(steps[-30][0])
        assert [digest(next(loader)) for _ in range(9)] == [it for _, it in steps[-29:-20]]
        assert daemon.io_counters().read_chars - before < path.stat().st_size / 2
        with pytest.raises(
            batchring.DataError, match=r"byte \d+ of the text from the frame at byte"
        ):
            list(loader)


def test_a_resume_starts_at_a_row_group(tmp_path):
    path = save(
        tmp_path / "a.parquet", parquet({"text": saving.prose(0, 60_000)}, row_group_size=999)
    )
    job = {"data": path, "tokenizer": "builtin", "seq_len": 512, "micro_batch_size": 64}
    job |= {"shuffle": False, "shuffle_tokens": 99_999, "slots": 2, "workers": 1}
    with open_loader(job) as loader:
        steps = [(loader.state_dict(), digest(batch)) for batch in loader]
        daemon = support.daemon_of(loader)
        support.wait_until(lambda: support.is_asleep(daemon))
        before = daemon.io_counters().read_chars
        loader.load_state_dict(steps[-30][0])
        assert digest(next(loader)) == steps[-29][1]
        assert daemon.io_counters().read_chars - before < path.stat().st_size / 3
