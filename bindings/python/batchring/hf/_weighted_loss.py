"""A language model's loss in which each target has a weight. No transformers model has one."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from .._errors import SettingsError
from .._logits import logits_of


def targets_of(labels: Any, is_causal: bool) -> Any:
    """What the logits at each position predict. A batch's `loss_mask` goes with these."""
    return labels.roll(-1, 1) if is_causal else labels


def summed_loss(logits: Any, targets: Any, weights: Any = None, smoothing: float = 0.0) -> Any:
    logits, targets = logits.flatten(0, 1).float(), targets.flatten()
    losses = torch.nn.functional.cross_entropy(
        logits, targets.to(logits.device), reduction="none", label_smoothing=smoothing
    )
    return losses.sum() if weights is None else (losses * weights.flatten().to(losses)).sum()


def with_weighted_loss(part: Any, output: Any, targets: Any, weights: Any, divisor: Any) -> Any:
    """The `output` of a call without labels, with the loss in its usual place."""
    logits, total = logits_of(output), weights.sum()
    if logits.shape[:2] != targets.shape:
        raise SettingsError(
            f"the targets have weights, and {type(part).__name__} does not give one row of logits "
            "for each token to apply them to: train it without weights"
        )
    loss = summed_loss(logits, targets, weights)
    if (balance := getattr(output, "aux_loss", None)) is not None:
        # The loss that balances the experts is a mean, so it gets this batch's share of the step.
        config = part.config.get_text_config()
        loss = loss + config.router_aux_loss_coef * (balance * total.to(balance.device)).to(loss)
    if divisor is None:
        divisor = total + (total == 0)
    loss = loss / torch.as_tensor(divisor).to(loss.device)
    if isinstance(output, Mapping):
        return (
            type(output)(**{**output, "loss": loss})
            if _is_built(output)
            else {"loss": loss, **output}
        )
    if hasattr(output, "_replace"):
        return output._replace(loss=loss)
    if isinstance(output, tuple):
        return loss, *output
    output.loss = loss
    return output


def _is_built(output: Any) -> bool:
    """A `ModelOutput` keeps its loss first only if it is made with one."""
    return hasattr(output, "to_tuple")
