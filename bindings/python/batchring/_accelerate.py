"""What accelerate does to a loss, and to a step under DeepSpeed. It is never imported here."""

import sys
from typing import Any

from ._errors import SettingsError


def allow_for(targets: Any, step_batches: int | None, ends_step: bool) -> Any:
    """`num_items_in_batch` for a loss that goes to `accelerator.backward`, if there is one.

    `step_batches` is the number of this rank's batches in a step, if all steps have the same.
    """
    state = sys.modules.get("accelerate.state")
    gradients = state.GradientState._shared_state if state else None
    if not (state and gradients and sys.modules["torch"].is_grad_enabled()):
        return targets
    accumulated = gradients["plugin_kwargs"].get("num_steps", 1)
    if accumulated != 1 and step_batches is None:
        raise SettingsError(
            f"accelerate has gradient_accumulation_steps={accumulated}, and the loader's steps "
            "differ in their number of batches: set it to 1, and step on batch.ends_step"
        )
    if accumulated not in (1, step_batches):
        raise SettingsError(
            f"accelerate has gradient_accumulation_steps={accumulated}, and the loader has other "
            f"steps: make it with global_batch_size = micro_batch_size * world size * {accumulated}"
        )
    if state.AcceleratorState._shared_state.get("distributed_type") == "DEEPSPEED":
        # There `backward` itself steps the optimizer whenever this is true, as it is by default.
        gradients["sync_gradients"] = ends_step
    # `backward` divides the loss by this number.
    return targets if accumulated == 1 else targets / accumulated
