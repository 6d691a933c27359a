"""Packs ranges of many tensors into the byte buffer of one collective, and unpacks the sum of such messages.

An FP8 range is stored as E4M3 bytes, followed by one bf16 scale for each block of 128. A block with a non-finite value
gets a NaN scale, so an overflow on one rank reaches every rank that reads the block.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

import torch
from torch import Tensor

from fp8plan.formats import BLOCK, BYTES, Precision, pad_byte_count
from fp8plan.kernels import dispatch
from fp8plan.kernels.block_quantization import BlockQuantizedTensor, read_signed, reshape_from_blocks, write_signed

if TYPE_CHECKING:
    from fp8plan.kernels.comm_buffer_triton import MessageLauncher

COMM_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp8": torch.uint8}

TensorSignatures: TypeAlias = tuple[tuple[torch.dtype, int], ...]
"""For each tensor, its dtype and its address modulo 16."""


class Segment(NamedTuple):
    """A range of one flattened tensor, and its position in a message."""

    tensor_index: int
    """The index in the list of tensors, which must be contiguous, and bf16 or fp32."""
    start: int
    """The index of the range's first element in the tensor."""
    length: int
    """The number of elements."""
    precision: Precision
    """The precision in the message."""
    offset: int
    """The byte offset in the message."""

    def view_in_message(self, message: Tensor) -> BlockQuantizedTensor:
        """Return views of this segment's data and scales in the bytes of `message`."""
        data_bytes = message[self.offset :][: self.length * BYTES[self.precision]]
        values = data_bytes.view(COMM_DTYPES[self.precision])
        if self.precision != "fp8":
            return BlockQuantizedTensor(values)
        block_count = -(-self.length // BLOCK)
        scale_bytes = message[self.offset + pad_byte_count(self.length) :][: block_count * BYTES["bf16"]]
        return BlockQuantizedTensor(values, scale_bytes.view(torch.bfloat16)[None])

    def view_in_tensors(self, tensors: Sequence[Tensor]) -> Tensor:
        """Return a flat view of this segment's range in `tensors`."""
        return tensors[self.tensor_index].view(-1)[self.start : self.start + self.length]


class MessageLayout:
    """The segments of a message that is sent repeatedly. On a GPU, segments with the same formats share a launch."""

    def __init__(self, segments: Sequence[Segment]) -> None:
        self.segments = [segment for segment in segments if segment.length]
        self._launchers: dict[TensorSignatures, MessageLauncher] = {}

    def pack_message(self, tensors: Sequence[Tensor], message: Tensor) -> None:
        """Convert each segment of `tensors` to its precision, and write it into the uint8 `message`."""
        if self.segments and dispatch.uses_triton(message):
            self._get_launcher(tensors).pack_message(tensors, message)
            return
        for segment in self.segments:
            blocks = read_signed(BlockQuantizedTensor(segment.view_in_tensors(tensors)))
            write_signed(segment.view_in_message(message), blocks, noise=None)

    def unpack_messages(self, messages: Tensor, tensors: Sequence[Tensor], factor: float = 1.0) -> None:
        """Write `factor` times the sum of `messages` into the segments of `tensors`.

        Each row of `messages` is one message. They are added in fp32, in row order.
        """
        if self.segments and dispatch.uses_triton(messages):
            self._get_launcher(tensors).unpack_messages(messages, tensors, factor)
            return
        for segment in self.segments:
            total = sum(read_signed(segment.view_in_message(message)) for message in messages)
            assert isinstance(total, Tensor)
            segment.view_in_tensors(tensors).copy_(reshape_from_blocks(total * factor, (segment.length,)))

    def _get_launcher(self, tensors: Sequence[Tensor]) -> "MessageLauncher":
        signatures = tuple([(tensor.dtype, tensor.data_ptr() % 16) for tensor in tensors])
        if signatures not in self._launchers:
            kernels = dispatch.import_triton_module("comm_buffer_triton")
            self._launchers[signatures] = kernels.MessageLauncher(self.segments, signatures, tensors[0].device)
        return self._launchers[signatures]
