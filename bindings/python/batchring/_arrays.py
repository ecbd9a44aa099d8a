"""The core's view of a batch, as NumPy arrays or torch tensors over the same memory."""

import ctypes
import struct
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np

from . import _native
from ._adapters import BLOCK_TOKENS
from ._batch import Batch
from ._errors import SettingsError

# The core's `View`, in words: the counts, the handle, the memory, the shape, and the arrays.
HANDLE, MEMORY, SHAPE, ARRAYS, _WORDS = (offset // 8 for offset in _native.VIEW_LAYOUT)
VIEW = struct.Struct(f"{_WORDS}q")


def import_torch(device: str) -> Any:
    try:
        import torch
    except ImportError as cause:
        raise SettingsError(
            f"device={device!r} gives torch tensors: install torch, or leave device out for NumPy"
        ) from cause
    return torch


def host_maker(form: Mapping[str, Any], torch: Any) -> Callable[[tuple[int, ...]], Batch]:
    """Makes batches of NumPy arrays, or with `torch` of tensors, that view a slot."""
    arrays = [
        (array["name"], *_host_type(array["dtype"], torch), shape_index(array), ARRAYS + index)
        for index, array in enumerate(form["arrays"])
    ]
    has_masks = any(array["ndim"] > 2 for array in form["arrays"])
    # Every array refers to one such buffer, whose finalizer releases the slot. The finalizer is
    # stored for each buffer as a native call: one written in Python would swallow a Ctrl-C.
    base = ctypes.c_ubyte * form["payload_bytes"]
    slot_type: Any = type("Slot", (base,), {"__slots__": ("__del__",)})
    slot_at, release, ndarray = slot_type.from_address, _native.release, np.ndarray

    def make(view: tuple[int, ...]) -> Batch:
        handle, address, rows, width, boundaries = view[HANDLE:ARRAYS]
        slot = slot_at(address)
        slot.__del__ = partial(release, handle)
        shapes = shapes_of(view) if has_masks else (boundaries, (rows, width))
        made = {}
        for name, dtype, to_tensor, shape, offset in arrays:
            array = ndarray(shapes[shape], dtype, slot, view[offset])
            made[name] = to_tensor(array) if to_tensor else array
        return Batch(nested(made) if has_masks else made, view[:HANDLE], form["settings"])

    return make


def _host_type(name: str, torch: Any) -> tuple[Any, Callable[[Any], Any] | None]:
    """The NumPy type to view an array as, and what turns that into a tensor."""
    if name != "bfloat16":
        return np.dtype(name), torch and torch.from_numpy
    if not torch:
        raise SettingsError('NumPy has no bfloat16: set device="cpu", or another mask_dtype')
    return np.dtype(np.int16), lambda array: torch.from_numpy(array).view(torch.bfloat16)


def shape_index(array: Mapping[str, Any]) -> int:
    return 4 if array["name"] == "dense_mask" else int(array["ndim"]) - 1


def shapes_of(view: tuple[int, ...]) -> tuple[Any, ...]:
    """The shapes of `cu_seqlens`, a field by token, block counts and indices, and a dense mask."""
    rows, width, boundaries = view[SHAPE:ARRAYS]
    blocks = -(-width // BLOCK_TOKENS)
    tables = (rows, 1, blocks), (rows, 1, blocks, blocks)
    return (boundaries,), (rows, width), *tables, (rows, 1, width, width)


def nested(arrays: dict[str, Any]) -> dict[str, Any]:
    """Gathers "block_mask.kv_indices" and its kin into one mapping."""
    fields: dict[str, Any] = {}
    for name, array in arrays.items():
        field, _, table = name.partition(".")
        if table:
            fields.setdefault(field, {})[table] = array
        else:
            fields[field] = array
    return fields
