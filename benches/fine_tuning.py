"""Conversations a second beside TRL's preparation, and a training step packed beside padded.

The conversations are cut from the corpus: two to eight turns of real text, 2 kB on average.
"""

import json
import os
import random
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import common

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CONVERSATIONS, SEQ_LEN = 20_000, 1024
TRAINED_CONVERSATIONS = 16


def write_conversations(corpus: Path, out: Path, count: int) -> Path:
    rng = random.Random(0)
    with corpus.open() as lines:
        texts = [text for line in lines if len(text := json.loads(line)["text"]) > 4000]

    def turn(role: str, usual_chars: int) -> dict[str, str]:
        text, chars = rng.choice(texts), min(int(rng.expovariate(1 / usual_chars)) + 20, 4000)
        start = rng.randrange(len(text) - chars)
        return {"role": role, "content": text[start : start + chars]}

    with out.open("w") as file:
        for _ in range(count):
            pairs = [(turn("user", 130), turn("assistant", 430)) for _ in range(rng.randint(1, 4))]
            print(json.dumps({"messages": [it for pair in pairs for it in pair]}), file=file)
    return out


def small_model() -> Any:
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 256, "intermediate_size": 768, "num_hidden_layers": 4}
    return LlamaForCausalLM(LlamaConfig(vocab_size=49152, num_attention_heads=4, **sizes))


def with_batchring(data: Path, takes_object: bool) -> tuple[float, int]:
    """The seconds from the raw file to the last packed batch, and the tokens."""
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(MODEL) if takes_object else MODEL
    start = time.perf_counter()
    loader = common.open_loader(
        data, tokenizer=tokenizer, seq_len=SEQ_LEN, overflow="truncate", device="cpu"
    )
    tokens = sum(batch.num_tokens for batch in loader)
    seconds = time.perf_counter() - start
    common.stop_daemon(loader)
    return seconds, tokens


def with_trl(data: Path, processes: int | None) -> tuple[float, int]:
    """The seconds from the raw file to a packed data set, of which no batch is made yet."""
    import datasets
    import transformers
    from trl import SFTConfig, SFTTrainer

    datasets.disable_progress_bars()
    model, tokenizer = small_model(), transformers.AutoTokenizer.from_pretrained(MODEL)
    with tempfile.TemporaryDirectory() as scratch:
        packed = {"packing": True, "max_length": SEQ_LEN, "assistant_only_loss": True}
        quiet = {"report_to": "none", "use_cpu": True, "bf16": False}
        config = SFTConfig(scratch, dataset_num_proc=processes, **packed, **quiet)
        start = time.perf_counter()
        raw = datasets.Dataset.from_json(str(data), cache_dir=scratch)
        trainer = SFTTrainer(model, config, train_dataset=raw, processing_class=tokenizer)
        seconds = time.perf_counter() - start
        return seconds, sum(map(sum, trainer.train_dataset["seq_lengths"]))


def preparation(data: Path, rounds: int) -> bool:
    contenders: dict[str, tuple[Callable[..., tuple[float, int]], object]] = {
        "batchring, the tokenizer object": (with_batchring, True),
        "batchring, the tokenizer's name": (with_batchring, False),
        "TRL, a process for each core": (with_trl, os.cpu_count()),
    }
    rates: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, (contender, argument) in contenders.items():
            seconds, tokens = common.in_fresh_process(contender, data, argument)
            rates[name].append(CONVERSATIONS / seconds)
            print(f"  {name}: {tokens} tokens in {seconds:.2f} s", flush=True)
    for name, found in rates.items():
        print(f"{name}: {common.spread(found, 0)} conversations a second")
    *ours, (_, theirs) = rates.items()
    ratios = {name: [a / b for a, b in zip(found, theirs, strict=True)] for name, found in ours}
    verdicts = [
        common.verdict(f"{name}, beside TRL", common.spread(it), "10", statistics.median(it) >= 10)
        for name, it in ratios.items()
    ]
    return all(verdicts)


def training(data: Path, rounds: int) -> None:
    """One epoch over the same conversations, through forward, backward and the optimizer."""
    import torch

    from batchring.hf import prepare_model

    layouts: dict[str, dict[str, Any]] = {
        "packed": {},
        "padded to the longest": {"packing": "pad", "alignment": 8},
        "padded to seq_len": {"packing": "pad"},
    }
    model = small_model()
    optimizer = torch.optim.AdamW(model.parameters())
    job = {"tokenizer": MODEL, "seq_len": SEQ_LEN, "overflow": "truncate", "micro_batch_size": 2}
    rates: dict[str, list[float]] = {name: [] for name in layouts}
    for seed in range(rounds):
        for name, layout in layouts.items():
            with common.open_loader(data, seed=seed, **job, **layout) as loader:
                # Unchecked, it keeps transformers' own attention for every layout.
                prepare_model(model, loader, check=False)
                batches = list(loader)
            start = time.perf_counter()
            for batch in batches:
                model(**batch.for_transformers()).loss.backward()
                optimizer.step()
                optimizer.zero_grad()
            tokens = sum(batch.num_tokens for batch in batches)
            rates[name].append(tokens / (time.perf_counter() - start))
            share = tokens / sum(batch["input_ids"].size for batch in batches)
            print(f"  {name}: {tokens} useful tokens, {share:.0%} of those computed", flush=True)
    for name, found in rates.items():
        gains = [a / b for a, b in zip(rates["packed"], found, strict=True)]
        print(
            f"{name}: {common.spread(found, 0)} useful tokens a second; packed is",
            common.spread(gains),
        )


def main() -> None:
    options = common.arguments(common.parser(__doc__))
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    print(common.machine())
    with tempfile.TemporaryDirectory() as scratch:
        many = write_conversations(options.corpus, Path(scratch, "many.jsonl"), CONVERSATIONS)
        few = Path(scratch, "few.jsonl")
        few.write_text("".join(many.read_text().splitlines(True)[:TRAINED_CONVERSATIONS]))
        print(f"{CONVERSATIONS} conversations in {many.stat().st_size / 1e6:.0f} MB")
        met = preparation(many, options.rounds)
        training(few, options.rounds)
    sys.exit(not met)


if __name__ == "__main__":
    main()
