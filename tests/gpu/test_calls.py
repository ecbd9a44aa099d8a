"""What a batch costs in calls into the driver."""

import collections
import json

import support

BATCHES = 180
# The trainer is the slower side, and the GPU keeps up with it.
TRAINER = """
    sys.path.insert(0, os.path.join(support.ROOT, "tests", "gpu"))
    import pathlib, time, torch, torch_on_stand_in

    def take(loader, count):
        for _ in range(count):
            next(loader)
            support.wait_until(lambda: loader.stats()["ready"] >= 5, pause=0.001)
            # This stands for the trainer's step, which may take any time from here up.
            time.sleep(0.001)

    traces = pathlib.Path(os.environ["STAND_IN_TRACE"])
    for mode in "trainer-gpu", "cpu", "daemon-gpu":
        with batchring.Loader(**job, device="cuda", expand_on=mode) as loader:
            take(loader, 72)
            for trace in traces.iterdir():
                trace.write_text("")
            take(loader, int(os.environ["BATCHES"]))
            print(json.dumps({it.name: it.read_text().split() for it in traces.iterdir()}))
"""


def calls_a_batch(calls):
    # torch's own allocator would not ask the driver for each tensor.
    counts = collections.Counter(it for it in calls if it != "cuMemAlloc_v2")
    return collections.Counter({name: count / BATCHES for name, count in counts.items()})


def test_a_batch_takes_few_calls_beside_its_work(numbered, on_stand_in, tmp_path_factory):
    job, _ = numbered([16] * 800, slots=36)
    variables = {"STAND_IN_VISIBLE": 1, "STAND_IN_REFUSALS": "0", "BATCHES": BATCHES}
    env = on_stand_in(STAND_IN_TRACE=tmp_path_factory.mktemp("trace"), **variables)
    shown = support.run(*support.python_command(TRAINER, job), env=env).stdout
    trainer_gpu, cpu, daemon_gpu = map(json.loads, shown.splitlines())

    for trace, uploads, launches in (trainer_gpu, 1, 1), (cpu, 4, 0):
        trainer = calls_a_batch(trace["trainer"])
        assert round(trainer["cuMemcpyHtoDAsync_v2"]) == uploads
        assert round(trainer["cuLaunchKernel"]) == launches
        assert trainer["cuEventRecord"] < 0.5 and trainer["cuEventCreate"] < 0.02
        assert trainer.total() < uploads + launches + 8 and "daemon" not in trace

    trainer, daemon = calls_a_batch(daemon_gpu["trainer"]), calls_a_batch(daemon_gpu["daemon"])
    assert 0 < daemon["cuLaunchKernel"] < 0.5 and 0 < daemon["cuMemcpyHtoDAsync_v2"] < 0.5
    assert trainer.total() < 3 and daemon.total() < 6 and not daemon["cuEventCreate"]
