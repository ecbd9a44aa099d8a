"""A process finds its rank in its launcher's variables, or says that it cannot."""

import os
import re
import shlex

import pytest
import support
from support import read_digests

import batchring

TORCHRUN = "RANK=2 WORLD_SIZE=4 LOCAL_RANK=0 LOCAL_WORLD_SIZE=2 GROUP_RANK=1 TORCHELASTIC_RUN_ID=a"
OPEN_MPI = "OMPI_COMM_WORLD_RANK=3 OMPI_COMM_WORLD_SIZE=5 PMIX_RANK=3"
HYDRA = "PMI_RANK=3 PMI_SIZE=5 MPI_LOCALRANKID=1"
SRUN = "SLURM_PROCID=1 SLURM_STEP_NUM_TASKS=3 SLURM_NTASKS=8"
SRUN_PMI2 = f"{SRUN} PMI_RANK=1 PMI_SIZE=3"
BATCH_SCRIPT = "SLURM_PROCID=0 SLURM_NTASKS=8"
SHELL = "SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=4 SLURM_NTASKS=4 SLURM_PTY_PORT=40000"
ALONE = (0, 1)


@pytest.fixture
def job(numbered):
    return numbered(support.random_lengths(0, 40, 30))[0]


def parse(variables):
    return dict(word.split("=") for word in variables.split())


@pytest.fixture
def export(monkeypatch):
    return lambda variables: [monkeypatch.setenv(*it) for it in parse(variables).items()]


PLACES = {
    "torchrun": (TORCHRUN, (2, 4)),
    "torchrun in srun": (f"{SRUN_PMI2} {TORCHRUN}", (2, 4)),
    "torchrun in mpirun, in another order": (f"{HYDRA} PMI_SIZE=4 {TORCHRUN}", (2, 4)),
    "torchrun in a pod": (f"RANK=1 WORLD_SIZE=2 NODE_RANK=1 {TORCHRUN}", (2, 4)),
    "deepspeed": (f"{SRUN} RANK=2 WORLD_SIZE=3 LOCAL_RANK=0 LOCAL_SIZE=1", (2, 3)),
    "spawned by each task": (f"{SRUN} RANK=2 WORLD_SIZE=6", (2, 6)),
    "copied from srun": (f"{SRUN} RANK=1 WORLD_SIZE=3", (1, 3)),
    "copied from PMIx": ("PMIX_RANK=1 RANK=1 WORLD_SIZE=3", (1, 3)),
    "tasks that say they are alone": (f"{SRUN} RANK=0 WORLD_SIZE=1", ALONE),
    "Lightning's parent": ("LOCAL_RANK=0 NODE_RANK=0 WORLD_SIZE=4", (0, 4)),
    "Lightning's child": ("LOCAL_RANK=3 NODE_RANK=0 WORLD_SIZE=4", (3, 4)),
    "Lightning, one a machine": ("LOCAL_RANK=0 NODE_RANK=2 WORLD_SIZE=3", (2, 3)),
    "Lightning, told the count": (
        "LOCAL_RANK=1 NODE_RANK=1 WORLD_SIZE=8 LOCAL_WORLD_SIZE=4",
        (5, 8),
    ),
    "Lightning in srun": (f"{SRUN} LOCAL_RANK=1 NODE_RANK=2 WORLD_SIZE=6", (5, 6)),
    "Lightning in a shell": (f"{SHELL} LOCAL_RANK=1 NODE_RANK=0 WORLD_SIZE=2", (1, 2)),
    "Open MPI": (OPEN_MPI, (3, 5)),
    "Open MPI in a batch script": (f"{BATCH_SCRIPT} {OPEN_MPI}", (3, 5)),
    "Open MPI through srun": (f"{SRUN_PMI2} {OPEN_MPI}", (3, 5)),
    "Hydra": (HYDRA, (3, 5)),
    "Hydra through srun": (f"{SRUN} PMIX_RANK=1 {HYDRA}", (3, 5)),
    "Hydra in a shell": (f"{SHELL} PMI_RANK=0 PMI_SIZE=4 MPI_LOCALRANKID=0", (0, 4)),
    "MVAPICH": ("MV2_COMM_WORLD_RANK=1 MV2_COMM_WORLD_SIZE=2 PMI_ID=1", (1, 2)),
    "srun": (SRUN, (1, 3)),
    "srun with pmi2": (SRUN_PMI2, (1, 3)),
    "srun with pmix": (f"{SRUN} PMIX_RANK=1", (1, 3)),
    "srun with an exported size": (f"{SRUN} WORLD_SIZE=3 LOCAL_RANK=0", (1, 3)),
    "srun from a shell": (f"{SHELL} {SRUN}", (1, 3)),
    "a batch script": (BATCH_SCRIPT, ALONE),
    "a shell": (SHELL, ALONE),
    "a shell with pmi2": (f"{SHELL} PMI_RANK=0 PMI_SIZE=4", ALONE),
    "salloc": ("SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=4 SLURM_STEP_ID=4294967290", ALONE),
    "a stray size": ("WORLD_SIZE=1 LOCAL_RANK=2", ALONE),
    "stray zeros": ("LOCAL_RANK=0 RANK=0 NODE_RANK=0 PMIX_RANK=0", ALONE),
    "not distributed": ("LOCAL_RANK=-1 RANK=-1", ALONE),
}


@pytest.mark.parametrize("name", PLACES)
def test_the_place_comes_from_the_innermost_launcher(job, export, name):
    variables, (rank, world_size) = PLACES[name]
    expected = read_digests(job, rank=rank, world_size=world_size)
    export(variables)
    assert read_digests(job) == expected


@pytest.mark.parametrize(
    ("variables", "cause"),
    [
        ("RANK=4 WORLD_SIZE=4", "contradict"),
        (f"{SRUN} RANK=0 WORLD_SIZE=3", "contradict"),
        (f"{OPEN_MPI} RANK=0 WORLD_SIZE=2", "contradict"),
        (f"{OPEN_MPI} RANK=0 WORLD_SIZE=1", "contradict"),
        (f"{OPEN_MPI} PMI_RANK=0 PMI_SIZE=2", "contradict"),
        ("RANK=0 WORLD_SIZE=8 NODE_RANK=0 LOCAL_RANK=1", "contradict"),
        ("LOCAL_RANK=2 NODE_RANK=1 WORLD_SIZE=4", "contradict"),
        ("LOCAL_RANK=1 NODE_RANK=1 WORLD_SIZE=8", "do not suffice"),
        ("NODE_RANK=1 WORLD_SIZE=2", "do not suffice"),
        (f"{SRUN} WORLD_SIZE=24", "do not suffice"),
        ("LOCAL_RANK=1", "do not suffice"),
        ("RANK=1", "do not suffice"),
        ("PMIX_RANK=1", "do not suffice"),
        (f"{SRUN} PMIX_RANK=5", "do not suffice"),
        ("OMPI_COMM_WORLD_SIZE=2", "do not suffice"),
        ("SLURM_PROCID=2", "do not suffice"),
    ],
)
def test_variables_that_do_not_tell_the_place_are_named(job, export, variables, cause):
    expected = read_digests(job), read_digests(job, rank=1, world_size=2)
    export(variables)
    with pytest.raises(
        batchring.SettingsError, match=f"{cause}.*give rank and world_size"
    ) as error:
        batchring.Loader(**job)
    named = set(re.findall(r"\w+=\d+", str(error.value)))
    assert named == set(variables.split()) - {"SLURM_NTASKS=8"}
    assert (read_digests(job, world_size=1), read_digests(job, rank=1, world_size=2)) == expected


@pytest.mark.parametrize(
    ("given", "place"),
    [
        ({"world_size": 4}, (2, 4)),
        ({"rank": 1, "world_size": 2}, (1, 2)),
        ({"world_size": 1}, ALONE),
    ],
)
def test_settings_come_before_the_launcher(job, export, given, place):
    expected = read_digests(job, rank=place[0], world_size=place[1])
    export(TORCHRUN)
    assert read_digests(job, **given) == expected


@pytest.mark.parametrize(
    ("variables", "given", "message"),
    [
        (TORCHRUN, {"world_size": 2}, "give rank and world_size together"),
        (TORCHRUN, {"cp_rank": 0, "cp_size": 2}, "not the data-parallel ones"),
        ("RANK=one WORLD_SIZE=2", {}, 'RANK="one" is not a number'),
    ],
)
def test_a_place_is_never_guessed(job, export, variables, given, message):
    export(variables)
    with pytest.raises(batchring.SettingsError, match=message):
        batchring.Loader(**job | given)


@pytest.mark.parametrize(
    ("has_terminal", "shell_flags", "world_size"),
    [(True, ["-i"], 1), (True, [], 4), (False, [], 4)],
    ids=["srun --pty bash", "srun --pty script", "srun from such a shell"],
)
def test_only_an_interactive_task_is_alone(job, has_terminal, shell_flags, world_size):
    """Task 0 is made as Slurm makes it: with --pty, as the leader of a session with a terminal."""
    code = "print(len(support.read_digests(job)))"
    script = f"export SLURM_TASK_PID=$$; {shlex.join(support.python_command(code, job))}; exit $?"
    task = ["bash", "--norc", *shell_flags, "-c", script]
    terminal, its_far_end = os.openpty()
    with open(terminal), open(its_far_end) as far_end:
        setsid = ["setsid", "--wait", *["--ctty"] * has_terminal]
        done = support.run(*setsid, *task, env=parse(SHELL), stdin=far_end, stderr=far_end)
    assert done.stdout == f"{len(read_digests(job, rank=0, world_size=world_size))}\n"
