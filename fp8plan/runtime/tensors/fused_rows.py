"""The head's matmul fused with reductions that give a value for each row, as autograd functions.

All reductions of one call of a head share one backward pass. A log-probability is often written as a gathered logit
minus a log-sum-exp, whose gradients nearly cancel for a likely class. They must be summed before they are cast to FP8.
"""

from collections.abc import Iterable
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from fp8plan.kernels.loss import Head
from fp8plan.kernels.loss_per_token import RowGrads, compute_head_grads, compute_row_values
from fp8plan.kernels.loss_softmax import LogitTransform, RowStatistics
from fp8plan.runtime.compat.autograd import has_saved_tensors_hooks
from fp8plan.runtime.tensors.row_selection import select_rows


class RowValues(NamedTuple):
    """The result of a reduction. `gathered_logits` and the `lse` and `entropy` of `statistics` are differentiable."""

    statistics: RowStatistics
    gathered_logits: Tensor


class _ReductionGrads(NamedTuple):
    """The gradients that one reduction has received, each `None` if that value was not used."""

    row_indices: Tensor
    class_indices: Tensor
    lse: Tensor | None
    entropy: Tensor | None
    gathered_logits: Tensor | None


class RowReducer:
    """Reduces rows of the logits that a head computes from the matrix `hidden`, after `transform`."""

    def __init__(self, hidden: Tensor, transform: LogitTransform) -> None:
        self._hidden = hidden
        self._transform = transform
        self._statistics: Tensor | None = None
        """Of all rows. Those that `_cached_row_indices` name are valid."""
        self._cached_row_indices: list[Tensor] = []
        self._backward_token: Tensor | None = None
        """The output of the shared backward's autograd node."""
        self._received_grads: list[_ReductionGrads] = []

    def has_cached_any(self, candidates: Iterable[Tensor]) -> bool:
        """Return whether any of the tensors `candidates` has been the `row_indices` of an earlier reduction."""
        return not {*map(id, candidates)}.isdisjoint(map(id, self._cached_row_indices))

    def reduce_rows(self, head: Head, row_indices: Tensor, class_indices: Tensor | None, is_cached: bool) -> RowValues:
        """Return the values of the flattened `row_indices`, and their logits at `class_indices`, of shape `[rows, k]`.

        `is_cached` means that an earlier reduction has included these rows.
        """
        flat_indices = row_indices.reshape(-1)
        if class_indices is None:
            class_indices = flat_indices.new_empty((len(flat_indices), 0))
        with torch.no_grad(), torch.autocast(self._hidden.device.type, enabled=False):
            if is_cached and self._statistics is not None and not class_indices.numel():
                statistics = self._statistics.index_select(1, flat_indices)
                gathered_logits = statistics.new_empty(class_indices.shape)
            else:
                hidden = self._hidden.index_select(0, flat_indices)
                statistics, gathered_logits = compute_row_values(hidden, head, self._transform, class_indices)
                self._cache_statistics(row_indices, statistics)
        values = RowValues(RowStatistics(*statistics), gathered_logits)
        return self.connect_values(head, values, flat_indices, class_indices) if torch.is_grad_enabled() else values

    def connect_values(self, head: Head, values: RowValues, row_indices: Tensor, class_indices: Tensor) -> RowValues:
        """Return a differentiable copy of `values`, which were computed for the vector `row_indices`."""
        reduction = _ReductionGrads(row_indices, class_indices.clone(), None, None, None)
        tensors = (values.statistics.lse, values.statistics.entropy, values.gathered_logits)
        token = self._ensure_backward_token(head)
        lse, entropy, gathered_logits = _Reduction.apply(token, self._received_grads, reduction, tensors)
        return RowValues(values.statistics._replace(lse=lse, entropy=entropy), gathered_logits)

    def _cache_statistics(self, row_indices: Tensor, statistics: Tensor) -> None:
        cache = self._statistics
        if cache is None:
            cache = statistics.new_empty((len(statistics), len(self._hidden)))
        # Out of place, because the cache may be an inference tensor.
        self._statistics = cache.index_copy(1, row_indices.reshape(-1), statistics)
        self._cached_row_indices.append(row_indices)

    def _ensure_backward_token(self, head: Head) -> Tensor:
        if self._backward_token is None:
            # Activation checkpointing expects a recomputation to save the same tensors, and this runs only once.
            hooks = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor)
            with hooks if has_saved_tensors_hooks() else nullcontext():
                self._backward_token = _SharedBackward.apply(
                    self._hidden, head.weight, head.bias, head, self._transform, self._received_grads
                )
        return self._backward_token


class _Reduction(torch.autograd.Function):
    """Returns `values`, and appends their gradients to `received_grads`, for the node of `token` to process."""

    @staticmethod
    def forward(
        ctx: Any, token: Tensor, received_grads: list[_ReductionGrads], reduction: _ReductionGrads, values: Any
    ) -> tuple[Tensor, ...]:
        ctx.received_grads = received_grads
        ctx.reduction = reduction
        ctx.set_materialize_grads(False)
        return tuple(value.clone() for value in values)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        if all(grad is None for grad in grads):
            return None, None, None, None
        row_indices, class_indices, *_ = ctx.reduction
        ctx.received_grads.append(_ReductionGrads(row_indices, class_indices, *grads))
        return row_indices.new_zeros((), dtype=torch.float32), None, None, None


class _SharedBackward(torch.autograd.Function):
    """Returns a scalar that each reduction depends on, so that this backward runs after all of theirs."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        head: Head,
        transform: LogitTransform,
        received_grads: list[_ReductionGrads],
    ) -> Tensor:
        ctx.save_for_backward(hidden, weight, bias, *head.quantized_weights)
        ctx.recipe = head.recipe
        ctx.parameter = head.parameter
        ctx.transform = transform
        ctx.received_grads = received_grads
        ctx.set_materialize_grads(False)
        return hidden.new_zeros((), dtype=torch.float32)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, _: Tensor | None) -> tuple[Tensor | None, ...]:
        reductions = list(ctx.received_grads)
        ctx.received_grads.clear()
        if not reductions:
            return (None,) * 6
        hidden, weight, bias, *quantized_weights = ctx.saved_tensors
        head = Head(weight, bias, tuple(quantized_weights), ctx.recipe, ctx.parameter)
        needs_grads = ctx.needs_input_grad[:3]
        with torch.autocast(hidden.device.type, enabled=False):
            row_grads = _sum_reduction_grads(reductions, hidden)
            rows = select_rows(row_grads.compute_bounds(len(weight)) != 0, weight)
            if rows is None:
                return *compute_head_grads(hidden, head, ctx.transform, row_grads, needs_grads), None, None, None
            hidden_grad, *parameter_grads = compute_head_grads(
                hidden.index_select(0, rows), head, ctx.transform, row_grads.select_rows(rows), needs_grads
            )
        if hidden_grad is not None:
            hidden_grad = hidden.new_zeros(hidden.shape).index_copy_(0, rows, hidden_grad)
        return hidden_grad, *parameter_grads, None, None, None


def _sum_reduction_grads(reductions: list[_ReductionGrads], hidden: Tensor) -> RowGrads:
    """Return the total gradients of each row of `hidden`."""
    lse_grad, entropy_grad = hidden.new_zeros((2, len(hidden)), dtype=torch.float32)
    has_entropy_grad = False
    gathers = []
    for reduction in reductions:
        if reduction.lse is not None:
            lse_grad.index_add_(0, reduction.row_indices, reduction.lse)
        if reduction.entropy is not None:
            entropy_grad.index_add_(0, reduction.row_indices, reduction.entropy)
            has_entropy_grad = True
        if reduction.gathered_logits is not None and reduction.gathered_logits.numel():
            row_indices = reduction.row_indices[:, None].expand_as(reduction.class_indices)
            gathers.append((row_indices, reduction.class_indices, reduction.gathered_logits))
    return RowGrads(lse_grad, entropy_grad if has_entropy_grad else None, *_group_by_row(gathers, hidden))


def _group_by_row(gathers: list[tuple[Tensor, Tensor, Tensor]], hidden: Tensor) -> tuple[Tensor, Tensor]:
    """Return the gradients and the class indices of `gathers` as matrices with a row for each row of `hidden`.

    Each of `gathers` holds row indices, class indices and gradients of one shape. Unused elements are zero.
    """
    if not gathers:
        grouped_grads = hidden.new_zeros((len(hidden), 1), dtype=torch.float32)
        return grouped_grads, grouped_grads.long()
    row_indices, class_indices, grads = (
        torch.cat([tensor.reshape(-1) for tensor in tensors]) for tensors in zip(*gathers, strict=True)
    )
    row_indices, order = row_indices.sort(stable=True)
    column_indices = torch.arange(len(order), device=order.device) - torch.searchsorted(row_indices, row_indices)
    shape = (len(hidden), int(column_indices.max()) + 1)
    indices = (row_indices, column_indices)
    return (
        grads.new_zeros(shape).index_put_(indices, grads[order]),
        class_indices.new_zeros(shape).index_put_(indices, class_indices[order]),
    )
