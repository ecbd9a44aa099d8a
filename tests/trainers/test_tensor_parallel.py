"""The parts of a tensor-parallel layer get the same batches, or the run does not start."""

import json
import os
import sys
from pathlib import Path

import accelerate
import models
import pytest
import support
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import batchring
import batchring.hf

pytestmark = pytest.mark.slow

PROCESSES = 4


def split(mesh):
    model = models.tiny("llama")
    plan = {"gate_proj": ColwiseParallel(), "up_proj": ColwiseParallel()}
    parallelize_module(model.model.layers[0].mlp, mesh, plan | {"down_proj": RowwiseParallel()})
    return model


def play(process, job, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/store", rank=process, world_size=PROCESSES)

    def outcome(model, **settings):
        try:
            with batchring.Loader(**job, **settings) as loader:
                batchring.hf.prepare_model(model, loader) if model else next(loader)
        except batchring.SettingsError as error:
            return str(error)
        return "ok"

    mesh = dist.init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    unnamed, place = dist.init_device_mesh("cpu", (4,)), {"rank": process // 2, "world_size": 2}
    halved, sharded = split(mesh["tp"]), fully_shard(models.tiny("llama"), mesh=unnamed)
    both = fully_shard(split(mesh["tp"]), mesh=mesh["dp"])
    found = {
        "default": outcome(halved),
        "unnamed mesh": outcome(split(unnamed)),
        "under FSDP": outcome(both),
        "the other dimension's rank": outcome(halved, rank=process % 2, world_size=2),
        "a seed for each half": outcome(halved, **place, seed=process % 2),
        "given": outcome(halved, **place),
        "given, under FSDP": outcome(both, **place),
        "FSDP alone": outcome(sharded),
    }
    # accelerate sets up tensor parallelism only on accelerators, so its state is filled by hand.
    sizes = accelerate.ParallelismConfig(dp_shard_size=2, tp_size=2)
    accelerate.state.AcceleratorState._shared_state["parallelism_config"] = sizes
    found |= {"accelerate": outcome(None), "given, under accelerate": outcome(None, **place)}
    (folder / f"{process}.json").write_text(json.dumps(found))
    dist.barrier()


@pytest.fixture(scope="module")
def seen(tmp_path_factory, numbers):
    folder = tmp_path_factory.mktemp("tensor-parallel")
    support.write_numbered(folder / "a.jsonl", [7] * 20)
    job = {"data": folder / "a.jsonl", "tokenizer": numbers, "seq_len": 16, "micro_batch_size": 1}
    arguments = json.dumps([job, folder], default=str)
    support.run(sys.executable, __file__, arguments)
    return [json.loads((folder / f"{it}.json").read_text()) for it in range(PROCESSES)]


@pytest.mark.parametrize(
    ("case", "words"),
    [
        ("default", "the parts of one layer would get different rows"),
        ("unnamed mesh", "their loaders have the ranks [0, 1, 2, 3]"),
        ("under FSDP", "the parts of one layer would get different rows"),
        ("the other dimension's rank", "their loaders have the ranks [0, 1]"),
        ("a seed for each half", "seed was"),
        ("accelerate", "accelerate splits the model, so its data-parallel size is 2"),
    ],
)
def test_parts_that_would_get_different_rows_are_refused(seen, case, words):
    assert all(words in process[case] for process in seen), [it[case] for it in seen]


@pytest.mark.parametrize(
    "case", ["given", "given, under FSDP", "FSDP alone", "given, under accelerate"]
)
def test_data_parallel_ranks_are_accepted(seen, case):
    assert [process[case] for process in seen] == ["ok"] * PROCESSES


if __name__ == "__main__":
    # The ranks are forked from a fresh process, so that torch is imported once.
    job, folder = json.loads(sys.argv[1])
    torch.multiprocessing.start_processes(play, (job, Path(folder)), PROCESSES, start_method="fork")
