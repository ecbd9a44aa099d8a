"""Replicas that average their gradients must get different rows.

Processes with one `rank` may be parts of one replica, or may cut their batch up before the model
sees it. Only the model's first call shows that they do neither.
"""

from __future__ import annotations

import gc
import hashlib
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from ._errors import SettingsError

# Different rows differ within this many values, and a mask can be far larger than is worth copying.
_COMPARED_VALUES = 1 << 16


def watch(rank: int, world_size: int, count_in: Callable[[str], int]) -> None:
    """Looks at the next call of a model that has more replicas than the loader has ranks.

    `count_in` counts this process under a key, and returns how many are counted there.
    """
    torch = sys.modules["torch"]
    if not torch.is_grad_enabled():
        return

    def look(model: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> None:
        for hook in hooks:
            hook.remove()
        if not (model.training and torch.is_grad_enabled()):
            return
        inputs = _starts_of_tensors([arguments, options])
        key = hashlib.sha256(repr([replicas[id(model)], inputs]).encode()).hexdigest()
        if inputs and count_in(key) > 1:
            raise SettingsError(
                f"this {type(model).__name__} has {len(replicas[id(model)])} replicas, and two of "
                f"them train on the same rows, as both loaders have rank={rank} and world_size="
                f"{world_size}: give each replica its own rank. If the model itself cuts a batch "
                "among them, set compare_ranks=False"
            )

    replicas, hooks = {}, []
    for model, group in _data_parallel_models():
        if group.size() > world_size:
            replicas[id(model)] = torch.distributed.get_process_group_ranks(group)
            hooks.append(model.register_forward_pre_hook(look, prepend=True, with_kwargs=True))


def _data_parallel_models() -> Iterator[tuple[Any, Any]]:
    """Each model of this process that averages its gradients, and the group over which it does."""
    kinds = [sys.modules["torch"].nn.parallel.DistributedDataParallel]
    if fsdp := sys.modules.get("torch.distributed.fsdp"):
        kinds.append(fsdp.FullyShardedDataParallel)
        kinds += fsdp.FSDPModule.__subclasses__() if hasattr(fsdp, "FSDPModule") else []
    kinds += [it for kind in kinds for it in kind.__subclasses__()]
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
