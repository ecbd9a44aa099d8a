"""The parts of a tensor-parallel layer must get the same batches."""

import json
import sys
from typing import Any

import torch.distributed

from .._errors import SettingsError
from .._loader import Loader
from .._model_parallel import CURE

_TENSOR_DIMENSIONS = {"tp", "tensor", "tensor_parallel", "model", "model_parallel", "mp"}


def check_tensor_parallel(model: Any, loader: Loader) -> None:
    """Raise unless all parts of each layer get the same batches.

    This is a collective of each tensor-parallel group, as the model's forward pass is.
    """
    for group in _tensor_parallel_groups(model):
        texts: list[Any] = [None] * group.size()
        torch.distributed.all_gather_object(texts, loader._terms().text, group)
        if len(ranks := sorted({json.loads(text)["rank"] for text in texts})) > 1:
            raise SettingsError(
                f"the model is tensor-parallel, and the parts of one layer would get different "
                f"rows, as their loaders have the ranks {ranks}: {CURE}, such as "
                'rank=mesh["dp"].get_local_rank(), world_size=mesh["dp"].size(). With a single '
                "replica they are rank=0, world_size=1"
            )
        for text in texts:
            loader._compare_terms(text)


def _tensor_parallel_groups(model: Any) -> list[Any]:
    """In the order of the model's parameters, which is the same in all processes of a group."""
    tensors, fsdp = (sys.modules.get(f"torch.distributed.{name}") for name in ("tensor", "fsdp"))
    if not tensors:
        return []
    has_fsdp = fsdp and any(isinstance(part, fsdp.FSDPModule) for part in model.modules())
    # transformers keeps its mesh on the model, whose parameters may be plain tensors.
    meshes: list[Any] = [(getattr(part, "_device_mesh", None), ()) for part in model.modules()]
    for weight in model.parameters():
        if isinstance(weight, tensors.DTensor):
            # FSDP cuts weights too, and so does expert parallelism, which stacks matrices.
            is_telling = not has_fsdp and weight.ndim == 2
            meshes.append((weight.device_mesh, weight.placements if is_telling else ()))
    groups = []
    for mesh, placements in dict.fromkeys(meshes):
        for dimension in range(getattr(mesh, "ndim", 0)):
            if mesh.mesh_dim_names:
                is_tensor_parallel = mesh.mesh_dim_names[dimension].lower() in _TENSOR_DIMENSIONS
            else:
                is_tensor_parallel = bool(placements) and placements[dimension].is_shard()
            if is_tensor_parallel and mesh.size(dimension) > 1:
                groups.append(mesh.get_group(dimension))
    return list(dict.fromkeys(groups))
