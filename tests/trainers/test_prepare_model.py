"""What `prepare_model` promises for any model. test_families.py tries the families."""

import contextlib
import copy
import inspect
import pickle
import random

import models
import pytest
import support
import torch
import torch.nn.attention.varlen
from alone import CLOSE, LENGTHS, assert_trains_as_alone, with_lora
from models import Recurrent, attend_alone
from torch.distributed.fsdp import fully_shard
from torch.testing import assert_close

import batchring
from batchring import _attention
from batchring.hf import prepare_model


@pytest.fixture
def job(numbered):
    return numbered(LENGTHS, seq_len=24, micro_batch_size=4)


def prepared(kind, job, **changes):
    return prepare_model(models.tiny(kind, **changes).train(), batchring.Loader(**job))


@pytest.mark.parametrize("kind", ["gpt2", "mamba"])
def test_it_leaves_the_loader_the_weights_and_the_random_state(numbered, kind):
    loader = batchring.Loader(**numbered(LENGTHS * 2)[0])
    next(loader)
    model = models.tiny(kind, attn_pdrop=0.5).train()
    model.lm_head.eval()

    def snapshot():
        modes = [module.training for module in model.modules()]
        return loader.state_dict(), loader.stats()["batches"], modes, random.getstate()

    before, weights, rng = snapshot(), copy.deepcopy(model.state_dict()), torch.get_rng_state()
    with pytest.raises(batchring.Error) if kind == "mamba" else contextlib.nullcontext():
        prepare_model(model, loader)
    assert snapshot() == before and torch.equal(torch.get_rng_state(), rng)
    assert_close(model.state_dict(), weights, rtol=0, atol=0)
    assert all(parameter.grad is None for parameter in model.parameters())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_faint_leak_is_told_from_rounding(job, dtype):
    loader = batchring.Loader(**job[0])
    with pytest.raises(batchring.SettingsError, match="see those before it"):
        prepare_model(models.tiny("jamba", initializer_range=0.02).to(dtype), loader)
    for kind in ("llama", "mixtral", "gpt_oss"):
        model = prepare_model(models.tiny(kind).to(dtype), loader)
        assert model.config._attn_implementation in ("batchring_sdpa", "batchring_eager")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("scale", [0, 1e-6, 1e-2])
def test_weights_that_are_zero_or_small_hide_no_leak_and_come_back(job, scale, dtype):
    loader = batchring.Loader(**job[0])
    mamba, bloom = models.tiny("mamba").to(dtype), models.tiny("bloom").to(dtype)
    for name, weight in (*mamba.named_parameters(), *bloom.named_parameters()):
        if name.endswith(("out_proj.weight", "dense.weight", "conv1d.weight")):
            weight.data *= scale
    weights = copy.deepcopy([mamba.state_dict(), bloom.state_dict()])
    with pytest.raises(batchring.SettingsError, match="see those before it"):
        prepare_model(mamba, loader)
    assert prepare_model(bloom, loader).config._attn_implementation == "batchring_mask"
    assert_close([mamba.state_dict(), bloom.state_dict()], weights, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_new_encoder_still_sees_all_of_its_own_document(job, dtype):
    [batch] = loader = batchring.Loader(
        **job[0], fields=["input_ids", "position_ids", "cu_seqlens"]
    )
    model = prepare_model(models.encoder().to(dtype), loader).float().eval()
    for weight in model.parameters():
        weight.data.normal_(std=0.3)
    logits = model(**batch).logits.flatten(0, 1)
    ids = batch["input_ids"].ravel().tolist()
    for document in job[1]:
        start, alone = ids.index(document[0]), model(torch.tensor([document])).logits[0]
        assert_close(logits[start : start + len(document)], alone, **CLOSE)


@pytest.mark.parametrize("kind", ["mistral", "bloom"])
@pytest.mark.parametrize(
    "change",
    [with_lora, copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))],
    ids=["lora", "copy", "pickle"],
)
def test_it_lasts_through_what_is_done_to_a_model_later(job, kind, change):
    model = prepare_model(prepared(kind, job[0]), batchring.Loader(**job[0]))
    assert_trains_as_alone(change(model), batchring.Loader(**job[0]), job[1])


@pytest.mark.parametrize("kind", ["llama", "bloom"])
def test_a_cache_or_a_padding_mask_does_not_undo_the_boundaries(job, kind):
    model, [batch] = prepared(kind, job[0]), support.open_loader(job[0], device="cpu")
    others = {"attention_mask": batch["attention_mask"], "use_cache": True}
    loss = model(**batch.for_transformers() | others).loss
    assert_close(loss, models.run_alone(model, job[1])[1])


def test_a_model_for_padded_rows_takes_no_second_document_even_after_a_refusal(numbered):
    job, _ = numbered([8, 8], micro_batch_size=1)
    model, packed = prepared("mamba", job | {"packing": "pad"}), batchring.Loader(**job)
    with pytest.raises(batchring.SettingsError, match="see those before it"):
        prepare_model(model, packed)
    with pytest.raises(batchring.SettingsError, match="several documents in a row"):
        model(**next(packed).for_transformers())


def test_a_saved_model_loads_without_batchring(tmp_path, job):
    prepared("llama", job[0]).save_pretrained(tmp_path / "saved")
    assert "batchring" not in (tmp_path / "saved" / "config.json").read_text()


@pytest.mark.parametrize("use_reentrant", [False, True])
@pytest.mark.parametrize("kind", ["mistral", "bloom"])
def test_checkpointing_recomputes_each_batch_with_its_own_boundaries(job, kind, use_reentrant):
    settings, documents = job
    model = prepared(kind, settings)
    model.gradient_checkpointing_enable({"use_reentrant": use_reentrant})
    models.run_alone(model, documents)[1].backward()
    expected = models.take_gradients(model)
    loader = batchring.Loader(**settings | {"micro_batch_size": 1, "global_batch_size": 4})
    sum(model(**batch.for_transformers()).loss for batch in loader).backward()
    assert_close(models.take_gradients(model), expected, **CLOSE)


def test_attention_is_computed_only_within_documents(numbered, monkeypatch):
    job, documents = numbered([5, 6, 7, 9, 30, 2, 3] * 4, seq_len=250, micro_batch_size=1)
    model, scores = prepared("llama", job, num_hidden_layers=1), []

    def counted(query, key, *others, **options):
        scores.append(query.shape[0] * query.shape[2] * key.shape[2])
        return torch.nn.functional.scaled_dot_product_attention(query, key, *others, **options)

    monkeypatch.setattr(_attention, "scaled_dot_product_attention", counted)
    [batch] = batchring.Loader(**job, max_segments=100)
    assert_close(model(**batch.for_transformers()).loss, models.run_alone(model, documents)[1])
    needed = int((torch.from_numpy(batch["cu_seqlens"]).diff() ** 2).sum())
    assert needed <= sum(scores) < 2 * needed < 250**2 / 5 and len(scores) < 8


def test_the_variable_length_kernel_is_told_what_sdpa_computes(job, monkeypatch):
    """The kernel needs a GPU. Its stand-in reads the arguments as torch's manual defines them."""
    real, calls = torch.nn.attention.varlen.varlen_attn, []

    def stand_in(*arguments, **options):
        given = inspect.signature(real).bind(*arguments, **options).arguments
        query, key, value, ends = (given[it] for it in ("query", "key", "value", "cu_seq_q"))
        assert ends.dtype == torch.int32 and ends is given["cu_seq_k"]
        assert given["max_q"] == given["max_k"] >= ends.diff().max()
        assert given["window_size"][1] == 0 and given["enable_gqa"]
        calls.append(given["window_size"][0])
        key, value = key.repeat_interleave(2, 1), value.repeat_interleave(2, 1)
        query = query * given["scale"] * query.shape[-1] ** 0.5
        return attend_alone(query, key, value, ends, given["window_size"][0])

    monkeypatch.setattr(torch.nn.attention.varlen, "varlen_attn", stand_in)
    monkeypatch.setattr(_attention, "fits_varlen", lambda query, value: True)
    model = prepared("gemma3_text", job[0])
    assert_trains_as_alone(model, batchring.Loader(**job[0], max_segments=20), job[1])
    assert calls[-2:] == [models.SLIDING_WINDOW - 1, -1]


def test_dropout_is_applied_in_training(job):
    model, [batch] = prepared("gpt2", job[0], attn_pdrop=0.5), batchring.Loader(**job[0])
    first, second = (model(**batch.for_transformers()).loss for _ in range(2))
    assert first != second


def test_any_module_is_checked_and_only_what_works_is_advised(job):
    loader = batchring.Loader(**job[0])
    with pytest.raises(batchring.SettingsError, match=r"Recurrent.*pass flatten=True"):
        prepare_model(Recurrent(heeds_seq_idx=True), loader)
    flat = prepare_model(Recurrent(heeds_seq_idx=True), loader, flatten=True)
    batch = next(loader).to("cpu")
    assert_close(flat(**batch), flat(**batch.for_transformers(flatten=True)))
    with pytest.raises(batchring.SettingsError, match=r"for_transformers\(flatten=True\)"):
        flat(**batch.for_transformers())
    with pytest.raises(batchring.SettingsError, match=r'leave flatten out.*packing="pad"'):
        prepare_model(Recurrent(heeds_seq_idx=False), loader, flatten=True)
    with pytest.raises(batchring.SettingsError, match=r"could not check.*load its weights"):
        prepare_model(models.tiny("llama").to("meta"), loader)
    damaged = models.tiny("llama")
    damaged.lm_head.weight.data.fill_(torch.nan)
    with pytest.raises(batchring.SettingsError, match=r"could not check.*not finite"):
        prepare_model(damaged, loader)


def test_a_sharded_model_is_prepared_too(job, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    settings, documents = job
    model, expected = models.tiny("bloom"), models.run_alone(models.tiny("bloom"), documents)[1]
    torch.distributed.init_process_group(
        "gloo", store=torch.distributed.HashStore(), rank=0, world_size=1
    )
    try:
        mesh = torch.distributed.init_device_mesh("cpu", (1,))
        for part in (*model.transformer.h, model):
            fully_shard(part, mesh=mesh)
        loader = batchring.Loader(**settings)
        loss = prepare_model(model, loader)(**next(loader).for_transformers()).loss
        loss.backward()
    finally:
        torch.distributed.destroy_process_group()
    assert_close(loss, expected)
