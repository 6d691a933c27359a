"""The output head fused with a loss, which never materializes the logits of all rows.

`compute_chunked_grads` processes a chunk of rows at a time, and computes most of the gradients while the chunk's logits
exist. `finalize_grads` completes them in the backward pass, once the gradient of the loss is known.
"""

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor
from torch.nn import functional

from fp8plan.formats import ALIGNMENT, E5M2, GemmPrecision, get_loss_chunk_rows, get_max_pending_rows
from fp8plan.kernels import dispatch
from fp8plan.kernels.cast import ScaledOperand, get_padded_shape
from fp8plan.kernels.linear import Recipe, cast_operands, create_weight_input, run_gemm
from fp8plan.kernels.loss_softmax import (
    IDENTITY_TRANSFORM,
    LogitTransform,
    SoftmaxExprBuilder,
    compute_logsumexp,
    compute_statistics,
    evaluate_into,
)
from fp8plan.kernels.prologue import PointwiseInput
from fp8plan.kernels.scales import get_max_exponent

_MULTIPLY_EXPR = "x[0] * x[1]"

NeedsGrads: TypeAlias = tuple[bool, bool, bool]
"""Whether the hidden states, the weight and the bias need a gradient."""
ChunkFunction: TypeAlias = Callable[[Tensor, slice], PointwiseInput]
"""Takes the logits of a range of rows, and returns their unevaluated gradient, which must lie in [-1, 1]."""


class Head(NamedTuple):
    """The tensors and the recipe of a model's output projection."""

    weight: Tensor
    bias: Tensor | None
    quantized_weights: tuple[Tensor, ...]
    """The data and the scales of a weight that is stored in FP8, or empty."""
    recipe: Recipe
    parameter: Tensor
    """The model's weight tensor, for which the execution log records the GEMMs even if `weight` is a copy."""


class PartialGrads(NamedTuple):
    """The tensors that `compute_chunked_grads` saves for `finalize_grads`. A gradient that is not needed is `None`."""

    hidden: Tensor | None
    bias: Tensor | None
    weight: Tensor | None
    """The weight gradient from the rows whose GEMM has already run. Only this one includes `loss_scale`."""
    pending_logits_grad: Tensor | None
    """The transposed E5M2 gradient of the logits, for the remaining rows."""
    pending_hidden: Tensor | None
    """The head's input for the remaining rows."""


def rescale_inplace(tensor: Tensor, factor: Tensor) -> Tensor:
    """Multiply `tensor` by the scalar `factor`. On a GPU, the usual factor of 1 costs no pass over `tensor`."""
    if dispatch.uses_triton(tensor):
        return dispatch.import_triton_module("loss_triton").rescale_inplace(tensor, factor)
    return tensor.copy_(tensor.float() * factor)


class ChunkedHead:
    """Runs the GEMMs of `head` that read its weight, a chunk of rows at a time. The weight is cast once."""

    def __init__(self, head: Head, grad_input_precision: GemmPrecision | None = None) -> None:
        self._head = head
        padded_weight, self._bias = _pad_vocabulary(head)
        self._weight, self._weight_t = cast_operands(padded_weight, "weight", head.recipe.output, grad_input_precision)
        self.padded_class_count = padded_weight.inputs[0].shape[0]
        self.chunk_row_count = get_loss_chunk_rows(self.padded_class_count)

    def split_rows(self, row_count: int) -> list[slice]:
        """Return the range of rows of each chunk."""
        return [slice(start, start + self.chunk_row_count) for start in range(0, row_count, self.chunk_row_count)]

    def compute_logits(self, hidden: Tensor) -> Tensor:
        """Return the bf16 logits of `hidden`, with `padded_class_count` columns."""
        recipe = self._head.recipe
        operand, _ = cast_operands(PointwiseInput([hidden]), "input", recipe.output, None)
        shape = (len(hidden), self.padded_class_count)
        return run_gemm(operand, self._weight, shape, "output", recipe, [self._head.parameter], self._bias)

    def compute_hidden_grad(self, logits_grad: ScaledOperand | None, shape: torch.Size) -> Tensor:
        """Return the gradient of the hidden states of one chunk, which have `shape`."""
        return run_gemm(logits_grad, self._weight_t, shape, "grad_input", self._head.recipe, [self._head.parameter])


def compute_cross_entropy(
    hidden: Tensor,
    head: Head,
    target: Tensor,
    row_mask: Tensor,
    loss_scale: Tensor,
    needs_grads: NeedsGrads,
    logit_transform: LogitTransform = IDENTITY_TRANSFORM,
    row_values: Tensor | None = None,
) -> tuple[Tensor, PartialGrads]:
    """Return the loss summed over the rows where `row_mask` is true, and the partial gradients of that sum.

    `loss_scale` multiplies the gradients, and must include `logit_transform.slope` as a factor. `row_values`, of shape
    `[fields + 1, rows]`, receives the stacked `RowStatistics` and then the logit of each label.
    """
    transform = logit_transform.slice_classes(len(head.weight))
    # An ignored row gets a log-sum-exp of infinity and a label of -1, which zeroes its gradient without a mask.
    labels = torch.where(row_mask, target, -1).float()
    lse_offsets = torch.where(row_mask, 0.0, torch.inf).float()
    row_losses = []

    def process_chunk(logits: Tensor, rows: slice) -> PointwiseInput:
        label_logits = transform.gather_logits(logits, target[rows, None])[:, 0]
        if row_values is None:
            lse = compute_logsumexp(logits, transform)
        else:
            row_values[:-1, rows] = compute_statistics(logits, transform)
            row_values[-1, rows] = label_logits
            lse = row_values[0, rows]
        row_losses.append(lse - label_logits)
        builder = SoftmaxExprBuilder(logits, transform)
        softmax_expr = builder.add_softmax(lse + lse_offsets[rows])
        return builder.build_grad(f"{softmax_expr} - {builder.add_one_hot(labels[rows])}")

    partial_grads = compute_chunked_grads(hidden, head, process_chunk, loss_scale, needs_grads)
    return torch.where(row_mask, torch.cat(row_losses), 0.0).sum(), partial_grads


def compute_chunked_grads(
    hidden: Tensor,
    head: Head,
    process_chunk: ChunkFunction,
    loss_scale: Tensor,
    needs_grads: NeedsGrads,
    row_scales: Tensor | None = None,
) -> PartialGrads:
    """Compute the logits of each chunk of `hidden`, and backpropagate the gradient that `process_chunk` returns.

    That gradient is multiplied by `loss_scale` and by the fp32 vector `row_scales`, whose elements `process_chunk` may
    still write. Neither passes through the FP8 cast of the gradient, so a label's -1 stays exact.
    """
    needs_hidden_grad, needs_weight_grad, needs_bias_grad = needs_grads
    grad_input_precision = head.recipe.grad_input if needs_hidden_grad else None
    grad_weight_precision = head.recipe.grad_weight if needs_weight_grad else None
    needs_bf16_logits_grad = needs_bias_grad or "bf16" in (grad_input_precision, grad_weight_precision)

    chunked_head = ChunkedHead(head, grad_input_precision)
    accumulator = _WeightGradAccumulator(
        head, chunked_head.padded_class_count, loss_scale, chunked_head.chunk_row_count
    )
    scaled_hidden = hidden.new_empty(hidden.shape) if needs_weight_grad and row_scales is not None else hidden
    hidden_grads = []
    bias_grads = []
    for rows in chunked_head.split_rows(len(hidden)):
        chunk = hidden[rows]
        logits = chunked_head.compute_logits(chunk)
        logits_grad = process_chunk(logits, rows)
        if not any(needs_grads):
            del logits, logits_grad  # each `del` frees large buffers before the next ones are allocated
            continue

        chunk_scales = None if row_scales is None else row_scales[rows, None]
        if needs_weight_grad and chunk_scales is not None:
            evaluate_into(PointwiseInput([chunk, chunk_scales], [_MULTIPLY_EXPR]), scaled_hidden[rows])
        if needs_bf16_logits_grad:  # from here on, `logits` holds the gradient
            logits_grad = PointwiseInput([evaluate_into(logits_grad, logits)])
        if needs_bias_grad:
            bias_grads.append(_sum_scaled_rows(logits, chunk_scales))
        pending_slice = accumulator.reserve_chunk(scaled_hidden, rows) if grad_weight_precision == "tensor" else None
        grad, grad_t = cast_operands(
            logits_grad, "grad", grad_input_precision, grad_weight_precision, accumulator.grad_scale, pending_slice
        )
        del logits, logits_grad

        if needs_hidden_grad:
            hidden_grad = chunked_head.compute_hidden_grad(grad, chunk.shape)
            hidden_grads.append(hidden_grad if chunk_scales is None else hidden_grad.mul_(chunk_scales))
        if grad_t is not None and pending_slice is None:
            accumulator.add_chunk(grad_t, scaled_hidden[rows])
        del grad, grad_t, pending_slice

    return PartialGrads(
        hidden=torch.cat(hidden_grads) if hidden_grads else None,
        bias=torch.stack(bias_grads).sum(0)[: len(head.weight)] if bias_grads else None,
        weight=accumulator.weight_grad,
        pending_logits_grad=accumulator.pending_logits_grad,
        pending_hidden=accumulator.pending_hidden,
    )


def finalize_grads(
    partial_grads: PartialGrads, head: Head, loss_scale: Tensor, grad_output: Tensor
) -> list[Tensor | None]:
    """Return the gradients of the hidden states, the weight and the bias, given `grad_output`, that of the loss.

    This overwrites `hidden`, `bias` and `weight` of `partial_grads`.
    """
    hidden_grad, bias_grad, weight_grad, pending_logits_grad, pending_hidden = partial_grads
    total_scale = loss_scale * grad_output
    if hidden_grad is not None:
        rescale_inplace(hidden_grad, total_scale)
    if bias_grad is not None:
        rescale_inplace(bias_grad, total_scale)
    if weight_grad is not None:
        rescale_inplace(weight_grad, grad_output)
    if pending_logits_grad is not None:
        accumulator = _WeightGradAccumulator(head, len(pending_logits_grad), total_scale)
        accumulator.weight_grad = weight_grad
        accumulator.pending_logits_grad = pending_logits_grad
        accumulator.pending_hidden = pending_hidden
        accumulator.flush_pending_chunks()
        weight_grad = accumulator.weight_grad
    if weight_grad is not None:
        weight_grad = weight_grad[: len(head.weight)]
    return [hidden_grad, weight_grad, bias_grad]


class _WeightGradAccumulator:
    """Accumulates `loss_scale * logits_grad.T @ hidden` over the chunks.

    An FP8 GEMM cannot add to its output, and each separate addition is a pass over the model's largest gradient. Chunks
    with a common tensor scale are therefore collected in one buffer and multiplied together.
    """

    def __init__(self, head: Head, padded_class_count: int, loss_scale: Tensor, chunk_row_count: int = 0) -> None:
        self.head = head
        self.padded_class_count = padded_class_count
        self.loss_scale = loss_scale
        self.max_pending_rows = get_max_pending_rows(head.weight.shape[1], chunk_row_count)
        # This tensor scale never clips, because a `ChunkFunction` returns values in [-1, 1].
        self.grad_scale = loss_scale.new_full((), 2.0 ** -get_max_exponent(E5M2))
        self.weight_grad: Tensor | None = None
        self.pending_logits_grad: Tensor | None = None
        self.pending_hidden: Tensor | None = None

    def reserve_chunk(self, hidden: Tensor, rows: slice) -> Tensor:
        """Return the columns of the pending buffer that receive the transposed gradient of the logits of `rows`."""
        offset = rows.start % self.max_pending_rows
        if offset == 0:
            self.flush_pending_chunks()
            self.pending_hidden = hidden[rows.start : rows.start + self.max_pending_rows]
            shape = get_padded_shape(self.padded_class_count, len(self.pending_hidden), "tensor")
            self.pending_logits_grad = hidden.new_empty(shape, dtype=torch.float8_e5m2)
        assert self.pending_logits_grad is not None
        return self.pending_logits_grad[:, offset : offset + rows.stop - rows.start]

    def flush_pending_chunks(self) -> None:
        """Add the collected chunks to `weight_grad` with one GEMM, and release their buffer."""
        if self.pending_logits_grad is not None and self.pending_hidden is not None:
            self.add_chunk(ScaledOperand(self.pending_logits_grad, self.grad_scale), self.pending_hidden)
        self.pending_logits_grad = None
        self.pending_hidden = None

    def add_chunk(self, logits_grad_t: ScaledOperand, hidden: Tensor) -> None:
        """Add `loss_scale * logits_grad_t @ hidden` to `weight_grad`."""
        if logits_grad_t.scale is None:
            scaled_hidden = hidden.new_empty(hidden.shape)
            evaluate_into(PointwiseInput([hidden, self.loss_scale], [_MULTIPLY_EXPR]), scaled_hidden)
            if self.weight_grad is None:
                self.weight_grad = logits_grad_t.data @ scaled_hidden
            else:
                self.weight_grad.addmm_(logits_grad_t.data, scaled_hidden)
            return
        recipe = self.head.recipe
        _, hidden_t = cast_operands(PointwiseInput([hidden]), "input", None, recipe.grad_weight)
        scaled_grad_t = ScaledOperand(logits_grad_t.data, logits_grad_t.scale * self.loss_scale)
        shape = (self.padded_class_count, hidden.shape[1])
        chunk_grad = run_gemm(scaled_grad_t, hidden_t, shape, "grad_weight", recipe, [self.head.parameter])
        if self.weight_grad is None:
            self.weight_grad = chunk_grad
        else:
            self.weight_grad.add_(chunk_grad)


def _sum_scaled_rows(matrix: Tensor, row_scales: Tensor | None) -> Tensor:
    """Return the fp32 sum of the rows of `matrix`, each multiplied by its element of the column `row_scales`."""
    if row_scales is None:
        return matrix.sum(0, dtype=torch.float32)
    return (row_scales.t().to(matrix.dtype) @ matrix)[0].float()


def _pad_vocabulary(head: Head) -> tuple[PointwiseInput, Tensor | None]:
    """Return the weight and the bf16 bias of `head`, with the class count padded to a multiple of `ALIGNMENT`.

    Otherwise the rows of the logits are misaligned, which makes even a bf16 GEMM several times slower.
    """
    padding = -len(head.weight) % ALIGNMENT
    source = create_weight_input([head.weight], head.quantized_weights)
    bias = None if head.bias is None else head.bias.bfloat16()
    if padding == 0:
        return source, bias
    weight = functional.pad(source.materialize_matrix(torch.bfloat16), (0, 0, 0, padding))
    return PointwiseInput([weight]), None if bias is None else functional.pad(bias, (0, padding))
