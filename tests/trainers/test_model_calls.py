"""The ways of giving a batch to a model: each is right, or raises with its cure."""

import io
import itertools

import accelerate
import models
import pytest
import support
import torch
from accelerate.utils.deepspeed import DeepSpeedEngineWrapper
from alone import CLOSE, LENGTHS, assert_trains_as_alone, with_lora
from torch.testing import assert_close

import batchring
from batchring.hf import prepare_model

CALLS = {
    "adapted": batchring.Batch.for_transformers,
    "whole": lambda batch: batch,
    "copied": lambda batch: {name: array.clone() for name, array in batch.items()},
    "numpy": lambda batch: {name: array.numpy() for name, array in batch.items()},
    "chosen": lambda batch: {name: batch[name] for name in ("input_ids", "labels")},
}


@pytest.fixture
def job(numbered):
    return numbered(LENGTHS, seq_len=24, micro_batch_size=4, device="cpu")


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize("kind", ["llama", "bloom", "falcon"])
def test_a_prepared_model_is_right_and_any_other_raises(job, kind, call):
    settings, documents = job[0] | {"fields": support.ALL_FIELDS}, job[1]
    model = prepare_model(models.tiny(kind).train(), batchring.Loader(**settings))
    assert_trains_as_alone(model, batchring.Loader(**settings), documents, CALLS[call])
    batch = next(batchring.Loader(**settings))
    for other in (models.tiny(kind), models.tiny(kind).base_model):
        with pytest.raises(batchring.SettingsError, match=r"hf.prepare_model\(model, loader\)"):
            other(**CALLS[call](batch))


def test_neither_a_refusal_nor_a_wrapper_lets_a_batch_through(job):
    loader, refused = batchring.Loader(**job[0]), models.tiny("mamba")
    with pytest.raises(batchring.SettingsError, match="see those before it"):
        prepare_model(refused, loader)
    batch = next(loader)
    for model in (refused, with_lora(models.tiny("mamba")), with_lora(models.tiny("bloom"))):
        for inputs in (batch, batch.for_transformers()):
            with pytest.raises(batchring.SettingsError, match="first call"):
                model(**inputs)
    assert prepare_model(refused, loader, check=False)(**batch).loss > 0


def test_other_uses_of_a_batch_need_no_preparation(job):
    batch, model = next(batchring.Loader(**job[0])), models.tiny("llama")
    assert list(dict(batch)) == ["input_ids", "labels", "position_ids", "cu_seqlens"]
    assert models.Recurrent(heeds_seq_idx=False)(**batch).shape == (4, 24, 8)
    assert model(batch["input_ids"][:1, :2]).logits.isfinite().all()
    padded = next(batchring.Loader(**job[0], packing="pad"))
    assert model(padded["input_ids"], labels=padded["labels"]).loss > 0
    torch.save(dict(batch), file := io.BytesIO())
    assert_close(torch.load(io.BytesIO(file.getvalue())), dict(batch))


def test_a_call_that_lacks_something_says_what(job):
    loader = batchring.Loader(**job[0], global_batch_size=8)
    model = prepare_model(models.tiny("llama"), loader)
    with pytest.raises(batchring.SettingsError, match=r"batch.to\(model.device\)"):
        model(**CALLS["copied"](next(loader)))
    with pytest.raises(batchring.SettingsError, match=r"fields=\[.*'cu_seqlens'\]"):
        model(**next(batchring.Loader(**job[0], fields=["input_ids", "labels"])))


class MeanLoss(torch.nn.Module):
    """A wrapper that computes a mean of its own."""

    def __init__(self):
        super().__init__()
        self.inner = models.tiny("llama")

    def forward(self, input_ids, labels=None, **others):
        output = self.inner(input_ids, **others)
        if labels is not None:
            logits, targets = output.logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten()
            output["loss"] = torch.nn.functional.cross_entropy(logits, targets)
        return output


@pytest.mark.parametrize("call", ["adapted", "whole"])
@pytest.mark.parametrize("kind", ["llama", "bart", "wrapper"])
def test_a_steps_batches_add_up_to_its_loss_and_filler_adds_nothing(job, kind, call):
    """BART takes a mean, and does not shift its labels."""
    model = MeanLoss() if kind == "wrapper" else models.tiny(kind)
    expected = models.run_alone(model, job[1])[1]
    expected.backward()
    gradients = models.take_gradients(model)
    sizes = {"micro_batch_size": 2, "global_batch_size": 10, "packing": "pad"}
    loader = batchring.Loader(**job[0] | sizes)
    prepare_model(model, loader)
    losses = [model(**CALLS[call](batch)).loss for batch in loader]
    assert 0 in losses
    sum(losses).backward()
    assert_close(sum(losses), expected)
    assert_close(models.take_gradients(model), gradients, **CLOSE)


@pytest.fixture
def accelerator():
    """accelerate keeps its settings for the whole process."""
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    yield accelerate.Accelerator(cpu=True)
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    accelerate.state.GradientState._reset_state()


class Engine:
    """What accelerate calls of DeepSpeed's engine, which divides by its accumulation too."""

    def __init__(self, accumulation):
        self.accumulation, self.steps = accumulation, 0

    def set_gradient_accumulation_boundary(self, is_boundary):
        pass

    def backward(self, loss):
        (loss / self.accumulation).backward()

    def step(self):
        self.steps += 1


@pytest.mark.parametrize("call", ["adapted", "whole"])
@pytest.mark.parametrize("accumulation", [1, 4])
@pytest.mark.parametrize("has_deepspeed", [False, True])
def test_accelerate_gets_a_steps_gradient_and_steps_once(
    job, accelerator, has_deepspeed, accumulation, call
):
    loader = batchring.Loader(**job[0] | {"micro_batch_size": 1, "global_batch_size": 4})
    model, engine = prepare_model(models.tiny("llama"), loader), Engine(accumulation)
    models.run_alone(model, job[1])[1].backward()
    expected = models.take_gradients(model)
    accelerator.gradient_accumulation_steps = accumulation
    if has_deepspeed:
        accelerator.state.distributed_type = accelerate.DistributedType.DEEPSPEED
        accelerator.deepspeed_engine_wrapped = DeepSpeedEngineWrapper(engine)
    for batch in loader:
        accelerator.backward(model(**CALLS[call](batch)).loss)
    assert_close(models.take_gradients(model), expected, **CLOSE)
    assert engine.steps == has_deepspeed


def test_under_a_ramp_accelerate_gets_each_steps_gradient_or_is_refused(job, accelerator):
    ramp = {"micro_batch_size": 1, "global_batch_size": [[0, 1], [1, 3]]}
    loader = batchring.Loader(**job[0] | ramp, fields=support.ALL_FIELDS)
    model, sizes = prepare_model(models.tiny("llama"), loader), []
    for _, step in itertools.groupby(loader, lambda batch: batch.step):
        rows = []
        for batch in step:
            accelerator.backward(model(**batch).loss)
            rows += support.rows_of(batch)
        gradients = models.take_gradients(model)
        models.run_alone(model, list(itertools.chain(*rows)))[1].backward()
        assert_close(gradients, models.take_gradients(model), **CLOSE)
        sizes.append(batch.micro_step + 1)
    assert sizes == [1, 3]
    accelerator.gradient_accumulation_steps = 3
    with pytest.raises(batchring.SettingsError, match="set it to 1"):
        batch.for_transformers()


def test_accelerates_steps_must_be_the_loaders_except_in_evaluation(job, accelerator):
    accelerator.gradient_accumulation_steps = 4
    [batch] = batchring.Loader(**job[0])
    with pytest.raises(batchring.SettingsError, match=r"steps=4.*global_batch_size"):
        batch.for_transformers()
    with torch.no_grad():
        assert batch.for_transformers()["num_items_in_batch"] == batch.step_targets
