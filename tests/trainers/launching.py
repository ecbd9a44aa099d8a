"""What the tests that start training scripts share."""

import contextlib
import random
import socket
import sys

import support

EXAMPLES = support.ROOT / "examples"
TORCHRUN = [sys.executable, "-m", "torch.distributed.run"]
ON_CPU = {"CUDA_VISIBLE_DEVICES": "-1", "OMP_NUM_THREADS": 1, "GLOO_SOCKET_IFNAME": "lo"}


def write_passages(folder):
    """An epoch is a few steps long, so that the runs cross several."""
    passages = (support.ROOT / "src/cli/demo_corpus.txt").read_text().splitlines()
    return support.write_jsonl(folder / "data.jsonl", passages)


def free_port():
    """Below the ports that the kernel hands out, so that none takes it before the launcher."""
    for port in random.SystemRandom().sample(range(20_000, 30_000), 100):
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
    raise AssertionError("no port is free")


def launch(port, machines=1, machine=0, processes=1):
    place = [f"--nnodes={machines}", f"--node-rank={machine}", f"--nproc-per-node={processes}"]
    return [*place, "--master-addr=127.0.0.1", f"--master-port={port}"]
