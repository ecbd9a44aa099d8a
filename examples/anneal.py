"""Trains a small model mostly on one source, then anneals it on another with longer rows.

python examples/anneal.py examples/stories.jsonl 'quality/*.jsonl'
"""

import argparse
import itertools
from typing import Any

import torch
from transformers import LlamaConfig, LlamaForCausalLM

import batchring
import batchring.hf

STEP_TOKENS, LEARNING_RATE = 1024, 3e-3


def open_loader(
    options: argparse.Namespace, quality_share: float, seq_len: int
) -> batchring.Loader:
    return batchring.Loader(
        [
            {"name": "bulk", "path": options.bulk, "weight": 1 - quality_share},
            {"name": "quality", "path": options.quality, "weight": quality_share},
        ],
        tokenizer=options.tokenizer,
        seq_len=seq_len,
        micro_batch_size=STEP_TOKENS // seq_len,
        shuffle_tokens=options.shuffle_tokens,
        repeat=True,
        fields=["input_ids", "labels", "position_ids", "cu_seqlens", "shift_labels", "source_ids"],
        device=options.device,
    )


def train(model: Any, optimizer: Any, loader: batchring.Loader, rates: list[float]) -> None:
    """Takes one step at each learning rate, and prints each source's loss."""
    batchring.hf.prepare_model(model, loader)
    for batch, rate in zip(itertools.islice(loader, len(rates)), rates, strict=True):
        output = model(**batch.for_transformers())
        output.loss.backward()
        optimizer.param_groups[0]["lr"] = rate
        optimizer.step()
        optimizer.zero_grad()

        line = f"step {batch.step}: rows of {batch['input_ids'].shape[1]}"
        for index, name in enumerate(loader.sources):
            is_target = (batch["source_ids"] == index) & (batch["shift_labels"] != -100)
            if is_target.any():
                logits, targets = (
                    output.logits.detach()[is_target],
                    batch["shift_labels"][is_target],
                )
                line += f", {name} loss {torch.nn.functional.cross_entropy(logits, targets):.3f}"
        print(line, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bulk", help="a file, folder or glob")
    parser.add_argument("quality", help="the data to anneal on")
    parser.add_argument("--tokenizer", default="builtin")
    parser.add_argument("--shuffle-tokens", type=int, default=100_000)
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--anneal-steps", type=int, default=25)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    options = parser.parse_args()

    torch.manual_seed(0)
    with open_loader(options, quality_share=0.1, seq_len=64) as loader:
        sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2}
        config = LlamaConfig(vocab_size=loader.vocab_size, num_attention_heads=4, **sizes)
        model = LlamaForCausalLM(config).to(options.device)
        optimizer = torch.optim.AdamW(model.parameters())
        train(model, optimizer, loader, [LEARNING_RATE] * options.steps)
        state = loader.state_dict()

    with open_loader(options, quality_share=0.7, seq_len=256) as loader:
        # Each source goes on where it was, so no document comes again before its turn.
        loader.load_state_dict(state, replan=True)
        steps = options.anneal_steps
        train(model, optimizer, loader, [LEARNING_RATE * (1 - at / steps) for at in range(steps)])


if __name__ == "__main__":
    main()
