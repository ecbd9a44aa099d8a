"""Each kind of tokenizer: the whole job beside the engines alone, and its ids."""

import hashlib
import itertools
import json
import statistics
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import common
import numpy as np
from common import SEQ_LEN, Run, better_of_two, in_fresh_process, spread, verdict
from tokenizers import Tokenizer
from vocabularies import VOCABULARIES, settings_of, tokenizer_json

GOALS = {"GPT-2": 2, "Llama 3": 2, "Llama 4": 2}
ENGINES = ("fastokens", "tokenizers", "gigatoken")
# An engine whose trial took up to this many times the fastest one's is timed in every round.
CLOSE = 1.5


def time_batchring(corpus: Path, name: str) -> Run:
    import torch

    torch.set_num_threads(1)
    settings = settings_of(name)
    started = time.perf_counter()
    loader = common.open_loader(corpus, device="cpu", **settings)
    batches = iter(loader)
    tokens = next(batches).num_tokens
    run = {"first": time.perf_counter() - started}
    tokens += sum(batch.num_tokens for batch in batches)
    run["seconds"] = time.perf_counter() - started
    run["rate"] = tokens / run["seconds"] / 1e6
    run["daemon_mb"] = common.peak_memory_mb(common.daemon_of(loader))
    common.stop_daemon(loader)
    return run


def time_engine(engine: str, name: str, corpus: Path) -> float:
    """Seconds, or infinity if the engine refuses the tokenizer."""
    runs: dict[str, Callable[[str, Path], Run]] = {
        "fastokens": partial(in_fresh_process, common.run_fastokens),
        "tokenizers": common.run_bare,
        "gigatoken": partial(in_fresh_process, common.run_gigatoken),
    }
    try:
        return better_of_two(partial(runs[engine], tokenizer_json(name), corpus))["seconds"]
    except (subprocess.CalledProcessError, RuntimeError, ValueError):
        return float("inf")


def check_speed(corpus: Path, name: str, rounds: int) -> bool:
    trials = {engine: time_engine(engine, name, corpus) for engine in ENGINES}
    print(f"{name}, seconds by engine:", {it: round(trials[it], 1) for it in trials})
    rivals = [it for it in ENGINES if trials[it] <= CLOSE * min(trials.values())]
    runs, theirs = [], []
    for _ in range(rounds):
        runs.append(better_of_two(partial(in_fresh_process, time_batchring, corpus, name)))
        theirs.append([time_engine(engine, name, corpus) for engine in rivals])
    ours, megabytes = [run["seconds"] for run in runs], corpus.stat().st_size / 1e6
    first, memory = ([run[key] for run in runs] for key in ("first", "daemon_mb"))
    met, goal = [], GOALS.get(name, 1)
    for engine, seconds in zip(rivals, zip(*theirs, strict=True), strict=True):
        rates = [spread([megabytes / it for it in each], 0) for each in (ours, seconds)]
        ratios = np.divide(seconds, ours).tolist()
        cells = [rates[0], engine, rates[1], spread(ratios), spread(first), f"{max(memory):.0f}"]
        print(f"| {name} | {' | '.join(cells)} |")
        is_met = statistics.median(ratios) >= goal
        met.append(verdict(f"beside {engine}", spread(ratios), f"{goal}", is_met))
    return all(met)


def digest(ids: Any) -> bytes:
    return hashlib.blake2b(np.ascontiguousarray(ids, np.int64).data, digest_size=12).digest()


def reference(corpus: Path, name: str) -> Counter[bytes]:
    """Every row-sized piece of every document, by Python's `tokenizers`."""
    tokenizer = Tokenizer.from_file(tokenizer_json(name))
    eos = tokenizer.token_to_id(VOCABULARIES[name][1])
    pieces: Counter[bytes] = Counter()
    with corpus.open("rb") as file:
        while texts := [json.loads(line)["text"] for line in itertools.islice(file, 2000)]:
            for ids in (it.ids for it in tokenizer.encode_batch_fast(list(filter(None, texts)))):
                whole = np.array(ids if ids[-1] == eos else [*ids, eos])
                pieces.update(map(digest, np.split(whole, range(SEQ_LEN, whole.size, SEQ_LEN))))
    return pieces


def delivered(corpus: Path, name: str, workers: int) -> tuple[Counter[bytes], str, float]:
    """Every segment of an epoch, a digest of all its bytes, and its fill."""
    fields = ["input_ids", "labels", "position_ids", "cu_seqlens", "attention_mask"]
    loader = common.open_loader(corpus, workers=workers, fields=fields, **settings_of(name))
    everything = hashlib.sha256()
    pieces: Counter[bytes] = Counter()
    for batch in loader:
        ids, mask = batch["input_ids"].ravel(), batch["attention_mask"].ravel()
        spans = itertools.pairwise(batch["cu_seqlens"].tolist())
        pieces.update(digest(ids[start:end]) for start, end in spans if mask[start])
        for array in batch.values():
            everything.update(array)
    common.stop_daemon(loader)
    return pieces, everything.hexdigest(), loader.stats()["fill"]


def check_ids(corpus: Path, name: str) -> bool:
    expected = reference(corpus, name)
    pieces, digests, fills = zip(*(delivered(corpus, name, it) for it in (1, 2, 7)), strict=True)
    wrong = (pieces[0] - expected).total() + (expected - pieces[0]).total()
    shown = " ".join(it[:16] for it in digests)
    met = [
        verdict(f"{name}'s pieces that differ", f"{wrong} of {expected.total():,}", "0", not wrong),
        verdict("bytes for 1, 2 and 7 workers", shown, "equal", len(set(digests)) == 1),
        verdict("fill", f"{fills[0]:.3%}", "99.95%", fills[0] >= 0.9995),
    ]
    return all(met)


def main() -> None:
    parser = common.parser(__doc__)
    parser.add_argument("--only", choices=["speed", "ids"])
    parser.add_argument("--tokenizer", nargs="+", choices=VOCABULARIES, default=VOCABULARIES)
    options = common.arguments(parser)
    print(f"{common.machine()}; MB/s with start-up; medians and ranges")
    met = []
    for name in options.tokenizer:
        if options.only in (None, "speed"):
            met.append(check_speed(options.corpus, name, options.rounds))
        if options.only in (None, "ids"):
            met.append(check_ids(options.corpus, name))
    sys.exit(0 if all(met) else 1)


if __name__ == "__main__":
    main()
