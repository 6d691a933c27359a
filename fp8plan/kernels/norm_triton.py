"""The Triton kernel of `NORM_BACKWARD_OP`, and its launcher."""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fp8plan.kernels.launching import CachedLauncher, DeviceGuard, get_shared_memory_bytes, wait_for_prior_grid
from fp8plan.kernels.norm import MAX_ROW_WIDTH
from fp8plan.kernels.prologue import PointwiseInput, reshape_to_matrices
from fp8plan.kernels.sums_triton import create_sum_launcher
from fp8plan.kernels.tiles_triton import (
    InputLayout,
    TensorSignature,
    create_launch_groups,
    evaluate_prologue,
    get_signatures,
)

_MIN_TILE_SIZE = 4096
"""The minimum number of elements of each matrix that a program holds."""
_MULTIPROCESSOR_COUNT = 132
"""That of an H100. Each one holds tiles of `MAX_ROW_WIDTH` elements in total; more programs only add partial sums."""
_PREFETCH_TILE_COUNT = 2
"""The number of tiles that are prefetched into shared memory, if they fit."""
_REDUCTION_SHARED_BYTES = 2**14
"""The shared memory that is reserved for reductions."""


class _NormLaunchers(NamedTuple):
    norm_launcher: CachedLauncher
    sum_launcher: CachedLauncher
    input_indices: tuple[int, ...]
    partial_sums_shape: tuple[int, int, int]


def launch_norm_backward(source: PointwiseInput, outputs: Sequence[Tensor]) -> None:
    """Write the first part of `source` to `outputs[0]`, and the column sums of the other parts to `outputs[1:]`."""
    matrices = reshape_to_matrices(source.inputs)
    grad_input = outputs[0]
    device = grad_input.device
    output_dtypes = [output.dtype for output in outputs]
    norm_launcher, sum_launcher, input_indices, partial_sums_shape = _get_launchers(
        tuple(source.prologue_exprs), get_signatures(matrices), device, *output_dtypes
    )
    partial_sums = torch.empty(partial_sums_shape, dtype=torch.float32, device=device)
    with DeviceGuard(device) as stream:
        norm_launcher(stream, tuple([matrices[index] for index in input_indices]), grad_input, partial_sums)
        sum_launcher(stream, partial_sums, tuple(outputs[1:]))


@lru_cache(maxsize=4096)
def _get_launchers(
    prologue_exprs: tuple[str, ...],
    signatures: tuple[TensorSignature, ...],
    device: torch.device,
    *_output_dtypes: torch.dtype,  # only part of the cache key
) -> _NormLaunchers:
    (group,) = create_launch_groups(prologue_exprs, signatures, 0, device)
    tile_columns = triton.next_power_of_2(group.column_count)
    tile_size = max(tile_columns, _MIN_TILE_SIZE)
    tile_rows = tile_size // tile_columns
    if _can_prefetch(signatures, device):
        stage_count = 1 + _PREFETCH_TILE_COUNT
        warp_count = tile_size // 1024
    else:
        stage_count = 1
        warp_count = tile_size // 512  # without prefetching, more warps must hide the memory latency
    program_count = min(triton.cdiv(group.row_count, tile_rows), _MULTIPROCESSOR_COUNT * MAX_ROW_WIDTH // tile_size)
    sum_count = len(prologue_exprs) - 1
    norm_launcher = CachedLauncher(
        _norm_backward_kernel,
        program_count,
        warp_count,
        group.input_layout,
        group.row_count,
        group.column_count,
        group.prologue,
        sum_count,
        tile_rows,
        tile_columns,
        stage_count,
        uses_pdl=True,
    )
    return _NormLaunchers(
        norm_launcher=norm_launcher,
        sum_launcher=create_sum_launcher(program_count, group.column_count),
        input_indices=group.input_indices,
        partial_sums_shape=(sum_count, program_count, group.column_count),
    )


def _can_prefetch(signatures: tuple[TensorSignature, ...], device: torch.device) -> bool:
    """Return whether shared memory can hold the prefetched tiles of all inputs that have more than one column."""
    bytes_per_element = sum(dtype.itemsize for (_, column_count), _, dtype, _ in signatures if column_count > 1)
    required_bytes = _PREFETCH_TILE_COUNT * MAX_ROW_WIDTH * bytes_per_element + _REDUCTION_SHARED_BYTES
    return required_bytes <= get_shared_memory_bytes(device)


@triton.jit(do_not_specialize=["row_count"])
def _norm_backward_kernel(
    input_ptrs: tl.tuple,
    grad_input_ptr: tl.tensor,  # [row_count, column_count]
    partial_sums_ptr: tl.tensor,  # [SUM_COUNT, programs, column_count], fp32
    input_layout: InputLayout,
    row_count: tl.tensor,
    column_count: tl.tensor,
    PROLOGUE: tl.constexpr,
    SUM_COUNT: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,  # at least `column_count`, so that the prologue can sum along rows
    STAGE_COUNT: tl.constexpr,
) -> None:
    """Compute `grad_input = parts[0]` and `partial_sums[i, program] = parts[i + 1][rows of program].sum(0)`."""
    wait_for_prior_grid(LAUNCHES_DEPENDENTS=True)
    program_index = tl.program_id(0)
    program_count = tl.num_programs(0)
    columns = tl.arange(0, TILE_COLUMNS)
    accumulators = ()
    for _ in tl.static_range(SUM_COUNT):
        accumulators += (tl.zeros((TILE_ROWS, TILE_COLUMNS), tl.float32),)  # type: ignore[assignment]

    for first_row in tl.range(program_index * TILE_ROWS, row_count, program_count * TILE_ROWS, num_stages=STAGE_COUNT):
        rows = first_row + tl.arange(0, TILE_ROWS)
        parts = evaluate_prologue(PROLOGUE, input_ptrs, input_layout, rows, columns, row_count, column_count)
        pointers = grad_input_ptr + rows[:, None].to(tl.int64) * column_count + columns[None, :]
        grad_input = parts[0].to(grad_input_ptr.dtype.element_ty)
        tl.store(pointers, grad_input, mask=(rows[:, None] < row_count) & (columns[None, :] < column_count))
        accumulators = _accumulate_summands(accumulators, parts)

    for index in tl.static_range(SUM_COUNT):
        row_ptr = partial_sums_ptr + (index * program_count + program_index) * column_count
        tl.store(row_ptr + columns, tl.sum(accumulators[index], 0), mask=columns < column_count)


@triton.jit
def _accumulate_summands(accumulators: tl.tuple, parts: tl.tuple) -> tl.tuple:
    """Add `parts[1:]` to `accumulators`, element by element."""
    updated = ()
    for index in tl.static_range(len(accumulators)):
        updated += (accumulators[index] + parts[index + 1],)  # type: ignore[assignment]
    return updated
