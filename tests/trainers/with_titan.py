"""`batchring.titan` under torchtitan's own trainer, validator and checkpoints, on the CPU.

test_libraries.py runs this file. torchtitan has no CPU mode, so its device and its attention kernel
have stand-ins. That of the kernel keeps to the boundaries that torchtitan has made.
"""

import itertools
import json
from types import SimpleNamespace
from unittest import mock

import models
import pytest
import runs
import support
import torch
import torchtitan.tools.utils
from torch.distributed.fsdp import FSDPModule

DEVICE = mock.MagicMock()
DEVICE.get_device_name.return_value, DEVICE.memory_stats.return_value = "CPU", {}
DEVICE.get_device_properties.return_value.total_memory, DEVICE.device_count.return_value = 1, 2
DEVICE.Event.return_value.elapsed_time.return_value = 1.0
# The other modules copy these two when they are imported.
torchtitan.tools.utils.device_type, torchtitan.tools.utils.device_module = "cpu", DEVICE

from torchtitan.components.checkpointer import CheckpointManager  # noqa: E402
from torchtitan.components.data.collators import TextCollator  # noqa: E402
from torchtitan.components.data.dataset import TextSequence  # noqa: E402
from torchtitan.components.loss import CrossEntropyLoss  # noqa: E402
from torchtitan.components.optim import AdamW, Optim, OptimizersContainer  # noqa: E402
from torchtitan.components.tokenizer import HuggingFaceTokenizer  # noqa: E402
from torchtitan.components.validator import BaseValidator, Validator  # noqa: E402
from torchtitan.config import DebugConfig, PrecisionConfig, TrainingConfig  # noqa: E402
from torchtitan.config.parallelism import ParallelismConfig  # noqa: E402
from torchtitan.models.llama3 import build_model_config  # noqa: E402
from torchtitan.observability.metrics import MetricsProcessor  # noqa: E402
from torchtitan.trainer import Trainer  # noqa: E402

import batchring  # noqa: E402
from batchring.titan import DataLoader  # noqa: E402

STEPS, STEP_TOKENS = 4, 64


@pytest.fixture
def job(tmp_path):
    """It names neither a tokenizer nor `seq_len`."""
    support.write_numbered(tmp_path / "data.jsonl", support.random_lengths(0, 60, 14))
    (tmp_path / "job.toml").write_text('data = "data.jsonl"\nholdout = 0.2\n')
    return str(tmp_path / "job.toml")


@pytest.fixture(scope="module")
def assets(tmp_path_factory, numbers):
    """The tokenizer of numbers, small enough for torchtitan's smallest model."""
    folder = support.write_number_tokenizer(tmp_path_factory.mktemp("assets"))
    definition = json.loads((folder / "tokenizer.json").read_text())
    definition["model"]["vocab"] = dict(
        itertools.islice(definition["model"]["vocab"].items(), 2048)
    )
    (folder / "tokenizer.json").write_text(json.dumps(definition))
    return str(folder)


def attend(query, key, value, boundaries, *_, **__):
    return models.attend_alone(query, key, value, boundaries, -1)


def train(job, assets, out, steps=STEPS, context=16, parts=None, **options):
    """One rank's run. Returns each step's loss and documents, and each validation's loss."""
    parallelism = ParallelismConfig(**parts or {})
    model = build_model_config("debugmodel", seq_len=context, parallelism=parallelism)
    model.layers = model.layers[:1]
    config = Trainer.Config(
        model=model,
        parallelism=parallelism,
        hf_assets_path=assets,
        dump_folder=str(out),
        precision=PrecisionConfig(param_dtype="float32"),
        debug=DebugConfig(seed=0),
        loss=CrossEntropyLoss.Config(global_vocab_size=2048),
        optim=Optim.Config(
            optimizer=OptimizersContainer.Config(optimizers=[AdamW.Config(pattern=".*", lr=1e-3)])
        ),
        activation_remat=None,
        metrics=MetricsProcessor.Config(log_freq=1),
        training=TrainingConfig(
            num_tokens_per_microbatch_per_dp_rank=32,
            num_tokens_per_train_step=STEP_TOKENS,
            steps=STEPS,
            disable_accelerator_graphs=True,
        ),
        checkpointer=CheckpointManager.Config(interval=2, load_step=-1 if steps == STEPS else 2),
        dataloader=DataLoader.Config(job=job, max_num_documents=16, **options),
        validator=Validator.Config(freq=STEPS, steps=100, dataloader=DataLoader.Config(job=job)),
    )
    seen = {"losses": [], "validations": [], "words": [], "held_out": []}

    def log(metrics, step):
        for name, key in (
            ("losses", "loss_metrics/global_avg_loss"),
            ("validations", "validation_metrics/loss"),
        ):
            seen[name] += [metrics[key]] if key in metrics else []

    def look(module, inputs):
        words = [it for it in inputs[0].flatten().tolist() if it >= support.FIRST_WORD]
        seen["words" if module.training else "held_out"] += words

    def sum_gradients(module, factor):
        """Gloo cannot scale while it sums."""
        set_factor(module, factor)
        module.set_force_sum_reduction_for_comms(True)

    set_factor = FSDPModule.set_gradient_divide_factor
    with (
        mock.patch.object(FSDPModule, "set_gradient_divide_factor", sum_gradients),
        torch.compiler.set_stance("force_eager"),
        mock.patch("torchtitan.models.common.attention.attention.varlen_attn", attend),
        mock.patch("torchtitan.distributed.utils.set_pg_timeouts"),
        mock.patch("torchtitan.trainer.time.sleep"),
    ):
        trainer = config.build()
        trainer.metrics_processor.loggers = [SimpleNamespace(log=log, close=lambda: None)]
        trainer.engine.model_parts[0].register_forward_pre_hook(look)
        trainer.train()
        trainer.close()
    return seen


def test_a_run_resumes_on_fewer_ranks_and_under_another_plan(tmp_path, job, assets):
    def run(ranks, **options):
        found = runs.on_ranks(ranks, train, job, assets, tmp_path / "out", **options)
        merged = {
            name: [it for rank in found for it in rank[name]] for name in ("words", "held_out")
        }
        return SimpleNamespace(**found[0] | merged)

    def words_of(count=None, **settings):
        settings |= {"tokenizer": assets, "seq_len": 16, "micro_batch_size": 4}
        batches = itertools.islice(batchring.Loader.from_job(job, **settings), count)
        return sorted(int(it) for batch in batches for it in batch["input_ids"].flat if it > 2)

    whole = run(2)
    assert sorted(whole.words) == words_of(STEPS) and len(whole.losses) == STEPS
    # It validates after the first step and the last, each time on one pass.
    assert sorted(whole.held_out) == sorted(words_of(split="validation") * 2)

    resumed = run(1, steps=2)
    assert sorted(resumed.words + words_of(2)) == words_of(STEPS)
    assert resumed.losses == pytest.approx(whole.losses[2:], rel=1e-4)
    assert resumed.validations == pytest.approx(whole.validations[1:], rel=1e-4)

    longer = run(1, steps=2, context=32, replan=True)
    assert len(longer.losses) == 2 and set(longer.words) <= set(words_of()) - set(words_of(2))


def test_the_halves_of_a_model_read_the_same_rows(tmp_path, job, assets):
    parts = {"tensor_parallel_degree": 2}
    first, second = runs.on_ranks(2, train, job, assets, tmp_path / "out", parts=parts)
    assert first["words"] == second["words"] and len(first["losses"]) == STEPS


def build(job, assets, context=16, tokens=32, **options):
    tokenizer = HuggingFaceTokenizer.Config().build(tokenizer_path=assets)
    sizes = {"max_context_length": context, "num_tokens_per_microbatch": tokens}
    config = DataLoader.Config(job=job, **options)
    return config.build(dp_world_size=1, dp_rank=0, tokenizer=tokenizer, **sizes)


@pytest.mark.parametrize("depth", [0, 2])
def test_a_microbatch_has_the_targets_and_counts_of_torchtitans_own(job, assets, depth):
    sizes = {"num_tokens_per_microbatch": 32, "max_context_length": 16, "num_mtp_layers": depth}
    collate = TextCollator.Config().build(context=SimpleNamespace(**sizes))
    loader, fields = build(job, assets, repeat=False, num_mtp_layers=depth), support.ALL_FIELDS
    twin = batchring.Loader.from_job(
        job, tokenizer=assets, seq_len=16, micro_batch_size=2, fields=fields
    )
    for ours, batch in zip(loader, twin, strict=True):
        documents = itertools.chain(*support.rows_of(batch))
        rows = [TextSequence(input_ids=it, labels=[*it[1:], -100]) for it in documents]
        theirs = collate(rows)
        for name in "input", "labels", "positions":
            found, expected = (getattr(it, name)[~it.padding_mask] for it in (ours, theirs))
            torch.testing.assert_close(found, expected)
        for name in "loss_token_counts", "routing_token_counts":
            torch.testing.assert_close(getattr(ours, name), getattr(theirs, name))
        assert (ours.labels[ours.padding_mask] == -100).all()


def test_a_validator_of_the_users_own_gets_the_held_out_split(job, assets):
    class Own(BaseValidator):
        def validate(self):
            return build(job, assets, repeat=False)

    def words(batches):
        return sorted(int(it) for batch in batches for it in batch.flatten() if it > 2)

    settings = {"tokenizer": assets, "seq_len": 16, "micro_batch_size": 2}
    held_out = batchring.Loader.from_job(job, split="validation", **settings)
    found = words(it.input for it in Own(BaseValidator.Config()).validate())
    assert found == words(it["input_ids"] for it in held_out) != []


def test_what_would_go_wrong_is_refused(job, assets):
    for options, said in [
        ({"tokens": 40}, "a multiple of 16"),
        ({"settings": {"seq_len": 8}}, "has seq_len 8"),
        ({"settings": {"global_batch_size": 8}}, "the trainer decides global_batch_size"),
        ({"settings": {"tokenizer": "builtin"}}, "is not the trainer's"),
        ({"settings": {"objective": "masked"}}, 'cannot train objective "masked"'),
        ({"settings": {"loss_per": "document"}}, "this trainer cannot apply"),
        ({"max_num_documents": 1}, "max_num_documents is 1"),
    ]:
        with pytest.raises(batchring.SettingsError, match=said):
            next(iter(build(job, assets, **options)))
    with pytest.raises(batchring.StateError, match="replan=True"):
        build(job, assets, context=32).load_state_dict(build(job, assets).state_dict())
