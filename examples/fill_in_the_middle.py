"""Pre-trains a small model that fills in the middle, and resumes if it finds a checkpoint.

python examples/fill_in_the_middle.py 'code/*.jsonl' --tokenizer bigcode/starcoder2-3b
"""

import argparse
from pathlib import Path

import torch
from transformers import LlamaConfig, LlamaForCausalLM

import batchring
import batchring.hf

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("data", nargs="+", help="files, folders or globs")
parser.add_argument("--tokenizer", default="builtin")
parser.add_argument("--steps", type=int, default=100)
parser.add_argument("--out", type=Path, default=Path("fim.pt"), help="the checkpoint")
parser.add_argument("--save-every", type=int, default=10)
options = parser.parse_args()

device = "cuda" if torch.cuda.is_available() else "cpu"
loader = batchring.Loader(
    options.data,
    tokenizer=options.tokenizer,
    fim_rate=0.5,
    # A code model's tokenizer brings its markers. Among bytes, three control characters will do.
    fim_tokens=[1, 2, 3] if options.tokenizer == "builtin" else None,
    seq_len=128,
    micro_batch_size=4,
    repeat=True,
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
model = batchring.hf.prepare_model(LlamaForCausalLM(config).to(device), loader)
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)

parts = {"model": model, "optimizer": optimizer, "data": loader}
if options.out.exists():
    for name, state in torch.load(options.out, map_location="cpu").items():
        parts[name].load_state_dict(state)

for batch in loader:
    if batch.step >= options.steps:
        break
    loss = model(**batch).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    if (batch.step + 1) % options.save_every == 0:
        partial = options.out.with_suffix(".partial")
        torch.save({name: part.state_dict() for name, part in parts.items()}, partial)
        partial.replace(options.out)
    print(f"step {batch.step}: loss {loss.item():.6f}", flush=True)
