"""Each kind of tokenizer: the whole job beside the engines alone and the main job, and its ids."""

import hashlib
import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from typing import Any

import common
import numpy as np
from common import SEQ_LEN, Run, in_fresh_process, spread, verdict
from tokenizers import Tokenizer
from vocabularies import VOCABULARIES, tokenizer_json

import batchring

GOALS = {"Llama 3": 1.3}
SHORT_CHARACTERS = 250
SHORT = f"Documents of {SHORT_CHARACTERS} characters"
SHARES_OF_MAIN_JOB = {SHORT: 0.8, "SmolLM2": 0.8}
ENGINES = ("fastokens", "tokenizers", "gigatoken")


def open_loader(corpus: Path, name: str, **settings: Any) -> batchring.Loader:
    eos = VOCABULARIES[name][1]
    return common.open_loader(corpus, tokenizer=tokenizer_json(name), eos=eos, **settings)


def time_batchring(corpus: Path, name: str) -> Run:
    import torch

    torch.set_num_threads(1)
    tokenizer_json(name)
    started = time.perf_counter()
    loader = open_loader(corpus, name, device="cpu")
    batches = iter(loader)
    tokens = next(batches).num_tokens
    run = {"first": time.perf_counter() - started}
    tokens += sum(batch.num_tokens for batch in batches)
    run["seconds"] = time.perf_counter() - started
    run["rate"] = tokens / run["seconds"] / 1e6
    run["daemon_mb"] = common.peak_memory_mb(common.daemon_of(loader))
    common.stop_daemon(loader)
    return run


def time_gigatoken(file: str, corpus: Path) -> Run:
    """It has no Rust crate for a stable compiler, so it is given texts that are already parsed."""
    import awkward  # noqa: F401
    import gigatoken

    texts = common.texts_of(corpus)
    started = time.perf_counter()
    gigatoken.Tokenizer(file).encode_batch(texts)
    return {"seconds": time.perf_counter() - started}


def time_engine(engine: str, name: str, corpus: Path) -> float:
    """Seconds, or infinity if the engine refuses the tokenizer."""
    try:
        if engine == "gigatoken":
            return in_fresh_process(time_gigatoken, tokenizer_json(name), corpus)["seconds"]
        if engine == "fastokens":
            return in_fresh_process(common.run_fastokens, tokenizer_json(name), corpus)["seconds"]
        return common.run_bare(tokenizer_json(name), corpus)["seconds"]
    except (subprocess.CalledProcessError, RuntimeError, ValueError):
        return float("inf")


def check_speed(corpus: Path, name: str, rounds: int) -> bool:
    trials = {engine: time_engine(engine, name, corpus) for engine in ENGINES}
    print(f"{name}, seconds by engine:", {it: round(trials[it], 1) for it in trials})
    engine, runs, theirs = min(trials, key=trials.__getitem__), [], []
    for _ in range(rounds):
        runs.append(in_fresh_process(time_batchring, corpus, name))
        theirs.append(time_engine(engine, name, corpus))
    ours, megabytes = [run["seconds"] for run in runs], corpus.stat().st_size / 1e6
    rates = [spread([megabytes / it for it in seconds], 0) for seconds in (ours, theirs)]
    ratios, goal = np.divide(theirs, ours).tolist(), GOALS.get(name, 1)
    first, memory = ([run[key] for run in runs] for key in ("first", "daemon_mb"))
    cells = [rates[0], engine, rates[1], spread(ratios), spread(first), f"{max(memory):.0f}"]
    print(f"| {name} | {' | '.join(cells)} |")
    return verdict(f"beside {engine}", spread(ratios), f"{goal}", statistics.median(ratios) >= goal)


def write_short_documents(corpus: Path, path: Path) -> None:
    with path.open("w", encoding="utf-8") as file:
        for text in common.texts_of(corpus):
            for start in range(0, len(text), SHORT_CHARACTERS):
                piece = text[start : start + SHORT_CHARACTERS]
                print(json.dumps({"text": piece}, ensure_ascii=False), file=file)
        file.flush()
        os.fsync(file.fileno())


def check_shares(corpus: Path, rounds: int) -> list[bool]:
    """Tokens a second beside the main job's, for the same text cut up or with another tokenizer."""
    with tempfile.TemporaryDirectory() as folder:
        write_short_documents(corpus, short := Path(folder, "short.jsonl"))
        jobs = {"The main job": (corpus, "GPT-2"), SHORT: (short, "GPT-2")}
        jobs |= {name: (corpus, name) for name in ("SmolLM2", "Llama 3", "Qwen")}
        turns = [*jobs.values()] * rounds
        rates = [in_fresh_process(time_batchring, *job)["rate"] for job in turns]
    table, met = np.reshape(rates, (rounds, -1)).T, []
    for name, row in zip(jobs, table, strict=True):
        shares = (row / table[0]).tolist()
        print(f"| {name} | {spread(row.tolist(), 1)} M tokens/s | {spread(shares)} |")
        if goal := SHARES_OF_MAIN_JOB.get(name):
            is_met = statistics.median(shares) >= goal
            met.append(verdict("beside the main job", spread(shares), f"{goal}", is_met))
    return met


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
    loader, everything = open_loader(corpus, name, workers=workers, fields=fields), hashlib.sha256()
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
    parser.add_argument("--only", choices=["speed", "shares", "ids"])
    parser.add_argument("--tokenizer", choices=VOCABULARIES, help="for speed and ids, only this")
    options = common.arguments(parser)
    print(f"{common.machine()}; MB/s with start-up; medians and ranges")
    met = []
    if options.only in (None, "shares"):
        met += check_shares(options.corpus, options.rounds)
    for name in [options.tokenizer] if options.tokenizer else VOCABULARIES:
        if options.only in (None, "speed"):
            met.append(check_speed(options.corpus, name, options.rounds))
        if options.only in (None, "ids"):
            met.append(check_ids(options.corpus, name))
    sys.exit(0 if all(met) else 1)


if __name__ == "__main__":
    main()
