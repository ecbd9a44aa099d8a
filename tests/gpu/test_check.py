"""`python -m batchring --check-gpu`, small enough for the stand-in. Its times mean nothing."""

import collections
import json
import sys

import support

SMALL = """
    sys.path.insert(0, os.path.join(support.ROOT, "tests", "gpu"))
    import torch, torch_on_stand_in
    from batchring import _gpu_check

    _gpu_check.report.LAST_START_S = float("inf")
    kernels = [(field, "bool", (1, 130)) for field in ("default", "dense_mask", "block_mask")]
    sizes = _gpu_check.Sizes([(3, 33), (1, 132)], 12, (1, 256), 8, 1e-4, 2, kernels, 2, (1, 256), 1)
"""


def test_the_check_passes_and_measures(on_stand_in):
    code = """
    import torch.nn.attention.varlen

    def varlen_attn(query, key, value, cu_seq_q, cu_seq_k, max_q, max_k, window_size):
        tokens, (back, ahead) = torch.arange(len(query)), (it % max_q for it in window_size)
        segments, lead = torch.searchsorted(cu_seq_k, tokens, right=True), tokens - tokens[:, None]
        sees = (segments[:, None] == segments) & (-back <= lead) & (lead <= ahead)
        inputs = (it.transpose(0, 1).float() for it in (query, key, value))
        return torch.nn.functional.scaled_dot_product_attention(*inputs, sees).transpose(0, 1)

    torch.nn.attention.varlen.varlen_attn = varlen_attn
    sys.exit(_gpu_check.main(True, sizes))
    """
    done = support.run(*support.python_command(SMALL + code), env=on_stand_in(STAND_IN_VISIBLE=1))
    results = [json.loads(line) for line in done.stdout.splitlines()]
    counts = collections.Counter(it["status"] for it in results)
    assert [it["name"] for it in results if it["status"] == "skipped"] == ["for_varlen, flash-attn"]
    assert (counts["ok"], counts["measured"], counts["met"] + counts["missed"]) == (39, 8, 10)
    checks_end = [it["name"] for it in results].index("correctness")
    assert all(it["status"] != "ok" for it in results[checks_end:])
    assert results[-1]["failures"] == 0


def test_the_check_fails_on_a_wrong_batch_and_goes_on(on_stand_in, tmp_path):
    code = """
    # A device slot then waits for no side stream, and is used again too early.
    torch._C._cuda_getCurrentRawStream = lambda device: 0
    report, job = _gpu_check.Report(False), _gpu_check.Job(_gpu_check.Path(job["path"]), 9, 99)
    for name in "daemon-gpu", "cpu":
        mode = _gpu_check.job.GPU_MODES[name]
        report.check(name, _gpu_check.delivery.slow_streams, job, (1, 16), mode, sizes)
    sys.exit(report.end())
    """
    env = on_stand_in(STAND_IN_VISIBLE=1)
    job = {"path": tmp_path / "data.jsonl"}
    shown = support.run(*support.python_command(SMALL + code, job), env=env, status=1).stdout
    assert [line.split()[0] for line in shown.splitlines()] == ["FAILED", "ok", "info"]


def test_without_a_gpu_the_check_says_so():
    command = [sys.executable, "-m", "batchring", "--check-gpu", "--json"]
    result = json.loads(support.run(*command, env={"CUDA_VISIBLE_DEVICES": "-1"}, status=1).stdout)
    assert result["status"] == "failed" and "no usable GPU" in result["text"]


def test_without_torch_the_check_says_what_to_install():
    code = "import runpy, sys; sys.modules['torch'] = None; runpy.run_module('batchring')"
    said = support.run(sys.executable, "-c", code, "--check-gpu", status=1).stderr
    assert said.startswith("--check-gpu needs torch: pip install torch")
