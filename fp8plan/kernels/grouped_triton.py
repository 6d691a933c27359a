"""The Triton kernel of `grouped`. Each program finds its expert on the GPU, so the host never reads `offsets`."""

from collections.abc import Hashable, Sequence
from functools import lru_cache

import torch
import triton
import triton.language as tl
from torch import Tensor

from fp8plan import formats
from fp8plan.kernels.cast import ScaledOperand
from fp8plan.kernels.grouped import GroupedDim
from fp8plan.kernels.launching import CachedLauncher, DeviceGuard, get_shared_memory_bytes

TILE_K = tl.constexpr(formats.BLOCK)
"""The reduction length of one loop iteration, which equals the length of a scaling block."""
MIN_K = tl.constexpr(32)
"""The shortest reduction of an FP8 tensor core. An expert's unaligned first and last tokens use tiles of this size."""
SWIZZLE_ROWS = tl.constexpr(8)
"""The number of tile rows that are scheduled together, so that they share operands in the cache."""
CHUNK_K = tl.constexpr(2048)
"""Tensor cores lose low bits in long reductions, so gradient GEMMs add to an fp32 total after this many terms."""

_TILE_M = 128
_TILE_N = 256
_NARROW_TILE_N = 128
"""For chunked accumulation and block scaling, which need a second accumulator, and for small shared memory."""
_WARP_COUNT = 8
_STAGE_COUNT = 4
_SMALL_SHARED_MEMORY_STAGE_COUNT = 3
_PIPELINE_BYTES = _STAGE_COUNT * (_TILE_M + _TILE_N) * TILE_K.value
"""The shared memory of the widest tiles in all stages. Compute capabilities 8.9 and 12.0 have about half of it."""


def launch_grouped_gemm(
    a: ScaledOperand,
    b: ScaledOperand,
    a_granularity: str,
    b_granularity: str,
    offsets: Tensor,
    grouped_dim: GroupedDim,
    sizes: Sequence[int],
    is_forward: bool,
    out: Tensor,
) -> None:
    """Write the grouped GEMM `a @ b.T` to `out`. `grouped` describes `offsets`, `grouped_dim` and `sizes`."""
    m, n, k = sizes
    device = out.device
    launcher = _get_launcher(
        a.data.shape,
        b.data.shape,
        a_granularity,
        b_granularity,
        len(offsets),
        grouped_dim,
        m,
        n,
        k,
        is_forward,
        device,
        a.data.dtype,
        b.data.dtype,
    )
    with DeviceGuard(device) as stream:
        launcher(stream, a.data, b.data, a.scale, b.scale, offsets.contiguous(), out)


@lru_cache(maxsize=4096)
def _get_launcher(
    a_shape: torch.Size,
    b_shape: torch.Size,
    a_granularity: str,
    b_granularity: str,
    expert_count: int,
    grouped_dim: GroupedDim,
    m: int,
    n: int,
    k: int,
    is_forward: bool,
    device: torch.device,
    *_specialization_key: Hashable,
) -> CachedLauncher:
    has_block_scales = a_granularity == "block"
    is_chunked = not is_forward and k > CHUNK_K.value and not has_block_scales
    has_small_shared_memory = get_shared_memory_bytes(device) < _PIPELINE_BYTES
    tile_n = _NARROW_TILE_N if is_chunked or has_block_scales or has_small_shared_memory else _TILE_N
    stage_count = _SMALL_SHARED_MEMORY_STAGE_COUNT if has_small_shared_memory else _STAGE_COUNT
    if grouped_dim == "tokens":
        row_tile_count = triton.cdiv(m, _TILE_M) * expert_count
    else:  # an upper bound: each offset can add one partial tile
        row_tile_count = triton.cdiv(m, _TILE_M) + expert_count
    program_count = row_tile_count * triton.cdiv(n, tile_n)
    padded_group_count = triton.next_power_of_2(expert_count + 1)
    return CachedLauncher(
        _grouped_kernel,
        program_count,
        _WARP_COUNT,
        *a_shape,
        *b_shape,
        expert_count,
        m,
        n,
        k,
        row_tile_count,
        grouped_dim,
        a_granularity,
        b_granularity,
        is_chunked,
        padded_group_count,
        _TILE_M,
        tile_n,
        stage_count,
    )


@triton.jit(do_not_specialize=["expert_count", "row_tile_count"], do_not_specialize_on_alignment=["offsets_ptr"])
def _grouped_kernel(
    a_ptr: tl.tensor,  # [a_row_count, a_column_count], FP8, contiguous and zero-padded
    b_ptr: tl.tensor,  # [b_row_count, b_column_count], likewise
    a_scale_ptr: tl.tensor,
    b_scale_ptr: tl.tensor,
    offsets_ptr: tl.tensor,  # [expert_count]
    out_ptr: tl.tensor,  # [m, n], or [expert_count, m, n] if GROUPED_DIM is "tokens"; bf16, output
    a_row_count: tl.tensor,
    a_column_count: tl.tensor,
    b_row_count: tl.tensor,
    b_column_count: tl.tensor,
    expert_count: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    k: tl.tensor,
    row_tile_count: tl.tensor,  # over all experts
    GROUPED_DIM: tl.constexpr,
    A_GRANULARITY: tl.constexpr,
    B_GRANULARITY: tl.constexpr,
    IS_CHUNKED: tl.constexpr,
    PADDED_GROUP_COUNT: tl.constexpr,  # a power of two that is greater than expert_count
    TILE_M: tl.constexpr,
    TILE_N: tl.constexpr,
    STAGE_COUNT: tl.constexpr,
) -> None:
    """Compute one [TILE_M, TILE_N] tile of `out = (a * a_scale) @ (b * b_scale).T` for one expert."""
    column_tile_count = tl.cdiv(n, TILE_N)
    row_tile, column_tile = tl.swizzle2d(
        tl.program_id(0) // column_tile_count,
        tl.program_id(0) % column_tile_count,
        row_tile_count,
        column_tile_count,
        SWIZZLE_ROWS,
    )
    columns = column_tile * TILE_N + tl.arange(0, TILE_N)

    # Find the expert, the output rows from `first_row` to `end_row`, and the reduction from `k_start` to `k_end`.
    if GROUPED_DIM == "tokens":
        expert = row_tile // tl.cdiv(m, TILE_M)
        first_row = row_tile % tl.cdiv(m, TILE_M) * TILE_M
        end_row = m
        token_start = tl.load(offsets_ptr + expert - 1, expert > 0, 0)
        token_end = tl.load(offsets_ptr + expert)
        # The main loop covers only the aligned part of the expert's tokens.
        k_start = tl.cdiv(token_start, MIN_K) * MIN_K
        k_end = token_end // MIN_K * MIN_K
        out_ptr += expert.to(tl.int64) * m * n
    else:
        # Group `expert_count` holds the tokens of no expert. Its reduction is empty, so it writes zeros.
        groups = tl.arange(0, PADDED_GROUP_COUNT)
        group_ends = tl.load(offsets_ptr + groups, groups < expert_count, m)
        group_starts = tl.load(
            offsets_ptr + groups - 1, (groups > 0) & (groups <= expert_count), tl.where(groups > 0, m, 0)
        )
        tile_counts = tl.cdiv(group_ends - group_starts, TILE_M)
        expert = tl.sum((tl.cumsum(tile_counts) <= row_tile).to(tl.int32))
        if expert > expert_count:
            return
        # One reduction gives the expert's first row minus the rows in the tiles of the preceding experts.
        row_offset = tl.sum(
            tl.where(groups == expert, group_starts, 0) - tl.where(groups < expert, tile_counts * TILE_M, 0)
        )
        first_row = row_offset + row_tile * TILE_M
        end_row = tl.sum(tl.where(groups == expert, group_ends, 0))
        k_start = 0
        k_end = tl.where(expert < expert_count, k, 0)
        k_end = tl.multiple_of(tl.cdiv(k_end, 16) * 16, 16)  # `a` is zero-padded to a multiple of 16 columns

    rows = first_row + tl.arange(0, TILE_M)
    b_column_offset = expert * k if GROUPED_DIM == "reduction" else 0
    a_rows = tl.minimum(rows, a_row_count - 1)
    b_rows = tl.minimum(columns + (expert * n if GROUPED_DIM == "rows" else 0), b_row_count - 1)
    a_row_ptrs = a_ptr + a_rows[:, None].to(tl.int64) * a_column_count
    b_row_ptrs = b_ptr + b_rows[:, None].to(tl.int64) * b_column_count + b_column_offset
    a_scales = (a_scale_ptr, a_rows, a_row_count, a_column_count)
    b_scales = (b_scale_ptr, b_rows, b_row_count, b_column_count)
    operands = (a_row_ptrs, b_row_ptrs, a_scales, b_scales, b_column_offset, a_column_count, b_column_count)

    total = tl.zeros((TILE_M, TILE_N), tl.float32)
    loop_start = k_start // TILE_K * TILE_K if A_GRANULARITY == "block" else k_start  # a tile has one block scale
    if IS_CHUNKED:
        for chunk_start in range(loop_start, k_end, CHUNK_K):
            chunk_end = tl.minimum(chunk_start + CHUNK_K, k_end)
            total += _accumulate_range(
                tl.zeros_like(total),
                operands,
                chunk_start,
                k_start,
                chunk_end,
                A_GRANULARITY,
                B_GRANULARITY,
                STAGE_COUNT,
            )
    else:
        total = _accumulate_range(
            total, operands, loop_start, k_start, k_end, A_GRANULARITY, B_GRANULARITY, STAGE_COUNT
        )
    if GROUPED_DIM == "tokens":
        # Add the tokens before and after the aligned part. If all are in one tile, the first call adds them all.
        leading_start = token_start // MIN_K * MIN_K
        if token_start < k_start and token_end > token_start:
            total = _accumulate_edge(
                total, operands, leading_start, token_start, token_end, A_GRANULARITY, B_GRANULARITY
            )
        if token_end > k_end and k_end >= k_start:
            total = _accumulate_edge(total, operands, k_end, token_start, token_end, A_GRANULARITY, B_GRANULARITY)

    if A_GRANULARITY != "block":
        total *= _load_scales(a_scales, 0, A_GRANULARITY)[:, None]
        total *= _load_scales(b_scales, 0, B_GRANULARITY)[None, :]
    out_ptrs = out_ptr + rows[:, None].to(tl.int64) * n + columns[None, :]
    tl.store(out_ptrs, total.to(tl.bfloat16), (rows[:, None] < end_row) & (columns[None, :] < n))


@triton.jit
def _accumulate_range(
    total: tl.tensor,
    operands: tl.tuple,
    loop_start: tl.tensor,
    k_start: tl.tensor,
    k_end: tl.tensor,
    A_GRANULARITY: tl.constexpr,
    B_GRANULARITY: tl.constexpr,
    STAGE_COUNT: tl.constexpr,
) -> tl.tensor:
    """Add the reduction from `loop_start` to `k_end` to `total`. Columns before `k_start` count as zeros."""
    a_row_ptrs, b_row_ptrs, a_scales, b_scales, b_column_offset, _, b_column_count = operands
    for tile_start in tl.range(loop_start, k_end, TILE_K, num_stages=STAGE_COUNT):
        k_indices = tl.multiple_of(tile_start, MIN_K) + tl.arange(0, TILE_K)[None, :]
        in_range = (k_indices >= k_start) & (k_indices < k_end)
        a = tl.load(a_row_ptrs + k_indices, in_range, 0.0)
        b = tl.load(b_row_ptrs + k_indices, in_range & (k_indices < b_column_count - b_column_offset), 0.0)
        total = _accumulate_tile(
            total, a, b, a_scales, b_scales, tile_start, tile_start + b_column_offset, A_GRANULARITY, B_GRANULARITY
        )
    return total


@triton.jit
def _accumulate_edge(
    total: tl.tensor,
    operands: tl.tuple,
    tile_start: tl.tensor,
    token_start: tl.tensor,
    token_end: tl.tensor,
    A_GRANULARITY: tl.constexpr,
    B_GRANULARITY: tl.constexpr,
) -> tl.tensor:
    """Add the `MIN_K` tokens at `tile_start` to `total`, except those outside `token_start` to `token_end`."""
    a_row_ptrs, b_row_ptrs, a_scales, b_scales, _, a_column_count, _ = operands
    tokens = tile_start + tl.arange(0, MIN_K)[None, :]
    in_bounds = tokens < a_column_count
    is_expert_token = (tokens >= token_start) & (tokens < token_end)
    a_bytes = tl.load(a_row_ptrs + tokens, in_bounds, 0.0).to(tl.uint8, bitcast=True)
    a = tl.where(is_expert_token, a_bytes, 0).to(tl.uint8).to(a_row_ptrs.dtype.element_ty, bitcast=True)
    b = tl.load(b_row_ptrs + tokens, in_bounds, 0.0)
    return _accumulate_tile(total, a, b, a_scales, b_scales, tile_start, tile_start, A_GRANULARITY, B_GRANULARITY)


@triton.jit
def _accumulate_tile(
    total: tl.tensor,
    a: tl.tensor,
    b: tl.tensor,
    a_scales: tl.tuple,
    b_scales: tl.tuple,
    a_first_column: tl.tensor,
    b_first_column: tl.tensor,
    A_GRANULARITY: tl.constexpr,
    B_GRANULARITY: tl.constexpr,
) -> tl.tensor:
    """Return `total + a @ b.T`. Block scales are applied here, and all other scales after the reduction."""
    if A_GRANULARITY == "block":
        a_scale = _load_scales(a_scales, a_first_column // TILE_K, A_GRANULARITY)
        b_scale = _load_scales(b_scales, b_first_column // TILE_K, B_GRANULARITY)
        return total + tl.dot(a, b.T) * a_scale[:, None] * b_scale[None, :]
    else:
        return tl.dot(a, b.T, total)


@triton.jit
def _load_scales(scales: tl.tuple, block_index: tl.tensor, GRANULARITY: tl.constexpr) -> tl.tensor:
    """Return the scale of each of an operand's `rows`. For block and tile scales, `block_index` selects the columns."""
    scale_ptr, rows, row_count, column_count = scales
    if GRANULARITY == "tile":  # [row_count / 128, column_count / 128]
        return tl.load(scale_ptr + rows // TILE_K * (column_count // TILE_K) + block_index)
    elif GRANULARITY == "block":  # [column_count / 128, row_count]
        return tl.load(scale_ptr + block_index * row_count + rows)
    elif GRANULARITY == "row":
        return tl.load(scale_ptr + rows)
    else:
        return tl.load(scale_ptr + tl.zeros_like(rows))
