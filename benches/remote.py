"""Remote data beside its local copy, through a proxy on loopback that is as slow as S3.

The proxy adds 100 ms to each request and caps a connection at 85 MB/s. It shares the cores with
the daemon, which counts against the remote side.
"""

import contextlib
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
import pyarrow as pa
import pyarrow.parquet as pq
import zstandard
from common import EXECUTABLE, spread, verdict
from huggingface_hub import snapshot_download

import batchring

DELAY_S, BYTES_PER_S = 0.1, 85e6
SHARDS, TEXT_BYTES_A_SHARD = 96, 4 << 20
SHARE_OF_LOCAL, MOST_BYTES = 0.8, 1.1
# A remote read of prepared data is a request for each segment, so an epoch would take minutes.
PREPARED_TOKENS = 1_000_000
STREAMING_SECONDS = 3


class Run(NamedTuple):
    """The rate counts from the first batch, in millions of tokens a second."""

    rate: float
    first_batch_s: float
    peak_mb: float
    network: dict[str, float]


def write_shards(corpus: Path, folder: Path) -> dict[str, int]:
    """Returns the bytes that an epoch of each kind needs. Parquet has a column that it does not."""
    texts, size = [], 0
    with corpus.open("rb") as file:
        while size < TEXT_BYTES_A_SHARD and (line := file.readline()):
            texts.append(json.loads(line)["text"])
            size += len(line)
    lines = "".join(json.dumps({"text": text}) + "\n" for text in texts).encode()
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


def run(data: str, tokenizer: str | None, most_tokens: float = float("inf")) -> Run:
    job: Any = {"seq_len": common.SEQ_LEN, "micro_batch_size": common.ROWS, "tokenizer": tokenizer}
    opened = time.perf_counter()
    loader = batchring.Loader(data, **job)
    batches = iter(loader)
    next(batches)
    started, tokens, before = time.perf_counter(), 0, loader.stats()["network"]
    while tokens < most_tokens:
        batch = next(batches, None)
        if batch is None:
            # The daemon is as far ahead at the second epoch's first batch as it was at the first's.
            tokens += next(iter(loader)).num_tokens
            break
        tokens += batch.num_tokens
    rate = tokens / (time.perf_counter() - started) / 1e6
    network = {key: count - before[key] for key, count in loader.stats()["network"].items()}
    network["first_requests"] = before["requests"]
    peak_mb = common.peak_memory_mb(common.daemon_of(loader))
    common.stop_daemon(loader)
    return Run(rate, started - opened, peak_mb, network)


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


def compare(
    folder: Path, kind: str, needed: int | None, tokenizer: str | None, rounds: int
) -> bool:
    most = float("inf") if needed else PREPARED_TOKENS
    places = (f"{folder}/lab/{kind}", f"s3://lab/{kind}")
    runs = [[run(place, tokenizer, most) for place in places] for _ in range(rounds)]
    for side, name in enumerate(("local", "remote")):
        rate, first, peak, _ = zip(*(pair[side] for pair in runs), strict=True)
        print(f"{kind}, {name}: {spread(rate)} M tokens/s, first batch {spread(first)} s, ", end="")
        print(f"peak {spread(peak, 0)} MB, {runs[0][side].network['requests']} requests")
    share = statistics.median(remote.rate / local.rate for local, remote in runs)
    fetched = max(remote.network["bytes"] for _, remote in runs) / needed if needed else None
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


def first_batch(folder: Path, tokenizer: str) -> bool:
    requests = []
    for count in (3_000, 30_000):
        link(folder / "first.jsonl.zst", folder / "lab" / str(count), count)
        found = run(f"s3://lab/{count}", tokenizer, 0)
        requests.append(found.network["first_requests"] - count // 1000)
        print(f"{count} shards: first batch after {found.first_batch_s:.1f} s")
    is_flat = requests[1] < 1.25 * requests[0]
    return verdict("requests until then, the listing aside", requests, "no growth", is_flat)


def main() -> None:
    parser = common.parser(__doc__)
    parser.set_defaults(rounds=2)
    options = common.arguments(parser)
    # The shards are copies of one, and the trainer here never has enough.
    warnings.simplefilter("ignore", RuntimeWarning)
    tokenizer = snapshot_download(common.TOKENIZER, allow_patterns=["*token*.json", "config.json"])
    print(f"{common.machine()}, load {os.getloadavg()[0]:.1f}")
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        needed = write_shards(options.corpus, folder)
        prepare = ["prepare", *(f"{folder}/lab/jsonl/{number}.jsonl" for number in range(4))]
        prepare += ["--tokenizer", tokenizer, "--out", f"{folder}/lab/prepared"]
        subprocess.run([EXECUTABLE, *prepare], check=True, capture_output=True)
        with slow_store(folder):
            met = [compare(folder, *it, tokenizer, options.rounds) for it in needed.items()]
            compare(folder, "prepared", None, None, 1)
            met.append(first_batch(folder, tokenizer))
            ours = run("hf://datasets/lab/parquet", tokenizer).rate
            theirs = common.in_fresh_process(streaming_rate, "lab/parquet", tokenizer)
            print(f"Parquet from the hub: {ours:.2f} M tokens/s; datasets streaming: {theirs:.2f}")
    print(f"load {os.getloadavg()[0]:.1f}")
    sys.exit(not all(met))


if __name__ == "__main__":
    main()
