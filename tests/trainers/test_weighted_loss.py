"""Weighted targets in packed rows, against each document run alone."""

import chats
import models
import pytest
import torch
import transformers
import trl
from alone import CLOSE, LENGTHS, with_lora
from torch.testing import assert_close

import batchring
import batchring.hf

DOCUMENTS = [list(range(20 * n + 5, 20 * n + 5 + length)) for n, length in enumerate(LENGTHS)]
SCORES = [1, 0.5, 3, 0, 2, 0.1, 1, 4]


@pytest.fixture
def job(tmp_path):
    records = [{"input_ids": ids, "score": it} for ids, it in zip(DOCUMENTS, SCORES, strict=True)]
    data = chats.write(tmp_path / "data.jsonl", records)
    weights = {"loss_weight": "score", "loss_per": "document", "carry": "score"}
    return {"data": data, "seq_len": 16, "micro_batch_size": 2, "global_batch_size": 8, **weights}


def loss_alone(model, each=lambda losses: losses, **options):
    total = 0
    for ids, score in zip(map(torch.tensor, DOCUMENTS), SCORES, strict=True):
        logits = model(ids[None], use_cache=False).logits[0, :-1]
        losses = torch.nn.functional.cross_entropy(logits, ids[1:], reduction="none", **options)
        total += score * each(losses).mean()
    return total / sum(SCORES)


CALLS = {
    "adapter": lambda model, batch: model(**batch.for_transformers()),
    "whole": lambda model, batch: model(**batch),
    "tuple": lambda model, batch: model(**batch.for_transformers(), return_dict=False),
}


@pytest.mark.parametrize(
    ("kind", "call"), [("llama", "whole"), ("gpt2", "tuple"), ("lora", "adapter")]
)
def test_a_step_has_the_gradients_of_the_documents_alone(job, kind, call):
    model = with_lora(models.tiny("llama")) if kind == "lora" else models.tiny(kind)
    (expected := loss_alone(model)).backward()
    gradients, total = models.take_gradients(model), 0
    for rank in range(2):
        loader = batchring.Loader(**job, rank=rank, world_size=2, device="cpu")
        batchring.hf.prepare_model(model, loader)
        for batch in loader:
            (loss := CALLS[call](model, batch)[0] / 2).backward()
            total += loss
    assert_close(total, expected)
    assert_close(models.take_gradients(model), gradients, **CLOSE)


@pytest.mark.parametrize("packing", ["best-fit", "pad"])
def test_no_way_to_call_a_model_loses_the_weights(job, packing):
    loader = batchring.Loader(**job | {"micro_batch_size": 8}, packing=packing, device="cpu")
    [batch], model = loader, models.tiny("llama")
    plain = {name: batch[name] for name in ("input_ids", "labels")}
    with pytest.raises(batchring.SettingsError, match="prepare_model"):
        model(**plain)
    expected = loss_alone(batchring.hf.prepare_model(model, loader))
    assert_close(model(**plain).loss, expected)
    assert_close(model(**{name: it.clone() for name, it in batch.items()}).loss, expected)
    assert_close(batch.for_megatron()["loss_mask"], batch["loss_mask"])
    with pytest.raises(batchring.SettingsError, match="cannot apply without labels"):
        model(**batch.for_transformers() | {"labels": None})


def test_a_wrapper_that_drops_the_weights_is_refused(job):
    class Forgetful(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = models.tiny("llama")

        def forward(self, loss_mask=None, **inputs):
            return self.inner(**inputs)

    loader = batchring.Loader(**job)
    model = batchring.hf.prepare_model(Forgetful(), loader)
    with pytest.raises(batchring.SettingsError, match="cannot be applied"):
        model(**next(loader).for_transformers())


def test_the_loss_that_balances_experts_stays(tmp_path):
    data = chats.write(tmp_path / "data.jsonl", [{"input_ids": DOCUMENTS[0]}])
    model = models.tiny("mixtral", output_router_logits=True, router_aux_loss_coef=1.0)
    ids = torch.tensor(DOCUMENTS[:1])
    expected = model(ids, labels=ids).loss
    loader = batchring.Loader(data, seq_len=16, micro_batch_size=1, loss_weight=0.01)
    batchring.hf.prepare_model(model, loader)
    assert_close(model(**next(loader).for_transformers()).loss, expected)


@pytest.mark.parametrize(
    ("name", "changes", "reference"),
    [
        ("Trainer", {}, {}),
        ("Trainer", {"label_smoothing_factor": 0.2}, {"label_smoothing": 0.2}),
        ("SFTTrainer", {}, {}),
        ("SFTTrainer", {"loss_type": "dft"}, {"each": lambda it: it * (-it).exp().detach()}),
    ],
)
def test_both_trainers_apply_the_weights(tmp_path, job, numbers, name, changes, reference):
    alone = models.tiny("llama")
    (expected := loss_alone(alone, **reference)).backward()
    torch.optim.SGD(alone.parameters(), lr=1).step()

    arguments = {"max_steps": 1, "learning_rate": 1, "optim": "sgd", "max_grad_norm": 0}
    arguments |= {"save_strategy": "no", "report_to": "none", "use_cpu": True, "bf16": False}
    arguments |= {"gradient_accumulation_steps": 4, "disable_tqdm": True}
    trainer = getattr(batchring.hf, name)(
        models.tiny("llama"),
        trl.SFTConfig(str(tmp_path), **arguments | changes),
        train_dataset=batchring.Loader(**job),
        eval_dataset=batchring.Loader(**job),
        processing_class=transformers.AutoTokenizer.from_pretrained(numbers),
    )
    assert trainer.evaluate()["eval_loss"] == pytest.approx(expected.item(), rel=1e-5)
    assert trainer.train().training_loss == pytest.approx(expected.item(), rel=1e-5)
    assert_close(trainer.model.state_dict(), alone.state_dict(), **CLOSE)
    trainer.compute_loss_func = lambda *_, **__: 0
    with pytest.raises(batchring.SettingsError, match="compute_loss_func"):
        trainer.evaluate()
