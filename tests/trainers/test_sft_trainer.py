"""`batchring.hf.SFTTrainer`, against TRL's own on the same conversations."""

import json

import datasets
import models
import peft
import pytest
import support
import torch
import transformers
import trl
from numbered_chats import TEMPLATE, write_chats
from torch.testing import assert_close

import batchring
import batchring.hf

CLOSE = {"rtol": 1e-3, "atol": 1e-4}
COUNT, ROWS = 10, 6
DEFAULT_LOSS = trl.SFTConfig.loss_type


@pytest.fixture(scope="module")
def tokenizer(numbers):
    return transformers.AutoTokenizer.from_pretrained(numbers, chat_template=TEMPLATE)


@pytest.fixture(scope="module")
def job(tmp_path_factory, tokenizer):
    data = write_chats(tmp_path_factory.mktemp("data") / "data.jsonl", COUNT)
    return {"data": data, "tokenizer": tokenizer, "seq_len": 32, "micro_batch_size": 1}


def config(folder, **changes):
    arguments = {
        "num_train_epochs": 2,
        "learning_rate": 0.05,
        "optim": "sgd",
        "max_grad_norm": 0,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
        "use_cpu": True,
        "bf16": False,
    }
    return trl.SFTConfig(str(folder), **arguments | changes)


def lora():
    return peft.LoraConfig(target_modules="all-linear", r=2, task_type="CAUSAL_LM")


def logged(trainer, key):
    return [entry[key] for entry in trainer.state.log_history if key in entry]


@pytest.mark.parametrize(
    ("kind", "has_lora", "loss_type"),
    [("llama", False, "nll"), ("mistral", True, "dft"), ("bloom", True, "nll")],
)
def test_it_gives_trls_own_loss(tmp_path, job, tokenizer, kind, has_lora, loss_type):
    """A step is the whole data: for TRL one padded batch, for the loader packed rows and filler."""

    def train(trainer_class, data, held_out, **changes):
        trainer = trainer_class(
            models.tiny(kind),
            config(tmp_path, loss_type=loss_type, eval_strategy="epoch", **changes),
            train_dataset=data,
            eval_dataset=held_out,
            processing_class=tokenizer,
            peft_config=lora() if has_lora else None,
        )
        trainer.train()
        return trainer

    data = datasets.Dataset.from_list(list(map(json.loads, job["data"].read_text().splitlines())))
    sizes = {"per_device_train_batch_size": COUNT, "per_device_eval_batch_size": COUNT}
    theirs = train(trl.SFTTrainer, data, data, assistant_only_loss=True, **sizes)
    loader = batchring.Loader(**job, global_batch_size=ROWS)
    held_out = batchring.Loader(**job | {"micro_batch_size": ROWS}, global_batch_size=2 * ROWS)
    ours = train(batchring.hf.SFTTrainer, loader, held_out, gradient_accumulation_steps=ROWS)

    assert loader.stats()["filler_rows"] > 0 and len(logged(ours, "loss")) == 2
    for key in ("loss", "eval_loss", "eval_entropy", "eval_mean_token_accuracy"):
        assert logged(ours, key) == pytest.approx(logged(theirs, key), rel=1e-3), key
    assert_close(ours.model.state_dict(), theirs.model.state_dict(), **CLOSE)
    assert ours.evaluate(held_out)["eval_loss"] == logged(ours, "eval_loss")[1]


@pytest.mark.parametrize("smoothing", [0.0, 0.1])
def test_it_trains_as_on_documents_alone_and_resumes(tmp_path, numbered, tokenizer, smoothing):
    """It needs none of TRL's own data code, and so holds any release to the same."""
    job, documents = numbered([5, 9, 3, 12, 7], micro_batch_size=1, global_batch_size=4)
    model, losses = models.tiny("llama"), []
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    for _ in range(2):
        logits = torch.cat([it[:-1] for it in models.run_alone(model, documents)[0]])
        targets = torch.tensor([id for ids in documents for id in ids[1:]])
        losses.append(torch.nn.functional.cross_entropy(logits, targets, label_smoothing=smoothing))
        losses[-1].backward()
        optimizer.step()
        optimizer.zero_grad()

    for checkpoint in None, str(tmp_path / "checkpoint-1"):
        changes = {"gradient_accumulation_steps": 4, "label_smoothing_factor": smoothing}
        changes |= {"save_strategy": "epoch", "lr_scheduler_type": "constant"}
        arguments = config(tmp_path, **changes, loss_type="nll" if smoothing else DEFAULT_LOSS)
        loaders = batchring.Loader(**job), batchring.Loader(**job)
        trainer = batchring.hf.SFTTrainer(
            models.tiny("llama"), arguments, None, *loaders, processing_class=tokenizer
        )
        assert trainer.evaluate()["eval_loss"] == pytest.approx(losses[0].item(), rel=1e-4)
        trainer.train(checkpoint)
        assert logged(trainer, "loss") == pytest.approx([it.item() for it in losses], rel=1e-4)
        assert_close(trainer.model.state_dict(), model.state_dict(), **CLOSE)


@pytest.mark.parametrize("trainer_class", ["Trainer", "SFTTrainer"])
def test_a_routers_loss_weighs_the_same_however_a_step_is_cut(tmp_path, tokenizer, trainer_class):
    """The rows are equal, and so is the router's loss on any of them. The step has filler too."""
    data = tmp_path / "data.jsonl"
    data.write_text((json.dumps({"input_ids": list(range(5, 11))}) + "\n") * 3)

    def train(rows):
        model = models.tiny("mixtral", output_router_logits=True, router_aux_loss_coef=1.0)
        loader = batchring.Loader(data, seq_len=8, micro_batch_size=rows, global_batch_size=6)
        arguments = config(tmp_path, max_steps=1, gradient_accumulation_steps=6 // rows)
        make = getattr(batchring.hf, trainer_class)
        loss = make(model, arguments, None, loader, processing_class=tokenizer).train()[1]
        return loss, model.state_dict()

    ids = torch.arange(5, 11)[None]
    alone = models.tiny("mixtral", output_router_logits=True, router_aux_loss_coef=1.0)
    whole = train(6)
    assert whole[0] == pytest.approx(alone(ids, labels=ids).loss.item(), rel=1e-4)
    for rows in (1, 2):
        assert_close(train(rows), whole, **CLOSE)


@pytest.mark.filterwarnings("ignore:`return_outputs=True`")
def test_metrics_get_packed_rows_without_filler(tmp_path, job, tokenizer):
    trainer = batchring.hf.SFTTrainer(
        models.tiny("llama"),
        config(tmp_path),
        train_dataset=batchring.Loader(**job),
        eval_dataset={"chats": batchring.Loader(**job | {"micro_batch_size": ROWS})},
        processing_class=tokenizer,
        compute_metrics=lambda found: {"rows": len(found.predictions)},
    )
    assert trainer.evaluate()["eval_chats_rows"] == len(support.read_rows(job)[0]) < ROWS


def test_what_would_have_no_effect_or_would_leak_is_refused(tmp_path, job, tokenizer):
    def make(kind="llama", options=None, **changes):
        options = {"processing_class": tokenizer, **(options or {})}
        arguments, loader = config(tmp_path, **changes), batchring.Loader(**job)
        return batchring.hf.SFTTrainer(models.tiny(kind), arguments, None, loader, **options)

    make(packing=True, max_length=32)
    for changes, said in [
        ({"assistant_only_loss": True}, "use the loader's train_on"),
        ({"completion_only_loss": False}, "use the loader's train_on"),
        ({"dataset_text_field": "body"}, "use the loader's text_key"),
        ({"max_length": 16}, "use the loader's seq_len"),
        ({"options": {"formatting_func": str}}, "formatting_func"),
        ({"gradient_accumulation_steps": 2}, "global_batch_size=2"),
        ({"kind": "mamba"}, "see those before it"),
    ]:
        with pytest.raises(batchring.SettingsError, match=said):
            make(**changes)
