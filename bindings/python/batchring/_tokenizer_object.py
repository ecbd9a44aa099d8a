"""A transformers tokenizer as it is now, with its added tokens, in the form that the core takes."""

import json
import sys
from typing import Any, Protocol


class TransformersTokenizer(Protocol):
    @property
    def backend_tokenizer(self) -> Any: ...


def is_tokenizer(value: object) -> bool:
    """Whether `value` is a transformers tokenizer. transformers is not imported."""
    module = sys.modules.get("transformers.tokenization_utils_base")
    return module is not None and isinstance(value, module.PreTrainedTokenizerBase)


def to_files(tokenizer: Any) -> dict[str, Any]:
    """The files that the daemon would read from its folder. None of them is written."""
    kind = type(tokenizer).__name__
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise TypeError(f"a {kind} has no tokenizer.json: load it with the tokenizers backend")
    definition = json.loads(tokenizer.backend_tokenizer.to_str())
    # transformers leaves each call's options here, and the fingerprint must not follow them.
    definition |= {"truncation": None, "padding": None}
    config = {"bos_token": None, "eos_token": None, **tokenizer.special_tokens_map}
    config["chat_template"] = tokenizer.chat_template
    files = {"tokenizer.json": definition, "tokenizer_config.json": config}
    compact = json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).encode
    return {
        "name": f"{kind}({tokenizer.name_or_path})",
        "files": {name: compact(content) for name, content in files.items()},
    }
