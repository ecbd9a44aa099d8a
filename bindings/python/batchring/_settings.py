"""Python's values as the JSON that the core checks, and the settings' types for editors."""

import json
import os
import sys
from collections.abc import Iterable, Iterator, KeysView, Mapping, Sequence, ValuesView
from typing import Any, Literal, TypeAlias, TypedDict

from ._dataset import Dataset
from ._errors import SettingsError, StateError
from ._tokenizer_object import (
    TiktokenEncoding,
    TransformersTokenizer,
    is_encoding,
    is_tokenizer,
    to_files,
)

Path: TypeAlias = str | os.PathLike[str]
Entry: TypeAlias = Path | Mapping[str, Any] | Dataset
Data: TypeAlias = Entry | Iterable[Entry]


class ReaderSettings(TypedDict, total=False):
    micro_batch_size: int
    global_batch_size: int | Sequence[Sequence[int]] | None
    global_batch_tokens: int | None
    rank: int | None
    world_size: int | None
    compare_ranks: bool
    balance: bool
    cp_rank: int | None
    cp_size: int | None
    tail: Literal["pad", "drop"]
    alignment: int | None
    max_segments: int | None
    fields: Sequence[str] | None
    mask_dtype: Any
    sliding_window: int | None
    ignore_index: int
    device: Any
    pin: bool | None
    expand_on: Literal["auto", "daemon-gpu", "trainer-gpu", "cpu"]
    slots: int | None
    ring_backing: Literal["auto", "memfd", "named"]
    timeout_s: float | None
    state: Mapping[str, object] | None
    replan: bool


class Settings(ReaderSettings, total=False):
    format: Literal[
        "auto", "jsonl", "json", "parquet", "arrow", "csv", "tsv", "tsv-quoted", "tsv-unquoted",
        "text", "lines", "paragraphs",
        "ids", "megatron", "uint16", "uint32",
    ]  # fmt: skip
    text_key: str | None
    messages_key: str | None
    prompt_key: str | None
    completion_key: str | None
    ignore_fields: Sequence[str] | None
    where: str | None
    template: str | Sequence[Mapping[str, str]] | Mapping[str, str] | None
    holdout: float | None
    holdout_by: str | None
    id_key: str | None
    exclude: Path | Iterable[int | Path] | None
    keep: str | float | None
    config: str | None
    split: str | None
    keep_duplicates: bool | None
    tokenizer: Path | TransformersTokenizer | TiktokenEncoding | None
    bos: str | int
    eos: str | int
    pad_id: int | None
    split_special_tokens: bool | None
    chat_template: Path | None
    train_on: Literal["assistant", "last", "all"]
    objective: Literal["next-token", "masked", "pairs"]
    mask_rate: float | None
    fim_rate: float | None
    fim_spm_rate: float | None
    fim_tokens: Sequence[str | int] | None
    carry: str | Sequence[str] | None
    loss_weight: str | float | None
    loss_per: Literal["token", "document"]
    seq_len: int
    packing: Literal["best-fit", "concat", "pad", "crop"]
    overflow: Literal["auto", "split", "truncate", "drop"]
    overlap: int
    shuffle: bool
    seed: int
    shuffle_tokens: int | None
    shuffle_files: int
    stream_version: int | None
    repeat: bool
    epoch_tokens: int | None
    max_passes: int | None
    max_tokens: int | None
    on_error: Literal["fail", "skip"]
    workers: int | None
    cache: Path | None
    cache_bytes: int | None


def encode(settings: Mapping[str, object]) -> bytes:
    members = []
    for name, value in settings.items():
        try:
            text = json.dumps(value, default=plain, allow_nan=False, ensure_ascii=False)
            members.append(f"{json.dumps(name)}:{text}".encode())
        except (TypeError, ValueError) as cause:
            raise SettingsError(f"{name}: {cause}") from None
    return b"{" + b",".join(members) + b"}"


def state_text(state: object) -> str:
    try:
        return json.dumps(state, default=plain)
    except (TypeError, ValueError, RecursionError) as cause:
        raise StateError(f"this is not a state that batchring saved: {cause}") from None


def plain(value: object) -> object:
    """The JSON form of the paths, numbers, collections, devices and types that callers pass."""
    if isinstance(value, (os.PathLike, bytes)):
        return os.fsdecode(value)
    # NumPy, torch and pandas all have this method.
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, (Iterator, Sequence, KeysView, ValuesView)):
        return list(value)
    if isinstance(value, (set, frozenset)):
        return sorted(value, key=str)
    if (torch := sys.modules.get("torch")) and isinstance(value, (torch.device, torch.dtype)):
        return str(value).removeprefix("torch.")
    if is_tokenizer(value) or is_encoding(value):
        return to_files(value)
    raise TypeError(f"a {type(value).__name__} cannot be used here; give a string, number or list")
