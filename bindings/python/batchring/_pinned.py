"""A pinned batch's slot, which must not be filled again before a copy from it has run."""

import weakref
from typing import Any

from . import _native


class PinnedSlot:
    """It does not hold the slot. The batch's arrays do."""

    def __init__(self, memory: object, handle: int, gpu: int) -> None:
        self._memory, self._handle, self._gpu = weakref.ref(memory), handle, gpu

    def wait_for_copy_to(self, device: Any) -> bool:
        """Make the slot wait for the current stream. False if the copy must block instead."""
        import torch

        # The name keeps the handle valid.
        if (_memory := self._memory()) is None or not isinstance(device, (str, int, torch.device)):
            return True
        if (device := torch.device(device)).type != "cuda":
            return bool(device.type == "cpu")
        gpu = torch.cuda.current_device() if device.index is None else device.index
        # The reader's events cannot follow a stream of another card.
        if gpu == self._gpu:
            _native.note_use(self._handle, torch.cuda.current_stream(gpu).cuda_stream)
        return bool(gpu == self._gpu)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of a batch has no slot."""
        return type(None), ()
