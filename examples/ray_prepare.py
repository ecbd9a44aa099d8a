"""Spreads `batchring prepare` over a Ray cluster. All machines must see the data and the output.

python examples/ray_prepare.py --shards 64 /shared/raw --tokenizer NAME --out /shared/prepared
"""

import argparse
import subprocess
import sysconfig
from pathlib import Path

import ray


def prepare(arguments: list[str], folder: Path) -> str:
    command = [f"{sysconfig.get_path('scripts')}/batchring", "prepare", *arguments]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
    if done.returncode != 0:
        raise RuntimeError(done.stderr.strip())
    return done.stdout


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, epilog="Other options go to batchring prepare.", allow_abbrev=False
    )
    parser.add_argument("--shards", type=int, required=True)
    parser.add_argument("--cpus", type=int, default=1, help="cores for each shard")
    ours, rest = parser.parse_known_args()

    # Ray runs the task of a lost machine again, and the shard goes on from its checkpoint.
    task = ray.remote(num_cpus=ours.cpus, max_retries=3)(prepare)
    shards = [
        task.remote([*rest, f"--workers={ours.cpus}", f"--shard={index}/{ours.shards}"], Path.cwd())
        for index in range(ours.shards)
    ]
    ray.get(shards)
    # Once more from here: it completes the folder even if no shard saw all the others end.
    print(prepare([*rest, f"--shard=0/{ours.shards}"], Path.cwd()), end="")


if __name__ == "__main__":
    main()
