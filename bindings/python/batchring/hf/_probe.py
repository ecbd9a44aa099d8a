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

# A change in the logits, as a share of their spread, that is always rounding.
_NEGLIGIBLE = 1e-5


class Probe:
    """Runs the documents alone at once, to hold later runs to. The model must be in eval mode."""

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

    def fault(self, flatten: bool) -> str | None:
        """What goes wrong when the model is given `for_transformers()`, if anything does."""
        packed = self._run(self.ids, flatten)
        leaks = _changes(self._run(self._replace(self.replaced), flatten), packed)
        # Later tokens cannot leak, but they regroup a mixture's experts, which changes rounding.
        rounding = _changes(self._run(self._replace([slice(-_WIDTH, None)]), flatten), packed)
        most_leak, most_difference = (0.05, 0.25) if is_half(self.model) else (1e-3, 1e-2)
        # A fault shows in every document, while rounding may send a few tokens to other experts.
        leak = _median([changes.max() for changes in leaks])
        if not leak <= min(_NEGLIGIBLE + 4 * float(torch.cat(rounding).max()), most_leak):
            return f"lets a packed document see those before it (leak {leak:.2g})"
        difference = _median([changes.median() for changes in _changes(packed, self.alone)])
        if not difference <= most_difference:
            return f"gives a packed document other logits than alone (difference {difference:.2g})"
        return None

    def heeds_step_targets(self) -> bool:
        """Whether the model divides its summed loss by `num_items_in_batch`."""
        ids = self.ids[None, self.measured[0]].to(self.device)
        inputs = {"input_ids": ids, "labels": ids, "use_cache": False}
        one, half = (self.model(**inputs, num_items_in_batch=count)["loss"] for count in (1, 2))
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


def _median(values: list[Any]) -> float:
    return float(torch.stack(values).median())
