"""Pre-trains a small transformers model with Lightning. Run it again, and it resumes.

python examples/lightning_train.py 'data/*.jsonl' --out run
torchrun --nproc-per-node 2 examples/lightning_train.py 'data/*.jsonl' --out run
"""

import argparse
import os
from functools import partial
from typing import Any

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from transformers import LlamaConfig, LlamaForCausalLM

import batchring
import batchring.hf
import batchring.lightning

MICRO_BATCH_SIZE, GLOBAL_BATCH_SIZE = 2, 16

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("data", nargs="+", help="files, folders or globs")
parser.add_argument("--out", required=True, help="a folder for checkpoints")
parser.add_argument("--eval-data", nargs="+", help="validated after each epoch")
parser.add_argument("--steps", type=int, default=100)
parser.add_argument("--save-every", type=int, default=10)
options = parser.parse_args()


def open_loader(data: list[str]) -> batchring.Loader:
    return batchring.Loader(
        data,
        tokenizer="builtin",
        seq_len=128,
        micro_batch_size=MICRO_BATCH_SIZE,
        global_batch_size=GLOBAL_BATCH_SIZE,
    )


class Model(lightning.LightningModule):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4}
        self.llama = LlamaForCausalLM(LlamaConfig(vocab_size=257, num_hidden_layers=2, **sizes))
        self.losses: list[Any] = []

    def on_fit_start(self) -> None:
        with open_loader(options.data) as loader:
            batchring.hf.prepare_model(self.llama, loader)

    def training_step(self, batch: batchring.Batch) -> Any:
        # Lightning averages this over batches and ranks. Every target then weighs the same.
        loss = self.llama(**batch.for_transformers()).loss
        self.losses.append(loss.detach())
        return loss

    def on_before_optimizer_step(self, _: Any) -> None:
        loss = self.all_gather(torch.stack(self.losses)).mean()
        self.print(f"step {self.global_step}: loss {loss:.6f}")
        self.losses.clear()

    def validation_step(self, batch: batchring.Batch) -> None:
        summed = self.llama(**batch.for_transformers() | {"num_items_in_batch": 1}).loss
        sums = {"summed_loss": summed, "targets": float(batch.num_targets)}
        self.log_dict(sums, reduce_fx="sum", sync_dist=True, batch_size=1)

    def on_validation_end(self) -> None:
        sums = self.trainer.callback_metrics
        self.print(f"held out: {sums['summed_loss'] / sums['targets']:.6f}")

    def configure_optimizers(self) -> Any:
        return torch.optim.AdamW(self.parameters(), lr=3e-3)


torch.manual_seed(0)
processes = int(os.environ.get("WORLD_SIZE", 1))
trainer = lightning.Trainer(
    devices=processes,
    max_steps=options.steps,
    accumulate_grad_batches=GLOBAL_BATCH_SIZE // MICRO_BATCH_SIZE // processes,
    callbacks=ModelCheckpoint(options.out, every_n_train_steps=options.save_every, save_last=True),
    num_sanity_val_steps=0,
    logger=False,
    enable_progress_bar=False,
)
data = batchring.lightning.DataModule(
    partial(open_loader, options.data),
    options.eval_data and partial(open_loader, options.eval_data),
)
trainer.fit(Model(), data, ckpt_path="last")
