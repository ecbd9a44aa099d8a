"""`batchring.hf.Trainer`, against a loop that runs each document alone."""

import itertools
import json
import os
import sys
from pathlib import Path

import models
import pytest
import support
import tokenizers
import torch
import transformers
from launching import ON_CPU, TORCHRUN, free_port, launch
from numbered_chats import TEMPLATE, write_chats
from saving import gz, save
from torch.testing import assert_close

import batchring
import batchring.hf

STEP_ROWS, EPOCHS, RATE = 4, 2, 0.05
CLOSE = {"rtol": 1e-3, "atol": 1e-4}


def make_trainer(job, folder, world_size=1, model=None, options=None, **changes):
    arguments = {
        "gradient_accumulation_steps": STEP_ROWS // world_size,
        "num_train_epochs": EPOCHS,
        "learning_rate": RATE,
        "optim": "sgd",
        "lr_scheduler_type": "constant",
        "max_grad_norm": 0,
        "logging_steps": 1,
        "save_steps": 1,
        "report_to": "none",
        "disable_tqdm": True,
        "use_cpu": True,
    }
    return batchring.hf.Trainer(
        model=model or models.tiny("llama"),
        args=transformers.TrainingArguments(folder, **arguments | changes),
        train_dataset=batchring.Loader(
            **{"global_batch_size": STEP_ROWS} | job, micro_batch_size=1
        ),
        eval_dataset=batchring.Loader(**job, micro_batch_size=4),
        **options or {},
    )


def count_targets(prediction):
    assert prediction.predictions.shape[:2] == prediction.label_ids.shape
    return {"rows": len(prediction.label_ids), "targets": (prediction.label_ids >= 0).sum().item()}


@pytest.fixture(scope="module")
def job(tmp_path_factory, numbers):
    data = tmp_path_factory.mktemp("data") / "data.jsonl"
    support.write_numbered(data, support.random_lengths(3, 18, 14))
    return {"data": str(data), "tokenizer": str(numbers), "seq_len": 16}


@pytest.fixture(scope="module")
def expected(job):
    """Each step's loss, the last weights, and what they give on the data."""
    model, losses = models.tiny("llama"), []
    optimizer = torch.optim.SGD(model.parameters(), lr=RATE)
    with support.open_loader(job, micro_batch_size=STEP_ROWS) as loader:
        for batch in itertools.chain(*[loader] * EPOCHS):
            loss = models.run_alone(model, list(itertools.chain(*support.rows_of(batch))))[1]
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.item())
        assert loader.stats()["filler_rows"] > 0
    rows, _ = support.read_rows(job, micro_batch_size=1)
    documents = list(itertools.chain(*rows))
    metrics = {
        "eval_loss": models.run_alone(model, documents)[1].item(),
        "eval_rows": len(rows),
        "eval_targets": sum(len(ids) - 1 for ids in documents),
    }
    return losses, model.state_dict(), metrics


def logged(history, key="loss"):
    return [entry[key] for entry in history if key in entry]


@pytest.mark.parametrize("takes_loss_arguments", [True, False])
def test_it_trains_and_evaluates_as_on_documents_alone(
    tmp_path, job, expected, takes_loss_arguments
):
    (losses, weights, metrics), model = expected, models.tiny("llama")
    model.accepts_loss_kwargs = takes_loss_arguments
    options = {"compute_metrics": count_targets, "flatten": not takes_loss_arguments}
    trainer = make_trainer(
        job, tmp_path, model=model, options=options, eval_strategy="epoch", save_strategy="no"
    )
    trainer.train()
    history = trainer.state.log_history
    assert logged(history) == pytest.approx(losses, rel=1e-4)
    assert_close(model.state_dict(), weights, **CLOSE)
    assert [entry["epoch"] for entry in history if "eval_loss" in entry] == [1, 2]
    assert {key: logged(history, key)[-1] for key in metrics} == pytest.approx(metrics, rel=1e-4)
    assert len(trainer.predict(trainer.eval_dataset).predictions) == metrics["eval_rows"]


def test_it_resumes_without_replay(tmp_path, job, expected):
    losses, weights, _ = expected
    straight = make_trainer(job, tmp_path)
    straight.train()
    first_epoch = logged(straight.state.log_history, "epoch").index(1) + 1
    for step in (1, first_epoch, first_epoch + 1, len(losses)):
        trainer = make_trainer(job, tmp_path / "again", max_steps=len(losses), save_strategy="no")
        checked = trainer.train_dataset.stats()["batches"]
        trainer.train(str(tmp_path / f"checkpoint-{step}"))
        assert_close(trainer.model.state_dict(), weights, **CLOSE)
        assert (
            trainer.train_dataset.stats()["batches"] - checked == (len(losses) - step) * STEP_ROWS
        )

    saved = tmp_path / "checkpoint-1" / "trainer_state.json"
    saved.write_text(saved.read_text().replace("batchring.Loader", "other"))
    with pytest.raises(batchring.StateError, match="no loader's state"):
        make_trainer(job, tmp_path / "again").train(str(saved.parent))


def test_it_replans_a_checkpoint_and_resumes_plainly_after_that(tmp_path, job):
    def train(job, folder, checkpoint=None, **options):
        trainer, steps = make_trainer(job, tmp_path / folder, options=options), {}

        def record(model, _, inputs):
            words = [it for it in inputs["input_ids"].ravel().tolist() if it >= support.FIRST_WORD]
            steps.setdefault(trainer.state.global_step, []).extend(words)

        trainer.model.register_forward_pre_hook(record, with_kwargs=True)
        trainer.train(checkpoint and str(tmp_path / checkpoint))
        assert (trainer.state.global_step, round(trainer.state.epoch)) == (max(steps) + 1, EPOCHS)
        return list(steps.values())

    old, longer = train(job | {"seq_len": 8}, "old"), job | {"seq_len": 12}
    with pytest.raises(batchring.StateError, match="replan=True"):
        train(longer, "refused", "old/checkpoint-2")
    new = train(longer, "new", "old/checkpoint-2", replan=True)
    assert sorted(itertools.chain(*old[:2], *new)) == sorted(itertools.chain(*old))
    for step in (3, len(new) + 1):
        assert train(longer, "again", f"new/checkpoint-{step}") == new[step - 2 :]


def test_a_checkpoint_of_stream_version_1_goes_on_in_it(tmp_path, job):
    lines = Path(job["data"]).read_bytes().splitlines(True)
    for at in range(6):
        save(tmp_path / f"data/{at}.jsonl.gz", gz(b"".join(lines[at::6])))
    job = job | {"data": tmp_path / "data", "shuffle_tokens": 40}
    with support.new_loader(**job, micro_batch_size=1, stream_version=1) as loader:
        start = support.in_format_1(loader.state_dict())
    old, new = make_trainer(job | {"state": start}, tmp_path), make_trainer(job, tmp_path / "new")
    resumed = make_trainer(job, tmp_path / "again")
    old.train()
    new.train()
    resumed.train(str(tmp_path / "checkpoint-1"))
    losses = logged(old.state.log_history)
    assert logged(resumed.state.log_history) == pytest.approx(losses, rel=1e-4)
    assert logged(new.state.log_history) != pytest.approx(losses, rel=1e-4)


def test_a_loader_that_has_moved_resumes_or_goes_on(tmp_path, job, expected):
    first = make_trainer(job, tmp_path)
    first.train()

    def another():
        return batchring.hf.Trainer(models.tiny("llama"), first.args, None, first.train_dataset)

    resumed = another()
    assert resumed.train(str(tmp_path / "checkpoint-2")).global_step == len(expected[0])
    assert_close(resumed.model.state_dict(), expected[1], **CLOSE)

    later = another()
    later.train()
    epochs = [entry["epoch"] for entry in later.state.log_history if "loss" in entry]
    assert 2 < epochs[0] < 3 and epochs[-1] == 4


def test_a_skip_holds_or_is_refused(tmp_path, job, expected):
    def train(checkpoint=None, state=None, skip=0, **changes):
        trainer, steps = make_trainer(job, tmp_path, save_steps=2, **changes), []
        loader = trainer.train_dataset
        if state:
            loader.load_state_dict(state)
        loader.skip_steps(skip)
        trainer.model.register_forward_pre_hook(lambda *_: steps.append(loader.state_dict()))
        trainer.train(checkpoint and str(tmp_path / checkpoint))
        return steps[::STEP_ROWS]

    whole = train(skip=1)
    assert len(whole) == len(expected[0]) - 1
    # The same script again, as after a crash.
    assert train("checkpoint-2", skip=1, save_strategy="no") == whole[2:]
    for state, skip in [(whole[1], 1), (None, 2)]:
        with pytest.raises(batchring.StateError, match=r"was moved.*ignore_data_skip=True"):
            train("checkpoint-2", state, skip)
    skipped = train("checkpoint-2", whole[1], 1, ignore_data_skip=True)
    assert 0 < len(skipped) <= len(whole[2:]) and skipped == whole[-len(skipped) :]


def test_the_tokenizer_that_is_saved_is_the_loaders(tmp_path, job):
    def make(tokenizer, **changes):
        return make_trainer(job | changes, tmp_path, options={"processing_class": tokenizer})

    def load():
        return transformers.AutoTokenizer.from_pretrained(job["tokenizer"])

    padded, longer, splitting = load(), load(), load()
    padded.add_special_tokens({"pad_token": "<filler>"})
    make(padded)
    longer.add_tokens(["tide"])
    splitting.backend_tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Digits(True)
    for tokenizer, said in [(longer, r"it has \d+ ids"), (splitting, "other ids")]:
        with pytest.raises(batchring.SettingsError, match=f"{said}.*tokenizer=processing_class"):
            make(tokenizer)
        make_trainer(
            job | {"tokenizer": tokenizer}, tmp_path, options={"processing_class": tokenizer}
        )

    chats = write_chats(tmp_path / "chats.jsonl", 2)
    (tmp_path / "template.jinja").write_text(TEMPLATE)
    other = load()
    other.chat_template = "{{ messages }}"
    make(other, data=chats, chat_template=tmp_path / "template.jinja").save_model()
    assert transformers.AutoTokenizer.from_pretrained(tmp_path).chat_template == TEMPLATE


def test_a_model_that_leaks_is_mended_or_refused(tmp_path, job):
    bloom = make_trainer(job, tmp_path, model=models.tiny("bloom"))
    assert batchring.check_isolation(bloom.model, bloom.train_dataset)
    with pytest.raises(batchring.SettingsError, match="see those before it"):
        make_trainer(job, tmp_path, model=models.tiny("mamba"))

    unchecked = make_trainer(job, tmp_path, options={"prepare_model": False})
    assert unchecked.evaluate() and unchecked.model.config._attn_implementation == "sdpa"

    padded = make_trainer(job | {"packing": "pad"}, tmp_path, model=models.tiny("mamba"))
    assert padded.evaluate()["eval_loss"] > 0
    with pytest.raises(batchring.SettingsError, match="see those before it"):
        padded.evaluate(batchring.Loader(**job, micro_batch_size=1))


def test_a_model_that_cannot_be_checked_is_refused_before_its_first_step(tmp_path, job):
    def insist(_, arguments, options):
        options["position_ids"]

    model = models.tiny("llama")
    model.register_forward_pre_hook(insist, with_kwargs=True)
    trainer = make_trainer(job, tmp_path, model=model, max_steps=1, save_strategy="no")
    with pytest.raises(batchring.SettingsError, match=r"could not check.*prepare_model=False"):
        trainer.train()
    assert trainer.state.global_step == 0
    options = {"options": {"prepare_model": False}, "max_steps": 1, "save_strategy": "no"}
    assert make_trainer(job, tmp_path, model=model, **options).train().global_step == 1


def test_each_model_of_model_init_is_prepared(tmp_path, job):
    first = make_trainer(job, tmp_path, max_steps=1, save_strategy="no")
    trainer = batchring.hf.Trainer(
        args=first.args, train_dataset=first.train_dataset, model_init=lambda: models.tiny("bloom")
    )
    trainer.train()
    assert batchring.check_isolation(trainer.model, trainer.train_dataset)


def test_a_loss_that_ignores_the_steps_targets_is_replaced(tmp_path, job, expected):
    model = models.tiny("llama")
    summed = model.loss_function
    model.loss_function = lambda num_items_in_batch=None, **others: summed(**others)
    trainer = make_trainer(job, tmp_path, model=model, save_strategy="no")
    trainer.train()
    assert_close(model.state_dict(), expected[1], **CLOSE)


@pytest.mark.slow
def test_two_processes_train_and_evaluate_as_one_and_one_resumes_them(tmp_path, job, expected):
    losses, weights, metrics = expected
    launcher = [*TORCHRUN, *launch(free_port(), processes=2)]
    support.run(*launcher, __file__, json.dumps(job), tmp_path, env=ON_CPU)
    trainer = make_trainer(job, tmp_path / "again", save_strategy="no")
    trainer.train(str(tmp_path / "DDP/checkpoint-2"))
    assert_close(trainer.model.state_dict(), weights, **CLOSE)

    norms = logged(trainer.state.log_history, "grad_norm")
    for run in "DDP", "FSDP2":
        history = json.loads((tmp_path / f"{run}.json").read_text())
        assert logged(history) == pytest.approx(losses, rel=1e-4), run
        assert logged(history, "grad_norm") == pytest.approx(norms, rel=1e-3), run
        found = {key: logged(history, key)[-1] for key in metrics}
        assert found == pytest.approx(metrics, rel=1e-4), run


@pytest.mark.parametrize(("repeat", "length"), [(True, {"max_steps": 1000}), (False, {})])
def test_training_ends_with_a_limited_stream(tmp_path, job, repeat, length):
    job = job | {"repeat": repeat, "max_passes": 2}
    trainer = make_trainer(job, tmp_path, save_strategy="no", num_train_epochs=3, **length)
    steps = trainer.train_dataset.count_steps()
    assert trainer.train().global_step == steps < 1000
    assert trainer.train_dataset.state_dict()["step"] == steps
    assert trainer.evaluate()["eval_loss"] == trainer.evaluate()["eval_loss"] > 0


def test_what_would_go_wrong_is_refused(tmp_path, job):
    with pytest.raises(batchring.SettingsError, match="global_batch_size=2"):
        make_trainer(job, tmp_path, gradient_accumulation_steps=2)
    with pytest.raises(batchring.SettingsError, match="cannot follow a schedule"):
        make_trainer(job | {"global_batch_size": [[0, 4], [3, 8]]}, tmp_path)
    with pytest.raises(batchring.SettingsError, match="rank 1 of 2"):
        make_trainer(job | {"rank": 1, "world_size": 2}, tmp_path)
    with pytest.raises(batchring.SettingsError, match="set max_steps"):
        make_trainer(job | {"repeat": True}, tmp_path)
    with pytest.raises(batchring.SettingsError, match="make the loader with seed=3"):
        make_trainer(job, tmp_path, data_seed=3)
    make_trainer(job | {"seed": 3}, tmp_path, data_seed=3)
    staged = models.tiny("llama")
    staged.config.distributed_config = transformers.distributed.DistributedConfig(pp_size=2)
    with pytest.raises(batchring.SettingsError, match="leave pp_size out"):
        make_trainer(job, tmp_path, model=staged)
    with pytest.raises(batchring.SettingsError, match="sees later tokens"):
        make_trainer(job, tmp_path, model=models.encoder())
    trainer = make_trainer(job | {"repeat": True}, tmp_path, max_steps=7, save_strategy="no")
    assert trainer.train().global_step == 7
    with pytest.raises(batchring.SettingsError, match="never end"):
        trainer.evaluate()
    with pytest.raises(batchring.SettingsError, match="move the training loader"):
        trainer.evaluate(trainer.train_dataset)


def one_of_two_processes(job, folder):
    def run(name, model=None, **changes):
        options = {"compute_metrics": count_targets}
        trainer = make_trainer(job, f"{folder}/{name}", 2, model, options, **changes)
        # After this, transformers' own Trainer would leave the gradients unsummed.
        trainer.evaluate()
        trainer.train()
        trainer.evaluate()
        if trainer.is_world_process_zero():
            Path(folder, f"{name}.json").write_text(json.dumps(trainer.state.log_history))

    def sharded():
        config = transformers.distributed.DistributedConfig(fsdp_size=2)
        model = transformers.AutoModelForCausalLM.from_pretrained(start, distributed_config=config)
        assert isinstance(model, torch.distributed.fsdp.FSDPModule)
        return model

    models.tiny("llama").save_pretrained(start := f"{folder}/start-{os.environ['RANK']}")
    run("DDP")
    # transformers cannot save the optimizer of a model that it has sharded.
    run("FSDP2", sharded(), save_strategy="no")
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    one_of_two_processes(json.loads(sys.argv[1]), sys.argv[2])
