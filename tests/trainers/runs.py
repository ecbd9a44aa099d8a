"""Runs an example straight, and then with a kill and a resume."""

import gc
import multiprocessing
import os
import re
import runpy
import signal
import sys
from concurrent.futures import ProcessPoolExecutor, as_completed

import torch
from launching import EXAMPLES, ON_CPU, free_port

# Each run is a fork of one process that has imported these, which takes longer than any run.
FORKS = multiprocessing.get_context("forkserver")
FORKS.set_forkserver_preload(
    [
        *("batchring.hf._sft_trainer", "batchring.hf._pair_trainers", "jax", "lightning"),
        "transformers.models.llama.modeling_llama",
    ]
)
# For a process that has other versions of those, or more libraries.
OWN_FORKS = multiprocessing.get_context("fork")
SAVE_EVERY, KILLED_AFTER = 3, 8


class Example:
    """Each takes `--out` and `--save-every`, and prints a figure for each step."""

    pattern = r"\bloss'?:? '?([\d.]+)"

    def __init__(self, name, folder, context=FORKS):
        self.name, self.folder, self.context = name, folder, context

    def assert_resumes(self, arguments, processes=1, resume=()):
        """Returns the straight run's figures."""
        straight = self.run("straight", arguments, processes)
        killed = self.run("killed", arguments, processes, KILLED_AFTER)
        resumed = self.run("killed", [*arguments, *resume], processes)
        assert killed == straight[:KILLED_AFTER] and len(straight) > KILLED_AFTER + 1
        assert resumed == straight[KILLED_AFTER // SAVE_EVERY * SAVE_EVERY :]
        return straight

    def run(self, out, arguments, processes=1, kill_after=None):
        """The figures that rank 0 printed. It gets SIGKILL as it prints number `kill_after`."""
        argv = [EXAMPLES / self.name, *arguments, "--out", self.folder / out]
        argv, log = list(map(str, [*argv, "--save-every", SAVE_EVERY])), self.folder / "log"
        port, ranks = free_port(), []
        for rank in range(processes):
            env = _as_torchrun_sets(rank, processes, port) if processes > 1 else {}
            output = _Output(log if rank == 0 else os.devnull, self.pattern, kill_after)
            ranks.append(self.context.Process(target=_rank, args=(argv, ON_CPU | env, output)))
            ranks[-1].start()
        try:
            for rank in ranks[: 1 if kill_after else None]:
                rank.join()
                assert rank.exitcode == (-signal.SIGKILL if kill_after else 0)
        finally:
            for rank in ranks:
                rank.kill()
                rank.join()
        return [float(figure) for figure in re.findall(self.pattern, log.read_text())]


def on_ranks(count, function, *arguments, **options):
    """What `function` returns on each of that many ranks, as torchrun would start them."""
    port = free_port()
    with ProcessPoolExecutor(count, OWN_FORKS) as pool:
        places = (ON_CPU | _as_torchrun_sets(rank, count, port) for rank in range(count))
        results = [pool.submit(_call, env, function, arguments, options) for env in places]
        try:
            for result in as_completed(results):
                result.result()
            return [it.result() for it in results]
        finally:
            # A rank whose peer has failed would wait for it.
            for process in pool._processes.values():
                process.kill()


def _become_rank(env):
    os.environ.update({name: str(value) for name, value in env.items()})
    torch.set_num_threads(1)
    # Trainers collect garbage often, and each time would go through all that was imported.
    gc.freeze()


def _call(env, function, arguments, options):
    _become_rank(env)
    return function(*arguments, **options)


class _Output:
    """Stands for stdout."""

    def __init__(self, path, pattern, kill_after):
        self.path, self.pattern, self.left = path, pattern, kill_after

    def open(self):
        self.file = open(self.path, "w")  # noqa: SIM115
        return self

    def write(self, text):
        written = self.file.write(text)
        self.file.flush()
        if self.left and re.search(self.pattern, text):
            self.left -= 1
            if not self.left:
                os.kill(os.getpid(), signal.SIGKILL)
        return written

    def flush(self):
        pass

    def isatty(self):
        return False


def _as_torchrun_sets(rank, processes, port):
    return {
        **{"RANK": rank, "LOCAL_RANK": rank, "GROUP_RANK": 0},
        **{"WORLD_SIZE": processes, "LOCAL_WORLD_SIZE": processes},
        **{"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "TORCHELASTIC_RUN_ID": "test"},
    }


def _rank(argv, env, output):
    _become_rank(env)
    sys.argv, sys.stdout = argv, output.open()
    runpy.run_path(argv[0], run_name="__main__")
