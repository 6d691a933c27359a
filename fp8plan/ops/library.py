"""Defines the custom ops `fp8plan::linear` and `fp8plan::grouped_linear`, which run a matmul under a `Recipe`.

The module that owns a weight calls the op. Dynamo records it as one node, which a pass may merge with others.
The op runs FP8 in eager mode too, so a graph break or the recompile limit costs speed but never changes precision.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from fp8plan.kernels import dispatch
from fp8plan.kernels.linear import Recipe
from fp8plan.ops.grouped_linear import GroupedLinear
from fp8plan.ops.linear import run_fp8_linear
from fp8plan.ops.tensor_parallel import run_tensor_parallel_linear


class LinearArgs(NamedTuple):
    """The arguments of `FP8_LINEAR_OP`, in the order of its schema. The op returns one output for each weight."""

    x: Tensor
    weights: Sequence[Tensor]
    quantized_weights: Sequence[Tensor]
    """Empty, or the data and then the scales of each weight, if the weights are stored in FP8."""
    recipe: Sequence[str]
    """The fields of a `Recipe`."""
    biases: Sequence[Tensor | None]
    """Empty, or a bias or `None` for each weight."""


def _decompose_linear(
    x: Tensor,
    weights: Sequence[Tensor],
    quantized_weights: Sequence[Tensor],
    recipe: Sequence[Any],
    biases: Sequence[Tensor | None],
) -> list[Tensor]:
    if hasattr(weights[0], "placements"):  # a DTensor
        return run_tensor_parallel_linear(x, weights, quantized_weights, Recipe(*recipe))
    return run_fp8_linear(x, weights, quantized_weights, Recipe(*recipe), biases)


dispatch.LIBRARY.define(
    "linear(Tensor x, Tensor[] weights, Tensor[] quantized_weights, str[] recipe, Tensor?[] biases) -> Tensor[]"
)
dispatch.LIBRARY.impl("linear", _decompose_linear, "CompositeImplicitAutograd")
FP8_LINEAR_OP = torch.ops.fp8plan.linear.default


def _decompose_grouped_linear(
    x: Tensor, weight: Tensor, offsets: Tensor, is_weight_transposed: bool, recipe: Sequence[Any]
) -> Tensor:
    return GroupedLinear.apply(
        x.to(torch.bfloat16), weight, offsets, is_weight_transposed, Recipe(*recipe), torch.is_grad_enabled()
    )


dispatch.LIBRARY.define(
    "grouped_linear(Tensor x, Tensor weight, Tensor offsets, bool is_weight_transposed, str[] recipe) -> Tensor"
)
dispatch.LIBRARY.impl("grouped_linear", _decompose_grouped_linear, "CompositeImplicitAutograd")
FP8_GROUPED_LINEAR_OP = torch.ops.fp8plan.grouped_linear.default
"""The op for the stacked weights of a mixture of experts. `GroupedLinear` describes the arguments."""


def call_fp8_linear(
    x: Tensor, weight: Tensor, bias: Tensor | None, quantized_weights: Sequence[Tensor], recipe: Recipe
) -> Tensor:
    """Compute `functional.linear` in the precisions of `recipe`, with a bf16 result.

    `quantized_weights` is empty, or holds the data and the scales of a weight that is stored in FP8. `weight` then only
    receives the gradient.
    """
    if not quantized_weights and not recipe.has_fp8:
        return functional.linear(x.to(weight.dtype), weight, bias)
    # Under tensor parallelism, the bias must be added after the partial outputs of the shards are summed.
    is_bias_fused = bias is not None and bias.shape == weight.shape[:1] and not hasattr(weight, "placements")
    (result,) = FP8_LINEAR_OP(x, [weight], list(quantized_weights), list(recipe), [bias if is_bias_fused else None])
    if bias is None or is_bias_fused:
        return result
    return result + bias.to(result.dtype)
