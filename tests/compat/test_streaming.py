"""`StreamingDataset`, against transformers' tokenizers."""

import json
import pickle
import random
import re
from pathlib import Path

import pytest
import stream_v2
import support
import torch
from tokenizers import Tokenizer
from torch.utils.data import DataLoader
from transformers import AutoTokenizer

from batchring import DataError, SettingsError
from batchring.compat import StreamingDataset, chunk_text

GPT2, BERT = "openai-community/gpt2", "google-bert/bert-base-uncased"
TEXTS = ["Short.", "", "It ends with<|endoftext|>", "Naïve 日本語 [SEP] 😀\n" * 9, "word " * 16]


def real_ids(items):
    return [item["input_ids"][item["attention_mask"] == 1].tolist() for item in items]


@pytest.fixture
def texts(tmp_path):
    return support.write_jsonl(tmp_path / "texts.jsonl", TEXTS)


@pytest.mark.network
@pytest.mark.parametrize(("name", "pad"), [(GPT2, 50256), (BERT, 0)])
@pytest.mark.parametrize("given_as", ["name", "object"])
def test_items_are_the_tokenizers_ids_in_padded_chunks(texts, name, pad, given_as):
    tokenizer = AutoTokenizer.from_pretrained(name)
    dataset = StreamingDataset(texts, name if given_as == "name" else tokenizer, 8)
    documents = [tokenizer.encode(text) for text in TEXTS if text]
    chunks = [ids[start : start + 8] for ids in documents for start in range(0, len(ids), 8)]
    assert len(dataset) == len(chunks)
    for item, chunk in zip(dataset, chunks, strict=True):
        assert list(item) == ["input_ids", "attention_mask"]
        assert item["input_ids"].tolist() == (chunk + [pad] * 8)[:8]
        assert item["attention_mask"].tolist() == ([1] * len(chunk) + [0] * 8)[:8]
        assert item["input_ids"].dtype == item["attention_mask"].dtype == torch.int64


@pytest.mark.network
def test_a_tokenizer_is_taken_as_it_has_been_changed(texts):
    tokenizer = AutoTokenizer.from_pretrained(BERT, split_special_tokens=True)
    tokenizer.add_tokens(["日本語"])
    tokenizer.add_special_tokens({"pad_token": "<fill>"})
    expected = [tokenizer.encode(text, add_special_tokens=False) for text in TEXTS if text]
    # A call like this one leaves truncation and padding switched on in the backend.
    tokenizer("text", truncation=True, padding="max_length", max_length=4)
    dataset = StreamingDataset(texts, tokenizer, add_special_tokens=False)
    assert real_ids(dataset) == real_ids(pickle.loads(pickle.dumps(dataset))) == expected
    assert dataset[0]["input_ids"].tolist()[511:] == [tokenizer.pad_token_id]


@pytest.mark.parametrize("remainder", ["pad", "keep", "drop"])
@pytest.mark.parametrize("overlap", [0, 3])
@pytest.mark.parametrize("as_array", [False, True])
def test_any_chunk_can_be_indexed_and_every_token_is_counted(
    tmp_path, remainder, overlap, as_array
):
    rng = random.Random(0)
    texts = [rng.randbytes(rng.choice([0, 1, 4, 5, 30, 30, 1500])).hex() for _ in range(100)]
    records = [{"meta": {"body": text}} for text in texts]
    content = json.dumps(records) if as_array else "\n\n".join(map(json.dumps, records))
    (tmp_path / "data").write_text(content)
    options = {"overlap": overlap, "remainder": remainder}
    dataset = StreamingDataset(tmp_path / "data", "builtin", 8, text_key="meta.body", **options)
    options["remainder"] = remainder.replace("pad", "keep")
    chunks = [chunk for text in texts for chunk in chunk_text(list(text.encode()), 8, **options)]
    items = list(dataset)
    assert real_ids(items) == chunks
    order = rng.choices(range(-len(chunks), len(chunks)), k=200)
    expected = [chunks[index] for index in order]
    assert real_ids(map(dataset.__getitem__, order)) == expected
    assert real_ids(dataset.__getitems__(order)) == expected
    stats, delivered = dataset.stats(), sum(map(len, chunks))
    assert stats["tokens"] == sum(map(len, texts))
    assert stats["tokens"] + stats["repeated_tokens"] - stats["dropped_tokens"] == delivered
    assert delivered + stats["padding_tokens"] == sum(len(item["input_ids"]) for item in items)
    assert (stats["padding_tokens"] > 0) == (remainder == "pad")
    with pytest.raises(IndexError):
        dataset[len(chunks)]


def long_text(rng, bits):
    return "".join(rng.choice(bits) * rng.choice([1, 1, 1, 2, 3]) for _ in range(4000))


def bytes_read():
    return int(re.findall(r"rchar: (\d+)", Path("/proc/self/io").read_text())[0])


BITS = [
    "word",
    " words",
    "日本語",
    "😀",
    " Привет",
    "\n",
    " ",
    '"',
    "\\",
    "u00e9",
    "é",
    "12",
    "\t/",
]


@pytest.mark.network
@pytest.mark.parametrize("name", [GPT2, BERT, "HuggingFaceTB/SmolLM2-135M-Instruct"])
@pytest.mark.parametrize("ensure_ascii", [False, True])
def test_long_records_give_the_same_chunks_in_any_order(tmp_path, name, ensure_ascii):
    rng, tokenizer = random.Random(0), Tokenizer.from_pretrained(name)
    odd = [*BITS * 200, "<|endoftext|>", "[SEP]", " " * 700, "7" * 300, "ab" * 1500]
    texts = [long_text(rng, BITS), "Short.", long_text(rng, odd), "ha " * 3000, "a" * 9000]
    records = [{"text": text} for text in texts]
    # The longest string of this record is not its text.
    records.append({"source": texts[2] * 2, "text": texts[0]})
    lines = (json.dumps(it, ensure_ascii=ensure_ascii) + "\n" for it in records)
    (tmp_path / "data.jsonl").write_text("".join(lines), encoding="utf-8")
    dataset = StreamingDataset(tmp_path / "data.jsonl", tokenizer, 200, overlap=7)
    documents = (tokenizer.encode(it["text"]).ids for it in records)
    chunks = [chunk for ids in documents for chunk in chunk_text(ids, 200, overlap=7)]
    order = rng.sample(range(len(chunks)), len(chunks))
    found = [real_ids(dataset.__getitems__(order[at : at + 8])) for at in range(0, len(order), 8)]
    assert [chunk for batch in found for chunk in batch] == [chunks[index] for index in order]


@pytest.mark.parametrize("ensure_ascii", [False, True])
def test_a_shuffled_pass_reads_long_records_only_a_few_times(tmp_path, ensure_ascii):
    rng, path = random.Random(0), tmp_path / "data.json"
    records = [{"id": "a\\", "text": long_text(rng, BITS)} for _ in range(4)]
    path.write_text(json.dumps(records, ensure_ascii=ensure_ascii), encoding="utf-8")
    dataset = StreamingDataset(path, "builtin", 768)
    expected, before = real_ids(dataset), bytes_read()
    for index in rng.sample(range(len(dataset)), len(dataset)):
        assert real_ids([dataset[index]]) == [expected[index]]
    # Each record has over 40 chunks.
    assert bytes_read() - before < 8 * path.stat().st_size


def test_a_dataloader_batches_it_and_sees_what_a_subclass_changes(texts):
    class WithLabels(StreamingDataset):
        def __getitem__(self, index):
            item = super().__getitem__(index)
            return item | {"labels": item["input_ids"]}

    batch = next(iter(DataLoader(WithLabels(texts, "builtin", 4), 3)))
    assert batch["labels"].tolist() == [list(b"Shor"), [*b"t.", 256, 256], list(b"It e")]


def test_a_bad_record_is_named_or_skipped(tmp_path):
    (tmp_path / "d.jsonl").write_text('{"text": "a"}\n{"input_ids": [1]}\n{\n{"text": "b"}\n')
    with pytest.raises(DataError, match=r'd\.jsonl, line 2: no key "text"'):
        StreamingDataset(tmp_path / "d.jsonl", "builtin")
    with pytest.warns(UserWarning, match="bad_records=2"):
        dataset = StreamingDataset(tmp_path / "d.jsonl", "builtin", on_error="skip")
    assert real_ids(dataset) == [[97], [98]]


def test_a_copy_finds_its_files_from_another_folder_and_notices_a_new_tokenizer(
    tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    support.write_jsonl(tmp_path / "d.jsonl", ["5 6"])
    support.write_number_tokenizer(tmp_path)
    pickled = pickle.dumps(StreamingDataset("d.jsonl", "tokenizer.json"))
    monkeypatch.chdir("/")
    assert real_ids(pickle.loads(pickled)) == [[5, 6]]
    (tmp_path / "tokenizer_config.json").write_text('{"pad_token": "7"}')
    with pytest.raises(DataError, match="has changed"):
        pickle.loads(pickled)[0]


def test_the_preview_shows_ids_and_escaped_text(tmp_path, capsys):
    path = support.write_jsonl(tmp_path / "d.jsonl", ["é\x1b[\n", "b", "c"])
    StreamingDataset(path, "builtin", 8).preview(2)
    assert capsys.readouterr().out.splitlines() == [
        "item 0: 5 tokens",
        "  ids:  [195, 169, 27, 91, 10]",
        r"  text: é\u{1b}[\n",
        "item 1: 1 tokens",
        "  ids:  [98]",
        "  text: b",
    ]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"tokenizer": str.split}, "has no tokenizer.json"),
        ({"tokenizer": "./absent"}, "cannot load the tokenizer"),
        ({"block_size": 0}, "block_size must be"),
        ({"block_size": 4, "overlap": 4}, "overlap must be"),
        ({"path": None}, "path must be a path"),
    ],
)
def test_impossible_settings_are_refused(texts, arguments, message):
    with pytest.raises(SettingsError, match=message):
        StreamingDataset(**{"path": texts, "tokenizer": "builtin"} | arguments)


def test_a_text_that_spells_the_first_special_token_gets_it_again_as_in_encode(tmp_path):
    tokenizer = Tokenizer.from_str(
        stream_v2.tokenizer_with_bos()["with-bos/tokenizer.json"].decode()
    )
    expected = tokenizer.encode("<s>a").ids
    assert expected[0] == expected[1]
    data = support.write_jsonl(tmp_path / "data.jsonl", ["<s>a"])
    dataset = StreamingDataset(data, tokenizer, remainder="keep")
    assert dataset[0]["input_ids"].tolist() == expected
    assert dataset.stats()["tokens"] == len(expected)
