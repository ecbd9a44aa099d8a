"""Choosing the attention with which a model keeps packed documents apart."""

from __future__ import annotations

import contextlib
import textwrap
import warnings
from typing import Any, TypeVar

import torch
import transformers

from .._errors import SettingsError
from .._isolation import evaluating
from .._loader import Loader
from .._trainers import job_settings
from ._interface import MASKED_EAGER, PACKED_EAGER, PACKED_SDPA, takes_boundaries, watch_calls
from ._probe import Probe

Model = TypeVar("Model")

# For each attention that a model may have, those to try, fastest first. Any other stays as it is.
_CANDIDATES = {
    "sdpa": [PACKED_SDPA, "sdpa", MASKED_EAGER],
    "eager": [PACKED_EAGER, "eager", MASKED_EAGER],
}
# What a model raises at arguments or a mask that it cannot take.
_REFUSALS = (AttributeError, LookupError, RuntimeError, TypeError, ValueError, AssertionError)


class Unchecked(SettingsError):
    """The model would not run, so nothing is known of its isolation."""


def prepare_model(model: Model, loader: Loader, *, flatten: bool = False) -> Model:
    """Make `model(**batch.for_transformers())` keep documents apart, or raise `SettingsError`.

    A transformers model is switched in place to attention that computes only within documents, if
    it can take that, and is returned. Its weights, the loader and the random state are left as
    they were. `flatten` says how you call `for_transformers`.
    """
    if not prepare(model, packs_rows(loader), flatten):
        warnings.warn(
            f"{_name(model)} ignores num_items_in_batch, so its loss is each batch's mean, and NaN "
            "for a batch of filler: compute the summed loss from its logits and divide that by "
            "num_items_in_batch, or use batchring.hf.Trainer, which does",
            RuntimeWarning,
            stacklevel=2,
        )
    return model


def packs_rows(loader: Loader) -> bool:
    return job_settings(loader)["packing"] not in ("pad", "crop")


def prepare(model: Any, is_packed: bool, flatten: bool) -> bool:
    """Returns false if the model has a loss that does not heed `num_items_in_batch`."""
    with evaluating(model):
        try:
            probe = Probe(model, _vocab_size(model))
        except _REFUSALS as cause:
            raise Unchecked(
                f"could not check that {_name(model)} keeps packed documents apart, as it does "
                f"not run on input_ids ({cause}): load its weights and put it on its device first"
            ) from cause
        took_boundaries = takes_boundaries(model)
        watch_calls(model, with_boundaries=True)
        if attention := _choose_attention(probe, flatten):
            _set_attention(model, attention)
        elif is_packed or flatten:
            refusal = _refusal(probe, flatten)
            watch_calls(model, took_boundaries)
            raise refusal
        else:
            watch_calls(model, with_boundaries=False)
        try:
            return probe.heeds_step_targets()
        except _REFUSALS:
            # It has no loss of its own, or says itself that it takes no such argument.
            return True


def _choose_attention(probe: Probe, flatten: bool) -> str | None:
    """The first attention with which the model isolates documents. The model keeps its own."""
    own = _get_attention(probe.model)
    try:
        for attention in _CANDIDATES.get(own, [own]):
            _set_attention(probe.model, attention)
            with contextlib.suppress(*_REFUSALS):
                if probe.fault(flatten) is None:
                    return attention
        return None
    finally:
        _set_attention(probe.model, own)


def _refusal(probe: Probe, flatten: bool) -> SettingsError:
    """The error for a model that leaks. Its advice has been tried on the model, or cannot fail."""
    try:
        fault = probe.fault(flatten)
    except _REFUSALS as cause:
        fault = f"refuses a packed batch ({textwrap.shorten(str(cause), 200)})"
    if _choose_attention(probe, not flatten):
        cure = f"pass flatten={not flatten}, here and to for_transformers()"
    else:
        cure = (
            f'{"leave flatten out, and " if flatten else ""}make the loader with packing="pad", '
            "which puts one document in each row. alignment=64 then trims the padding"
        )
    model = f"{_name(probe.model)} on transformers {transformers.__version__}"
    return SettingsError(f"{model} {fault}: {cure}")


def _inner(model: Any) -> Any:
    """The transformers model in such wrappers as PEFT's, or None."""
    found = (part for part in model.modules() if isinstance(part, transformers.PreTrainedModel))
    return next(found, None)


def _name(model: Any) -> str:
    return type(_inner(model) or model).__name__


def _get_attention(model: Any) -> str:
    inner = _inner(model)
    return str(inner.config.get_text_config()._attn_implementation) if inner else "its own"


def _set_attention(model: Any, attention: str) -> None:
    # `set_attn_implementation` passes over the very models that need a mask of ours.
    if attention != _get_attention(model):
        _inner(model).config.get_text_config()._attn_implementation = attention


def _vocab_size(model: Any) -> int:
    if inner := _inner(model):
        return int(inner.config.get_text_config().vocab_size)
    tables = [part for part in model.modules() if isinstance(part, torch.nn.Embedding)]
    return int(tables[0].num_embeddings)
