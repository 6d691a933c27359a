"""bf16 attention between packed tokens. It runs the kernels of masked attention under a `BandMask`.

`q`, `k` and `v` have the shape [1, heads, tokens, head_dim]. The lengths of the samples are data in the mask, so all
batches of one token count share a compiled graph.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from fp8plan.kernels import attention, dispatch
from fp8plan.kernels.attention_band import iter_mask_rows, view_band_mask


def _run_forward(q: Tensor, k: Tensor, v: Tensor, tile_kinds: Tensor, mask_words: Tensor, scale: float) -> list[Tensor]:
    out, lse = attention.allocate_forward_outputs(q)
    band_mask = view_band_mask(tile_kinds, mask_words, q.shape[2])
    if dispatch.uses_triton(q):
        dispatch.import_triton_module("attention_launch").launch_forward(q, k, v, band_mask, out, lse, scale)
        return [out, lse]
    for queries, keys, mask in iter_mask_rows(band_mask, q.shape[2]):
        operands = (q[:, :, queries], k[:, :, keys], v[:, :, keys])
        out[:, :, queries] = attention.compute_reference_output(*operands, mask, scale)
    return [out, lse]


def _run_backward(
    grad_out: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    tile_kinds: Tensor,
    mask_words: Tensor,
    forward_outputs: Sequence[Tensor],
    scale: float,
) -> list[Tensor]:
    input_grads = attention.allocate_input_grads(grad_out, q, k)
    band_mask = view_band_mask(tile_kinds, mask_words, q.shape[2])
    if dispatch.uses_triton(q):
        kernels = dispatch.import_triton_module("attention_launch")
        kernels.launch_backward(grad_out, q, k, v, band_mask, forward_outputs, input_grads, scale)
        return input_grads
    grad_sums = [torch.zeros_like(grad, dtype=torch.float32) for grad in input_grads]
    for queries, keys, mask in iter_mask_rows(band_mask, q.shape[2]):
        operands = (grad_out[:, :, queries], q[:, :, queries], k[:, :, keys], v[:, :, keys])
        grads = attention.compute_reference_grads(*operands, mask, scale)
        for grad_sum, tokens, grad in zip(grad_sums, (queries, keys, keys), grads, strict=True):
            grad_sum[:, :, tokens] += grad
    return [grad.copy_(grad_sum) for grad, grad_sum in zip(input_grads, grad_sums, strict=True)]


_OPERANDS_SCHEMA = "Tensor q, Tensor k, Tensor v, Tensor tile_kinds, Tensor mask_words"
_FORWARD_OP = dispatch.define_op(
    f"packed_attention_forward({_OPERANDS_SCHEMA}, float scale) -> Tensor[]",
    _run_forward,
    attention.allocate_forward_outputs,
)
_BACKWARD_OP = dispatch.define_op(
    f"packed_attention_backward(Tensor grad_out, {_OPERANDS_SCHEMA}, Tensor[] forward_outputs, float scale)"
    " -> Tensor[]",
    _run_backward,
    attention.allocate_input_grads,
)


class _PackedAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, scale: float, *operands: Tensor) -> Tensor:
        out, lse = _FORWARD_OP(*operands, scale)
        ctx.save_for_backward(*operands, out, lse)
        ctx.scale = scale
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        *operands, out, lse = ctx.saved_tensors
        grad_q, *grad_kv = _BACKWARD_OP(grad_out, *operands, [out, lse], ctx.scale)
        grad_k, grad_v = (attention.sum_head_groups(grad, operands[1].shape[1]) for grad in grad_kv)
        return None, grad_q, grad_k, grad_v, None, None


def _run_packed_attention(
    q: Tensor, k: Tensor, v: Tensor, tile_kinds: Tensor, mask_words: Tensor, scale: float
) -> Tensor:
    return _PackedAttention.apply(scale, q.bfloat16(), k.bfloat16(), v.bfloat16(), tile_kinds, mask_words)


dispatch.LIBRARY.define(f"packed_attention({_OPERANDS_SCHEMA}, float scale) -> Tensor")
dispatch.LIBRARY.impl("packed_attention", _run_packed_attention, "CompositeImplicitAutograd")
PACKED_ATTENTION_OP = torch.ops.fp8plan.packed_attention.default
"""Attention under the flattened tensors of a `BandMask`. Adjacent query heads may share one head of `k` and `v`."""
