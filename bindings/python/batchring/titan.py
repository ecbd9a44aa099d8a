"""torchtitan's loader, for a job file.

config.dataloader = batchring.titan.DataLoader.Config(job="job.toml")
"""

from __future__ import annotations

import json
import sys
import traceback
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from ._batch import Batch
from ._errors import SettingsError
from ._jobs import JobFile, check_tokenizer, flat_row
from ._versions import require

require("batchring.titan", "torchtitan", "0.5", "0.6")

from torchtitan.components.data.loader import BaseDataLoader  # noqa: E402
from torchtitan.components.data.types import TokenizedTrainingMicrobatch  # noqa: E402
from torchtitan.components.validator import BaseValidator  # noqa: E402
from torchtitan.models.common.mtp import get_mtp_token_counts  # noqa: E402

__all__ = ["DataLoader"]


class DataLoader(BaseDataLoader):  # type: ignore[misc]
    """Gives each microbatch as rows of the model's context length, end to end."""

    @dataclass(kw_only=True, slots=True)
    class Config(BaseDataLoader.Config):  # type: ignore[misc]
        job: str
        """The path of a job file. Without a tokenizer of its own, it gets the trainer's."""
        settings: dict[str, Any] = field(default_factory=dict)
        """Settings over the file's, as for `Loader.from_job`."""
        repeat: bool | None = None
        """By default the job's, or else true. A validator reads one pass, whatever it sets here."""
        replan: bool = False
        """Whether a checkpoint may be of a job with other weights, sources or context length."""

    def __init__(
        self,
        config: Config,
        *,
        dp_world_size: int,
        dp_rank: int,
        tokenizer: Any,
        max_context_length: int,
        num_tokens_per_microbatch: int,
        **_: Any,
    ) -> None:
        self.config, self.max_num_documents = config, config.max_num_documents
        seq_len = min(max_context_length, num_tokens_per_microbatch)
        rows, rest = divmod(num_tokens_per_microbatch, seq_len)
        if rest:
            raise SettingsError(
                f"a microbatch of {num_tokens_per_microbatch} tokens is no whole number of rows: "
                f"make num_tokens_per_microbatch_per_dp_rank a multiple of {seq_len}"
            )
        job, path = JobFile(config.job, config.settings), getattr(tokenizer, "tokenizer_path", None)
        decided = job.for_flat_rows(seq_len, rows, dp_rank, dp_world_size)
        if _is_for_validator():
            self.loader = job.open_held_out(path, **decided)
        else:
            repeat = job.settings.get("repeat", True) if config.repeat is None else config.repeat
            self.loader = job.open(path, **decided, repeat=repeat)
        check_tokenizer(
            self.loader,
            tokenizer.get_vocab_size(),
            lambda text: tokenizer.encode(text, add_bos=False, add_eos=False),
        )

    def __iter__(self) -> Iterator[Any]:
        return map(self._microbatch, self.loader)

    def _microbatch(self, batch: Batch) -> Any:
        ids, labels, positions, is_padding = flat_row(batch)
        most = self.max_num_documents
        if most and (documents := int(((positions == 0) & ~is_padding).sum())) > most:
            raise SettingsError(
                f"a microbatch has {documents} documents, and max_num_documents is {most}: "
                "raise it, and resume"
            )
        targets, tokens = get_mtp_token_counts(
            target_mask=labels >= 0,
            positions=positions,
            padding_mask=is_padding,
            num_mtp_layers=self.config.num_mtp_layers,
        )
        return TokenizedTrainingMicrobatch(
            input=ids,
            labels=labels,
            positions=positions,
            padding_mask=is_padding,
            loss_token_counts=targets if self.config.num_mtp_layers else targets[0],
            routing_token_counts=tokens,
        )

    def state_dict(self) -> dict[str, Any]:
        """It is the same on every rank, and has one key, whatever the job has become."""
        return {"batchring": json.dumps(self.loader.state_dict())}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.loader.load_state_dict(json.loads(state_dict["batchring"]), replan=self.config.replan)

    def close(self) -> None:
        self.loader.close()


def _is_for_validator() -> bool:
    """A validator builds its loader just as the trainer does, so only the callers tell of it.

    One of the user's own must not get the training data either, so the class decides.
    """
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    # Looking at a frame's variables keeps them alive, so only methods are looked at.
    methods = (it for it in frames if it.f_code.co_varnames[:1] == ("self",))
    return any(isinstance(it.f_locals.get("self"), BaseValidator) for it in methods)
