"""The core's view of a batch, as NumPy arrays or torch tensors over the same memory."""

import ctypes
import struct
from collections.abc import Callable, Mapping
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from . import _native
from ._batch import Batch
from ._errors import SettingsError
from ._pinned import PinnedSlot

# The indices of a view's words. The batch's counts and the position after it come before them.
HANDLE, MEMORY, BOOKMARK, ARRAYS = (offset // 8 for offset in _native.CONSTANTS["view_offsets"])
STEP_WEIGHT = _native.CONSTANTS["step_weight_offset"] // 8


class View:
    """The buffer in which the core describes a batch: see bindings/c/src/python/batches.rs."""

    def __init__(self, form: Mapping[str, Any]) -> None:
        self.buffer = ctypes.create_string_buffer(_native.CONSTANTS["view_bytes"])
        self.words = memoryview(self.buffer).cast("B").cast("q")
        starts = list(accumulate((1 + array["ndim"] for array in form["arrays"]), initial=ARRAYS))
        # For each array, which word has its place, and which words have its shape.
        self.arrays = [(start, slice(start + 1, end)) for start, end in pairwise(starts)]
        layout = f"{STEP_WEIGHT}qd{starts[-1] - STEP_WEIGHT - 1}q"
        self.read = partial(struct.Struct(layout).unpack_from, self.buffer)


def import_torch(device: str) -> Any:
    try:
        import torch
    except ImportError as cause:
        raise SettingsError(
            f"device={device!r} gives torch tensors: install torch, or leave device out for NumPy"
        ) from cause
    return torch


def host_maker(form: Mapping[str, Any], view: View, torch: Any) -> Callable[[], Batch]:
    """Makes the batch that `view` describes, of NumPy arrays or with `torch` of tensors."""
    arrays = [
        (array["name"], *_host_type(array["dtype"], torch), *words)
        for array, words in zip(form["arrays"], view.arrays, strict=True)
    ]
    is_nested, read = "block_mask" in form["settings"]["fields"], view.read
    # Every array refers to one such buffer, whose finalizer releases the slot. The finalizer is
    # stored for each buffer as a native call: one written in Python would swallow a Ctrl-C.
    base = ctypes.c_ubyte * form["payload_bytes"]
    slot_type: Any = type("Slot", (base,), {"__slots__": ("__del__",)})
    slot_at, release, ndarray = slot_type.from_address, _native.release, np.ndarray
    settings, gpu = form["settings"], form["gpu"]

    def make() -> Batch:
        words = read()
        slot = slot_at(words[MEMORY])
        slot.__del__ = partial(release, words[HANDLE])
        made = {}
        for name, dtype, to_tensor, offset, shape in arrays:
            array = ndarray(words[shape], dtype, slot, words[offset])
            made[name] = to_tensor(array) if to_tensor else array
        batch = Batch(nested(made) if is_nested else made, words[:HANDLE], settings)
        if gpu is not None:
            batch._pinned = PinnedSlot(slot, words[HANDLE], gpu)
        return batch

    return make


def _host_type(name: str, torch: Any) -> tuple[Any, Callable[[Any], Any] | None]:
    """The NumPy type to view an array as, and what turns that into a tensor."""
    if name != "bfloat16":
        return np.dtype(name), torch and torch.from_numpy
    if not torch:
        raise SettingsError('NumPy has no bfloat16: set device="cpu", or another mask_dtype')
    return np.dtype(np.int16), lambda array: torch.from_numpy(array).view(torch.bfloat16)


def nested(arrays: dict[str, Any]) -> dict[str, Any]:
    """Gathers "block_mask.kv_indices" and its kin into one mapping."""
    fields: dict[str, Any] = {}
    for name, array in arrays.items():
        field, _, table = name.partition(".")
        if field == "block_mask":
            fields.setdefault(field, {})[table] = array
        else:
            fields[name] = array
    return fields
