"""`batchring.megatron_bridge`, against Bridge's own code for batches and for checkpoints.

test_libraries.py runs this file. All of Bridge's other modules are mocks: they need CUDA packages.
"""

import itertools
import sys
from functools import partial
from importlib.machinery import PathFinder
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import megatron.core
import pytest
import stand_ins
import support
import torch
from megatron.core.rerun_state_machine import RerunDataIterator

REAL = ["package_info", "data.base", "training.gpt_step", "training.checkpointing"]
REAL += ["training.utils.packed_seq_utils", "training.utils.checkpoint_utils", "utils.safe_pickle"]
REAL += ["utils.import_utils"]


class PartOfBridge(stand_ins.StandIns):
    def find_spec(self, name, path, target=None):
        if name.removeprefix("megatron.bridge.") in REAL:
            folder = Path(megatron.core.__path__[0]).parent.joinpath(*name.split(".")[1:-1])
            return PathFinder.find_spec(name, [str(folder)])
        return super().find_spec(name, path, target)


sys.meta_path.insert(0, PartOfBridge(["megatron.bridge", "modelopt"]))
import megatron.bridge.package_info  # noqa: E402
import megatron.bridge.training.checkpointing  # noqa: E402
import megatron.bridge.training.gpt_step  # noqa: E402
from megatron.bridge.data.base import DatasetBuildContext  # noqa: E402
from megatron.bridge.training import checkpointing, gpt_step  # noqa: E402

megatron.bridge.__version__ = megatron.bridge.package_info.__version__

import batchring  # noqa: E402
import batchring.megatron_bridge  # noqa: E402


def group(rank=0, size=1):
    return SimpleNamespace(rank=lambda: rank, size=lambda: size)


@pytest.fixture
def job(tmp_path, numbers):
    support.write_numbered(tmp_path / "data.jsonl", support.random_lengths(0, 60, 14))
    text = f'data = "data.jsonl"\nholdout = 0.2\ntokenizer = "{numbers}"\n'
    (tmp_path / "job.toml").write_text(text)
    return str(tmp_path / "job.toml")


def build(job, rows=2, dp=(0, 1), cp=1, vocab_size=support.VOCAB_SIZE, **options):
    """The provider, the groups, and the iterators as Bridge wraps them."""
    options = {"job": job, "seq_length": 16, "micro_batch_size": rows} | options
    provider = batchring.megatron_bridge.Provider(**options)
    groups = SimpleNamespace(dp_cp_gtp_remat=group(*dp), cp=group(0, cp), tp=group(), pp=group())
    context = DatasetBuildContext(100, 100, 0, SimpleNamespace(vocab_size=vocab_size), groups)
    with mock.patch("batchring.megatron_bridge.get_micro_batch_size", lambda: rows):
        train, held_out, _ = provider.build_datasets(context)
    return provider, groups, RerunDataIterator(train), RerunDataIterator(held_out)


@pytest.mark.parametrize("rows", [1, 2])
@pytest.mark.parametrize("stage", ["only", "middle"])
def test_every_stage_gets_the_boundaries(job, monkeypatch, rows, stage):
    monkeypatch.setattr(torch.Tensor, "cuda", lambda tensor, **_: tensor)
    monkeypatch.setattr(gpt_step, "GPTDatasetConfig", type("Other", (), {}))
    monkeypatch.setattr(gpt_step, "global_batch_packing_enabled", lambda _: False)
    monkeypatch.setattr(gpt_step, "get_batch_on_this_cp_rank", lambda batch, **_: batch)
    for name in "is_pp_first_stage", "is_pp_last_stage":
        monkeypatch.setattr(gpt_step, name, lambda _: stage == "only")
    provider, groups, train, _ = build(job, rows)
    config = SimpleNamespace(dataset=provider, model=None)
    twin = batchring.Loader.from_job(job, seq_len=16, micro_batch_size=rows)
    for batch in itertools.islice(twin, 5):
        tokens, labels, loss_mask, _, positions, packed = gpt_step.get_batch(
            train, config, pg_collection=groups
        )
        expected = {
            name: it.view(1, -1)
            for name, it in batch.for_megatron().items()
            if it.shape == (rows, 16)
        }
        found = {"tokens": tokens, "labels": labels, "loss_mask": loss_mask}
        torch.testing.assert_close(found | {"position_ids": positions}, expected)
        assert packed["padding_mask"].tolist() == (tokens == support.PAD).tolist()
        given = gpt_step.get_packed_seq_params(packed)
        assert given.cu_seqlens_q.tolist() == batch["cu_seqlens"].tolist()
        assert given.cu_seqlens_kv.dtype == torch.int32 and given.qkv_format == "thd"
        assert given.max_seqlen_q == given.max_seqlen_kv == batch.max_seqlen


def words(iterators, count):
    taken = (next(it)["tokens"].flatten().tolist() for _ in range(count) for it in iterators)
    return sorted(id for ids in taken for id in ids if id >= support.FIRST_WORD)


def test_its_checkpoint_resumes_on_another_number_of_ranks(job, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.distributed, "barrier", lambda group: None)
    monkeypatch.setattr(checkpointing, "get_pg_rank", lambda group: group.rank())
    place = {"iteration": 3, "data_parallel_group": group(0, 2)}
    (_, groups, first, _), (_, _, second, _) = (build(job, dp=(rank, 2)) for rank in range(2))
    words([first, second], 3)
    checkpointing.maybe_save_dataloader_state(
        None, first, dataloader_save_path=str(tmp_path), pg_collection=groups, **place
    )
    load = partial(
        checkpointing.maybe_load_dataloader_state,
        dataloader_load_path=str(tmp_path),
        pg_collection=groups,
        **place,
    )
    load(alone := build(job)[2])
    assert words([alone], 4) == words([first, second], 2)
    with pytest.raises(batchring.StateError, match="replan=True"):
        load(build(job, seq_length=32)[2])
    load(build(job, seq_length=32, replan=True)[2])


def test_validation_goes_round_the_held_out_documents(job):
    *_, train, held_out = build(job)
    one_pass = batchring.Loader.from_job(job, seq_len=16, micro_batch_size=2, split="validation")
    first, second = (words([held_out], one_pass.count_steps()) for _ in range(2))
    assert first == second == sorted(set(first)) and set(first).isdisjoint(words([train], 40))


def test_what_would_go_wrong_is_refused(job):
    for options, said in [
        ({"micro_batch_size": 1}, "micro_batch_size=2"),
        ({"cp": 2}, "set context_parallel_size to 1"),
        ({"vocab_size": 100}, "is not the trainer's"),
        ({"dataloader_type": "single"}, "leave dataloader_type"),
    ]:
        with pytest.raises(batchring.SettingsError, match=said):
            build(job, **options)
