"""The FP8 matmul op: `torch._scaled_mm` on a GPU, and a reference with the same rounding and shape rules on a CPU."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from fp8plan.formats import ALIGNMENT
from fp8plan.kernels import dispatch, execution_log
from fp8plan.kernels.cast import ScaledOperand, dequantize_operand

_MAX_FAST_ACCUMULATION_TERMS = 2**15
"""About the longest sum in a gradient for which the error of fast accumulation has been measured."""


class ScaledMmArgs(NamedTuple):
    """The arguments of `SCALED_MM_OP`, in the order of its schema."""

    a: Tensor
    scale_a: Tensor
    b: Tensor
    scale_b: Tensor
    """It may hold row scales even if `scaling` is "tensor"."""
    row_count: int
    column_count: int
    gemm: str
    """One of `formats.GEMMS`."""
    scaling: str
    weights: Sequence[Tensor]
    """The weights for which the execution log records this GEMM. Their values are not read."""
    bias: Tensor | None
    is_head: bool
    saves_mlp_intermediate: bool
    """Tells the graph pass for `saved: fp8_inner` to save the result in FP8. The op itself ignores it."""


def get_rhs_granularity(scaling: str, gemm: str) -> str:
    """Return the scale granularity of `b` in `a @ b.T`.

    Under block scaling, a weight has tile scales. `b` is a weight in every GEMM except "grad_weight".
    """
    return "tile" if scaling == "block" and gemm != "grad_weight" else scaling


def _multiply_reference(args: ScaledMmArgs, bias: Tensor | None) -> Tensor:
    a, b = args.a, args.b
    if a.shape[1] % ALIGNMENT or b.shape[0] % ALIGNMENT or a.stride(1) != 1 or b.stride(1) != 1:
        raise RuntimeError(
            f"scaled_mm: a (shape {tuple(a.shape)}, strides {a.stride()}) and b (shape {tuple(b.shape)}, strides"
            f" {b.stride()}) must be row-major, and a.shape[1] and b.shape[0] must be multiples of {ALIGNMENT}."
            " Create the operands with cast_to_fp8"
        )
    with torch.autocast(a.device.type, enabled=False):
        a_values = dequantize_operand(ScaledOperand(a, args.scale_a), args.scaling)
        b_values = dequantize_operand(ScaledOperand(b, args.scale_b), get_rhs_granularity(args.scaling, args.gemm))
        return functional.linear(a_values, b_values, None if bias is None else bias.float()).bfloat16()


def _can_use_fast_accumulation(args: ScaledMmArgs) -> bool:
    """Return whether the GEMM tolerates fast accumulation, which drops terms that are small beside the running sum.

    That is harmless in a sum over channels. In a sum over tokens, or over the tail of a softmax, many small terms can
    have the same sign.
    """
    if args.gemm == "output":
        return args.scaling != "block"
    if args.gemm != "grad_input" or args.scaling != "tensor" or args.is_head:
        return False
    return args.a.shape[1] <= _MAX_FAST_ACCUMULATION_TERMS


def _multiply_on_tensor_cores(args: ScaledMmArgs, bias: Tensor | None) -> Tensor:
    # Convert the scales to the layouts that `torch._scaled_mm` expects for `a` and `b.T`.
    scale_a = args.scale_a.t() if args.scaling == "block" else args.scale_a
    scale_b = args.scale_b
    has_tensor_scales = scale_b.ndim == 0
    if not has_tensor_scales and get_rhs_granularity(args.scaling, args.gemm) != "block":
        scale_b = scale_b.t()
        if scale_a.ndim == 0:  # row scales for one operand require row scales for the other
            scale_a = scale_a.expand(len(args.a), 1).contiguous()

    is_bias_fused = bias is not None and has_tensor_scales and bias.data_ptr() % 16 == 0
    result = torch._scaled_mm(
        args.a,
        args.b.t(),
        scale_a,
        scale_b,
        bias if is_bias_fused else None,
        out_dtype=torch.bfloat16,
        use_fast_accum=_can_use_fast_accumulation(args),
    )
    if bias is not None and not is_bias_fused:
        result.add_(bias)
    return result


def _run_scaled_mm(*op_args: Any) -> Tensor:
    args = ScaledMmArgs(*op_args)
    for weight in args.weights:
        execution_log.record_gemm(weight, args.gemm, args.scaling)
    bias = args.bias
    if bias is not None and len(args.b) != args.column_count:
        bias = functional.pad(bias, (0, len(args.b) - args.column_count))
    result = _multiply_on_tensor_cores(args, bias) if args.a.is_cuda else _multiply_reference(args, bias)

    padded_row_count, padded_column_count = result.shape
    has_padded_rows = padded_row_count != args.row_count
    # Padded rows can be dropped without a copy. A weight gradient is long-lived, so it is copied to free them.
    if padded_column_count != args.column_count or (has_padded_rows and args.gemm == "grad_weight"):
        return result[: args.row_count, : args.column_count].clone(memory_format=torch.contiguous_format)
    return result.resize_(args.row_count, args.column_count) if has_padded_rows else result


def _allocate_output(*op_args: Any) -> Tensor:
    args = ScaledMmArgs(*op_args)
    return args.a.new_empty((args.row_count, args.column_count), dtype=torch.bfloat16)


SCALED_MM_OP = dispatch.define_op(
    "scaled_mm(Tensor a, Tensor scale_a, Tensor b, Tensor scale_b, SymInt row_count, SymInt column_count, str gemm,"
    " str scaling, Tensor[] weights, Tensor? bias, bool is_head, bool saves_mlp_intermediate) -> Tensor",
    _run_scaled_mm,
    _allocate_output,
)
"""Returns `(a @ b.T + bias)[:row_count, :column_count]` in bf16. `ScaledMmArgs` describes the arguments."""
