"""Decomposes `fp8plan::linear` for DTensor weights. Each rank multiplies its local shard, with local scales.

weight      input                 output          gradient that is Partial
Shard(0)    Replicate             Shard(-1)       the input's                 column-wise parallelism
Shard(1)    Shard(-1)             Partial         none                        row-wise parallelism
Replicate   Shard of the tokens   as the input    the weight's
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from fp8plan.kernels.linear import Recipe
from fp8plan.ops.linear import run_fp8_linear
from fp8plan.ops.strides import compute_contiguous_strides


class _LinearPlacements(NamedTuple):
    """The placements of a linear layer's tensors along one dimension of the device mesh."""

    input: Placement
    output: Placement
    grad_input: Placement
    grad_weight: Placement


def _choose_placements(weight: Placement, current_input: Placement, last_dim: int) -> _LinearPlacements:
    """Return the row of the table above for a weight's placement. `last_dim` is the input's feature dimension."""
    if weight.is_shard(0):
        return _LinearPlacements(Replicate(), Shard(last_dim), Partial(), weight)
    if weight.is_shard(1):
        return _LinearPlacements(Shard(last_dim), Partial(), Shard(last_dim), weight)
    if current_input.is_shard() and not current_input.is_shard(last_dim):
        return _LinearPlacements(current_input, current_input, current_input, Partial())
    return _LinearPlacements(Replicate(), Replicate(), Replicate(), weight)


def _list_placements(x: Any, weight: Any) -> list[tuple[Placement, ...]]:
    """Return each field of `_LinearPlacements` over all mesh dimensions, for the DTensors `x` and `weight`."""
    placements_by_mesh_dim = [
        _choose_placements(weight_placement, input_placement, x.ndim - 1)
        for weight_placement, input_placement in zip(weight.placements, x.placements, strict=True)
    ]
    return list(zip(*placements_by_mesh_dim, strict=True))


def get_local_operands(x: Any, weight: Any, grad_output: Any) -> tuple[Tensor, Tensor, Tensor]:
    """Return the shards of a linear layer's three DTensors that this rank's GEMMs read. This may be a collective."""
    input_placements, output_placements, *_ = _list_placements(x, weight)
    grad_placements = [Replicate() if placement.is_partial() else placement for placement in output_placements]
    local_x = x.redistribute(placements=input_placements).to_local()
    return local_x, weight.to_local(), grad_output.redistribute(placements=grad_placements).to_local()


class _CloneGradient(torch.autograd.Function):
    """The identity, with a backward that copies the gradient into separate storage.

    Dynamo cannot recompile while a weight's `.grad` is a DTensor that starts in the middle of a merged gradient.
    """

    @staticmethod
    def forward(ctx: Any, weight: Tensor) -> Tensor:
        return weight.view_as(weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad.clone()


def run_tensor_parallel_linear(
    x: Any, weights: Sequence[Any], quantized_weights: Sequence[Tensor], recipe: Recipe
) -> list[Tensor]:
    """Return the output of a linear layer on the DTensor `x` for each of `weights`, DTensors with equal placements.

    `quantized_weights` holds this rank's shards as ordinary tensors.
    """
    mesh = weights[0].device_mesh
    input_placements, output_placements, grad_input_placements, grad_weight_placements = _list_placements(x, weights[0])
    if x.placements != input_placements:
        x = x.redistribute(placements=input_placements)

    local_weights = [weight.to_local(grad_placements=grad_weight_placements) for weight in weights]
    local_weights[1:] = map(_CloneGradient.apply, local_weights[1:])  # the first gradient has the storage offset 0
    local_x = x.to_local(grad_placements=grad_input_placements)
    local_outputs = run_fp8_linear(local_x, local_weights, quantized_weights, recipe)

    outputs: list[Tensor] = []
    for weight, local_output in zip(weights, local_outputs, strict=True):
        shape: Any = (*x.shape[:-1], weight.shape[0])
        stride = compute_contiguous_strides(shape)
        outputs.append(
            DTensor.from_local(local_output.contiguous(), mesh, output_placements, shape=shape, stride=stride)
        )
    return outputs
