"""transformers and TRL, reading from Loaders.

model = batchring.hf.prepare_model(model, loader)

trainer = batchring.hf.Trainer(model=model, args=arguments, train_dataset=loader)
trainer.train()
"""

from typing import TYPE_CHECKING, Any

from .._versions import require

require("batchring.hf", "torch", "2.6", "3")
require("batchring.hf", "transformers", "4.57.6", "6")

from ._prepare import prepare_model  # noqa: E402

if TYPE_CHECKING:
    from ._pair_trainers import DPOTrainer as DPOTrainer
    from ._pair_trainers import RewardTrainer as RewardTrainer
    from ._sft_trainer import SFTTrainer as SFTTrainer
    from ._trainer import Trainer

# Without TRL's trainers, so that `import *` needs no TRL.
__all__ = ["Trainer", "prepare_model"]


def __getattr__(name: str) -> Any:
    """The trainers need more than `prepare_model` does, so each is imported when it is named."""
    if name not in ("Trainer", "SFTTrainer", "DPOTrainer", "RewardTrainer"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    user = f"{__name__}.{name}"
    require(user, "transformers", "5.6", "6")
    require(user, "accelerate", "1", "2")
    if name == "Trainer":
        from ._trainer import Trainer

        return Trainer
    if name != "SFTTrainer":
        require(user, "transformers", "5.27", "6")
        require(user, "trl", "1.20", "2")
        from . import _pair_trainers

        return getattr(_pair_trainers, name)
    require(user, "trl", "0.24", "2")
    from ._sft_trainer import SFTTrainer

    return SFTTrainer
