"""Every way to a GPU, through the real daemon and the C client, on the stand-in driver."""

import json
import random
import re

import pytest
import support

MASKS = ["dense_mask", "block_mask"]
MODES = {
    "daemon-gpu": {"device": "cuda", "expand_on": "daemon-gpu"},
    "trainer-gpu": {"device": "cuda", "expand_on": "trainer-gpu"},
    "cpu": {"device": "cuda", "expand_on": "cpu"},
    "host-daemon-gpu": {"expand_on": "daemon-gpu", "pin": True},
    "host-pinned": {"pin": True},
}
every_mode = pytest.mark.parametrize("mode", MODES.values(), ids=MODES)


@pytest.fixture
def job(numbered):
    return numbered(support.random_lengths(0, 120, 30), slots=3, shuffle_tokens=300)[0]


def assert_equal(done, batches=None):
    """By batch, so that a failure says where and does not print megabytes."""
    offset, wrong = 0, []
    for number, batch in enumerate(done.expected[:batches]):
        wrong += [number] * (done.saw[offset : offset + len(batch)] != batch)
        offset += len(batch)
    assert (wrong, offset) == ([], len(done.saw))


def random_job(numbered, seed):
    rng = random.Random(seed)
    seq_len = rng.choice([1, 3, 16, 127, 128, 129, 256, 300, 385, 517, rng.randint(1, 700)])
    fields = rng.sample(support.ALL_FIELDS, rng.randint(0, 8)) + rng.sample(
        MASKS, rng.randint(1, 2)
    )
    settings = {
        "seq_len": seq_len,
        "micro_batch_size": rng.randint(1, 3),
        "packing": rng.choice(["best-fit", "concat", "pad"]),
        "overlap": rng.choice([0, rng.randrange(seq_len) // 2]),
        "alignment": rng.choice([None, 1]),
        "fields": rng.sample(fields, len(fields)),
        "mask_dtype": rng.choice(["bool", "float32", "float16", "bfloat16"]),
        "sliding_window": rng.choice([None, None, 1, 128, 129, 257, rng.randint(1, 600)]),
        "slots": rng.choice([2, 3, None]),
        "ignore_index": [None, -1, -(2**31)][seed % 3],
    }
    longest = rng.choice([4, seq_len // 3, seq_len, 2 * seq_len]) + 2
    return numbered(support.random_lengths(seed, rng.randint(3, 9), longest), **settings)[0]


@pytest.mark.parametrize("seed", range(50))
def test_random_shapes_equal_the_cpu_twin(numbered, train, seed):
    mode = ["daemon-gpu", "trainer-gpu", "daemon-gpu", "trainer-gpu", "cpu", "host-daemon-gpu"]
    assert_equal(train(random_job(numbered, seed), "s" * (seed % 4 < 2), **MODES[mode[seed % 6]]))


@pytest.mark.parametrize(("mode", "cp_size"), [("daemon-gpu", 1), ("trainer-gpu", 2)])
def test_weights_and_carried_values(tmp_path, train, mode, cp_size):
    records = [{"input_ids": [n] * (n % 7 + 1), "a": n / 3, "b": -n} for n in range(40)]
    (tmp_path / "data.jsonl").write_text("\n".join(map(json.dumps, records)))
    job = {"data": tmp_path / "data.jsonl", "seq_len": 12, "micro_batch_size": 3, "carry": "a,b"}
    job |= {"loss_weight": "a", "loss_per": "document", "cp_rank": 0, "cp_size": cp_size}
    assert_equal(train(job | {"fields": ["loss_mask", "source_ids"]}, **MODES[mode]))


@pytest.mark.parametrize(("mode", "most"), [("daemon-gpu", None), ("trainer-gpu", 25)])
def test_pairs_equal_the_cpu_twin(tmp_path, train, mode, most):
    """The last step has batches of filler, without pairs."""
    records = [{"prompt": "?", "chosen": "a" * (n % 7), "rejected": "b", "n": n} for n in range(30)]
    (tmp_path / "data.jsonl").write_text("\n".join(map(json.dumps, records)))
    job = {"data": tmp_path / "data.jsonl", "tokenizer": "builtin", "objective": "pairs"}
    job |= {"seq_len": 20, "micro_batch_size": 3, "global_batch_size": 12, "max_segments": most}
    job |= {"carry": "n", "fields": [*support.ALL_FIELDS, "pairs"]}
    assert_equal(train(job, **MODES[mode]))


@pytest.mark.parametrize("seed", range(8))
def test_masked_batches_equal_the_cpu_twin(numbered, train, seed):
    job = support.as_masked(random_job(numbered, seed)) | {"mask_rate": [0.15, 1][seed % 3 == 0]}
    job |= {"fields": support.ALL_FIELDS + MASKS, "seq_len": [300, 385, 517, 16][seed // 2]}
    if seed >= 6:
        job |= {"fields": ["shift_labels", "loss_mask"], "cp_rank": 1, "cp_size": 2}
        job |= {"sliding_window": None, "alignment": None, "loss_per": "document"}
    assert_equal(train(job, **MODES[["daemon-gpu", "trainer-gpu"][seed % 2]]))


@pytest.mark.parametrize("mode", ["daemon-gpu", "trainer-gpu"])
@pytest.mark.parametrize(("cp_rank", "cp_size"), [(0, 2), (2, 4)])
def test_context_parallel_shares(job, train, mode, cp_rank, cp_size):
    fields = [name for name in support.ALL_FIELDS if name != "labels"]
    job |= {"fields": fields, "cp_rank": cp_rank, "cp_size": cp_size, "overlap": 2}
    assert_equal(train(job, **MODES[mode]))


@pytest.mark.parametrize("mode", ["daemon-gpu", "trainer-gpu"])
@pytest.mark.parametrize("fields", [support.ALL_FIELDS, ["labels", "source_ids", "document_ids"]])
def test_single_tokens_and_pairs_fill_the_largest_flat_batch(tmp_path, train, mode, fields):
    data = support.write_jsonl(tmp_path / "data.jsonl", ["a"] * 64 + ["bc"] * 32)
    job = {"data": data, "tokenizer": "builtin", "eos": "none", "seq_len": 32, "shuffle": False}
    job |= {"micro_batch_size": 2, "packing": "concat", "fields": fields}
    assert_equal(train(job, **MODES[mode]))


@every_mode
@pytest.mark.parametrize("shape", [{"max_segments": 40}, {"cp_rank": 1, "cp_size": 2}])
def test_the_sources_and_documents_of_a_mixture(numbered, train, mode, shape):
    jobs = [numbered(support.random_lengths(it, 9, 20), f"{it}.jsonl")[0] for it in range(3)]
    job = jobs[0] | shape | {"data": [{"path": it["data"], "weight": 1} for it in jobs]}
    job |= {"epoch_tokens": 200}
    assert_equal(train(job | {"fields": ["source_ids", "shift_labels", "segment_ids"]}, **mode))
    assert_equal(train(job | {"fields": ["document_ids", "shift_labels"]}, **mode))


@every_mode
@pytest.mark.parametrize("max_segments", [14, 1000])
def test_filled_boundaries(job, train, mode, max_segments):
    job |= {"fields": support.ALL_FIELDS + MASKS, "max_segments": max_segments}
    assert_equal(train(job, **mode))


@pytest.mark.parametrize("mode", ["daemon-gpu", "trainer-gpu"])
def test_several_trained_runs_in_a_segment(tmp_path, train, mode):
    rng, data = random.Random(0), tmp_path / "data.jsonl"
    with data.open("w") as file:
        for _ in range(40):
            ids = [rng.randrange(2**31 - 1) for _ in range(rng.randint(1, 60))]
            labels = [rng.choice([id, id, support.IGNORED]) for id in ids]
            print(json.dumps({"input_ids": ids, "labels": labels}), file=file)
    job = {"data": data, "eos": "none", "seq_len": 37, "micro_batch_size": 3, "overflow": "split"}
    assert_equal(train(job, **MODES[mode]))


def test_offsets_into_the_dense_mask_have_64_bits(tmp_path, build_driver):
    kernels = build_driver((support.ROOT / "kernels" / "expand.ptx").read_text())
    source = support.ROOT / "tests" / "gpu" / "far_end.c"
    support.run("gcc", f"-I{kernels}", source, "-o", tmp_path / "far_end")
    first, end, stored = map(int, support.run(tmp_path / "far_end").stdout.split())
    assert (first, end, stored) == (end - 160_000, 3 * 40_000**2 * 4, 160_000)


@every_mode
@pytest.mark.parametrize("way", ["", "s", "sr"])
def test_a_slot_is_reused_only_after_the_trainers_stream_has_passed(job, train, mode, way):
    done = train(job, way, **mode)
    assert_equal(done)
    assert len(done.expected) > 50 and done.stderr == ""
    assert done.stats["expand_on"] == mode.get("expand_on", "cpu")
    assert done.stats["pinned"] == (mode != MODES["daemon-gpu"])


@every_mode
@pytest.mark.parametrize("way", ["", "sr"])
def test_slots_that_go_back_in_groups_wait_for_the_stream_too(job, train, mode, way):
    assert_equal(train(job | {"slots": 16}, way, env={"STAND_IN_REFUSALS": 40}, **mode))


@every_mode
def test_a_release_that_comes_too_early_is_caught(job, train, mode):
    done = train(job, "e", **mode)
    with pytest.raises(AssertionError):
        assert_equal(done)


@every_mode
def test_a_held_batch_survives_the_daemon_and_the_reader(job, train, mode):
    assert_equal(train(job, "k", **mode), batches=3)


def test_an_unpinned_ring_and_a_named_one(job, train):
    done = train(job, "s", **MODES["cpu"], pin=False)
    assert_equal(done)
    assert not done.stats["pinned"]
    assert_equal(train(job, **MODES["daemon-gpu"], ring_backing="named"))


@pytest.mark.parametrize(("backing", "slots"), [("memfd", 23), ("named", 4)])
def test_a_gpu_readers_ring_is_large_unless_it_is_named(numbered, train, backing, slots):
    job, _ = numbered([5], seq_len=1024, micro_batch_size=1, fields=["labels", "dense_mask"])
    assert train(job, **MODES["cpu"], ring_backing=backing).stats["slots"] == slots


@pytest.mark.parametrize("mode", ["daemon-gpu", "host-daemon-gpu"])
def test_one_daemon_finds_each_readers_gpu_by_uuid(job, train, spawn, on_stand_in, mode):
    flags = ["--tokenizer", job["tokenizer"], "--seq-len=16", "--shuffle-tokens=300", "--workers=2"]
    daemon = spawn(support.EXECUTABLE, "serve", job["data"], *flags, env=on_stand_in())
    daemon.stdout.readline()
    for env in [
        {},
        {"CUDA_VISIBLE_DEVICES": "1"},
        {"CUDA_VISIBLE_DEVICES": "1,0", "TRAINER_GPU": 1},
    ]:
        done = train(job, env=env, **MODES[mode])
        assert_equal(done)
        assert done.stats["daemon_pid"] == daemon.pid


def test_the_daemon_gives_its_context_back_after_a_fallback(job, train, spawn, on_stand_in):
    flags = ["--tokenizer", job["tokenizer"], "--seq-len=16", "--shuffle-tokens=300", "--workers=2"]
    daemon = spawn(support.EXECUTABLE, "serve", job["data"], *flags, env=on_stand_in())
    daemon.stdout.readline()
    done = train(job, env={"STAND_IN_FAIL": "cuMemImportFromShareableHandle=801"}, device="cuda")
    assert done.stats["expand_on"] == "trainer-gpu"
    assert any("context was released" in line for line in daemon.stderr)
    assert_equal(train(job, **MODES["daemon-gpu"]))


def test_waiting_for_the_trainers_own_stream_is_not_the_daemons_fault(numbered, train):
    job, _ = numbered([16] * 10, slots=2)
    done = train(job | {"micro_batch_size": 4}, "h", **MODES["daemon-gpu"])
    assert_equal(done)
    assert done.stats["wait_s"] < 3600 < done.stats["tokens"] / done.stats["tokens_per_s"]


NO_KERNELS = "cuModuleLoadData=218"
# The trainer's own allocation is the last that succeeds.
FULL_CARD = "cuMemCreate=2,trainer/cuMemAlloc_v2=2@1"


@pytest.mark.parametrize(
    ("env", "chosen", "reason"),
    [
        ({}, "daemon-gpu", None),
        ({"STAND_IN_MODE": 3}, "trainer-gpu", "admits no second process"),
        ({"STAND_IN_FAIL": "daemon/cuInit=100"}, "trainer-gpu", "no GPU is visible"),
        ({"STAND_IN_FAIL": "cuMemCreate=2"}, "trainer-gpu", "CUDA_ERROR_OUT_OF_MEMORY"),
        ({"STAND_IN_FAIL": "cuMemExportToShareableHandle=801"}, "trainer-gpu", "cuMemExport"),
        ({"STAND_IN_FAIL": "cuMemImportFromShareableHandle=801"}, "trainer-gpu", "cuMemImport"),
        ({"STAND_IN_FAIL": "trainer/cuMemMap=1"}, "trainer-gpu", "cuMemMap"),
        ({"STAND_IN_FAIL": "daemon/cuMemHostAlloc=2@1"}, "trainer-gpu", "cuMemHostAlloc"),
        ({"STAND_IN_FAIL": NO_KERNELS}, "cpu", "trainer-gpu cannot be used (cuModuleLoadData"),
        ({"STAND_IN_FAIL": f"{NO_KERNELS},cuMemHostRegister_v2=1"}, "cpu", "cannot be pinned"),
    ],
)
def test_auto_in_c_falls_back_with_one_warning(job, train, env, chosen, reason):
    done = train(job, "r", env=env, device="cuda")
    assert_equal(done)
    assert done.stats["expand_on"] == chosen
    warnings = done.stderr.splitlines()
    assert [reason in it and f'expand_on is "{chosen}"' in it for it in warnings] == [True] * bool(
        reason
    )


@pytest.mark.parametrize(
    ("settings", "env", "reason"),
    [
        (MODES["daemon-gpu"], {"STAND_IN_MODE": 3}, "admits no second process"),
        (MODES["daemon-gpu"], {"STAND_IN_FAIL": "cuMemCreate=2"}, "free some memory"),
        (MODES["trainer-gpu"], {"STAND_IN_FAIL": NO_KERNELS}, "cuModuleLoadData failed"),
        (MODES["host-pinned"], {"STAND_IN_FAIL": "cuMemHostRegister_v2=1"}, "cuMemHostRegister"),
        ({"device": "cuda"}, {"STAND_IN_VERSION": 11040}, "is for CUDA 11.4: update it"),
        ({"device": "cuda"}, {"STAND_IN_FAIL": "cuInit=34@1"}, "stubs folder"),
        ({"device": "cuda"}, {"STAND_IN_FAIL": FULL_CARD}, "free some memory"),
        ({"device": "cuda:2"}, {}, "there is no cuda:2"),
    ],
)
def test_a_mode_asked_for_by_name_fails_with_its_reason(job, train, settings, env, reason):
    done = train(job, env=env, status=1, **settings)
    assert done.stderr.startswith("status -6: ") and reason in done.stderr


@pytest.mark.parametrize(
    ("mode", "failure"),
    [
        ("daemon-gpu", "cuLaunchKernel=719@9"),
        ("host-daemon-gpu", "daemon/cuMemcpyDtoHAsync_v2=719@20"),
        ("trainer-gpu", "cuLaunchKernel=719@20"),
        ("cpu", "cuMemcpyHtoDAsync_v2=719@100"),
    ],
)
def test_a_failure_in_mid_run_comes_after_whole_batches(job, train, mode, failure):
    done = train(job, "s", env={"STAND_IN_FAIL": failure}, **MODES[mode])
    assert done.stderr.startswith("status -6: ") and "(719)" in done.stderr
    assert 5 < done.stats["batches"] < 25
    assert_equal(done, batches=done.stats["batches"])


@pytest.mark.parametrize("expand_on", ["auto", "trainer-gpu", "cpu"])
def test_a_mask_past_the_budget_is_refused_at_attach(job, train, expand_on):
    large = {"seq_len": 2048, "fields": MASKS, "device": "cuda", "expand_on": expand_on}
    refusal = train(job, env={"STAND_IN_MEMORY": 64 << 20}, status=1, **large).stderr
    assert refusal.startswith("status -2: 3 batches of 2 x 2048 tokens need 27 MiB")
    assert 'is 16 MiB: each dense_mask alone has 8 MiB. Use "block_mask"' in refusal


def planted(pattern, replacement):
    ptx = (support.ROOT / "kernels" / "expand.ptx").read_text()
    head, entry, dense_mask = ptx.partition(".entry dense_mask")
    changed = re.sub(pattern, replacement, dense_mask, count=1)
    assert changed != dense_mask
    return head + entry + changed


def test_the_self_check_catches_a_kernel_that_is_off_by_one(job, train):
    wrong_window = planted(r"(add\.s32 \t%r\d+, %r\d+), -1;", r"\1, 0;")
    done = train(job, env={"ptx": wrong_window}, device="cuda")
    assert_equal(done)
    assert done.stats["expand_on"] == "cpu" and "self-check failed: dense_mask" in done.stderr


def test_the_stand_in_catches_a_store_that_is_out_of_place(job, train, on_stand_in):
    shifted = planted(r"(st\.global\.v4\.u32 \t\[%rd\d+)\]", r"\1+4]")
    train(job, env={"ptx": shifted}, status=-6, **MODES["trainer-gpu"])
    [finding] = on_stand_in.findings.iterdir()
    assert "address % alignment == 0" in finding.read_text()
    finding.unlink()


def test_doctor_reports_each_device(on_stand_in):
    shown = support.cli("doctor", env=on_stand_in()).stdout
    assert "for CUDA 12.8" in shown and "GPU-a1a1a1a1-a1a1-a1a1-a1a1-a1a1a1a1a1a1" in shown
    assert len(re.findall(r"(memfd|named|sharing|pinning|export|self-check) +works", shown)) == 10

    failing = on_stand_in(STAND_IN_FAIL="cuMemExportToShareableHandle=801")
    assert re.search("export +no: cuMemExport", support.cli("doctor", env=failing, status=1).stdout)


def test_the_demo_uses_a_gpu_where_there_is_one(on_stand_in, spawn):
    # The first batch is enough: the whole demo would take the stand-in an hour.
    demo = spawn(support.EXECUTABLE, "demo", env=on_stand_in())
    shown = [demo.stdout.readline() for _ in range(5)]
    assert "with CUDA kernels on the Stand-in" in shown[1] and shown[4].startswith("row 0: ")


def test_without_a_gpu_the_same_binary_says_so(job):
    hidden = {"CUDA_VISIBLE_DEVICES": "-1"}
    assert re.search("driver +no: ", support.cli("doctor", env=hidden).stdout)
    code = """
    for settings in {"device": "cuda"}, {"pin": True}, {"expand_on": "daemon-gpu"}:
        try:
            batchring.Loader(**job, **settings)
        except batchring.GpuError as error:
            print(json.dumps(str(error)))
    """
    errors = support.run(*support.python_command(code, job), env=hidden).stdout.splitlines()
    assert [
        bool(re.search("no (usable |NVIDIA )?(GPU|driver)", json.loads(it))) for it in errors
    ] == [True] * 3
