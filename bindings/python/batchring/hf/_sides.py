"""A batch of pairs as TRL pads it, and the ways to run a model on it without the padding."""

from __future__ import annotations

import enum
import warnings
from typing import Any

import torch

from .._adapters import IGNORED_LABEL, shifted_labels, tensors, transformers_inputs, usual_labels
from .._batch import Batch
from .._errors import SettingsError
from ._calls import Preparation, with_shared_tokens
from ._prepare import can_share_tokens, prepare, trust


class Layout(enum.IntEnum):
    """How a model gets the sides, slowest first."""

    PADDED, PACKED, SHARED = range(3)


def choose_layout(model: Any, how: Preparation, may_share: bool) -> Layout:
    """Prepares the model, and returns the fastest layout that gives each side's own result."""
    if not how.is_checked:
        trust(model, how)
        return Layout.PACKED
    try:
        is_causal = prepare(model, True, how, "prepare_model=False").is_causal
    except SettingsError as refusal:
        return padded_since(str(refusal).partition(":")[0])
    if not is_causal:
        return padded_since("the model sees later tokens")
    is_shared = may_share and not how.flatten and can_share_tokens(model)
    return Layout.SHARED if is_shared else Layout.PACKED


def padded_since(cause: str) -> Layout:
    message = f"each side of a pair gets a padded row of its own, which is slow: {cause}"
    warnings.warn(message, RuntimeWarning, stacklevel=2)
    return Layout.PADDED


class Sides:
    """A row for each chosen side, and then one for each rejected side.

    A batch of filler gets a made-up pair, since every rank must run the model.
    """

    def __init__(self, batch: Batch, inputs: dict[str, Any], layout: Layout) -> None:
        """`inputs` are the batch's arguments for the model, on the same device."""
        self.batch, self.layout = batch, layout
        pairs, boundaries = (it.long() for it in tensors(batch, "pairs", "pairs", "cu_seqlens"))
        pairs = pairs[pairs[:, 0] >= 0]
        self.count, self.chosen = len(pairs), pairs[:, 0]
        targets = usual_labels(shifted_labels(batch, "pairs")).view_as(inputs["input_ids"])
        self.inputs, self.targets = inputs, targets

        segments = pairs.T.flatten()
        lengths = boundaries.diff()[segments] if self.count else pairs.new_full((2,), 2)
        columns = torch.arange(int(lengths.max()), device=lengths.device)
        self.is_real = columns < lengths[:, None]
        starts = boundaries[segments, None] + columns if self.count else 0
        self.places = starts * self.is_real.long()
        """Where each token lies in the flattened rows of `inputs`."""
        self.ids = inputs["input_ids"].flatten()[self.places]
        next_ids = targets.flatten()[self.places].masked_fill(~self.is_real, IGNORED_LABEL)
        self.is_target = next_ids.roll(1, 1) != IGNORED_LABEL
        self.is_target[:, 1:] |= not self.count
        if layout == Layout.SHARED:
            self._share(lengths, next_ids)

    def _share(self, lengths: Any, next_ids: Any) -> None:
        """Puts the sides in one row, without padding. A rejected side's first tokens are left to
        the chosen side, as long as they and their targets are the same."""
        is_real, positions = self.is_real, self.inputs["position_ids"].flatten()[self.places]
        by_token = [self.ids[is_real][None], None, positions[is_real][None]]
        boundaries = torch.nn.functional.pad(lengths.cumsum(0), (1, 0)).int()
        inputs = transformers_inputs(by_token, boundaries, is_real.shape[1], None, flatten=False)

        is_same = torch.eq(*self.ids.chunk(2)) & torch.eq(*next_ids.chunk(2))
        is_shared = (is_same & torch.logical_and(*is_real.chunk(2))).cumprod(1).bool()
        in_row = (is_real.flatten().cumsum(0) - 1).view_as(is_real)
        chosen, rejected = in_row.chunk(2)
        sources = torch.cat([chosen, torch.where(is_shared, chosen, rejected)])
        self.inputs = with_shared_tokens(inputs, sources[is_real])
        kept, places = self.inputs["shared_tokens"]
        self.targets, self.places = next_ids[is_real][None, kept], places[in_row]

    def padded(self, pad_id: int) -> dict[str, Any]:
        ids = self.ids.masked_fill(~self.is_real, pad_id)
        return {"input_ids": ids, "attention_mask": self.is_real.long()}

    def by_side(self, by_token: Any) -> Any:
        """What the model has given for each token of `inputs`, in the sides' rows."""
        return by_token.flatten()[self.places.to(by_token.device)]

    def carried(self, name: str) -> Any:
        values = self.batch[name]
        return (values[self.chosen] if self.count else values.new_zeros(1)).float()
