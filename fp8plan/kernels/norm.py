"""The op that computes the backward pass of a normalization layer in one pass over its inputs."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fp8plan.kernels import dispatch
from fp8plan.kernels.prologue import PointwiseInput

MAX_ROW_WIDTH = 8192
"""The widest row that one program can hold in its registers."""


def compute_reference(source: PointwiseInput) -> list[Tensor]:
    """Compute the results of `NORM_BACKWARD_OP` in fp32 with torch ops."""
    grad_input, *summands = source.evaluate_parts()
    return [grad_input, *(summand.sum(0) for summand in summands)]


def _allocate_outputs(
    inputs: Sequence[Tensor], prologue_exprs: Sequence[str], shape_input_index: int, are_fp32: Sequence[bool]
) -> list[Tensor]:
    column_count = max(tensor.shape[-1] for tensor in inputs if tensor.ndim)
    grad_input_shape = (*inputs[shape_input_index].shape[:-1], column_count)
    shapes = [grad_input_shape] + [(column_count,)] * (len(prologue_exprs) - 1)
    return [
        inputs[0].new_empty(shape, dtype=torch.float32 if is_fp32 else torch.bfloat16)
        for shape, is_fp32 in zip(shapes, are_fp32, strict=True)
    ]


def _run_norm_backward(
    inputs: Sequence[Tensor], prologue_exprs: Sequence[str], shape_input_index: int, are_fp32: Sequence[bool]
) -> list[Tensor]:
    source = PointwiseInput(inputs, prologue_exprs)
    outputs = _allocate_outputs(inputs, prologue_exprs, shape_input_index, are_fp32)
    if dispatch.uses_triton(inputs[0]):
        dispatch.import_triton_module("norm_triton").launch_norm_backward(source, outputs)
    else:
        for output, values in zip(outputs, compute_reference(source), strict=True):
            output.copy_(values.view_as(output))
    return outputs


NORM_BACKWARD_OP = dispatch.define_op(
    "norm_backward(Tensor[] inputs, str[] prologue_exprs, int shape_input_index, bool[] are_fp32) -> Tensor[]",
    _run_norm_backward,
    _allocate_outputs,
)
"""Returns one tensor for each of `prologue_exprs`, in fp32 or bf16 according to `are_fp32`.

The first expression is the gradient of the layer's input. It may sum along rows, and its result has the leading
dimensions of `inputs[shape_input_index]`. Each other expression is summed over all rows, which gives the gradient of a
weight or a bias.
"""
