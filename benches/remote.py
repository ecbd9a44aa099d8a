"""Remote data beside its local copy, through a proxy on loopback that is as slow as S3.

The proxy adds 100 ms to each request and caps a connection at 85 MB/s. It shares the cores with
the daemon, which counts against the remote side.
"""

import contextlib
import itertools
import json
import os
import socket
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import common
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import zstandard
from common import EXECUTABLE, spread, verdict
from huggingface_hub import snapshot_download

import batchring

DELAY_S, BYTES_PER_S = 0.1, 85e6
SHARDS, TEXT_BYTES_A_SHARD = 96, 4 << 20
SHARE_OF_LOCAL, MOST_BYTES = 0.8, 1.1
RAW_KINDS = ["zst", "parquet", "jsonl"]
KINDS = [*RAW_KINDS, "prepared", "prepared-large"]
# Prepared data that is not kept in memory costs a request for each segment, and an epoch minutes.
LARGE_PREPARED_TOKENS = 10_000_000
STREAMING_SECONDS = 3
SOURCES = 100


class Run(NamedTuple):
    """Rates are in millions of tokens a second. Each epoch counts from its first batch."""

    rate: float
    second_rate: float
    first_batch_s: float
    first_batch_requests: int
    peak_mb: float
    # Of the last epoch that was read. The daemon is as far ahead at its end as at its start.
    requests: int
    bytes: int
    # From the start until the first epoch's end, with all that was read ahead.
    first_bytes: int


def write_shards(corpus: Path, folder: Path) -> dict[str, int]:
    """Returns the bytes that an epoch of each kind needs. Parquet has a column that it does not."""
    texts = common.texts_of(corpus, TEXT_BYTES_A_SHARD)
    lines = common.as_json_lines(texts)
    (folder / "first.jsonl").write_bytes(lines)
    (folder / "first.jsonl.zst").write_bytes(zstandard.compress(lines))
    table = pa.table({"text": texts, "other": [text[::2] for text in texts]})
    pq.write_table(table, folder / "first.parquet", row_group_size=1000)
    footer = pq.read_metadata(folder / "first.parquet")
    groups = map(footer.row_group, range(footer.num_row_groups))
    needed = {"parquet": sum(group.column(0).total_compressed_size for group in groups)}
    for kind in ("jsonl.zst", "parquet", "jsonl"):
        link(folder / f"first.{kind}", folder / "lab" / kind.rpartition(".")[2], SHARDS)
        needed.setdefault(kind, (folder / f"first.{kind}").stat().st_size)
    return {kind.rpartition(".")[2]: size * SHARDS for kind, size in needed.items()}


def link(file: Path, folder: Path, copies: int) -> None:
    folder.mkdir(parents=True)
    for number in range(copies):
        (folder / f"{number}{''.join(file.suffixes)}").hardlink_to(file)


@contextlib.contextmanager
def slow_store(folder: Path) -> Iterator[None]:
    """Serves `folder` as buckets and as the hub, and leads this process's environment there."""
    program, listener = folder / "slow_proxy", socket.create_server(("127.0.0.1", 0), backlog=4096)
    source = Path(__file__).with_name("slow_proxy.c")
    subprocess.run(["cc", "-O2", "-pthread", source, "-o", program], check=True)
    url = f"http://127.0.0.1:{listener.getsockname()[1]}"
    command = [sys.executable, str(common.ROOT / "tests/remote/servers.py"), str(folder), url]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as server:
        assert server.stdout
        port, variables = json.loads(server.stdout.readline())
        for name, value in variables.items():
            os.environ.update({name: value}) if value else os.environ.pop(name)
        command = [*map(str, [program, listener.fileno(), port, DELAY_S, BYTES_PER_S])]
        with listener, subprocess.Popen(command, cwd=folder, pass_fds=[listener.fileno()]) as proxy:
            try:
                yield
            finally:
                proxy.kill()


def write_prepared(folder: Path, tokenizer: str) -> int:
    """Prepares the JSON Lines, and links to that more often than the daemon could keep in memory.

    Returns the bytes that an epoch of one copy needs.
    """
    small, large = folder / "lab/prepared", folder / "lab/prepared-large"
    command = [EXECUTABLE, "prepare", f"{folder}/lab/jsonl", "--tokenizer", tokenizer]
    command.append("--keep-duplicates")
    subprocess.run([*command, "--out", small], check=True, capture_output=True)
    files = [*small.glob("*.bin"), *small.glob("*.idx")]
    size = sum(file.stat().st_size for file in files)
    copies = psutil.virtual_memory().total // 16 // size + 2
    large.mkdir()
    for copy, file in itertools.product(range(copies), files):
        (large / f"{copy}-{file.name}").hardlink_to(file)
    print(f"prepared: {size / 1e6:.0f} MB; prepared-large: {copies * size / 1e6:.0f} MB")
    return size


def run(data: str, tokenizer: str | None, most_tokens: float | None = None) -> Run:
    """Reads two epochs, or else `most_tokens` of one."""
    job: Any = {"seq_len": common.SEQ_LEN, "micro_batch_size": common.ROWS, "tokenizer": tokenizer}
    opened = time.perf_counter()
    loader = batchring.Loader(data, keep_duplicates=True, **job)
    next(loader)
    first_batch_s, counts, rates = time.perf_counter() - opened, [loader.stats()["network"]], []
    for _ in range(2 if most_tokens is None else 1):
        started, tokens = time.perf_counter(), 0
        while most_tokens is None or tokens < most_tokens:
            batch = next(loader, None)
            tokens += (next(iter(loader)) if batch is None else batch).num_tokens
            if batch is None:
                break
        rates.append(tokens / (time.perf_counter() - started) / 1e6)
        counts.append(loader.stats()["network"])
    peak_mb = common.peak_memory_mb(common.daemon_of(loader))
    common.stop_daemon(loader)
    requests, fetched = (counts[-1][key] - counts[-2][key] for key in ("requests", "bytes"))
    first = first_batch_s, counts[0]["requests"]
    return Run(rates[0], rates[-1], *first, peak_mb, requests, fetched, counts[1]["bytes"])


def streaming_rate(name: str, tokenizer: str) -> float:
    """`datasets` streaming and tokenizing in batches, with no shuffle and no packing."""
    from datasets import load_dataset
    from tokenizers import Tokenizer

    encode = Tokenizer.from_file(f"{tokenizer}/tokenizer.json").encode_batch_fast
    batches = load_dataset(name, split="train", streaming=True).select_columns("text").iter(1000)
    next(batches)
    started, tokens = time.perf_counter(), 0
    while time.perf_counter() - started < STREAMING_SECONDS:
        tokens += sum(map(len, encode(next(batches)["text"])))
    return tokens / (time.perf_counter() - started) / 1e6


def compare(folder: Path, kind: str, needed: int | None, tokenizer: str, rounds: int) -> bool:
    most = LARGE_PREPARED_TOKENS if kind == "prepared-large" else None
    places = (f"{folder}/lab/{kind}", f"s3://lab/{kind}")
    is_raw = kind in RAW_KINDS
    runs = [[run(it, tokenizer if is_raw else None, most) for it in places] for _ in range(rounds)]
    for name, side in zip(("local", "remote"), zip(*runs, strict=True), strict=True):
        rate, second, first, _, peak, requests, *_ = zip(*side, strict=True)
        print(f"{kind}, {name}: {spread(rate, 1)} M tokens/s, then {spread(second, 1)}, ", end="")
        print(f"first batch {spread(first)} s, peak {spread(peak, 0)} MB, {requests[0]} requests")
    share = statistics.median(remote.rate / local.rate for local, remote in runs)
    # Prepared data that is kept in memory is fetched in the first epoch alone.
    most_bytes = max(remote.bytes if is_raw else remote.first_bytes for _, remote in runs)
    fetched = most_bytes / needed if needed else None
    if kind not in ("zst", "parquet") or fetched is None:
        print(f"       {kind}: {share:.2f} of the local rate", end="")
        print(f", {fetched:.2f} times the needed bytes" if fetched else "")
        return True
    goal = f"at least {SHARE_OF_LOCAL}"
    is_fast = verdict(
        f"{kind}, share of the local rate", f"{share:.2f}", goal, share >= SHARE_OF_LOCAL
    )
    goal = f"at most {MOST_BYTES}"
    return (
        verdict(f"{kind}, times the needed bytes", f"{fetched:.2f}", goal, fetched <= MOST_BYTES)
        and is_fast
    )


def first_batch(folder: Path, kind: str, tokenizer: str) -> bool:
    requests, [shard] = [], folder.glob(f"first*.{kind}")
    for count in (3_000, 30_000):
        link(shard, folder / f"lab/{kind}-{count}", count)
        found = run(f"s3://lab/{kind}-{count}", tokenizer, 0)
        requests.append(found.first_batch_requests - count // 1000)
        print(f"{kind}, {count} shards: first batch after {found.first_batch_s:.1f} s")
    is_flat = requests[1] < 1.25 * requests[0]
    return verdict("requests until then, the listing aside", requests, "no growth", is_flat)


def many_sources(folder: Path, tokenizer: str, rounds: int) -> bool:
    """Small files, as one source and as a mixture with a source for each."""
    texts = common.texts_of(folder / "first.jsonl", 64 << 10)
    (folder / "small.jsonl").write_bytes(common.as_json_lines(texts))
    link(folder / "small.jsonl", folder / "lab/sources", SOURCES)
    urls = [f"s3://lab/sources/{number}.jsonl" for number in range(SOURCES)]
    job: Any = {"tokenizer": tokenizer, "keep_duplicates": True, "repeat": True}

    def first_batch_s(data: Any) -> float:
        opened = time.perf_counter()
        next(loader := common.open_loader(data, **job))
        seconds = time.perf_counter() - opened
        common.stop_daemon(loader)
        return seconds

    mixture = [{"path": url, "weight": 1} for url in urls]
    runs = [(first_batch_s(urls), first_batch_s(mixture)) for _ in range(rounds)]
    one, many = zip(*runs, strict=True)
    return verdict(
        f"seconds to the first batch of {SOURCES} sources",
        spread(many),
        f"about the {spread(one)} of one",
        statistics.median(many) < 1.25 * statistics.median(one),
    )


def from_the_hub(tokenizer: str) -> None:
    ours = run("hf://datasets/lab/parquet", tokenizer).rate
    theirs = common.in_fresh_process(streaming_rate, "lab/parquet", tokenizer)
    print(f"Parquet from the hub: {ours:.2f} M tokens/s; datasets streaming: {theirs:.2f}")


def main() -> None:
    parser = common.parser(__doc__)
    parser.set_defaults(rounds=2)
    parts = [*KINDS, "first-batch", "sources", "hub"]
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    options = common.arguments(parser)
    # The shards are copies of one, and the trainer here never has enough.
    warnings.simplefilter("ignore", RuntimeWarning)
    tokenizer = snapshot_download(common.TOKENIZER, allow_patterns=["*token*.json", "config.json"])
    print(f"{common.machine()}, load {os.getloadavg()[0]:.1f}")
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        needed = write_shards(options.corpus, folder)
        if any("prepared" in part for part in options.only):
            needed["prepared"] = write_prepared(folder, tokenizer)
        with slow_store(folder):
            kinds = [kind for kind in KINDS if kind in options.only]
            met = [compare(folder, it, needed.get(it), tokenizer, options.rounds) for it in kinds]
            if "first-batch" in options.only:
                met += [first_batch(folder, kind, tokenizer) for kind in RAW_KINDS]
            if "sources" in options.only:
                met.append(many_sources(folder, tokenizer, options.rounds))
            if "hub" in options.only:
                from_the_hub(tokenizer)
    print(f"load {os.getloadavg()[0]:.1f}")
    sys.exit(not all(met))


if __name__ == "__main__":
    main()
