"""`max_segments` fixes the shape of `cu_seqlens`, and changes nothing else."""

import models
import numpy as np
import pytest
import support
import torch
from torch.testing import assert_close

import batchring
import batchring.hf

MASKS = ["dense_mask", "block_mask"]
SHARE = {"cp_rank": 1, "cp_size": 2, "fields": [f for f in support.ALL_FIELDS if f != "labels"]}


@pytest.fixture
def job(numbered):
    return numbered(support.random_lengths(0, 41, 12), micro_batch_size=3)[0]


def read_counts(job):
    return [len(batch["cu_seqlens"]) - 1 for batch in support.open_loader(job)]


@pytest.mark.parametrize("spare", [0, 1000])
@pytest.mark.parametrize(
    "settings",
    [{"fields": support.ALL_FIELDS + MASKS}, {"packing": "pad", "alignment": 2}, SHARE],
    ids=["masks", "aligned", "share"],
)
def test_cu_seqlens_is_filled_with_its_last(job, settings, spare):
    job |= settings
    most = max(read_counts(job)) + spare
    loaders = support.open_loader(job), support.open_loader(job, max_segments=most)
    for plain, fixed in zip(*loaders, strict=True):
        expected, boundaries = support.arrays_of(plain), plain["cu_seqlens"]
        expected["cu_seqlens"] = np.pad(boundaries, (0, most + 1 - len(boundaries)), "edge")
        np.testing.assert_equal(support.arrays_of(fixed), expected)
        for count in ("max_seqlen", "num_rows", "num_tokens", "num_targets", "step_targets"):
            assert getattr(fixed, count) == getattr(plain, count)
        if "cp_size" not in settings:
            assert_close(fixed.for_megatron(), plain.for_megatron())


def test_a_batch_with_more_is_an_error_that_a_higher_limit_resumes_from(job):
    counts = read_counts(job)
    most = max(counts)
    step = counts.index(most)
    assert step > 0
    said = f"step {step} has {most} segments.* max_segments is {most - 1}: raise it"
    seen = []
    with support.open_loader(job, max_segments=most - 1) as loader:
        with pytest.raises(batchring.SettingsError, match=said):
            seen.extend(map(support.digest, loader))
        assert len(seen) == step
    with support.open_loader(job, max_segments=most) as resumed:
        resumed.load_state_dict(loader.state_dict())
        rest = [support.digest(batch) for batch in resumed]
    assert rest == support.read_digests(job, max_segments=most)[step:]


def test_the_adapters_pass_no_number_that_changes(job):
    for batch in support.open_loader(job, max_segments=20):
        inputs = batch.for_transformers(flatten=True)
        assert inputs["max_length_q"] == inputs["max_length_k"] == 16
        assert inputs["num_items_in_batch"].item() == batch.step_targets
        assert batch.for_varlen()["max_seqlen_q"] == batch.for_varlen("torch")["max_k"] == 16


@pytest.mark.parametrize("is_checked", [False, True])
def test_torch_compiles_a_model_once(numbered, is_checked):
    job, _ = numbered(support.random_lengths(0, 30, 14), device="cpu")
    model, graphs = models.tiny("mistral"), []
    batchring.hf.prepare_model(model, batchring.Loader(**job), check=is_checked)

    def backend(graph, _):
        graphs.append(graph)
        return graph

    def count_graphs(adapt=batchring.Batch.for_transformers, **settings):
        torch.compiler.reset()
        graphs.clear()
        compiled = torch.compile(model, backend=backend, fullgraph=True, dynamic=False)
        batches = list(batchring.Loader(**job, **settings))
        assert len({batch.max_seqlen for batch in batches}) > 2
        for batch in batches if settings else batches[:3]:
            inputs = adapt(batch)
            assert_close(compiled(**inputs).loss, model(**inputs).loss)
        return len(graphs)

    assert count_graphs(max_segments=12) == 1
    if is_checked:
        assert count_graphs(dict, max_segments=12) == 1
        assert count_graphs() > 1
