"""The head's matmul fused with a scalar loss, as an autograd function."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from fp8plan.kernels import loss
from fp8plan.kernels.loss import Head, NeedsGrads
from fp8plan.kernels.loss_divergence import Teacher, compute_divergence
from fp8plan.kernels.loss_softmax import LogitTransform
from fp8plan.runtime.compat.autograd import is_graph_retained


def compute_fused_cross_entropy(
    hidden: Tensor,
    head: Head,
    transform: LogitTransform,
    labels: Tensor,
    row_mask: Tensor,
    is_mean: bool,
    row_values: Tensor | None = None,
) -> Tensor:
    """Return the fp32 cross-entropy of the logits that `head` computes from `hidden`, of shape `[rows, width]`.

    The result is the mean over the rows where `row_mask` is true if `is_mean`, and otherwise their sum.
    `loss.compute_cross_entropy` describes the optional output `row_values`.
    """
    divisor = row_mask.sum() if is_mean else row_mask.new_ones((), dtype=torch.long)
    grad_scale = transform.slope / divisor.clamp(min=1)

    def compute_loss(needs_grads: NeedsGrads) -> tuple[Any, ...]:
        total, grads = loss.compute_cross_entropy(
            hidden, head, labels, row_mask, grad_scale, needs_grads, transform, row_values
        )
        return total / divisor, grads

    (result,) = _apply_fused_loss(hidden, head, compute_loss, grad_scale)
    return result


def compute_fused_divergence(
    hidden: Tensor, head: Head, transform: LogitTransform, teacher: Teacher, beta: float, row_mask: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the two sums of `compute_divergence`. Only the first, the divergence, has a gradient."""
    grad_scale = hidden.new_full((), transform.slope, dtype=torch.float32)

    def compute_loss(needs_grads: NeedsGrads) -> tuple[Any, ...]:
        return compute_divergence(hidden, head, transform, teacher, beta, row_mask, grad_scale, needs_grads)

    divergence, entropy = _apply_fused_loss(hidden, head, compute_loss, grad_scale)
    return divergence, entropy


def _apply_fused_loss(
    hidden: Tensor, head: Head, compute_loss: Callable[[NeedsGrads], tuple[Any, ...]], grad_scale: Tensor
) -> tuple[Tensor, ...]:
    """Return the results of `compute_loss`: the loss and any metrics, without the `PartialGrads` that follow them."""
    with torch.autocast(hidden.device.type, enabled=False):
        return _FusedLoss.apply(hidden, head.weight, head.bias, head, compute_loss, grad_scale, torch.is_grad_enabled())


class _FusedLoss(torch.autograd.Function):
    """Does all gradient work that needs the logits in `forward`, while each chunk of them exists."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        head: Head,
        compute_loss: Callable[[NeedsGrads], tuple[Any, ...]],
        grad_scale: Tensor,
        is_grad_enabled: bool,
    ) -> tuple[Tensor, ...]:
        needs_grads = ctx.needs_input_grad[:3] if is_grad_enabled else (False, False, False)
        result, *metrics, partial_grads = compute_loss(needs_grads)
        ctx.save_for_backward(grad_scale, *partial_grads)
        # Backward needs only the weight's shape, and must not keep a copy of the weight alive.
        ctx.head = head._replace(weight=torch.empty_like(weight, device="meta"), bias=None, quantized_weights=())
        ctx.mark_non_differentiable(*metrics)
        ctx.set_materialize_grads(False)
        return result, *metrics

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor | None, *metric_grads: None) -> tuple[Tensor | None, ...]:
        unused_grads = (None,) * 4
        if grad is None:  # the loss was unfused
            return None, None, None, *unused_grads
        grad_scale, grad_hidden, grad_bias, grad_weight, *pending_chunks = ctx.saved_tensors
        # The weight's gradient can be the largest tensor of the step, so the three gradients are scaled in place.
        # They are copied only if another backward may read them.
        unscaled_grads = [grad_hidden, grad_bias, grad_weight]
        if is_graph_retained():
            unscaled_grads = [None if tensor is None else tensor.clone() for tensor in unscaled_grads]
        partial_grads = loss.PartialGrads(*unscaled_grads, *pending_chunks)
        with torch.autocast(grad.device.type, enabled=False):
            return *loss.finalize_grads(partial_grads, ctx.head, grad_scale, grad), *unused_grads
