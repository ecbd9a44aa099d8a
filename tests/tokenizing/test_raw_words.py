"""WordPiece and Unigram, whose words are cut before the normalizer, against Python's `tokenizers`.

Most of the texts' characters are there to be joined with a neighbour, or to vanish.
"""

import io
import json
import random

import pytest
import support
from awkward_texts import PIECES, check, texts
from tokenizers import AddedToken, Tokenizer, models, normalizers, pre_tokenizers, trainers
from tokenizers.normalizers import BertNormalizer

MARKS = "\u0301\u0334\u0338\u0340\u200d\ufe0f\u1100\u1161\u0600\u0d4e\u06dd"
BLANKS = " \t\r\n\x0b\x0c\x01\x1f\xad\u3000\u200b\ufffd▁´¨"
OTHERS = [*"=<.,'_#Σİ一中\u4dc0\u4db5\u4e37豈", "...", "<unk>", "[UNK]", "</s>", "[SEP]"]
SPLIT_AND_MARKED = pre_tokenizers.Sequence(
    [pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace()]
)


def samples(seed, others=()):
    rng = random.Random(seed)
    pieces = [*PIECES, *MARKS, *BLANKS, *OTHERS, *map(chr, range(33, 127, 2 - seed % 2)), *others]

    def run():
        return rng.choice(pieces) * rng.choices([1, 2, 5, 70], [85, 9, 5, 1])[0]

    return ["a" + "".join(run() for _ in range(rng.randint(0, 150)))[seed:] for _ in range(200)]


@pytest.fixture(scope="module")
def pieces():
    """Some have no score of their own, so that many splits are equally likely."""
    rng, text = random.Random(0), "".join(samples(0)).replace(" ", "▁")
    starts = (rng.randrange(len(text)) for _ in range(4000))
    found = dict.fromkeys(["<unk>", *(text[at : at + rng.randint(1, 5)] for at in starts)])
    scores = [-rng.uniform(1, 14) for _ in range(5)]
    return [(piece, rng.choice(scores)) for piece in found if piece != "x"]


def saved(tokenizer):
    """A score may change in its last bit when it is read from a file."""
    text = tokenizer.to_str()
    return Tokenizer.from_str(text), json.loads(text)["model"]


@pytest.mark.parametrize(
    ("normalizer", "pre_tokenizer"),
    [
        (BertNormalizer(), pre_tokenizers.BertPreTokenizer()),
        (BertNormalizer(False, False, False, False), pre_tokenizers.BertPreTokenizer()),
        (BertNormalizer(lowercase=False, strip_accents=True), pre_tokenizers.WhitespaceSplit()),
        (normalizers.NFC(), pre_tokenizers.BertPreTokenizer()),
        (
            normalizers.Sequence([normalizers.NFKD(), normalizers.Lowercase()]),
            pre_tokenizers.Whitespace(),
        ),
        (normalizers.Replace(" ", ""), pre_tokenizers.BertPreTokenizer()),
    ],
)
def test_wordpiece(tmp_path, normalizer, pre_tokenizer):
    tokenizer = Tokenizer(models.WordPiece())
    tokenizer.normalizer, tokenizer.pre_tokenizer = normalizer, pre_tokenizer
    trainer = trainers.WordPieceTrainer(vocab_size=900, special_tokens=["[UNK]", "[SEP]"])
    tokenizer.train_from_iterator(samples(0), trainer)
    check(tmp_path, tokenizer, samples(1), "--split-special-tokens=false")


@pytest.mark.parametrize(
    ("normalizer", "pre_tokenizer", "added"),
    [
        (normalizers.NFKC(), SPLIT_AND_MARKED, []),
        (normalizers.NFKC(), SPLIT_AND_MARKED, [AddedToken("fine", normalized=True)]),
        (None, pre_tokenizers.Metaspace(split=False), []),
    ],
)
def test_unigram(tmp_path, pieces, normalizer, pre_tokenizer, added):
    tokenizer = Tokenizer(models.Unigram(pieces, 0))
    tokenizer.normalizer, tokenizer.pre_tokenizer = normalizer, pre_tokenizer
    tokenizer.add_tokens(added)
    tokenizer, model = saved(tokenizer)
    check(tmp_path, tokenizer, samples(1), model=model)


@pytest.mark.parametrize(
    "rule", ["41\t61 20 62", "20 301\t61", "600\t61", "D A\t61", "A\t61", "9\t", "301\t20"]
)
def test_a_rule_that_takes_a_blank_away(tmp_path, pieces, rule):
    import sentencepiece
    from sentencepiece.sentencepiece_model_pb2 import ModelProto

    file = io.BytesIO()
    (tmp_path / "rules.tsv").write_text(rule + "\n")
    sentencepiece.SentencePieceTrainer.train(
        **{"sentence_iterator": iter(["b c"]), "model_writer": file, "model_type": "char"},
        **{"normalization_rule_tsv": str(tmp_path / "rules.tsv"), "minloglevel": 2},
    )
    rules = ModelProto.FromString(file.getvalue()).normalizer_spec.precompiled_charsmap
    tokenizer = Tokenizer(models.Unigram(pieces, 0))
    tokenizer.normalizer, tokenizer.pre_tokenizer = normalizers.Precompiled(rules), SPLIT_AND_MARKED
    tokenizer, model = saved(tokenizer)
    check(tmp_path, tokenizer, samples(1, ["b \u0301c", "b\u0600 c"]), model=model)


def released(name):
    file = support.hub_folder(name) / "tokenizer.json"
    return Tokenizer.from_file(str(file)), json.loads(file.read_text())["model"]


@pytest.mark.network
@pytest.mark.parametrize(
    "name",
    [
        "google-bert/bert-base-multilingual-cased",
        "google-t5/t5-small",
        "answerdotai/ModernBERT-base",
    ],
)
def test_released_tokenizers(tmp_path, name):
    tokenizer, model = released(name)
    documents = texts() + samples(2, ["[unused1", "]", "|||EMAIL_ADDRESS|||", "|", "[MASK]"])
    check(tmp_path, tokenizer, documents, "--split-special-tokens=false", model=model)


@pytest.mark.network
@pytest.mark.parametrize("name", ["google-bert/bert-base-uncased", "google-t5/t5-small"])
def test_any_text_and_quoted_tokens_get_the_ids_of_the_whole_text(tmp_path, name):
    """A token that is looked for in normal text makes the stages run on whole texts."""
    rng, found = random.Random(3), []
    codes = [rng.randrange(rng.choice([0x800, 0xD800, 0x20000])) for _ in range(300)]
    documents = samples(0, [chr(it) for it in codes if not 0xD800 <= it < 0xE000])
    data = support.write_jsonl(tmp_path / "data.jsonl", [f"{it} z" for it in documents])
    tokenizer, model = released(name)
    for added in [], [AddedToken("nowhere", normalized=True)]:
        tokenizer.add_tokens(added)
        file = tmp_path / f"{len(added)}.json"
        file.write_text(json.dumps(json.loads(tokenizer.to_str()) | {"model": model}))
        eos = tokenizer.encode("").ids[-1]
        found.append(support.read_documents(data, tokenizer=file, eos=eos, seq_len=1 << 15))
    assert found[0] == found[1]
