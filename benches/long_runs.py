"""What a long run needs: quick resumes, cheap ranks, even steps, and a good shuffle."""

import itertools
import json
import sys
import tempfile
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import common
import numpy as np
from common import ROWS, SEQ_LEN, open_loader, spread, stop_daemon, verdict

PARTS, STEP_ROWS, BUFFER = 16, 256, 10_000


def seconds_to_first_batch(corpus: Path, state: dict[str, Any] | None, **changes: Any) -> float:
    started = time.perf_counter()
    loader = open_loader(corpus, **changes)
    if state:
        loader.load_state_dict(state, replan=bool(changes))
    next(iter(loader))
    seconds = time.perf_counter() - started
    stop_daemon(loader)
    return seconds


def report_replans(corpus: Path, early: dict[str, Any], late: dict[str, Any], rounds: int) -> None:
    runs = [
        [seconds_to_first_batch(corpus, it, seq_len=4 * SEQ_LEN) for it in (early, late)]
        for _ in range(rounds)
    ]
    at_10, at_90 = zip(*runs, strict=True)
    print(f"first batch after a replan: at 10% {spread(at_10)} s, at 90% {spread(at_90)} s")
    print(f"a late replan beside an early one: {spread(np.divide(at_90, at_10).tolist())}")


def check_resume(corpus: Path, rounds: int) -> bool:
    loader = open_loader(corpus)
    states = [loader.state_dict() for _ in loader]
    started = time.perf_counter()
    for _ in range(1000):
        loader.state_dict()
    print(f"state_dict() takes {(time.perf_counter() - started) * 1000:.0f} us")
    stop_daemon(loader)

    late = states[len(states) * 9 // 10]
    runs = [[seconds_to_first_batch(corpus, it) for it in (None, late)] for _ in range(rounds)]
    fresh, resumed = zip(*runs, strict=True)
    print(f"first batch: fresh {spread(fresh)} s, resumed at 90% {spread(resumed)} s")
    report_replans(corpus, states[len(states) // 10], late, rounds)
    ratios = np.divide(resumed, fresh).tolist()
    return verdict("resuming beside starting", spread(ratios), "1.5", np.median(ratios) <= 1.5)


def daemon_cpu(corpus: Path, world_size: int) -> float:
    """The daemon's CPU time for an epoch in steps of 8 batches, taken by ranks in lockstep."""
    deal = {"world_size": world_size, "global_batch_size": 8 * ROWS}
    ranks = [open_loader(corpus, rank=rank, **deal) for rank in range(world_size)]
    for _ in zip(*ranks, strict=True):
        pass
    seconds = common.cpu_seconds(common.daemon_of(ranks[0]))
    stop_daemon(ranks[0])
    return seconds


def check_ranks(corpus: Path, rounds: int) -> bool:
    one, eight = zip(*([daemon_cpu(corpus, n) for n in (1, 8)] for _ in range(rounds)), strict=True)
    print(f"the daemon's CPU for an epoch: 1 rank {spread(one)} s, 8 ranks {spread(eight)} s")
    ratios = np.divide(eight, one).tolist()
    return verdict("8 ranks beside one", spread(ratios), "1.2", np.median(ratios) <= 1.2)


def segment_lengths(batch: Any) -> Any:
    bounds = batch["cu_seqlens"].astype(np.int64)
    return np.diff(bounds)[batch["attention_mask"].ravel()[bounds[:-1]] == 1]


def imbalance(corpus: Path, balance: bool) -> Any:
    """For each step of 8 ranks x 4 rows of 8192: its costliest rank over its mean rank."""
    job = {"seq_len": 8192, "micro_batch_size": 4, "world_size": 8, "tail": "drop"}
    fields = ["cu_seqlens", "attention_mask"]
    ranks = [open_loader(corpus, rank=r, balance=balance, fields=fields, **job) for r in range(8)]
    steps = zip(*ranks, strict=True)
    costs = np.array([[(segment_lengths(it) ** 2).sum() for it in step] for step in steps])
    stop_daemon(ranks[0])
    return costs.max(1) / costs.mean(1)


def check_balance(corpus: Path) -> bool:
    in_order, balanced = imbalance(corpus, False), imbalance(corpus, True)
    for name, ratios in [("in order", in_order), ("balanced", balanced)]:
        print(
            f"costliest rank over the mean, {name}: {ratios.mean():.3f} over {ratios.size} steps, "
            f"95th percentile {np.percentile(ratios, 95):.3f}, worst {ratios.max():.3f}"
        )
    return verdict("balance", f"{balanced.mean():.3f}", "1.05", balanced.mean() <= 1.05)


def distance(steps: Iterable[Any]) -> float:
    """The share of a step's tokens that would have to change part for it to mirror the corpus."""
    counts = np.array(list(steps))
    shares = counts / counts.sum(1, keepdims=True)
    return float(np.abs(shares - counts.sum(0) / counts.sum()).sum(1).mean() / 2)


def steps_of(order: Iterable[int], parts: Any, lengths: Any) -> Iterator[Any]:
    """Each step's tokens by part, for documents concatenated in the given order."""
    documents, size = np.fromiter(order, np.int64), STEP_ROWS * SEQ_LEN
    tokens = np.repeat(parts[documents].astype(np.uint8), lengths[documents])
    for start in range(0, tokens.size - size + 1, size):
        yield np.bincount(tokens[start : start + size], minlength=PARTS)


def through_buffer(count: int, rng: np.random.Generator) -> Iterator[int]:
    buffer = list(range(min(BUFFER, count)))
    for document, at in zip(range(BUFFER, count), rng.integers(BUFFER, size=count), strict=False):
        yield buffer[at]
        buffer[at] = document
    yield from rng.permutation(buffer)


def report_mixing(corpus: Path) -> None:
    """A stand-in has the corpus's lines, at their sizes in bytes and in tokens, but every token
    names the sixteenth of the corpus that it lies in."""
    loader = open_loader(corpus, shuffle=False, packing="pad", fields=["attention_mask", "labels"])
    lengths, length = [], 0
    for batch in loader:
        for count, labels in zip(batch["attention_mask"].sum(1), batch["labels"], strict=True):
            length += count
            if count and (count < SEQ_LEN or labels[-1] == common.EOS):
                lengths.append(length)
                length = 0
    stop_daemon(loader)
    sizes = np.array(lengths)
    parts = (np.cumsum(sizes) - sizes) * PARTS // sizes.sum()

    with tempfile.NamedTemporaryFile("w", suffix=".jsonl") as stand_in, corpus.open("rb") as lines:
        for line, part, size in zip(lines, parts, sizes, strict=False):
            print(json.dumps({"text": chr(65 + part) * size}).ljust(len(line) - 1), file=stand_in)
        stand_in.flush()
        job = {"tokenizer": "builtin", "eos": "none", "micro_batch_size": STEP_ROWS, "tail": "drop"}
        for name, window in [("batchring", None), ("batchring, shuffle_tokens=2^26", 2**26)]:
            ours = open_loader(Path(stand_in.name), shuffle_tokens=window, **job)
            counts = (np.bincount(it["input_ids"].ravel(), minlength=257) for it in ours)
            print(f"mixing, {name}: {distance(it[65 : 65 + PARTS] for it in counts):.3f}")
            stop_daemon(ours)

    rng = np.random.default_rng(0)
    orders: dict[str, Iterable[int]] = {
        "a full shuffle of documents": rng.permutation(sizes.size),
        f"a buffer of {BUFFER:,} documents": through_buffer(sizes.size, rng),
        "file order": range(sizes.size),
    }
    for name, order in orders.items():
        print(f"mixing, {name}: {distance(steps_of(order, parts, sizes)):.3f}")
    pieces = [
        (it, min(SEQ_LEN, left))
        for it, n in zip(parts, sizes, strict=True)
        for left in range(n, 0, -SEQ_LEN)
    ]
    steps = steps_of(rng.permutation(len(pieces)), *np.transpose(pieces))
    print(f"mixing, a full shuffle of documents cut to the row: {distance(steps):.3f}")


def report_planning(corpus: Path) -> None:
    """An open reader keeps its windows, so a seek within them costs the step's plan alone."""
    deal = {"rank": 0, "world_size": 8192, "micro_batch_size": 4, "slots": 2}
    job = {"seq_len": 512, "shuffle_tokens": 2**27, "repeat": True}
    holder, loader = (open_loader(corpus, **deal, **job) for _ in range(2))
    next(iter(holder))
    daemon, seconds = common.daemon_of(loader), []
    while daemon.cpu_percent(0.3) > 0:
        pass
    for _ in range(20):
        list(itertools.islice(loader, 2))
        started = time.perf_counter()
        loader.rewind()
        next(iter(loader))
        seconds.append((time.perf_counter() - started) * 1000)
    print(f"a step of 8,192 ranks x 4 rows, from seek to batch: {spread(seconds, 1)} ms")
    stop_daemon(loader)


def main() -> None:
    options = common.arguments(common.parser(__doc__))
    corpus, rounds = options.corpus, options.rounds
    print(f"{common.machine()}; {corpus.stat().st_size / 1e6:.0f} MB; medians and ranges")
    met = [check_resume(corpus, rounds), check_ranks(corpus, rounds), check_balance(corpus)]
    report_mixing(corpus)
    report_planning(corpus)
    sys.exit(0 if all(met) else 1)


if __name__ == "__main__":
    main()
