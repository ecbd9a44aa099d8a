"""Shuffled, packed training batches from raw text, read in place from a loader daemon.

with batchring.Loader("data/*.jsonl", tokenizer="openai-community/gpt2",
                      seq_len=2048, micro_batch_size=8) as loader:
    for batch in loader:
        print(batch["input_ids"].shape)
"""

from . import _native
from ._batch import Batch
from ._errors import (
    DaemonLost,
    DataError,
    Error,
    GpuError,
    NetworkError,
    SettingsError,
    StateError,
    Timeout,
)
from ._isolation import Isolation, check_isolation
from ._loader import Loader
from ._tokenizer_object import save_tokenizer

__version__: str = _native.CONSTANTS["version"]
__all__ = [
    "Batch",
    "DaemonLost",
    "DataError",
    "Error",
    "GpuError",
    "Isolation",
    "Loader",
    "NetworkError",
    "SettingsError",
    "StateError",
    "Timeout",
    "check_isolation",
    "save_tokenizer",
]

# Tracebacks and pickles then use the public names.
for _name in __all__:
    globals()[_name].__module__ = __name__
