"""transformers' Trainer, reading from Loaders."""

from __future__ import annotations

import contextlib
import itertools
import math
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import transformers
from accelerate.utils import recursively_apply
from transformers.trainer_utils import get_last_checkpoint

from .._adapters import packs_rows
from .._batch import Batch
from .._errors import SettingsError
from .._loader import Loader
from .._trainers import check_rank, job_settings, refuse_ramp
from ._calls import Preparation, check_objective
from ._prepare import Unchecked, check_positions, prepare, trust
from ._progress import Progress
from ._tokenizer import adopt_template, check_ids
from ._weighted_loss import summed_loss, targets_of


class Inputs(dict[str, Any]):
    """A model's arguments, and the batch that they were made from."""

    batch: Batch
    is_packed: bool

    def summed(self, mean_loss: Any) -> Any:
        return mean_loss * self.weight() if self.batch.num_targets else 0.0

    def weight(self) -> Any:
        """The batch's part of `step_weight`."""
        return self["loss_mask"].sum().item() if "loss_mask" in self else self.batch.num_targets


class _Feed:
    """What the Trainer gets in place of a DataLoader. accelerate never sees it, so no batch is
    sharded, sliced or read ahead. It has no length, because epochs differ in theirs."""

    def __init__(self, loader: Loader, flatten: bool) -> None:
        self.loader, self.flatten = loader, flatten
        self.is_packed = packs_rows(loader._reader_settings)

    def __iter__(self) -> Iterator[Inputs]:
        return map(self._inputs, self.loader)

    def _inputs(self, batch: Batch) -> Inputs:
        inputs = Inputs(batch._averaged_over(1).for_transformers(flatten=self.flatten))
        inputs.batch, inputs.is_packed = batch, self.is_packed
        # The Trainer passes this on its own, and scales the loss to go with it.
        del inputs["num_items_in_batch"]
        return inputs


class ReadsLoaders(transformers.Trainer):  # type: ignore[misc]
    """What lets a Trainer read from Loaders. A subclass calls `_adopt` once it is made."""

    _reads_pairs = False

    def _adopt(self, train_dataset: Any, flatten: bool, prepare_model: bool, replan: bool) -> None:
        self._flatten, self._prepares_model = flatten, prepare_model
        # The model that was last prepared, and whether for packed rows.
        self._prepared: tuple[Any, bool] = None, False
        self._progress = None
        # Whether its loaders' objective is masked, once it has seen one.
        self._is_masked: bool | None = None
        held_out = self.eval_dataset
        others = held_out.values() if isinstance(held_out, dict) else [held_out]
        loaders = [it for it in (train_dataset, *others) if isinstance(it, Loader)]
        for loader in loaders:
            self._check_loader(loader)
        if isinstance(train_dataset, Loader):
            self._check_training(train_dataset)
            self.train_dataset, self._progress = train_dataset, Progress(train_dataset, replan)
            # First, so that other callbacks see the right epoch.
            self.callback_handler.callbacks.insert(0, self._progress)
            adopt_template(self.processing_class, train_dataset)
        if loaders:
            self._prepare_model(any(packs_rows(it._reader_settings) for it in loaders), None)

    def _prepare_model(self, is_packed: bool, wrapped: Any) -> None:
        """A model that will be sharded can run only once it is `wrapped`, at its first batch."""
        model = wrapped if self.is_fsdp_enabled or self.is_deepspeed_enabled else self.model
        prepared, was_packed = self._prepared
        if model is None or (model is prepared and (was_packed or not is_packed)):
            return
        how = Preparation(self._prepares_model, self._flatten, is_masked=bool(self._is_masked))
        try:
            if self._prepares_model:
                with self.accelerator.autocast():
                    how = prepare(model, is_packed, how, "prepare_model=False")
            else:
                trust(model, how)
        except Unchecked:
            if wrapped is None:
                # It may run once training has put it on its device.
                return
            raise
        if how.is_checked:
            check_objective(how, how.is_masked, "prepare_model=False")
        self._prepared = model, is_packed

    def _divide_by_step_targets(self, model_does: bool, smoothing: float) -> None:
        """A prepared model divides its loss by the step's targets, even if it says otherwise."""
        self.model_accepts_loss_kwargs: bool = self.model_accepts_loss_kwargs or model_does
        if self.compute_loss_func is None and (smoothing or not self.model_accepts_loss_kwargs):
            self.compute_loss_func: Any = partial(_summed_loss, smoothing, not self._is_masked)

    def _evaluate_batch(self, model: Any, inputs: Inputs, wants_logits: bool) -> tuple[Any, Any]:
        """The batch's summed loss, and its logits."""
        moved = self._prepare_inputs(dict(inputs))
        with torch.no_grad(), self.compute_loss_context_manager():
            loss, outputs = self.compute_loss(model, moved, True, self._loss_factor())
        if not self.model_accepts_loss_kwargs and self.compute_loss_func is None:
            loss = inputs.summed(loss)
        return loss, outputs["logits"] if wants_logits else None

    def training_step(self, model: Any, inputs: Any, *others: Any, **options: Any) -> Any:
        if isinstance(inputs, Inputs):
            self._prepare_model(inputs.is_packed, model)
        return super().training_step(model, inputs, *others, **options)

    def _check_loader(self, loader: Loader) -> None:
        check_ids(self.processing_class, loader)
        if self._is_masked not in (None, loader._reader_settings["is_masked"]):
            raise SettingsError(
                "one model cannot fit two objectives: give all its loaders the same"
            )
        self._is_masked = loader._reader_settings["is_masked"]
        check_positions(self.model, loader)
        if loader._reader_settings["has_pairs"] != self._reads_pairs:
            raise SettingsError(
                'a loader with objective="pairs" goes with batchring.hf.DPOTrainer and '
                "RewardTrainer, and those take no other: change the objective or the trainer"
            )
        if self.args.n_gpu > 1:
            raise SettingsError(
                "DataParallel would slice packed batches: start one process for each GPU with "
                "torchrun, or show this process one GPU with CUDA_VISIBLE_DEVICES"
            )
        distributed = getattr(getattr(self.model, "config", None), "distributed_config", None)
        sizes = {"tp_size": self.get_tp_size(), "cp_size": self.get_cp_size()}
        sizes |= {"sp_size": self.get_sp_size(), "pp_size": getattr(distributed, "pp_size", 1)}
        for name, size in sizes.items():
            if (size or 1) > 1:
                raise SettingsError(
                    f"with a Loader, the Trainer supports data parallelism only: leave {name} out"
                )
        if self.args.device.type == "cuda" and loader._gpu not in (None, self.args.device.index):
            raise SettingsError(
                f"the loader is on cuda:{loader._gpu}, and the Trainer on {self.args.device}: "
                "make the loader after TrainingArguments, with device=arguments.device"
            )
        check_rank(loader, self.args.process_index, self.args.world_size)

    def _check_training(self, loader: Loader) -> None:
        refuse_ramp(loader, "train in stages, each resumed with its own size")
        settings, accumulation = loader._reader_settings, self.args.gradient_accumulation_steps
        rows = settings["micro_batch_size"] * settings["world_size"] * accumulation
        if settings.get("global_batch_size") != rows:
            raise SettingsError(
                f"with gradient_accumulation_steps={accumulation}, a step of the Trainer has "
                f"{rows} rows: make the loader with global_batch_size={rows}"
            )
        if loader._is_endless and self.args.max_steps <= 0:
            raise SettingsError("a loader with repeat=True has no epochs to count: set max_steps")
        if self.args.auto_find_batch_size:
            raise SettingsError("the loader sets the batch size: leave auto_find_batch_size out")
        if self.args.data_seed not in (None, job_settings(loader)["seed"]):
            raise SettingsError(
                "the loader sets the order of the data, so data_seed would have no effect: "
                f"make the loader with seed={self.args.data_seed}"
            )

    def train(self, resume_from_checkpoint: Any = None, *others: Any, **options: Any) -> Any:
        checkpoint = resume_from_checkpoint
        if checkpoint is True:
            checkpoint = get_last_checkpoint(self.args.output_dir)
        if not self._progress:
            return super().train(resume_from_checkpoint, *others, **options)
        is_sharded = self.is_fsdp_enabled or self.is_deepspeed_enabled
        if self.args.world_size > 1 and self.model_wrapped is self.model and not is_sharded:
            # An evaluation leaves this mark. With it, the model gets no DDP, and ranks train apart.
            self.model._is_accelerate_prepared = False
        self._progress.prepare(Path(checkpoint) if checkpoint else None, self.args.ignore_data_skip)
        try:
            with contextlib.ExitStack() as stack:
                if not hasattr(transformers.Trainer, "get_resumed_dataloader"):
                    # Older Trainers call accelerate's function in the method's place.
                    name = "transformers.trainer.skip_first_batches"
                    stack.enter_context(mock.patch(name, self.get_resumed_dataloader))
                return super().train(resume_from_checkpoint, *others, **options)
        finally:
            self._progress.loader._is_moved = False

    def get_train_dataloader(self) -> Any:
        if self._progress:
            return _Feed(self._progress.loader, self._flatten)
        return super().get_train_dataloader()

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        """A loader has gone to its saved position, and skips nothing."""
        if self._progress:
            return dataloader
        return super().get_resumed_dataloader(dataloader, num_batches)

    def set_initial_training_values(self, args: Any, dataloader: Any) -> Any:
        if not self._progress:
            return super().set_initial_training_values(args, dataloader)
        steps = args.max_steps
        if steps <= 0:
            steps = self._progress.count_steps(args.num_train_epochs)
        if steps == 0:
            raise SettingsError('the loader has no step to give: use more data, or tail="pad"')
        step_rows = self._progress.loader._reader_settings["global_batch_size"]
        rows, batches = steps * step_rows, steps * args.gradient_accumulation_steps
        # As for any data of unknown length: an epoch ends when its batches do.
        return sys.maxsize, steps, rows, rows, step_rows, batches, steps

    def get_batch_samples(self, epoch_iterator: Any, num_batches: int, device: Any) -> Any:
        """One step's batches and no more, so the loader's position is always the Trainer's."""
        if not self._progress:
            return super().get_batch_samples(epoch_iterator, num_batches, device)
        is_done = self.state.global_step >= self.state.max_steps
        samples = list(itertools.islice(epoch_iterator, 0 if is_done else num_batches))
        targets = (samples[0].batch.step_weight or 1) if samples else 1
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
        self._check_loader(loader)
        if loader is self.train_dataset:
            raise SettingsError("evaluation would move the training loader: make a second one")
        if loader._is_endless:
            raise SettingsError(
                "evaluation would never end: make its loader without repeat, or with max_passes"
            )
        if self.args.batch_eval_metrics:
            raise SettingsError(
                "batch_eval_metrics is not supported with a Loader: "
                "shrink the logits with preprocess_logits_for_metrics instead"
            )
        loader.reset()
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
        if not isinstance(inputs, Inputs):
            return super().prediction_step(model, inputs, prediction_loss_only, ignore_keys)
        self._prepare_model(inputs.is_packed, model)
        batch, shape = inputs.batch, inputs.batch["input_ids"].shape
        loss, logits = self._evaluate_batch(model, inputs, not prediction_loss_only)
        self._totals[0] += loss
        self._totals[1] += inputs.weight()
        self._totals[2] += batch.num_rows
        if prediction_loss_only:
            return None, None, None
        # The base class gathers all that metrics get through this function, so filler ends here.
        is_row = torch.arange(shape[0], device=self.args.device) < batch.num_rows
        self.gather_function = partial(self._gather_rows, self.accelerator.gather(is_row))
        return None, logits.view(*shape, -1), inputs["labels"].view(shape).to(self.args.device)

    def _gather_rows(self, is_row: Any, data: Any) -> Any:
        return recursively_apply(lambda rows: rows[is_row], self.accelerator.gather(data))


class Trainer(ReadsLoaders):
    """A `transformers.Trainer` whose `train_dataset` and `eval_dataset` may be Loaders.

    The loaders set the batch sizes. `flatten` is passed to `Batch.for_transformers`. Without
    `prepare_model`, the model is neither switched to packed attention nor checked for leaks.
    With `replan`, a checkpoint may be of a job with other weights, sources or `seq_len`.
    """

    def __init__(
        self,
        model: Any = None,
        args: Any = None,
        data_collator: Any = None,
        train_dataset: Any = None,
        *others: Any,
        flatten: bool = False,
        prepare_model: bool = True,
        replan: bool = False,
        **options: Any,
    ) -> None:
        is_ours = isinstance(train_dataset, Loader)
        if is_ours and data_collator is not None:
            raise SettingsError("a Loader's batches are complete: leave data_collator out")
        # The base class would refuse a data set of unknown length.
        shown = None if is_ours else train_dataset
        super().__init__(model, args, data_collator, shown, *others, **options)
        self._adopt(train_dataset, flatten, prepare_model, replan)
        if is_ours:
            self._divide_by_step_targets(prepare_model, self.args.label_smoothing_factor)

    def compute_loss(self, model: Any, inputs: Any, *others: Any, **options: Any) -> Any:
        """A loss function gets the labels in the model's place, so it must get the weights too."""
        function = self.compute_loss_func
        if "loss_mask" not in inputs or "cu_seq_lens_q" not in inputs or function is None:
            return super().compute_loss(model, inputs, *others, **options)
        if getattr(function, "func", None) is not _summed_loss:
            raise SettingsError(
                "the targets have weights, which compute_loss_func does not get: leave it out, or "
                "override compute_loss and multiply each token's loss by inputs['loss_mask']"
            )
        inputs = dict(inputs)
        self.compute_loss_func = partial(function, weights=inputs.pop("loss_mask"))
        try:
            return super().compute_loss(model, inputs, *others, **options)
        finally:
            self.compute_loss_func = function


def _summed_loss(
    smoothing: float,
    is_causal: bool,
    outputs: Any,
    labels: Any,
    num_items_in_batch: Any,
    weights: Any = None,
) -> Any:
    targets = targets_of(labels, is_causal)
    # TRL evaluates without a count, and expects the batch's mean.
    count = num_items_in_batch or (targets >= 0).sum().clamp(min=1)
    return summed_loss(outputs["logits"], targets, weights, smoothing) / count
