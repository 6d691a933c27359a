"""The Triton kernel of `row_quantization`."""

from collections.abc import Hashable
from functools import lru_cache

import triton
import triton.language as tl
from torch import Tensor

from fp8plan.kernels.block_quantization_triton import E4M3_MAX_EXPONENT
from fp8plan.kernels.launching import CachedLauncher, DeviceGuard
from fp8plan.kernels.tiles_triton import compute_scale, convert_to_fp8, get_abs_bits

_TILE_COLUMNS = 2048
_WARP_COUNT = 4


def quantize_rows_into(values: Tensor, qdata: Tensor, scale: Tensor) -> None:
    """Quantize the contiguous `values` into `qdata` and `scale`."""
    launcher = _get_launcher(scale.numel(), values.shape[-1], values.device, values.dtype, values.data_ptr() % 16)
    with DeviceGuard(values.device) as stream:
        launcher(stream, values, qdata, scale)


@lru_cache(maxsize=4096)
def _get_launcher(row_count: int, column_count: int, *_specialization_key: Hashable) -> CachedLauncher:
    return CachedLauncher(_quantize_rows_kernel, row_count, _WARP_COUNT, column_count, _TILE_COLUMNS)


@triton.jit
def _quantize_rows_kernel(
    values_ptr: tl.tensor,  # [rows, column_count]
    qdata_ptr: tl.tensor,  # [rows, column_count], E4M3, output
    scales_ptr: tl.tensor,  # [rows], fp32 bits as int32, output
    column_count: tl.tensor,
    TILE_COLUMNS: tl.constexpr,
) -> None:
    """Compute `scale = compute_scale(max(abs(row)))` and `qdata = e4m3(row / scale)`, with one program for each row.

    The row is read twice, and the second read hits the cache.
    """
    row_offset = tl.program_id(0).to(tl.int64) * column_count
    lanes = tl.arange(0, TILE_COLUMNS)
    amax_bits = tl.zeros((TILE_COLUMNS,), tl.int32)
    for start in range(0, column_count, TILE_COLUMNS):
        values = tl.load(values_ptr + row_offset + start + lanes, start + lanes < column_count, 0.0).to(tl.float32)
        amax_bits = tl.maximum(amax_bits, get_abs_bits(values))
    scale, inverse_scale = compute_scale(tl.max(amax_bits), E4M3_MAX_EXPONENT)
    tl.store(scales_ptr + tl.program_id(0), scale.to(tl.int32, bitcast=True))
    for start in range(0, column_count, TILE_COLUMNS):
        mask = start + lanes < column_count
        values = tl.load(values_ptr + row_offset + start + lanes, mask, 0.0).to(tl.float32)
        qdata_ptrs = qdata_ptr.to(tl.pointer_type(tl.uint8)) + row_offset + start + lanes
        tl.store(qdata_ptrs, convert_to_fp8(values * inverse_scale, tl.float8e4nv), mask)
