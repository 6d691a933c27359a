"""The output head fused with reductions that give a value for each row, such as a token's log-probability.

The gradient of such a value is not known in the forward pass. So the backward pass computes the logits again, and also
their statistics: a GEMM on other rows may round a logit differently, and a softmax must sum to one.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from fp8plan.kernels.loss import ChunkedHead, Head, NeedsGrads, compute_chunked_grads, finalize_grads
from fp8plan.kernels.loss_softmax import (
    LogitTransform,
    RowStatistics,
    SoftmaxExprBuilder,
    compute_logsumexp,
    compute_statistics,
    evaluate_into,
)
from fp8plan.kernels.prologue import PointwiseInput

_MIN_PIVOT_FRACTION = 2.0**-10


class RowGrads(NamedTuple):
    """The fp32 gradients of the values of each row."""

    lse: Tensor
    entropy: Tensor | None
    gathered_logits: Tensor
    """Of shape `[rows, k]`, with `k` at least 1."""
    class_indices: Tensor
    """The class of each element of `gathered_logits`."""

    def select_rows(self, rows: Tensor | slice) -> "RowGrads":
        entropy = None if self.entropy is None else self.entropy[rows]
        return RowGrads(self.lse[rows], entropy, self.gathered_logits[rows], self.class_indices[rows])

    def compute_bounds(self, class_count: int) -> Tensor:
        """Return for each row a bound on the gradient of its transformed logits, which is zero only if all are."""
        bounds = self.lse.abs() + self.gathered_logits.abs().sum(1)
        if self.entropy is None:
            return bounds
        return bounds + self.entropy.abs() * (math.log(class_count) + 1)  # this bounds |p * (log(p) + entropy)|


def compute_row_values(
    hidden: Tensor, head: Head, transform: LogitTransform, class_indices: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the stacked `RowStatistics` of the logits of `hidden`, and those at `class_indices`, both transformed."""
    transform = transform.slice_classes(len(head.weight))
    chunked_head = ChunkedHead(head)
    statistics = hidden.new_empty((len(RowStatistics._fields), len(hidden)), dtype=torch.float32)
    gathered_logits = hidden.new_empty(class_indices.shape, dtype=torch.float32)
    for rows in chunked_head.split_rows(len(hidden)):
        logits = chunked_head.compute_logits(hidden[rows])
        statistics[:, rows] = compute_statistics(logits, transform)
        gathered_logits[rows] = transform.gather_logits(logits, class_indices[rows])
        del logits  # freed before the next chunk is allocated
    return statistics, gathered_logits


def compute_head_grads(
    hidden: Tensor, head: Head, transform: LogitTransform, row_grads: RowGrads, needs_grads: NeedsGrads
) -> list[Tensor | None]:
    """Return the gradients of `hidden`, the weight and the bias."""
    transform = transform.slice_classes(len(head.weight))
    row_scales = _compute_row_scales(row_grads, len(head.weight))
    divisors = torch.where(row_scales == 0, 1.0, row_scales)
    normalized_grads = row_grads._replace(
        lse=row_grads.lse / divisors,
        entropy=None if row_grads.entropy is None else row_grads.entropy / divisors,
        gathered_logits=row_grads.gathered_logits / divisors[:, None],
    )

    def process_chunk(logits: Tensor, rows: slice) -> PointwiseInput:
        return _create_logits_grad(logits, transform, normalized_grads.select_rows(rows))

    loss_scale = row_scales.new_full((), transform.slope)
    partial_grads = compute_chunked_grads(hidden, head, process_chunk, loss_scale, needs_grads, row_scales)
    return finalize_grads(partial_grads, head, loss_scale, row_scales.new_ones(()))


def _compute_row_scales(row_grads: RowGrads, class_count: int) -> Tensor:
    """Return for each row a divisor that brings its gradient into [-1, 1], or zero if it has no gradient.

    The divisor is the largest gradient of a gathered logit times a power of two, so that FP8 represents that exactly.
    """
    bounds = row_grads.compute_bounds(class_count)
    pivots = torch.maximum(row_grads.gathered_logits.abs().amax(1), bounds * _MIN_PIVOT_FRACTION)
    return torch.where(pivots == 0, 0.0, pivots * (bounds / pivots).log2().ceil().exp2())


def _create_logits_grad(logits: Tensor, transform: LogitTransform, grads: RowGrads) -> PointwiseInput:
    """Return `p * (grads.lse - grads.entropy * (log(p) + entropy))`, plus each gradient of a gathered logit."""
    builder = SoftmaxExprBuilder(logits, transform)
    if grads.entropy is None:
        lse = compute_logsumexp(logits, transform)
        factor_expr = builder.add_row_values(grads.lse)
    else:
        lse, entropy, *_ = compute_statistics(logits, transform)
        offset_expr = builder.add_row_values(grads.lse - grads.entropy * (entropy - lse))
        factor_expr = f"({offset_expr} - {builder.add_row_values(grads.entropy)} * {builder.logit_expr})"
    dense_expr = f"{builder.add_softmax(lse)} * {factor_expr}"
    if grads.class_indices.shape[1] == 1:
        value_expr = builder.add_row_values(grads.gathered_logits[:, 0])
        return builder.build_grad(f"{dense_expr} + {builder.add_one_hot(grads.class_indices[:, 0], value_expr)}")

    sparse_grad = grads.gathered_logits
    if transform.cap is not None:
        tanh = transform.gather_logits(logits, grads.class_indices) / transform.cap
        sparse_grad = sparse_grad * (1 - tanh * tanh)
    # The sum is in fp32, because the two terms nearly cancel for a likely class.
    logits_grad = evaluate_into(builder.build_grad(dense_expr), torch.empty_like(logits, dtype=torch.float32))
    return PointwiseInput([logits_grad.scatter_add_(1, grads.class_indices, sparse_grad)])
