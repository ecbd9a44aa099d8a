"""Trainers that read ahead are refused before their first step, as a resume would lose a batch."""

import accelerate
import lightning
import pytest
import pytorch_lightning
import torch
from torch.utils.data import DataLoader, IterableDataset

import batchring

QUIET = {
    "accelerator": "cpu",
    "max_epochs": 1,
    "logger": False,
    "enable_checkpointing": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
}


class Wrapper(IterableDataset):
    def __init__(self, loader):
        self.loader = loader

    def __iter__(self):
        return (dict(batch) for batch in self.loader)


def wrapped(loader):
    return DataLoader(Wrapper(loader), batch_size=None)


def module_of(package):
    class Counter(package.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight, self.trained, self.validated = torch.nn.Parameter(torch.ones(1)), 0, 0

        def training_step(self, batch):
            self.trained += 1
            return self.weight.sum()

        def validation_step(self, batch):
            self.validated += 1

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=1)

    return Counter()


@pytest.fixture
def loader(numbered):
    with batchring.Loader(**numbered([16] * 10, device="cpu")[0]) as loader:
        yield loader


@pytest.mark.parametrize("package", [lightning.pytorch, pytorch_lightning])
@pytest.mark.parametrize("given_as", ["itself", "wrapped", "counted", "begun", "validation"])
def test_lightnings_fit_needs_the_data_module(loader, package, given_as):
    if given_as == "counted":
        loader.count_steps()
    if given_as == "begun":
        next(loader)
    data = {"wrapped": [wrapped(loader)], "validation": [DataLoader([0]), loader]}
    module, before = module_of(package), loader.state_dict()
    with pytest.raises(batchring.SettingsError, match=r"batchring\.lightning\.DataModule"):
        package.Trainer(**QUIET).fit(module, *data.get(given_as, [loader]))
    assert module.trained == 0 and loader.state_dict() == before


def test_lightning_may_validate_on_a_plain_loader(loader):
    module = module_of(lightning.pytorch)
    lightning.Trainer(**QUIET).validate(module, loader, verbose=False)
    assert module.validated == 5


def test_a_wrapper_is_refused_only_behind_accelerate(loader):
    accelerator = accelerate.Accelerator(cpu=True)
    with pytest.raises(batchring.SettingsError, match="accelerate has prepared"):
        next(iter(accelerator.prepare(wrapped(loader))))
    assert len(list(wrapped(loader))) == 5
    # A loop over other prepared data may read a loader, as for a validation.
    for _ in accelerator.prepare(DataLoader([0, 1])):
        assert len(list(iter(loader))) == 5
