"""Decomposes `fp8plan::grouped_linear` into casts and grouped FP8 GEMMs, as `linear.py` does for one weight."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from fp8plan.formats import GemmPrecision
from fp8plan.kernels.cast import ScaledOperand
from fp8plan.kernels.grouped import GroupedDim, run_grouped_gemm
from fp8plan.kernels.linear import Recipe, cast_operands
from fp8plan.kernels.prologue import PointwiseInput
from fp8plan.ops.saved_input import cast_input, restore_transposed_input


class GroupedLinear(torch.autograd.Function):
    """Multiplies each expert's rows of `x` by that expert's weight.

    The rows of `x` are sorted by expert, and `offsets` holds the end of each expert's rows.
    `weight` has the shape [experts, out, in], or [experts, in, out] if `is_weight_transposed`.
    """

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        offsets: Tensor,
        is_weight_transposed: bool,
        recipe: Recipe,
        is_grad_enabled: bool,
    ) -> Tensor:
        _, weight_needs_grad, *_ = ctx.needs_input_grad
        x_operand, saved_input = cast_input(x, recipe, is_grad_enabled and weight_needs_grad)
        weight_operand = _cast_weight(weight, recipe.output, is_weight_transposed)
        weight_scale = weight_operand.scale if recipe.output == "tensor" else None
        ctx.save_for_backward(*saved_input, weight_scale, weight, offsets)
        ctx.recipe = recipe
        ctx.is_weight_transposed = is_weight_transposed

        token_count, in_features = x.shape
        out_features = weight.shape[2] if is_weight_transposed else weight.shape[1]
        sizes = (token_count, out_features, in_features)
        grouped_dim = _get_grouped_dim(is_weight_transposed)
        return run_grouped_gemm(x_operand, weight_operand, offsets, grouped_dim, sizes, "output", recipe.output, weight)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        saved_data, saved_scale, weight_scale, weight, offsets = ctx.saved_tensors
        recipe = ctx.recipe
        needs_grad_input, *_ = ctx.needs_input_grad
        needs_grad_weight = saved_data is not None
        token_count = grad_output.shape[0]  # `len` would specialize a symbolic size

        grad_operand, transposed_grad = cast_operands(
            PointwiseInput([grad_output]),
            "grad",
            recipe.grad_input if needs_grad_input else None,
            recipe.grad_weight if needs_grad_weight else None,
        )

        grad_input = None
        if needs_grad_input:
            should_transpose = not ctx.is_weight_transposed
            weight_operand = _cast_weight(weight, recipe.grad_input, should_transpose, weight_scale)
            in_features = weight.shape[1] if ctx.is_weight_transposed else weight.shape[2]
            sizes = (token_count, in_features, grad_output.shape[1])
            grouped_dim = _get_grouped_dim(should_transpose)
            grad_input = run_grouped_gemm(
                grad_operand, weight_operand, offsets, grouped_dim, sizes, "grad_input", recipe.grad_input, weight
            )

        grad_weight = None
        if needs_grad_weight:
            transposed_x = restore_transposed_input(saved_data, saved_scale, recipe)
            lhs, rhs = (transposed_x, transposed_grad) if ctx.is_weight_transposed else (transposed_grad, transposed_x)
            _, row_count, column_count = weight.shape
            sizes = (row_count, column_count, token_count)
            grad_weight = run_grouped_gemm(
                lhs, rhs, offsets, "tokens", sizes, "grad_weight", recipe.grad_weight, weight
            )
        return grad_input, grad_weight, None, None, None, None


def _cast_weight(
    weight: Tensor, precision: GemmPrecision, should_transpose: bool, scale: Tensor | None = None
) -> ScaledOperand:
    """Cast the weights of all experts as one matrix, stacked by rows. `scale` is the tensorwise scale, if known."""
    if should_transpose:
        _, operand = cast_operands(PointwiseInput([weight]), "weight", None, precision, scale)
    else:
        operand, _ = cast_operands(PointwiseInput([weight]), "weight", precision, None, scale)
    assert operand is not None
    return operand


def _get_grouped_dim(is_transposed: bool) -> GroupedDim:
    """Return the dimension along which the experts lie in a result of `_cast_weight`."""
    return "reduction" if is_transposed else "rows"
