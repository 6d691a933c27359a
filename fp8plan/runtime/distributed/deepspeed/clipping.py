"""Shortens the gradient norm and the clipping in ZeRO's step, which would move 22 bytes for each bf16 element."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

_CLIP_EPSILON = 1e-6
"""What DeepSpeed adds to the norm."""


def patch_clipping(optimizer: Any) -> None:
    """Override the methods of DeepSpeed's `optimizer` that compute the gradient norm and scale the gradients."""
    # On other model-parallel ranks, DeepSpeed counts only some of the parameters.
    if optimizer.model_parallel_rank == 0:
        optimizer.get_grad_norm_direct = functools.partial(_compute_grad_norm, optimizer.get_grad_norm_direct)
    optimizer.unscale_and_clip_grads = functools.partial(_clip_if_needed, optimizer, optimizer.unscale_and_clip_grads)


def find_flat_view(tensors: Sequence[Tensor]) -> Tensor | None:
    """Return one flat view of `tensors` if they follow each other in one storage, or else `None`."""
    first = tensors[0]
    address = first.data_ptr()
    for tensor in tensors:
        if tensor.numel() and (tensor.data_ptr() != address or tensor.dtype != first.dtype):
            return None
        address += tensor.nbytes
    length = (address - first.data_ptr()) // first.element_size()
    if (first.storage_offset() + length) * first.element_size() > first.untyped_storage().nbytes():
        return None
    return first.as_strided((length,), (1,))


def _compute_grad_norm(
    original_fn: Callable[..., Tensor],
    gradients: Sequence[Tensor],
    params: Sequence[Tensor],
    norm_type: float = 2,
    **options: Any,
) -> Tensor:
    """Call `original_fn` with the local fp32 norm in place of `gradients`, each of which it would copy to fp64."""
    flat_grad = find_flat_view(gradients) if gradients and params else None
    if flat_grad is None:
        return original_fn(gradients, params, norm_type, **options)
    local_norm = torch.linalg.vector_norm(flat_grad, norm_type, dtype=torch.float32)
    return original_fn([local_norm], params[:1], norm_type, **options)


def _clip_if_needed(optimizer: Any, original_fn: Callable[..., None], gradients: Any, total_norm: Any) -> None:
    """Call `original_fn`, unless it would multiply `gradients` by 1. DeepSpeed reads `total_norm` on the host too."""
    is_within_limit = not optimizer.clip_grad or 0 <= float(total_norm) <= optimizer.clip_grad - _CLIP_EPSILON
    if optimizer.loss_scale != 1 or not is_within_limit:
        original_fn(gradients, total_norm)
