"""The adapters and `check_isolation`, against real models and torch's own attention."""

import inspect
import itertools

import models
import pytest
import support
import torch
from models import Recurrent, attend_alone
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.nn.attention.varlen import varlen_attn
from torch.nn.functional import scaled_dot_product_attention
from torch.testing import assert_close

import batchring
from batchring.hf import prepare_model

LENGTHS = [9, 2, 14, 7, 5, 11, 3]
CLOSE = {"rtol": 1e-3, "atol": 1e-4}


@pytest.mark.parametrize("flatten", [False, True])
@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("kind", ["llama", "gpt2", "mistral"])
def test_a_packed_batch_trains_as_its_documents_alone(numbered, kind, attention, flatten):
    job, documents = numbered(LENGTHS, seq_len=20, micro_batch_size=4, pad_id=support.EOS)
    model = models.tiny(kind, attention)
    logits, loss = models.run_alone(model, documents)
    loss.backward()
    gradients = models.take_gradients(model)

    [batch] = loader = batchring.Loader(**job)
    # Unchecked, the model keeps transformers' own attention.
    prepare_model(model, loader, check=False)
    output = model(**batch.for_transformers(flatten=flatten))
    output.loss.backward()
    assert_close(output.loss, loss)
    assert_close(models.take_gradients(model), gradients, **CLOSE)
    ids = batch["input_ids"].ravel().tolist()
    for document, expected in zip(documents, logits, strict=True):
        start = ids.index(document[0])
        assert_close(output.logits.flatten(0, 1)[start : start + len(document)], expected, **CLOSE)


@pytest.mark.parametrize("world_size", [1, 2, 4])
def test_batches_of_2_and_98_targets_give_the_gradient_of_one_with_100(numbered, world_size):
    job, documents = numbered([3, 99], seq_len=100, micro_batch_size=1, global_batch_size=4)
    model = prepare_model(models.tiny("llama"), batchring.Loader(**job))
    models.run_alone(model, documents)[1].backward()
    expected, losses = models.take_gradients(model), {}
    for rank in range(world_size):
        for batch in batchring.Loader(**job, rank=rank, world_size=world_size, device="cpu"):
            losses[batch.num_targets] = model(**batch.for_transformers()).loss
            # As DistributedDataParallel averages.
            (losses[batch.num_targets] / world_size).backward()
    assert sorted(losses) == [0, 2, 98] and losses[0] == 0
    assert_close(models.take_gradients(model), expected, **CLOSE)


def test_a_step_without_targets_has_no_loss(tmp_path):
    (tmp_path / "data.jsonl").write_text('{"input_ids": [5]}')
    [batch] = loader = batchring.Loader(tmp_path, seq_len=4, micro_batch_size=2)
    assert prepare_model(models.tiny("llama"), loader)(**batch.for_transformers()).loss == 0


def test_flash_attentions_arguments_are_those_that_transformers_derives(numbered):
    from transformers import DataCollatorWithFlattening

    job, _ = numbered([9, 2, 5, 7, 9], shuffle=False, packing="concat")
    [batch] = support.open_loader(job)
    features = [{"input_ids": ids} for row in support.rows_of(batch) for ids in row]
    collate = DataCollatorWithFlattening(return_flash_attn_kwargs=True, return_seq_idx=True)
    found, expected = batch.for_transformers(flatten=True), collate(features)
    assert {"cu_seq_lens_q", "max_length_k", "seq_idx", "labels"} <= set(expected)
    for name, value in expected.items():
        assert type(found[name]) is type(value), name
        assert_close(found[name], value, msg=name)


def attention_inputs(batch):
    rows, width = batch["input_ids"].shape
    return torch.randn(3, rows, 2, width, 16, generator=torch.Generator().manual_seed(0))


def flat(tensor):
    return tensor.transpose(1, 2).flatten(0, 1)


@pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile")
@pytest.mark.parametrize("window", [None, 130])
def test_for_flex_is_a_ready_block_mask(numbered, window):
    fields = ["input_ids", "position_ids", "cu_seqlens", "block_mask"]
    job, _ = numbered([300, 150, 40, 400], seq_len=500, fields=fields, sliding_window=window)
    [batch] = batchring.Loader(**job)
    mask, (q, k, v) = batch.for_flex(), attention_inputs(batch)
    expected = attend_alone(*map(flat, (q, k, v)), batch["cu_seqlens"], (window or 0) - 1)
    assert_close(flat(flex_attention(q, k, v, block_mask=mask)), expected)
    # Only compiled kernels read the tables, so they are held to the rule that was just run.
    rebuilt = create_block_mask(mask.mask_mod, 2, None, 500, 500, device="cpu")
    for name in batch["block_mask"]:
        assert_close(getattr(mask, name), getattr(rebuilt, name), msg=name)


@pytest.mark.parametrize("window", [None, 1, 3])
def test_for_varlen_says_what_the_dense_mask_says(numbered, window):
    fields = ["input_ids", "cu_seqlens", "dense_mask"]
    job, _ = numbered([9, 2, 14], fields=fields, sliding_window=window, device="cpu")
    [batch] = batchring.Loader(**job)
    q, k, v = attention_inputs(batch)
    expected = flat(scaled_dot_product_attention(q, k, v, batch["dense_mask"]))
    q, k, v = map(flat, (q, k, v))

    # The kernels need a GPU, so their arguments are read here as their manuals define them.
    flash, ours = batch.for_varlen(), batch.for_varlen("torch")
    inspect.signature(varlen_attn).bind(q, k, v, **ours)
    assert flash["causal"] and ours["window_size"][1] == 0
    assert flash["max_seqlen_q"] == flash["max_seqlen_k"] == ours["max_q"] == ours["max_k"] == 14
    for ends, arguments in [(flash["cu_seqlens_k"], flash), (ours["cu_seq_q"], ours)]:
        assert ends.dtype == torch.int32
        assert_close(attend_alone(q, k, v, ends, arguments["window_size"][0]), expected)


def test_for_megatron(numbered):
    job, _ = numbered([3, 2, 5], seq_len=6, micro_batch_size=3, shuffle=False, packing="concat")
    [batch] = batchring.Loader(**job, overflow="drop")
    found = batch.for_megatron()
    expected = {
        "tokens": [[3, 4, 1, 5, 1, 6], [7, 8, 9, 1, 0, 0], [0] * 6],
        "labels": [[4, 1, 0, 1, 0, 0], [8, 9, 1, 0, 0, 0], [0] * 6],
        "loss_mask": [[1, 1, 0, 1, 0, 0], [1, 1, 1, 0, 0, 0], [0] * 6],
        "position_ids": [[0, 1, 2, 0, 1, 0], [0, 1, 2, 3, 0, 1], [0, 1, 2, 3, 4, 5]],
        "cu_seqlens": [[0, 3, 5, 6, 6, 6, 6], [0, 4, 6, 6, 6, 6, 6], [0, 6, 6, 6, 6, 6, 6]],
        "max_seqlen": [3, 4, 6],
    }
    assert {name: tensor.tolist() for name, tensor in found.items()} == expected
    types = [torch.int64, torch.int64, torch.float32, torch.int64, torch.int32, torch.int32]
    assert [tensor.dtype for tensor in found.values()] == types


@pytest.mark.parametrize("packing", ["best-fit", "concat", "pad", "crop"])
@pytest.mark.parametrize(
    "settings", [{}, {"alignment": 4}, {"max_segments": 200}, {"overlap": 1, "alignment": 8}]
)
def test_megatrons_boundaries_are_those_of_the_segments(numbered, packing, settings):
    if packing == "crop":
        settings = settings | {"overlap": 0}
    lengths = [*support.random_lengths(5, 30, 40), *[2] * 30]
    job, _ = numbered(lengths, packing=packing, micro_batch_size=3, **settings)
    default, full = batchring.Loader(**job), batchring.Loader(**job, fields=support.ALL_FIELDS)
    for batch, whole in zip(default, full, strict=True):
        by_row, width = batch.for_megatron(), batch["input_ids"].shape[1]
        assert by_row["loss_mask"].tolist() == whole["loss_mask"].tolist()
        segments = []
        for row, ids in enumerate(whole["segment_ids"].tolist()):
            ends = [0, *(at for at in range(1, width) if ids[at] != ids[at - 1]), width]
            assert by_row["cu_seqlens"][row].tolist() == ends + [width] * (width + 1 - len(ends))
            segments += [batch["input_ids"][row, a:b].tolist() for a, b in itertools.pairwise(ends)]

        shares = [batch.for_megatron(cp_rank=rank, cp_size=2) for rank in range(2)]
        assert shares[0]["cu_seqlens"].diff()[0].tolist() == list(map(len, segments))
        padded = (shares[0]["cu_seqlens_padded"][0] // 2).tolist()
        for segment, (start, end) in zip(segments, itertools.pairwise(padded), strict=True):
            outer, inner = (share["tokens"][0, start:end].tolist() for share in shares)
            half = len(outer) // 2
            assert outer[:half] + inner + outer[half:] == segment + [0] * (-len(segment) % 4)


def test_for_megatron_with_masks_and_context_parallelism(numbered):
    job, _ = numbered([9, 2, 14], device="cpu")
    fields = [*support.ALL_FIELDS, "dense_mask"]
    [whole] = batchring.Loader(**job, fields=fields)
    [additive] = batchring.Loader(**job, fields=fields, mask_dtype="float16")
    for batch in (whole, additive):
        assert_close(batch.for_megatron()["attention_mask"], ~whole["dense_mask"])

    [share] = batchring.Loader(**job, cp_rank=1, cp_size=2)
    for adapter in (share.for_transformers, share.for_varlen, share.for_megatron):
        with pytest.raises(batchring.SettingsError, match="needs whole rows"):
            adapter()


@pytest.mark.parametrize("device", [None, "cpu"])
def test_to_moves_every_array_and_keeps_the_rest(numbered, device):
    fields = [*support.ALL_FIELDS, "block_mask"]
    [batch] = batchring.Loader(**numbered([9, 2, 14], fields=fields, device=device)[0])
    arrays, on_cpu = support.arrays_of(batch), batch.to("cpu")
    for name, tensor in support.arrays_of(on_cpu).items():
        assert tensor.data_ptr() == torch.as_tensor(arrays[name]).data_ptr()
        assert_close(tensor, torch.as_tensor(arrays[name]))
    assert_close(on_cpu.for_transformers(), batch.for_transformers())

    moved = batch.to(torch.device("meta"), non_blocking=True)
    assert [it.is_meta for it in support.arrays_of(moved).values()] == [True] * len(arrays)
    assert moved.for_transformers()["labels"].is_meta
    assert (moved.step_targets, moved.max_seqlen, moved.ends_step) == (22, 14, True)
    with pytest.raises(batchring.SettingsError, match="takes a device"):
        batch.to(torch.float16)


def test_an_adapter_names_the_fields_that_it_lacks(numbered):
    [batch] = batchring.Loader(**numbered([5], fields=["input_ids", "position_ids"])[0])
    with pytest.raises(batchring.SettingsError, match=r"fields=\[.*'position_ids', 'block_mask'\]"):
        batch.for_flex()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("kind", ["llama", "gpt2", "mistral"])
def test_check_isolation_passes_a_right_call_and_changes_nothing(numbered, kind, dtype):
    model = models.tiny(kind).to(dtype).train()
    job, _ = numbered(LENGTHS * 3)
    with support.open_loader(job) as loader:
        first = support.digest(next(iter(loader)))
        found = batchring.check_isolation(model, loader)
        assert found and found.leak == 0 and "isolated" in str(found)
        assert [first, *map(support.digest, loader)] == support.read_digests(job)
    assert all(module.training for module in model.modules())


def pick(*names, mask=None, **more):
    masks = {"attention_mask": mask} if mask else {}
    fields = {name: name for name in ("input_ids", *names)} | masks
    return lambda batch: {name: batch[field] for name, field in fields.items()} | more


@pytest.mark.parametrize(
    ("kind", "attention", "inputs", "said"),
    [
        ("llama", "sdpa", pick(use_cache=False), "leak.*position_ids are missing"),
        ("llama", "sdpa", pick("position_ids"), "leak.*use_cache is not False"),
        ("gpt2", "eager", pick("position_ids", mask="attention_mask"), "leak.*an attention_mask"),
        ("llama", "eager", pick("position_ids", mask="dense_mask"), "leak.*an attention_mask"),
        ("mistral", "sdpa", pick("position_ids", mask="dense_mask"), "alone.*sliding window"),
        ("gpt2", "sdpa", pick(mask="dense_mask"), "alone.*position_ids are missing"),
    ],
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_check_isolation_finds_each_silent_fault(numbered, kind, attention, inputs, said, dtype):
    job, _ = numbered([12] * 4, seq_len=24, fields=[*support.ALL_FIELDS, "dense_mask"])
    model, loader = models.tiny(kind, attention).to(dtype), batchring.Loader(**job, device="cpu")
    with pytest.warns(RuntimeWarning, match=said):
        found = batchring.check_isolation(model, loader, inputs)
    assert not found and "**batch.for_transformers()" in found.problem


@pytest.mark.parametrize(("heeds", "said"), [(True, "flatten=True"), (False, 'packing="pad"')])
def test_check_isolation_advises_only_what_works(numbered, heeds, said):
    with pytest.warns(RuntimeWarning, match=said):
        batchring.check_isolation(Recurrent(heeds), batchring.Loader(**numbered(LENGTHS)[0]))


def test_check_isolation_does_not_pass_what_it_could_not_check(numbered):
    loader = batchring.Loader(**numbered(LENGTHS, packing="pad")[0])
    with pytest.raises(batchring.SettingsError, match="nothing to check"):
        batchring.check_isolation(models.tiny("llama"), loader)
