"""The softmax of one chunk of logits: its statistics for each row, and prologue expressions for its gradients.

A chunk holds the head's raw bf16 output. The model's scale, soft cap and slice of the classes are applied in fp32 by
each kernel that reads it.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from fp8plan.kernels import dispatch
from fp8plan.kernels.prologue import PointwiseInput

LOG2_E = math.log2(math.e)


class LogitTransform(NamedTuple):
    """The function that a model applies to its logits `z`: `scale * z`, or with a soft cap, `cap * tanh(scale * z)`."""

    scale: float = 1.0
    cap: float | None = None
    class_count: int | None = None
    """The number of leading classes that are kept, or `None` for all."""

    @property
    def slope(self) -> float:
        """The derivative at zero, where the transform is steepest."""
        return self.scale * (1.0 if self.cap is None else self.cap)

    def scale_by(self, factor: float) -> "LogitTransform":
        """Return this transform followed by a multiplication by `factor`."""
        if self.cap is None:
            return self._replace(scale=self.scale * factor)
        return self._replace(cap=self.cap * factor)

    def slice_classes(self, class_count: int) -> "LogitTransform":
        """Return this transform followed by a slice of the first `class_count` classes."""
        return self._replace(class_count=min(self.class_count or class_count, class_count))

    def transform_values(self, values: Tensor) -> Tensor:
        """Return `values` after the scale and the cap, in fp32."""
        values = values.float() if self.scale == 1 else values.float() * self.scale
        return values if self.cap is None else torch.tanh(values) * self.cap

    def gather_logits(self, logits: Tensor, class_indices: Tensor) -> Tensor:
        """Return the transformed `logits` at `class_indices`, of shape `[rows, k]`. An index out of bounds raises."""
        return self.transform_values(logits[:, : self.class_count].gather(1, class_indices))


IDENTITY_TRANSFORM = LogitTransform()


class RowStatistics(NamedTuple):
    """Statistics of the transformed logits and their softmax `p`. Each field is an fp32 vector with one value a row."""

    lse: Tensor
    entropy: Tensor
    log_squared_prob_sum: Tensor
    """`log(sum(p ** 2))`."""
    mean_logit: Tensor
    argmax: Tensor
    """The lowest index of the largest logit."""


def compute_logsumexp(logits: Tensor, transform: LogitTransform = IDENTITY_TRANSFORM) -> Tensor:
    """Return the log-sum-exp of each row of the transformed `logits` in fp32."""
    if dispatch.uses_triton(logits):
        return dispatch.import_triton_module("loss_triton").compute_statistics(logits, *transform, 1)[0]
    return transform.transform_values(logits[:, : transform.class_count]).logsumexp(1)


def compute_statistics(logits: Tensor, transform: LogitTransform) -> Tensor:
    """Return the fields of the `RowStatistics` of the transformed `logits`, stacked to the shape `[fields, rows]`."""
    if dispatch.uses_triton(logits):
        field_count = len(RowStatistics._fields)
        return dispatch.import_triton_module("loss_triton").compute_statistics(logits, *transform, field_count)
    return torch.stack(compute_statistics_reference(transform.transform_values(logits[:, : transform.class_count])))


def compute_statistics_reference(logits: Tensor) -> RowStatistics:
    """Compute the statistics of the fp32 `logits` with differentiable torch ops."""
    lse = logits.logsumexp(1)
    log_probs = logits - lse[:, None]
    probs = log_probs.exp()
    return RowStatistics(
        lse=lse,
        entropy=-(probs * log_probs.where(probs > 0, 0.0)).sum(1),
        log_squared_prob_sum=probs.square().sum(1).log(),
        mean_logit=logits.mean(1),
        argmax=logits.argmax(1).float(),
    )


def evaluate_into(source: PointwiseInput, out: Tensor) -> Tensor:
    """Evaluate the single expression of `source` in fp32 into the matrix `out`, which may be one of its inputs."""
    if dispatch.uses_triton(out):
        return dispatch.import_triton_module("loss_triton").evaluate_into(source, out)
    return out.copy_(source.evaluate_parts()[0])


def sum_rows(source: PointwiseInput) -> Tensor:
    """Return the fp32 sum of each row of each expression of `source`, in the shape `[expressions, rows]`."""
    if dispatch.uses_triton(source.inputs[0]):
        return dispatch.import_triton_module("loss_triton").sum_rows(source)
    return torch.stack([part.sum(1) for part in source.evaluate_parts()])


class SoftmaxExprBuilder:
    """Builds prologue expressions of the chunk `logits`, and collects their inputs."""

    def __init__(self, logits: Tensor, transform: LogitTransform) -> None:
        self._inputs: list[Tensor] = []
        self._column_count = logits.shape[1]
        self._class_count = transform.class_count or self._column_count
        self.logit_expr, self._derivative_expr = self.add_logits(logits, transform)
        self.class_expr = self.add_input(torch.arange(self._column_count, dtype=torch.float32, device=logits.device))

    def add_input(self, tensor: Tensor) -> str:
        """Return the expression that reads `tensor`."""
        self._inputs.append(tensor)
        return f"x[{len(self._inputs) - 1}]"

    def add_row_values(self, values: Tensor) -> str:
        """Return the expression that reads the vector `values`, which has one element for each row."""
        return self.add_input(values[:, None])

    def add_logits(self, logits: Tensor, transform: LogitTransform) -> tuple[str, str | None]:
        """Return the expressions of the transformed `logits` and, under a cap, of the derivative of its `tanh`."""
        expr = self.add_input(logits)
        # The numbers are inputs, so that a new temperature compiles no kernel.
        if transform.scale != 1:
            expr = f"({expr} * {self.add_input(logits.new_full((), transform.scale, dtype=torch.float32))})"
        if transform.cap is None:
            return expr, None
        tanh_expr = f"(2.0 * m.sigmoid(2.0 * {expr}) - 1.0)"
        cap_expr = self.add_input(logits.new_full((), transform.cap, dtype=torch.float32))
        return f"({tanh_expr} * {cap_expr})", f"(1.0 - {tanh_expr} * {tanh_expr})"

    def add_softmax(self, lse: Tensor) -> str:
        """Return the expression of the softmax. It is zero in each row whose log-sum-exp `lse` is infinite."""
        return f"m.exp2({self.logit_expr} * {LOG2_E} - {self.add_row_values(lse * LOG2_E)})"

    def add_one_hot(self, class_indices: Tensor, value_expr: str = "1.0") -> str:
        """Return the expression that is `value_expr` at each row's class index, and otherwise zero."""
        return f"m.where({self.class_expr} == {self.add_row_values(class_indices.float())}, {value_expr}, 0.0)"

    def build_input(self, *exprs: str) -> PointwiseInput:
        """Return the unevaluated `exprs`, with zeros for the classes that the transform drops."""
        if self._class_count < self._column_count:
            exprs = tuple(f"m.where({self.class_expr} < {self._class_count}.0, {expr}, 0.0)" for expr in exprs)
        return PointwiseInput(list(self._inputs), exprs)

    def build_grad(self, expr: str) -> PointwiseInput:
        """Return the gradient of the raw logits divided by the transform's slope, given that of the transformed."""
        return self.build_input(expr if self._derivative_expr is None else f"({expr}) * {self._derivative_expr}")
