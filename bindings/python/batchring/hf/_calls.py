"""What a prepared model does with a call that brings a batch. Other calls pass unchanged."""

from __future__ import annotations

from collections.abc import Callable, MutableMapping
from functools import partial, update_wrapper
from typing import Any, NamedTuple

import torch
from transformers import PreTrainedModel

from .. import _accelerate, _guard
from .._adapters import BY_TOKEN, IGNORED_LABEL, as_tensor, transformers_inputs, usual_labels
from .._attention import Segments, SharedTokens
from .._errors import SettingsError
from ._interface import call
from ._weighted_loss import targets_of, with_weighted_loss

_BOUNDARIES = ("position_ids", "cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k")
# A batch's fields that `for_transformers` leaves out.
_OTHER_FIELDS = (
    *("cu_seqlens", "shift_labels", "loss_mask", "attention_mask"),
    *("segment_ids", "source_ids", "document_ids", "dense_mask", "block_mask", "pairs"),
)


class Preparation(NamedTuple):
    """What is known of a model. Each of its watched parts has this as `_preparation`."""

    is_checked: bool = True
    flatten: bool = False
    is_step_one_batch: bool = False
    """Whether its loader's step is one batch on one rank, whose own targets are then the step's."""
    takes_boundaries: bool = True
    """If not, the model is called without them, as on any padded batch."""
    is_causal: bool = True
    shifts_labels: bool = True
    heeds_step_targets: bool = True
    """Whether all of its loss is divided by `num_items_in_batch`."""
    takes_weights: bool = True
    """Whether its loss is one that can be made again from its logits, with weights."""
    first_position: int = 0
    """The position that the model gives a text's first token. RoBERTa's is 2."""
    is_masked: bool = False
    """Whether its loader's objective is masked."""
    has_labels: bool = True
    """Whether its loader gives labels. If not, they are the caller's own."""


def check_objective(how: Preparation, is_masked: bool, opt_out: str = "check=False") -> None:
    """Raises unless the model can learn from the labels of such a loader."""
    if is_masked and how.is_causal:
        raise SettingsError(
            'objective="masked" is for encoders such as BERT, and this model sees no later tokens: '
            "leave objective out, or use a masked model"
        )
    if not is_masked and not how.is_causal:
        raise SettingsError(
            "this model sees later tokens, so it would read each next token off its input: make "
            f'the loader with objective="masked", or pass {opt_out} if you hide targets yourself'
        )


def watch_calls(part: Any, preparation: Preparation | None) -> None:
    if "_preparation" not in vars(part):
        # Not a hook, since some versions of PEFT call `forward` itself.
        part.forward = update_wrapper(partial(_watched, part, part.forward), part.forward)
    part._preparation = preparation


def with_shared_tokens(inputs: dict[str, Any], sources: Any) -> dict[str, Any]:
    """A batch's arguments, with which each token is computed at its place in `sources`."""
    is_kept = sources == torch.arange(len(sources), device=sources.device)
    shared = SharedTokens(is_kept.nonzero().flatten(), (is_kept.cumsum(0) - 1)[sources])
    kept = {name: inputs[name].flatten()[None, shared.kept] for name in BY_TOKEN if name in inputs}
    return inputs | kept | {"shared_tokens": shared}


def refuse_weights(wrapper: Any) -> None:
    """For a wrapper with a loss of its own, which might not pass `loss_mask` on."""
    wrapper.register_forward_pre_hook(_refuse_weights, with_kwargs=True)


def _refuse_weights(_: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> None:
    note = _guard.note_in(arguments, options)
    if options.get("labels") is not None and "loss_mask" in (note or options):
        _check_weights(Preparation(takes_weights=False), has_labels=True)


def _watched(part: Any, forward: Callable[..., Any], /, *arguments: Any, **options: Any) -> Any:
    how = part._preparation
    outer, is_inner = getattr(call, "segments", None), getattr(call, "is_running", False)
    if how is not None and not is_inner:
        note = _guard.note_in(arguments, options)
        if how.is_checked and note and note["has_labels"] and options.get("labels") is not None:
            check_objective(how, note["is_masked"])
        if options.get("cu_seq_lens_q") is None:
            options = _completed(how, note, options)
    if how is None or options.get("cu_seq_lens_q") is None:
        return forward(*arguments, **(options if outer is None else _unmasked(options)))

    if how.flatten and options.get("seq_idx") is None and not is_inner:
        raise SettingsError(
            "this model was prepared with flatten=True: "
            "call it with **batch.for_transformers(flatten=True)"
        )
    options, share, segments = dict(_unmasked(options)), None, None
    labels, positions = options.get("labels"), options.get("position_ids")
    has_labels = labels is not None and positions is not None and labels.shape == positions.shape
    if (weights := options.pop("loss_mask", None)) is not None:
        _check_weights(how, has_labels)
    has_router_loss = has_labels and _has_router_loss(part, options)
    if has_router_loss:
        # Only that loss gets the mask, as the inner model's call drops it again.
        options["attention_mask"] = _without_padding(labels, positions)
    if how.takes_boundaries:
        segments = Segments(options["cu_seq_lens_q"], options["max_length_q"], how.is_causal)
        segments.shared = options.get("shared_tokens")
        if how.first_position and positions is not None:
            # Each row begins a segment, so positions that are moved already stay where they are.
            options["position_ids"] = positions - positions[:, :1] + how.first_position
    else:
        options = _without_boundaries(how, options)
    is_mean = has_router_loss or not (how.heeds_step_targets and how.shifts_labels)
    if weights is not None:
        del options["labels"]
        divisor = options.pop("num_items_in_batch", None)
    elif has_labels and is_mean and options.get("num_items_in_batch") is not None:
        options["labels"], targets = _labels_for_mean(how, labels)
        share = targets / options.pop("num_items_in_batch")

    call.segments, call.is_running = segments, True
    try:
        output = forward(*arguments, **options)
    finally:
        call.segments, call.is_running = outer, is_inner
    if weights is not None:
        return with_weighted_loss(part, output, targets_of(labels, how.is_causal), weights, divisor)
    return output if share is None else _scaled(output, share)


def _check_weights(how: Preparation, has_labels: bool) -> None:
    if not has_labels:
        raise SettingsError(
            "the targets have weights, which the model cannot apply without labels: take loss_mask "
            "out of its arguments too, and multiply each token's loss by it"
        )
    if not how.takes_weights:
        raise SettingsError(
            "the targets have weights, and this model's loss is not the cross-entropy of its "
            "logits, so they cannot be applied: leave labels and loss_mask out "
            "of its arguments, and compute the loss with batch['loss_mask']"
        )


def _completed(
    how: Preparation, note: dict[str, Any] | None, options: dict[str, Any]
) -> dict[str, Any]:
    """The call with the boundaries, if it brings a batch or a packed batch's `input_ids`."""
    if _guard.is_whole_batch(options):
        return _from_whole_batch(how, note, options)
    if note is None:
        return options
    has_weights = "loss_mask" in note and options.get("labels") is not None
    if not (has_weights or (note["is_packed"] and how.is_checked)):
        return options
    if "lack" in note:
        raise SettingsError(note["lack"])
    # The caller chose these arguments, and so keeps the mean loss that they ask for.
    boundaries, longest = note["cu_seqlens"], note["longest"]
    values = note["position_ids"], boundaries, boundaries, longest, longest
    given = {name: value for name, value in options.items() if value is not None}
    given = {"loss_mask": note["loss_mask"]} | given if has_weights else given
    return dict(zip(_BOUNDARIES, values, strict=True)) | given | {"use_cache": False}


def _from_whole_batch(
    how: Preparation, note: dict[str, Any] | None, options: dict[str, Any]
) -> dict[str, Any]:
    """`model(**batch)` as `model(**batch.for_transformers())`."""
    if note and "lack" in note:
        raise SettingsError(note["lack"])
    if options.get("position_ids") is None:
        raise SettingsError("the model needs position_ids: add it to the loader's fields")
    ids, labels, positions = (as_tensor(options.get(name)) for name in BY_TOKEN)
    if "pairs" in options:
        labels, options = None, options | {"labels": None}
    if labels is not None and not (note and note["has_usual_labels"]):
        labels = usual_labels(labels)
    targets = options.get("num_items_in_batch")
    weights = _weights_in(note, options) if labels is not None else None
    if targets is None and labels is not None:
        targets = _step_targets(how, note, labels != IGNORED_LABEL if weights is None else weights)
    boundaries = as_tensor(options["cu_seqlens"])
    longest = note["longest"] if note else ids.shape[1]
    inputs = transformers_inputs(
        [ids, labels, positions], boundaries, longest, targets, how.flatten
    )
    inputs |= {} if weights is None else {"loss_mask": weights}
    others = (*_OTHER_FIELDS, *(note["carry"] if note else ()))
    return {name: it for name, it in options.items() if name not in others} | inputs


def _weights_in(note: dict[str, Any] | None, options: dict[str, Any]) -> Any:
    """A whole batch's `loss_mask`, if it has weights. Only the values of a copy can tell that."""
    mask = as_tensor(options.get("loss_mask"))
    if note and "loss_mask" not in note:
        return None
    if note:
        return note["loss_mask"] if mask is None else mask
    return mask if mask is not None and ((mask != 0) & (mask != 1)).any() else None


def _step_targets(how: Preparation, note: dict[str, Any] | None, weights: Any) -> Any:
    if note and note["has_trainer"]:
        return note["targets"]
    if note:
        return _accelerate.allow_for(note["targets"], note["step_batches"], note["ends_step"])
    if not how.is_step_one_batch:
        raise SettingsError(
            "these arrays do not say how many targets their step has, as they are copies or "
            "NumPy's: call model(**batch.to(model.device))"
        )
    total = weights.sum()
    return _accelerate.allow_for(total + (total == 0), 1, True)


def _unmasked(options: dict[str, Any]) -> dict[str, Any]:
    """With a padding mask or a cache, transformers would not look for the boundaries."""
    if getattr(options.get("attention_mask"), "ndim", 0) == 2:
        options = options | {"attention_mask": None}
    return options | {"use_cache": False} if options.get("use_cache") else options


def _without_boundaries(how: Preparation, options: dict[str, Any]) -> dict[str, Any]:
    """Drop the boundaries. Some models refuse even the harmless one before a row's padding."""
    numbers, labels = (options["position_ids"] == 0).cumsum(1), options.get("labels")
    # A row's second segment is its padding, unless it has targets.
    has_second = labels is not None and (labels[numbers == 2] != IGNORED_LABEL).any()
    if has_second or numbers.max() > 2:
        raise SettingsError(
            "this batch has several documents in a row, and the model cannot keep them apart: "
            'make every loader for it with packing="pad"'
        )
    kept = {name: value for name, value in options.items() if name not in _BOUNDARIES}
    return kept if how.is_causal else kept | {"attention_mask": (numbers == 1).long()}


def _has_router_loss(part: Any, options: dict[str, Any]) -> bool:
    """Whether the model adds a loss that balances its experts, which is a mean over the batch."""
    if (asked := options.get("output_router_logits")) is not None:
        return bool(asked)
    if not isinstance(part, PreTrainedModel):
        return False
    config = getattr(part.config, "text_config", part.config)
    return bool(getattr(config, "output_router_logits", False))


def _without_padding(labels: Any, positions: Any) -> Any:
    """A mask of the segments that have targets. It is never empty, so that its mean is a number."""
    numbers = (positions == 0).cumsum(1)
    targets = numbers.new_zeros(len(numbers), numbers.shape[1] + 1)
    mask = targets.scatter_add(1, numbers, (labels != IGNORED_LABEL).long()).gather(1, numbers)
    mask[0, 0] += mask.sum() == 0
    return mask.clamp(max=1)


def _labels_for_mean(how: Preparation, labels: Any) -> tuple[Any, Any]:
    """The labels for a model that takes a mean, and the number of targets in them."""
    targets = ((labels[:, 1:] if how.is_causal else labels) != IGNORED_LABEL).sum()
    if how.shifts_labels or not how.is_causal:
        labels = labels.clone()
    else:
        labels = torch.nn.functional.pad(labels[:, 1:], (0, 1), value=IGNORED_LABEL)
    # A mean over no targets is NaN. Filler gets one target, whose loss is then multiplied by 0.
    labels[0, -1] *= targets > 0
    return labels, targets


def loss_of(output: Any) -> Any:
    if isinstance(output, tuple):
        return output[0] if output[0].ndim == 0 else None
    return (
        output.get("loss") if isinstance(output, MutableMapping) else getattr(output, "loss", None)
    )


def _scaled(output: Any, share: Any) -> Any:
    if (loss := loss_of(output)) is None:
        return output
    loss = loss * share.to(loss.device)
    if isinstance(output, MutableMapping):
        output["loss"] = loss
    elif hasattr(output, "_replace"):
        output = output._replace(loss=loss)
    elif isinstance(output, tuple):
        output = loss, *output[1:]
    else:
        output.loss = loss
    return output
