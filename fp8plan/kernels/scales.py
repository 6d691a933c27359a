"""Power-of-two scales, computed with integer arithmetic on fp32 bits so that all devices get the same result."""

import math

import torch
from torch import Tensor

from fp8plan.formats import Fp8Format

SAMPLE_STRIDE = 32
"""A tensor scale is estimated from rows 0, 32, 64, ... Row 0 matters, because first tokens hold the outliers."""
INFINITY_BITS = 0x7F800000
EXPONENT_CARRY = 0x1FFFFF
"""Adding this to the bits of an fp32 value increments its exponent if its significand exceeds 1.75.

The maximum of both FP8 formats is 1.75 times a power of two.
"""
MAX_ESTIMATED_AMAX = 2.0**127
"""The limit on a sampled amax times its headroom, which keeps the estimate finite."""


def get_max_exponent(fp8_format: Fp8Format) -> int:
    """Return the exponent of the largest finite value of `fp8_format`."""
    return int(math.log2(fp8_format.max))


def compute_scale(amax: Tensor, fp8_format: Fp8Format) -> Tensor:
    """Return the smallest normal power of two with `amax / scale <= fp8_format.max`, or NaN if `amax` is not finite."""
    biased_amax_exponent = (amax.view(torch.int32) + EXPONENT_CARRY) >> 23
    biased_exponent = (biased_amax_exponent - get_max_exponent(fp8_format)).clamp(min=1)
    return torch.where(amax.isfinite(), (biased_exponent << 23).view(torch.float32), torch.nan)


def estimate_scale(sampled_amax: Tensor, fp8_format: Fp8Format) -> Tensor:
    """Return the scale for `sampled_amax` times the format's headroom, which covers the rows outside the sample."""
    amax_with_headroom = (sampled_amax * fp8_format.headroom).clamp(max=MAX_ESTIMATED_AMAX)
    return compute_scale(torch.maximum(sampled_amax, amax_with_headroom), fp8_format)
