"""The field `source_ids`, held to documents whose words tell which source they are from."""

import re

import numpy as np
import pytest
import support
import torch

import batchring

FIELDS = ["input_ids", "shift_labels", "attention_mask", "source_ids"]
WORDS_A_SOURCE = 5000


@pytest.fixture
def job(numbered):
    firsts = [support.FIRST_WORD + WORDS_A_SOURCE * source for source in range(3)]
    jobs = [
        numbered(support.random_lengths(first, 40, 30), f"{first}.jsonl", first)[0]
        for first in firsts
    ]
    data = [{"path": it["data"], "weight": 1} for it in jobs]
    return jobs[0] | {"data": data, "epoch_tokens": 900, "fields": FIELDS, "micro_batch_size": 7}


def sources_by_word(ids):
    return (ids - support.FIRST_WORD) // WORDS_A_SOURCE


@pytest.mark.parametrize("packing", ["best-fit", "concat", "pad", "crop"])
@pytest.mark.parametrize("share", [{}, {"cp_rank": 1, "cp_size": 2}])
def test_each_token_names_its_source(job, packing, share):
    seen = set()
    for batch in batchring.Loader(**job, **share, packing=packing):
        ids, sources = batch["input_ids"], batch["source_ids"]
        assert sources.dtype == np.int32 and sources.shape == ids.shape
        assert ((sources == -1) == (batch["attention_mask"] == 0)).all()
        for words in (ids, batch["shift_labels"]):
            is_word = words >= support.FIRST_WORD
            assert (sources[is_word] == sources_by_word(words[is_word])).all()
        seen |= set(sources.ravel().tolist())
    assert seen == {-1, 0, 1, 2}


def test_entries_without_weights_are_one_source(job):
    job["data"] = [entry["path"] for entry in job["data"]]
    for batch in batchring.Loader(**job):
        assert (batch["source_ids"] == batch["attention_mask"] - 1).all()


def test_the_manuals_loss_by_source(job):
    page = (support.ROOT / "docs" / "batches.md").read_text()
    code = re.search(r"## Loss by source.*?```python\n(.*?)```", page, re.DOTALL)[1]
    batch = next(batchring.Loader(**job, device="cpu"))
    torch.manual_seed(0)
    logits, cross_entropy = (
        torch.randn(7, 16, support.VOCAB_SIZE),
        torch.nn.functional.cross_entropy,
    )
    names = {"batch": batch, "logits": logits, "cross_entropy": cross_entropy, "count": 3}
    exec(code, names)
    for source, found in enumerate(names["sums"] / names["targets"]):
        is_its = sources_by_word(batch["input_ids"]) == source
        assert torch.isclose(found, cross_entropy(logits[is_its], batch["shift_labels"][is_its]))
