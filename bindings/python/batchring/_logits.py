"""Running a model for a check, and comparing the logits of two runs."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

# Whole logits can take gigabytes, and a leak shows in any sample of the vocabulary.
_LOGITS_KEPT = 512


@contextlib.contextmanager
def evaluating(model: Any) -> Iterator[None]:
    """Eval mode without gradients, after which the modes and the random state are as before."""
    import torch

    modes = [(module, module.training) for module in model.modules()]
    gpus = {parameter.device for parameter in model.parameters() if parameter.is_cuda}
    model.eval()
    try:
        with torch.no_grad(), torch.random.fork_rng(list(gpus)):
            yield
    finally:
        for module, was_training in modes:
            module.training = was_training


def is_half(model: Any) -> bool:
    """Whether the model computes in fewer than 32 bits."""
    import torch

    is_autocast = torch.is_autocast_enabled(next(model.parameters()).device.type)
    return is_autocast or any(parameter.element_size() < 4 for parameter in model.parameters())


def sample_logits(model: Any, inputs: Mapping[str, Any]) -> Any:
    """A sample of each token's logits, over the flattened rows."""
    device = next(model.parameters()).device
    moved = {name: it.to(device) if hasattr(it, "to") else it for name, it in inputs.items()}
    moved = {name: it for name, it in moved.items() if name not in ("labels", "loss_mask")}
    logits = logits_of(model(**moved))
    sample = logits[..., :: max(logits.shape[-1] // _LOGITS_KEPT, 1)]
    return sample.flatten(0, -2).float().cpu().clone()


def logits_of(output: Any) -> Any:
    """A model's logits, or the last hidden states of one that has no head."""
    if isinstance(output, Mapping):
        return output["logits"] if "logits" in output else output["last_hidden_state"]
    return output[0] if isinstance(output, tuple) else getattr(output, "logits", output)


def distances(found: Any, expected: Any) -> Any:
    """The change in each token's logits, as a share of their spread."""
    spread = expected.std(dim=1).clamp(min=1e-12)
    return (found - expected).square().mean(dim=1).sqrt() / spread
