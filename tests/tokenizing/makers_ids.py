"""Prints the ids that Meta's and Mistral's own libraries give the texts on standard input."""

import json
import sys
from pathlib import Path

from llama_models.llama3.tokenizer import Tokenizer as Llama3
from llama_models.llama4.tokenizer import Tokenizer as Llama4
from mistral_common.tokens.tokenizers.tekken import Tekkenizer

texts, found = json.load(sys.stdin), []
for make, file in zip((Llama3, Llama4, Tekkenizer.from_file), sys.argv[1:], strict=True):
    tokenizer = make(Path(file))
    names = getattr(tokenizer, "special_tokens", None) or {
        tokenizer.id_to_piece(id): id for id in sorted(tokenizer.special_ids)
    }
    found.append([[tokenizer.encode(text, bos=True, eos=True) for text in texts], names])
json.dump(found, sys.stdout)
