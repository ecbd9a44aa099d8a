"""A data module for litgpt's pre-training. The job file needs a `holdout`, and no `seq_len`.

PYTHONPATH=examples litgpt pretrain pythia-14m --data litgpt_data.Job --data.path job.toml
"""

from collections.abc import Iterator
from typing import Any

import torch
from litgpt.data import DataModule

import batchring


class Job(DataModule):  # type: ignore[misc]
    def __init__(self, path: str) -> None:
        super().__init__()
        self.path = path

    def connect(
        self, tokenizer: Any = None, batch_size: int = 1, max_seq_length: Any = None
    ) -> None:
        # litgpt takes rows with one token more, and lets the documents of a row see each other.
        self.form: Any = {"packing": "concat", "seq_len": max_seq_length + 1}
        self.form |= {"micro_batch_size": batch_size, "repeat": True}
        self.form["fields"] = ["input_ids", "shift_labels"]
        self.form["device"] = "cuda" if torch.cuda.is_available() else "cpu"

    def train_dataloader(self) -> "Feed":
        return Feed(batchring.Loader.from_job(self.path, **self.form))

    def val_dataloader(self) -> "Feed":
        return HeldOut(batchring.Loader.from_job(self.path, **self.form, split="validation"))


class Feed(torch.utils.data.DataLoader):  # type: ignore[misc]
    """Fabric takes only a DataLoader, and keeps this one's state in its checkpoints."""

    def __init__(self, loader: batchring.Loader) -> None:
        super().__init__(torch.utils.data.ChainDataset([]))
        self.loader, self.trained = loader, loader.state_dict()

    def __iter__(self) -> Iterator["Rows"]:
        return (Rows(self, batch) for batch in self.loader)

    def state_dict(self) -> dict[str, Any]:
        return self.trained

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.loader.load_state_dict(state)
        self.trained = state


class HeldOut(Feed):
    def __iter__(self) -> Iterator["Rows"]:
        self.loader.reset()
        return super().__iter__()


class Rows:
    """litgpt takes one batch more than it trains on, so a batch counts only once it is sliced."""

    def __init__(self, feed: Feed, batch: batchring.Batch) -> None:
        self.feed, self.batch = feed, batch

    def __getitem__(self, part: tuple[slice, slice]) -> Any:
        """Its targets are the slice from 1. Ours leave out padding and prompts."""
        self.feed.trained = self.batch.state
        return self.batch["shift_labels" if part[1].start else "input_ids"][:, :-1]
