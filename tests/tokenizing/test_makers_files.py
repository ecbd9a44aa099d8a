"""A tokenizer as its maker ships it gives the ids of the maker's own library, or is refused."""

import base64
import io
import itertools
import json
import os
import random
import shutil
import sys
from pathlib import Path

import awkward_texts
import chats
import pytest
import sentencepiece
import support
import tiktoken
from support import write_jsonl
from tiktoken.load import data_gym_to_mergeable_bpe_ranks
from tiktoken_ext import openai_public
from trainers import overlays

import batchring
from batchring import SettingsError

# Their own needs would change what transformers imports in other tests.
MAKERS = ["llama-models==0.3.0", "mistral-common==1.13.1"]
MAKERS += ["pillow", "pycountry", "pydantic-extra-types"]
FILES = ["llama_models/llama3/tokenizer.model", "llama_models/llama4/tokenizer.model"]
FILES += ["mistral_common/data/tekken_240718.json"]
NANOCHAT = (
    r"'(?i:[sdmt]|ll|ve|re)|[^\r\n\p{L}\p{N}]?+\p{L}+|\p{N}{1,2}"
    r"| ?[^\s\p{L}\p{N}]++[\r\n]*|\s*[\r\n]|\s+(?!\S)|\s+"
)
TEXTS = [
    *awkward_texts.texts(),
    *(f"a{it * count}b{it * count}" for it in " .=\n" for count in range(1, 40)),
    *["  ▁a ▁ ", "a\n  ", "ｶﾞ Ａ\u0301 ①½", "a <s> b </s> c <unk> <0x41> [INST] <|eot_id|> d"],
]


@pytest.fixture(scope="module")
def makers():
    return overlays.install(MAKERS)


@pytest.fixture
def read(tmp_path):
    def documents(tokenizer, texts=TEXTS, **settings):
        data = write_jsonl(tmp_path / "data.jsonl", texts)
        return support.read_documents(data, tokenizer=tokenizer, **{"seq_len": 8192} | settings)

    return documents


def of_sentencepiece(file, texts=TEXTS):
    model = sentencepiece.SentencePieceProcessor(str(file))
    bos = [model.bos_id()] * (model.bos_id() >= 0)
    return [[*bos, *ids, model.eos_id()] for ids in model.encode(texts, num_threads=1) if ids]


def train(file, **options):
    model, lines = io.BytesIO(), "".join(TEXTS[::3]).splitlines()
    options = {"vocab_size": 700, "character_coverage": 0.98, "hard_vocab_limit": False} | options
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(lines), model_writer=model, num_threads=1, minloglevel=2, **options
    )
    file.write_bytes(model.getvalue())
    return file


def small_encoding(seed, pattern=NANOCHAT, **special_tokens):
    """Its tokens come in any order, so some can be made in several ways, and some in none."""
    rng = random.Random(seed)
    words = [bytes(it) for size in (2, 3, 4) for it in itertools.product(b"ab1 \n", repeat=size)]
    tokens = [*(bytes([byte]) for byte in range(256)), *rng.sample(words, 300)]
    ranks = {token: rank for rank, token in enumerate(tokens)}
    special_tokens = special_tokens or {"<|endoftext|>": 900}
    return tiktoken.Encoding(
        "small", pat_str=pattern, mergeable_ranks=ranks, special_tokens=special_tokens
    )


def write_ranks(file, ranks, end="\n"):
    lines = (f"{base64.b64encode(token).decode()} {rank}{end}" for token, rank in ranks.items())
    file.write_text("".join(lines), newline="")
    return file


def openai_encoding(name, ranks, monkeypatch):
    """Their own definition, with ranks that need no download."""
    monkeypatch.setattr(openai_public, "load_tiktoken_bpe", lambda *_, **__: ranks)
    return tiktoken.Encoding(**openai_public.ENCODING_CONSTRUCTORS[name]())


@pytest.mark.network
def test_llama_and_tekken(makers, read, tmp_path):
    files = [makers / file for file in FILES]
    source = tmp_path / "texts.json"
    source.write_text(json.dumps(TEXTS))
    with source.open() as stdin:
        script = Path(__file__).with_name("makers_ids.py")
        env = {"PYTHONPATH": f"{makers}:{os.environ['PYTHONPATH']}"}
        printed = support.run(sys.executable, script, *files, stdin=stdin, env=env).stdout
    for file, (expected, special) in zip(files, json.loads(printed), strict=True):
        folder = tmp_path / file.parent.name
        folder.mkdir()
        shutil.copy(file, folder / file.name.replace("_240718", ""))
        assert read(folder) == expected
        # One document spells them all, between an ordinary first and last token.
        [ids] = read(file, [f"a{''.join(special)}a"], split_special_tokens=False)
        assert ids[2:-2] == list(special.values())


@pytest.mark.network
@pytest.mark.parametrize("name", ["r50k_base", "cl100k_base"])
def test_openais_ranks_and_encodings(name, makers, read, tmp_path, monkeypatch):
    if name == "r50k_base":
        folder = support.hub_folder("openai-community/gpt2")
        ranks = data_gym_to_mergeable_bpe_ranks(f"{folder}/merges.txt", f"{folder}/vocab.json")
    else:
        # Llama 3 has these first.
        lines = map(str.split, (makers / FILES[0]).read_text().splitlines()[:100_256])
        ranks = {base64.b64decode(token): int(rank) for token, rank in lines}
    encoding = openai_encoding(name, ranks, monkeypatch)
    special = "a" + "".join(encoding.special_tokens_set) + "a"
    texts = [*TEXTS, special]
    expected = [[*encoding.encode(it, allowed_special="all"), encoding.eot_token] for it in texts]
    for tokenizer in (encoding, write_ranks(tmp_path / f"{name}.tiktoken", ranks, end="\r\n")):
        assert read(tokenizer, texts, split_special_tokens=False) == expected


@pytest.mark.parametrize("seed", range(4))
def test_any_ranks_and_pattern_merge_as_in_tiktoken(seed, read, monkeypatch):
    patterns = [NANOCHAT, openai_encoding("cl100k_base", {b"a": 0}, monkeypatch)._pat_str]
    encoding, rng = small_encoding(seed, [*patterns, r"[\s\S]+", r"\S+"][seed]), random.Random(seed)
    texts = ["a" + "".join(rng.choices("aabb11  \né", k=rng.randrange(400))) for _ in range(300)]
    assert read(encoding, texts) == [[*encoding.encode(text), 900] for text in texts]


def test_unknown_ranks_are_refused_with_a_cure_that_works(read, tmp_path):
    encoding = small_encoding(0, **{"<|bos|>": 556, "[EOS]": 560})
    write_ranks(tmp_path / "tiktoken.model", encoding._mergeable_ranks)
    with pytest.raises(SettingsError, match=r"tiktoken\.Encoding.*Kimi.*save_tokenizer"):
        read(tmp_path)
    batchring.save_tokenizer(encoding, tmp_path / "saved")
    with pytest.raises(SettingsError, match="set eos"):
        read(tmp_path / "saved")
    expected = [[*encoding.encode_ordinary(text), 560] for text in TEXTS]
    assert read(tmp_path / "saved", eos="[EOS]") == expected
    with pytest.raises(FileExistsError):
        batchring.save_tokenizer(encoding, tmp_path)


@pytest.mark.network
@pytest.mark.parametrize(
    "name", ["tokenizer.model.v1", "mistral_instruct_tokenizer_240323.model.v3"]
)
def test_mistrals_sentencepiece(name, makers, read):
    file, texts = makers / "mistral_common/data" / name, [*TEXTS, "[REFERENCE_DOC_1] a"]
    assert read(file, texts) == of_sentencepiece(file, texts)


@pytest.mark.network
def test_t5s_sentencepiece_on_a_text_whose_score_starts_again(read):
    from huggingface_hub import hf_hub_download

    file = hf_hub_download("google-t5/t5-small", "spiece.model")
    texts = [*TEXTS, "".join(TEXTS)]
    assert read(file, texts, seq_len=1 << 17, micro_batch_size=1) == of_sentencepiece(file, texts)


@pytest.mark.parametrize("kind", ["bpe", "unigram"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"byte_fallback": True, "split_digits": True, "bos_id": -1, "pad_id": 1},
        {"add_dummy_prefix": False, "user_defined_symbols": ["ﬁ", "▁▁", "er", "\n", "load"]},
        {"normalization_rule_name": "identity", "remove_extra_whitespaces": False},
        {"normalization_rule_name": "nfkc_cf", "treat_whitespace_as_suffix": True},
        {"split_by_whitespace": False, "control_symbols": ["The", "<mask>"], "eos_piece": "<end>"},
    ],
    ids=lambda options: "-".join(options),
)
def test_a_model_of_ones_own(kind, options, read, tmp_path):
    file = train(tmp_path / "tokenizer.model", model_type=kind, **options)
    assert read(tmp_path) == of_sentencepiece(file)


@pytest.mark.parametrize("kind", ["bpe", "unigram"])
def test_a_template_writes_a_marker_that_a_message_only_quotes(kind, tmp_path):
    options = {"user_defined_symbols": ["<start_of_turn>"], "byte_fallback": True}
    file = train(tmp_path / "own.model", model_type=kind, **options)
    model = sentencepiece.SentencePieceProcessor(str(file))
    template = (
        "{% for m in messages %}<start_of_turn>{{ m.role }}: {{ m.content }}</s>{% endfor %}"
        "{% if add_generation_prompt %}<start_of_turn>assistant:{% endif %}"
    )
    record = {"messages": chats.turns("Is <start_of_turn> a token?", "It is.")}
    data = chats.write(tmp_path / "chat.jsonl", [record])
    [(ids, mask)], _ = chats.read(data, tokenizer=file, chat_template=template)
    assert ids.count(model.piece_to_id("<start_of_turn>")) == 2
    trained = list(itertools.compress(ids, mask))
    assert (model.decode(trained), trained[-1]) == ("It is.", model.eos_id())
    flags = ["--tokenizer", file, "--chat-template", template, "--seq-len=128"]
    assert "Is <start_of_turn> a token?" in support.cli("preview", data, *flags).stdout


def test_the_config_beside_a_sentencepiece_model(read, tmp_path):
    file, config = train(tmp_path / "tokenizer.model"), tmp_path / "tokenizer_config.json"
    config.write_text('{"tokenizer_class": "LlamaTokenizer", "add_bos_token": false}')
    with pytest.raises(SettingsError, match=r"path of the model's file.*save_pretrained"):
        read(tmp_path)
    assert read(file) == [ids[1:] for ids in of_sentencepiece(file)]


def test_a_file_that_is_cut_off_or_of_another_kind_is_refused(read, tmp_path):
    whole, file = train(tmp_path / "whole.model").read_bytes(), tmp_path / "tokenizer.model"
    for length in random.Random(0).sample(range(3, len(whole)), 5):
        file.write_bytes(whole[:length])
        with pytest.raises(SettingsError, match="not a whole SentencePiece model"):
            read(file)
    with pytest.raises(SettingsError, match="words or characters"):
        read(train(file, model_type="char"))
    file.write_text("YQ== 0\nYg=")
    with pytest.raises(SettingsError, match="line 2 is not a token with its rank"):
        read(file)
    file.write_text("version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n")
    with pytest.raises(SettingsError, match="git lfs pull"):
        read(file)
