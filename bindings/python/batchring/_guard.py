"""Keeps batches from a transformers model that `prepare_model` has not seen.

A batch cannot tell what it is given to, so the model has to ask. Once a batch is read in a process
that has loaded transformers' models, each call of one looks at its arguments.
"""

from __future__ import annotations

import contextlib
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from ._errors import SettingsError

MODELS_MODULE = "transformers.modeling_utils"

_thread = threading.local()


def watch(ids: Any, describe: Callable[[], dict[str, Any]]) -> None:
    """Guards the models, and leaves a note on a batch's `input_ids` of what goes with them.

    The note holds only tensors and plain values, so that `torch.load` takes a saved batch.
    """
    base = getattr(sys.modules[MODELS_MODULE], "PreTrainedModel", None)
    if base and "__call__" not in vars(base):
        base.__call__ = _guarded(base)
    # A NumPy array takes no note, and no transformers model takes the array.
    if hasattr(ids, "__dict__") and "_batchring" not in ids.__dict__:
        ids._batchring = describe()


def note_in(arguments: tuple[Any, ...], options: Mapping[str, Any]) -> dict[str, Any] | None:
    """The note on a call's `input_ids`. `generate`, which brings a cache, has no use for one."""
    if options.get("cache") is not None or options.get("past_key_values") is not None:
        return None
    return getattr(arguments[0] if arguments else options.get("input_ids"), "_batchring", None)


def needs_care(note: Mapping[str, Any]) -> bool:
    """Whether a plain call with these `input_ids` would leak, or would lose the weights."""
    return note["is_packed"] or "loss_mask" in note


def is_whole_batch(options: Mapping[str, Any]) -> bool:
    """Whether these are the arguments of `model(**batch)`."""
    return options.get("cu_seqlens") is not None and options.get("input_ids") is not None


@contextlib.contextmanager
def lifted() -> Iterator[None]:
    """Lets this thread give batches to any model, in order to check it."""
    before, _thread.is_lifted = getattr(_thread, "is_lifted", False), True
    try:
        yield
    finally:
        _thread.is_lifted = before


def _guarded(base: Any) -> Callable[..., Any]:
    def call(model: Any, /, *arguments: Any, **options: Any) -> Any:
        is_prepared = getattr(model, "_preparation", None) is not None
        if not is_prepared and _is_at_risk(arguments, options):
            raise SettingsError(
                f"this {type(model).__name__} may let the documents of a row see each other, or "
                "weigh a step's batches wrongly: first call "
                "batchring.hf.prepare_model(model, loader)"
            )
        return super(base, model).__call__(*arguments, **options)

    return call


def _is_at_risk(arguments: tuple[Any, ...], options: Mapping[str, Any]) -> bool:
    note = note_in(arguments, options)
    # A copy of a tensor has no note, so the two usual calls are also known by their arguments.
    is_adapted = options.get("cu_seq_lens_q") is not None and options.get("use_cache") is False
    is_batch = is_adapted or is_whole_batch(options) or (note is not None and needs_care(note))
    return is_batch and not getattr(_thread, "is_lifted", False)
