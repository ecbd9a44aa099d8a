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
from ._errors import GpuError, SettingsError

# The core's `View`, in words: the counts, the handle, the memory, the shape, and the arrays.
_HANDLE, _MEMORY, _SHAPE, _ARRAYS, _WORDS = (offset // 8 for offset in _native.VIEW_LAYOUT)
VIEW = struct.Struct(f"{_WORDS}q")

Maker = Callable[[tuple[int, ...]], Batch]


def import_torch(device: str) -> Any:
    try:
        import torch
    except ImportError as cause:
        raise SettingsError(
            f"device={device!r} gives torch tensors: install torch, or leave device out for NumPy"
        ) from cause
    return torch


def start_cuda(torch: Any, device: str) -> str:
    """The device with its number, once torch is ready to take tensors on it."""
    if not torch.cuda.is_available():
        raise GpuError(
            f'device={device!r}: torch finds no usable GPU. Use "cpu", or see `batchring doctor`'
        )
    torch.cuda.init()
    return f"cuda:{torch.cuda.current_device()}" if device == "cuda" else device


def host_maker(form: Mapping[str, Any], torch: Any) -> Maker:
    """Makes batches of NumPy arrays, or with `torch` of tensors, that view a slot."""
    arrays = [
        (array["name"], *_host_type(array["dtype"], torch), _shape_index(array), _ARRAYS + index)
        for index, array in enumerate(form["arrays"])
    ]
    has_masks = any(array["ndim"] > 2 for array in form["arrays"])
    # Every array refers to one such buffer, whose finalizer releases the slot. The finalizer is
    # stored for each buffer as a native call: one written in Python would swallow a Ctrl-C.
    base = ctypes.c_ubyte * form["payload_bytes"]
    slot_type: Any = type("Slot", (base,), {"__slots__": ("__del__",)})
    slot_at, release, ndarray = slot_type.from_address, _native.release, np.ndarray

    def make(view: tuple[int, ...]) -> Batch:
        handle, address, rows, width, boundaries = view[_HANDLE:_ARRAYS]
        slot = slot_at(address)
        slot.__del__ = partial(release, handle)
        shapes = _shapes(view) if has_masks else (boundaries, (rows, width))
        made = {}
        for name, dtype, to_tensor, shape, offset in arrays:
            array = ndarray(shapes[shape], dtype, slot, view[offset])
            made[name] = to_tensor(array) if to_tensor else array
        return Batch(_nested(made) if has_masks else made, view[:_HANDLE], form["settings"])

    return make


def device_maker(form: Mapping[str, Any], torch: Any, reader: ctypes.c_void_p) -> Maker:
    """Makes batches of CUDA tensors: views of a device slot, or tensors that the core fills."""
    names = [array["name"] for array in form["arrays"]]
    kinds = [(_shape_index(array), getattr(torch, array["dtype"])) for array in form["arrays"]]
    empty = partial(torch.empty, device=torch.device("cuda", form["gpu"]))
    default_stream = torch.cuda.default_stream(form["gpu"])
    addresses = ctypes.c_uint64 * len(names)

    def make(view: tuple[int, ...]) -> Batch:
        if view[_ARRAYS]:
            tensors = [torch.from_dlpack(_native.next_capsule(reader)) for _ in names]
        else:
            # If torch runs out of memory here, the batch is still the reader's next.
            shapes = _shapes(view)
            tensors = [empty(shapes[shape], dtype=dtype) for shape, dtype in kinds]
            # As a device slot does, these wait for the default stream as well as their own.
            for tensor in (
                tensors if torch.cuda.current_stream(form["gpu"]) != default_stream else ()
            ):
                tensor.record_stream(default_stream)
            # torch reuses freed memory only later on the same stream, so this may go at once.
            scratch = empty(view[_MEMORY], dtype=torch.uint8)
            places = addresses(*(tensor.data_ptr() for tensor in tensors))
            _native.check(_native.place(reader, places, len(names), scratch.data_ptr()))
        return Batch(
            _nested(dict(zip(names, tensors, strict=True))), view[:_HANDLE], form["settings"]
        )

    return make


def _host_type(name: str, torch: Any) -> tuple[Any, Callable[[Any], Any] | None]:
    """The NumPy type to view an array as, and what turns that into a tensor."""
    if name != "bfloat16":
        return np.dtype(name), torch and torch.from_numpy
    if not torch:
        raise SettingsError('NumPy has no bfloat16: set device="cpu", or another mask_dtype')
    return np.dtype(np.int16), lambda array: torch.from_numpy(array).view(torch.bfloat16)


def _shape_index(array: Mapping[str, Any]) -> int:
    return 4 if array["name"] == "dense_mask" else int(array["ndim"]) - 1


def _shapes(view: tuple[int, ...]) -> tuple[Any, ...]:
    """Of `cu_seqlens`, the fields by token, the block counts, their indices, and the dense mask."""
    rows, width, boundaries = view[_SHAPE:_ARRAYS]
    blocks = -(-width // BLOCK_TOKENS)
    tables = (rows, 1, blocks), (rows, 1, blocks, blocks)
    return (boundaries,), (rows, width), *tables, (rows, 1, width, width)


def _nested(arrays: dict[str, Any]) -> dict[str, Any]:
    """Gathers "block_mask.kv_indices" and its kin into one mapping."""
    fields: dict[str, Any] = {}
    for name, array in arrays.items():
        field, _, table = name.partition(".")
        if table:
            fields.setdefault(field, {})[table] = array
        else:
            fields[field] = array
    return fields
