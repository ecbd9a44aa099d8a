"""Packed attention beside transformers' `sdpa`: a model's forward and backward pass on the CPU.

scripts/bench attention

One thread does the work, and its process's CPU time is measured. The two sides take turns on the
same batches, so other work on the machine weighs on both alike.
"""

import copy
import json
import random
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
import transformers

import batchring
import batchring.hf

GOALS = {2048: 1.5, 8192: 2.5}
SHORTEST, LONGEST, PAIRS = 32, 256, 5
CONFIG = transformers.LlamaConfig(
    vocab_size=1024,
    hidden_size=256,
    intermediate_size=704,
    num_attention_heads=8,
    num_key_value_heads=2,
    num_hidden_layers=2,
    max_position_embeddings=max(GOALS),
)


def write_documents(path: Path) -> None:
    rng = random.Random(0)
    with path.open("w") as file:
        for _ in range(2000):
            ids = rng.choices(range(CONFIG.vocab_size), k=rng.randint(SHORTEST, LONGEST))
            print(json.dumps({"input_ids": ids}), file=file)


def timed_pass(model: Any, batch: batchring.Batch) -> tuple[float, float]:
    """Its seconds, and the loss."""
    model.zero_grad()
    started = time.process_time()
    loss = model(**batch.for_transformers()).loss
    loss.backward()
    return time.process_time() - started, loss.item()


def compare(data: Path, seq_len: int) -> None:
    torch.manual_seed(0)
    plain = transformers.AutoModelForCausalLM.from_config(CONFIG, attn_implementation="sdpa")
    with batchring.Loader(data, seq_len=seq_len, micro_batch_size=1, packing="concat") as loader:
        packed, pairs = batchring.hf.prepare_model(copy.deepcopy(plain), loader), []
        batchring.hf.prepare_model(plain, loader, check=False)
        for _ in range(1 + PAIRS):
            batch = next(loader)
            (theirs, expected), (ours, loss) = timed_pass(plain, batch), timed_pass(packed, batch)
            assert abs(loss - expected) < 1e-4, "the two sides must compute the same"
            pairs.append((theirs, ours, theirs / ours))
    # The first pair warms up.
    their_times, our_times, ratios = zip(*pairs[1:], strict=True)
    print(
        f"rows of {seq_len}: sdpa {statistics.median(their_times):.2f} s, "
        f"packed {statistics.median(our_times):.2f} s, {statistics.median(ratios):.1f} times as "
        f"fast ({min(ratios):.1f} to {max(ratios):.1f}; goal {GOALS[seq_len]})"
    )


def main() -> None:
    torch.set_num_threads(1)
    print(f"torch {torch.__version__}, transformers {transformers.__version__}")
    with tempfile.TemporaryDirectory() as folder:
        write_documents(data := Path(folder, "data.jsonl"))
        for seq_len in GOALS:
            compare(data, seq_len)


if __name__ == "__main__":
    main()
