"""The math functions that a prologue expression calls as `m.<name>` on a GPU.

Triton's versions spend half of their instructions on subnormal numbers. These flush subnormals to zero, which is far
below the range of FP8, so the fused casts stay memory-bound.
"""

import triton
import triton.language as tl

log = tl.log
where = tl.where
sum = tl.sum

LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def exp2(x: tl.tensor) -> tl.tensor:
    return tl.inline_asm_elementwise("ex2.approx.ftz.f32 $0, $1;", "=f,f", [x], tl.float32, is_pure=True, pack=1)


@triton.jit
def exp(x: tl.tensor) -> tl.tensor:
    return exp2(x * LOG2_E)


@triton.jit
def erf(x: tl.tensor) -> tl.tensor:
    """Return erf(x) within 1.5e-7, by formula 7.1.26 of Abramowitz and Stegun's Handbook of Mathematical Functions."""
    t = reciprocal(1.0 + 0.3275911 * tl.abs(x))
    polynomial = t * (0.254829592 + t * (-0.284496736 + t * (1.421413741 + t * (-1.453152027 + t * 1.061405429))))
    magnitude = 1.0 - polynomial * exp2(x * x * -LOG2_E)
    return tl.where(x < 0.0, -magnitude, magnitude)


@triton.jit
def reciprocal(x: tl.tensor) -> tl.tensor:
    return tl.inline_asm_elementwise("rcp.approx.ftz.f32 $0, $1;", "=f,f", [x], tl.float32, is_pure=True, pack=1)


@triton.jit
def sigmoid(x: tl.tensor) -> tl.tensor:
    return reciprocal(1.0 + exp(-x))
