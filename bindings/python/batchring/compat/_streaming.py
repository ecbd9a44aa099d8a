"""Chunks of JSON Lines, tokenized when they are asked for."""

import os
from collections.abc import Iterable, Iterator
from typing import Any, SupportsIndex, TypeAlias

import torch
from torch.utils.data import Dataset

from .._errors import SettingsError
from .._settings import Path
from . import _checks
from ._chunks import Remainder, chunking
from ._core import cut
from ._files import IndexedFiles, OnError, absolute, announce

Item: TypeAlias = dict[str, torch.Tensor]

# About this many ids are read ahead while the dataset is iterated.
_IDS_AT_ONCE = 1 << 16


class StreamingDataset(Dataset):  # type: ignore[misc]
    """Each record's tokens in chunks of `block_size`, as `input_ids` and `attention_mask`.

    `tokenizer` is a transformers tokenizer, or a hub name, a folder or a `tokenizer.json`. The
    file is read once to count its chunks; no text and no ids are kept. `overlap` and `remainder`
    are as in `chunk_text`, but a short chunk is padded by default. `add_special_tokens` is as in
    the tokenizer's `encode`. `on_error="skip"` passes over bad records.
    """

    def __init__(
        self,
        path: Path,
        tokenizer: Any,
        block_size: int = 512,
        *,
        text_key: str = "text",
        overlap: int = 0,
        remainder: Remainder = "pad",
        add_special_tokens: bool = True,
        on_error: OnError = "fail",
        workers: int | None = None,
    ) -> None:
        self.block_size = _checks.whole("block_size", block_size, 1)
        settings, definition = _describe(tokenizer)
        chunks = {
            "job": settings | {"text_key": text_key, "on_error": on_error, "workers": workers},
            "folder": os.getcwd(),
            "tokenizer_json": definition,
            "add_special_tokens": bool(add_special_tokens),
            "chunking": chunking(self.block_size, overlap, remainder),
            "padded": remainder == "pad",
        }
        path = absolute("path", path, pattern=True)
        self._files = IndexedFiles({"path": path, "items": {"chunks": chunks}})
        announce(self._files.stats, {"bad_records": "these records cannot be read and are skipped"})

    def preview(self, count: int = 3) -> None:
        """Print the ids and the decoded text of the first items, without their padding."""
        shown = range(min(_checks.whole("count", count), len(self)))
        for index, item in enumerate(self.__getitems__(shown)):
            ids = item["input_ids"][item["attention_mask"] == 1].tolist()
            text = self._files.call("decode", {"ids": ids}).value()
            print(f"item {index}: {len(ids)} tokens\n  ids:  {ids}\n  text: {text}")

    def stats(self) -> dict[str, int]:
        """The documents and tokens that were read, and the tokens repeated, padded or dropped."""
        return dict(self._files.stats)

    def __len__(self) -> int:
        return self._files.count

    def __getitem__(self, index: SupportsIndex) -> Item:
        return self._read([index])[0]

    def __getitems__(self, indices: Iterable[SupportsIndex]) -> list[Item]:
        """A DataLoader asks for a whole batch through this."""
        if type(self).__getitem__ is not StreamingDataset.__getitem__:
            # A subclass that changes its items must see each one.
            return [self[index] for index in indices]
        return self._read(indices)

    def __iter__(self) -> Iterator[Item]:
        step = 1 + _IDS_AT_ONCE // self.block_size
        for start in range(0, len(self), step):
            yield from self.__getitems__(range(len(self))[start : start + step])

    def _read(self, indices: Iterable[SupportsIndex]) -> list[Item]:
        wanted = [_checks.index(index, self._files.count) for index in indices]
        ids, masks, sizes = self._files.call("chunks", {}, wanted).arrays()
        return [
            {"input_ids": torch.from_numpy(row), "attention_mask": torch.from_numpy(mask)}
            for row, mask in zip(cut(ids, sizes), cut(masks, sizes), strict=True)
        ]


def _describe(tokenizer: Any) -> tuple[dict[str, object], str | None]:
    """The job's settings for a tokenizer, and its `tokenizer.json` if it is an object."""
    if isinstance(tokenizer, (str, os.PathLike)):
        return {"tokenizer": tokenizer}, None
    backend = getattr(tokenizer, "backend_tokenizer", tokenizer)
    if not hasattr(backend, "to_str"):
        raise SettingsError(
            f"tokenizer is a {type(tokenizer).__name__}, which has no tokenizer.json: give a fast "
            "transformers tokenizer, a tokenizers.Tokenizer, a hub name or a folder"
        )
    pads = (getattr(tokenizer, name, None) for name in ("pad_token_id", "eos_token_id"))
    splits = getattr(tokenizer, "split_special_tokens", backend.encode_special_tokens)
    settings = {
        "tokenizer": type(tokenizer).__name__,
        "pad_id": next((pad for pad in pads if pad is not None), 0),
        "split_special_tokens": bool(splits),
    }
    return settings, backend.to_str()
