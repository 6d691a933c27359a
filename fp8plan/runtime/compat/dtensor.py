"""Converts between a DTensor and its local shard. Any other tensor counts as its own local shard."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Shard, distribute_tensor
from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta

from fp8plan.errors import OptimizerError
from fp8plan.formats import BLOCK, get_block_metadata_shape


def get_local_shard(tensor: Tensor) -> Tensor:
    """Return the shard of `tensor` that this rank stores, without an autograd node."""
    return tensor._local_tensor if isinstance(tensor, DTensor) else tensor


def set_local_shard(tensor: DTensor, local_shard: Tensor) -> None:
    """Make `tensor` wrap `local_shard`, which must have the shape and dtype of its current shard."""
    tensor._local_tensor = local_shard


def replace_local_shard(parameter: Any, local_shard: Tensor) -> None:
    """Do `parameter.data = local_shard`. On a DTensor, that assignment alone changes only the reported dtype."""
    replacement = create_dtensor_like(parameter, local_shard)
    parameter.data = replacement
    if isinstance(replacement, DTensor):
        parameter._local_tensor = local_shard
        parameter._spec = replacement._spec


def slice_local_shard(parameter: Tensor, values: Tensor) -> Tensor:
    """Return this rank's shard of `values`, a DTensor or an unsharded tensor with the shape of `parameter`."""
    if not isinstance(parameter, DTensor) or isinstance(values, DTensor):
        return get_local_shard(values)
    sharded_values = distribute_tensor(values, parameter.device_mesh, parameter.placements, src_data_rank=None)
    return get_local_shard(sharded_values).to(values.device, copy=True)


def get_local_grad(parameter: Any) -> Tensor | None:
    """Return this rank's shard of `parameter.grad`, in the placements of `parameter`.

    This is a collective if the placements differ: a replicated weight that saw only this rank's tokens has a partial
    gradient, which must be summed.
    """
    grad = parameter.grad
    if not isinstance(grad, DTensor):
        return grad
    if grad.placements != parameter.placements:
        grad = grad.redistribute(placements=parameter.placements)
    local_grad = get_local_shard(grad)
    return local_grad.wait() if hasattr(local_grad, "wait") else local_grad


def create_dtensor(
    local_shard: Tensor, mesh: DeviceMesh, placements: Sequence[Placement], shape: Sequence[int]
) -> Tensor:
    """Return a contiguous DTensor of `shape` around `local_shard`.

    `DTensor.from_local` would move a shard that is offloaded to the host back to the device of `mesh`.
    """
    tensor_meta = TensorMeta(torch.Size(shape), _compute_contiguous_strides(shape), local_shard.dtype)
    return DTensor(local_shard, DTensorSpec(mesh, tuple(placements), tensor_meta=tensor_meta), requires_grad=False)


def create_dtensor_like(parameter: Tensor, local_shard: Tensor) -> Tensor:
    """Return a tensor with the shape and placements of `parameter`, of which this rank stores `local_shard`."""
    if not isinstance(parameter, DTensor):
        return local_shard
    return create_dtensor(local_shard, parameter.device_mesh, parameter.placements, parameter.shape)


def create_block_metadata_dtensor(parameter: Tensor, local_metadata: Tensor) -> Tensor:
    """Return a DTensor around `local_metadata`, the block scales of this rank's shard of `parameter`.

    Under another sharding, a checkpoint of the result is either loaded correctly or rejected, but never misread.
    """
    if not isinstance(parameter, DTensor) or parameter.ndim < 2:
        return local_metadata
    mesh = parameter.device_mesh
    # For each mesh dimension that shards something other than the rows: the tensor dimension that it shards.
    column_dims = {}
    for mesh_dim, placement in enumerate(parameter.placements):
        tensor_dim = getattr(placement, "dim", 0)
        if tensor_dim != 0:
            column_dims[mesh_dim] = tensor_dim
    shard_count = math.prod(map(mesh.size, column_dims))
    if shard_count == 1 or (parameter.ndim == 2 and parameter.shape[1] % (shard_count * BLOCK) == 0):
        return create_dtensor(local_metadata, mesh, parameter.placements, get_block_metadata_shape(parameter.shape))

    # The blocks depend on the sharding, so the shape includes `shard_count`, and another count cannot load it.
    for tensor_dim in column_dims.values():
        if parameter.shape[tensor_dim] % shard_count:
            raise OptimizerError(
                f"a parameter of shape {tuple(parameter.shape)} is sharded unevenly along dimension {tensor_dim}\n"
                f"  Make that dimension a multiple of the shard count, {shard_count}."
            )
    placements = [
        Shard(1) if mesh_dim in column_dims else placement for mesh_dim, placement in enumerate(parameter.placements)
    ]
    shape = (len(parameter), shard_count, local_metadata.shape[1])
    return create_dtensor(local_metadata[:, None], mesh, placements, shape)


def _compute_contiguous_strides(shape: Sequence[int]) -> tuple[int, ...]:
    """Return the strides of a contiguous tensor of `shape`. This takes less host time than a meta tensor would."""
    strides = [1] * len(shape)
    for dim in range(len(shape) - 1, 0, -1):
        strides[dim - 1] = strides[dim] * max(shape[dim], 1)
    return tuple(strides)
