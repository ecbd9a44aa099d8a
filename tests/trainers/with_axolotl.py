"""`batchring.axolotl` under axolotl's own `train` command, on the CPU.

test_libraries.py runs this file. axolotl patches transformers, so each run is a fork.
"""

import json
import os
import sys

import models
import pytest
import runs
import support
import torch
import transformers
import yaml
from numbered_chats import TEMPLATE, write_chats

# axolotl reads this when it is imported, and would otherwise report each run to its makers.
os.environ["AXOLOTL_DO_NOT_TRACK"] = "1"
os.environ["HF_HUB_OFFLINE"] = "1"

import axolotl.cli.train
import axolotl.core.builders
import axolotl.train

import batchring
import batchring.axolotl

RATE = 0.05


@pytest.fixture
def options(tmp_path, numbers):
    transformers.AutoTokenizer.from_pretrained(numbers, chat_template=TEMPLATE).save_pretrained(
        tmp_path / "model"
    )
    models.tiny("llama", vocab_size=support.VOCAB_SIZE).save_pretrained(tmp_path / "model")
    write_chats(tmp_path / "data.jsonl", 20)
    (tmp_path / "job.toml").write_text('data = "data.jsonl"\nholdout = 0.3\n')
    return {
        "plugins": ["batchring.axolotl.Plugin"],
        "datasets": [{"path": str(tmp_path / "job.toml")}],
        "test_datasets": [{"path": str(tmp_path / "job.toml")}],
        "batchring": {"seed": 3},
        "base_model": str(tmp_path / "model"),
        "output_dir": str(tmp_path / "out"),
        **{"sequence_len": 32, "micro_batch_size": 1, "gradient_accumulation_steps": 2},
        **{"num_epochs": 1, "logging_steps": 1, "save_steps": 1, "eval_steps": 100},
        **{"optimizer": "sgd", "learning_rate": RATE, "lr_scheduler": "constant"},
        **{"warmup_steps": 0, "max_grad_norm": 0, "save_total_limit": 100},
        **{"bf16": False, "fp16": False, "tf32": False, "attn_implementation": "sdpa"},
    }


def train(options, folder):
    """The log of the last checkpoint."""
    (folder / "config.yml").write_text(yaml.dump(options))
    sys.argv = ["axolotl"]
    axolotl.cli.train.do_cli(str(folder / "config.yml"))
    last = transformers.trainer_utils.get_last_checkpoint(options["output_dir"])
    with open(f"{last}/trainer_state.json") as file:
        return json.load(file)["log_history"]


def loss_alone(model, batch):
    """The mean loss over the batch's targets, with each document run alone."""
    documents = [ids for row in support.rows_of(batch) for ids in row]
    logits = torch.cat(models.run_alone(model, documents)[0])
    targets = torch.from_numpy(batch["shift_labels"][batch["attention_mask"] == 1])
    return torch.nn.functional.cross_entropy(logits, targets)


def test_it_trains_and_evaluates_as_on_documents_alone_and_resumes(tmp_path, options):
    model = transformers.AutoModelForCausalLM.from_pretrained(options["base_model"])
    job = {"tokenizer": options["base_model"], "seq_len": 32, "seed": 3}
    job |= {"fields": support.ALL_FIELDS, "path": tmp_path / "job.toml"}
    [held_out] = batchring.Loader.from_job(**job, micro_batch_size=20, split="validation")
    first_validation, losses = loss_alone(model, held_out).item(), []
    optimizer = torch.optim.SGD(model.parameters(), lr=RATE)
    for batch in batchring.Loader.from_job(**job, micro_batch_size=2):
        (loss := loss_alone(model, batch)).backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())

    resumed = {"resume_from_checkpoint": str(tmp_path / "out/checkpoint-1")}
    for changes in {}, resumed | {"output_dir": str(tmp_path / "again")}:
        [log] = runs.on_ranks(1, train, options | changes, tmp_path)
        assert [it["loss"] for it in log if "loss" in it] == pytest.approx(losses, rel=1e-3)
        assert log[0]["eval_loss"] == pytest.approx(first_validation, rel=1e-3) and len(losses) > 2


@pytest.mark.parametrize(
    ("changes", "said"),
    [
        ({"train_on_inputs": True}, "use the job's train_on"),
        ({"val_set_size": 0.1}, "use the job's holdout"),
        ({"shuffle_merged_datasets": False}, "use the job's shuffle"),
        ({"rl": "dpo"}, "does not support rl"),
        ({"context_parallel_size": 2}, "does not support context_parallel_size"),
        ({"datasets": [{"path": "job.toml", "type": "alpaca"}]}, "must be one job file"),
        ({"datasets": [{"path": "data.jsonl"}]}, "must be one job file"),
    ],
)
def test_what_would_have_no_effect_is_refused(changes, said):
    with pytest.raises(batchring.SettingsError, match=said):
        batchring.axolotl.Plugin().register({"datasets": [{"path": "job.toml"}]} | changes)
