"""Whether a model keeps the documents of a packed row apart."""

from __future__ import annotations

import itertools
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeAlias

from . import _adapters, _guard
from ._batch import Batch
from ._errors import SettingsError
from ._loader import Loader
from ._logits import distances, evaluating, is_half, sample_logits

Inputs: TypeAlias = Callable[[Batch], Mapping[str, Any]]

_BATCHES_SEARCHED = 100
_ROWS_CHECKED = 4


@dataclass(frozen=True)
class Isolation:
    """What `check_isolation` found. It is true if the model trains as on each document alone.

    The figures are the largest change in a token's logits, as a share of their spread.
    """

    leak: float
    """The change when the tokens of the documents before it are replaced."""
    difference: float
    """The change when its document is run alone."""
    problem: str | None
    """What is wrong and what to change, if anything is."""

    def __bool__(self) -> bool:
        return self.problem is None

    def __str__(self) -> str:
        verdict = self.problem or "Packed documents are isolated."
        return f"{verdict} (leak {self.leak:.2g}, difference {self.difference:.2g})"


def check_isolation(model: Any, loader: Loader, inputs: Inputs | None = None) -> Isolation:
    """Run a packed batch, and its documents alone, through `model`. Warn if they disagree.

    `inputs` turns a batch into the model's keyword arguments as your training loop does; the
    default is `batch.for_transformers()`. The loader and the model are left as they were.
    """
    batch, documents = _find_packed_batch(loader)
    with evaluating(model), _guard.lifted():
        found = _examine(model, batch, documents, inputs or Batch.for_transformers)
    if not found:
        warnings.warn(str(found), RuntimeWarning, stacklevel=2)
    return found


def _find_packed_batch(loader: Loader) -> tuple[Batch, list[slice]]:
    """A batch, and for some of its flattened rows the last document that follows another."""
    state, is_moved = loader.state_dict(), loader._is_moved
    try:
        for batch in itertools.islice(loader, _BATCHES_SEARCHED):
            ids, boundaries = _adapters.tensors(batch, "check_isolation", "input_ids", "cu_seqlens")
            targets = _adapters.shifted_labels(batch, "check_isolation").flatten().cpu()
            # Padding is a segment too, and is told apart by having no targets.
            last_in_row = {
                start // ids.shape[1]: slice(start, end)
                for start, end in itertools.pairwise(boundaries.tolist())
                if start % ids.shape[1] and (targets[start:end] >= 0).any()
            }
            if last_in_row:
                return batch, list(last_in_row.values())[:_ROWS_CHECKED]
    finally:
        loader.load_state_dict(state)
        loader._is_moved = is_moved
    raise SettingsError(
        "none of this loader's next rows holds two documents, so there is nothing to check: "
        'use packing "best-fit" or "concat", and a seq_len above the length of most documents'
    )


def _examine(model: Any, batch: Batch, documents: list[slice], inputs: Inputs) -> Isolation:
    import torch

    [ids] = _adapters.tensors(batch, "check_isolation", "input_ids")
    replaced = ids.flatten().clone()
    for document in documents:
        before = slice(document.start - document.start % ids.shape[1], document.start)
        replaced[before] = (replaced[before] - 1).abs()
    other = batch._with_field("input_ids", replaced.view_as(ids))
    alone = torch.cat(
        [sample_logits(model, {"input_ids": ids.view(1, -1)[:, at]}) for at in documents]
    )

    def measure(inputs: Inputs) -> tuple[float, float]:
        runs = (sample_logits(model, inputs(variant)) for variant in (batch, other))
        packed, changed = (torch.cat([logits[at] for at in documents]) for logits in runs)
        return float(distances(changed, packed).max()), float(distances(packed, alone).max())

    # Replacing tokens keeps every shape, and so most of the rounding. Running a document alone
    # changes both, so `difference` gets more room than `leak`.
    most_leak, most_difference = (0.05, 0.25) if is_half(model) else (1e-3, 1e-2)

    def cures(inputs: Inputs) -> bool:
        try:
            leak, difference = measure(inputs)
        except (TypeError, SettingsError):
            return False
        return leak <= most_leak and difference <= most_difference

    leak, difference = measure(inputs)
    if leak <= most_leak and difference <= most_difference:
        return Isolation(leak, difference, None)
    fault = (
        "Packed documents leak: each sees those before it in its row."
        if leak > most_leak
        else "Packed documents do not give the logits that they give alone."
    )
    return Isolation(leak, difference, f"{fault} {_advice(inputs(batch), cures)}")


def _advice(passed: Mapping[str, Any], cures: Callable[[Inputs], bool]) -> str:
    """What to change in the call. Only a change that `cures` this model is advised."""
    if cures(Batch.for_transformers):
        suspects = {
            "position_ids are missing": passed.get("position_ids") is None,
            "an attention_mask takes the place of the boundaries and of any sliding window": (
                passed.get("attention_mask") is not None
            ),
            "use_cache is not False": passed.get("use_cache") is not False,
        }
        causes = "; ".join(cause for cause, applies in suspects.items() if applies)
        return "Call the model with **batch.for_transformers()" + (
            f". In your call, {causes}." if causes else "."
        )
    if cures(partial(Batch.for_transformers, flatten=True)):
        return "Call the model with **batch.for_transformers(flatten=True)."
    return (
        "This model does not keep to the boundaries that batch.for_transformers() gives it. "
        'Use packing="pad", which puts one document in a row, or give its attention '
        "batch.for_varlen(), batch.for_flex() or the dense_mask field. "
        "batchring.hf.prepare_model mends some of transformers' models."
    )
