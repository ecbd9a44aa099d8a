"""Each older interface beside the `Loader` call that does its job through the daemon."""

import random
import re
import shutil

import pytest
import support

from batchring.compat import HetuJsonDataset, StreamingDataset, TokenIDDataset, build_data_loader

pytestmark = pytest.mark.filterwarnings("ignore:truncated_tokens")

IN_ORDER = {"packing": "pad", "shuffle": False, "micro_batch_size": 2}


@pytest.fixture
def texts(tmp_path):
    rng, words = random.Random(0), ["the", "loader's", "naïve", "42", "\n", "<|endoftext|>"]
    documents = [" ".join(rng.choices(words, k=rng.randrange(12))) for _ in range(60)]
    return support.write_jsonl(tmp_path / "texts.jsonl", documents)


@pytest.fixture
def gpt2():
    return support.hub_folder("openai-community/gpt2")


@pytest.fixture
def hetu(texts, gpt2):
    """Hetu's dataset, and the job with the same rows."""
    dataset = HetuJsonDataset(texts, "text", 15, gpt2 / "vocab.json", gpt2 / "merges.txt")
    job = {"data": texts, "tokenizer": gpt2 / "vocab.json", "seq_len": 16, "overflow": "truncate"}
    return dataset, job | {"eos": "none", "split_special_tokens": True, "pad_id": 50257} | IN_ORDER


@pytest.mark.network
def test_hetus_batches_by_samples(hetu):
    dataset, job = hetu
    with pytest.warns(UserWarning, match="tail_rows"):
        old = build_data_loader(dataset, 0, 8)
    with support.open_loader(job, micro_batch_size=8, tail="drop") as loader:
        assert [batch["input_ids"].tolist() for batch in loader] == [it.tolist() for it in old]
        assert loader.stats()["read"]["truncated_tokens"] == dataset.stats()["truncated_tokens"]
        assert loader.stats()["read"]["tail_tokens"] == old.stats()["tail_tokens"]


@pytest.mark.network
def test_hetus_batches_by_tokens(hetu):
    dataset, job = hetu
    steps = {}
    with support.open_loader(job, global_batch_tokens=50) as loader:
        for batch in loader:
            steps.setdefault(batch.step, []).extend(batch["input_ids"][: batch.num_rows].tolist())
    old = build_data_loader(dataset, 0, global_token_num=50, lossless=True)
    assert list(steps.values()) == [[row.tolist() for row in batch] for batch in old]


@pytest.fixture
def ids(tmp_path):
    lines = [range(100 * line, 100 * line + 5 + line % 9) for line in range(30)]
    (tmp_path / "ids.txt").write_text("".join(" ".join(map(str, it)) + "\n" for it in lines))
    return {"data": tmp_path / "ids.txt", "format": "ids", "seq_len": 5} | IN_ORDER


def test_gpt1s_random_windows_are_cropped_rows(ids):
    dataset = TokenIDDataset(ids["data"], 4, 3000, 0, seed=0)
    old = {(*x.tolist(), int(y[-1])) for _ in range(200) for x, y, _ in dataset}
    new, stats = support.read_rows(ids, packing="crop")
    assert [row[0][0] // 100 for row in new] == list(range(30))
    assert {tuple(row[0]) for row in new} < old
    assert stats["read"]["cropped_tokens"] == dataset.stats()["cropped_tokens"]


def test_gpt1s_covering_windows_are_rows_that_overlap_by_one(ids):
    old = TokenIDDataset(ids["data"], 4, 3000, 0, windows="cover", short_lines="shrink")
    assert support.read_segments(ids, overlap=1) == [[*x.tolist(), int(y[-1])] for x, y, _ in old]


@pytest.mark.network
@pytest.mark.parametrize("overlap", [0, 3])
def test_the_streaming_datasets_chunks(texts, gpt2, overlap):
    old = StreamingDataset(texts, gpt2, 8, overlap=overlap)
    job = {"data": texts, "tokenizer": gpt2, "seq_len": 8, "eos": "none", "overlap": overlap}
    job |= {"split_special_tokens": False}
    with support.open_loader(job | IN_ORDER, micro_batch_size=1) as loader:
        for batch, item in zip(loader, old, strict=True):
            assert batch["input_ids"][0].tolist() == item["input_ids"].tolist()
            assert batch["attention_mask"][0].tolist() == item["attention_mask"].tolist()
        assert loader.stats()["read"]["repeated_tokens"] == old.stats()["repeated_tokens"]


@pytest.mark.network
@pytest.mark.filterwarnings("ignore:the loader loses", "ignore:rows of fewer")
def test_the_examples_in_the_manual_run(tmp_path, gpt2, monkeypatch):
    monkeypatch.chdir(tmp_path)
    support.write_jsonl(tmp_path / "data.jsonl", ["Some words. " * n for n in range(0, 500, 10)])
    (tmp_path / "ids.txt").write_text(f"{' '.join(map(str, range(200)))}\n" * 20)
    for name in ("vocab.json", "merges.txt"):
        shutil.copy(gpt2 / name, name)
    manual = (support.ROOT / "docs" / "compat.md").read_text()
    examples = re.findall(r"```python\n(.*?)```", manual, re.DOTALL)
    assert len(examples) == 6
    for example in examples:
        names = {}
        exec(example, names)
        assert names.keys() & {"labels", "ignore", "mask"}, "its loop never ran"
