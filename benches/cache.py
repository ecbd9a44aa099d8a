"""What `cache` saves, with a daemon for each machine, from the S3 server.

The machines share this one's cores, so their CPU time is compared and not their speed. The server
shares them too, which counts against every rate from the bucket.
"""

import contextlib
import itertools
import os
import statistics
import subprocess
import sys
import tempfile
import threading
import time
import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import common
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import zstandard
from common import EXECUTABLE, spread, verdict

import batchring

sys.path += [str(common.ROOT / "tests"), str(common.ROOT / "tests/remote")]
import s3_server

MACHINES, KINDS = 8, ["zst", "parquet", "jsonl", "prepared"]
TEXT_BYTES_A_SHARD = 16 << 20
PREPARED_TOKENS = 200_000_000
# Each machine gets another `cache_bytes`, and so a daemon of its own.
ROOMS = itertools.count(1 << 40)


class Run(NamedTuple):
    """All machines together, from their start."""

    fetched: int
    cpu_s: float
    seconds: float
    # Millions of tokens a second, from the first batch on.
    rate: float


def write_shard(corpus: Path, path: Path) -> None:
    texts = common.texts_of(corpus, TEXT_BYTES_A_SHARD)
    lines = common.as_json_lines(texts)
    if path.suffix == ".parquet":
        pq.write_table(pa.table({"text": texts}), path, row_group_size=1000)
    else:
        path.write_bytes(zstandard.compress(lines) if path.suffix == ".zst" else lines)


def run(data: str, machines: int = 1, most_tokens: float = float("inf"), **settings: Any) -> Run:
    """One epoch, or `most_tokens` of it. The machines keep in step, as in training."""
    job: Any = {"seq_len": common.SEQ_LEN, "micro_batch_size": common.ROWS, "world_size": machines}
    job |= {"keep_duplicates": True, "compare_ranks": False} | settings
    # What an earlier run or an upload has written must not go to the disk during this one.
    os.sync()
    in_step, opened = threading.Barrier(machines), time.perf_counter()

    def read(rank: int) -> tuple[batchring.Loader, float]:
        own: Any = {"cache_bytes": next(ROOMS)} if "cache" in job else {}
        loader = batchring.Loader(data, rank=rank, **job | own)
        started, tokens = 0.0, 0
        for batch in loader:
            started, tokens = started or time.perf_counter(), tokens + batch.num_tokens
            if batch.step % 64 == 0:
                in_step.wait()
            if tokens > most_tokens:
                break
        return loader, tokens / (time.perf_counter() - started) / 1e6

    with ThreadPoolExecutor(machines) as threads:
        loaders, rates = zip(*threads.map(read, range(machines)), strict=True)
    seconds = time.perf_counter() - opened
    cpu_s = sum(common.cpu_seconds(common.daemon_of(loader)) for loader in loaders)
    fetched = sum(loader.stats()["network"]["bytes"] for loader in loaders)
    for loader in loaders:
        common.stop_daemon(loader)
    return Run(fetched, cpu_s, seconds, sum(rates))


def judge(what: str, ratios: list[float], bound: str, goal: float) -> bool:
    middle = statistics.median(ratios)
    is_met = middle <= goal if bound == "at most" else middle >= goal
    return verdict(what, spread(ratios), f"{bound} {goal}", is_met)


def compare_raw(kind: str, size: int, scratch: Path, rounds: int) -> bool:
    data = f"s3://bench/{kind}"
    job: dict[str, Any] = {"tokenizer": common.TOKENIZER}
    rows = []
    for _ in range(rounds):
        bare = run(data, 1, **job)
        with tempfile.TemporaryDirectory(dir=scratch) as cache:
            first = run(data, 1, cache=cache, **job)
            second = run(data, 1, cache=cache, seed=1, **job)
        with tempfile.TemporaryDirectory(dir=scratch) as cache:
            many = run(data, MACHINES, cache=cache, **job)
        print(f"{kind}, {size / 1e6:.0f} MB:", bare, first, second, many, sep="\n  ", flush=True)
        shared = many.fetched / size, many.cpu_s / bare.cpu_s
        again = second.fetched / size, second.cpu_s / first.cpu_s
        rows.append((*shared, *again, bare.seconds / first.seconds))
    goals = [
        (f"bytes that {MACHINES} machines fetch, over the corpus's", "at most", 1.3),
        ("their CPU time, over that of one without a cache", "at most", 2),
        ("bytes that a second seed fetches", "at most", 0.1),
        ("its CPU time, beside the first", "at most", 0.4),
        ("the speed of a first pass, beside one without a cache", "at least", 0.85),
    ]
    columns = zip(goals, zip(*rows, strict=True), strict=True)
    met = [judge(f"{kind}: {what}", list(it), bound, goal) for (what, bound, goal), it in columns]
    return all(met)


def compare_prepared(scratch: Path, corpus: Path, upload: Callable[..., int], rounds: int) -> bool:
    """Copies of a prepared folder, more than the daemon would keep in memory."""
    one, local, cache = scratch / "one", scratch / "prepared", str(scratch / "cache")
    command = [EXECUTABLE, "prepare", str(corpus), "--tokenizer", common.TOKENIZER]
    subprocess.run([*command, "--out", one], check=True, capture_output=True)
    files = [*one.glob("*.bin"), *one.glob("*.idx")]
    copies = psutil.virtual_memory().total // 16 // sum(it.stat().st_size for it in files) + 2
    local.mkdir()
    size = 0
    for copy, file in itertools.product(range(copies), files):
        (local / f"{copy}-{file.name}").write_bytes(file.read_bytes())
        size += upload(file, f"prepared/{copy}-{file.name}")
    data, ratios = "s3://bench/prepared", []
    print(f"prepared, {size / 1e6:.0f} MB, first:", run(data, 1, PREPARED_TOKENS, cache=cache))
    # The local copy gets a run beforehand too, so that both are in the kernel's memory.
    run(str(local), 1, PREPARED_TOKENS)
    for seed in range(1, rounds + 1):
        near = run(str(local), 1, PREPARED_TOKENS, seed=seed)
        cached = run(data, 1, PREPARED_TOKENS, seed=seed, cache=cache)
        print("", near, cached, sep="\n  ", flush=True)
        ratios.append(cached.rate / near.rate)
    return judge("prepared data once cached, beside local", ratios, "at least", 0.8)


def main() -> None:
    parser = common.parser(__doc__)
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=KINDS)
    parser.add_argument("--shards", type=int, default=192, help="of 16 MiB of text each")
    options = common.arguments(parser)
    warnings.simplefilter("ignore")
    print(common.machine())
    with contextlib.ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        url, store = stack.enter_context(s3_server.serve(s3_server.program()))
        os.environ.update(s3_server.KEYS, AWS_ENDPOINT_URL=url)
        store.create_dir("bench")

        def upload(file: Path, key: str) -> int:
            with store.open_output_stream(f"bench/{key}", compression=None) as out:
                return int(out.write(file.read_bytes()))

        met = []
        for kind in options.kinds:
            if kind == "prepared":
                met.append(compare_prepared(scratch, options.corpus, upload, options.rounds))
                continue
            name = "jsonl.zst" if kind == "zst" else kind
            write_shard(options.corpus, shard := scratch / f"shard.{name}")
            size = sum(upload(shard, f"{kind}/{at}.{name}") for at in range(options.shards))
            met.append(compare_raw(kind, size, scratch, options.rounds))
    raise SystemExit(not all(met))


if __name__ == "__main__":
    main()
