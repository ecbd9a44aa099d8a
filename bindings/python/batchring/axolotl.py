"""A plugin for axolotl, which trains from a job file.

plugins: [batchring.axolotl.Plugin]
datasets: [{path: job.toml}]
"""

from __future__ import annotations

from typing import Any

from ._errors import SettingsError
from ._jobs import JobFile
from ._versions import require

require("batchring.axolotl", "axolotl", "0.21", "0.22")

from axolotl.integrations.base import BasePlugin, PluginManager  # noqa: E402
from pydantic import BaseModel  # noqa: E402

__all__ = ["Plugin"]

# The options of axolotl that would have no effect, and the job's settings for the same.
_JOBS_PART = {
    "pretraining_dataset": "data",
    "val_set_size": "holdout, and the job file under test_datasets",
    "train_on_inputs": "train_on",
    "eot_tokens": "chat_template",
    "default_system_message": "chat_template",
    "chat_template_kwargs": "chat_template",
    "dataset_shard_num": "keep",
    "excess_length_strategy": "overflow",
    "min_sample_len": "where",
    "curriculum_sampling": "shuffle",
    "dataset_exact_deduplication": "exclude",
    **dict.fromkeys(
        ["sample_packing", "eval_sample_packing", "batch_flattening", "group_by_length"], "packing"
    ),
    "balance_labels": "packing, as every target of a step weighs the same already",
}
# These need other batches, or another trainer.
_UNSUPPORTED = (
    *("rl", "reward_model", "process_reward_model", "trainer_cls", "diffusion_lm"),
    *("processor_type", "fix_untrained_tokens", "do_causal_lm_eval", "eval_table_size"),
)
_SPLITS_A_BATCH = ("context_parallel_size", "sequence_parallel_degree", "tensor_parallel_size")
_TRAINERS_OPTIONS = ("flatten", "prepare_model", "replan")


class PluginOptions(BaseModel):  # type: ignore[misc]
    batchring: dict[str, Any] | None = None
    """Settings over the job file's, and the options of `batchring.hf.Trainer`."""


class Plugin(BasePlugin):  # type: ignore[misc]
    """Reads the job files that `datasets` and `test_datasets` name, with axolotl's tokenizer."""

    def register(self, cfg: dict[str, Any]) -> None:
        """It sees the options as the user wrote them, before axolotl adds its defaults."""
        lost = {name: setting for name, setting in _JOBS_PART.items() if cfg.get(name)}
        if cfg.get("shuffle_merged_datasets") is False:
            lost["shuffle_merged_datasets"] = "shuffle"
        for name, setting in lost.items():
            raise SettingsError(
                f"the loader makes the batches, so {name} would have no effect: "
                f"leave it out, and use the job's {setting}"
            )
        splits = (name for name in _SPLITS_A_BATCH if (cfg.get(name) or 1) > 1)
        for name in [*filter(cfg.get, _UNSUPPORTED), *splits]:
            raise SettingsError(f"batchring's plugin does not support {name}: leave it out")
        for name, keys in ("datasets", {"path"}), ("test_datasets", {"path", "split"}):
            entries = cfg.get(name) or []
            if len(entries) > 1 or any(
                set(it) - keys or not str(it.get("path")).endswith(".toml") for it in entries
            ):
                raise SettingsError(
                    f"{name} must be one job file, as in [{{path: job.toml}}]. The job says how "
                    "its data is read and mixed"
                )

    def get_input_args(self) -> str:
        return f"{__name__}.{PluginOptions.__name__}"

    def load_datasets(self, cfg: Any, preprocess: bool = False) -> Any:
        from axolotl.common.datasets import TrainDatasetMeta
        from axolotl.loaders import load_tokenizer

        # axolotl takes the first trainer that a plugin offers, and says nothing of the others.
        for name, other in PluginManager.get_instance().plugins.items():
            if other is not self and other.get_trainer_cls(cfg):
                raise SettingsError(f"{name} and batchring's plugin each need their own trainer")
        given = {name: it for name, it in _options(cfg).items() if name not in _TRAINERS_OPTIONS}
        tokenizer, rows = load_tokenizer(cfg), cfg.micro_batch_size
        loader = JobFile(cfg.datasets[0]["path"], given).open(
            tokenizer,
            seq_len=cfg.sequence_len,
            micro_batch_size=rows,
            global_batch_size=rows * cfg.gradient_accumulation_steps * cfg.world_size,
        )
        held_out = None
        for entry in cfg.test_datasets or []:
            split = {"split": entry["split"]} if entry["split"] else {}
            held_out = JobFile(entry["path"], given | split).open_held_out(
                tokenizer,
                seq_len=cfg.eval_sequence_len or cfg.sequence_len,
                micro_batch_size=cfg.eval_batch_size,
            )
        # Without max_steps the trainer counts the epochs' steps, as it must again after a replan.
        return TrainDatasetMeta(loader, held_out, cfg.max_steps)

    def get_trainer_cls(self, cfg: Any) -> type:
        from axolotl.core.trainers import AxolotlTrainer

        from .hf import Trainer

        ours = {name: it for name, it in _options(cfg).items() if name in _TRAINERS_OPTIONS}

        class LoaderTrainer(Trainer, AxolotlTrainer):  # type: ignore[misc]
            def __init__(self, *, data_collator: Any, **options: Any) -> None:
                """axolotl always makes a collator, for which a loader's batches have no use."""
                super().__init__(**options, **ours)

        return LoaderTrainer


def _options(cfg: Any) -> dict[str, Any]:
    return dict(cfg.batchring.to_dict()) if cfg.batchring else {}
