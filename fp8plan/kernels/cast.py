"""The ops that cast a matrix to FP8, in the layouts that its GEMMs need, and their PyTorch reference.

Every scale is a power of two. Scaling thus changes only exponents, and matrices that share a scale keep their values.
A scale is NaN if any of its values is not finite, so that a NaN or an Inf reaches the result of the GEMM.

A tensor scale is estimated from a sample of the rows, and replaced by the exact scale if the estimate would clip.
The kernel therefore usually reads its input once, yet keeps no amax history: equal inputs give equal bytes.
"""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

import torch
from torch import Tensor
from torch.nn import functional

from fp8plan.formats import ALIGNMENT, BLOCK, FP8_FORMATS, Fp8Format
from fp8plan.kernels import dispatch
from fp8plan.kernels.prologue import PointwiseInput
from fp8plan.kernels.scales import SAMPLE_STRIDE, compute_scale, estimate_scale

ScaleGranularity: TypeAlias = Literal["tensor", "row", "block", "tile"]
"""The elements that share a scale: the entire matrix, a row, a 1x128 block or a 128x128 tile."""


class ScaledOperand(NamedTuple):
    """A GEMM operand whose columns are the reduced dimension. If `scale` is `None`, `data` is bf16.

    FP8 data is row-major and padded with zeros. `scale` has the layout that cuBLAS reads: see `get_scale_shape`.
    """

    data: Tensor
    scale: Tensor | None = None


class CastArgs(NamedTuple):
    """The arguments of `CAST_OP`, in the order of its schema. The first three describe a `PointwiseInput`."""

    inputs: Sequence[Tensor]
    prologue_exprs: Sequence[str]
    dim: int
    fp8_format: str
    """A key of `FP8_FORMATS`."""
    granularity: str
    row_major: bool
    transposed: bool
    scale: Tensor | None
    """A tensor scale that is known not to clip, or `None` to compute the scales."""
    needs_column_sums: bool
    """Whether to also sum each column in fp32, before rounding. Only tensorwise casts support this."""


def cast_to_fp8(
    source: PointwiseInput,
    fp8_format: Fp8Format,
    granularity: ScaleGranularity,
    *,
    row_major: bool = True,
    transposed: bool = False,
    scale: Tensor | None = None,
) -> list[ScaledOperand]:
    """Cast `source` and return one operand for each requested layout, row-major first.

    `scale` is a tensor scale that is known not to clip.
    """
    needs_column_sums = False
    results = CAST_OP(*source, fp8_format.name, granularity, row_major, transposed, scale, needs_column_sums)
    layout_count = 2 if row_major and transposed else 1
    if granularity != "tensor":
        return list(map(ScaledOperand, results[:layout_count], results[layout_count:]))
    if scale is None:
        scale = results[layout_count]
    return [ScaledOperand(data, scale) for data in results[:layout_count]]


def cast_with_column_sums(
    matrix: Tensor, fp8_format: Fp8Format, *, row_major: bool, transposed: bool
) -> tuple[list[ScaledOperand], Tensor]:
    """Cast `matrix` with a tensor scale, and in the same pass sum its columns in fp32 for the gradient of a bias."""
    needs_column_sums = True
    *layouts, scale, column_sums = CAST_OP(
        *PointwiseInput([matrix]), fp8_format.name, "tensor", row_major, transposed, None, needs_column_sums
    )
    return [ScaledOperand(data, scale) for data in layouts], column_sums


def cast_into(
    transposed_out: Tensor, source: PointwiseInput, fp8_format: Fp8Format, *, row_major: bool, scale: Tensor
) -> list[ScaledOperand]:
    """Cast `source` with a known tensor scale, and write its transpose to `transposed_out`.

    `transposed_out` may be a range of columns of a wider matrix. This function is not an op, and runs only eagerly.
    """
    args = CastArgs(
        *source, fp8_format.name, "tensor", row_major, transposed=True, scale=scale, needs_column_sums=False
    )
    if dispatch.uses_triton(transposed_out):
        results = dispatch.import_triton_module("cast_launch").launch_cast(args, transposed_out)
    else:
        results = cast_reference(args)
        results[-1] = transposed_out.copy_(results[-1])
    return [ScaledOperand(data, scale) for data in results]


def dequantize_operand(operand: ScaledOperand, granularity: str) -> Tensor:
    """Return the fp32 values of `operand`, including its padding."""
    assert operand.scale is not None
    return operand.data.float() * _expand_scale(operand.scale, granularity)


def get_fp8_dtype(fp8_format: str) -> torch.dtype:
    return getattr(torch, FP8_FORMATS[fp8_format].torch_name)


def get_padded_shape(row_count: int, column_count: int, granularity: str) -> tuple[int, int]:
    """Return the shape to which an FP8 operand is padded."""
    if granularity in ("block", "tile"):
        # cuBLAS requires each row of fp32 block scales to fill a multiple of 16 bytes.
        return _round_up(row_count, BLOCK), _round_up(column_count, 4 * BLOCK)
    return _round_up(row_count, ALIGNMENT), _round_up(column_count, ALIGNMENT)


def get_scale_shape(row_count: int, column_count: int, granularity: str) -> tuple[int, ...]:
    """Return the shape of the scales of an operand with the given padded shape."""
    if granularity == "row":
        return row_count, 1
    if granularity == "block":
        return column_count // BLOCK, row_count
    if granularity == "tile":
        return row_count // BLOCK, column_count // BLOCK
    return ()


def get_output_shapes(
    row_count: int, column_count: int, granularity: str, row_major: bool, transposed: bool
) -> list[tuple[int, int]]:
    """Return the padded shape of each requested layout, row-major first."""
    shapes = []
    if row_major:
        shapes.append(get_padded_shape(row_count, column_count, granularity))
    if transposed:
        shapes.append(get_padded_shape(column_count, row_count, granularity))
    return shapes


def _round_up(size: int, multiple: int) -> int:
    return (size + multiple - 1) // multiple * multiple


def cast_reference(args: CastArgs) -> list[Tensor]:
    """Compute the results of `CAST_OP` with torch ops."""
    fp8_format = FP8_FORMATS[args.fp8_format]
    parts = PointwiseInput(args.inputs, args.prologue_exprs, args.dim).evaluate_parts()
    matrix = torch.cat(parts, args.dim) if len(parts) > 1 else parts[0]

    scale = args.scale
    computed_scales = []
    if args.granularity == "tensor" and scale is None:
        # The kernel samples each part separately, unless the parts are unaligned and are concatenated beforehand.
        are_parts_aligned = all(part.shape[args.dim] % ALIGNMENT == 0 for part in parts)
        sampled_parts = parts if are_parts_aligned else [matrix]
        sampled_amax = torch.stack([part[::SAMPLE_STRIDE].abs().amax() for part in sampled_parts]).amax()
        scale = torch.maximum(estimate_scale(sampled_amax, fp8_format), compute_scale(matrix.abs().amax(), fp8_format))
        computed_scales.append(scale)

    layouts = []
    if args.row_major:
        layouts.append(_pad_matrix(matrix, args.granularity))
    if args.transposed:
        layouts.append(_pad_matrix(matrix.t(), args.granularity))

    results = []
    for layout in layouts:
        if args.granularity != "tensor":
            scale = compute_scale(_compute_group_amax(layout, args.granularity), fp8_format)
            computed_scales.append(scale)
        assert scale is not None
        scaled = layout / _expand_scale(scale, args.granularity)
        results.append(scaled.to(get_fp8_dtype(args.fp8_format)).contiguous())
    results += computed_scales
    if args.needs_column_sums:
        results.append(matrix.sum(0))
    return results


def _pad_matrix(matrix: Tensor, granularity: str) -> Tensor:
    row_count, column_count = matrix.shape
    padded_row_count, padded_column_count = get_padded_shape(row_count, column_count, granularity)
    return functional.pad(matrix, (0, padded_column_count - column_count, 0, padded_row_count - row_count))


def _compute_group_amax(matrix: Tensor, granularity: str) -> Tensor:
    """Return the amax of each row, block or tile of `matrix`, in the layout of the scales."""
    if granularity == "row":
        return matrix.abs().amax(1, keepdim=True)
    block_amax = matrix.abs().unflatten(1, (-1, BLOCK)).amax(2)
    if granularity == "block":
        return block_amax.t().contiguous()
    return block_amax.unflatten(0, (-1, BLOCK)).amax(1)


def _expand_scale(scale: Tensor, granularity: str) -> Tensor:
    """Return `scale` in a shape that broadcasts against the data."""
    if granularity == "block":
        return scale.t().repeat_interleave(BLOCK, 1)
    if granularity == "tile":
        return scale.repeat_interleave(BLOCK, 0).repeat_interleave(BLOCK, 1)
    return scale


def _run_cast(*op_args: Any) -> list[Tensor]:
    args = CastArgs(*op_args)
    if dispatch.uses_triton(args.inputs[0]):
        return dispatch.import_triton_module("cast_launch").launch_cast(args)
    return cast_reference(args)


def _allocate_cast_outputs(*op_args: Any) -> list[Tensor]:
    args = CastArgs(*op_args)
    row_count, column_count = PointwiseInput(args.inputs, args.prologue_exprs, args.dim).get_shape()
    data_shapes = get_output_shapes(row_count, column_count, args.granularity, args.row_major, args.transposed)
    fp32_shapes: list[tuple[int, ...]] = []
    if args.granularity != "tensor":
        fp32_shapes += [get_scale_shape(*shape, args.granularity) for shape in data_shapes]
    elif args.scale is None:
        fp32_shapes.append(())
    if args.needs_column_sums:
        fp32_shapes.append((column_count,))
    first_input = args.inputs[0]
    data = [first_input.new_empty(shape, dtype=get_fp8_dtype(args.fp8_format)) for shape in data_shapes]
    return data + [first_input.new_empty(shape, dtype=torch.float32) for shape in fp32_shapes]


CAST_OP = dispatch.define_op(
    "cast(Tensor[] inputs, str[] prologue_exprs, int dim, str fp8_format, str granularity, bool row_major,"
    " bool transposed, Tensor? scale, bool needs_column_sums) -> Tensor[]",
    _run_cast,
    _allocate_cast_outputs,
)
"""Casts a `PointwiseInput` to FP8. `CastArgs` describes the arguments.

The results are, in order: the FP8 data of each requested layout; the scales, which are one for each layout, or a single
tensor scale unless `scale` is given; and the column sums, if requested.
"""


def _split_multi_cast(
    inputs: Sequence[Tensor],
    prologue_exprs: Sequence[str],
    part_counts: Sequence[int],
    fp8_formats: Sequence[str],
    flags: Sequence[bool],
) -> list[CastArgs]:
    """Return the separate casts that a call of `MULTI_CAST_OP` is equivalent to."""
    casts = []
    first_part = 0
    for index, (part_count, fp8_format) in enumerate(zip(part_counts, fp8_formats, strict=True)):
        row_major, transposed, needs_column_sums = flags[3 * index : 3 * (index + 1)]
        args = CastArgs(
            inputs=inputs,
            prologue_exprs=prologue_exprs[first_part : first_part + part_count],
            dim=1,
            fp8_format=fp8_format,
            granularity="tensor",
            row_major=row_major,
            transposed=transposed,
            scale=None,
            needs_column_sums=needs_column_sums,
        )
        casts.append(args)
        first_part += part_count
    return casts


def _run_multi_cast(inputs: Sequence[Tensor], *options: Any) -> list[Tensor]:
    if dispatch.uses_triton(inputs[0]):
        return dispatch.import_triton_module("cast_launch").launch_multi_cast(inputs, *options)
    return [result for args in _split_multi_cast(inputs, *options) for result in cast_reference(args)]


def _allocate_multi_cast_outputs(*op_args: Any) -> list[Tensor]:
    return [output for args in _split_multi_cast(*op_args) for output in _allocate_cast_outputs(*args)]


MULTI_CAST_OP = dispatch.define_op(
    "casts(Tensor[] inputs, str[] prologue_exprs, int[] part_counts, str[] fp8_formats, bool[] flags) -> Tensor[]",
    _run_multi_cast,
    _allocate_multi_cast_outputs,
)
"""Runs several tensorwise casts in one pass over their shared `inputs`, and concatenates their result lists.

Cast `i` takes the next `part_counts[i]` of `prologue_exprs`, concatenated along the columns, and the next three of
`flags`: `row_major`, `transposed` and `needs_column_sums`. All parts must have the same shape.
"""
