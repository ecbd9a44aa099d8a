"""A tokenizer of transformers or tiktoken as it is now, in the form that the core takes."""

import base64
import json
import os
import sys
from pathlib import Path
from typing import Any, Protocol


class TransformersTokenizer(Protocol):
    @property
    def backend_tokenizer(self) -> Any: ...


class TiktokenEncoding(Protocol):
    @property
    def special_tokens_set(self) -> set[str]: ...


def is_encoding(value: object) -> bool:
    """Whether `value` is an `Encoding` of tiktoken, which is not imported."""
    module = sys.modules.get("tiktoken.core")
    return module is not None and isinstance(value, module.Encoding)


def is_tokenizer(value: object) -> bool:
    """Whether `value` is a transformers tokenizer. transformers is not imported."""
    module = sys.modules.get("transformers.tokenization_utils_base")
    return module is not None and isinstance(value, module.PreTrainedTokenizerBase)


def to_files(tokenizer: Any) -> dict[str, Any]:
    """The files that the daemon would read from its folder. None of them is written."""
    is_of_tiktoken = is_encoding(tokenizer)
    files = _of_tiktoken(tokenizer) if is_of_tiktoken else _of_transformers(tokenizer)
    name = tokenizer.name if is_of_tiktoken else tokenizer.name_or_path
    compact = json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).encode
    return {
        "name": f"{type(tokenizer).__name__}({name})",
        "files": {name: compact(content) for name, content in files.items()},
    }


def save_tokenizer(
    tokenizer: TransformersTokenizer | TiktokenEncoding, folder: str | os.PathLike[str]
) -> None:
    """Writes a tokenizer object to a new folder, which a job file, the commands and C can name."""
    files = to_files(tokenizer)["files"]
    # Another tokenizer's files would be read with these, or in place of them.
    Path(folder).mkdir(parents=True)
    for name, text in files.items():
        Path(folder, name).write_text(text, encoding="utf-8")


def _of_tiktoken(encoding: Any) -> dict[str, Any]:
    # tiktoken's manual builds one encoding from another with these attributes.
    ranks = sorted((rank, token) for token, rank in encoding._mergeable_ranks.items())
    sent = {
        "pat_str": encoding._pat_str,
        "ranks": "".join(f"{base64.b64encode(token).decode()} {rank}\n" for rank, token in ranks),
        "special_tokens": [(id, name) for name, id in encoding._special_tokens.items()],
    }
    return {"tiktoken.json": sent}


def _of_transformers(tokenizer: Any) -> dict[str, Any]:
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise TypeError(
            f"a {type(tokenizer).__name__} has no tokenizer.json: load it with the tokenizers "
            "backend, or give its tekken.json, tokenizer.model or tiktoken.Encoding"
        )
    definition = json.loads(tokenizer.backend_tokenizer.to_str())
    # transformers leaves each call's options here, and the fingerprint must not follow them.
    definition |= {"truncation": None, "padding": None}
    config = {"bos_token": None, "eos_token": None, **tokenizer.special_tokens_map}
    config["chat_template"] = tokenizer.chat_template
    return {"tokenizer.json": definition, "tokenizer_config.json": config}
