"""DPO's pairs a second beside TRL's own trainer: one epoch of the same pairs and the same model.

The pairs are cut from the corpus. Their lengths are log-normal, with medians of about 100 tokens
for a prompt and 200 for an answer. Each contender runs on one thread, and is timed by its CPU time,
its daemon's included. The vocabulary is small, so that the head is as small a part of the work as
in a real model. The tokens that the layers compute do not depend on the machine.
"""

import json
import random
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import common

GOAL, SEQ_LEN, VOCAB_SIZE, CHARS_A_TOKEN = 1.5, 4096, 2048, 2
TEMPLATE = (
    "{% for m in messages %}<s>{{ m.role }}\n{{ m.content }}</s>\n{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant\n{% endif %}"
)
# TRL's pairs in a batch. The first is its default, and the second pads the least.
BATCHES = {"TRL, 8 pairs a batch": 8, "TRL, 1 pair a batch": 1}


def make_pairs(corpus: Path, count: int) -> list[dict[str, list[dict[str, str]]]]:
    rng = random.Random(0)
    with corpus.open() as lines:
        texts = [text for line in lines if len(text := json.loads(line)["text"]) > 4000]

    def turn(role: str, median: float, sigma: float) -> list[dict[str, str]]:
        chars = min(int(CHARS_A_TOKEN * median * rng.lognormvariate(0, sigma)) + 1, 1600)
        text = rng.choice(texts)
        start = rng.randrange(len(text) - chars)
        return [{"role": role, "content": text[start : start + chars]}]

    def pair() -> dict[str, list[dict[str, str]]]:
        # Some prompts call for long answers on both sides.
        usual = 200 * rng.lognormvariate(0, 0.6)
        sides = {key: turn("assistant", usual, 0.6) for key in ("chosen", "rejected")}
        return {"prompt": turn("user", 100, 0.9), **sides}

    return [pair() for _ in range(count)]


def write_pairs(pairs: list[Any], path: Path) -> Path:
    path.write_text("".join(json.dumps(pair) + "\n" for pair in pairs))
    return path


def make_tokenizer(pairs: list[Any]) -> Any:
    import tokenizers
    import transformers

    core, names = tokenizers.ByteLevelBPETokenizer(), {"bos_token": "<s>", "eos_token": "</s>"}
    texts = [turns[0]["content"] for pair in pairs for turns in pair.values()]
    core.train_from_iterator(texts, VOCAB_SIZE, 2, False, list(names.values()))
    core = tokenizers.Tokenizer.from_str(core.to_str())
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, chat_template=TEMPLATE, **names
    )


def train(data: Path, tokenizer: Any, batch: int | None, seed: int) -> tuple[float, int]:
    """The seconds, and the tokens that the policy's layers get. Without a `batch` it is ours."""
    import datasets
    import transformers
    import trl

    import batchring.hf

    sizes = {"hidden_size": 384, "intermediate_size": 1152, "num_hidden_layers": 1}
    sizes |= {"bos_token_id": tokenizer.bos_token_id, "eos_token_id": tokenizer.eos_token_id}
    shape = transformers.LlamaConfig(vocab_size=VOCAB_SIZE, num_attention_heads=6, **sizes)
    model, reference = (transformers.LlamaForCausalLM(shape) for _ in range(2))
    tokens: list[int] = []
    counter = lambda _, given: tokens.append(given[0].numel() * model.training)  # noqa: E731
    model.get_input_embeddings().register_forward_pre_hook(counter)
    quiet = {"report_to": "none", "save_strategy": "no", "logging_strategy": "no"}
    plain = {"use_cpu": True, "bf16": False, "disable_tqdm": True, "max_length": None}
    config = trl.DPOConfig(str(data.parent), num_train_epochs=1, seed=seed, **quiet, **plain)
    if batch:
        config.per_device_train_batch_size, config.gradient_accumulation_steps = batch, 8 // batch
        config.pad_to_multiple_of = "auto" if batch > 1 else None
        pairs, make = datasets.Dataset.from_json(str(data), cache_dir=data.parent), trl.DPOTrainer
    else:
        job = {"tokenizer": tokenizer, "objective": "pairs", "seq_len": SEQ_LEN, "seed": seed}
        pairs = common.open_loader(data, **job, micro_batch_size=1, global_batch_size=2)
        config.gradient_accumulation_steps, make = 2, batchring.hf.DPOTrainer
    trainer = make(model, reference, config, train_dataset=pairs, processing_class=tokenizer)
    trainer.remove_callback(transformers.PrinterCallback)
    start = time.process_time()
    trainer.train()
    seconds = time.process_time() - start
    if not batch:
        seconds += common.cpu_seconds(common.daemon_of(pairs))
        common.stop_daemon(pairs)
    return seconds, sum(tokens)


def main() -> bool:
    import torch

    parser = common.parser(__doc__)
    parser.add_argument("--pairs", type=int, default=32)
    options = common.arguments(parser)
    torch.set_num_threads(1)
    pairs = make_pairs(options.corpus, max(options.pairs, 2000))
    tokenizer = make_tokenizer(pairs)
    print(f"{common.machine()}; {options.pairs} pairs")
    for key in pairs[0]:
        lengths = [len(tokenizer.encode(it[key][0]["content"])) for it in pairs[: options.pairs]]
        print(f"  {key}: {common.spread(lengths, 0)} tokens")
    rates: dict[str, list[float]] = {name: [] for name in ["batchring", *BATCHES]}
    with tempfile.TemporaryDirectory() as scratch:
        data = write_pairs(pairs[: options.pairs], Path(scratch, "pairs.jsonl"))
        for seed in range(options.rounds):
            for name, found in rates.items():
                seconds, tokens = train(data, tokenizer, BATCHES.get(name), seed)
                found.append(options.pairs / seconds)
                print(f"  {name}: {tokens} tokens computed in {seconds:.1f} s", flush=True)
    gains = {}
    for name, found in rates.items():
        gains[name] = [a / b for a, b in zip(rates["batchring"], found, strict=True)]
        print(
            f"{name}: {common.spread(found)} pairs a second; ours is {common.spread(gains[name])}"
        )
    usual = gains[next(iter(BATCHES))]
    is_met = statistics.median(usual) >= GOAL
    return common.verdict("beside TRL's default", common.spread(usual), str(GOAL), is_met)


if __name__ == "__main__":
    sys.exit(not main())
