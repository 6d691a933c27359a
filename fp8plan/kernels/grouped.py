"""The grouped GEMM of stacked experts, in one launch.

Tokens are sorted by expert, and `offsets[e]` is the end of expert `e`'s tokens. The stacked weight is cast as one
matrix, with the experts concatenated along its rows. Each GEMM is `a @ b.T`, and `grouped_dim` selects what an expert
contributes:

    "rows"       out[tokens] = a[tokens] @ b[the expert's rows].T
    "reduction"  out[tokens] = a[tokens] @ b[:, the expert's columns].T
    "tokens"     out[expert] = a[:, tokens] @ b[:, tokens].T                the gradient of the stacked weight

An expert without tokens gets a zero gradient. Tokens after the last offset belong to no expert, and their output is 0.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any, Literal, TypeAlias

import torch
from torch import Tensor

from fp8plan.kernels import dispatch, execution_log
from fp8plan.kernels.cast import ScaledOperand, dequantize_operand
from fp8plan.kernels.matmul import get_rhs_granularity

GroupedDim: TypeAlias = Literal["rows", "reduction", "tokens"]


def run_grouped_gemm(
    a: Any,
    b: Any,
    offsets: Tensor,
    grouped_dim: GroupedDim,
    sizes: Sequence[int],
    gemm: str,
    scaling: str,
    weight: Tensor,
) -> Tensor:
    """Multiply the `ScaledOperand`s `a` and `b`, in FP8 if they have scales and otherwise in bf16.

    `sizes` is (M, N, K): the rows and columns of one output matrix, and the length of the reduction, without padding.
    `gemm` is one of `formats.GEMMS`. `weight` only identifies the layer in the execution log.
    """
    if a.scale is not None:
        return GROUPED_MM_OP(*a, *b, offsets, grouped_dim, sizes, gemm, scaling, weight)
    expert_count = len(offsets)
    if grouped_dim == "rows":
        rhs = b.data.unflatten(0, (expert_count, -1)).mT
    elif grouped_dim == "reduction":
        rhs = b.data.t().unflatten(0, (expert_count, -1))
    else:
        rhs = b.data.t()
    return torch._grouped_mm(a.data, rhs, offsets)


def compute_reference(
    a: Tensor, b: Tensor, offsets: Tensor, grouped_dim: GroupedDim, sizes: Sequence[int], out: Tensor
) -> None:
    """Write the grouped GEMM of the dequantized `a` and `b` to `out`, one expert at a time."""
    m, n, k = sizes
    out.zero_()
    for expert, (start, end) in enumerate(pairwise([0, *offsets.tolist()])):
        if grouped_dim == "tokens":
            out[expert] = a[:m, start:end] @ b[:n, start:end].t()
        else:
            expert_b = b[expert * n :] if grouped_dim == "rows" else b[:, expert * k :]
            out[start:end] = a[start:end, :k] @ expert_b[:n, :k].t()


def _run_fp8_grouped_gemm(
    a: Tensor,
    scale_a: Tensor,
    b: Tensor,
    scale_b: Tensor,
    offsets: Tensor,
    grouped_dim: GroupedDim,
    sizes: Sequence[int],
    gemm: str,
    scaling: str,
    weight: Tensor,
) -> Tensor:
    execution_log.record_gemm(weight, gemm, scaling)
    out = _allocate_output(a, scale_a, b, scale_b, offsets, grouped_dim, sizes)
    lhs = ScaledOperand(a, scale_a)
    rhs = ScaledOperand(b, scale_b)
    rhs_granularity = get_rhs_granularity(scaling, gemm)
    if dispatch.uses_triton(a):
        kernels = dispatch.import_triton_module("grouped_triton")
        is_forward = gemm == "output"
        kernels.launch_grouped_gemm(lhs, rhs, scaling, rhs_granularity, offsets, grouped_dim, sizes, is_forward, out)
    else:
        with torch.autocast(a.device.type, enabled=False):
            dequantized_a = dequantize_operand(lhs, scaling)
            dequantized_b = dequantize_operand(rhs, rhs_granularity)
            compute_reference(dequantized_a, dequantized_b, offsets, grouped_dim, sizes, out)
    return out


def _allocate_output(
    a: Tensor,
    scale_a: Tensor,
    b: Tensor,
    scale_b: Tensor,
    offsets: Tensor,
    grouped_dim: GroupedDim,
    sizes: Sequence[int],
    *_: Any,
) -> Tensor:
    m, n, _k = sizes
    shape = (len(offsets), m, n) if grouped_dim == "tokens" else (m, n)
    return a.new_empty(shape, dtype=torch.bfloat16)


GROUPED_MM_OP = dispatch.define_op(
    "grouped_mm(Tensor a, Tensor scale_a, Tensor b, Tensor scale_b, Tensor offsets, str grouped_dim, SymInt[] sizes,"
    " str gemm, str scaling, Tensor weight) -> Tensor",
    _run_fp8_grouped_gemm,
    _allocate_output,
)
