"""Describes how tensors are sharded over ranks, and where each shard lies in the messages of a collective.

A message holds one rank's shard of every tensor. It is uint8, which every backend supports, and may mix precisions.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fp8plan.formats import BLOCK, Precision, compute_comm_bytes
from fp8plan.kernels.comm_buffer import MessageLayout, Segment

_MAX_PADDING_RATIO = 1.04
"""Messages are padded to one size, which the backend's collectives need, if that costs at most this factor."""
_SHARD_ALIGNMENT = 16
"""In elements, for shards whose size no engine dictates."""


class ShardBounds(NamedTuple):
    """A tensor of `length` elements that begins at `offset` in a buffer of which each rank owns `shard_size`."""

    length: int
    shard_size: int
    offset: int

    def get_slice(self, rank: int) -> slice:
        """Return the elements of the tensor that `rank` owns."""
        start = rank * self.shard_size - self.offset
        return slice(min(max(start, 0), self.length), min(max(start + self.shard_size, 0), self.length))

    def get_owners(self) -> range:
        """Return the ranks that own at least one element."""
        if not self.length:
            return range(0)
        return range(self.offset // self.shard_size, (self.offset + self.length - 1) // self.shard_size + 1)


class ShardSpec(NamedTuple):
    """How one flattened tensor is sharded and sent."""

    name: str
    precision: Precision
    bounds: ShardBounds

    def get_slice(self, rank: int) -> slice:
        """Return the elements that `rank` owns."""
        return self.bounds.get_slice(rank)

    def get_length(self, rank: int) -> int:
        """Return the number of elements that `rank` owns."""
        elements = self.bounds.get_slice(rank)
        return elements.stop - elements.start


def align_length(length: int, alignment: int = _SHARD_ALIGNMENT) -> int:
    """Round `length` up to a multiple of `alignment`."""
    return -(-length // alignment) * alignment


def compute_shard_bounds(length: int, world_size: int, shard_size: int | None = None, offset: int = 0) -> ShardBounds:
    """Return the bounds of a tensor of `length` elements. Without a `shard_size`, it is split about evenly."""
    if shard_size is None:
        shard_size = align_length(-(-length // world_size))
    return ShardBounds(length, shard_size, offset)


def get_default_precision(tensor: Tensor) -> Precision:
    """Return the precision in which to send `tensor` if the plan gives none."""
    return "fp32" if tensor.dtype == torch.float32 else "bf16"


class MessageSet:
    """One message for each rank. `ranges_by_rank` has its segments, whose byte offsets are assigned here."""

    def __init__(self, ranges_by_rank: Sequence[Sequence[Segment]], allows_padding: bool = True) -> None:
        self.ranges_by_rank = ranges_by_rank
        self.precisions = {segment.precision for segments in ranges_by_rank for segment in segments}
        self.sizes = [
            sum(compute_comm_bytes(segment.length, segment.precision) for segment in segments)
            for segments in ranges_by_rank
        ]
        """The bytes of each rank's message."""
        if allows_padding and max(self.sizes) * len(self.sizes) <= _MAX_PADDING_RATIO * sum(self.sizes):
            self.sizes = [max(self.sizes)] * len(self.sizes)
        self.total_size = sum(self.sizes)
        self.has_equal_sizes = len(set(self.sizes)) == 1

    def create_segments(self, ranks: Iterable[int]) -> list[Segment]:
        """Return the segments of the messages for `ranks`, concatenated in that order."""
        segments = []
        message_offset = 0
        for rank in ranks:
            offset = message_offset
            for tensor_index, start, length, precision, _ in self.ranges_by_rank[rank]:
                segments.append(Segment(tensor_index, start, length, precision, offset))
                offset += compute_comm_bytes(length, precision)
            message_offset += self.sizes[rank]
        return segments

    def create_layout(self, ranks: Iterable[int] | None = None) -> MessageLayout:
        """Return the layout that maps the unsharded tensors to the messages for `ranks`, by default all in order."""
        return MessageLayout(self.create_segments(range(len(self.sizes)) if ranks is None else ranks))

    def create_local_layout(self, rank: int, specs: Sequence[ShardSpec]) -> MessageLayout:
        """Return the layout that maps the shards of `rank`, which `specs` describe, to its message."""
        return MessageLayout(
            [
                segment._replace(start=segment.start - specs[segment.tensor_index].get_slice(rank).start)
                for segment in self.create_segments([rank])
            ]
        )


def split_into_chunks(specs: Sequence[ShardSpec], world_size: int, max_bytes: int) -> list[MessageSet]:
    """Return the messages of `specs` in chunks of about `max_bytes` at most.

    Each chunk takes the same fraction of every shard, so it is as balanced over the ranks as the whole. It is cut
    between quantization blocks, so the values do not depend on `max_bytes`.
    """
    total_bytes = sum(compute_comm_bytes(spec.bounds.length, spec.precision) for spec in specs)
    chunk_count = max(-(-total_bytes // max_bytes), 1)
    chunks: list[list[list[Segment]]] = [[[] for _ in range(world_size)] for _ in range(chunk_count)]
    for index, spec in enumerate(specs):
        for rank in spec.bounds.get_owners():
            shard = spec.get_slice(rank)
            step = align_length(-(-(shard.stop - shard.start) // chunk_count), BLOCK)
            for ranges_by_rank, start in zip(chunks, range(shard.start, shard.stop, step), strict=False):
                ranges_by_rank[rank].append(Segment(index, start, min(step, shard.stop - start), spec.precision, 0))
    return [MessageSet(ranges_by_rank) for ranges_by_rank in chunks if any(ranges_by_rank)]
