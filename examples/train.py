"""Pre-trains a small transformers model on any number of ranks, and resumes on any other.

python examples/train.py 'data/*.jsonl'
torchrun --nproc-per-node 2 examples/train.py 'data/*.jsonl' --checkpoint run.pt
"""

import argparse
import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as distributed
from torch.nn.parallel import DistributedDataParallel
from transformers import LlamaConfig, LlamaForCausalLM

import batchring
import batchring.hf


def parse_options(arguments: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="+", help="files, folders or globs")
    parser.add_argument("--tokenizer", default="builtin")
    parser.add_argument("--seq-len", type=int, default=128)
    parser.add_argument("--micro-batch-size", type=int, default=2)
    parser.add_argument("--global-batch-size", type=int, default=24)
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--checkpoint", type=Path, help="a file that every machine can read")
    parser.add_argument("--save-every", type=int, default=10)
    parser.add_argument("--cache", help="a folder for tokenized data, which machines may share")
    return parser.parse_args(arguments)


def train(options: argparse.Namespace, device: Any) -> Iterator[tuple[int, float]]:
    """Each step's number and loss. torch.distributed must be initialised."""
    loader = batchring.Loader(
        options.data,
        tokenizer=options.tokenizer,
        seq_len=options.seq_len,
        micro_batch_size=options.micro_batch_size,
        global_batch_size=options.global_batch_size,
        repeat=True,
        cache=options.cache,
        device=device,
    )
    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=loader.vocab_size,
        hidden_size=64,
        intermediate_size=128,
        num_attention_heads=4,
        num_hidden_layers=2,
    )
    llama = batchring.hf.prepare_model(LlamaForCausalLM(config).to(device), loader)
    model = DistributedDataParallel(llama)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)

    parts = {"model": llama, "optimizer": optimizer, "data": loader}
    if options.checkpoint and options.checkpoint.exists():
        for name, state in torch.load(options.checkpoint, map_location="cpu").items():
            parts[name].load_state_dict(state)

    step_loss = torch.zeros((), device=device)
    with loader:
        for batch in loader:
            if batch.step >= options.steps:
                return
            with contextlib.nullcontext() if batch.ends_step else model.no_sync():
                # Every target of the step weighs the same, whichever rank and batch it is in.
                loss = model(**batch.for_transformers()).loss
                loss.backward()
            step_loss += loss.detach() / distributed.get_world_size()
            if not batch.ends_step:
                continue
            optimizer.step()
            optimizer.zero_grad()
            distributed.all_reduce(step_loss)
            # At a step's end the loader's state is the same on every rank, so one rank saves it.
            is_due = options.checkpoint and (batch.step + 1) % options.save_every == 0
            if is_due and distributed.get_rank() == 0:
                partial = options.checkpoint.with_suffix(".partial")
                torch.save({name: part.state_dict() for name, part in parts.items()}, partial)
                partial.replace(options.checkpoint)
            yield batch.step, step_loss.item()
            step_loss.zero_()


def main() -> None:
    options, device = parse_options(), torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
        torch.cuda.set_device(device)
    backend = "nccl" if device.type == "cuda" else "gloo"
    if "RANK" in os.environ:
        distributed.init_process_group(backend)
    else:
        distributed.init_process_group(backend, store=distributed.HashStore(), rank=0, world_size=1)
    for step, loss in train(options, device):
        if distributed.get_rank() == 0:
            print(f"step {step}: loss {loss:.6f}", flush=True)
    distributed.destroy_process_group()


if __name__ == "__main__":
    main()
