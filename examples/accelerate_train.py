"""Pre-trains a small transformers model in a plain accelerate loop. Run it again, and it resumes.

python examples/accelerate_train.py 'data/*.jsonl' --out run
torchrun --nproc-per-node 2 examples/accelerate_train.py 'data/*.jsonl' --out run
"""

import argparse
import contextlib
from pathlib import Path

import torch
from accelerate import Accelerator
from transformers import LlamaConfig, LlamaForCausalLM

import batchring
import batchring.hf

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("data", nargs="+", help="files, folders or globs")
parser.add_argument("--out", type=Path, required=True, help="a folder for the checkpoint")
parser.add_argument("--steps", type=int, default=100)
parser.add_argument("--save-every", type=int, default=10)
options = parser.parse_args()

# First, so that the loader finds its rank. The loader's steps do the gradient accumulation.
accelerator = Accelerator(cpu=not torch.cuda.is_available())
loader = batchring.Loader(
    options.data,
    tokenizer="builtin",
    seq_len=128,
    micro_batch_size=2,
    global_batch_size=16,
    repeat=True,
)
torch.manual_seed(0)
sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4}
model = LlamaForCausalLM(LlamaConfig(vocab_size=loader.vocab_size, num_hidden_layers=2, **sizes))
batchring.hf.prepare_model(model.to(accelerator.device), loader)
model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), lr=3e-3))

accelerator.register_for_checkpointing(loader)
if options.out.exists():
    accelerator.load_state(options.out)

step_loss = torch.zeros((), device=accelerator.device)
for batch in loader:
    if batch.step >= options.steps:
        break
    # Under DeepSpeed, `backward` itself steps the optimizer whenever this is true.
    accelerator.sync_gradients = batch.ends_step
    with contextlib.nullcontext() if batch.ends_step else accelerator.no_sync(model):
        loss = model(**batch.to(accelerator.device).for_transformers()).loss
        accelerator.backward(loss)
    step_loss += loss.detach()
    if batch.ends_step:
        optimizer.step()
        optimizer.zero_grad()
        accelerator.print(f"step {batch.step}: loss {accelerator.reduce(step_loss, 'mean'):.6f}")
        step_loss.zero_()
        if (batch.step + 1) % options.save_every == 0:
            accelerator.save_state(options.out)
accelerator.end_training()
