import os
import re
import runpy
import signal
import tempfile

import pytest

# The models are tiny and the tests run side by side, so more threads would only spin. NumPy and
# torch read this when they are imported.
os.environ["OMP_NUM_THREADS"] = "1"

pytest.register_assert_rewrite("support")
import support  # noqa: E402

# A test run may itself be started by a launcher.
LAUNCHER_VARIABLE = re.compile(
    r"(LOCAL_|NODE_|GROUP_)?(RANK|WORLD_SIZE)|LOCAL_SIZE|MPI_LOCALRANKID"
    r"|(OMPI_COMM_WORLD|MV2_COMM_WORLD|PMI|PMIX|SLURM|TORCHELASTIC)_\w+"
)
for variable in [*filter(LAUNCHER_VARIABLE.fullmatch, os.environ), "BATCHRING_DAEMON"]:
    os.environ.pop(variable, None)

# A shell starts background jobs with Ctrl-C ignored, and they pass that on to their children.
signal.signal(signal.SIGINT, signal.default_int_handler)
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

os.environ["PYTHONPATH"] = str(support.ROOT / "tests")
runpy.run_path(str(support.ROOT / "tests/sitecustomize.py"))


def pytest_collection_modifyitems(items):
    """Files with slow tests come first, so that no worker is left alone with one at the end."""
    slow = {item.path for item in items if item.get_closest_marker("slow")}
    items.sort(key=lambda item: item.path not in slow)


@pytest.fixture(scope="session")
def numbers(tmp_path_factory):
    """A tokenizer's folder in which the word "17" has id 17; see `support.write_numbered`."""
    return support.write_number_tokenizer(tmp_path_factory.mktemp("numbers"))


@pytest.fixture
def numbered(tmp_path, numbers):
    """numbered(lengths, **settings): a job over documents of those lengths, and their ids."""

    def make(lengths, name="data.jsonl", first=support.FIRST_WORD, **settings):
        documents = support.write_numbered(tmp_path / name, lengths, first)
        job = {"data": tmp_path / name, "tokenizer": numbers, "seq_len": 16, "micro_batch_size": 2}
        return job | settings, documents

    return make


@pytest.fixture
def ray_environment(tmp_path_factory):
    """Variables for a Ray of the test's own, which talks to nothing but loopback."""
    home = tmp_path_factory.mktemp("home")
    # Without this file Ray asks the clouds' metadata services where it runs, even with no stats.
    (home / "ray_bootstrap_config.yaml").write_text("max_workers: 0\n")
    # Ray's sockets need a shorter path than pytest's.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        yield {
            "HOME": home,
            "RAY_TMPDIR": scratch,
            "RAY_ADDRESS": "local",
            "RAY_USAGE_STATS_ENABLED": 0,
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": 0,
            "RAY_DEDUP_LOGS": 0,
            # At Ray's usual low priority, its workers would get no time beside the other tests.
            "RAY_worker_niceness": 0,
        }


@pytest.fixture
def spawn():
    """spawn(*command): a process with text pipes, which is killed when the test ends."""
    processes = []

    def start(*command, **options):
        processes.append(support.popen(*command, **options))
        return processes[-1]

    yield start
    for process in processes:
        with process:
            process.kill()
