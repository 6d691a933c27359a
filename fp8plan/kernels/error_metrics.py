"""Metrics of the quantization error of an FP8 cast."""

import math

import torch
from torch import Tensor

from fp8plan.formats import GemmPrecision
from fp8plan.kernels.cast import dequantize_operand
from fp8plan.kernels.linear import OperandRole, cast_operands, get_granularity
from fp8plan.kernels.prologue import PointwiseInput

MAX_SQNR_DB = 99.0
"""The SQNR that is reported for a result without any error."""


def compute_sqnr(exact: Tensor, error: Tensor) -> float:
    """Return the signal-to-quantization-noise ratio in decibels, or NaN if `exact` or `error` is not finite."""
    signal = torch.linalg.vector_norm(exact, dtype=torch.float32).item()
    noise = torch.linalg.vector_norm(error, dtype=torch.float32).item()
    if not math.isfinite(signal + noise):
        return math.nan
    if signal == 0 or noise == 0:
        return MAX_SQNR_DB
    return min(20 * math.log10(signal / noise), MAX_SQNR_DB)


def compute_underflow_fraction(matrix: Tensor, role: OperandRole, precision: GemmPrecision) -> float:
    """Return the fraction of the nonzero values of `matrix` that the cast for `precision` rounds to zero."""
    if precision == "bf16":
        return 0.0
    operand, _ = cast_operands(PointwiseInput([matrix]), role, precision, None)
    assert operand is not None
    row_count, column_count = matrix.shape
    dequantized = dequantize_operand(operand, get_granularity(role, precision))[:row_count, :column_count]
    underflow_count = ((dequantized == 0) & (matrix != 0)).sum()
    return (underflow_count / matrix.count_nonzero().clamp(min=1)).item()
