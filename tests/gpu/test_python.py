"""The Python side of the GPU path: real torch tensors, over the stand-in's memory."""

import pytest
import support

STAND_IN = """
    sys.path.insert(0, os.path.join(support.ROOT, "tests", "gpu"))
    import torch, torch_on_stand_in
"""


@pytest.fixture
def job(numbered):
    return numbered(support.random_lengths(0, 120, 30), slots=3)[0]


@pytest.fixture
def run(job, on_stand_in):
    def with_torch(code, **variables):
        env = on_stand_in(STAND_IN_VISIBLE=1, **variables)
        return support.run(*support.python_command(STAND_IN + code, job), env=env)

    return with_torch


def test_device_slots_and_failures_in_mid_take(run):
    code = """
    import gc, pytest
    expected = [batch["input_ids"].tolist() for batch in batchring.Loader(**job)]

    # Tensors view the few device slots, and nothing is copied.
    with batchring.Loader(**job, device="cuda", expand_on="daemon-gpu") as loader:
        assert len({batch["input_ids"].data_ptr() for batch in loader}) <= 3
        assert loader.stats()["copied_batches"] == 0
        kept = next(iter(loader))["input_ids"][1]
        pid = os.fork()
        if pid == 0:
            del kept
            loader.close()
            os._exit(0)
        assert os.waitpid(pid, 0)[1] == 0
    del kept, loader
    gc.collect()
    assert "stand-in device" not in open("/proc/self/maps").read()

    # A batch for which torch has no memory is still the next one.
    with batchring.Loader(**job, device=torch.device("cuda:0"), expand_on="trainer-gpu") as loader:
        state, allocate = loader.state_dict(), torch_on_stand_in.allocate
        torch_on_stand_in.allocate = lambda *_: 1 / 0
        with pytest.raises(ZeroDivisionError):
            next(iter(loader))
        torch_on_stand_in.allocate = allocate
        assert loader.state_dict() == state
        assert [batch["input_ids"].tolist() for batch in loader] == expected

        # torch is told when its memory may also be used on the default stream.
        assert torch_on_stand_in.recorded == []
        with torch.cuda.stream(torch.cuda.Stream()):
            next(iter(loader))
        assert torch_on_stand_in.recorded == [torch.cuda.default_stream()] * 4

    pinned = batchring.Loader(**job, pin=True)
    torch.cuda.current_device = lambda: 1
    with pytest.raises(batchring.GpuError, match="set_device"):
        next(iter(pinned))
    """
    assert run(code).stderr == ""


def test_batches_that_were_made_together_are_freed_together(run):
    code = """
    import weakref
    job |= {"repeat": True, "slots": 16}
    with batchring.Loader(**job, device="cuda") as loader, batchring.Loader(**job) as twin:
        taken = []
        for _ in range(60):
            batch = next(loader)
            assert all(batch[name].tolist() == it.tolist() for name, it in next(twin).items())
            taken.append(weakref.ref(batch["labels"]))
            assert sum(it() is not None for it in taken) <= job["slots"] // 4
    del batch
    assert not any(it() is not None for it in taken)
    """
    run(code)


@pytest.mark.parametrize(
    ("variables", "chosen", "reason"),
    [
        ({}, "trainer-gpu", None),
        ({"STAND_IN_MODE": 3}, "trainer-gpu", None),
        ({"STAND_IN_FAIL": "trainer/cuModuleLoadData=218"}, "daemon-gpu", "cuModuleLoadData"),
        ({"STAND_IN_FAIL": "cuModuleLoadData=218", "STAND_IN_MODE": 3}, "cpu", "no second process"),
    ],
)
def test_auto_falls_back_with_one_warning_at_the_callers_line(run, variables, chosen, reason):
    code = """
    twin, loader = batchring.Loader(**job), batchring.Loader(**job, device="cuda")
    twin.set_epoch(2), loader.set_epoch(2)
    assert [it["labels"].tolist() for it in loader] == [it["labels"].tolist() for it in twin]
    stats = loader.stats()
    print(stats["expand_on"], "libcuda" in open(f"/proc/{stats['daemon_pid']}/maps").read())
    """
    done = run(code, **variables)
    assert done.stdout.split() == [chosen, str(chosen != "trainer-gpu")]
    expected = f'RuntimeWarning: expand_on is "{chosen}"'
    assert [
        it.startswith("<string>:") and expected in it and reason in it
        for it in done.stderr.splitlines()
    ] == [True] * bool(reason)


def test_a_host_reader_never_loads_the_driver(job, on_stand_in):
    code = """
    loader = batchring.Loader(**job, fields=["dense_mask"])
    next(iter(loader))
    for pid in "self", loader.stats()["daemon_pid"]:
        assert "libcuda" not in open(f"/proc/{pid}/maps").read()
    """
    support.run(*support.python_command(code, job), env=on_stand_in())
