"""transformers, reading from Loaders."""

from ._trainer import Trainer

__all__ = ["Trainer"]
