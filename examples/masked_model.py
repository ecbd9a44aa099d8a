"""Pre-trains a small ModernBERT on masked tokens, with transformers' Trainer.

python examples/masked_model.py 'data/*.jsonl'
torchrun --nproc-per-node 2 examples/masked_model.py 'data/*.jsonl' --resume
"""

import argparse

import transformers

import batchring
import batchring.hf

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("data", nargs="+", help="files, folders or globs")
parser.add_argument("--tokenizer", default="answerdotai/ModernBERT-base")
parser.add_argument("--steps", type=int, default=100)
parser.add_argument("--out", default="masked", help="the folder for checkpoints")
parser.add_argument("--save-every", type=int, default=50)
parser.add_argument("--resume", action="store_true", help="go on from the last checkpoint")
options = parser.parse_args()

arguments = transformers.TrainingArguments(
    options.out,
    max_steps=options.steps,
    learning_rate=3e-3,
    logging_steps=1,
    save_steps=options.save_every,
    disable_tqdm=True,
)
loader = batchring.Loader(
    options.data,
    tokenizer=options.tokenizer,
    objective="masked",
    mask_rate=0.3,
    seq_len=128,
    micro_batch_size=4,
    repeat=True,
)
transformers.set_seed(0)
config = transformers.ModernBertConfig(
    vocab_size=loader.vocab_size,
    pad_token_id=loader.stats()["pad_id"],
    hidden_size=64,
    intermediate_size=128,
    num_attention_heads=4,
    num_hidden_layers=2,
    local_attention=32,
)
trainer = batchring.hf.Trainer(
    transformers.ModernBertForMaskedLM(config), arguments, train_dataset=loader
)
trainer.train(resume_from_checkpoint=options.resume)
