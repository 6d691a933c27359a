"""The formats of `block_quantization`, as Triton device functions. That module documents each format.

The functions work on a tile of shape [blocks, 128], and take the format from the element type of a pointer.
A `metadata_ptr` of `None` means bf16 or fp32 data. `tile` is the tuple that `locate_blocks` returns:

    offsets          [blocks, 128]   the offset of each element in the data
    mask             [blocks, 128]   whether the element exists; may be [blocks, 1]
    block_indices    [blocks]        the offset of each block in the block metadata
    block_mask       [blocks]        whether the block exists
"""

from functools import lru_cache

import triton
import triton.language as tl
from triton.language.target_info import cuda_capability_geq

from fp8plan import formats
from fp8plan.kernels import block_quantization, scales
from fp8plan.kernels.tiles_triton import compute_scale, convert_to_fp8, get_abs_bits

BLOCK = tl.constexpr(formats.BLOCK)
DROPPED_BITS = tl.constexpr(block_quantization.DROPPED_BITS)
HALF_ULP_MINUS_ONE = tl.constexpr(2 ** (block_quantization.DROPPED_BITS - 1) - 1)
TO_E4M3 = tl.constexpr(block_quantization.TO_E4M3)
FROM_E4M3 = tl.constexpr(1 / block_quantization.TO_E4M3)
E4M3_MAX_EXPONENT = tl.constexpr(scales.get_max_exponent(formats.E4M3))
NAN_BITS = tl.constexpr(block_quantization.NAN_BITS)
FIRST_HASH_MULTIPLIER, SECOND_HASH_MULTIPLIER = map(tl.constexpr, block_quantization.HASH_MULTIPLIERS)
_GATHER_TEMPLATE = "{{ .reg .b32 a, b; prmt.b32 a, $1, $2, {0}; prmt.b32 b, $3, $4, {0}; prmt.b32 $0, a, b, 0x5410; }}"
GATHER_BYTE_PTX = tl.constexpr(tuple(_GATHER_TEMPLATE.format(0x40 + 0x11 * byte_index) for byte_index in range(4)))
"""For each byte index, the PTX that gathers this byte of four 32-bit words into one word."""


@lru_cache(maxsize=4096)
def get_block_extent(shape: tuple[int, ...]) -> tuple[int, int]:
    """Return the `block_count` and `column_count` arguments of `locate_blocks` for a tensor of `shape`."""
    row_count, column_count = formats.get_matrix_shape(shape)
    return row_count * -(-column_count // formats.BLOCK), column_count


def get_vector_width(column_count: int, *addresses: int) -> int:
    """Return the `VECTOR_WIDTH` argument of `locate_blocks` for tensors that start at `addresses`.

    Every row starts at a multiple of this many elements. A width above 1 also implies 16-byte aligned addresses.
    """
    if any(value % 16 for value in (column_count, *addresses)):
        return 1
    return 16 if column_count % formats.BLOCK else formats.BLOCK


@triton.jit
def locate_blocks(
    block_indices: tl.tensor, block_count: tl.tensor, column_count: tl.tensor, VECTOR_WIDTH: tl.constexpr
) -> tl.tuple:
    """Return the `tile` for `block_indices` of a contiguous matrix with `block_count` blocks in total."""
    lanes = tl.arange(0, BLOCK)[None, :]
    block_mask = block_indices < block_count
    if VECTOR_WIDTH == BLOCK:
        offsets = block_indices.to(tl.int64)[:, None] * BLOCK + lanes
        return offsets, block_mask[:, None], block_indices, block_mask
    else:
        blocks_per_row = tl.cdiv(column_count, BLOCK)
        columns = (block_indices % blocks_per_row * BLOCK)[:, None] + lanes
        # This changes no value. The compiler infers the divisibility from it, and emits 16-byte loads.
        column_count = column_count // VECTOR_WIDTH * VECTOR_WIDTH
        offsets = (block_indices // blocks_per_row).to(tl.int64)[:, None] * column_count + columns
        return offsets, block_mask[:, None] & (columns < column_count), block_indices, block_mask


@triton.jit
def generate_noise(block_indices: tl.tensor, seed: tl.tensor) -> tl.tensor:
    """Return uint32 rounding noise of shape [blocks, 128]."""
    intercept = _hash_bits((block_indices + seed).to(tl.uint32, bitcast=True))
    return intercept[:, None] + _hash_bits(intercept)[:, None] * tl.arange(0, BLOCK).to(tl.uint32)[None, :]


@triton.jit
def read_master(weight_ptr: tl.tensor, remainder_ptr: tl.tensor, tile: tl.tuple) -> tl.tensor:
    """Load the fp32 master weight. The remainder of a zero weight is ignored."""
    offsets, mask, _, _ = tile
    values = tl.load(weight_ptr + offsets, mask, 0.0).to(tl.float32)
    if remainder_ptr is not None:
        low_bits = tl.load(remainder_ptr + offsets, mask, 0).to(tl.int32)
        # One multiplication shifts an 8-bit remainder into position and discards that of a zero.
        multiplier = tl.where(values != 0, 256 if remainder_ptr.dtype.element_ty == tl.int8 else 1, 0)
        values = _view_as_float(_view_as_bits(values) + low_bits * multiplier)
    return values


@triton.jit
def write_master(
    weight_ptr: tl.tensor, remainder_ptr: tl.tensor, tile: tl.tuple, values: tl.tensor, noise: tl.tensor
) -> None:
    """Round the fp32 master weight in `values`, and store it as a weight and a remainder."""
    offsets, mask, _, _ = tile
    if weight_ptr.dtype.element_ty == tl.float32:
        tl.store(weight_ptr + offsets, values, mask)
    elif remainder_ptr is None:
        _store_high_half(weight_ptr + offsets, _add_rounding_noise(values, noise, 16), mask)
    else:
        DROPPED_BIT_COUNT: tl.constexpr = 16 - remainder_ptr.dtype.element_ty.primitive_bitwidth
        master_bits = _add_rounding_noise(values, noise, DROPPED_BIT_COUNT)
        weight_bits = master_bits + 0x8000
        _store_high_half(weight_ptr + offsets, weight_bits, mask)
        low_bits = _extract_byte(master_bits, 1) if DROPPED_BIT_COUNT > 0 else master_bits
        tl.store(remainder_ptr + offsets, low_bits.to(remainder_ptr.dtype.element_ty), mask)


@triton.jit
def read_signed(data_ptr: tl.tensor, metadata_ptr: tl.tensor, tile: tl.tuple, factor: tl.tensor = 1.0) -> tl.tensor:
    """Load a momentum or a gradient as fp32, times `factor`. For E4M3, `factor` is folded into the block scales."""
    offsets, mask, block_indices, block_mask = tile
    if metadata_ptr is None:
        return tl.load(data_ptr + offsets, mask, 0.0).to(tl.float32) * factor
    else:
        scale = tl.load(metadata_ptr + block_indices, block_mask, 0.0).to(tl.float32) * factor
        return _convert_from_e4m3(tl.load(data_ptr + offsets, mask, 0)) * scale[:, None]


@triton.jit
def write_signed(
    data_ptr: tl.tensor, metadata_ptr: tl.tensor, tile: tl.tuple, values: tl.tensor, noise: tl.tensor
) -> None:
    """Store a momentum or a gradient. For E4M3, a `noise` of `None` rounds to nearest, ties to even."""
    offsets, mask, block_indices, block_mask = tile
    if metadata_ptr is None:
        _store_high_precision(data_ptr + offsets, mask, values, noise)
    else:
        scale, inverse_scale = compute_scale(tl.max(get_abs_bits(values), 1), E4M3_MAX_EXPONENT)
        tl.store(data_ptr + offsets, _convert_to_e4m3(values * inverse_scale[:, None], noise), mask)
        tl.store(metadata_ptr + block_indices, scale.to(metadata_ptr.dtype.element_ty), block_mask)


@triton.jit
def read_variance(data_ptr: tl.tensor, metadata_ptr: tl.tensor, tile: tl.tuple) -> tl.tensor:
    """Load a variance as fp32."""
    offsets, mask, block_indices, block_mask = tile
    if metadata_ptr is None:
        return tl.load(data_ptr + offsets, mask, 0.0).to(tl.float32)
    else:
        floor_bits = _view_as_bits(tl.load(metadata_ptr + block_indices, block_mask, 0.0).to(tl.float32))
        return _view_as_float(floor_bits[:, None] + (tl.load(data_ptr + offsets, mask, 0).to(tl.int32) << DROPPED_BITS))


@triton.jit
def write_variance(
    data_ptr: tl.tensor, metadata_ptr: tl.tensor, tile: tl.tuple, values: tl.tensor, noise: tl.tensor
) -> None:
    """Store a variance."""
    offsets, mask, block_indices, block_mask = tile
    if metadata_ptr is None:
        _store_high_precision(data_ptr + offsets, mask, values, noise)
    else:
        levels = _add_rounding_noise(values, noise, DROPPED_BITS) >> DROPPED_BITS
        floor_level = tl.maximum(tl.max(levels, 1) - 255, 0)
        tl.store(data_ptr + offsets, tl.maximum(levels - floor_level[:, None], 0).to(tl.uint8), mask)
        _store_high_half(metadata_ptr + block_indices, floor_level << DROPPED_BITS, block_mask)


@triton.jit
def _convert_from_e4m3(qdata: tl.tensor) -> tl.tensor:
    if cuda_capability_geq(8, 9):
        return qdata.to(tl.float8e4nv, bitcast=True).to(tl.float32)
    else:
        # After sign extension and the shift, the sign is in the top bit. The mask clears its copies below that.
        bits = (qdata.to(tl.int8, bitcast=True).to(tl.int32) << DROPPED_BITS) & -0x78100000
        return _view_as_float(bits) * FROM_E4M3


@triton.jit
def _convert_to_e4m3(scaled: tl.tensor, noise: tl.tensor) -> tl.tensor:
    """Round `scaled` to E4M3 bytes.

    Rounding to nearest uses the GPU's FP8 conversion if it has one. In integer arithmetic, it would take longer than
    the memory accesses.
    """
    if noise is None and cuda_capability_geq(8, 9):
        return convert_to_fp8(scaled, tl.float8e4nv)
    else:
        bits = _view_as_bits(scaled * TO_E4M3)
        if noise is None:
            bits += HALF_ULP_MINUS_ONE + ((bits >> DROPPED_BITS) & 1)
        else:
            bits += _view_as_bits(noise >> (32 - DROPPED_BITS))
        return _extract_byte((bits << (24 - DROPPED_BITS)) | (bits & -0x80000000), 3)


@triton.jit
def _store_high_precision(pointers: tl.tensor, mask: tl.tensor, values: tl.tensor, noise: tl.tensor) -> None:
    """Store `values` as fp32, or round them with `noise` and store them as bf16."""
    if pointers.dtype.element_ty == tl.float32:
        tl.store(pointers, values, mask)
    else:
        _store_high_half(pointers, _add_rounding_noise(values, noise, 16), mask)


@triton.jit
def _store_high_half(pointers: tl.tensor, bits: tl.tensor, mask: tl.tensor) -> None:
    """Store the upper 16 of the fp32 `bits` as bf16."""
    tl.store(pointers, (bits >> 16).to(tl.int16).to(tl.bfloat16, bitcast=True), mask)


@triton.jit
def _add_rounding_noise(values: tl.tensor, noise: tl.tensor, DROPPED_BIT_COUNT: tl.constexpr) -> tl.tensor:
    """Return the bits of `values` plus noise in the last `DROPPED_BIT_COUNT` bits, which the caller must shift out."""
    bits = tl.minimum(_view_as_bits(values), NAN_BITS)
    return bits + _view_as_bits(noise >> (32 - DROPPED_BIT_COUNT)) if DROPPED_BIT_COUNT > 0 else bits


@triton.jit
def _extract_byte(bits: tl.tensor, BYTE_INDEX: tl.constexpr) -> tl.tensor:
    """Return byte `BYTE_INDEX` of each word. Without the assembly, the compiler shifts every word before it gathers."""
    if cuda_capability_geq(8, 9):  # the interpreter cannot run assembly
        return tl.inline_asm_elementwise(GATHER_BYTE_PTX.value[BYTE_INDEX], "=r,r,r,r,r", [bits], tl.uint8, True, 4)
    else:
        return (bits >> 8 * BYTE_INDEX).to(tl.uint8)


@triton.jit
def _hash_bits(bits: tl.tensor) -> tl.tensor:
    bits = (bits ^ (bits >> 16)) * FIRST_HASH_MULTIPLIER
    bits = (bits ^ (bits >> 15)) * SECOND_HASH_MULTIPLIER
    return bits ^ (bits >> 16)


@triton.jit
def _view_as_bits(values: tl.tensor) -> tl.tensor:
    return values.to(tl.int32, bitcast=True)


@triton.jit
def _view_as_float(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.float32, bitcast=True)
