"""`for_megatron`, against megatron-core's own functions. test_libraries.py runs this file."""

import contextlib
import multiprocessing

import pytest
import runs
import support
import torch
from launching import write_passages
from megatron.core import parallel_state
from megatron.core.context_parallel import get_batches_on_this_cp_rank
from megatron.core.models.common.embeddings.rope_utils import (
    _apply_rotary_pos_emb_bshd,
    _apply_rotary_pos_emb_thd,
)
from megatron.core.utils import flatten_batch_for_packed_sequences, get_batch_on_this_cp_rank
from torch.testing import assert_close
from torch.testing._internal.distributed.fake_pg import FakeStore

import batchring

PLACES = [(0, 2), (1, 2), (0, 3), (2, 3), (3, 4)]


@pytest.fixture
def job(numbered):
    lengths = support.random_lengths(0, 20, 30)
    return numbered(lengths, seq_len=24, micro_batch_size=3, rank=0, world_size=1)[0]


@contextlib.contextmanager
def cp_group(rank, size):
    """Cutting a batch asks the group only for its rank and size."""
    torch.distributed.init_process_group("fake", store=FakeStore(), rank=rank, world_size=size)
    try:
        yield torch.distributed.group.WORLD
    finally:
        torch.distributed.destroy_process_group()


def flattened(batch):
    return flatten_batch_for_packed_sequences(batch.for_megatron())


@pytest.mark.parametrize("max_segments", [None, 40])
def test_megatron_joins_the_rows_into_the_batchs_own_boundaries(job, max_segments):
    for batch in batchring.Loader(**job, max_segments=max_segments, device="cpu"):
        joined = flattened(batch)
        assert_close(joined["cu_seqlens"][0], batch["cu_seqlens"].unique())
        assert joined["max_seqlen"].tolist() == [batch.max_seqlen]
        alone = batch.for_megatron(cp_rank=0, cp_size=1)
        assert_close(alone, joined | {"cu_seqlens_padded": joined["cu_seqlens"]})


@pytest.mark.parametrize("max_segments", [None, 40])
@pytest.mark.parametrize(("rank", "size"), PLACES)
def test_a_share_is_the_one_that_megatron_cuts(job, rank, size, max_segments):
    batches = list(batchring.Loader(**job, max_segments=max_segments))
    with cp_group(rank, size) as group:
        for batch in batches:
            cut = get_batches_on_this_cp_rank(
                flattened(batch), "zigzag", False, group, use_per_sequence_balancing=True
            )
            assert_close(batch.for_megatron(cp_rank=rank, cp_size=size), cut.get_batch())


@pytest.mark.parametrize(("rank", "size"), PLACES)
def test_megatrons_rotary_embedding_finds_each_tokens_position(job, rank, size):
    share = next(batchring.Loader(**job)).for_megatron(cp_rank=rank, cp_size=size)
    tokens, positions = share["tokens"][0], share["position_ids"][0]
    longest, is_real = int(share["max_seqlen"]), tokens != support.PAD
    vectors, angles = torch.randn(len(tokens), 1, 4), torch.randn(longest, 1, 1, 4)
    with cp_group(rank, size) as group:
        found = _apply_rotary_pos_emb_thd(
            vectors, share["cu_seqlens_padded"][0], angles, cp_group=group, max_seqlen=longest
        )
    expected = _apply_rotary_pos_emb_bshd(vectors[:, None], angles[positions])[:, 0]
    assert_close(found[is_real], expected[is_real])


def test_the_shares_hold_every_target_once(job):
    for batch in batchring.Loader(**job, device="cpu"):
        shares = [batch.for_megatron(cp_rank=rank, cp_size=3) for rank in range(3)]
        found = torch.cat([it["labels"][it["loss_mask"] > 0] for it in shares])
        assert sorted(found) == sorted(batch["labels"][batch["labels"] >= 0])


@pytest.mark.parametrize(("rank", "size"), PLACES)
def test_a_loaders_own_share_is_megatrons_for_rows_without_boundaries(job, rank, size):
    whole = next(batchring.Loader(**job)).for_megatron() | {"cu_seqlens": None}
    fields = ["input_ids", "position_ids", "shift_labels"]
    share = next(batchring.Loader(**job, cp_rank=rank, cp_size=size, fields=fields))
    with cp_group(rank, size) as group:
        expected = get_batch_on_this_cp_rank(whole, False, group)
    assert share["input_ids"].tolist() == expected["tokens"].tolist()
    assert share["position_ids"].tolist() == expected["position_ids"].tolist()
    assert share["shift_labels"].clip(0).tolist() == expected["labels"].tolist()
    assert (share["shift_labels"] >= 0).tolist() == expected["loss_mask"].bool().tolist()
    with pytest.raises(batchring.SettingsError, match="needs whole rows"):
        share.for_megatron(cp_rank=rank, cp_size=size)


@pytest.mark.parametrize("place", [{"cp_size": 2}, {"cp_rank": 0}, {"cp_rank": 2, "cp_size": 2}])
def test_a_wrong_place_is_named(job, place):
    with pytest.raises(batchring.SettingsError, match="give cp_rank and cp_size together"):
        next(batchring.Loader(**job)).for_megatron(**place)


def read_beside_megatron(rank, job, folder):
    store = f"file://{folder}/store"
    torch.distributed.init_process_group("gloo", store, rank=rank, world_size=2)
    parallel_state.initialize_model_parallel(tensor_model_parallel_size=2)
    with pytest.raises(batchring.SettingsError, match="Megatron splits the model"):
        next(batchring.Loader(**job | {"rank": None, "world_size": None}))
    next(batchring.Loader(**job))
    torch.distributed.barrier()


def test_a_share_for_each_half_of_a_model_is_refused(job, tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    arguments = job, tmp_path
    torch.multiprocessing.start_processes(read_beside_megatron, arguments, 2, start_method="fork")


def test_the_example_resumes_after_a_kill(tmp_path):
    # Forked, because this process has megatron-core and can run it.
    run = runs.Example("megatron_batches.py", tmp_path, multiprocessing.get_context("fork"))
    run.pattern = r"targets (\d+)"
    run.assert_resumes([write_passages(tmp_path), "--cp-size", 2], processes=2)
