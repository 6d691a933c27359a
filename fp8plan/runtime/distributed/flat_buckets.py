"""Assigns the gradients of flat buffers to buckets, so that all ranks do an equal part of every reduction.

Under ZeRO-1 and ZeRO-2 each rank owns one contiguous partition of a flat buffer, so the gradients that become ready
together belong to one or two owners. A bucket is therefore split into equal stripes, and each rank sums one stripe:

    bucket 0 (owner 2)    | rank 0 | rank 1 | rank 2 |
    bucket 1 (owner 1)    | rank 0 | rank 1 | rank 2 |    ->    an all-to-all moves each stripe to its owner
    bucket 2 (owner 0)    | rank 0 | rank 1 | rank 2 |

A rank's stripes add up to the size of its partition, and are stored in the same memory. The all-to-all runs once in
each optimizer step, in place, in rounds that each cover the same range of every partition.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor

from fp8plan.formats import BLOCK, Precision
from fp8plan.kernels.comm_buffer import MessageLayout, Segment
from fp8plan.plan import routing
from fp8plan.runtime.distributed.shards import MessageSet, ShardBounds, ShardSpec, align_length
from fp8plan.runtime.distributed.topology import Topology


class FlatMember(NamedTuple):
    """One parameter in a flat buffer."""

    parameter: Tensor
    spec: ShardSpec
    """Its `bounds` are those of the partitions."""
    position: float
    """Its position in the forward pass, in blocks. Gradients are expected in descending order."""


class Piece(NamedTuple):
    """The range of a member that lies in one bucket."""

    member: FlatMember
    start: int
    length: int

    @property
    def flat_offset(self) -> int:
        return self.member.spec.bounds.offset + self.start


@dataclass(eq=False)
class Bucket:
    """The gradients of one reduce-scatter."""

    round_index: int
    reducers: range
    """The ranks that each sum a stripe."""
    pieces: list[Piece] = field(default_factory=list)
    length: int = 0
    specs: list[ShardSpec] = field(default_factory=list)
    """For each piece, how the stripes divide it."""
    local_slices: list[slice] = field(default_factory=list)
    """For each piece, where this rank's part of its sum lies in the gradient buffer."""


class StripeRound(NamedTuple):
    """One all-to-all: the bytes for each rank, and where they lie in the gradient buffer."""

    sent_sizes: list[int]
    sent_layout: MessageLayout
    received_sizes: list[int]
    received_layout: MessageLayout


class FlatLayout:
    """The buckets of one flat buffer, in which each rank owns `partition_size` elements of `members`."""

    def __init__(
        self, members: Sequence[FlatMember], partition_size: int, max_bucket_length: int, topology: Topology
    ) -> None:
        self.partition_size = partition_size
        self._topology = topology
        self.has_stripes = topology.world_size > 2
        """With two ranks, an owner receives from only one peer, and sums its own partition directly."""
        round_count = max(-(-partition_size // routing.MAX_BUCKET_ELEMENTS), 1) if self.has_stripes else 1
        self._round_length = align_length(-(-partition_size // round_count), BLOCK)
        self._reducers_by_owner = self._find_reducers()
        self.buckets = self._create_buckets(members, max_bucket_length)
        self.buffer_length = partition_size
        """The elements of this rank's gradient buffer, which begins with the partition once the rounds have run."""
        self.rounds: list[StripeRound] = []
        offset = 0
        for round_index in range(round_count):
            buckets = [bucket for bucket in self.buckets if bucket.round_index == round_index]
            # The rounds before this one overwrite the buffer up to here, so its stripes must not begin earlier.
            offset = max(offset, round_index * self._round_length)
            for bucket in buckets:
                offset = self._assign_stripes(bucket, offset)
            if self.has_stripes and buckets:
                self.rounds.append(self._plan_round(buckets))
        self.buffer_length = max(self.buffer_length, offset)

    def _find_reducers(self) -> list[range]:
        """Return, for each owner, the ranks that sum its gradients."""
        topology = self._topology
        if not self.has_stripes:
            return [range(rank, rank + 1) for rank in range(topology.world_size)]
        node_ranges = [range(node[0], node[0] + len(node)) for node in topology.nodes]
        # Likewise, each of two nodes receives from only one other, and a stripe there would cross between them twice.
        if len(node_ranges) == 2 and [list(ranks) for ranks in node_ranges] == topology.nodes:
            return [ranks for ranks in node_ranges for _ in ranks]
        return [range(topology.world_size)] * topology.world_size

    def _create_buckets(self, members: Sequence[FlatMember], max_length: int) -> list[Bucket]:
        buckets: list[Bucket] = []
        for member in sorted(members, key=lambda member: (member.position, member.spec.bounds.offset), reverse=True):
            for piece, round_index, reducers in reversed(list(self._split_member(member))):
                bucket = buckets[-1] if buckets else None
                is_compatible = bucket is not None and (bucket.round_index, bucket.reducers) == (round_index, reducers)
                if bucket is None or not is_compatible or bucket.length + piece.length > max_length:
                    bucket = Bucket(round_index, reducers)
                    buckets.append(bucket)
                bucket.pieces.append(piece)
                bucket.length += align_length(piece.length)
        return buckets

    def _split_member(self, member: FlatMember) -> Iterator[tuple[Piece, int, range]]:
        """Yield the longest ranges of `member` with one round and one set of reducers, and those."""
        bounds = member.spec.bounds
        start = stop = 0
        current = None
        while stop < bounds.length:
            owner, index = divmod(bounds.offset + stop, self.partition_size)
            round_index = index // self._round_length
            key = (round_index, self._reducers_by_owner[owner])
            if current is not None and key != current:
                yield Piece(member, start, stop - start), *current
                start = stop
            current = key
            round_end = min((round_index + 1) * self._round_length, self.partition_size)
            stop = min(stop + round_end - index, bounds.length)
        if current is not None:
            yield Piece(member, start, stop - start), *current

    def _assign_stripes(self, bucket: Bucket, buffer_offset: int) -> int:
        """Complete `bucket`, whose local stripe begins at `buffer_offset`. Return the offset after that stripe."""
        rank = self._topology.rank
        stripe_length = align_length(-(-bucket.length // len(bucket.reducers)))
        offset = bucket.reducers.start * stripe_length
        for piece in bucket.pieces:
            spec = piece.member.spec._replace(bounds=ShardBounds(piece.length, stripe_length, offset))
            if self.has_stripes:
                start = buffer_offset + max(offset - rank * stripe_length, 0)
            else:
                start = max(piece.flat_offset - rank * self.partition_size, 0)
            bucket.specs.append(spec)
            bucket.local_slices.append(slice(start, start + spec.get_length(rank)))
            offset += align_length(piece.length)
        return buffer_offset + stripe_length if self.has_stripes and rank in bucket.reducers else buffer_offset

    def _plan_round(self, buckets: Sequence[Bucket]) -> StripeRound:
        rank = self._topology.rank
        sent: list[list[Segment]] = [[] for _ in range(self._topology.world_size)]
        received: list[list[Segment]] = [[] for _ in range(self._topology.world_size)]
        for bucket in buckets:
            for piece, spec, local_slice in zip(bucket.pieces, bucket.specs, bucket.local_slices, strict=True):
                stripe_offset = piece.flat_offset + spec.get_slice(rank).start
                partitions = ShardBounds(spec.get_length(rank), self.partition_size, stripe_offset)
                _add_segments(sent, partitions, local_slice.start, spec.precision)

                owned = ShardBounds(piece.length, self.partition_size, piece.flat_offset).get_slice(rank)
                stripes = ShardBounds(
                    owned.stop - owned.start, spec.bounds.shard_size, spec.bounds.offset + owned.start
                )
                partition_offset = piece.flat_offset + owned.start - rank * self.partition_size
                _add_segments(received, stripes, partition_offset, spec.precision)
        sent_set = MessageSet(sent, allows_padding=False)
        received_set = MessageSet(received, allows_padding=False)
        return StripeRound(sent_set.sizes, sent_set.create_layout(), received_set.sizes, received_set.create_layout())


def _add_segments(
    segments_by_rank: list[list[Segment]], bounds: ShardBounds, buffer_offset: int, precision: Precision
) -> None:
    """Append each rank's part of the range `bounds`, which begins at `buffer_offset` in the gradient buffer."""
    for rank in bounds.get_owners():
        part = bounds.get_slice(rank)
        segments_by_rank[rank].append(Segment(0, buffer_offset + part.start, part.stop - part.start, precision, 0))
