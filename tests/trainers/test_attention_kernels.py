"""Packed attention stays clear of cuDNN, which builds a plan for each shape.

torch's own selector chooses, for fake tensors on what it takes for an H100.
"""

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.nn.attention import SDPBackend, sdpa_kernel, varlen

import batchring
from batchring import _attention

FLASH, CUDNN = SDPBackend.FLASH_ATTENTION.value, SDPBackend.CUDNN_ATTENTION.value


@pytest.fixture
def chosen(monkeypatch):
    """The kernel of each call of `varlen_attn`."""
    kernels, select = [], varlen._select_backend

    def record(*arguments, **options):
        kernels.append(select(*arguments, **options))
        return kernels[-1]

    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda *_: (9, 0))
    monkeypatch.setattr(varlen, "_cudnn_version_and_major_capability", lambda _: (92800, 9))
    monkeypatch.setattr(varlen, "_should_use_cudnn", lambda _: True)
    monkeypatch.setattr(varlen, "_select_backend", record)
    return kernels


def on_gpu(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="cuda")


def test_packed_attention_takes_cudnn_only_if_the_program_allows_no_other(chosen):
    with FakeTensorMode():
        query, ends = on_gpu(2, 4, 256, 64), on_gpu(9, dtype=torch.int32)
        mask = _attention.PackedMask(_attention.Segments(ends, 200))
        _attention.attend(query, query, query, mask)
        assert torch.backends.cuda.cudnn_sdp_enabled()
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            _attention.attend(query, query, query, mask)
    assert chosen == [FLASH, CUDNN]


def test_groups_of_segments_get_the_programs_other_kernels(monkeypatch):
    allowed, flags = [], torch.backends.cuda

    def attend_by(*_):
        allowed.append((flags.cudnn_sdp_enabled(), flags.flash_sdp_enabled()))

    monkeypatch.setattr(_attention, "attend_by", attend_by)
    with FakeTensorMode():
        arguments = *[on_gpu(2, 4, 256, 64)] * 3, _attention.PackedMask(None)
        _attention.attend(*arguments, dropout=0.1)
        with sdpa_kernel([SDPBackend.CUDNN_ATTENTION, SDPBackend.MATH]):
            _attention.attend(*arguments, dropout=0.1)
    assert allowed == [(False, True), (False, False)]


def test_for_varlen_leads_to_flash(chosen, numbered):
    arguments = next(batchring.Loader(**numbered([5, 7, 3, 9])[0])).for_varlen("torch")
    with FakeTensorMode(allow_non_fake_inputs=True):
        query = on_gpu(32, 4, 64)
        varlen.varlen_attn(query, query, query, **arguments)
        varlen.varlen_attn(query, query, query, **arguments | {"cu_seq_k": arguments["cu_seq_q"]})
    assert chosen == [FLASH, CUDNN]
