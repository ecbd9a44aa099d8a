"""Ids equal those of Python's `tokenizers`, with EOS once a document."""

import json
import re
import shutil

import pytest
import support
from awkward_texts import texts
from support import hub_folder, read_documents, write_jsonl
from tokenizers import Tokenizer

from batchring import SettingsError

GPT2, SMOL = "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"
BERT, ROBERTA = "google-bert/bert-base-uncased", "FacebookAI/roberta-base"
T5, XLMR = "google-t5/t5-small", "FacebookAI/xlm-roberta-base"


@pytest.fixture
def data(tmp_path):
    return write_jsonl(tmp_path / "data.jsonl", texts())


def expected(tokenizer, texts, eos):
    """The tokenizer's own special tokens, then EOS unless it is there; no empty documents."""
    kept = [text for text in texts if tokenizer.encode(text, add_special_tokens=False).ids]
    encoded = [tokenizer.encode(text).ids for text in kept]
    return [ids if ids[-1] == eos else [*ids, eos] for ids in encoded]


def load(name):
    return Tokenizer.from_file(str(hub_folder(name) / "tokenizer.json"))


def copy_of(name, folder, *files):
    folder.mkdir(exist_ok=True)
    for file in files:
        shutil.copyfile(hub_folder(name) / file, folder / file)
    return folder


@pytest.mark.network
@pytest.mark.parametrize(
    ("name", "ending", "settings"),
    [
        (GPT2, "<|endoftext|>", {}),
        (SMOL, "<|im_end|>", {}),
        (ROBERTA, "</s>", {}),
        (BERT, "[SEP]", {"eos": "[SEP]"}),
        (T5, "</s>", {}),
        (XLMR, "</s>", {}),
    ],
)
def test_ids_equal_the_reference(data, name, ending, settings):
    tokenizer = load(name)
    job = {"data": data, "tokenizer": name, "seq_len": 8192, "micro_batch_size": 4, **settings}
    with support.open_loader(job, packing="pad", shuffle=False) as loader:
        found = [row[0] for batch in loader for row in support.rows_of(batch)]
        assert loader.vocab_size == tokenizer.get_vocab_size()
    assert found == expected(tokenizer, texts(), tokenizer.token_to_id(ending))


@pytest.mark.network
def test_a_folder_a_file_and_the_older_pair_agree(tmp_path, data):
    pair = copy_of(GPT2, tmp_path / "pair", "vocab.json", "merges.txt")
    merges = pair / "merges.txt"
    merges.write_bytes(merges.read_bytes().rstrip().replace(b"\n", b"\r\n"))
    wanted = expected(load(GPT2), texts(), 50256)
    for tokenizer in [hub_folder(GPT2), hub_folder(GPT2) / "tokenizer.json", pair, merges]:
        assert read_documents(data, tokenizer=tokenizer, seq_len=8192) == wanted


@pytest.mark.network
@pytest.mark.parametrize(("name", "eos"), [(GPT2, 50256), (BERT, 102)])
def test_truncation_and_padding_in_the_file_never_apply(tmp_path, data, name, eos):
    tokenizer = load(name)
    wanted = expected(tokenizer, texts(), eos)
    tokenizer.enable_truncation(8)
    tokenizer.enable_padding(length=64)
    tokenizer.save(str(tmp_path / "cutting.json"))
    assert (
        read_documents(data, tokenizer=tmp_path / "cutting.json", eos=eos, seq_len=8192) == wanted
    )


def test_a_sentencepiece_style_bpe(tmp_path, data):
    from tokenizers import models, normalizers, processors, trainers

    tokenizer = Tokenizer(models.BPE(unk_token="<unk>", byte_fallback=True, fuse_unk=True))
    spaces = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    tokenizer.normalizer = normalizers.Sequence(spaces)
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", None, [("<s>", 1)])
    special = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    trainer = trainers.BpeTrainer(vocab_size=700, special_tokens=special, limit_alphabet=60)
    tokenizer.train_from_iterator(texts()[:100], trainer)
    tokenizer.save(str(tmp_path / "llama-like.json"))
    found = read_documents(data, tokenizer=tmp_path / "llama-like.json", eos="</s>", seq_len=8192)
    assert found == expected(tokenizer, texts(), 2)


@pytest.mark.network
@pytest.mark.parametrize("name", [GPT2, T5])
@pytest.mark.parametrize("split", [False, True])
def test_special_tokens_spelled_in_the_text(tmp_path, name, split):
    spelled = ["a <|endoftext|> b </s> c", "ends with it<|endoftext|>", "or with this</s>"]
    tokenizer = load(name)
    tokenizer.encode_special_tokens = split
    file = write_jsonl(tmp_path / "data.jsonl", spelled)
    found = read_documents(file, tokenizer=name, split_special_tokens=split)

    eos = {GPT2: 50256, T5: 1}[name]
    bare = [tokenizer.encode(text, add_special_tokens=False).ids for text in spelled]
    assert found == [ids if ids[-1] == eos else [*ids, eos] for ids in bare]


@pytest.mark.parametrize(
    ("file", "content"),
    [
        ("tokenizer_config.json", {"eos_token": "9"}),
        ("tokenizer_config.json", {"eos_token": {"content": "9", "lstrip": False}}),
        ("special_tokens_map.json", {"eos_token": "9"}),
        ("config.json", {"eos_token_id": 9, "limit": float("inf")}),
        ("config.json", {"text_config": {"eos_token_id": 9}}),
        ("generation_config.json", {"eos_token_id": [9, 10]}),
    ],
)
def test_eos_is_found_in_the_config_files(tmp_path, numbers, file, content):
    (tmp_path / "model").mkdir()
    shutil.copy(numbers / "tokenizer.json", tmp_path / "model")
    (tmp_path / "model" / file).write_text(json.dumps(content))
    data = write_jsonl(tmp_path / "data.jsonl", ["5 6"])
    assert read_documents(data, tokenizer=tmp_path / "model") == [[5, 6, 9]]


@pytest.mark.parametrize(("eos", "ids"), [("none", [5, 6]), ("7", [5, 6, 7]), (8, [5, 6, 8])])
def test_eos_can_be_chosen(tmp_path, numbers, eos, ids):
    data = write_jsonl(tmp_path / "data.jsonl", ["5 6"])
    assert read_documents(data, tokenizer=numbers, eos=eos) == [ids]


@pytest.mark.network
def test_without_an_eos_the_error_names_the_setting(data):
    with pytest.raises(SettingsError, match=re.escape('set eos to a token, such as "[SEP]"')):
        read_documents(data, tokenizer=hub_folder(BERT))
    with pytest.raises(SettingsError, match="not one token"):
        read_documents(data, tokenizer=hub_folder(BERT), eos="<|endoftext|>")


@pytest.mark.network
@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "no such file"),
        ("", "not a valid tokenizer.json"),
        ('{"model": {"type": "BPE", "vocab": {"a": 0', "not a valid tokenizer.json"),
        ('{"architectures": []}', 'no "model" section'),
        ('{"model": {"type": "BPE", "vocab": {}, "merges": []}}', "vocabulary is empty"),
        ('{"model": {"type": "Novel", "vocab": {"a": 0}}}', "cannot load"),
        ('{"model": {"type": "BPE", "vocab": {"a": 0}, "merges": ["a b"]}}', "cannot load"),
        ("version https://git-lfs.github.com/spec/v1", "git lfs pull"),
    ],
)
def test_a_tokenizer_that_will_not_load(tmp_path, content, cause):
    data, file = write_jsonl(tmp_path / "data.jsonl", ["a"]), tmp_path / "tokenizer.json"
    if content is not None:
        file.write_text(content)
    with pytest.raises(SettingsError, match=cause) as raised:
        read_documents(data, tokenizer=file)
    assert str(file) in str(raised.value)
