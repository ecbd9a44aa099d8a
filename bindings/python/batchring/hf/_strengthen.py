"""New weights are small or zero, and so hide faults that training would bring out."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator
from typing import Any

import torch

_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
# A trained norm may scale by far less than a trained matrix does.
_VECTORS_ALLOWANCE = 32


@contextlib.contextmanager
def strengthened(model: Any, below: float) -> Iterator[None]:
    """For a while, gives a gain of about 1 to every matrix whose gain is `below` that.

    Vectors get the same if they are far smaller. Zeros are filled, and other values multiplied by a
    power of two. Both are undone exactly, so no copy of the model is needed.
    """
    seeded = torch.Generator().manual_seed(0)
    with contextlib.ExitStack() as undo:
        for weight in _weights(model):
            inputs = weight.shape[-1] if weight.ndim > 1 else 1
            norm = float(
                torch.linalg.vector_norm(
                    weight, dtype=torch.promote_types(weight.dtype, torch.float32)
                )
            )
            gain = norm * math.sqrt(inputs / weight.numel())
            if gain == 0 and not weight.any():
                undo.callback(weight.zero_)
                weight.copy_(
                    torch.randn(weight.shape, generator=seeded, device="cpu")
                    / (2 * math.sqrt(inputs))
                )
            elif 0 < gain < (below if weight.ndim > 1 else below / _VECTORS_ALLOWANCE):
                factor = 2.0 ** math.floor(-math.log2(gain))
                undo.callback(weight.mul_(factor).mul_, 1 / factor)
        yield


def _weights(model: Any) -> list[Any]:
    # FSDP may keep a gathered copy of changed weights for the first step.
    if any(
        hasattr(part, "reshard") or hasattr(part, "_fsdp_wrapped_module")
        for part in model.modules()
    ):
        return []
    return [
        weight.data
        for name, weight in model.named_parameters()
        # Other types are quantized or distributed, and `ds_id` marks a shard of DeepSpeed's.
        if type(weight) is torch.nn.Parameter and not hasattr(weight, "ds_id")
        if weight.dtype in _FLOATS and weight.numel() and not weight.is_meta
        # Biases and LoRA's updates are rightly small, and carry nothing between tokens.
        if not name.endswith("bias") and "lora_" not in name
    ]
