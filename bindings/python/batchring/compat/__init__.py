"""Older dataset interfaces under their own names, run by batchring's core in this process.

Code written for Hetu's data utilities, GPT-1's token-id datasets or JoeyLLM's streaming dataset
changes its import and gets the same results. This package needs torch. docs/internals/compat.md
lists each difference from the originals.
"""

from ._bucket import Bucket
from ._chunks import chunk_text
from ._data_loader import build_data_loader
from ._global_batch import (
    build_fake_batch_and_len,
    get_input_and_label_buckets,
    get_sorted_batch_and_len,
    plan_packing,
)
from ._hetu_dataset import HetuJsonDataset
from ._streaming import StreamingDataset
from ._token_ids import TokenIDDataset, TokenIDSubset

__all__ = [
    "Bucket",
    "HetuJsonDataset",
    "StreamingDataset",
    "TokenIDDataset",
    "TokenIDSubset",
    "build_data_loader",
    "build_fake_batch_and_len",
    "chunk_text",
    "get_input_and_label_buckets",
    "get_sorted_batch_and_len",
    "plan_packing",
]

# Tracebacks and pickles then use the public names.
for _name in __all__:
    globals()[_name].__module__ = __name__
