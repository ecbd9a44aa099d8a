"""TRL's DPOTrainer and RewardTrainer, reading packed pairs from Loaders.

TRL computes each loss and metric, on the padded sides that it is used to. The model that it calls
for them is a stand-in, which runs the real one on the packed rows.
"""

from __future__ import annotations

import copy
from collections import defaultdict
from functools import partial
from types import SimpleNamespace
from typing import Any, ClassVar

import datasets
import torch
import trl

from .._adapters import IGNORED_LABEL
from .._errors import SettingsError
from .._loader import Loader
from .._trainers import job_settings
from ._calls import Preparation
from ._prepare import inner_model
from ._sides import Layout, Sides, choose_layout, padded_since
from ._trainer import Inputs, ReadsLoaders
from ._trl_options import refuse_options

_REFERENCE_FIELDS = ["ref_chosen_logps", "ref_rejected_logps"]
# These metrics are means over the targets of some sides, and the others over pairs.
_BY_TARGET = {
    "entropy": slice(0, 2),
    "mean_token_accuracy": slice(0, 1),
    "logits/chosen": slice(0, 1),
    "logits/rejected": slice(1, 2),
}


class _ThisRank:
    """An accelerator that gathers nothing, as ranks have different numbers of pairs."""

    def __init__(self, accelerator: Any) -> None:
        self._accelerator = accelerator
        self.gather = self.gather_for_metrics = lambda tensor: tensor

    def __getattr__(self, name: str) -> Any:
        return getattr(self._accelerator, name)


class ReadsPairs(ReadsLoaders):
    """What both trainers share. `flatten`, `prepare_model` and `replan` are `Trainer`'s."""

    _reads_pairs = True
    # TRL's options that say what is trained on, and the loader's settings for the same.
    _loaders_part: ClassVar[dict[str, str]]

    def _start(self, data: Any, collator: Any, options: dict[str, Any]) -> tuple[Any, list[bool]]:
        """Returns the data set to show TRL, and `_adopt`'s arguments, which leave `options`."""
        defaults = {"flatten": False, "prepare_model": True, "replan": False}
        own = [options.pop(name, default) for name, default in defaults.items()]
        self._placeholder, self._layout = None, Layout.PADDED
        self._sums: dict[str, Any] = {}
        if isinstance(data, Loader):
            if collator is not None:
                raise SettingsError("a Loader's batches are complete: leave data_collator out")
            # TRL insists on a data set of its own kind, and looks at the first record.
            self._placeholder = datasets.Dataset.from_dict({"prompt": [""]})
            self.loss_is_scaled_for_ga = True
        return self._placeholder or data, own

    def _is_ours(self, dataset: Any) -> bool:
        return isinstance(dataset, Loader) or dataset is self._placeholder

    def _prepare_dataset(self, dataset: Any, *others: Any, **options: Any) -> Any:
        if self._is_ours(dataset):
            return dataset
        return super()._prepare_dataset(dataset, *others, **options)

    def _check_loader(self, loader: Loader) -> None:
        super()._check_loader(loader)
        parts = dict(self._loaders_part)
        if (self.args.max_length or float("inf")) < job_settings(loader)["seq_len"]:
            parts["max_length"] = "seq_len, which is for both sides together, and overflow"
        refuse_options(self.args, type(self.args), parts)

    def _prepare_model(self, is_packed: bool, wrapped: Any) -> None:
        """No model is refused, so this waits for the first batch, when all are on their devices."""
        model = wrapped if self.is_fsdp_enabled or self.is_deepspeed_enabled else self.model
        if wrapped is not None and model is not self._prepared[0]:
            with self.accelerator.autocast():
                how = Preparation(self._prepares_model, self._flatten, has_labels=False)
                self._layout = self._choose_layout(model, how, not self.args.torch_compile)
            self._prepared = model, True

    def _choose_layout(self, model: Any, how: Preparation, may_share: bool) -> Layout:
        raise NotImplementedError

    def _mean_loss(self, model: Any, sides: Sides) -> Any:
        """TRL's loss. It is called on a copy of the trainer, which it may change."""
        raise NotImplementedError

    def _prepare_inputs(self, inputs: Any) -> Any:
        return inputs if isinstance(inputs, Inputs) else super()._prepare_inputs(inputs)

    def compute_loss(self, model: Any, inputs: Any, *others: Any, **options: Any) -> Any:
        """A batch's share of its step's loss, in which every pair weighs the same."""
        if not isinstance(inputs, Inputs):
            return super().compute_loss(model, inputs, *others, **options)
        loss, pairs = self._run(model, inputs)
        return loss * (pairs * self.args.world_size / max(inputs.batch.step_pairs, 1))

    def prediction_step(
        self, model: Any, inputs: Any, prediction_loss_only: bool, ignore_keys: Any = None
    ) -> Any:
        if not isinstance(inputs, Inputs):
            return super().prediction_step(model, inputs, prediction_loss_only, ignore_keys)
        if not prediction_loss_only:
            raise SettingsError(
                "packed pairs give TRL's loss and metrics, and no logits: call evaluate(), and "
                "leave compute_metrics out"
            )
        self._prepare_model(True, model)
        with torch.no_grad(), self.compute_loss_context_manager():
            loss, pairs = self._run(model, inputs)
        self._totals[0] += loss * pairs
        self._totals[1:] += pairs
        return None, None, None

    def _run(self, model: Any, inputs: Inputs) -> tuple[Any, int]:
        """The mean loss of a batch's pairs, and their number."""
        batch = inputs.batch.to(self.args.device)
        sides = Sides(batch, super()._prepare_inputs(dict(inputs)), self._layout)
        local = copy.copy(self)
        local.accelerator, local._total_train_tokens = _ThisRank(self.accelerator), 0
        local._metrics = defaultdict(lambda: defaultdict(list))
        loss = local._mean_loss(model, sides)
        [(mode, metrics)] = local._metrics.items()
        self._add_metrics(mode, {name: it[0] for name, it in metrics.items()}, sides)
        return loss, sides.count

    def _add_metrics(self, mode: str, metrics: dict[str, float], sides: Sides) -> None:
        """TRL would give each batch the same weight. Its lists get one entry, the mean so far."""
        targets = sides.is_target.view(2, -1).sum(1).tolist()
        tokens, shown = metrics.pop("num_tokens"), self._metrics[mode]
        weights = [
            sum(targets[_BY_TARGET[it]]) if it in _BY_TARGET else sides.count for it in metrics
        ]
        rows = [[value * it, it] for value, it in zip(metrics.values(), weights, strict=True)]
        sums = torch.tensor([*rows, [tokens, 0]], dtype=torch.float64, device=self.args.device)
        sums = self.accelerator.reduce(sums * bool(sides.count), "sum").cpu()
        self._total_train_tokens += int(sums[-1, 0])
        # `log` empties the lists.
        self._sums[mode] = sums[:-1] + (self._sums.get(mode, 0) if shown else 0)
        for name, (total, weight) in zip(metrics, self._sums[mode].tolist(), strict=True):
            shown[name] = [total / (weight or 1)]
        shown["num_tokens"] = [self._total_train_tokens]

    def _padded(self, sides: Sides) -> dict[str, Any]:
        return sides.padded(self.model.config.get_text_config().pad_token_id)


class DPOTrainer(ReadsPairs, trl.DPOTrainer):  # type: ignore[misc]
    """A `trl.DPOTrainer` whose `train_dataset` and `eval_dataset` may be Loaders of pairs.

    `flatten`, `prepare_model` and `replan` are those of `batchring.hf.Trainer`.
    """

    _loaders_part: ClassVar = {"truncation_mode": "overflow"}

    def __init__(
        self,
        model: Any,
        ref_model: Any = None,
        args: Any = None,
        data_collator: Any = None,
        train_dataset: Any = None,
        *others: Any,
        **options: Any,
    ) -> None:
        shown, own = self._start(train_dataset, data_collator, options)
        super().__init__(model, ref_model, args, data_collator, shown, *others, **options)
        self._adopt(train_dataset, *own)

    def _precompute_ref_logps(self, dataset: Any, *others: Any) -> Any:
        return (
            dataset if self._is_ours(dataset) else super()._precompute_ref_logps(dataset, *others)
        )

    def _check_loader(self, loader: Loader) -> None:
        super()._check_loader(loader)
        is_carried = set(_REFERENCE_FIELDS) <= set(loader._reader_settings["carry"])
        if self.precompute_ref_logps and not is_carried:
            raise SettingsError(
                "a loader reads each pair only when it is due, so precompute_ref_log_probs needs "
                f"the scores in the data, and carry={_REFERENCE_FIELDS}. Or leave it out"
            )

    def _choose_layout(self, model: Any, how: Preparation, may_share: bool) -> Layout:
        # The loss that balances experts counts a prompt's tokens once for each side.
        may_share = may_share and not self.aux_loss_enabled
        models = [it for it in (model, self.ref_model) if it is not None]
        return min(choose_layout(it, how, may_share) for it in models)

    def _mean_loss(self, model: Any, sides: Sides) -> Any:
        inputs = self._padded(sides) | {"completion_mask": sides.is_target.long()}
        reference = self.model if self.ref_model is None else self.ref_model
        if sides.layout != Layout.PADDED:
            model, reference = (partial(_log_probs, it, sides) for it in (model, reference))
        if self.precompute_ref_logps:
            scores = map(sides.carried, _REFERENCE_FIELDS)
        else:
            scores = self.compute_ref_log_probs(reference, inputs)
        self.precompute_ref_logps: bool = True
        inputs |= dict(zip(_REFERENCE_FIELDS, scores, strict=True))
        return trl.DPOTrainer.compute_loss(self, model, inputs)


def _log_probs(model: Any, sides: Sides, labels: Any, **options: Any) -> Any:
    """What TRL's head would give for the padded sides."""
    del options["attention_mask"]
    options |= sides.inputs | {"shift_labels": sides.targets}
    if options.get("output_router_logits"):
        # They tell a prepared model which tokens are padding.
        options["labels"] = sides.targets.roll(1, 1)
    output, has_none = model(**options), labels[:, 1:] == IGNORED_LABEL
    padded = {
        name: sides.by_side(it)[:, :-1].masked_fill(has_none.to(it.device), 0) if it.ndim else it
        for name, it in output.items()
    }
    return SimpleNamespace(**padded)


class RewardTrainer(ReadsPairs, trl.RewardTrainer):  # type: ignore[misc]
    """A `trl.RewardTrainer` whose `train_dataset` and `eval_dataset` may be Loaders of pairs.

    `flatten`, `prepare_model` and `replan` are those of `batchring.hf.Trainer`.
    """

    _loaders_part: ClassVar = {"chat_template_path": "chat_template", "eos_token": "eos"}

    def __init__(
        self,
        model: Any,
        args: Any = None,
        data_collator: Any = None,
        train_dataset: Any = None,
        *others: Any,
        **options: Any,
    ) -> None:
        shown, own = self._start(train_dataset, data_collator, options)
        super().__init__(model, args, data_collator, shown, *others, **options)
        self._adopt(train_dataset, *own)

    def _run(self, model: Any, inputs: Inputs) -> tuple[Any, int]:
        """Only the data shows that pairs have margins, so every rank fails at the same step."""
        if inputs.batch._has_margin and "margin" not in inputs.batch:
            raise SettingsError(
                'a pair has a "margin", which TRL would subtract: make the loader with '
                'carry=["margin"], or with ignore_fields=["margin"] to train without it'
            )
        return super()._run(model, inputs)

    def _choose_layout(self, model: Any, how: Preparation, may_share: bool) -> Layout:
        if not hasattr(inner_model(model), "score"):
            return padded_since("the model has no head that scores each token")
        return choose_layout(_ScoresByToken(model), how, may_share)

    def _mean_loss(self, model: Any, sides: Sides) -> Any:
        inputs = self._padded(sides)
        if "margin" in sides.batch:
            inputs["margin"] = sides.carried("margin")
        if sides.layout != Layout.PADDED:
            model = partial(self._rewards, model, sides)
        return trl.RewardTrainer.compute_loss(self, model, inputs)

    def _rewards(self, model: Any, sides: Sides, input_ids: Any, **_: Any) -> Any:
        """As in transformers, a reward is the score of the last token that is not padding."""
        scores = sides.by_side(_ScoresByToken(model)(**sides.inputs)["scores"])
        is_token = input_ids != self.model.config.get_text_config().pad_token_id
        last = (is_token * torch.arange(is_token.shape[1], device=is_token.device)).argmax(1, True)
        return SimpleNamespace(logits=scores.gather(1, last.to(scores.device)))


class _ScoresByToken(torch.nn.Module):  # type: ignore[misc]
    """A decoder for sequence classification scores every token, and then keeps one for each row."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, labels: Any = None, **inputs: Any) -> dict[str, Any]:
        seen: list[Any] = []
        head = inner_model(self.model).score
        with head.register_forward_hook(lambda _, given, scores: seen.extend([*given, scores])):
            pooled = self.model(**inputs).logits
        # A sharded model starts its backward pass at its own output.
        return {"last_hidden_state": seen[0], "scores": seen[-1] + 0 * pooled.sum()}
