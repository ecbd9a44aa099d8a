"""Choosing the attention with which a model keeps packed documents apart."""

from __future__ import annotations

import contextlib
import textwrap
from typing import Any, TypeVar

import torch
import transformers

from .._adapters import has_labels, packs_rows, step_batches
from .._errors import SettingsError
from .._loader import Loader
from .._logits import evaluating
from .._trainers import job_settings
from ._calls import Preparation, check_objective, refuse_weights, watch_calls
from ._interface import MASKED_EAGER, PACKED_EAGER, PACKED_SDPA
from ._probe import Context, Probe, SharingProbe
from ._strengthen import strengthened
from ._tensor_parallel import check_tensor_parallel

Model = TypeVar("Model")

# For each attention that a model may have, those to try, fastest first. Any other stays as it is.
_CANDIDATES = {
    "sdpa": [PACKED_SDPA, "sdpa", MASKED_EAGER],
    "eager": [PACKED_EAGER, "eager", MASKED_EAGER],
}
# What a model raises at arguments or a mask that it cannot take.
_REFUSALS = (AttributeError, LookupError, RuntimeError, TypeError, ValueError, AssertionError)
# Trained matrices have larger gains than this.
_FAINT_GAIN = 1 / 16
# A trained model's logits change by more than this with the tokens before them. Its weights are
# left alone, as larger ones could magnify its rounding.
_TRAINED_CONTEXT = 0.5


class Unchecked(SettingsError):
    """The model would not run, so nothing is known of its isolation."""


def prepare_model(
    model: Model, loader: Loader, *, flatten: bool = False, check: bool = True
) -> Model:
    """Make `model(**batch)` train as on each document alone, or raise `SettingsError`.

    A transformers model is switched in place to attention that computes only within documents, if
    it can take that, and is returned. Its weights, the loader and the random state are left as
    they were. `flatten` says how you call `for_transformers`. Without `check`, you vouch for the
    model: it is not run, and keeps its attention.
    """
    reader = loader._reader_settings
    is_step_one_batch = reader["world_size"] == step_batches(reader) == 1
    how = Preparation(check, flatten, is_step_one_batch)
    how = how._replace(is_masked=reader["is_masked"], has_labels=has_labels(reader["fields"]))
    check_positions(model, loader)
    if check:
        check_tensor_parallel(model, loader)
        prepare(model, packs_rows(reader), how, "check=False")
    else:
        trust(model, how)
    return model


def check_positions(model: Any, loader: Loader) -> None:
    """Masked pieces fill their rows, so a table of positions must be as long as those."""
    if loader._reader_settings["is_masked"] and (table := _position_table(model)) is not None:
        most = table.num_embeddings - _first_position(model)
        if job_settings(loader)["seq_len"] > most:
            raise SettingsError(
                f"{_name(model)} has positions for {most} tokens: give the loader seq_len={most}"
            )


def trust(model: Any, how: Preparation) -> None:
    """Lets the model take batches unchecked. What an earlier check found stays."""
    if how.is_masked:
        first = _first_position(model)
        how = how._replace(is_causal=False, shifts_labels=False, first_position=first)
    for part in _parts(model):
        watch_calls(part, getattr(part, "_preparation", None) or how)


def prepare(model: Any, is_packed: bool, how: Preparation, opt_out: str) -> Preparation:
    """Returns `how` with what the check found. `opt_out` is the caller's way to do without it."""
    before = [(part, getattr(part, "_preparation", None)) for part in _parts(model)]
    with evaluating(model), contextlib.ExitStack() as weights:
        try:
            context = _strengthen(model, weights)
            probe = Probe(model, _vocab_size(model))
        except (*_REFUSALS, StopIteration) as cause:
            raise Unchecked(
                f"could not check that {_name(model)} keeps packed documents apart, as it does "
                f"not run on input_ids ({cause}): load its weights and put it on its device "
                f"first, or pass {opt_out} if you know that it does"
            ) from cause
        how = how._replace(is_causal=context.is_causal(), first_position=_first_position(model))
        if how.is_masked:
            check_objective(how, is_masked=True)
        own = _get_attention(model)
        try:
            if attention := _choose_attention(probe, how):
                _set_attention(model, attention)
            elif is_packed or how.flatten:
                raise _refusal(probe, how)
            return _mend_loss(probe, how._replace(takes_boundaries=bool(attention)), opt_out)
        except BaseException:
            _set_attention(model, own)
            for part, preparation in before:
                watch_calls(part, preparation)
            raise


def can_share_tokens(model: Any) -> bool:
    """Whether a prepared model mixes tokens only in our attention, so that it can compute a token
    once for several segments."""
    if _get_attention(model) not in (PACKED_SDPA, PACKED_EAGER):
        return False
    with evaluating(model), contextlib.ExitStack() as weights, contextlib.suppress(*_REFUSALS):
        _strengthen(model, weights)
        return SharingProbe(model, _vocab_size(model)).fault(flatten=False) is None
    return False


def _strengthen(model: Any, weights: contextlib.ExitStack) -> Context:
    """Gives a model weights that show a fault, until `weights` is closed."""
    weights.enter_context(strengthened(model, below=_FAINT_GAIN))
    if (context := Context.of(model, _vocab_size(model))).earlier < _TRAINED_CONTEXT:
        weights.enter_context(strengthened(model, below=0.5))
        return Context.of(model, _vocab_size(model))
    return context


def _mend_loss(probe: Probe, how: Preparation, opt_out: str) -> Preparation:
    """Makes the model's loss a share of the step's, if it has a loss and that is not one."""
    _watch(probe.model, how)
    try:
        shifts_labels = probe.shifts_labels()
    except _REFUSALS:
        shifts_labels = None
    if shifts_labels is None:
        return how
    if how.has_labels:
        check_objective(how, how.is_masked, opt_out)
    if how.is_masked and shifts_labels:
        raise SettingsError(
            f"{_name(probe.model)} shifts its labels, and masked ones are in their places already: "
            "use the model's class for masked language modelling"
        )
    how = how._replace(shifts_labels=shifts_labels)
    mean = how._replace(heeds_step_targets=False)
    # The loss may also be that of a wrapper around the transformers model.
    for tried, wrappers in [(how, []), (mean, []), (mean, [probe.model])]:
        _watch(probe.model, tried, *wrappers)
        with contextlib.suppress(*_REFUSALS):
            if probe.heeds_step_targets(how.flatten):
                return _try_loss_weights(probe, tried, wrappers)
    raise SettingsError(
        f"the loss of {_name(probe.model)} cannot be made a share of the step's: pass {opt_out}, "
        "and divide the summed loss of its logits by num_items_in_batch yourself"
    )


def _try_loss_weights(probe: Probe, how: Preparation, wrappers: list[Any]) -> Preparation:
    """A model that cannot apply weights raises when it gets some, and so does its wrapper."""
    with contextlib.suppress(*_REFUSALS):
        if probe.takes_weights(how.flatten, how.is_causal):
            return how
    how = how._replace(takes_weights=False)
    _watch(probe.model, how, *wrappers)
    if "_preparation" not in vars(probe.model):
        refuse_weights(probe.model)
    return how


def _parts(model: Any) -> list[Any]:
    """The transformers models in `model`, since any of them may be called; or else `model`."""
    kind = transformers.PreTrainedModel
    found = [it for it in model.modules() if isinstance(it, kind) or "_preparation" in vars(it)]
    return found or [model]


def _watch(model: Any, how: Preparation, *wrappers: Any) -> None:
    for part in (*_parts(model), *wrappers):
        watch_calls(part, how)


def _choose_attention(probe: Probe, how: Preparation) -> str | None:
    """The first attention with which the model isolates documents. The model keeps its own."""
    own = _get_attention(probe.model)
    _watch(probe.model, how)
    try:
        for attention in _CANDIDATES.get(own, [own]):
            _set_attention(probe.model, attention)
            with contextlib.suppress(*_REFUSALS):
                if probe.fault(how.flatten) is None:
                    return attention
        return None
    finally:
        _set_attention(probe.model, own)


def _refusal(probe: Probe, how: Preparation) -> SettingsError:
    """The error for a model that leaks. Its advice has been tried on the model, or cannot fail."""
    flatten = how.flatten
    try:
        fault = probe.fault(flatten)
    except _REFUSALS as cause:
        fault = f"refuses a packed batch ({textwrap.shorten(str(cause), 200)})"
    if _choose_attention(probe, how._replace(flatten=not flatten)):
        cure = f"pass flatten={not flatten}, here and to for_transformers()"
    else:
        cure = (
            f'{"leave flatten out, and " if flatten else ""}make the loader with packing="pad", '
            "which puts one document in each row. alignment=64 then trims the padding"
        )
    model = f"{_name(probe.model)} on transformers {transformers.__version__}"
    return SettingsError(f"{model} {fault}: {cure}")


def inner_model(model: Any) -> Any:
    """The transformers model in such wrappers as PEFT's, or None."""
    found = (part for part in model.modules() if isinstance(part, transformers.PreTrainedModel))
    return next(found, None)


def _name(model: Any) -> str:
    return type(inner_model(model) or model).__name__


def _get_attention(model: Any) -> str:
    inner = inner_model(model)
    return str(inner.config.get_text_config()._attn_implementation) if inner else "its own"


def _set_attention(model: Any, attention: str) -> None:
    # `set_attn_implementation` passes over the very models that need a mask of ours.
    if attention != _get_attention(model):
        inner_model(model).config.get_text_config()._attn_implementation = attention


def _position_table(model: Any) -> Any:
    """The learned positions of BERT and its kin, or None."""
    tables = (getattr(part, "position_embeddings", None) for part in model.modules())
    return next((it for it in tables if isinstance(it, torch.nn.Embedding)), None)


def _first_position(model: Any) -> int:
    """A table with an entry for padding, such as RoBERTa's, counts from the next one."""
    padding: int | None = getattr(_position_table(model), "padding_idx", None)
    return 0 if padding is None else padding + 1


def _vocab_size(model: Any) -> int:
    if inner := inner_model(model):
        return int(inner.config.get_text_config().vocab_size)
    tables = [part for part in model.modules() if isinstance(part, torch.nn.Embedding)]
    return int(tables[0].num_embeddings)
