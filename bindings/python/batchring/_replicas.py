"""Replicas that average their gradients must get different rows.

Processes with one `rank` may be parts of one replica, or may cut their batch up before the model
sees it. Only the model's first call in training shows that they do neither.
"""

from __future__ import annotations

import gc
import hashlib
import itertools
import sys
import weakref
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

from ._errors import SettingsError

# Different rows differ within this many values, and a mask can be far larger than is worth copying.
_COMPARED_VALUES = 1 << 16
# A loader that has given this many batches with no such call is not training replicas.
_WATCHED_BATCHES = 10_000

# A hook holds only a number, so that its model can still be copied and pickled. A watch with
# hooks outlives its loader, as batches do.
_watches: dict[int, ReplicaWatch] = {}
_numbers = itertools.count()


class ReplicaWatch:
    """Waits for a model with more replicas than a loader has ranks to be called in training.

    `count_in` counts this process under a key, and returns how many are counted there.
    """

    def __init__(self, rank: int, world_size: int, count_in: Callable[[str], int]) -> None:
        self._rank, self._world_size, self._count_in = rank, world_size, count_in
        self._batches_left = _WATCHED_BATCHES
        self._replicas: weakref.WeakKeyDictionary[Any, list[int]] = weakref.WeakKeyDictionary()
        self._hooks: list[Any] = []
        self._references: list[int] = []
        self._number = next(_numbers)

    @property
    def is_open(self) -> bool:
        return self._batches_left > 0

    def before_batch(self) -> None:
        """Hook the models that have been wrapped since the last batch."""
        self._batches_left -= 1
        if not self.is_open:
            return self._close()
        # A search goes through all objects. Each refers to its class, so the counts show a new one.
        kinds = _kinds_of_models()
        references, before = list(map(sys.getrefcount, kinds)), self._references
        self._references = references
        for model, group in _data_parallel_models(kinds) if references != before else []:
            if group.size() > self._world_size and model not in self._replicas:
                distributed, look = sys.modules["torch.distributed"], partial(_look, self._number)
                self._replicas[model] = distributed.get_process_group_ranks(group)
                hook = model.register_forward_pre_hook(look, prepend=True, with_kwargs=True)
                self._hooks.append(hook)
                _watches[self._number] = self

    def _close(self) -> None:
        self._batches_left = 0
        _watches.pop(self._number, None)
        while self._hooks:
            self._hooks.pop().remove()

    def look(self, model: Any, arguments: Any) -> None:
        if not (replicas := self._replicas.get(model)):
            return
        self._close()
        inputs = _starts_of_tensors(arguments)
        key = hashlib.sha256(repr([replicas, inputs]).encode()).hexdigest()
        if inputs and self._count_in(key) > 1:
            raise SettingsError(
                f"this {type(model).__name__} has {len(replicas)} replicas, and two of them train "
                f"on the same rows, as both loaders have rank={self._rank} and world_size="
                f"{self._world_size}: give each replica its own rank. If the model itself cuts a "
                "batch among them, set compare_ranks=False"
            )


def _look(number: int, model: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> None:
    is_training = model.training and sys.modules["torch"].is_grad_enabled()
    if is_training and (watch := _watches.get(number)):
        watch.look(model, [arguments, options])


def _kinds_of_models() -> list[type]:
    kinds = [sys.modules["torch"].nn.parallel.DistributedDataParallel]
    if fsdp := sys.modules.get("torch.distributed.fsdp"):
        kinds.append(fsdp.FullyShardedDataParallel)
        kinds += fsdp.FSDPModule.__subclasses__() if hasattr(fsdp, "FSDPModule") else []
    kinds += [it for kind in kinds for it in kind.__subclasses__()]
    return kinds


def _data_parallel_models(kinds: list[type]) -> Iterator[tuple[Any, Any]]:
    """Each model of this process that averages its gradients, and the group over which it does."""
    for model in (it for it in gc.get_referrers(*kinds) if type(it) in kinds):
        # `fully_shard` leaves its group in the weights alone, as their mesh's first dimension.
        meshes = (it.device_mesh for it in model.parameters() if hasattr(it, "device_mesh"))
        groups = (mesh.get_group(0) for mesh in meshes)
        if group := getattr(model, "process_group", None) or next(groups, None):
            yield model, group


def _starts_of_tensors(value: Any) -> list[Any]:
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, (list, tuple)):
        return [start for it in value for start in _starts_of_tensors(it)]
    is_tensor = sys.modules["torch"].is_tensor(value)
    return [value.flatten()[:_COMPARED_VALUES].tolist()] if is_tensor else []
