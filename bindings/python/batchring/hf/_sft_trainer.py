"""TRL's SFTTrainer, reading from Loaders."""

from __future__ import annotations

from typing import Any

import datasets
import torch
import trl

from .._errors import SettingsError
from .._loader import Loader
from .._trainers import job_settings
from .._versions import is_at_least
from ._trainer import Inputs, ReadsLoaders
from ._trl_options import is_set, refuse_options

# The fields of SFTConfig that say what is trained on, and the loader's settings for the same.
_LOADERS_PART = {
    "assistant_only_loss": 'train_on, whose default is "assistant"',
    "completion_only_loss": "train_on, whose default trains on a completion alone",
    "chat_template_path": "chat_template",
    "dataset_text_field": "text_key",
    "eos_token": "eos",
}
# Older releases leave the loss to the model.
_COMPUTES_LOSS = is_at_least("trl", "1.15")


class SFTTrainer(ReadsLoaders, trl.SFTTrainer):  # type: ignore[misc]
    """A `trl.SFTTrainer` whose `train_dataset` and `eval_dataset` may be Loaders.

    The loaders render, tokenize and pack, and the loss is TRL's. `flatten`, `prepare_model`
    and `replan` are those of `batchring.hf.Trainer`.
    """

    def __init__(
        self,
        model: Any,
        args: Any = None,
        data_collator: Any = None,
        train_dataset: Any = None,
        *others: Any,
        flatten: bool = False,
        prepare_model: bool = True,
        replan: bool = False,
        **options: Any,
    ) -> None:
        self._placeholder = None
        if isinstance(train_dataset, Loader):
            if data_collator is not None or options.get("formatting_func") is not None:
                raise SettingsError(
                    "a Loader's batches are complete: leave data_collator and formatting_func out"
                )
            _check_config(args, train_dataset)
            # TRL insists on a data set of its own kind, and looks at the first record.
            self._placeholder = datasets.Dataset.from_dict({"input_ids": [[0]], "labels": [[0]]})
        shown = self._placeholder or train_dataset
        super().__init__(model, args, data_collator, shown, *others, **options)
        self._adopt(train_dataset, flatten, prepare_model, replan)
        if self._placeholder:
            smoothing = 0 if self.args.loss_type == "dft" else self.args.label_smoothing_factor
            self._divide_by_step_targets(prepare_model or _COMPUTES_LOSS, smoothing)

    def _check_loader(self, loader: Loader) -> None:
        if loader._reader_settings["is_masked"]:
            raise SettingsError("TRL's loss is for the next token: use batchring.hf.Trainer")
        super()._check_loader(loader)

    def _prepare_dataset(self, dataset: Any, *others: Any, **options: Any) -> Any:
        if isinstance(dataset, Loader) or dataset is self._placeholder:
            return dataset
        return super()._prepare_dataset(dataset, *others, **options)

    def _reject_skip_prepare_without_labels(self, datasets: dict[str, Any], *others: Any) -> None:
        theirs = {name: it for name, it in datasets.items() if not isinstance(it, Loader)}
        super()._reject_skip_prepare_without_labels(theirs, *others)

    def training_step(self, model: Any, inputs: Any, *others: Any, **options: Any) -> Any:
        """TRL gives each batch's balancing loss the same weight, even that of filler."""
        coefficient: float = getattr(self, "router_aux_loss_coef", 0.0)
        if isinstance(inputs, Inputs):
            batches = self.args.gradient_accumulation_steps * self.args.world_size
            share = inputs.weight() / (inputs.batch.step_weight or 1)
            self.router_aux_loss_coef: float = coefficient * share * batches
        try:
            return super().training_step(model, inputs, *others, **options)
        finally:
            self.router_aux_loss_coef = coefficient

    def compute_loss(
        self, model: Any, inputs: Any, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        """TRL has no weights. It gives its metrics and the experts' loss, and the rest is added."""
        if "loss_mask" not in inputs or "cu_seq_lens_q" not in inputs:
            return super().compute_loss(model, inputs, return_outputs, num_items_in_batch)
        if not _COMPUTES_LOSS:
            raise SettingsError(
                f"the targets have weights, which TRL {trl.__version__} cannot apply: "
                "pip install 'trl>=1.15', or use batchring.hf.Trainer"
            )
        if self.compute_loss_func is not None or self.label_smoother is not None:
            raise SettingsError(
                "the targets have weights, which TRL cannot apply with compute_loss_func or "
                "label_smoothing_factor: leave that out, or use batchring.hf.Trainer"
            )
        inputs, taken = dict(inputs), []
        weights = inputs.pop("loss_mask")

        def without_token_loss(**options: Any) -> Any:
            output = model(**options)
            if options.get("fused_lm_head"):
                taken.append(output.log_probs)
                output.log_probs = torch.zeros_like(output.log_probs)
            return output

        found = super().compute_loss(without_token_loss, inputs, return_outputs, num_items_in_batch)
        losses = -taken[0] * weights.view_as(inputs["input_ids"])[:, :-1].to(taken[0].device)
        if self.args.loss_type == "dft":
            losses = losses * taken[0].exp().detach()
        if num_items_in_batch is None:
            loss = losses.sum() / (weights.sum().item() or 1)
        else:
            loss = losses.sum() * self._loss_factor() / num_items_in_batch
        return (found[0] + loss, found[1]) if return_outputs else found + loss

    def _evaluate_batch(self, model: Any, inputs: Inputs, wants_logits: bool) -> tuple[Any, Any]:
        if not _COMPUTES_LOSS:
            # The step that they inherit would divide by the targets of all ranks.
            return super()._evaluate_batch(model, inputs, wants_logits)
        loss, logits, _ = trl.SFTTrainer.prediction_step(
            self, model, dict(inputs), not wants_logits
        )
        return inputs.summed(loss), logits

    def log(self, logs: dict[str, float], *others: Any, **options: Any) -> None:
        """TRL averages its metrics over batches, and would count each of filler as a 0."""
        metrics = self._metrics["train" if self.model.training else "eval"]
        if any(entropies := metrics.get("entropy", [])):
            for name in ("entropy", "mean_token_accuracy"):
                pairs = zip(metrics[name], entropies, strict=True)
                metrics[name] = [value for value, entropy in pairs if entropy]
        super().log(logs, *others, **options)


def _check_config(config: Any, loader: Loader) -> None:
    refuse_options(config, trl.SFTConfig, _LOADERS_PART)
    seq_len = job_settings(loader)["seq_len"]
    if is_set(config, trl.SFTConfig, "max_length") and (config.max_length or seq_len) < seq_len:
        raise SettingsError(
            f"the loader's rows have {seq_len} tokens, and max_length={config.max_length} would "
            "not cut them: leave it out, and use the loader's seq_len"
        )
