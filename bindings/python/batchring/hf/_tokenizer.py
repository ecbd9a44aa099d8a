"""The tokenizer that a trainer saves with the model must be the one that the model trained on."""

from __future__ import annotations

from typing import Any

from .._errors import SettingsError
from .._loader import Loader
from .._tokenizer_object import is_tokenizer


def check_ids(processing_class: Any, loader: Loader) -> None:
    tokenizer = getattr(processing_class, "tokenizer", processing_class)
    if is_tokenizer(tokenizer) and (difference := _difference(tokenizer, loader)):
        cure = (
            "make the loader with tokenizer=processing_class"
            if loader._tokenizer["sample"]
            else "give as processing_class the tokenizer that the data was prepared with"
        )
        raise SettingsError(
            "processing_class is saved with the model, and is not the loader's tokenizer: "
            f"{difference}. So {cure}"
        )


def _difference(tokenizer: Any, loader: Loader) -> str | None:
    if size := loader.vocab_size:
        ids = tokenizer.get_vocab().values()
        # A token for padding is often added later, and is in no text.
        highest = max(it for it in ids if it < size or it != tokenizer.pad_token_id)
        if highest + 1 != size:
            return f"it has {highest + 1} ids, and the loader's has {size}"
    if sample := loader._tokenizer["sample"]:
        text, expected = sample
        options = {"add_special_tokens": False, "split_special_tokens": False, "verbose": False}
        if tokenizer.encode(text, **options) != expected:
            return (
                "they give other ids for the same text. AutoTokenizer drops rules of some models, "
                "which PreTrainedTokenizerFast.from_pretrained keeps"
            )
    return None


def adopt_template(processing_class: Any, loader: Loader) -> None:
    """Gives `processing_class` the chat templates that the loader renders with, if it has any."""
    usual, for_tools = loader._tokenizer["chat_template"], loader._tokenizer["tool_template"]
    if usual is None:
        return
    # A processor has a template of its own, beside its tokenizer's.
    for holder in (processing_class, getattr(processing_class, "tokenizer", None)):
        if holder is None or not hasattr(holder, "chat_template"):
            continue
        named = holder.chat_template if isinstance(holder.chat_template, dict) else {}
        others = {name: it for name, it in named.items() if name not in ("default", "tool_use")}
        others |= {"tool_use": for_tools} if for_tools else {}
        holder.chat_template = {"default": usual, **others} if others else usual
