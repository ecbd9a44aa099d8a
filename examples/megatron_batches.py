"""Makes what a megatron-core model takes, under context parallelism. Run it again, and it resumes.

torchrun --nproc-per-node 2 examples/megatron_batches.py 'data/*.jsonl' --cp-size 2 --out data.json

Megatron's models need a GPU, so this only counts the targets that they would train on.
"""

import argparse
import json
from pathlib import Path
from typing import Any

import torch.distributed as distributed
from megatron.core import parallel_state
from megatron.core.packed_seq_params import PackedSeqParams

import batchring

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("data", nargs="+", help="files, folders or globs")
parser.add_argument("--out", type=Path, required=True, help="a file for the loader's state")
parser.add_argument("--cp-size", type=int, default=1)
parser.add_argument("--steps", type=int, default=12)
parser.add_argument("--save-every", type=int, default=10)
options = parser.parse_args()


def model_inputs(batch: batchring.Batch) -> dict[str, Any]:
    """The arguments of `GPTModel.forward` on this rank."""
    share = batch.for_megatron(
        cp_rank=parallel_state.get_context_parallel_rank(),
        cp_size=parallel_state.get_context_parallel_world_size(),
    )
    ends, padded_ends = share["cu_seqlens"][0], share["cu_seqlens_padded"][0]
    longest = int(share["max_seqlen"])
    return {
        "input_ids": share["tokens"],
        "position_ids": share["position_ids"],
        "attention_mask": None,
        "labels": share["labels"],
        "loss_mask": share["loss_mask"],
        "packed_seq_params": PackedSeqParams(
            qkv_format="thd",
            cu_seqlens_q=ends,
            cu_seqlens_kv=ends,
            cu_seqlens_q_padded=padded_ends,
            cu_seqlens_kv_padded=padded_ends,
            max_seqlen_q=longest,
            max_seqlen_kv=longest,
        ),
    }


distributed.init_process_group("gloo")
parallel_state.initialize_model_parallel(context_parallel_size=options.cp_size)
# The ranks of one context-parallel group read the same whole rows.
loader = batchring.Loader(
    options.data,
    tokenizer="builtin",
    seq_len=128,
    micro_batch_size=2,
    rank=parallel_state.get_data_parallel_rank(),
    world_size=parallel_state.get_data_parallel_world_size(),
    repeat=True,
)
if options.out.exists():
    loader.load_state_dict(json.loads(options.out.read_text()))

for batch in loader:
    if batch.step >= options.steps:
        break
    targets = model_inputs(batch)["loss_mask"].sum()
    distributed.all_reduce(targets)
    if distributed.get_rank() == 0:
        print(f"step {batch.step}: targets {targets:.0f} of {batch.step_targets}")
        if (batch.step + 1) % options.save_every == 0:
            options.out.write_text(json.dumps(loader.state_dict()))
distributed.destroy_process_group()
