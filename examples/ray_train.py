"""Runs train.py's loop under Ray Train. Each machine's workers share one daemon.

python examples/ray_train.py --workers 2 /shared/data --steps 50
"""

import argparse
from pathlib import Path
from typing import Any

import ray
import ray.train.torch
import torch
import train


def work(config: dict[str, Any]) -> None:
    # Ray has initialised torch.distributed, where the loader finds its rank.
    for step, loss in train.train(config["options"], ray.train.torch.get_device()):
        if (step + 1) % config["options"].save_every == 0:
            ray.train.report({"step": step, "loss": loss})
        if ray.train.get_context().get_world_rank() == 0:
            print(f"step {step}: loss {loss:.6f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other options go to train.py.")
    parser.add_argument("--workers", type=int, default=2)
    ours, rest = parser.parse_known_args()
    options = train.parse_options(rest)
    # Workers have a working folder of their own.
    options.data = [Path(path).absolute() for path in options.data]
    options.checkpoint = options.checkpoint and options.checkpoint.absolute()

    ray.cloudpickle.register_pickle_by_value(train)
    scaling = ray.train.ScalingConfig(num_workers=ours.workers, use_gpu=torch.cuda.is_available())
    ray.train.torch.TorchTrainer(
        work, train_loop_config={"options": options}, scaling_config=scaling
    ).fit()


if __name__ == "__main__":
    main()
