"""Applies a function of a whole matrix, such as Muon's orthogonalization, to matrices that are sharded as DTensors.

Matrices of one shape are taken in batches, with one matrix for each rank:

    all-to-all    rank i receives all shards of matrix i
    function      each rank computes one matrix
    all-to-all    each rank receives its shard of every result

A rank thus holds one unsharded matrix at a time, and no two ranks of a shard group repeat each other's work.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, distributed
from torch.distributed.tensor import DTensor, Shard

from fp8plan.runtime.compat import dtensor


def iter_batches(parameters: Sequence[Tensor]) -> Iterator[list[int]]:
    """Yield the indices of `parameters` in batches for `map_matrices`, in the same order on every rank."""
    indices_by_layout: dict[Any, list[int]] = defaultdict(list)
    for index, parameter in enumerate(parameters):
        mesh_dim = _find_sharded_mesh_dim(parameter)
        if mesh_dim is None:
            yield [index]
            continue
        assert isinstance(parameter, DTensor)
        layout = (parameter.device_mesh, parameter.placements, parameter.shape)
        indices_by_layout[layout].append(index)
        if len(indices_by_layout[layout]) == parameter.device_mesh.size(mesh_dim):
            yield indices_by_layout.pop(layout)
    yield from indices_by_layout.values()


def map_matrices(function: Callable[[Tensor], Tensor], parameter: Tensor, shards: Sequence[Tensor]) -> list[Tensor]:
    """Return this rank's shard of `function(matrix)` for each matrix of which it holds one of `shards`.

    The matrices are one batch of `iter_batches`, and are sharded like `parameter`. For a DTensor, this is a collective.
    """
    if not isinstance(parameter, DTensor):
        return [function(shard) for shard in shards]
    storage_device = shards[0].device  # the host, under CPU offloading
    shards = [shard.to(parameter.device_mesh.device_type) for shard in shards]
    mesh_dim = _find_sharded_mesh_dim(parameter)
    if mesh_dim is not None:
        results = _map_on_owners(function, parameter, mesh_dim, shards)
    else:
        matrices: list[Any] = [dtensor.create_dtensor_like(parameter, shard) for shard in shards]
        results = [dtensor.slice_local_shard(parameter, function(matrix.full_tensor())) for matrix in matrices]
    return [result.to(storage_device) for result in results]


def _find_sharded_mesh_dim(parameter: Tensor) -> int | None:
    """Return the one mesh dimension that splits `parameter` into contiguous ranges, or `None` for any other layout."""
    if not isinstance(parameter, DTensor):
        return None
    mesh_dims = [index for index, placement in enumerate(parameter.placements) if not placement.is_replicate()]
    if len(mesh_dims) != 1 or type(parameter.placements[mesh_dims[0]]) is not Shard:
        return None
    return mesh_dims[0]


def _map_on_owners(
    function: Callable[[Tensor], Tensor], parameter: Any, mesh_dim: int, shards: Sequence[Tensor]
) -> list[Tensor]:
    """Run the three steps of the module docstring. The messages have the sharded dimension first."""
    group = parameter.device_mesh.get_group(mesh_dim)
    rank = group.rank()
    tensor_dim = parameter.placements[mesh_dim].dim
    length = parameter.shape[tensor_dim]
    max_shard_length = -(-length // group.size())
    shard_lengths = [min(max(length - peer * max_shard_length, 0), max_shard_length) for peer in range(group.size())]
    is_owner = rank < len(shards)
    local_splits = [shard_lengths[rank] if peer < len(shards) else 0 for peer in range(group.size())]
    owned_splits = shard_lengths if is_owner else [0] * group.size()

    local_rows = torch.cat([shard.movedim(tensor_dim, 0) for shard in shards]).contiguous()
    owned_rows = local_rows.new_empty(sum(owned_splits), *local_rows.shape[1:])
    distributed.all_to_all_single(owned_rows, local_rows, owned_splits, local_splits, group)
    if is_owner:
        owned_rows = function(owned_rows.movedim(0, tensor_dim).contiguous()).movedim(tensor_dim, 0).contiguous()
    distributed.all_to_all_single(local_rows, owned_rows, local_splits, owned_splits, group)
    return [rows.movedim(0, tensor_dim) for rows in local_rows.split(local_splits[: len(shards)])]
