"""`prepare_model` on each family in the manual's table, against the documents run alone.

test_libraries.py runs this file again on the oldest transformers that the manual claims.
"""

import models
import pytest
import support
import torch
import transformers
from alone import CLOSE, LENGTHS, assert_trains_as_alone, with_lora
from torch.testing import assert_close

import batchring
from batchring.hf import prepare_model

ATTENTIONS = {"packed": ["batchring_sdpa", "batchring_eager"], "masked": ["batchring_mask"]}


def read_table():
    """What the manual says of each model type under this transformers."""
    manual = (support.ROOT / "docs" / "models.md").read_text()
    lines = manual[manual.index("| Family |") :].partition("\n\n")[0].splitlines()
    head, _, *rows = (line.strip("| ").split(" | ") for line in lines)
    column = -2 if transformers.__version__ == head[-2] else -1
    assert len(rows) >= 12 and (column == -2 or not transformers.__version__.startswith("4."))
    return {row[1].strip("`"): row[column] for row in rows}


TABLE = read_table()
ISOLATED = [kind for kind, outcome in TABLE.items() if outcome != "refused"]
REFUSED = [kind for kind, outcome in TABLE.items() if outcome == "refused"]


@pytest.mark.parametrize("way", ["plain", "lora-checkpointed"])
@pytest.mark.parametrize("kind", ISOLATED)
def test_a_packed_batch_trains_as_its_documents_alone(numbered, kind, way):
    job, documents = numbered(LENGTHS, seq_len=24, micro_batch_size=4)
    model, loader = models.tiny(kind).train(), batchring.Loader(**job)
    own, ids = model.config._attn_implementation, torch.tensor(documents[:1])
    if way != "plain":
        model.gradient_checkpointing_enable({"use_reentrant": False})
        model = with_lora(model)
    before = model(ids, use_cache=False).logits

    assert prepare_model(model, loader) is model
    assert model.config._attn_implementation in ATTENTIONS.get(TABLE[kind], [own])
    # The documents alone are the reference, so they must be what they were.
    assert_close(model(ids, use_cache=False).logits, before, **CLOSE)
    assert_trains_as_alone(model, loader, documents)


@pytest.mark.parametrize("kind", REFUSED)
def test_a_model_that_leaks_is_refused_with_advice_that_works(numbered, kind):
    job, documents = numbered(LENGTHS, seq_len=24, micro_batch_size=8)
    model, packed = models.tiny(kind).train(), batchring.Loader(**job)
    own = model.config._attn_implementation
    for wrapped in (model, with_lora(models.tiny(kind))):
        with pytest.raises(batchring.SettingsError, match=f'{type(model).__name__}.*packing="pad"'):
            prepare_model(wrapped, packed)
    assert model.config._attn_implementation == own

    loader = batchring.Loader(**job, packing="pad", alignment=4)
    assert_trains_as_alone(prepare_model(model, loader), loader, documents)
    with pytest.raises(batchring.SettingsError, match="several documents in a row"):
        model(**next(packed).for_transformers())


@pytest.mark.parametrize(
    "kind", sorted({"llama", "mistral", "gpt_oss", "gpt2", "bloom"} & {*ISOLATED})
)
def test_generate_and_padded_batches_work_as_before(numbered, kind):
    ids = torch.tensor([[0, 0, 0, 5, 6, 7, 8], [9, 10, 11, 12, 13, 14, 15]])
    padded = {"input_ids": ids, "attention_mask": (ids > 0).long()}

    def run(model):
        options = {"max_new_tokens": 6, "do_sample": False, "pad_token_id": 0}
        return [
            model(**padded).logits[ids > 0],
            model.generate(**padded, **options),
            model.generate(ids[1:], **options),
            model.generate(**padded, **options, cache_implementation="static"),
        ]

    loader = batchring.Loader(**numbered(LENGTHS)[0])
    model = prepare_model(models.tiny(kind).eval(), loader)
    model(**next(loader).for_transformers())
    assert_close(run(model), run(models.tiny(kind).eval()), rtol=0, atol=0)
