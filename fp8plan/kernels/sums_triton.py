"""The second stage of a column sum, which adds up the partial sums that the programs of another kernel wrote.

The order of the additions is fixed, so the result is deterministic, unlike that of atomic additions.
"""

import triton
import triton.language as tl

from fp8plan.kernels.launching import CachedLauncher, wait_for_prior_grid

_TILE_ROWS = 256
_TILE_COLUMNS = 32
_WARP_COUNT = 8


def create_sum_launcher(partial_count: int, column_count: int) -> CachedLauncher:
    """Return a launcher that is called with a stream, the partial sums and a tuple of output tensors."""
    program_count = triton.cdiv(column_count, _TILE_COLUMNS)
    fixed_args = (partial_count, column_count, _TILE_ROWS, _TILE_COLUMNS)
    return CachedLauncher(_reduce_partial_sums_kernel, program_count, _WARP_COUNT, *fixed_args, uses_pdl=True)


@triton.jit(do_not_specialize=["partial_count"])
def _reduce_partial_sums_kernel(
    partial_sums_ptr: tl.tensor,  # [len(output_ptrs), partial_count, column_count], fp32
    output_ptrs: tl.tuple,  # [column_count] each
    partial_count: tl.tensor,
    column_count: tl.tensor,
    TILE_ROWS: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
) -> None:
    """Compute `outputs[i] = partial_sums[i].sum(0)`."""
    wait_for_prior_grid(LAUNCHES_DEPENDENTS=False)
    columns = tl.program_id(0) * TILE_COLUMNS + tl.arange(0, TILE_COLUMNS)
    for index in tl.static_range(len(output_ptrs)):
        accumulator = tl.zeros((TILE_ROWS, TILE_COLUMNS), tl.float32)
        for first_row in range(0, partial_count, TILE_ROWS):
            rows = first_row + tl.arange(0, TILE_ROWS)[:, None]
            pointers = partial_sums_ptr + (index * partial_count + rows).to(tl.int64) * column_count + columns[None, :]
            mask = (rows < partial_count) & (columns[None, :] < column_count)
            accumulator += tl.load(pointers, mask=mask, other=0.0)
        output_ptr = output_ptrs[index]
        tl.store(output_ptr + columns, tl.sum(accumulator, 0).to(output_ptr.dtype.element_ty), columns < column_count)
