"""The Triton kernels of the fused loss. `loss` and `loss_softmax` hold the references of the same names."""

from functools import lru_cache

import torch
import triton
import triton.language as tl
from torch import Tensor

from fp8plan.kernels.launching import CachedLauncher, DeviceGuard
from fp8plan.kernels.prologue import PointwiseInput, reshape_to_matrices
from fp8plan.kernels.tiles_triton import (
    InputLayout,
    TensorSignature,
    create_launch_groups,
    evaluate_prologue,
    get_signatures,
    get_tile_indices,
)

_WARP_COUNT = 4
_BLOCK_SIZE = 4096
"""The elements that one loop iteration of the statistics and rescale kernels loads."""
_RESCALE_BLOCKS_PER_PROGRAM = 8
_SUM_BLOCK_SIZE = 1024
_WRITE_TILE_ROWS = 4
_WRITE_TILE_COLUMNS = 1024


def compute_statistics(
    logits: Tensor, scale: float, cap: float | None, class_count: int | None, field_count: int
) -> Tensor:
    """Return the first `field_count` fields of `RowStatistics`, which is 1 or all, in the shape `[fields, rows]`."""
    statistics = logits.new_empty((field_count, len(logits)), dtype=torch.float32)
    options = (class_count or logits.shape[1], cap is not None, field_count == 1)
    launcher = _get_statistics_launcher(get_signatures([logits]), options, logits.device)
    with DeviceGuard(logits.device) as stream:
        launcher(stream, logits, statistics, float(scale), float(cap or 1))
    return statistics


def sum_rows(source: PointwiseInput) -> Tensor:
    matrices = reshape_to_matrices(source.inputs)
    device = matrices[0].device
    launcher, input_indices = _get_sum_launcher(tuple(source.prologue_exprs), get_signatures(matrices), device)
    sums = torch.empty((len(source.prologue_exprs), launcher.grid[0]), dtype=torch.float32, device=device)
    with DeviceGuard(device) as stream:
        launcher(stream, tuple([matrices[index] for index in input_indices]), sums)
    return sums


def evaluate_into(source: PointwiseInput, out: Tensor) -> Tensor:
    matrices = reshape_to_matrices(source.inputs)
    signatures = get_signatures([*matrices, out])
    launcher, input_indices = _get_write_launcher(tuple(source.prologue_exprs), signatures, out.device)
    with DeviceGuard(out.device) as stream:
        launcher(stream, tuple([matrices[index] for index in input_indices]), out)
    return out


def rescale_inplace(tensor: Tensor, factor: Tensor) -> Tensor:
    launcher = _get_rescale_launcher(get_signatures([tensor.view(-1), factor]), tensor.device)
    with DeviceGuard(tensor.device) as stream:
        launcher(stream, tensor, factor)
    return tensor


# A launcher is bound to one device, so the device is part of each cache key.
@lru_cache(maxsize=1024)
def _get_statistics_launcher(
    signatures: tuple[TensorSignature, ...], options: tuple[int, bool, bool], _device: torch.device
) -> CachedLauncher:
    """`options` are the kernel's `class_count`, `HAS_CAP` and `IS_LSE_ONLY`."""
    (row_count, column_count), (row_stride, _), *_ = signatures[0]
    return CachedLauncher(_statistics_kernel, row_count, _WARP_COUNT, row_stride, column_count, *options, _BLOCK_SIZE)


@lru_cache(maxsize=1024)
def _get_sum_launcher(
    prologue_exprs: tuple[str, ...], signatures: tuple[TensorSignature, ...], device: torch.device
) -> tuple[CachedLauncher, tuple[int, ...]]:
    """Return the launcher and the indices of the inputs that it reads."""
    (group,) = create_launch_groups(prologue_exprs, signatures, 0, device)
    fixed_args = (group.input_layout, group.row_count, group.column_count, group.prologue, group.part_count)
    return CachedLauncher(_sum_kernel, group.row_count, _WARP_COUNT, *fixed_args, _SUM_BLOCK_SIZE), group.input_indices


@lru_cache(maxsize=1024)
def _get_write_launcher(
    prologue_exprs: tuple[str, ...], signatures: tuple[TensorSignature, ...], device: torch.device
) -> tuple[CachedLauncher, tuple[int, ...]]:
    """Return the launcher and the indices of the inputs that it reads. The last of `signatures` is the output's."""
    (group,) = create_launch_groups(prologue_exprs, signatures, 0, device)
    _, (out_row_stride, out_column_stride), *_ = signatures[-1]
    tile_count = triton.cdiv(group.row_count, _WRITE_TILE_ROWS) * triton.cdiv(group.column_count, _WRITE_TILE_COLUMNS)
    launcher = CachedLauncher(
        _write_kernel,
        tile_count,
        _WARP_COUNT,
        group.input_layout,
        group.row_count,
        group.column_count,
        out_row_stride,
        out_column_stride,
        group.prologue,
        _WRITE_TILE_ROWS,
        _WRITE_TILE_COLUMNS,
    )
    return launcher, group.input_indices


@lru_cache(maxsize=1024)
def _get_rescale_launcher(signatures: tuple[TensorSignature, ...], _device: torch.device) -> CachedLauncher:
    (element_count,), *_ = signatures[0]
    program_count = triton.cdiv(element_count, _BLOCK_SIZE * _RESCALE_BLOCKS_PER_PROGRAM)
    fixed_args = (element_count, _BLOCK_SIZE, _RESCALE_BLOCKS_PER_PROGRAM)
    return CachedLauncher(_rescale_kernel, program_count, _WARP_COUNT, *fixed_args)


@triton.jit
def _statistics_kernel(
    logits_ptr: tl.tensor,  # [programs, column_count]
    statistics_ptr: tl.tensor,  # [fields, programs], fp32
    scale: tl.tensor,
    cap: tl.tensor,
    row_stride: tl.tensor,
    column_count: tl.tensor,
    class_count: tl.tensor,
    HAS_CAP: tl.constexpr,
    IS_LSE_ONLY: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    """Compute the `RowStatistics` of the first `class_count` columns by online softmax, with one program for each row.

    Each lane keeps a separate running maximum and sums, so the loop needs no communication between threads.
    """
    row_ptr = logits_ptr + tl.program_id(0).to(tl.int64) * row_stride
    LANE_COUNT: tl.constexpr = BLOCK_SIZE // 8
    offsets = tl.arange(0, LANE_COUNT)[:, None] * 8 + tl.arange(0, 8)[None, :]
    lane_max = tl.full((LANE_COUNT,), -3e38, tl.float32)  # finite, since `-inf - -inf` would be NaN
    lane_sum = tl.zeros((LANE_COUNT,), tl.float32)
    lane_weighted_sum = tl.zeros((LANE_COUNT,), tl.float32)
    lane_squared_sum = tl.zeros((LANE_COUNT,), tl.float32)
    lane_logit_sum = tl.zeros((LANE_COUNT,), tl.float32)
    lane_argmax = tl.zeros((LANE_COUNT,), tl.int32)
    for start in range(0, column_count, BLOCK_SIZE):
        columns = start + offsets
        # The load is masked by `column_count`, which is aligned, so that it is vectorized.
        logits = tl.load(row_ptr + columns, mask=columns < column_count, other=0.0).to(tl.float32) * scale
        if HAS_CAP:
            logits = (2.0 * tl.sigmoid(2.0 * logits) - 1.0) * cap
        logits = tl.where(columns < class_count, logits, -float("inf"))
        block_max = tl.max(logits, 1)
        new_max = tl.maximum(lane_max, block_max)
        rescale_factor = tl.exp(lane_max - new_max)
        weights = tl.exp(logits - new_max[:, None])
        lane_sum = lane_sum * rescale_factor + tl.sum(weights, 1)
        if not IS_LSE_ONLY:
            weighted_logits = weights * tl.where(weights > 0.0, logits, 0.0)
            lane_weighted_sum = lane_weighted_sum * rescale_factor + tl.sum(weighted_logits, 1)
            lane_squared_sum = lane_squared_sum * rescale_factor * rescale_factor + tl.sum(weights * weights, 1)
            lane_logit_sum += tl.sum(tl.where(columns < class_count, logits, 0.0), 1)
            block_argmax = tl.min(tl.where(logits == block_max[:, None], columns, class_count - 1), 1)
            lane_argmax = tl.where(block_max > lane_max, block_argmax, lane_argmax)
        lane_max = new_max

    row_max = tl.max(lane_max)
    lane_factor = tl.exp(lane_max - row_max)
    row_sum = tl.sum(lane_sum * lane_factor)
    lse = row_max + tl.log(row_sum)
    out_ptr = statistics_ptr + tl.program_id(0)
    tl.store(out_ptr, lse)
    if not IS_LSE_ONLY:
        field_stride = tl.num_programs(0)
        squared_sum = tl.sum(lane_squared_sum * lane_factor * lane_factor)
        argmax = tl.min(tl.where(lane_max == row_max, lane_argmax, class_count - 1))
        tl.store(out_ptr + field_stride, lse - tl.sum(lane_weighted_sum * lane_factor) / row_sum)
        tl.store(out_ptr + 2 * field_stride, tl.log(squared_sum / (row_sum * row_sum)))
        tl.store(out_ptr + 3 * field_stride, tl.sum(lane_logit_sum) / class_count)
        tl.store(out_ptr + 4 * field_stride, argmax.to(tl.float32))


@triton.jit
def _sum_kernel(
    input_ptrs: tl.tuple,
    sums_ptr: tl.tensor,  # [PART_COUNT, row_count], fp32
    input_layout: InputLayout,
    row_count: tl.tensor,
    column_count: tl.tensor,
    PROLOGUE: tl.constexpr,
    PART_COUNT: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    """Compute `sums[part, row] = sum(PROLOGUE(inputs)[part][row])`, with one program for each row."""
    rows = tl.program_id(0) + tl.arange(0, 1)
    totals = ()
    for _ in tl.static_range(PART_COUNT):
        totals += (tl.zeros((1, BLOCK_SIZE), tl.float32),)  # type: ignore[assignment]
    for start in range(0, column_count, BLOCK_SIZE):
        columns = start + tl.arange(0, BLOCK_SIZE)
        tiles = evaluate_prologue(PROLOGUE, input_ptrs, input_layout, rows, columns, row_count, column_count)
        new_totals = ()
        for part in tl.static_range(PART_COUNT):
            new_totals += (totals[part] + tiles[part],)  # type: ignore[assignment]
        totals = new_totals
    for part in tl.static_range(PART_COUNT):
        tl.store(sums_ptr + part * row_count + rows, tl.sum(totals[part], 1))


@triton.jit
def _write_kernel(
    input_ptrs: tl.tuple,
    out_ptr: tl.tensor,  # [row_count, column_count]
    input_layout: InputLayout,
    row_count: tl.tensor,
    column_count: tl.tensor,
    out_row_stride: tl.tensor,
    out_column_stride: tl.tensor,
    PROLOGUE: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
) -> None:
    """Compute `out = PROLOGUE(inputs)` for a prologue with one expression."""
    rows, columns = get_tile_indices(tl.program_id(0), column_count, TILE_ROWS, TILE_COLUMNS)
    (values,) = evaluate_prologue(PROLOGUE, input_ptrs, input_layout, rows, columns, row_count, column_count)
    pointers = out_ptr + rows[:, None].to(tl.int64) * out_row_stride + columns[None, :].to(tl.int64) * out_column_stride
    values = values.to(out_ptr.dtype.element_ty)
    tl.store(pointers, values, mask=(rows[:, None] < row_count) & (columns[None, :] < column_count))


@triton.jit
def _rescale_kernel(
    values_ptr: tl.tensor,  # [element_count]
    factor_ptr: tl.tensor,  # scalar
    element_count: tl.tensor,
    BLOCK_SIZE: tl.constexpr,
    BLOCKS_PER_PROGRAM: tl.constexpr,
) -> None:
    """Compute `values *= factor`. If `factor` is 1, `values` is neither read nor written."""
    factor = tl.load(factor_ptr).to(tl.float32)
    if factor != 1.0:
        for block in range(BLOCKS_PER_PROGRAM):
            block_index = tl.program_id(0).to(tl.int64) * BLOCKS_PER_PROGRAM + block
            offsets = block_index * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE)
            pointers = values_ptr + offsets
            mask = offsets < element_count
            scaled = tl.load(pointers, mask=mask).to(tl.float32) * factor
            tl.store(pointers, scaled.to(values_ptr.dtype.element_ty), mask=mask)
