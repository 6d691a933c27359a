"""Attention ops: bf16 attention that skips fully masked tiles, and two forms of SDPA for dynamic sequence lengths.

Given a mask, torch's kernels compute every score, although padding, packed sequences and sliding windows mask half
of them or more. As in torch, the output is zero for a query whose keys are all masked.

`q`, `k` and `v` have the shape [batch, heads, tokens, head_dim]. "Token-major" means that such a tensor is a
transposed view of a contiguous [batch, tokens, heads, head_dim], which is the layout that the adjacent matmuls use.
"""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn import functional

from fp8plan.global_settings import SharedContext
from fp8plan.kernels import dispatch

MAX_HEAD_DIM = 256
_HOPPER_MAJOR_VERSION = 9
"""The masked attention kernel needs Hopper's shared memory for its tiles."""


def supports_masked_kernel(device: torch.device) -> bool:
    """Return whether `device` is a Hopper GPU, or a CPU, which emulates one. AMD's gfx9 has the same major version."""
    if device.type != "cuda":
        return True
    return not dispatch.IS_ROCM and torch.cuda.get_device_capability(device)[0] == _HOPPER_MAJOR_VERSION


def _compute_probabilities(q: Tensor, k: Tensor, mask: Tensor, scale: float) -> Tensor:
    """Return `softmax(q @ k.T * scale)` in fp32, with zeros where `mask` is false."""
    scores = q.float() @ _expand_kv_heads(k, q).mT * scale
    return scores.masked_fill(~mask, -torch.inf).softmax(-1).masked_fill(~mask, 0.0)


def _expand_kv_heads(k_or_v: Tensor, q: Tensor) -> Tensor:
    """Return `k_or_v` in fp32, with one head for each head of `q`."""
    return k_or_v.float().repeat_interleave(q.shape[1] // k_or_v.shape[1], 1)


def compute_reference_output(q: Tensor, k: Tensor, v: Tensor, mask: Tensor, scale: float) -> Tensor:
    """Return the output of attention under the boolean `mask`, in fp32."""
    with torch.autocast(q.device.type, enabled=False):
        return _compute_probabilities(q, k, mask, scale) @ _expand_kv_heads(v, q)


def compute_reference_grads(
    grad_out: Tensor, q: Tensor, k: Tensor, v: Tensor, mask: Tensor, scale: float
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the gradients of q, k and v in fp32. All three have as many heads as `q`."""
    with torch.autocast(q.device.type, enabled=False):
        probabilities = _compute_probabilities(q, k, mask, scale)
        grad_out = grad_out.float()
        grad_probabilities = grad_out @ _expand_kv_heads(v, q).mT
        delta = (probabilities * grad_probabilities).sum(-1, keepdim=True)
        grad_scores = probabilities * (grad_probabilities - delta) * scale
        return grad_scores @ _expand_kv_heads(k, q), grad_scores.mT @ q.float(), probabilities.mT @ grad_out


def _allocate_token_major(q: Tensor, token_count: int) -> Tensor:
    """Allocate a token-major tensor like `q`, with `token_count` tokens."""
    batch_size, head_count, _, head_dim = q.shape
    return q.new_empty(batch_size, token_count, head_count, head_dim).transpose(1, 2)


def allocate_forward_outputs(q: Tensor, *_: Any) -> list[Tensor]:
    """Allocate the output and each query's log-sum-exp. Only the Triton kernels write and read the latter."""
    return [_allocate_token_major(q, q.shape[2]), q.new_empty(q.shape[:3], dtype=torch.float32)]


def _run_forward(q: Tensor, k: Tensor, v: Tensor, mask: Tensor, scale: float) -> list[Tensor]:
    out, lse = allocate_forward_outputs(q)
    if dispatch.uses_triton(q):
        dispatch.import_triton_module("attention_launch").launch_forward(q, k, v, mask, out, lse, scale)
    else:
        out.copy_(compute_reference_output(q, k, v, mask, scale))
    return [out, lse]


def allocate_input_grads(grad_out: Tensor, q: Tensor, k: Tensor, *_: Any) -> list[Tensor]:
    """Allocate the gradients of q, k and v. All three have as many heads as `q`."""
    return [_allocate_token_major(q, tensor.shape[2]) for tensor in (q, k, k)]


def _run_backward(
    grad_out: Tensor, q: Tensor, k: Tensor, v: Tensor, mask: Tensor, forward_outputs: Sequence[Tensor], scale: float
) -> list[Tensor]:
    input_grads = allocate_input_grads(grad_out, q, k)
    if dispatch.uses_triton(q):
        kernels = dispatch.import_triton_module("attention_launch")
        kernels.launch_backward(grad_out, q, k, v, mask, forward_outputs, input_grads, scale)
    else:
        for grad, values in zip(input_grads, compute_reference_grads(grad_out, q, k, v, mask, scale), strict=True):
            grad.copy_(values)
    return input_grads


_FORWARD_OP = dispatch.define_op(
    "masked_attention_forward(Tensor q, Tensor k, Tensor v, Tensor mask, float scale) -> Tensor[]",
    _run_forward,
    allocate_forward_outputs,
)
_BACKWARD_OP = dispatch.define_op(
    "masked_attention_backward(Tensor grad_out, Tensor q, Tensor k, Tensor v, Tensor mask, Tensor[] forward_outputs,"
    " float scale) -> Tensor[]",
    _run_backward,
    allocate_input_grads,
)


class _MaskedAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, mask: Tensor, scale: float) -> Tensor:
        out, lse = _FORWARD_OP(q, k, v, mask, scale)
        ctx.save_for_backward(q, k, v, mask, out, lse)
        ctx.scale = scale
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, mask, out, lse = ctx.saved_tensors
        grad_q, grad_k, grad_v = _BACKWARD_OP(grad_out, q, k, v, mask, [out, lse], ctx.scale)
        kv_head_count = k.shape[1]
        return grad_q, sum_head_groups(grad_k, kv_head_count), sum_head_groups(grad_v, kv_head_count), None, None


def sum_head_groups(grad: Tensor, kv_head_count: int) -> Tensor:
    """Sum `grad` over the query heads that share a key/value head. The result is token-major."""
    return grad.transpose(1, 2).unflatten(2, (kv_head_count, -1)).sum(3).transpose(1, 2)


def _run_masked_attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor, scale: float) -> Tensor:
    mask_4d = mask[(None,) * (4 - mask.ndim)]
    return _MaskedAttention.apply(q.bfloat16(), k.bfloat16(), v.bfloat16(), mask_4d, scale)


dispatch.LIBRARY.define("attention(Tensor q, Tensor k, Tensor v, Tensor mask, float scale) -> Tensor")
dispatch.LIBRARY.impl("attention", _run_masked_attention, "CompositeImplicitAutograd")
MASKED_ATTENTION_OP = torch.ops.fp8plan.attention.default
"""Attention in bf16 under a boolean `mask`. Adjacent query heads may share one head of `k` and `v`."""


@contextmanager
def _clear_cudnn_sdpa_flag() -> Iterator[None]:
    backends = torch.backends.cuda
    was_enabled = backends.cudnn_sdp_enabled()
    has_alternatives = backends.flash_sdp_enabled() and backends.mem_efficient_sdp_enabled()
    backends.enable_cudnn_sdp(was_enabled and not has_alternatives)
    try:
        yield
    finally:
        backends.enable_cudnn_sdp(was_enabled)


_cudnn_sdpa_disabled = SharedContext(_clear_cudnn_sdpa_flag)


def disable_cudnn_sdpa() -> AbstractContextManager[None]:
    """Return a context in which SDPA uses the flash or the memory-efficient backend, if both are enabled.

    The cuDNN backend takes about 0.1 s to prepare for each new sequence length.
    """
    return _cudnn_sdpa_disabled


def _run_sdpa_without_cudnn(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor, dropout: float, scale: float | None
) -> Tensor:
    with disable_cudnn_sdpa():
        return functional.scaled_dot_product_attention(q, k, v, mask, dropout, scale=scale)


dispatch.LIBRARY.define(
    "sdpa_without_cudnn(Tensor q, Tensor k, Tensor v, Tensor mask, float dropout, float? scale) -> Tensor"
)
dispatch.LIBRARY.impl("sdpa_without_cudnn", _run_sdpa_without_cudnn, "CompositeImplicitAutograd")
SDPA_WITHOUT_CUDNN = torch.ops.fp8plan.sdpa_without_cudnn.default
"""torch's SDPA under `disable_cudnn_sdpa`. The backend is selected when the op is traced."""


def _pad_tokens(tensor: Tensor, pad_count: int) -> Tensor:
    """Append `pad_count` zero tokens to `tensor`, or remove tokens if it is negative. The result is token-major.

    Removing tokens with a slice would cause a recompilation for the lengths that need no padding.
    """
    return functional.pad(tensor.transpose(1, 2), (0, 0, 0, 0, 0, pad_count)).transpose(1, 2)


def _run_padded_causal_sdpa(
    q: Tensor, k: Tensor, v: Tensor, dropout: float, scale: float | None, enable_gqa: bool, length_multiple: int
) -> Tensor:
    length = q.shape[2]
    pad_count = (length + length_multiple - 1) // length_multiple * length_multiple - length
    q, k, v = (_pad_tokens(tensor, pad_count) for tensor in (q, k, v))
    out = functional.scaled_dot_product_attention(
        q, k, v, dropout_p=dropout, is_causal=True, scale=scale, enable_gqa=enable_gqa
    )
    return _pad_tokens(out, -pad_count)


dispatch.LIBRARY.define(
    "padded_causal_sdpa(Tensor q, Tensor k, Tensor v, float dropout, float? scale, bool enable_gqa,"
    " int length_multiple) -> Tensor"
)
dispatch.LIBRARY.impl("padded_causal_sdpa", _run_padded_causal_sdpa, "CompositeImplicitAutograd")
PADDED_CAUSAL_SDPA = torch.ops.fp8plan.padded_causal_sdpa.default
"""torch's causal SDPA on inputs that are zero-padded to a multiple of `length_multiple` tokens.

The backend then sees few distinct lengths. The padding follows the last token, so no token attends to it.
"""
