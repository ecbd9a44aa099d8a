"""Fine-tunes an instruction model with LoRA, on TRL's SFTTrainer.

python examples/trl_sft.py examples/conversations.jsonl --out tuned --steps 10
torchrun --nproc-per-node 8 examples/trl_sft.py 'chats/*.parquet' --out tuned --seq-len 4096
"""

import argparse

import torch
from peft import LoraConfig
from transformers import AutoTokenizer
from trl import SFTConfig

import batchring
import batchring.hf

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("data", nargs="+", help="files, folders or globs of conversations")
parser.add_argument("--out", required=True, help="a folder for checkpoints")
parser.add_argument("--eval-data", nargs="+", help="evaluated at each checkpoint")
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--seq-len", type=int, default=256)
parser.add_argument("--steps", type=int, default=100)
parser.add_argument("--save-every", type=int, default=50)
parser.add_argument("--resume", action="store_true", help="from the last checkpoint in --out")
options = parser.parse_args()

config = SFTConfig(
    options.out,
    max_steps=options.steps,
    learning_rate=1e-3,
    save_steps=options.save_every,
    eval_steps=options.save_every,
    eval_strategy="steps" if options.eval_data else "no",
    logging_steps=1,
    report_to="none",
    use_cpu=not torch.cuda.is_available(),
    bf16=torch.cuda.is_available(),
)
tokenizer = AutoTokenizer.from_pretrained(options.model)


def open_loader(data: list[str]) -> batchring.Loader:
    return batchring.Loader(data, tokenizer=tokenizer, seq_len=options.seq_len, micro_batch_size=1)


trainer = batchring.hf.SFTTrainer(
    options.model,
    config,
    train_dataset=open_loader(options.data),
    eval_dataset=options.eval_data and open_loader(options.eval_data),
    processing_class=tokenizer,
    peft_config=LoraConfig(target_modules="all-linear", task_type="CAUSAL_LM"),
)
trainer.train(resume_from_checkpoint=options.resume)
