"""Holds a model on a packed batch to the same model on each document alone."""

import models
import peft
import torch
from torch.testing import assert_close

import batchring

LENGTHS = [9, 2, 14, 7, 5, 11, 3, 13]
CLOSE = {"rtol": 2e-3, "atol": 2e-4}


def with_lora(model):
    # PEFT cannot wrap these. Random weights make the adapters matter from the start.
    others = ["router", "out_proj", "conv1d"]
    config = peft.LoraConfig(
        target_modules="all-linear", exclude_modules=others, init_lora_weights=False, r=2
    )
    return peft.get_peft_model(model, config)


def assert_trains_as_alone(model, loader, documents, adapt=batchring.Batch.for_transformers):
    logits, loss = models.run_alone(model, documents)
    loss.backward()
    gradients = models.take_gradients(model)
    assert any(it is not None and it.any() for it in gradients.values())

    [batch] = loader
    output = model(**adapt(batch))
    ids = batch["input_ids"].ravel().tolist()
    for document, expected in zip(documents, logits, strict=True):
        start = ids.index(document[0])
        assert_close(output.logits.flatten(0, 1)[start : start + len(document)], expected, **CLOSE)
    output.loss.backward()
    assert_close(output.loss, loss)
    for name, found in models.take_gradients(model).items():
        # Padding may be the only token to reach an expert.
        assert_close(zero_if_none(found), zero_if_none(gradients[name], found), msg=name, **CLOSE)


def zero_if_none(gradient, like=None):
    if gradient is None:
        return torch.zeros(()) if like is None else torch.zeros_like(like)
    return gradient
