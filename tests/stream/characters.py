"""A tokenizer with a token for each character, and texts in which no character occurs twice."""

import itertools
import json

import support

MARKERS = ["<fim_prefix>", "<fim_suffix>", "<fim_middle>"]
SPECIALS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *MARKERS]
PAD, UNKNOWN, CLS, SEP, MASK, PRE, SUF, MID = range(len(SPECIALS))
# The character with the code `OFFSET + id` has that id.
FIRST, VOCAB_SIZE, OFFSET = 200, 20_000, 0x4E00


def write_tokenizer(folder, vocab_size=VOCAB_SIZE):
    from tokenizers import Tokenizer, decoders, models, processors

    tokens = [*SPECIALS, *map(chr, range(128))]
    tokens += [chr(OFFSET + id) for id in range(len(tokens), vocab_size)]
    tokenizer = Tokenizer(models.BPE(dict(zip(tokens, itertools.count())), [], unk_token="[UNK]"))
    tokenizer.add_special_tokens(SPECIALS)
    tokenizer.decoder = decoders.Fuse()
    tokenizer.post_processor = processors.TemplateProcessing(
        "[CLS] $A [SEP]", special_tokens=[("[CLS]", CLS), ("[SEP]", SEP)]
    )
    folder.mkdir(exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    roles = {"pad": "[PAD]", "unk": "[UNK]", "eos": "[SEP]", "mask": "[MASK]"}
    config = {f"{role}_token": token for role, token in roles.items()}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder


def text_of(tokens):
    return "".join(chr(OFFSET + id) for id in tokens)


def write_texts(path, lengths, first=FIRST):
    """Returns each text's own tokens."""
    tokens = itertools.count(first)
    documents = [list(itertools.islice(tokens, length)) for length in lengths]
    assert next(tokens) <= VOCAB_SIZE
    support.write_jsonl(path, map(text_of, documents))
    return documents
