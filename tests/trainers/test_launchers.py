"""The training examples, under the real launchers."""

import contextlib
import itertools
import re
import sys

import psutil
import pytest
import support
from launching import EXAMPLES, ON_CPU, TORCHRUN, free_port, launch, write_passages
from support import rings_of

pytestmark = pytest.mark.slow

STEPS = 12
# The example, with a rank 0 that stands still once it has printed step 5. The others wait for it.
UP_TO_STEP_5 = f"""
import runpy, signal

def print_and_stand(line, **options):
    print(line, **options)
    while line.startswith("step 5:"):
        signal.pause()

runpy.run_path({str(EXAMPLES / "train.py")!r}, {{"print": print_and_stand}}, "__main__")
"""


def losses_in(lines):
    found = re.findall(r"step (\d+): loss ([\d.]+)", "".join(lines))
    return {int(step): float(loss) for step, loss in found}


@pytest.fixture(scope="module")
def straight(tmp_path_factory):
    """The loss curve of one process that is never stopped."""
    data = write_passages(tmp_path_factory.mktemp("straight"))
    script = [EXAMPLES / "train.py", data, "--steps", STEPS]
    losses = losses_in(support.run(*TORCHRUN, *launch(free_port()), *script, env=ON_CPU).stdout)
    assert list(losses) == list(range(STEPS)) and losses[STEPS - 1] < 0.7 * losses[0]
    return losses


def daemon_serving(rank):
    """The process at the other end of a rank's ring."""
    daemons = [it for it in psutil.process_iter(["name"]) if it.info["name"] == "batchring"]
    [daemon] = [it for it in daemons if not support.has_ended(it) and rings_of(it) & rings_of(rank)]
    return daemon


def test_two_machines_are_killed_and_another_world_goes_on(tmp_path, spawn, straight):
    # Each machine has the data in a place of its own, and so a daemon of its own.
    copies = [write_passages(tmp_path / name) for name in ("first", "second")]
    options, port = ["--checkpoint", tmp_path / "run.pt", "--save-every", 4], free_port()
    (tmp_path / "stands.py").write_text(UP_TO_STEP_5)
    launchers = [
        spawn(
            *TORCHRUN,
            *launch(port, machines=2, machine=machine, processes=2),
            *[tmp_path / "stands.py", data, *options, "--steps", 10**6],
            env=ON_CPU,
            stderr=None,
        )
        for machine, data in enumerate(copies)
    ]
    try:
        before = losses_in(itertools.islice(launchers[0].stdout, 6))
        machines = [psutil.Process(launcher.pid).children() for launcher in launchers]
        daemons = [{daemon_serving(rank) for rank in ranks} for ranks in machines]
    finally:
        for rank in [it for each in launchers for it in psutil.Process(each.pid).children()]:
            with contextlib.suppress(psutil.NoSuchProcess):
                rank.kill()
    assert list(map(len, daemons)) == [1, 1] and daemons[0] != daemons[1]
    assert before == pytest.approx({step: straight[step] for step in range(6)}, rel=1e-4)

    script = [EXAMPLES / "train.py", copies[0], *options, "--steps", STEPS, "--micro-batch-size=4"]
    command = [*TORCHRUN, *launch(free_port(), processes=3), *script]
    after = losses_in(support.run(*command, env=ON_CPU).stdout)
    assert after == pytest.approx({it: straight[it] for it in range(4, STEPS)}, rel=1e-4)


def test_without_a_launcher_it_is_one_rank(tmp_path, straight):
    script = [EXAMPLES / "train.py", write_passages(tmp_path), "--steps", STEPS]
    done = support.run(sys.executable, *script, env=ON_CPU)
    assert losses_in(done.stdout) == pytest.approx(straight, rel=1e-4)


def test_ray_train_gives_the_same_curve(tmp_path, straight, ray_environment):
    write_passages(tmp_path)
    command = [sys.executable, EXAMPLES / "ray_train.py", "data.jsonl", "--steps", STEPS]
    done = support.run(*command, cwd=tmp_path, env=ON_CPU | ray_environment)
    assert losses_in(done.stdout + done.stderr) == pytest.approx(straight, rel=1e-4)
