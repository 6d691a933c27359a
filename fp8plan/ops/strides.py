"""Computes strides from sizes that may be symbolic."""

from collections.abc import Sequence

import torch


def compute_contiguous_strides(shape: Sequence[int]) -> tuple[int, ...]:
    """Return the strides of a contiguous tensor of `shape`.

    This adds no guards. Unlike reading the strides of a meta tensor, it also adds no tensor op to a traced graph.
    """
    strides = []
    stride = 1
    for size in reversed(shape):
        strides.append(stride)
        stride *= torch.sym_max(size, 1)
    return tuple(reversed(strides))
