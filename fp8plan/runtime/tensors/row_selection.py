"""Chooses the rows that a fused head multiplies, when only some of them count."""

import math
from contextlib import nullcontext

import torch
from torch import Tensor

from fp8plan.formats import BLOCK, GEMMS
from fp8plan.runtime.compat.stream_capture import is_stream_capturing
from fp8plan.runtime.forward_context import get_forward_context

MIN_SKIPPED_FLOPS = 2**39
"""The least work worth skipping on a GPU: about a millisecond of an H100. The host must wait for the number of rows,
which also rules out a CUDA graph of the full model."""


def select_rows(row_mask: Tensor, weight: Tensor) -> Tensor | None:
    """Return the indices of the rows to multiply by `weight`, or `None` for all of them.

    They are the rows where the vector `row_mask` is true, followed by others up to a positive multiple of `BLOCK`. So
    the GEMMs have few distinct shapes, and a rank without a counted row still gives each parameter a gradient.
    """
    max_count = (len(row_mask) - get_min_skipped_rows(weight)) // BLOCK * BLOCK
    if max_count <= 0:
        return None
    if is_script_capturing(row_mask.device):
        return None
    context = get_forward_context()
    branch_recorder = context.branch_recorder if context else None
    count = row_mask.sum()
    # A full-model graph checks this branch on the GPU, so a replay multiplies the same rows as an uncaptured call.
    # The recorder must be entered again, because torch has suspended it for the `__torch_function__` of the logits.
    with branch_recorder or nullcontext():
        if not count <= max_count:
            return None
    padded_count = max(math.ceil(int(count) / BLOCK), 1) * BLOCK
    return row_mask.int().argsort(descending=True, stable=True)[:padded_count]


def is_script_capturing(device: torch.device) -> bool:
    """Return whether the script, and not fp8plan, is capturing a CUDA graph. No row can then be counted on the host."""
    context = get_forward_context()
    return is_stream_capturing(device) and (context is None or context.branch_recorder is None)


def get_min_skipped_rows(weight: Tensor) -> int:
    """Return the fewest rows that are worth skipping for a head with `weight`. A CPU waits for no other device."""
    if weight.is_cpu:
        return 1
    return math.ceil(MIN_SKIPPED_FLOPS / (2 * len(GEMMS) * weight.numel()))
