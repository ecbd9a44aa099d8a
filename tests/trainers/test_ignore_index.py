"""`ignore_index` changes the labels without loss, and nothing that an adapter's library sees."""

import models
import numpy as np
import pytest
import support
import torch

import batchring
from batchring.hf import prepare_model


@pytest.fixture
def pair(numbered):
    job, _ = numbered([5, 7, 3, 9], device="cpu")
    return support.open_loader(job), support.open_loader(job, ignore_index=-1)


def test_only_the_labels_without_loss_change(pair):
    usual, other = map(next, pair)
    assert (usual["labels"] == -100).any()
    for name in usual:
        assert np.array_equal(other[name], usual[name].masked_fill(usual[name] == -100, -1))


def test_the_adapters_give_what_their_libraries_expect(pair):
    usual, other = map(next, pair)
    for adapter in batchring.Batch.for_transformers, batchring.Batch.for_megatron:
        torch.testing.assert_close(adapter(other), adapter(usual))
    model = prepare_model(models.tiny("llama"), pair[1])
    expected = model(**usual).loss
    assert model(**other).loss == model(**{name: other[name].clone() for name in other}).loss
    pair[1].rewind()
    assert model(**other).loss == expected and batchring.check_isolation(model, pair[1])


@pytest.mark.parametrize("label", [0, 7, -1.5, "-1", -(2**31) - 1])
def test_a_label_that_a_token_may_have_is_refused(numbered, label):
    with pytest.raises(batchring.SettingsError, match="ignore_index must be a negative"):
        batchring.Loader(**numbered([5])[0], ignore_index=label)
