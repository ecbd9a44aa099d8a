"""`bos` says what begins a document."""

import json

import numpy as np
import pytest
import support
import tokenizers

import batchring

TEXTS = ["4 5 6", "<s> 7 8"]
BOS, EOS, OTHER = 1, 2, 3


@pytest.fixture(scope="module")
def framing(tmp_path_factory):
    """A tokenizer that adds a BOS by itself."""
    folder = tmp_path_factory.mktemp("framing")
    vocab = {word: id for id, word in enumerate(["<unk>", "<s>", "</s>", "<|bos|>", *"45678"])}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocab, "<unk>"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer.add_special_tokens(["<s>", "</s>", "<|bos|>"])
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        "<s> $A", special_tokens=[("<s>", BOS)]
    )
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text('{"eos_token": "</s>"}')
    return folder


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, [[BOS, 4, 5, 6, EOS], [BOS, 7, 8, EOS]]),
        ({"bos": "<s>", "eos": "none"}, [[BOS, 4, 5, 6], [BOS, 7, 8]]),
        ({"bos": OTHER}, [[OTHER, 4, 5, 6, EOS], [OTHER, BOS, 7, 8, EOS]]),
        ({"bos": "none"}, [[4, 5, 6, EOS], [BOS, 7, 8, EOS]]),
    ],
)
def test_each_text_begins_with_it_once(tmp_path, framing, settings, expected):
    data = support.write_jsonl(tmp_path / "data.jsonl", TEXTS)
    assert support.read_documents(data, tokenizer=framing, **settings) == expected


def test_a_completion_is_still_trained_on_alone(tmp_path, framing):
    (tmp_path / "a.jsonl").write_text(json.dumps({"prompt": "4 5", "completion": " 6 7"}))
    job = {"tokenizer": framing, "seq_len": 6, "micro_batch_size": 1, "bos": "<|bos|>"}
    [batch] = batchring.Loader(tmp_path / "a.jsonl", **job)
    assert batch["input_ids"].tolist() == [[OTHER, 4, 5, 6, 7, EOS]]
    assert batch["labels"].tolist() == [[-100, -100, -100, 6, 7, EOS]]


def test_a_state_and_a_cache_know_it(tmp_path, framing):
    data = support.write_jsonl(tmp_path / "data.jsonl", TEXTS[:1])
    job = {"data": data, "tokenizer": framing, "seq_len": 8, "micro_batch_size": 1}
    job |= {"cache": tmp_path / "cache"}
    firsts = [support.read_segments(job, bos=it)[0][0] for it in ("auto", OTHER, "none")]
    assert firsts == [BOS, OTHER, 4]
    with pytest.raises(batchring.StateError, match="tokenizer differs"):
        batchring.Loader(**job, bos=OTHER, state=batchring.Loader(**job).state_dict())


def test_data_that_is_tokenized_already_must_have_it(tmp_path, framing):
    text, out = support.write_jsonl(tmp_path / "data.jsonl", TEXTS[:1]), tmp_path / "out"
    support.cli("prepare", text, "--tokenizer", framing, "--bos", "<|bos|>", "--out", out)
    (tmp_path / "ids.jsonl").write_text(json.dumps({"input_ids": [OTHER, 4, EOS]}))
    np.save(tmp_path / "flat.npy", np.array([BOS, 4, EOS], np.uint16))
    read = {"tokenizer": framing, "on_error": "skip"}
    assert support.read_documents(out, **read, bos=OTHER) == [[OTHER, 4, 5, 6, EOS]]
    assert support.read_documents(tmp_path / "ids.jsonl", **read, bos=OTHER) == [[OTHER, 4, EOS]]
    for name, bos in [("out", BOS), ("out", "none"), ("ids.jsonl", BOS), ("flat.npy", BOS)]:
        with pytest.raises(batchring.Error, match="leave bos out"):
            support.read_documents(tmp_path / name, **read, bos=bos)


@pytest.mark.parametrize(("bos", "said"), [("<b>", "not one token"), (99, "outside the 9 ids")])
def test_a_token_that_the_tokenizer_lacks_is_refused(tmp_path, framing, bos, said):
    data = support.write_jsonl(tmp_path / "data.jsonl", TEXTS)
    with pytest.raises(batchring.SettingsError, match=f"bos .* {said}"):
        support.read_documents(data, tokenizer=framing, bos=bos)
