"""The attention masks, against torch's own. tests/gpu holds the kernels to these bytes."""

import random

import pytest
import support
import torch
from torch.nn.attention.flex_attention import BlockMask, create_block_mask, flex_attention
from torch.nn.functional import scaled_dot_product_attention

FIELDS = ["segment_ids", "cu_seqlens", "dense_mask", "block_mask"]


def rule(batch, window, is_masked=False):
    segments = batch["segment_ids"]

    def sees(row, head, query, key):
        is_near = (key <= query) & (query - key < (window or 2**31 - 1))
        is_near = (query - key).abs() <= (window or 2**31 - 1) if is_masked else is_near
        return is_near & (segments[row, query] == segments[row, key])

    return sees


@pytest.mark.parametrize("seed", range(40))
def test_both_masks_equal_torchs(numbered, seed):
    rng = random.Random(seed)
    seq_len = rng.choice([1, 100, 128, 129, 512, 640, 777, 1024])
    window = rng.choice([None, None, 1, 127, 128, 255, 256, 257, 400])
    lengths = [
        rng.choice([2, 128, 256, 384, rng.randint(2, 900)]) for _ in range(rng.randint(1, 8))
    ]
    job, _ = numbered(lengths, seq_len=seq_len, packing=rng.choice(["best-fit", "concat", "pad"]))
    job |= {"fields": FIELDS, "sliding_window": window, "alignment": rng.choice([None, 1])}
    job = support.as_masked(job) if (is_masked := seed >= 24) else job
    for _, batch in zip(range(4), support.open_loader(job, device="cpu"), strict=False):
        (rows, width), sees = batch["segment_ids"].shape, rule(batch, window, is_masked)
        at = torch.arange(width)
        assert torch.equal(
            batch["dense_mask"], sees(torch.arange(rows).view(-1, 1, 1, 1), 0, at[:, None], at)
        )
        expected = create_block_mask(sees, rows, None, width, width, device="cpu")
        assert len(batch["block_mask"]) == 8
        for name, table in batch["block_mask"].items():
            torch.testing.assert_close(table, getattr(expected, name), msg=name)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_an_additive_mask_is_zero_or_the_types_lowest(numbered, dtype):
    job, _ = numbered([7, 30, 5], seq_len=37, fields=["dense_mask"], device="cpu")
    [seen], [additive] = support.open_loader(job), support.open_loader(job, mask_dtype=dtype)
    expected = torch.where(seen["dense_mask"], 0, torch.finfo(dtype).min).to(dtype)
    torch.testing.assert_close(additive["dense_mask"], expected, rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile")
def test_attention_through_either_mask_equals_each_document_alone(numbered):
    job, _ = numbered([300, 150, 40], seq_len=512, micro_batch_size=1, fields=FIELDS, device="cpu")
    [batch] = support.open_loader(job)
    q, k, v = torch.randn(3, 1, 2, 512, 16, generator=torch.Generator().manual_seed(0))
    pieces = zip(
        *(it.split(batch["cu_seqlens"].diff().tolist(), 2) for it in (q, k, v)), strict=True
    )
    alone = torch.cat([scaled_dot_product_attention(*it, is_causal=True) for it in pieces], 2)

    torch.testing.assert_close(scaled_dot_product_attention(q, k, v, batch["dense_mask"]), alone)
    sizes = {"seq_lengths": (512, 512), "BLOCK_SIZE": (128, 128)}
    tables = BlockMask(**batch["block_mask"], **sizes, mask_mod=rule(batch, None))
    torch.testing.assert_close(flex_attention(q, k, v, block_mask=tables), alone)
