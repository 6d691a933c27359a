"""The Triton kernels of `comm_buffer`, and their launcher."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy
import torch
import triton
import triton.language as tl
from torch import Tensor

from fp8plan import formats
from fp8plan.kernels.block_quantization_triton import BLOCK, read_signed, write_signed
from fp8plan.kernels.comm_buffer import COMM_DTYPES, Segment, TensorSignatures
from fp8plan.kernels.launching import CachedLauncher, DeviceGuard
from fp8plan.kernels.tables_triton import FIRST_PROGRAM, find_table_row, upload_table

_TILE_BLOCKS = 32
_WARP_COUNT = 4

# The columns of the launch table, after `FIRST_PROGRAM`.
RANGE_OFFSET = tl.constexpr(1)  # in bytes from the start of the segment's tensor
LENGTH = tl.constexpr(2)  # in elements
DATA_OFFSET = tl.constexpr(3)  # in bytes from the start of the message
SCALES_OFFSET = tl.constexpr(4)  # in bytes from the start of the message
TENSOR_INDEX = tl.constexpr(5)
TABLE_WIDTH = tl.constexpr(6)


class MessageLauncher:
    """The launch table of `segments`, and launchers for each combination of dtype, precision and alignment.

    The rows are sorted so that the segments of one launch are adjacent. The table has a row for each rank's shard, so
    it stays on the device, and a launch uploads only the addresses of the tensors.
    """

    def __init__(self, segments: Sequence[Segment], signatures: TensorSignatures, device: torch.device) -> None:
        groups = defaultdict(list)
        for segment in segments:
            dtype, misalignment = signatures[segment.tensor_index]
            is_aligned = (misalignment + segment.start * dtype.itemsize) % 16 == 0 and segment.length % 16 == 0
            groups[dtype, segment.precision, is_aligned].append(segment)

        self.device = device
        self.group_args: list[tuple[Any, ...]] = []  # for each group, the `CachedLauncher` arguments after the kernel
        rows: list[list[int]] = []
        for (dtype, precision, is_aligned), members in groups.items():
            first_row = len(rows)
            program_count = 0
            for segment in members:
                range_offset = segment.start * dtype.itemsize
                scales_offset = segment.offset + formats.pad_byte_count(segment.length)
                rows.append(
                    [program_count, range_offset, segment.length, segment.offset, scales_offset, segment.tensor_index]
                )
                program_count += triton.cdiv(segment.length, _TILE_BLOCKS * formats.BLOCK)
            tensor_example = torch.empty(1, dtype=dtype, device=device)
            data_example = torch.empty(1, dtype=COMM_DTYPES[precision], device=device)
            kernel_args = (first_row, len(rows), tensor_example, data_example, is_aligned, _TILE_BLOCKS)
            self.group_args.append((program_count, _WARP_COUNT, *kernel_args))
        self.table = torch.tensor(rows, dtype=torch.int64, device=device)  # a blocking copy, so any stream may read it
        self.pack_launchers = [CachedLauncher(_pack_kernel, *args) for args in self.group_args]
        self.unpack_launchers: dict[tuple[int, int], list[CachedLauncher]] = {}

    def pack_message(self, tensors: Sequence[Tensor], message: Tensor) -> None:
        self._launch_kernels(self.pack_launchers, tensors, message)

    def unpack_messages(self, messages: Tensor, tensors: Sequence[Tensor], factor: float) -> None:
        count_and_stride = (len(messages), messages.stride(0))
        if count_and_stride not in self.unpack_launchers:
            self.unpack_launchers[count_and_stride] = [
                CachedLauncher(_unpack_kernel, *args, *count_and_stride) for args in self.group_args
            ]
        self._launch_kernels(self.unpack_launchers[count_and_stride], tensors, messages, float(factor))

    def _launch_kernels(self, launchers: list[CachedLauncher], tensors: Sequence[Tensor], *args: Any) -> None:
        """Call each launcher with the table, the addresses of `tensors`, and `args`."""
        tensor_addresses = numpy.array([tensor.data_ptr() for tensor in tensors], dtype=numpy.int64)
        with DeviceGuard(self.device) as stream:
            addresses = upload_table(tensor_addresses, self.device)
            for launcher in launchers:
                launcher(stream, self.table, addresses, *args)


@triton.jit(do_not_specialize=["first_row", "end_row"])
def _pack_kernel(
    table_ptr: tl.tensor,  # [segments, TABLE_WIDTH]
    addresses_ptr: tl.tensor,  # [tensors]
    message_ptr: tl.tensor,  # [bytes], output
    first_row: tl.tensor,  # this launch covers the rows `first_row` to `end_row - 1`
    end_row: tl.tensor,
    tensor_example: tl.tensor,  # has the pointer type of the tensors, and is never dereferenced
    data_example: tl.tensor,  # has the pointer type of the data in the message, and is never dereferenced
    IS_ALIGNED: tl.constexpr,  # whether each range's address and length are multiples of 16
    TILE_BLOCKS: tl.constexpr,
) -> None:
    """Convert one tile of one segment to its precision, and store it in the message."""
    range_ptr, tile, data_offset, scales_offset = _locate_segment_tile(
        table_ptr, addresses_ptr, first_row, end_row, tensor_example, IS_ALIGNED, TILE_BLOCKS
    )
    offsets, mask, _, _ = tile
    values = read_signed(range_ptr, None, tile)
    data_ptr = tl.multiple_of((message_ptr + data_offset).to(data_example.dtype), 16)
    if data_ptr.dtype.element_ty == tl.uint8:
        scales_ptr = (message_ptr + scales_offset).to(tl.pointer_type(tl.bfloat16))
        write_signed(data_ptr, scales_ptr, tile, values, None)
    else:
        tl.store(data_ptr + offsets, values.to(data_ptr.dtype.element_ty), mask)


@triton.jit(do_not_specialize=["first_row", "end_row"])
def _unpack_kernel(
    table_ptr: tl.tensor,  # [segments, TABLE_WIDTH]
    addresses_ptr: tl.tensor,  # [tensors]
    message_ptr: tl.tensor,  # [message_count, bytes]
    factor: tl.tensor,
    first_row: tl.tensor,  # `first_row` to `TILE_BLOCKS` are as in `_pack_kernel`
    end_row: tl.tensor,
    tensor_example: tl.tensor,
    data_example: tl.tensor,
    IS_ALIGNED: tl.constexpr,
    TILE_BLOCKS: tl.constexpr,
    message_count: tl.tensor,
    message_stride: tl.tensor,
) -> None:
    """Compute `range = factor * sum(dequantize(message) for message in messages)` for one tile of one segment."""
    range_ptr, tile, data_offset, scales_offset = _locate_segment_tile(
        table_ptr, addresses_ptr, first_row, end_row, tensor_example, IS_ALIGNED, TILE_BLOCKS
    )
    total = tl.zeros((TILE_BLOCKS, BLOCK), tl.float32)
    for _message_index in range(message_count):
        data_ptr = tl.multiple_of((message_ptr + data_offset).to(data_example.dtype), 16)
        if data_ptr.dtype.element_ty == tl.uint8:
            scales_ptr = (message_ptr + scales_offset).to(tl.pointer_type(tl.bfloat16))
            total += read_signed(data_ptr, scales_ptr, tile)
        else:
            total += read_signed(data_ptr, None, tile)
        message_ptr += message_stride
    offsets, mask, _, _ = tile
    tl.store(range_ptr + offsets, (total * factor).to(range_ptr.dtype.element_ty), mask)


@triton.jit
def _locate_segment_tile(
    table_ptr: tl.tensor,
    addresses_ptr: tl.tensor,
    first_row: tl.tensor,
    end_row: tl.tensor,
    tensor_example: tl.tensor,
    IS_ALIGNED: tl.constexpr,
    TILE_BLOCKS: tl.constexpr,
) -> tl.tuple:
    """Return the pointer to this program's range, its tile in the range, and the segment's data and scale offsets.

    The length and the data offset are rounded down to multiples of 16 where they already are such multiples. The
    compiler infers the alignment from that.
    """
    row_ptr = find_table_row(table_ptr, first_row, end_row, TABLE_WIDTH)
    tensor_address = tl.load(addresses_ptr + tl.load(row_ptr + TENSOR_INDEX))
    range_ptr = (tensor_address + tl.load(row_ptr + RANGE_OFFSET)).to(tensor_example.dtype)
    length = tl.load(row_ptr + LENGTH)
    if IS_ALIGNED:
        range_ptr = tl.multiple_of(range_ptr, 16)
        length = length // 16 * 16
    block_indices = (tl.program_id(0) - tl.load(row_ptr + FIRST_PROGRAM)) * TILE_BLOCKS + tl.arange(0, TILE_BLOCKS)
    offsets = block_indices[:, None] * BLOCK + tl.arange(0, BLOCK)[None, :]
    tile = (offsets, offsets < length, block_indices, block_indices * BLOCK < length)
    data_offset = tl.load(row_ptr + DATA_OFFSET) // 16 * 16
    return range_ptr, tile, data_offset, tl.load(row_ptr + SCALES_OFFSET)
