"""Masked models on packed batches, against the same models on each piece alone."""

import itertools

import models
import pytest
import support
import torch
import transformers
from alone import CLOSE, with_lora
from stream import characters
from torch.nn.functional import cross_entropy
from torch.testing import assert_close

import batchring
import batchring.hf
from batchring.hf import prepare_model

LENGTHS = [9, 1, 14, 30, 5, 11, 3, 13, 2, 6]
SIZES = {"vocab_size": models.VOCAB_SIZE, "max_position_embeddings": 34, "initializer_range": 0.2}
SIZES |= {"hidden_size": 32, "num_attention_heads": 4, "num_hidden_layers": 2, "pad_token_id": 0}
BERT = {"intermediate_size": 48, "hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
KINDS = {
    "bert": BERT,
    "roberta": BERT | {"pad_token_id": 1},
    "distilbert": {"hidden_dim": 48, "dropout": 0.0, "attention_dropout": 0.0},
    "modernbert": {"intermediate_size": 48, "local_attention": 6}
    | dict.fromkeys(["bos_token_id", "eos_token_id", "cls_token_id", "sep_token_id"], 2),
}


def tiny(kind, attention=None, **changes):
    config = transformers.AutoConfig.for_model(kind, **SIZES | KINDS[kind] | changes)
    torch.manual_seed(0)
    return transformers.AutoModelForMaskedLM.from_config(config, attn_implementation=attention)


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("masked")
    characters.write_texts(folder / "data.jsonl", LENGTHS)
    tokenizer = characters.write_tokenizer(folder / "tokenizer", models.VOCAB_SIZE)
    job = {"data": folder / "data.jsonl", "tokenizer": tokenizer, "objective": "masked"}
    # The step's last batch is all filler.
    job |= {"seq_len": 24, "micro_batch_size": 2, "global_batch_size": 8, "mask_rate": 0.4}
    return job | {"device": "cpu"}


def run_alone(model, job, smoothing=0.0):
    """The logits of all pieces, and the mean loss of all their targets by their weights."""
    found = []
    for batch in support.open_loader(job):
        names = "input_ids", "labels", "loss_mask", "attention_mask"
        ids, labels, weights, mask = (batch[name].flatten() for name in names)
        for at in itertools.starmap(slice, itertools.pairwise(batch["cu_seqlens"].tolist())):
            if mask[at].all():
                found.append((model(ids[None, at].clone()).logits[0], labels[at], weights[at]))
    logits, labels, weights = map(torch.cat, zip(*found, strict=True))
    losses = cross_entropy(logits, labels, reduction="none", label_smoothing=smoothing)
    return logits, losses @ weights / weights.sum()


def assert_trains_as_alone(model, job, adapt=batchring.Batch.for_transformers):
    logits, loss = run_alone(model, job)
    loss.backward()
    gradients = models.take_gradients(model)
    fields = ["input_ids", "labels", "position_ids", "cu_seqlens", "attention_mask", "loss_mask"]
    loader = batchring.Loader(**job, fields=fields)
    prepare_model(model, loader)
    found = [(model(**adapt(batch)), batch["attention_mask"] == 1) for batch in loader]
    assert_close(torch.cat([output.logits[mask] for output, mask in found]), logits, **CLOSE)
    total = sum(output.loss for output, _ in found)
    total.backward()
    assert_close(total, loss)
    assert_close(models.take_gradients(model), gradients, **CLOSE)


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("kind", KINDS)
def test_a_step_trains_as_its_pieces_alone(job, kind, attention):
    model = tiny(kind, attention).train()
    assert_trains_as_alone(
        model, job, dict if attention == "eager" else batchring.Batch.for_transformers
    )
    assert model.config._attn_implementation == f"batchring_{attention}"


@pytest.mark.parametrize("kind", ["roberta", "modernbert"])
def test_with_lora_checkpointing_and_weights(job, kind):
    model = tiny(kind).train()
    model.gradient_checkpointing_enable({"use_reentrant": False})
    assert_trains_as_alone(with_lora(model), job | {"loss_per": "document"})


def test_check_isolation_and_a_call_with_the_ids_alone(job):
    loader = batchring.Loader(**job)
    model = prepare_model(tiny("roberta").eval(), loader)
    assert batchring.check_isolation(model, loader)
    batch = next(loader)
    expected = model(**batch).logits
    assert_close(model(batch["input_ids"]).logits, expected)
    assert_close(model(batch["input_ids"], position_ids=batch["position_ids"] + 2).logits, expected)


def test_an_objective_that_does_not_fit_the_model_is_refused(job):
    next_token = job | {"objective": None, "mask_rate": None}
    masked, plain = batchring.Loader(**job), batchring.Loader(**next_token)
    with pytest.raises(batchring.SettingsError, match="sees no later tokens"):
        prepare_model(models.tiny("llama"), masked)
    with pytest.raises(batchring.SettingsError, match='objective="masked"'):
        prepare_model(tiny("bert"), plain)
    with pytest.raises(batchring.SettingsError, match="sees no later tokens"):
        prepare_model(models.tiny("llama"), plain)(**next(masked))
    with pytest.raises(batchring.SettingsError, match='objective="masked"'):
        prepare_model(tiny("bert"), masked)(**next(plain).for_transformers())
    shifting = transformers.BertLMHeadModel(tiny("bert").config)
    with pytest.raises(batchring.SettingsError, match="shifts its labels"):
        prepare_model(shifting, masked)
    assert shifting.config._attn_implementation == "sdpa"
    with pytest.raises(batchring.SettingsError, match="seq_len=32"):
        prepare_model(tiny("roberta"), batchring.Loader(**job | {"seq_len": 33}))


def arguments_in(folder, **others):
    return transformers.TrainingArguments(
        folder,
        **{"max_steps": 1, "gradient_accumulation_steps": 4, "optim": "sgd", "max_grad_norm": 0},
        **{"learning_rate": 0.5, "save_strategy": "no", "use_cpu": True, "disable_tqdm": True},
        **others,
    )


@pytest.mark.parametrize(
    ("kind", "loss_per", "smoothing", "prepares"),
    [
        ("modernbert", "token", 0.0, True),
        ("distilbert", "document", 0.0, True),
        ("roberta", "document", 0.1, True),
        ("bert", "token", 0.0, False),
    ],
)
def test_the_trainer_takes_the_step_of_the_pieces_alone(
    tmp_path, job, kind, loss_per, smoothing, prepares
):
    reference, job = tiny(kind), job | {"loss_per": loss_per}
    _, loss = run_alone(reference, job, smoothing)
    loss.backward()
    torch.optim.SGD(reference.parameters(), lr=0.5).step()

    arguments = arguments_in(tmp_path, label_smoothing_factor=smoothing)
    loaders = {name: batchring.Loader(**job) for name in ("train_dataset", "eval_dataset")}
    trainer = batchring.hf.Trainer(tiny(kind), arguments, **loaders, prepare_model=prepares)
    assert trainer.evaluate()["eval_loss"] == pytest.approx(loss.item(), rel=1e-5)
    assert trainer.train().training_loss == pytest.approx(loss.item(), rel=1e-5)
    assert_close(trainer.model.state_dict(), reference.state_dict(), **CLOSE)


def test_the_trainer_refuses_what_does_not_fit(tmp_path, job):
    masked, arguments = batchring.Loader(**job), arguments_in(tmp_path)
    with pytest.raises(batchring.SettingsError, match="sees no later tokens"):
        batchring.hf.Trainer(models.tiny("llama"), arguments, train_dataset=masked)
    plain = batchring.Loader(**job | {"objective": None, "mask_rate": None})
    with pytest.raises(batchring.SettingsError, match="two objectives"):
        batchring.hf.Trainer(tiny("bert"), arguments, train_dataset=masked).evaluate(plain)


@pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile")
@pytest.mark.parametrize("window", [None, 1, 5])
def test_the_adapters_say_what_the_dense_mask_says(job, window):
    from torch.nn.attention.flex_attention import flex_attention

    fields = [*support.ALL_FIELDS, "dense_mask", "block_mask"]
    batch = next(batchring.Loader(**job, fields=fields, sliding_window=window))
    q, k, v = torch.randn(3, 2, 2, 24, 16, generator=torch.Generator().manual_seed(0))
    expected = torch.nn.functional.scaled_dot_product_attention(q, k, v, batch["dense_mask"])
    assert_close(flex_attention(q, k, v, block_mask=batch.for_flex()), expected)

    sides = (window or -1,) * 2
    assert batch.for_varlen()["window_size"] == batch.for_varlen("torch")["window_size"] == sides
    assert not batch.for_varlen()["causal"]

    usual = next(batchring.Loader(**job)).for_megatron()
    assert torch.equal(usual["labels"], batch["labels"].clamp(min=0))
    assert torch.equal(usual["loss_mask"], batch["loss_mask"])
