"""A loop in the style of nanochat's `base_train.py`. `batches` takes its data loader's place.

python examples/nanochat_loop.py 'data/*.jsonl' --tokenizer openai-community/gpt2 --bos 50256
"""

import argparse
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

import batchring


def batches(data: Any, resume: dict[str, Any] | None, **settings: Any) -> Iterator[tuple[Any, ...]]:
    """Inputs, targets, and the state from which they come again.

    nanochat takes a batch ahead, and saves the state that came with it before it trains on it.
    """
    form: Any = {"fields": ["input_ids", "shift_labels"], "ignore_index": -1, "eos": "none"}
    state = resume and resume["batchring"]
    with batchring.Loader(data, **form, **settings, repeat=True, state=state) as loader:
        before = loader.state_dict()
        for batch in loader:
            # nanochat logs these three.
            shown = {"epoch": batch.epoch + 1, "pq_idx": before["window"], "rg_idx": before["row"]}
            yield batch["input_ids"], batch["shift_labels"], shown | {"batchring": before}
            before = batch.state


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="+", help="files, folders or globs")
    parser.add_argument("--tokenizer", default="builtin")
    parser.add_argument("--bos", type=int, default=256, help="the id that begins each document")
    parser.add_argument("--vocab-size", type=int, default=50304)
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--out", type=Path, default=Path("nanochat.pt"))
    parser.add_argument("--save-every", type=int, default=10)
    options = parser.parse_args()

    torch.manual_seed(0)
    device, size = "cuda" if torch.cuda.is_available() else "cpu", options.vocab_size
    # This stands for nanochat's GPT.
    model = torch.nn.Sequential(torch.nn.Embedding(size, 32), torch.nn.Linear(32, size)).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.03)
    saved: Any = torch.load(options.out) if options.out.exists() else {"step": 0, "data": None}
    if saved["step"]:
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])

    job = {"tokenizer": options.tokenizer, "bos": options.bos, "seq_len": 128}
    train_loader = batches(options.data, saved["data"], **job, micro_batch_size=4, device=device)
    inputs, targets, state = next(train_loader)
    for step in range(saved["step"], options.steps):
        if step % options.save_every == 0:
            parts = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
            torch.save(parts | {"step": step, "data": state}, options.out.with_suffix(".partial"))
            options.out.with_suffix(".partial").replace(options.out)
        logits = model(inputs).flatten(0, 1)
        loss = torch.nn.functional.cross_entropy(logits, targets.flatten(), ignore_index=-1)
        loss.backward()
        inputs, targets, state = next(train_loader)
        optimizer.step()
        optimizer.zero_grad()
        print(f"step {step}: loss {loss.item():.6f}", flush=True)


if __name__ == "__main__":
    main()
