"""transformers' Trainer, reading from Loaders.

trainer = batchring.hf.Trainer(model=model, args=arguments, train_dataset=loader)
trainer.train()
"""

from __future__ import annotations

import itertools
import json
import math
import sys
import warnings
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from accelerate.utils import recursively_apply
from transformers.trainer_utils import get_last_checkpoint

from .._batch import Batch
from .._errors import SettingsError, StateError
from .._isolation import check_isolation
from .._loader import Loader

# Where a checkpoint's trainer_state.json has the loader's state, among `stateful_callbacks`, and
# the one that the run began with, from which its length is counted.
_STATE_KEY, _START_KEY = "batchring.Loader", "batchring.Loader.start"


class _Inputs(dict[str, Any]):
    """A model's arguments, and the batch that they were made from."""

    batch: Batch


class _Feed:
    """What the Trainer gets in place of a DataLoader. accelerate never sees it, so no batch is
    sharded, sliced or read ahead. It has no length, because epochs differ in theirs."""

    def __init__(self, loader: Loader, flatten: bool) -> None:
        self.loader, self.flatten = loader, flatten

    def __iter__(self) -> Iterator[_Inputs]:
        return map(self._inputs, self.loader)

    def _inputs(self, batch: Batch) -> _Inputs:
        inputs = _Inputs(batch.for_transformers(flatten=self.flatten))
        inputs.batch = batch
        # The Trainer passes this on its own, and scales the loss to go with it.
        del inputs["num_items_in_batch"]
        return inputs


class _Place(transformers.TrainerCallback):  # type: ignore[misc]
    """Keeps the loader's place in the Trainer's state, so that the two are saved as one."""

    def __init__(self, loader: Loader) -> None:
        self.loader, self.start = loader, loader.state_dict()
        self.steps_by_epoch: dict[int, int] = {}
        if self.start["step"] > 0:
            # A loader that has given its epoch's last batch starts a new run in the next epoch.
            if next(iter(loader), None) is None:
                self.start = loader.state_dict()
            loader.load_state_dict(self.start)

    def resume(self, checkpoint: Path) -> None:
        file = checkpoint / "trainer_state.json"
        if file.exists():
            saved = json.loads(file.read_text()).get("stateful_callbacks", {})
            self.start = saved.get(_START_KEY, self.start)

    def count_steps(self, epochs: float) -> int:
        """The steps in that many epochs. Each is packed anew, so each is counted."""
        total = 0
        for passed in range(math.ceil(epochs)):
            epoch = self.start["epoch"] + passed
            if epoch not in self.steps_by_epoch:
                self.loader.set_epoch(epoch)
                self.steps_by_epoch[epoch] = self.loader.count_steps()
            total += math.ceil(self.steps_by_epoch[epoch] * min(epochs - passed, 1))
        return max(total - int(self.start["step"]), 0)

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if state.global_step == 0 or args.ignore_data_skip:
            state.stateful_callbacks[_STATE_KEY] = self.start
        state.stateful_callbacks[_START_KEY] = self.start
        if _STATE_KEY not in state.stateful_callbacks:
            raise StateError(
                "this checkpoint has no loader's state, so its place in the data is unknown: "
                "set ignore_data_skip=True to go on from the loader's own place"
            )
        self.loader.load_state_dict(state.stateful_callbacks[_STATE_KEY])

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        place = state.stateful_callbacks[_STATE_KEY] = self.loader.state_dict()
        state.epoch = place["epoch"] + place["step"] / self.steps_by_epoch.get(
            place["epoch"], math.inf
        )


class Trainer(transformers.Trainer):  # type: ignore[misc]
    """A `transformers.Trainer` whose `train_dataset` and `eval_dataset` may be Loaders.

    The loaders set the batch sizes. `flatten` is passed to `Batch.for_transformers`.
    """

    def __init__(
        self,
        model: Any = None,
        args: Any = None,
        data_collator: Any = None,
        train_dataset: Any = None,
        *others: Any,
        flatten: bool = False,
        **options: Any,
    ) -> None:
        is_ours = isinstance(train_dataset, Loader)
        if is_ours and data_collator is not None:
            raise SettingsError("a Loader's batches are complete: leave data_collator out")
        # The base class would refuse a data set of unknown length.
        shown = None if is_ours else train_dataset
        super().__init__(model, args, data_collator, shown, *others, **options)
        self.train_dataset, self._flatten = train_dataset, flatten
        self._place = _Place(train_dataset) if is_ours else None
        if self._place:
            self._check_training(train_dataset)
            self._check_isolation(train_dataset)
            # First, so that other callbacks see the right epoch.
            self.callback_handler.callbacks.insert(0, self._place)
        if is_ours and not self.model_accepts_loss_kwargs and self.compute_loss_func is None:
            # Such a model's own loss is a mean, which weighs batches alike and is NaN for filler.
            self.compute_loss_func: Any = partial(_summed_loss, self.args.label_smoothing_factor)

    def _check_ranks(self, loader: Loader) -> None:
        if self.args.n_gpu > 1:
            raise SettingsError(
                "DataParallel would slice packed batches: start one process for each GPU with "
                "torchrun, or show this process one GPU with CUDA_VISIBLE_DEVICES"
            )
        if self.get_tp_size() * self.get_cp_size() * self.get_sp_size() > 1:
            raise SettingsError("batchring.hf.Trainer supports data parallelism only")
        if self.args.device.type == "cuda" and loader._gpu not in (None, self.args.device.index):
            raise SettingsError(
                f"the loader is on cuda:{loader._gpu}, and the Trainer on {self.args.device}: "
                "make the loader after TrainingArguments, with device=arguments.device"
            )
        found = loader._reader_settings["rank"], loader._reader_settings["world_size"]
        if found != (self.args.process_index, self.args.world_size):
            raise SettingsError(
                f"the loader is rank {found[0]} of {found[1]}, and the Trainer is process "
                f"{self.args.process_index} of {self.args.world_size}: "
                "leave rank and world_size out, or give the Trainer's"
            )

    def _check_training(self, loader: Loader) -> None:
        self._check_ranks(loader)
        settings, accumulation = loader._reader_settings, self.args.gradient_accumulation_steps
        rows = settings["micro_batch_size"] * settings["world_size"] * accumulation
        if settings.get("global_batch_size") != rows:
            raise SettingsError(
                f"with gradient_accumulation_steps={accumulation}, a step of the Trainer has "
                f"{rows} rows: make the loader with global_batch_size={rows}"
            )
        if _is_endless(loader) and self.args.max_steps <= 0:
            raise SettingsError("a loader with repeat=True has no epochs to count: set max_steps")
        if self.args.auto_find_batch_size:
            raise SettingsError("the loader sets the batch size: leave auto_find_batch_size out")

    def _check_isolation(self, loader: Loader) -> None:
        """Warns if the model lets documents leak. A sharded one cannot run before training does."""
        if self.is_fsdp_enabled or self.is_deepspeed_enabled:
            return
        inputs = partial(Batch.for_transformers, flatten=self._flatten)
        try:
            with self.accelerator.autocast():
                check_isolation(self.model, loader, inputs)
        except SettingsError:
            # No row has two documents, or a field is missing, which training will say.
            pass
        except (RuntimeError, TypeError, ValueError) as cause:
            message = f"could not check that the model keeps packed documents apart: {cause}"
            warnings.warn(message, RuntimeWarning, stacklevel=3)

    def train(self, resume_from_checkpoint: Any = None, *others: Any, **options: Any) -> Any:
        checkpoint = resume_from_checkpoint
        if checkpoint is True:
            checkpoint = get_last_checkpoint(self.args.output_dir)
        if self._place and checkpoint and not self.args.ignore_data_skip:
            self._place.resume(Path(checkpoint))
        return super().train(resume_from_checkpoint, *others, **options)

    def get_train_dataloader(self) -> Any:
        if self._place:
            return _Feed(self._place.loader, self._flatten)
        return super().get_train_dataloader()

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        """A loader has gone to its saved place, and skips nothing."""
        if self._place:
            return dataloader
        return super().get_resumed_dataloader(dataloader, num_batches)

    def set_initial_training_values(self, args: Any, dataloader: Any) -> Any:
        if not self._place:
            return super().set_initial_training_values(args, dataloader)
        steps = args.max_steps
        if steps <= 0:
            steps = self._place.count_steps(args.num_train_epochs)
        if steps == 0:
            raise SettingsError('the loader has no step to give: use more data, or tail="pad"')
        step_rows = self._place.loader._reader_settings["global_batch_size"]
        rows, batches = steps * step_rows, steps * args.gradient_accumulation_steps
        # As for any data of unknown length: an epoch ends when its batches do.
        return sys.maxsize, steps, rows, rows, step_rows, batches, steps

    def get_batch_samples(self, epoch_iterator: Any, num_batches: int, device: Any) -> Any:
        """One step's batches and no more, so the loader's place is always the Trainer's."""
        if not self._place:
            return super().get_batch_samples(epoch_iterator, num_batches, device)
        is_done = self.state.global_step >= self.state.max_steps
        samples = list(itertools.islice(epoch_iterator, 0 if is_done else num_batches))
        targets = max(samples[0].batch.step_targets, 1) if samples else 1
        return samples, targets * self._loss_factor() / self.args.world_size

    def _loss_factor(self) -> int:
        """What `compute_loss` multiplies a loss by."""
        return int(self.args.world_size) if self.args.average_tokens_across_devices else 1

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        data = self.eval_dataset if eval_dataset is None else eval_dataset
        data = self.eval_dataset[data] if isinstance(data, str) else data
        if isinstance(data, Loader):
            return self._evaluation_feed(data)
        return super().get_eval_dataloader(eval_dataset)

    def get_test_dataloader(self, test_dataset: Any) -> Any:
        if isinstance(test_dataset, Loader):
            return self._evaluation_feed(test_dataset)
        return super().get_test_dataloader(test_dataset)

    def _evaluation_feed(self, loader: Loader) -> _Feed:
        self._check_ranks(loader)
        if loader is self.train_dataset:
            raise SettingsError("evaluation would move the training loader: make a second one")
        if _is_endless(loader):
            raise SettingsError("evaluation would never end: make its loader without repeat")
        if self.args.batch_eval_metrics:
            raise SettingsError(
                "batch_eval_metrics is not supported with a Loader: "
                "shrink the logits with preprocess_logits_for_metrics instead"
            )
        # Every evaluation sees the same rows.
        loader.set_epoch(0)
        loader.rewind()
        return _Feed(loader, self._flatten)

    def evaluation_loop(
        self,
        dataloader: Any,
        description: str,
        prediction_loss_only: bool | None = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
    ) -> Any:
        # This rank's summed loss, targets and rows.
        self._totals = torch.zeros(3, dtype=torch.float64, device=self.args.device)
        output = super().evaluation_loop(
            dataloader, description, prediction_loss_only, ignore_keys, metric_key_prefix
        )
        if not isinstance(dataloader, _Feed):
            return output
        loss, targets, rows = self.accelerator.reduce(self._totals, "sum").tolist()
        output.metrics[f"{metric_key_prefix}_loss"] = loss / targets if targets else math.nan
        return output._replace(num_samples=int(rows))

    def prediction_step(
        self, model: Any, inputs: Any, prediction_loss_only: bool, ignore_keys: Any = None
    ) -> Any:
        if not isinstance(inputs, _Inputs):
            return super().prediction_step(model, inputs, prediction_loss_only, ignore_keys)
        batch, inputs = inputs.batch, self._prepare_inputs(dict(inputs))
        shape, labels = batch["input_ids"].shape, inputs["labels"]
        with torch.no_grad(), self.compute_loss_context_manager():
            loss, outputs = self.compute_loss(model, inputs, True, self._loss_factor())
        if not self.model_accepts_loss_kwargs and self.compute_loss_func is None:
            loss = loss * batch.num_targets if batch.num_targets else 0.0
        self._totals[0] += loss
        self._totals[1] += batch.num_targets
        self._totals[2] += batch.num_rows
        if prediction_loss_only:
            return None, None, None
        # The base class gathers all that metrics get through this function, so filler ends here.
        is_row = torch.arange(shape[0], device=self.args.device) < batch.num_rows
        self.gather_function = partial(self._gather_rows, self.accelerator.gather(is_row))
        return None, outputs["logits"].view(*shape, -1), labels.view(shape)

    def _gather_rows(self, is_row: Any, data: Any) -> Any:
        return recursively_apply(lambda rows: rows[is_row], self.accelerator.gather(data))


def _is_endless(loader: Loader) -> bool:
    return bool(loader.state_dict()["fingerprint"]["settings"]["repeat"])


def _summed_loss(smoothing: float, outputs: Any, labels: Any, num_items_in_batch: float) -> Any:
    logits, targets = outputs["logits"].flatten(0, 1).float(), labels.roll(-1, 1).flatten()
    loss = torch.nn.functional.cross_entropy(
        logits, targets.to(logits.device), reduction="sum", label_smoothing=smoothing
    )
    return loss / num_items_in_batch
