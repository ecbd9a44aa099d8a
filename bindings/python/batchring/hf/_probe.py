"""A small, made-up batch that shows whether a model keeps documents apart.

It is the same on every rank and for any data, and its short documents show a leak best.
"""

from __future__ import annotations

import itertools
from typing import Any

import torch

from .._adapters import IGNORED_LABEL, transformers_inputs
from .._isolation import distances, is_half, sample_logits

# Every second document of the first two rows is measured. The last row shows the rounding.
_ROWS = [[3, 6, 2, 5, 4, 12], [5, 4, 7, 9, 2, 5], [11, 21]]
_WIDTH = 32

# Changes in a token's logits, as a share of their spread. Up to the first, a change is rounding.
# The others are more than another shape explains: in 32 bits with TF32, and in 16 bits.
_NEGLIGIBLE, _NOTICEABLE, _NOTICEABLE_IN_HALF = 1e-5, 0.05, 0.25


class Probe:
    """Runs each document alone, to compare packed runs with. The model must be in eval mode."""

    def __init__(self, model: Any, vocab_size: int) -> None:
        self.model, self.device = model, next(model.parameters()).device
        self.lengths = list(itertools.chain(*_ROWS))
        self.boundaries = [0, *itertools.accumulate(self.lengths)]
        documents = list(itertools.starmap(slice, itertools.pairwise(self.boundaries)))
        self.replaced, self.measured = documents[:-2:2], documents[1:-2:2]
        # Special tokens lie at either end of a vocabulary.
        lowest, seeded = vocab_size // 4, torch.Generator().manual_seed(0)
        self.ids = torch.randint(lowest, 2 * lowest + 1, self.boundaries[-1:], generator=seeded)
        self.alone = [
            sample_logits(model, {"input_ids": self.ids[None, at], "use_cache": False})
            for at in self.measured
        ]
        if not torch.cat(self.alone).isfinite().all():
            raise ValueError("its logits are not finite")

    def fault(self, flatten: bool) -> str | None:
        """What goes wrong when the model is given `for_transformers()`, if anything does."""
        packed = self._run(self.ids, flatten)
        leaks = _changes(self._run(self._replace(self.replaced), flatten), packed)
        # Later tokens cannot leak, but they regroup a mixture's experts, which changes rounding.
        rounding = _changes(self._run(self._replace([slice(-_WIDTH, None)]), flatten), packed)
        # Rounding may send one token to other experts, which must not hide a leak in all documents.
        worst_rounding = min(4 * float(torch.cat(rounding).max()), _NOTICEABLE)
        leak = _typical_peak(leaks)
        if not leak <= _NEGLIGIBLE + max(worst_rounding, 3 * _typical_peak(rounding)):
            return f"lets a packed document see those before it (leak {leak:.2g})"
        difference = _median([changes.median() for changes in _changes(packed, self.alone)])
        if not difference <= (_NOTICEABLE_IN_HALF if is_half(self.model) else _NOTICEABLE):
            return f"gives a packed document other logits than alone (difference {difference:.2g})"
        return None

    def heeds_step_targets(self) -> bool:
        """Whether the model divides its summed loss by `num_items_in_batch`."""
        ids = self.ids[None, self.measured[0]].to(self.device)
        inputs = {"input_ids": ids, "labels": ids, "use_cache": False}
        one, half = (self.model(**inputs, num_items_in_batch=count).loss for count in (1, 2))
        return bool(half < 0.75 * one)

    def _replace(self, parts: list[slice]) -> Any:
        ids = self.ids.clone()
        for at in parts:
            ids[at] += 1
        return ids

    def _run(self, ids: Any, flatten: bool) -> list[Any]:
        logits = sample_logits(self.model, self._inputs(ids, flatten))
        return [logits[at] for at in self.measured]

    def _inputs(self, ids: Any, flatten: bool) -> dict[str, Any]:
        positions = torch.cat([torch.arange(length) for length in self.lengths])
        fields = ids, ids.masked_fill(positions == 0, IGNORED_LABEL), positions
        by_token = [field.view(-1, _WIDTH).to(self.device) for field in fields]
        boundaries = torch.tensor(self.boundaries, dtype=torch.int32, device=self.device)
        return transformers_inputs(by_token, boundaries, max(self.lengths), 1, flatten)


def _changes(found: list[Any], expected: list[Any]) -> list[Any]:
    return list(map(distances, found, expected))


def _typical_peak(documents: list[Any]) -> float:
    return _median([changes.max() for changes in documents])


def _median(values: list[Any]) -> float:
    return float(torch.stack(values).median())
