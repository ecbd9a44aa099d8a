"""A GPU reader's batches as CUDA tensors, which are made several at a time.

Each batch gets new tensors. A caller may reshape one in place, or use it on a stream that only
torch's allocator is told of, so none is safe to hand out twice. src/client/ahead.rs says how far
ahead they are made.
"""

import contextlib
import ctypes
import sys
from collections import deque
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from . import _native
from ._arrays import ARRAYS, HANDLE, MEMORY, View, nested
from ._batch import Batch
from ._errors import GpuError


def start_cuda(torch: Any, device: str) -> str:
    """The device with its number, once torch is ready to take tensors on it."""
    if not torch.cuda.is_available():
        raise GpuError(
            f'device={device!r}: torch finds no usable GPU. Use "cpu", or see `batchring doctor`'
        )
    torch.cuda.init()
    return f"cuda:{torch.cuda.current_device()}" if device == "cuda" else device


def stream_getter(torch: Any, gpu: int) -> Callable[[], int]:
    """What gives the handle of this thread's current stream on `gpu`."""
    # Compiled graphs ask by this function, which builds no Stream. It is private, and may go.
    with contextlib.suppress(AttributeError, RuntimeError):
        torch._C._cuda_getCurrentRawStream(gpu)
        return partial(torch._C._cuda_getCurrentRawStream, gpu)
    return lambda: int(torch.cuda.current_stream(gpu).cuda_stream)


def stream_for_pinned(gpu: int) -> int:
    """The handle of the stream that will copy a pinned host reader's next batch to `gpu`."""
    torch = sys.modules.get("torch")
    if not (torch and torch.cuda.is_initialized()):
        return 0
    if torch.cuda.current_device() != gpu:
        raise GpuError(
            f"this loader was pinned for cuda:{gpu}, and cannot see copies to another GPU end: "
            "call torch.cuda.set_device before making it"
        )
    return int(torch.cuda.current_stream(gpu).cuda_stream)


class Ahead:
    """The batches that are made and not yet handed out, in step with the core's list of them."""

    def __init__(self, form: Mapping[str, Any], torch: Any, reader: ctypes.c_void_p) -> None:
        self._torch, self._reader = torch, reader
        self._gpu, self._settings = form["gpu"], form["settings"]
        self._names = [array["name"] for array in form["arrays"]]
        self._is_nested = "block_mask" in self._settings["fields"]
        self._view = View(form)
        self._kinds = [
            (shape, getattr(torch, array["dtype"]))
            for array, (_, shape) in zip(form["arrays"], self._view.arrays, strict=True)
        ]
        self._empty = partial(torch.empty, device=torch.device("cuda", self._gpu))
        self._addresses = (ctypes.c_uint64 * len(self._names))()
        # Each with the tensors that torch allocated for it, and the stream that it was made on.
        self._made: deque[tuple[Batch, list[Any], int, Any]] = deque()
        # Those that were made with them and are handed out. Freeing is faster together too.
        self._spent: list[object] = []

    def make(self, handle: int) -> bool:
        """Make the due batches on the current stream, which has `handle`. False if none was due."""
        self._spent.clear()
        torch, scratch, batch = self._torch, None, None
        earlier: tuple[tuple[int, ...], list[Any]] | None = None
        stream = torch.cuda.current_stream(self._gpu)
        # A batch that is made during an evaluation may be trained on.
        is_evaluating = torch.is_inference_mode_enabled()
        with torch.inference_mode(False) if is_evaluating else contextlib.nullcontext():
            while (status := _native.make_ahead(self._reader, self._view.buffer)) == _native.OK:
                view = self._view.read()
                if view[HANDLE] == 0:
                    self._made.clear()
                if view[ARRAYS]:
                    capsules = (_native.next_capsule(self._reader) for _ in self._names)
                    tensors, allocated = [torch.from_dlpack(it) for it in capsules], []
                else:
                    # torch reuses memory only later on the same stream, so all share one scratch.
                    if scratch is None or scratch.numel() < view[MEMORY]:
                        scratch = self._empty(view[MEMORY] * 9 // 8, dtype=torch.uint8)
                    # If torch runs out of memory here, the batch is still to come.
                    tensors = allocated = self._allocate(view, earlier)
                    self._fill(tensors, scratch, handle)
                    earlier = view, tensors
                arrays = dict(zip(self._names, tensors, strict=True))
                arrays = nested(arrays) if self._is_nested else arrays
                batch = Batch(arrays, view[:HANDLE], self._settings)
                self._made.append((batch, allocated, handle, stream))
        if status != _native.AGAIN:
            _native.check(status)
        return batch is not None

    def hand_out(self, handle: int) -> Batch:
        """The oldest batch, ready on the current stream, which has `handle`."""
        made = batch, allocated, made_on, earlier = self._made.popleft()
        # A device slot must go back at once, and a batch that was made alone may be large.
        if allocated and self._made:
            self._spent.append(made)
        if made_on != handle and allocated:
            stream = self._torch.cuda.current_stream(self._gpu)
            stream.wait_stream(earlier)
            for tensor in allocated:
                tensor.record_stream(stream)
        return batch

    def clear(self) -> None:
        self._made.clear()
        self._spent.clear()

    def _allocate(self, view: tuple[int, ...], earlier: Any) -> list[Any]:
        """`earlier` is the view and the tensors of a batch that nobody has had yet, or None."""
        if not earlier:
            return [self._empty(view[shape], dtype=dtype) for shape, dtype in self._kinds]
        # With no arguments to parse, `empty_like` takes half the time.
        (other, tensors), like = earlier, self._torch.empty_like
        return [
            like(tensor) if other[shape] == view[shape] else self._empty(view[shape], dtype=dtype)
            for tensor, (shape, dtype) in zip(tensors, self._kinds, strict=True)
        ]

    def _fill(self, tensors: list[Any], scratch: Any, handle: int) -> None:
        # As a device slot does, these wait for the default stream as well as their own.
        for tensor in tensors if handle else ():
            tensor.record_stream(self._torch.cuda.default_stream(self._gpu))
        self._addresses[:] = [tensor.data_ptr() for tensor in tensors]
        _native.check(
            _native.transfer(self._reader, self._addresses, len(tensors), scratch.data_ptr())
        )
