"""A small, made-up batch that shows whether a model keeps documents apart.

It is the same on every rank and for any data, and its short documents show a leak best.
"""

from __future__ import annotations

import itertools
import math
from typing import Any, NamedTuple

import torch

from .._adapters import IGNORED_LABEL, transformers_inputs
from .._logits import distances, is_half, logits_of, sample_logits
from ._calls import loss_of, with_shared_tokens
from ._weighted_loss import targets_of

# Every second document of the first two rows is measured. The last row shows the rounding.
_ROWS = [[3, 6, 2, 5, 4, 12], [5, 4, 7, 9, 2, 5], [11, 21]]
_WIDTH = 32

# Changes in a token's logits, as a share of their spread. Up to the first, a change is rounding.
# The others are more than another shape explains: in 32 bits with TF32, and in 16 bits.
_NEGLIGIBLE, _NOTICEABLE, _NOTICEABLE_IN_HALF = 1e-5, 0.05, 0.25


class Context(NamedTuple):
    """How much a token's logits change with the other tokens of its own document."""

    earlier: float
    later: float

    @classmethod
    def of(cls, model: Any, vocab_size: int) -> Context:
        ids = _random_ids(vocab_size, 5, 8)

        def logits(replaced: slice) -> Any:
            changed = ids.clone()
            changed[:, replaced] += 1
            found = sample_logits(model, {"input_ids": changed, "use_cache": False})
            return found.unflatten(0, ids.shape)

        plain = logits(slice(0))
        earlier = distances(logits(slice(-1))[:, -1], plain[:, -1])
        later = distances(logits(slice(1, None))[:, 0], plain[:, 0])
        return cls(float(earlier.median()), float(later.median()))

    def is_causal(self) -> bool:
        """One effect is held against the other, so the size of the weights does not matter."""
        return not self.later > _NEGLIGIBLE + self.earlier / 4


class Probe:
    """Runs each document alone, to compare packed runs with. The model must be in eval mode."""

    def __init__(self, model: Any, vocab_size: int) -> None:
        self.model, self.device = model, next(model.parameters()).device
        self.lengths = list(itertools.chain(*_ROWS))
        self.boundaries = [0, *itertools.accumulate(self.lengths)]
        documents = list(itertools.starmap(slice, itertools.pairwise(self.boundaries)))
        self.replaced, self.measured = documents[:-2:2], documents[1:-2:2]
        self.ids = self._choose_ids(vocab_size)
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

    def shifts_labels(self) -> bool | None:
        """Whether the model shifts its labels itself. None if it has no loss over tokens."""
        ids = self.ids[None, self.measured[0]].to(self.device)
        logits = logits_of(self.model(input_ids=ids, use_cache=False))
        if logits.shape[:2] != ids.shape or logits.shape[-1] <= ids.max():
            return None
        # A model that shifts never uses the first label. To any other, this one costs the most.
        labels = torch.full_like(ids, IGNORED_LABEL)
        labels[0, 0] = logits[0, 0].argmin()
        loss = loss_of(self.model(input_ids=ids, labels=labels, use_cache=False))
        return None if loss is None else not loss > math.log(logits.shape[-1]) / 2

    def heeds_step_targets(self, flatten: bool) -> bool:
        """Whether all of the loss is divided by `num_items_in_batch`."""
        return bool(loss_of(self.model(**self._one_document(2.0**50, flatten))).abs() < 1e-9)

    def takes_weights(self, flatten: bool, is_causal: bool) -> bool:
        """Whether weights of 2 double the model's own loss."""
        inputs = self._one_document(1, flatten)
        weights = 2.0 * (targets_of(inputs["labels"], is_causal) != IGNORED_LABEL)
        own, weighted = (loss_of(self.model(**inputs, **it)) for it in ({}, {"loss_mask": weights}))
        return bool((weighted - 2 * own).abs() <= (0.04 if is_half(self.model) else 2e-5) * own)

    def _choose_ids(self, vocab_size: int) -> Any:
        return _random_ids(vocab_size, self.boundaries[-1])

    def _one_document(self, targets: float, flatten: bool) -> dict[str, Any]:
        ids = self.ids[None, self.measured[0]].to(self.device)
        positions = torch.arange(ids.shape[1], device=self.device)[None]
        by_token = [ids, ids.masked_fill(positions == 0, IGNORED_LABEL), positions]
        boundaries = torch.tensor([0, ids.shape[1]], dtype=torch.int32, device=self.device)
        return transformers_inputs(by_token, boundaries, ids.shape[1], targets, flatten)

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


class SharingProbe(Probe):
    """Each measured document starts as the one before it does, and that token is computed once."""

    def _choose_ids(self, vocab_size: int) -> Any:
        self.sources = torch.arange(self.boundaries[-1])
        self.sources[[it.start for it in self.measured]] = torch.tensor(self.boundaries[:-3:2])
        self.replaced = [slice(it.start + 1, it.stop) for it in self.replaced]
        return super()._choose_ids(vocab_size)[self.sources]

    def _run(self, ids: Any, flatten: bool) -> list[Any]:
        inputs = with_shared_tokens(self._inputs(ids, flatten), self.sources.to(self.device))
        logits = sample_logits(self.model, inputs)[inputs["shared_tokens"].places.cpu()]
        return [logits[at] for at in self.measured]


def _random_ids(vocab_size: int, *shape: int) -> Any:
    # Special tokens lie at either end of a vocabulary.
    lowest, seeded = vocab_size // 4, torch.Generator().manual_seed(0)
    return torch.randint(lowest, 2 * lowest + 1, shape, generator=seeded)


def _changes(found: list[Any], expected: list[Any]) -> list[Any]:
    return list(map(distances, found, expected))


def _typical_peak(documents: list[Any]) -> float:
    return _median([changes.max() for changes in documents])


def _median(values: list[Any]) -> float:
    return float(torch.stack(values).median())
