"""The output head fused with a distillation loss: the divergence of its softmax from a teacher's."""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from fp8plan.kernels.loss import Head, NeedsGrads, PartialGrads, compute_chunked_grads
from fp8plan.kernels.loss_softmax import (
    LogitTransform,
    SoftmaxExprBuilder,
    compute_logsumexp,
    compute_statistics,
    sum_rows,
)
from fp8plan.kernels.prologue import PointwiseInput

_MIN_GRAD_BOUND = 2.0**-10
"""Far above the fp32 rounding error of a log-probability, by which two evaluations of the gradient may differ."""


class Teacher(NamedTuple):
    """The input and the parameters of a teacher's head, all of the dtype in which it is multiplied."""

    hidden: Tensor
    weight: Tensor
    bias: Tensor | None
    transform: LogitTransform

    def compute_logits(self, rows: slice, column_count: int) -> Tensor:
        """Return the raw logits of `rows`, sliced or padded to `column_count` columns."""
        logits = functional.linear(self.hidden[rows], self.weight, self.bias)
        padding = column_count - logits.shape[1]
        return functional.pad(logits, (0, padding)) if padding else logits


def compute_divergence(
    hidden: Tensor,
    head: Head,
    transform: LogitTransform,
    teacher: Teacher,
    beta: float,
    row_mask: Tensor,
    loss_scale: Tensor,
    needs_grads: NeedsGrads,
) -> tuple[Tensor, Tensor, PartialGrads]:
    """Return the divergence and the student's entropy, summed where `row_mask` is true, and the partial gradients.

    `beta` selects KL(teacher || student) if it is 0, and KL(student || teacher) if it is 1. Otherwise the divergence is
    `beta * KL(teacher || mixture) + (1 - beta) * KL(student || mixture)`, where the teacher's share of the mixture is
    `beta`. `loss_scale` multiplies the gradients, and must include `transform.slope` as a factor.
    """
    transform = transform.slice_classes(len(head.weight))
    teacher_transform = teacher.transform._replace(class_count=transform.class_count)
    divergences, entropies, row_scales = hidden.new_empty((3, len(hidden)), dtype=torch.float32)

    def process_chunk(logits: Tensor, rows: slice) -> PointwiseInput:
        teacher_logits = teacher.compute_logits(rows, logits.shape[1])
        lse, entropies[rows], *_ = compute_statistics(logits, transform)
        builder = SoftmaxExprBuilder(logits, transform)
        teacher_logit_expr, _ = builder.add_logits(teacher_logits, teacher_transform)
        teacher_lse = compute_logsumexp(teacher_logits, teacher_transform)
        student_expr = f"({builder.logit_expr} - {builder.add_row_values(lse)})"
        teacher_expr = f"({teacher_logit_expr} - {builder.add_row_values(teacher_lse)})"
        if beta == 0:
            terms = builder.build_input(f"m.exp({teacher_expr}) * ({teacher_expr} - {student_expr})")
            divergences[rows] = sum_rows(terms)[0]
            row_scales[rows] = row_mask[rows]
            return builder.build_grad(f"m.exp({student_expr}) - m.exp({teacher_expr})")
        divergences[rows], bounds, grad_expr = _compare_with_mixture(builder, student_expr, teacher_expr, beta)
        row_scales[rows] = torch.where(row_mask[rows], bounds * (1 if beta == 1 else 1 - beta), 0.0)
        return builder.build_grad(grad_expr)

    partial_grads = compute_chunked_grads(hidden, head, process_chunk, loss_scale, needs_grads, row_scales)
    return divergences.where(row_mask, 0.0).sum(), entropies.where(row_mask, 0.0).sum(), partial_grads


def _compare_with_mixture(
    builder: SoftmaxExprBuilder, student_expr: str, teacher_expr: str, beta: float
) -> tuple[Tensor, Tensor, str]:
    """Return each row's divergence, a bound on the gradient of KL(student || mixture), and that gradient divided by it.

    The two expressions are log-probabilities. The gradient treats the mixture as a constant, because the terms that
    pass through it cancel in the divergence. For a `beta` of 1, the mixture is the teacher.
    """
    mixture_expr = teacher_expr
    if beta < 1:
        student_term = f"({student_expr} + {math.log1p(-beta)})"
        teacher_term = f"({teacher_expr} + {math.log(beta)})"
        max_expr = f"m.where({student_term} > {teacher_term}, {student_term}, {teacher_term})"
        sum_expr = f"m.exp({student_term} - {max_expr}) + m.exp({teacher_term} - {max_expr})"
        mixture_expr = f"({max_expr} + m.log({sum_expr}))"
    ratio_expr = f"({student_expr} - {mixture_expr})"
    terms = builder.build_input(
        f"m.exp({student_expr}) * {ratio_expr}",
        f"m.exp({student_expr}) * m.where({ratio_expr} < 0.0, -{ratio_expr}, {ratio_expr})",
        f"m.exp({teacher_expr}) * ({teacher_expr} - {mixture_expr})",
    )
    student_kl, absolute_sum, teacher_kl = sum_rows(terms)
    divergence = student_kl if beta == 1 else beta * teacher_kl + (1 - beta) * student_kl
    bounds = (absolute_sum + student_kl.abs()).clamp(min=_MIN_GRAD_BOUND)
    centered_expr = f"({ratio_expr} - {builder.add_row_values(student_kl)})"
    return divergence, bounds, f"m.exp({student_expr}) * {centered_expr} * {builder.add_row_values(1 / bounds)}"
