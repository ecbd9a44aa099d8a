"""What the adapters share whose trainers make their loaders themselves, from a job file."""

from collections.abc import Callable, Mapping
from typing import Any

from . import _native
from ._batch import Batch
from ._errors import SettingsError
from ._loader import Loader
from ._settings import Path

# A trainer decides these, and an adapter would misread batches under any others.
_TRAINERS_PART = (
    *("micro_batch_size", "global_batch_size", "global_batch_tokens", "rank", "world_size"),
    *("cp_rank", "cp_size", "alignment", "fields", "ignore_index", "device", "state"),
)
_FLAT_ROW = ["input_ids", "shift_labels", "position_ids", "attention_mask"]


class JobFile:
    """A job file, and the user's `settings` over it."""

    def __init__(self, path: Path, settings: Mapping[str, Any]) -> None:
        if taken := [name for name in _TRAINERS_PART if name in settings]:
            raise SettingsError(f"the trainer decides {taken[0]}: leave it out of the settings")
        self._path, self._given = path, dict(settings)
        self.settings = _native.read_job_file(path) | self._given

    def open(self, tokenizer: Any, **decided: Any) -> Loader:
        """`tokenizer` serves a job that names none. The trainer has `decided` the rest."""
        if self.settings.get("seq_len", decided["seq_len"]) != decided["seq_len"]:
            raise SettingsError(
                f"{self._path} has seq_len {self.settings['seq_len']}, and the trainer takes rows "
                f"of {decided['seq_len']} tokens: make them equal, or leave seq_len out of the job"
            )
        default = {} if "tokenizer" in self.settings else {"tokenizer": tokenizer}
        return Loader.from_job(self._path, **default | self._given | decided)

    def open_held_out(self, tokenizer: Any, **decided: Any) -> Loader:
        """One pass over the split "validation", unless the user's settings name another."""
        held_out = JobFile(self._path, {"split": "validation", "max_passes": 1} | self._given)
        return held_out.open(tokenizer, **decided)

    def for_flat_rows(self, seq_len: int, rows: int, rank: int, world_size: int) -> dict[str, Any]:
        """What a trainer decides that takes `flat_row`, and copies it to its GPU by itself.

        A step of the loader is one batch on each rank, so any batch may end a step of the trainer.
        """
        import torch

        if (objective := self.settings.get("objective", "next-token")) != "next-token":
            raise SettingsError(
                f'this trainer predicts next tokens, so it cannot train objective "{objective}": '
                "leave objective out of the job, or use a trainer of batchring.hf"
            )
        has_nvidia_gpu = torch.cuda.is_available() and torch.version.cuda is not None
        return {
            "seq_len": seq_len,
            "micro_batch_size": rows,
            "rank": rank,
            "world_size": world_size,
            "device": "cpu",
            "pin": self._given.get("pin", has_nvidia_gpu),
            "fields": [*_FLAT_ROW, "cu_seqlens", "loss_mask"],
        }


def flat_row(batch: Batch) -> tuple[Any, Any, Any, Any]:
    """The rows end to end: their ids, shifted labels and positions, and where they are padding."""
    # torchtitan has no weights, and Megatron-Bridge rounds their sum down to a whole number.
    if batch.is_weighted:
        raise SettingsError(
            "the targets have weights, which this trainer cannot apply: leave loss_weight, "
            "loss_per and the turns' weights out of the job, or use batchring.hf.Trainer"
        )
    ids, labels, positions, is_real = (batch[name].view(-1) for name in _FLAT_ROW)
    return ids, labels, positions, is_real == 0


def check_tokenizer(loader: Loader, size: int, encode: Callable[[str], list[int]] | None) -> None:
    """Raise unless the trainer's tokenizer, which has `size` ids, may be the loader's."""
    sample = loader._tokenizer["sample"]
    if loader.vocab_size > size or (encode and sample and encode(sample[0]) != sample[1]):
        raise SettingsError(
            f"the job's tokenizer, with {loader.vocab_size} ids, is not the trainer's, with "
            f"{size}: give both the same"
        )
