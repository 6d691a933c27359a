"""Casts the input of a linear layer in forward, and restores it for the `grad_weight` GEMM in backward.

That GEMM needs the transposed input in its precision. Normally forward casts and saves that. If `recipe.saved` is
"bf16", forward saves the input itself, and backward casts it.
"""

from torch import Tensor

from fp8plan.kernels.cast import ScaledOperand
from fp8plan.kernels.linear import Recipe, cast_operands
from fp8plan.kernels.prologue import PointwiseInput

SavedInput = tuple[Tensor | None, Tensor | None]
"""The data and the scale to pass to `ctx.save_for_backward`. Both are `None` if no weight needs a gradient."""


def cast_input(x: Tensor, recipe: Recipe, needs_grad_weight: bool) -> tuple[ScaledOperand | None, SavedInput]:
    """Return the matrix `x` as the operand of the `output` GEMM, and the tensors to save for backward."""
    saves_transpose = needs_grad_weight and recipe.saved != "bf16"
    transposed_precision = recipe.grad_weight if saves_transpose else None
    operand, transposed_operand = cast_operands(PointwiseInput([x]), "input", recipe.output, transposed_precision)
    if transposed_operand is not None:
        return operand, transposed_operand
    if needs_grad_weight:
        return operand, (x, None)
    return operand, (None, None)


def restore_transposed_input(data: Tensor, scale: Tensor | None, recipe: Recipe) -> ScaledOperand | None:
    """Return the input's operand for the `grad_weight` GEMM, from the `data` and `scale` that forward saved."""
    if recipe.saved != "bf16":
        return ScaledOperand(data, scale)
    _, transposed_operand = cast_operands(PointwiseInput([data]), "input", None, recipe.grad_weight)
    return transposed_operand
