"""Trains one jitted layer of attention in JAX, which compiles once. Run it again, and it resumes.

python examples/jax_train.py 'data/*.jsonl' --out run.pickle
"""

import argparse
import pickle
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp

import batchring

SEQ_LEN, HEADS, SIZE, RATE = 128, 4, 64, 0.5

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("data", nargs="+", help="files, folders or globs")
parser.add_argument("--out", type=Path, required=True, help="a file for the checkpoint")
parser.add_argument("--steps", type=int, default=100)
parser.add_argument("--save-every", type=int, default=10)
options = parser.parse_args()


def mean_loss(weights: dict[str, Any], batch: dict[str, Any]) -> Any:
    rows, width = batch["input_ids"].shape
    tokens = jnp.arange(rows * width).reshape(rows, width)
    segments = jnp.searchsorted(batch["cu_seqlens"], tokens, side="right")
    is_own = segments[:, None, :, None] == segments[:, None, None, :]

    state = weights["tokens"][batch["input_ids"]] + weights["positions"][batch["position_ids"]]
    q, k, v = ((state @ weights[name]).reshape(rows, width, HEADS, -1) for name in "qkv")
    state += jax.nn.dot_product_attention(q, k, v, mask=is_own, is_causal=True).reshape(state.shape)
    scores = jax.nn.log_softmax(jax.nn.standardize(state) @ weights["head"])

    targets = jax.nn.one_hot(batch["shift_labels"], scores.shape[-1])
    return -(scores * targets).sum() / jnp.maximum(batch["loss_mask"].sum(), 1)


def train_step(weights: dict[str, Any], batch: dict[str, Any]) -> tuple[dict[str, Any], Any]:
    print("compiling")  # Python runs this function only when JAX traces it.
    loss, gradients = jax.value_and_grad(mean_loss)(weights, batch)
    return {name: weights[name] - RATE * gradients[name] for name in weights}, loss


loader = batchring.Loader(
    options.data,
    tokenizer="builtin",
    seq_len=SEQ_LEN,
    micro_batch_size=8,
    fields=["input_ids", "position_ids", "shift_labels", "loss_mask", "cu_seqlens"],
    max_segments=256,
    repeat=True,
)
if options.out.exists():
    weights, state = pickle.loads(options.out.read_bytes())
    loader.load_state_dict(state)
else:
    shapes = {"tokens": (loader.vocab_size, SIZE), "positions": (SEQ_LEN, SIZE)}
    shapes |= {"head": (SIZE, loader.vocab_size)} | dict.fromkeys("qkv", (SIZE, SIZE))
    keys = iter(jax.random.split(jax.random.key(0), len(shapes)))
    weights = {name: jax.random.normal(next(keys), shape) / 16 for name, shape in shapes.items()}

jitted = jax.jit(train_step)
for batch in loader:
    if batch.step >= options.steps:
        break
    # JAX takes a plain dictionary.
    weights, loss = jitted(weights, dict(batch))
    print(f"step {batch.step}: loss {loss:.6f}")
    if (batch.step + 1) % options.save_every == 0:
        partial = options.out.with_suffix(".partial")
        partial.write_bytes(pickle.dumps((weights, loader.state_dict())))
        partial.replace(options.out)
