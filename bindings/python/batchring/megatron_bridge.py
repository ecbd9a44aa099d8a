"""Megatron-Bridge's data set provider, for a job file.

config.dataset = batchring.megatron_bridge.Provider(job="job.toml", seq_length=4096)
"""

from __future__ import annotations

import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from ._batch import Batch
from ._errors import SettingsError
from ._jobs import JobFile, check_tokenizer, flat_row
from ._loader import Loader
from ._versions import require

require("batchring.megatron_bridge", "megatron.bridge", "0.8", "0.9", package="megatron-bridge")

from megatron.bridge.data.base import DatasetProvider  # noqa: E402
from megatron.core.num_microbatches_calculator import get_micro_batch_size  # noqa: E402

__all__ = ["Provider"]


@dataclass(kw_only=True)
class Provider(DatasetProvider):  # type: ignore[misc]
    """Gives each microbatch as one packed row, with Bridge's keys for its boundaries."""

    job: str
    """The path of a job file, which names its tokenizer."""
    seq_length: int
    micro_batch_size: int = 1
    """It must be that of `config.train`, which Bridge needs to know before it builds any data."""
    settings: dict[str, Any] = field(default_factory=dict)
    """Settings over the file's, as for `Loader.from_job`."""
    replan: bool = False
    """Whether a checkpoint may be of a job with other weights, sources or `seq_length`."""
    dataloader_type: str = "external"

    @property
    def dataset_kwargs(self) -> dict[str, Any]:
        """Without this, a pipeline's middle stages would get no batch, and so no boundaries."""
        return {"return_padding_mask": True}

    @property
    def enable_in_batch_packing(self) -> bool:
        """With this, a pipeline's stages expect the rows of a microbatch as one."""
        return self.micro_batch_size > 1

    def build_datasets(self, context: Any) -> tuple[Any, Any, None]:
        groups, job = context.pg_collection, JobFile(self.job, self.settings)
        if self.dataloader_type != "external":
            raise SettingsError('the loader makes the batches: leave dataloader_type "external"')
        if self.micro_batch_size != (rows := get_micro_batch_size()):
            raise SettingsError(f"give the Provider the trainer's micro_batch_size={rows}")
        if groups.cp.size() > 1:
            raise SettingsError(
                "Bridge cuts only documents that are padded for context parallelism, and the "
                "Provider pads none: set context_parallel_size to 1"
            )
        # Unlike `dp`, this group also spans the ranks that share a weight and differ in data.
        readers = getattr(groups, "dp_cp_gtp_remat", None) or groups.dp
        decided = job.for_flat_rows(self.seq_length, rows, readers.rank(), readers.size())
        loader = job.open(None, **decided, repeat=True)
        # Bridge's stand-in for a tokenizer has only a size.
        if tokenizer := context.tokenizer:
            check_tokenizer(loader, tokenizer.vocab_size, None)
        held_out = job.open_held_out(None, **decided) if context.valid_samples else None
        return _Training(loader, self.replan), held_out and _round_and_round(held_out), None


class _Training:
    """The iterator whose state Bridge keeps with each checkpoint."""

    is_save_state_rank_independent = True

    def __init__(self, loader: Loader, replan: bool) -> None:
        self.loader, self.replan = loader, replan

    def __iter__(self) -> _Training:
        return self

    def __next__(self) -> dict[str, Any]:
        if (batch := next(self.loader, None)) is None:
            raise SettingsError("the job's limits have ended its stream: lower train_iters")
        return _packed(batch)

    def save_state(self) -> dict[str, str]:
        return {"batchring": json.dumps(self.loader.state_dict())}

    def restore_state(self, state: dict[str, str]) -> None:
        self.loader.load_state_dict(json.loads(state["batchring"]), replan=self.replan)


def _round_and_round(loader: Loader) -> Iterator[dict[str, Any]]:
    """Bridge takes a number of batches for each evaluation, and expects no end."""
    while True:
        loader.reset()
        yield from map(_packed, loader)
        if not loader.stats()["batches"]:
            raise SettingsError("the validation split has no batch: set eval_iters to 0")


def _packed(batch: Batch) -> dict[str, Any]:
    ids, labels, positions, is_padding = (it[None] for it in flat_row(batch))
    boundaries = batch["cu_seqlens"][None]
    longest = boundaries.new_tensor(batch.max_seqlen)
    return {
        "tokens": ids,
        # Megatron looks every label up, and leaves it to loss_mask to ignore some.
        "labels": labels.clamp(min=0),
        "loss_mask": batch["loss_mask"].view(1, -1),
        "position_ids": positions,
        "padding_mask": is_padding,
        **{"cu_seqlens_q": boundaries, "cu_seqlens_kv": boundaries},
        **{"max_seqlen_q": longest, "max_seqlen_kv": longest},
    }
