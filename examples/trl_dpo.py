"""Trains an instruction model on preference pairs with LoRA, on TRL's DPOTrainer.

python examples/trl_dpo.py examples/pairs.jsonl --out tuned --steps 10
torchrun --nproc-per-node 8 examples/trl_dpo.py '*.parquet' --out tuned --seq-len 8192 --rows 32
"""

import argparse

import torch
from peft import LoraConfig
from transformers import AutoTokenizer
from trl import DPOConfig

import batchring
import batchring.hf

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("data", nargs="+", help='files, folders or globs with "chosen" and "rejected"')
parser.add_argument("--out", required=True, help="a folder for checkpoints")
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--seq-len", type=int, default=256, help="a row holds both sides of a pair")
parser.add_argument("--rows", type=int, default=2, help="in a step, over all processes")
parser.add_argument("--steps", type=int, default=100)
parser.add_argument("--learning-rate", type=float, default=1e-4)
parser.add_argument("--save-every", type=int, default=50)
parser.add_argument("--resume", action="store_true", help="from the last checkpoint in --out")
options = parser.parse_args()

config = DPOConfig(
    options.out,
    max_steps=options.steps,
    learning_rate=options.learning_rate,
    save_steps=options.save_every,
    logging_steps=1,
    report_to="none",
    use_cpu=not torch.cuda.is_available(),
    bf16=torch.cuda.is_available(),
)
config.gradient_accumulation_steps = options.rows // config.world_size
tokenizer = AutoTokenizer.from_pretrained(options.model)
pairs = batchring.Loader(
    options.data,
    tokenizer=tokenizer,
    objective="pairs",
    seq_len=options.seq_len,
    micro_batch_size=1,
    global_batch_size=options.rows,
)
trainer = batchring.hf.DPOTrainer(
    options.model,
    args=config,
    train_dataset=pairs,
    processing_class=tokenizer,
    peft_config=LoraConfig(target_modules="all-linear", task_type="CAUSAL_LM"),
)
trainer.train(resume_from_checkpoint=options.resume)
