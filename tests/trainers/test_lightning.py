"""`batchring.lightning.DataModule`, under Lightning's own Trainer."""

import itertools
import logging
import pickle
from functools import partial

import lightning
import models
import pytest
import support
import torch
from torch.testing import assert_close

import batchring
from batchring.hf import prepare_model
from batchring.lightning import DataModule

EPOCHS = 3
QUIET = {
    "accelerator": "cpu",
    "logger": False,
    "enable_checkpointing": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
}
logging.getLogger("lightning").setLevel(logging.ERROR)


@pytest.fixture(scope="module")
def job(tmp_path_factory, numbers):
    data = tmp_path_factory.mktemp("data") / "data.jsonl"
    support.write_numbered(data, support.random_lengths(3, 5, 14))
    return {"data": data, "tokenizer": numbers, "seq_len": 16, "micro_batch_size": 1}


def data_module(job, validates=True, **settings):
    validation = partial(batchring.Loader, **job, seed=1) if validates else None
    return DataModule(partial(batchring.Loader, **job | settings), validation)


def ids_of(batch):
    return batch["input_ids"].tolist()


class Recorder(lightning.LightningModule):
    """Its weight depends on the batches, on their order, and on how they are grouped in steps."""

    def __init__(self):
        super().__init__()
        self.weight, self.trained, self.validated = torch.nn.Parameter(torch.zeros(16)), [], []
        self.stepped = 0

    def training_step(self, batch, index):
        self.trained.append((self.current_epoch, index, ids_of(batch)))
        return (self.weight - batch["input_ids"][0]).square().mean()

    def on_before_optimizer_step(self, _):
        self.stepped = len(self.trained)

    def on_validation_start(self):
        self.validated.append([])

    def validation_step(self, batch):
        self.validated[-1].append(ids_of(batch))

    def configure_optimizers(self):
        if self.trainer.max_steps == 5:
            # As for a schedule. It opens the data before Lightning has restored its counts.
            assert self.trainer.estimated_stepping_batches == 5
        optimizer = torch.optim.SGD(self.parameters(), lr=1)
        return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)]


class SaveEverywhere(lightning.Callback):
    def __init__(self, folder):
        self.folder, self.saved = folder, []

    def save(self, hook, trainer, module):
        if not trainer.sanity_checking:
            file = self.folder / f"{len(self.saved)}-{hook}.ckpt"
            trainer.save_checkpoint(file)
            self.saved.append((file, module.stepped))

    def on_train_epoch_start(self, trainer, module):
        self.save("epoch-start", trainer, module)

    def on_train_batch_start(self, trainer, module, *_):
        self.save("batch-start", trainer, module)

    def on_train_batch_end(self, trainer, module, *_):
        self.save("batch-end", trainer, module)

    def on_validation_end(self, trainer, module):
        self.save("validation-end", trainer, module)

    def on_train_epoch_end(self, trainer, module):
        self.save("epoch-end", trainer, module)


@pytest.mark.filterwarnings("error:.*not resumable")
@pytest.mark.filterwarnings("ignore:You defined a `validation_step`")
@pytest.mark.parametrize(
    ("settings", "options", "validates"),
    [
        ({}, {"max_epochs": EPOCHS}, False),
        ({}, {"max_epochs": EPOCHS, "max_steps": 100, "accumulate_grad_batches": 2}, True),
        ({"global_batch_size": 2}, {"max_steps": 5, "accumulate_grad_batches": 2}, False),
        ({}, {"max_epochs": EPOCHS, "val_check_interval": 2}, True),
        ({}, {"max_epochs": EPOCHS, "limit_train_batches": 2}, False),
        ({"repeat": True}, {"max_steps": 7, "val_check_interval": 3}, True),
    ],
    ids=["epochs", "odd-steps", "accumulated", "interval", "limited", "endless"],
)
def test_a_run_resumes_exactly_from_any_checkpoint(tmp_path, job, settings, options, validates):
    def fit(checkpoint=None, callbacks=()):
        module = Recorder()
        trainer = lightning.Trainer(**QUIET, **options, callbacks=list(callbacks))
        trainer.fit(module, data_module(job, validates, **settings), ckpt_path=checkpoint)
        return module

    saver = SaveEverywhere(tmp_path)
    straight = fit(callbacks=[saver])
    with batchring.Loader(**job | settings) as loader:
        stream = itertools.islice(itertools.chain(*[loader] * 9), len(straight.trained))
        assert [ids for *_, ids in straight.trained] == list(map(ids_of, stream))
    held_out = list(map(ids_of, batchring.Loader(**job, seed=1)))
    assert len(straight.trained) > len(held_out) > 2

    for file, stepped in saver.saved:
        resumed = fit(file)
        assert resumed.trained == straight.trained[stepped:], file.name
        assert torch.equal(resumed.weight, straight.weight), file.name
        assert all(batches in (held_out, held_out[:2]) for batches in resumed.validated)
    # The first is the sanity check, which stops early.
    assert all(batches == held_out for batches in straight.validated[1:])
    assert (len(straight.validated) > 2) == validates


def test_a_run_that_max_steps_stopped_goes_on_inside_its_epoch(tmp_path, job):
    straight, stopped, resumed = Recorder(), Recorder(), Recorder()
    lightning.Trainer(**QUIET, max_epochs=2).fit(straight, data_module(job))
    trainer, data = lightning.Trainer(**QUIET, max_steps=2), data_module(job)
    trainer.fit(stopped, data)
    trainer.validate(stopped, data, verbose=False)
    trainer.save_checkpoint(tmp_path / "last.ckpt")
    assert stopped.validated[-1] == straight.validated[-1]

    # Strategies that spawn their processes pickle it.
    data = pickle.loads(pickle.dumps(data_module(job)))
    lightning.Trainer(**QUIET, max_epochs=2).fit(resumed, data, ckpt_path=tmp_path / "last.ckpt")
    assert stopped.trained + resumed.trained == straight.trained

    again = Recorder()
    lightning.Trainer(**QUIET, max_epochs=2).fit(again, data)
    assert again.trained == straight.trained


class Llama(lightning.LightningModule):
    def __init__(self, loader):
        super().__init__()
        self.llama = prepare_model(models.tiny("llama"), loader)

    def training_step(self, batch):
        return self.llama(**batch.for_transformers()).loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1)


@pytest.mark.parametrize("precision", ["32-true", "64-true"])
def test_accumulated_losses_give_the_gradient_of_the_documents_alone(job, precision):
    [rows] = map(support.rows_of, support.open_loader(job, micro_batch_size=4))
    expected = models.tiny("llama")
    models.run_alone(expected, list(itertools.chain(*rows)))[1].backward()
    torch.optim.SGD(expected.parameters(), lr=1).step()

    module = Llama(batchring.Loader(**job))
    options = {"accumulate_grad_batches": 4, "precision": precision}
    data = data_module(job, validates=False, global_batch_size=4)
    lightning.Trainer(**QUIET, **options, max_epochs=1).fit(module, data)
    assert_close(module.llama.float().state_dict(), expected.state_dict(), rtol=1e-3, atol=1e-4)


def test_what_would_go_wrong_is_refused(tmp_path, job):
    def fit(data, checkpoint=None, **options):
        trainer = lightning.Trainer(**QUIET, max_steps=2, **options)
        trainer.fit(Recorder(), data, ckpt_path=checkpoint)
        return trainer

    with pytest.raises(batchring.SettingsError, match="functions that make a Loader"):
        DataModule(batchring.Loader(**job))
    loader = batchring.Loader(**job)
    endless = DataModule(*[partial(batchring.Loader, **job, repeat=True)] * 2)
    for data, said in [
        (DataModule(lambda: loader, lambda: loader), "must make a new"),
        (data_module(job, global_batch_size=2), "global_batch_size=1"),
        (data_module(job, global_batch_tokens=20), "global_batch_size=1"),
        (data_module(job, global_batch_size=[[0, 1], [2, 2]]), "cannot follow a schedule"),
        (data_module(job, rank=1, world_size=2), "rank 1 of 2"),
        (endless, "never end"),
    ]:
        with pytest.raises(batchring.SettingsError, match=said):
            fit(data)

    file = tmp_path / "last.ckpt"
    fit(endless, limit_val_batches=2).save_checkpoint(file)
    with pytest.raises(batchring.StateError, match="another stream"):
        lightning.Trainer(**QUIET, max_steps=3).fit(Recorder(), data_module(job), ckpt_path=file)
    torch.save({name: it for name, it in torch.load(file).items() if name != "DataModule"}, file)
    with pytest.raises(batchring.StateError, match="no loader's state"):
        fit(data_module(job), file)


def test_fit_ends_with_a_limited_stream_and_validates_with_one(job):
    make = partial(batchring.Loader, **job, repeat=True, max_passes=2)
    module, expected = Recorder(), list(map(ids_of, make()))
    trainer = lightning.Trainer(**QUIET, max_epochs=EPOCHS, num_sanity_val_steps=0)
    trainer.fit(module, DataModule(make, make))
    assert [ids for *_, ids in module.trained] == expected and module.validated == [expected]
    assert trainer.current_epoch == 1


class Manual(Recorder):
    def __init__(self):
        super().__init__()
        self.automatic_optimization, self.sizes = False, []

    def training_step(self, batch, index):
        self.manual_backward(super().training_step(batch, index))
        if batch.ends_step:
            self.optimizers().step()
            self.sizes.append(batch.micro_step + 1)


@pytest.mark.filterwarnings("ignore:You defined a `validation_step`")
def test_manual_optimization_follows_a_ramp(job):
    module, data = (
        Manual(),
        data_module(job, False, repeat=True, global_batch_size=[[0, 1], [2, 3]]),
    )
    lightning.Trainer(**QUIET, max_steps=4).fit(module, data)
    assert module.sizes == [1, 1, 3, 3]
