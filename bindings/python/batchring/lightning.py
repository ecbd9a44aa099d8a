"""Lightning, reading from Loaders.

data = batchring.lightning.DataModule(lambda: batchring.Loader(...))
trainer.fit(model, data, ckpt_path="last")
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from ._batch import Batch
from ._errors import SettingsError, StateError
from ._loader import Loader
from ._trainers import check_rank, refuse_ramp
from ._versions import require

require("batchring.lightning", "lightning", "2.6", "3")

from lightning.pytorch import LightningDataModule  # noqa: E402

__all__ = ["DataModule"]


class _Feed:
    """What Lightning gets in place of a DataLoader. It has no length, as epochs differ in it."""

    def __init__(self, batches: Callable[[], Iterator[Batch]]) -> None:
        self.batches = batches

    def __iter__(self) -> Iterator[Batch]:
        return self.batches()

    def state_dict(self) -> dict[str, Any]:
        """The DataModule has the state. Without these two, Lightning warns that there is none."""
        return {}

    def load_state_dict(self, _: dict[str, Any]) -> None:
        pass


class _Progress(NamedTuple):
    """A point between two batches, in the loader's terms and in Lightning's."""

    loader: dict[str, Any]
    total_batches: int
    epoch: int
    epoch_batches: int
    ends_step: bool = True


class DataModule(LightningDataModule):  # type: ignore[misc]
    """Feeds Lightning's Trainer, and keeps the position in the data in its checkpoints.

    `train` and `validation` are functions that make a Loader. They are called in every process,
    once it knows its rank and device.
    """

    def __init__(
        self, train: Callable[[], Loader], validation: Callable[[], Loader] | None = None
    ) -> None:
        super().__init__()
        if not callable(train) or not (validation is None or callable(validation)):
            raise SettingsError(
                "DataModule takes functions that make a Loader, so that each process makes its "
                "own: DataModule(lambda: batchring.Loader(...))"
            )
        self._makers = {"train": train, "validation": validation}
        self._loaders: dict[str, Loader] = {}
        self._first_states: dict[str, dict[str, Any]] = {}
        # The progress after each total of batches, from the last optimizer step to what has been
        # read ahead.
        self._history: dict[int, _Progress] = {}
        self._resumed_at = 0
        if validation:
            # Lightning tells from the method's presence whether there is anything to validate.
            self.val_dataloader = self._val_dataloader

    def train_dataloader(self) -> Any:
        ranks = getattr(self.trainer.strategy, "distributed_sampler_kwargs", None) or {}
        check_rank(self._loader("train"), ranks.get("rank", 0), ranks.get("num_replicas", 1))
        return _Feed(self._training_batches)

    def _val_dataloader(self) -> Any:
        has_limit = isinstance(self.trainer.limit_val_batches, int)
        if self._loader("validation")._is_endless and not has_limit:
            raise SettingsError(
                "validation would never end: make its loader without repeat or with max_passes, "
                "or give limit_val_batches a number of batches"
            )
        return _Feed(self._validation_batches)

    def state_dict(self) -> dict[str, Any]:
        """The progress at the last optimizer step, as a checkpoint holds no later gradients."""
        progress = self._last_step()
        return progress._asdict() if progress else {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if self.trainer and self.trainer.state.fn in ("validate", "test", "predict"):
            return
        progress = _Progress(**state_dict)
        if checkpoint := self.trainer and self.trainer._checkpoint_connector._loaded_checkpoint:
            _correct_counts(checkpoint["loops"]["fit_loop"], progress)
        else:
            # Lightning starts anew, and only the data goes on.
            progress = progress._replace(total_batches=0)
        self._history, self._resumed_at = {progress.total_batches: progress}, progress.total_batches

    def teardown(self, stage: str) -> None:
        self._resumed_at = 0
        while self._loaders:
            self._loaders.popitem()[1].close()

    def on_exception(self, exception: BaseException) -> None:
        self.teardown("fit")

    def _loader(self, name: str) -> Loader:
        if name not in self._loaders:
            make = self._makers[name]
            loader = make and make()
            if not isinstance(loader, Loader) or loader in self._loaders.values():
                raise SettingsError(f"{name} must make a new batchring.Loader, and gave {loader!r}")
            self._loaders[name], self._first_states[name] = loader, loader.state_dict()
        return self._loaders[name]

    def _trained_batches(self) -> int:
        if not self.trainer:
            return self._resumed_at
        # `estimated_stepping_batches` starts to read before Lightning has restored its count.
        counted = self.trainer.fit_loop.epoch_loop.batch_progress.total.processed
        return max(int(counted), self._resumed_at)

    def _last_step(self) -> _Progress | None:
        trained = self._trained_batches()
        steps = [
            it for it in self._history.values() if it.ends_step and it.total_batches <= trained
        ]
        return steps[-1] if steps else None

    def _first_progress(self) -> _Progress:
        """Where to go on: after the last batch trained on. What was read ahead comes again."""
        trained = self._trained_batches()
        if progress := self._history.get(trained):
            is_resumed = trained == self._resumed_at > 0
            epoch = self.trainer.current_epoch
            return progress if is_resumed else _Progress(progress.loader, trained, epoch, 0)
        if trained > 0:
            raise StateError(
                "this checkpoint has no loader's state, so its position in the data is unknown: "
                "load the weights from it, and call fit without ckpt_path"
            )
        return _Progress(self._first_states["train"], 0, 0, 0)

    def _training_batches(self) -> Iterator[Batch]:
        """A generator, because Lightning also makes iterators that it never reads."""
        loader, progress = self._loader("train"), self._first_progress()
        loader.load_state_dict(progress.loader)
        self._history = {progress.total_batches: progress}
        epoch, averaged = progress.epoch, self._averaged_batches(loader)
        for count, batch in enumerate(loader, progress.epoch_batches + 1):
            state, total = loader.state_dict(), progress.total_batches + 1
            if count == self.trainer.num_training_batches:
                progress = _Progress(state, total, epoch + 1, 0)
            else:
                ends_step = batch.ends_step and count % self.trainer.accumulate_grad_batches == 0
                progress = _Progress(state, total, epoch, count, ends_step)
            self._keep(progress)
            yield batch._averaged_over(averaged)
        if loader._stays_at_end():
            self.trainer.should_stop = True
        self._keep(_Progress(loader.state_dict(), progress.total_batches, epoch + 1, 0))

    def _keep(self, progress: _Progress) -> None:
        oldest = (self._last_step() or progress).total_batches
        kept = {total: it for total, it in self._history.items() if total >= oldest}
        self._history = kept | {progress.total_batches: progress}

    def _averaged_batches(self, loader: Loader) -> int:
        """The batches in a step of the loader, if Lightning divides their losses by that."""
        if not self.trainer.lightning_module.automatic_optimization:
            return 1
        refuse_ramp(loader, "use manual optimization, and step on batch.ends_step")
        settings, accumulated = loader._reader_settings, self.trainer.accumulate_grad_batches
        rows = settings["micro_batch_size"] * settings["world_size"]
        step_rows = settings.get("global_batch_size")
        if step_rows is None or accumulated * rows % step_rows:
            raise SettingsError(
                f"with accumulate_grad_batches={accumulated}, a step of the Trainer has "
                f"{accumulated * rows} rows: make the loader with "
                f"global_batch_size={accumulated * rows}"
            )
        return int(step_rows // rows)

    def _validation_batches(self) -> Iterator[Batch]:
        loader = self._loader("validation")
        loader.reset()
        yield from loader


def _correct_counts(saved: dict[str, Any], progress: _Progress) -> None:
    """Makes a checkpoint's counts say `progress`, before Lightning restores them.

    Without a length, Lightning misreads a checkpoint from an epoch's end: it goes on counting the
    last epoch's batches, which moves its optimizer steps, or it leaves an epoch out.
    """
    batches = saved["epoch_loop.batch_progress"]
    if batches["total"]["completed"] < progress.total_batches:
        # The loggers' step, which Lightning counts only after a batch's hooks.
        saved["epoch_loop.state_dict"]["_batches_that_stepped"] += 1
    batches["total"] = dict.fromkeys(batches["total"], progress.total_batches)
    batches["current"] = dict.fromkeys(batches["current"], progress.epoch_batches)
    batches["is_last_batch"] = False
    begun = progress.epoch + (progress.epoch_batches > 0)
    for epochs in saved["epoch_progress"].values():
        epochs.update(
            ready=begun, started=begun, processed=progress.epoch, completed=progress.epoch
        )
