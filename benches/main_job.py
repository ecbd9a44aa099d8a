"""Raw JSON Lines to shuffled, packed torch tensors: is it exact, and how fast beside the peer?"""

import hashlib
import itertools
import json
import multiprocessing
import statistics
import sys
import time
from collections import Counter
from collections.abc import Iterable, Mapping
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import common
import numpy as np
import peer
import torch
from common import EOS, ROWS, SEQ_LEN, spread, verdict
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

FIELDS = ("input_ids", "labels", "position_ids")


def consume(batches: Iterable[Mapping[str, Any]], started: float) -> dict[str, float]:
    """Reads one element of each tensor, as a stand-in for the trainer."""
    count, first_batch, cpu = 0, 0.0, 0.0
    for batch in batches:
        if count == 0:
            first_batch, cpu = time.perf_counter() - started, time.process_time()
        count += 1
        for name in FIELDS:
            batch[name].numpy()[-1, -1]
    return {
        "seconds": time.perf_counter() - started,
        "first_batch": first_batch,
        "trainer_us": (time.process_time() - cpu) / count * 1e6,
        "tokens": count * ROWS * SEQ_LEN,
    }


def time_batchring(corpus: Path, _: str) -> dict[str, float]:
    torch.set_num_threads(1)
    started = time.perf_counter()
    loader = common.open_loader(corpus, device="cpu")
    result = consume(loader, started)
    # Padding is not counted as speed.
    result["tokens"] = loader.stats()["tokens"]
    result["daemon_mb"] = common.peak_memory_mb(common.daemon_of(loader))
    common.stop_daemon(loader)
    return result


def time_peer(corpus: Path, tokenizer_json: str) -> dict[str, float]:
    torch.set_num_threads(1)
    return consume(peer.batches(corpus, tokenizer_json), time.perf_counter())


def piece_digest(ids: Any) -> bytes:
    return hashlib.blake2b(np.ascontiguousarray(ids, np.int64).data, digest_size=12).digest()


def reference(corpus: Path, tokenizer_json: str) -> tuple[Counter[bytes], int, int]:
    """Every row-sized piece of every document by Python `tokenizers`; documents; their tokens."""
    tokenizer = Tokenizer.from_file(tokenizer_json)
    pieces: Counter[bytes] = Counter()
    documents = tokens = 0
    with corpus.open("rb") as file:
        while texts := [json.loads(line)["text"] for line in itertools.islice(file, 2000)]:
            for ids in filter(None, (it.ids for it in tokenizer.encode_batch_fast(texts))):
                documents, tokens = documents + 1, tokens + len(ids)
                whole = np.array(ids if ids[-1] == EOS else [*ids, EOS])
                pieces.update(
                    map(piece_digest, np.split(whole, range(SEQ_LEN, whole.size, SEQ_LEN)))
                )
    return pieces, documents, tokens


def delivered(corpus: Path, workers: int) -> tuple[Counter[bytes], str, float]:
    """Every segment of an epoch, a digest of all its bytes, and its fill."""
    loader = common.open_loader(
        corpus, workers=workers, fields=[*FIELDS, "cu_seqlens", "attention_mask"]
    )
    pieces: Counter[bytes] = Counter()
    everything, real, room = hashlib.sha256(), 0, 0
    for batch in loader:
        for array in batch.values():
            everything.update(array)
        ids, mask = batch["input_ids"].ravel(), batch["attention_mask"].ravel()
        spans = itertools.pairwise(batch["cu_seqlens"].tolist())
        pieces.update(piece_digest(ids[start:end]) for start, end in spans if mask[start])
        real, room = real + int(mask.sum()), room + mask.size
    common.stop_daemon(loader)
    return pieces, everything.hexdigest()[:16], real / room


def check_speed(corpus: Path, tokenizer_json: str, rounds: int) -> list[bool]:
    runs: dict[str, list[dict[str, float]]] = {"batchring": [], "peer": []}
    for _, (name, timed) in itertools.product(
        range(rounds), [("batchring", time_batchring), ("peer", time_peer)]
    ):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
            run = fresh.submit(timed, corpus, tokenizer_json).result()
        runs[name].append(run | {"rate": run["tokens"] / run["seconds"] / 1e6})

    def column(name: str, key: str) -> list[float]:
        return [run[key] for run in runs[name]]

    for name in runs:
        print(
            f"{name:9}  {spread(column(name, 'rate'), 1)} M tokens/s with start-up, "
            f"first batch {spread(column(name, 'first_batch'))} s, "
            f"trainer's CPU {spread(column(name, 'trainer_us'), 0)} us a batch"
        )
    ratios = np.divide(column("batchring", "rate"), column("peer", "rate")).tolist()
    first, memory = column("batchring", "first_batch"), max(column("batchring", "daemon_mb"))
    return [
        verdict("beside the peer", spread(ratios), "1.4", statistics.median(ratios) >= 1.4),
        verdict("first batch, s", spread(first), "1", statistics.median(first) <= 1),
        verdict("daemon's peak memory, MB", round(memory), "500", memory < 500),
    ]


def check_tokens(corpus: Path, tokenizer_json: str) -> list[bool]:
    expected, documents, tokens = reference(corpus, tokenizer_json)
    pieces, digests, fills = zip(
        *(delivered(corpus, workers) for workers in (1, 2, 7)), strict=True
    )
    wrong = (pieces[0] - expected).total() + (expected - pieces[0]).total()
    found = f"{wrong} pieces differ, of {tokens:,} tokens and {documents:,} documents"
    return [
        verdict("every token once", found, "none differs", wrong == 0),
        verdict("bytes for 1, 2 and 7 workers", " ".join(digests), "equal", len(set(digests)) == 1),
        verdict("fill", f"{fills[0]:.3%}", "99.95%", fills[0] >= 0.9995),
    ]


def main() -> None:
    options = common.arguments(__doc__)
    tokenizer_json = hf_hub_download(common.TOKENIZER, "tokenizer.json")
    print(f"{common.machine()}; {options.corpus.stat().st_size / 1e6:.0f} MB; medians and ranges")
    # Untimed, so that every timed run finds the corpus and the tokenizer's files cached.
    time_batchring(options.corpus, tokenizer_json)
    met = check_speed(options.corpus, tokenizer_json, options.rounds)
    sys.exit(0 if all(met + check_tokens(options.corpus, tokenizer_json)) else 1)


if __name__ == "__main__":
    main()
