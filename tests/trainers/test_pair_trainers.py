"""`batchring.hf.DPOTrainer` and `RewardTrainer`, against TRL's own on the same pairs."""

import copy
import gc
import json

import datasets
import models
import peft
import pytest
import torch
import transformers
import trl
from numbered_chats import TEMPLATE, write_pairs
from torch.testing import assert_close

import batchring
import batchring.hf
from batchring.hf._sides import Layout

pytestmark = pytest.mark.filterwarnings("ignore:each side of a pair gets a padded row")

CLOSE = {"rtol": 1e-3, "atol": 1e-4}
COUNT, ROWS = 8, 8
# TRL averages these two over its batches, so they depend on how a step is cut.
BY_BATCH = ("min_reward", "max_reward")


@pytest.fixture(scope="module", autouse=True)
def frozen_imports():
    """Trainers collect garbage often, and each time would go through all that was imported."""
    gc.freeze()
    yield
    gc.unfreeze()


@pytest.fixture(scope="module")
def tokenizer(numbers):
    return transformers.AutoTokenizer.from_pretrained(numbers, chat_template=TEMPLATE)


@pytest.fixture(scope="module")
def records(tmp_path_factory):
    path = tmp_path_factory.mktemp("data") / "data.jsonl"
    return path, write_pairs(path, COUNT)


@pytest.fixture(scope="module")
def job(records, tokenizer):
    job = {"data": records[0], "tokenizer": tokenizer, "objective": "pairs", "seq_len": 72}
    return job | {"micro_batch_size": 1, "global_batch_size": ROWS}


def make(module, model, folder, tokenizer, data, has_lora=False, **changes):
    """A trainer of `trl` or of `batchring.hf`, whose step is the whole data."""
    is_dpo = model.can_generate()
    arguments = {"num_train_epochs": 2, "learning_rate": 0.05, "optim": "sgd", "max_grad_norm": 0}
    arguments |= {"logging_steps": 1, "save_strategy": "no", "report_to": "none", "bf16": False}
    arguments |= {"disable_tqdm": True, "use_cpu": True, "pad_to_multiple_of": None}
    if module is trl:
        arguments |= {"per_device_train_batch_size": COUNT, "per_device_eval_batch_size": COUNT}
        data = held_out = datasets.Dataset.from_list(data)
    else:
        arguments["gradient_accumulation_steps"] = ROWS // data["micro_batch_size"]
        data, held_out = (batchring.Loader(**data) for _ in range(2))
    options = {"train_dataset": data, "eval_dataset": held_out, "processing_class": tokenizer}
    options["args"] = (trl.DPOConfig if is_dpo else trl.RewardConfig)(folder, **arguments | changes)
    if has_lora:
        task = "CAUSAL_LM" if is_dpo else "SEQ_CLS"
        options["peft_config"] = peft.LoraConfig(target_modules="all-linear", r=2, task_type=task)
    elif is_dpo and not changes.get("precompute_ref_log_probs"):
        options["ref_model"] = copy.deepcopy(model)
    return (module.DPOTrainer if is_dpo else module.RewardTrainer)(copy.deepcopy(model), **options)


def assert_same_training(ours, theirs):
    before = copy.deepcopy(ours.model.state_dict())
    for trainer in ours, theirs:
        trainer.train()
        trainer.evaluate()
    ignored = ("runtime", "per_second", "flos", "epoch", *BY_BATCH)
    for found, expected in zip(ours.state.log_history, theirs.state.log_history, strict=True):
        for key in (it for it in expected if not it.endswith(ignored)):
            is_tie = found["step"] == 1 and key == "rewards/accuracies"
            assert is_tie or found[key] == pytest.approx(expected[key], rel=2e-3, abs=1e-4), key
    after = ours.model.state_dict()
    assert_close(after, theirs.model.state_dict(), **CLOSE)
    assert not all(torch.allclose(before[name], it, **CLOSE) for name, it in after.items())


@pytest.mark.parametrize(
    ("kind", "layout", "rows", "changes"),
    [
        ("llama", Layout.SHARED, 1, {}),
        (
            "mistral",
            Layout.SHARED,
            2,
            {"has_lora": True, "loss_type": ["ipo", "apo_zero"], "beta": 5},
        ),
        ("gemma2", Layout.SHARED, 8, {"loss_type": ["sft", "aot"], "ld_alpha": 0.5}),
        ("mixtral", Layout.PACKED, 8, {"router_aux_loss_coef": 1.0}),
        ("bloom", Layout.PACKED, 4, {"use_weighting": True, "loss_weights": [1e5]}),
        ("mamba", Layout.PADDED, 4, {}),
    ],
)
def test_dpo_gives_trls_own_losses(tmp_path, job, records, tokenizer, kind, layout, rows, changes):
    given = models.tiny(kind), tmp_path, tokenizer
    ours = make(batchring.hf, *given, job | {"micro_batch_size": rows}, **changes)
    assert_same_training(ours, make(trl, *given, records[1], **changes))
    assert ours._layout == layout and ours.train_dataset.stats()["filler_rows"] >= 4


def scorer(kind):
    config = models.encoder().config if kind == "modernbert" else models.tiny(kind).config
    config.num_labels = 1
    return transformers.AutoModelForSequenceClassification.from_config(config)


@pytest.mark.parametrize(
    ("kind", "layout", "changes"),
    [
        ("llama", Layout.SHARED, {"has_lora": True, "center_rewards_coefficient": 0.1}),
        ("gpt2", Layout.SHARED, {}),
        ("modernbert", Layout.PADDED, {}),
    ],
)
def test_a_reward_model_gets_trls_own_losses(
    tmp_path, job, records, tokenizer, kind, layout, changes
):
    given = scorer(kind), tmp_path, tokenizer
    ours = make(batchring.hf, *given, job | {"carry": "margin", "max_segments": 12}, **changes)
    assert_same_training(ours, make(trl, *given, records[1], **changes))
    assert ours._layout == layout


def test_carried_scores_stand_for_the_reference_model(tmp_path, job, records, tokenizer):
    given, flag = (models.tiny("llama"), tmp_path, tokenizer), {"precompute_ref_log_probs": True}
    theirs = make(trl, *given, records[1], **flag)
    theirs.train_dataset.to_json(tmp_path / "scored.jsonl")
    with pytest.raises(batchring.SettingsError, match="carry="):
        make(batchring.hf, *given, job, **flag)
    scored = {"data": tmp_path / "scored.jsonl", "carry": "ref_chosen_logps,ref_rejected_logps"}
    ours = make(batchring.hf, *given, job | scored, **flag)
    assert_same_training(ours, theirs)
    assert ours.ref_model is None


def test_no_margin_is_lost_wherever_its_pair_lies(tmp_path, job, records, tokenizer):
    bare = [it | {"margin": None} for it in records[1]]
    late, plain = tmp_path / "late.jsonl", tmp_path / "plain.jsonl"
    for path, pairs in (late, bare[1:] + records[1][:1]), (plain, bare):
        path.write_text("".join(json.dumps(it) + "\n" for it in pairs))
    cached = {"data": late, "cache": tmp_path / "cache"}
    mixture = {"data": [{"path": it, "weight": 1} for it in (plain, late)], "repeat": True}

    def train(settings):
        given = scorer("llama"), tmp_path, tokenizer, job | settings
        make(batchring.hf, *given, max_steps=4).train()

    for settings in cached, cached, mixture:
        with pytest.raises(batchring.SettingsError, match=r'carry=\["margin"\]'):
            train(settings)
    train(cached | {"ignore_fields": "margin"})
    train({"data": plain})


@pytest.mark.filterwarnings("ignore:The `'keep_end'` truncation mode")
def test_what_would_train_on_something_else_is_refused(tmp_path, job, tokenizer):
    model = models.tiny("llama")
    for given, data, changes, said in [
        (model, job | {"objective": "next-token"}, {}, "change the objective"),
        (model, job, {"max_length": 16}, "use the loader's seq_len"),
        (model, job, {"truncation_mode": "keep_end"}, "use the loader's overflow"),
    ]:
        with pytest.raises(batchring.SettingsError, match=said):
            make(batchring.hf, given, tmp_path, tokenizer, data, **changes)
    loader = batchring.Loader(**job, device="cpu")
    with pytest.raises(batchring.SettingsError, match="DPOTrainer"):
        batchring.hf.Trainer(model, transformers.TrainingArguments(tmp_path), None, loader)
    assert batchring.hf.prepare_model(model, loader)(**next(loader)).loss is None
