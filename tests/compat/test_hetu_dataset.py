"""`HetuJsonDataset`, against Python's `tokenizers`."""

import json
import os
import pickle
import random

import numpy as np
import pytest
import saving
import support
import tokenizers
from tokenizers.pre_tokenizers import ByteLevel

from batchring import DataError, SettingsError
from batchring.compat import HetuJsonDataset, build_data_loader

pytestmark = pytest.mark.filterwarnings("ignore:truncated_tokens", "ignore:the loader loses")

END = "<|endoftext|>"
TEXTS = [
    "It's a test, isn't it?  Two spaces,\ta tab\r\nand 12345 digits.",
    "",
    " \n ",
    f"before{END}after <pad> {END}",
    "naïve 日本語 😀 e\u0301 \x00 \u2028",
    " leading",
    "long " * 40,
]


@pytest.fixture(scope="module")
def gpt2():
    folder = support.hub_folder("openai-community/gpt2")
    return folder / "vocab.json", folder / "merges.txt"


def reference(vocab_file, merge_file):
    model = tokenizers.models.BPE.from_file(str(vocab_file), str(merge_file))
    tokenizer = tokenizers.Tokenizer(model)
    tokenizer.pre_tokenizer = ByteLevel(add_prefix_space=False)
    return lambda text: tokenizer.encode(text).ids


def write_pair(folder, pieces, merges="#version: 0.2\n"):
    vocab = pieces if isinstance(pieces, dict) else {piece: id for id, piece in enumerate(pieces)}
    (folder / "words.json").write_text(json.dumps(vocab, ensure_ascii=False), encoding="utf-8")
    (folder / "pairs.bpe").write_bytes(merges.encode())
    return folder / "words.json", folder / "pairs.bpe"


@pytest.fixture
def build(tmp_path):
    """build(texts, max_seq_len, ...): a dataset in which a is 0, b is 1, and the pad is 4."""

    def make(data, max_seq_len=3, pieces=("a", "b", "ab", END), merges="#\n", **options):
        path = tmp_path / "data.json"
        path.write_bytes(data) if isinstance(data, bytes) else support.write_jsonl(path, data)
        pair = write_pair(tmp_path, pieces, merges)
        return HetuJsonDataset(path, "text", max_seq_len, *pair, **options)

    return make


def rows(dataset):
    return [row.tolist() for row in dataset]


@pytest.mark.network
@pytest.mark.parametrize("as_array", [False, True])
def test_rows_are_gpt2_ids_cut_and_padded_in_file_order(tmp_path, gpt2, as_array):
    texts = [text and f"{text}{n * ' x'}" for n in range(7) for text in TEXTS] * 150
    records = [{"id": 1, "body": text} for text in texts]
    content = json.dumps(records, indent=1) if as_array else "\n".join(map(json.dumps, records))
    (tmp_path / "data.json").write_text(content)
    with pytest.warns(UserWarning, match="truncated_tokens"):
        dataset = HetuJsonDataset(tmp_path / "data.json", "body", 31, *gpt2, workers=3)
    documents = [ids for ids in map(reference(*gpt2), texts) if ids]
    assert dataset.pad_id() == 50257
    assert rows(dataset) == dataset.data == [(ids + [50257] * 32)[:32] for ids in documents]
    assert {name: count for name, count in dataset.stats().items() if count} == {
        "documents": len(documents),
        "tokens": sum(map(len, documents)),
        "empty_documents": texts.count(""),
        "truncated_documents": sum(len(ids) > 32 for ids in documents),
        "truncated_tokens": sum(len(ids[32:]) for ids in documents),
    }


def test_small_made_up_vocabularies(tmp_path):
    rng = random.Random(0)
    for _ in range(15):
        pieces, merges = ["a", "b", "Ġ", "Ċ"], []
        while len(merges) < 12:
            pair = rng.choices(pieces, k=2)
            if "".join(pair) not in pieces:
                pieces.append("".join(pair))
                merges.append(" ".join(pair))
        # In any order, with gaps, and past 16 bits.
        ids = rng.sample(range(20, rng.choice([40, 200_000])), len(pieces) + 1)
        vocab = dict(zip([*pieces, END], ids, strict=True))
        pair = write_pair(tmp_path, vocab, "#version: 0.2\n" + "\n".join(merges))
        texts = ["".join(rng.choices("aaabb \n", k=rng.randint(1, 40))) for _ in range(50)]
        dataset = HetuJsonDataset(support.write_jsonl(tmp_path / "d", texts), "text", 39, *pair)
        assert rows(dataset) == [(it + [17] * 40)[:40] for it in map(reference(*pair), texts)]


def test_items_are_fresh_arrays_and_index_like_a_list(build):
    dataset = build(["a", "bb", "aba"])
    assert (dataset[0].dtype, dataset[0].shape) == (np.int64, (4,))
    dataset[0][0] = 9
    assert dataset[-3].tolist() == dataset.data[np.int32(0)] == [0, 4, 4, 4]
    assert dataset[1:].tolist() == dataset.data[1:] == [[1, 1, 4, 4], [0, 1, 0, 4]]
    for index in (3, -4):
        with pytest.raises(IndexError):
            dataset[index]
    assert rows(pickle.loads(pickle.dumps(dataset))) == rows(dataset)
    dataset.data = dataset.data[:1]
    assert (len(dataset), rows(dataset)) == (1, [[0, 4, 4, 4]])


def test_the_loader_goes_by_the_stored_lengths(build):
    dataset = build(["a", "bbb", "aaaa", "bb", "a"])
    loader = build_data_loader(dataset, 1, global_token_num=5)
    assert [rows(batch) for batch in loader] == [[[1, 1, 1, 4], [0, 0, 4, 4]]]
    assert loader.stats() == {"cut_rows": 1, "cut_tokens": 2, "tail_rows": 2, "tail_tokens": 3}


@pytest.mark.parametrize(
    ("options", "expected", "counts"),
    [
        ({"overflow": "split"}, [[0, 0, 1], [1, 0, 4], [1, 4, 4]], {"split_documents": 1}),
        (
            {"overflow": "split", "overlap": 1},
            [[0, 0, 1], [1, 1, 0], [1, 4, 4]],
            {"repeated_tokens": 1},
        ),
        ({"overflow": "split", "add_eos": True}, [[0, 0, 1], [1, 0, 3], [1, 3, 4]], {"tokens": 8}),
        ({"overflow": "drop"}, [[1, 4, 4]], {"dropped_documents": 1, "dropped_tokens": 5}),
    ],
)
def test_long_documents_and_their_ends(build, options, expected, counts):
    dataset = build(["aabba", "", "b"], 2, **options)
    assert rows(dataset) == expected
    assert counts.items() <= dataset.stats().items()


def test_nothing_is_cached_between_datasets(tmp_path, monkeypatch):
    pair = write_pair(tmp_path, ["a", "b", END])
    monkeypatch.chdir(tmp_path)
    for name, text, id in [("one.json", "a", 0), ("two.json", "b", 1), ("one.json", "b", 1)]:
        support.write_jsonl(tmp_path / name, [text])
        assert rows(HetuJsonDataset(f"./{name}", "text", 0, *pair)) == [[id]]
    assert sorted(os.listdir()) == ["one.json", "pairs.bpe", "two.json", "words.json"]


@pytest.mark.parametrize(
    "merges", ["#version: 0.2\na b", "\ufeffany header\r\na  b \r\n\r\n", "\na b\n", "#\ra b\r"]
)
def test_every_merge_is_read(build, merges):
    assert rows(build(["aba"], merges=merges)) == [[2, 0, 4, 4]]


@pytest.mark.parametrize(("merges", "doubt"), [("a b\n", "looks like a merge"), ("", "is empty")])
def test_merges_without_a_header_are_read_as_in_hetu_but_not_in_silence(build, merges, doubt):
    with pytest.warns(UserWarning, match=doubt):
        assert rows(build(["ab"], merges=merges)) == [[0, 1, 4, 4]]


def test_blank_lines_may_end_the_file(build):
    assert rows(build(b'{"text": "a"}\r\n\r\n \n', 0)) == [[0]]


def test_files_are_read_as_utf8(tmp_path):
    pair = write_pair(tmp_path, ["Ã", "©", "Ã©", END], "#\nÃ ©\n")
    (tmp_path / "d").write_bytes('\ufeff{"text": "éé"}\r\n'.encode())
    assert rows(HetuJsonDataset(tmp_path / "d", "text", 1, *pair)) == [[2, 2]]


@pytest.mark.parametrize(("text", "piece"), [("ac", "c"), ("a b", "Ġ"), ("ba", "ba")])
def test_a_piece_outside_the_vocabulary_is_reported(build, text, piece):
    assert rows(build(["ab"], merges="#\na b\nb a\n")) == [[2, 4, 4, 4]]
    with pytest.raises(DataError, match=f'data.json, line 2: .* the piece "{piece}"'):
        build(["ab", text], merges="#\na b\nb a\n")


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b"", "blank"),
        (b'{"text": "a"', "invalid JSON"),
        (b'{"body": "a"}', 'no key "text"'),
        (b'{"input_ids": [0]}', 'no key "text"'),
        (b'{"text": null}', "null"),
        (b'{"text": [0, 1]}', "a list"),
        (b'{"text": "\xff"}', "UTF-8"),
    ],
)
@pytest.mark.filterwarnings("ignore:bad_records")
def test_a_bad_line_is_named_or_skipped(build, line, cause):
    content = b'{"text": "a"}\n' + line + b'\n{"text": "b"}\n'
    with pytest.raises(DataError, match=f"data.json, line 2: .*{cause}") as caught:
        build(content)
    assert isinstance(caught.value, ValueError)
    skipping = build(content, 0, on_error="skip")
    assert (rows(skipping), skipping.stats()["bad_records"]) == ([[0], [1]], int(bool(line)))


def test_a_lone_surrogate_is_named_or_replaced(build):
    pieces = [*ByteLevel.alphabet(), END]
    with pytest.raises(DataError, match=r"line 2: .*lone surrogate"):
        build(["a", "\ud800"], pieces=pieces)
    replaced = build(["\ud800", "\ufffd"], pieces=pieces, on_error="skip")
    assert (replaced.data[0], replaced.stats()["repaired_records"]) == (replaced.data[1], 1)


@pytest.mark.parametrize("content", [b"", b"[]", b'{"text": ""}\n'])
def test_a_file_without_tokens_is_an_empty_dataset(build, content):
    assert len(build(content)) == 0


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"pieces": ["a"]}, r"has no <\|endoftext\|> entry"),
        ({"pieces": {"a": 0, END: 2}}, "makes 2 the pad id"),
        ({"pieces": {"a": "x", END: 0}}, '"a" has no id'),
        ({"merges": "#\na b\na b c\n"}, "pairs.bpe, line 3: a merge is two pieces"),
        ({"max_seq_len": -1}, "max_seq_len must be"),
        ({"overflow": "wrap"}, "overflow"),
    ],
)
def test_impossible_settings_are_refused(build, arguments, message):
    with pytest.raises(SettingsError, match=message):
        build(["a"], **arguments)


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"json_file: .*absent\.json"):
        HetuJsonDataset(tmp_path / "absent.json", "text", 4, *write_pair(tmp_path, [END]))


def test_parquet_is_pointed_to_what_reads_it(build):
    with pytest.raises(DataError, match="is a Parquet file: read it with a Loader"):
        build(saving.parquet({"text": ["ab"]}))
