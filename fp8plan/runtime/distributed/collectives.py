"""Quantized all-gather, reduce-scatter and all-reduce. An engine describes its shards with `ShardSpec`s to use them.

Layouts and routes are computed once for each list of specs, so a later call takes the same host time for any number of
ranks. All ranks must pass the same specs in the same order.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor, distributed
from torch.distributed import ProcessGroup

from fp8plan.formats import Precision, compute_comm_bytes
from fp8plan.kernels.comm_buffer import MessageLayout
from fp8plan.plan import routing
from fp8plan.runtime.distributed.all_gather import ByteAllGather, wait_for_works
from fp8plan.runtime.distributed.reduce_scatter import DirectRoute, select_route
from fp8plan.runtime.distributed.shards import MessageSet, ShardSpec, split_into_chunks
from fp8plan.runtime.distributed.topology import Topology, discover_topology

_MAX_CACHED_COLLECTIVES = 1024


class Communicator:
    """Caches the collectives of one model, and records what they send, for `verify`."""

    def __init__(self) -> None:
        self.sent_precisions: dict[str, dict[str, Precision]] = {"gather": {}, "reduce": {}}
        """For each role: the precision in which each tensor was last sent, by its name."""
        self.bytes_sent: Counter[str] = Counter()
        """For each role: the bytes that this rank has sent."""
        self._collectives: dict[Any, QuantizedCollective] = {}

    def record_precisions(self, role: str, specs: Iterable[ShardSpec]) -> None:
        """Record that `specs` are sent under `role`."""
        self.sent_precisions[role].update([(spec.name, spec.precision) for spec in specs])

    def prepare_collective(
        self, role: str, specs: Sequence[ShardSpec], group: ProcessGroup | None, device: torch.device
    ) -> "QuantizedCollective":
        """Return the collective for `specs` on `group`, and record their precisions as sent under `role`.

        Every rank of `group` must call this. Blocks with equal shapes share one collective.
        """
        key = (role, tuple([(spec.precision, spec.bounds) for spec in specs]), group)
        if key not in self._collectives:
            if len(self._collectives) == _MAX_CACHED_COLLECTIVES:
                self._collectives.clear()
            self._collectives[key] = QuantizedCollective(self, role, specs, discover_topology(group, device))
        self.record_precisions(role, specs)
        return self._collectives[key]

    def all_reduce(
        self, specs: Sequence[ShardSpec], tensors: Sequence[Tensor], group: ProcessGroup | None, factor: float
    ) -> None:
        """Replace each of `tensors` with its sum over `group`, times `factor`.

        Every rank also reads its own shard back from the quantized message, so all ranks get bitwise equal results.
        """
        for part in _split_by_size(specs):
            part_specs = specs[part]
            part_tensors = tensors[part]
            collective = self.prepare_collective("reduce", part_specs, group, tensors[0].device)
            local_shards = [
                tensor.view(-1)[spec.get_slice(collective.rank)]
                for tensor, spec in zip(part_tensors, part_specs, strict=True)
            ]
            for chunk in collective.chunks:
                chunk.reduce_messages(chunk.pack_messages(part_tensors), local_shards, factor)
                chunk.start_all_gather(local_shards).unpack_tensors(part_tensors)


def _split_by_size(specs: Sequence[ShardSpec]) -> Iterator[slice]:
    """Yield runs of `specs` that fit one chunk, or single ones. A chunk of the full list would cut every tensor."""
    start = 0
    byte_count = 0
    for index, spec in enumerate(specs):
        size = compute_comm_bytes(spec.bounds.length, spec.precision)
        if byte_count and byte_count + size > routing.MAX_MESSAGE_BYTES:
            yield slice(start, index)
            start = index
            byte_count = 0
        byte_count += size
    yield slice(start, len(specs))


class QuantizedCollective:
    """The reduce-scatter and the all-gather for one list of tensors."""

    def __init__(self, communicator: Communicator, role: str, specs: Sequence[ShardSpec], topology: Topology) -> None:
        self.rank = topology.rank
        self.chunks = [
            _Chunk(communicator, role, specs, topology, message_set)
            for message_set in split_into_chunks(specs, topology.world_size, routing.MAX_MESSAGE_BYTES)
        ]

    def prepare_inputs(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """Return the `inputs` of `reduce_scatter` for the unsharded `tensors`, which the caller may then drop.

        A single chunk is quantized at once, which halves the memory that waits for the link.
        """
        return [self.chunks[0].pack_messages(tensors)] if len(self.chunks) == 1 else list(tensors)

    def reduce_scatter(self, inputs: Sequence[Tensor], local_shards: Sequence[Tensor], factor: float) -> None:
        """Write this rank's shard of the sum of each tensor in `inputs`, times `factor`, to `local_shards`."""
        if len(self.chunks) == 1:
            self.chunks[0].reduce_messages(inputs[0], local_shards, factor)
            return
        for chunk in self.chunks:
            chunk.reduce_messages(chunk.pack_messages(inputs), local_shards, factor)

    def all_gather(self, local_shards: Sequence[Tensor], tensors: Sequence[Tensor]) -> None:
        """Quantize the `local_shards` of all ranks, and dequantize them into the unsharded `tensors`."""
        for chunk in self.chunks:
            chunk.start_all_gather(local_shards).unpack_tensors(tensors)

    def start_all_gather(self, local_shards: Sequence[Tensor]) -> list["AllGatherHandle"]:
        """Quantize `local_shards`, and start to send them to every other rank. Return a handle for each chunk."""
        return [chunk.start_all_gather(local_shards) for chunk in self.chunks]


class _Chunk:
    """The part of a collective that is sent at once."""

    def __init__(
        self,
        communicator: Communicator,
        role: str,
        specs: Sequence[ShardSpec],
        topology: Topology,
        message_set: MessageSet,
    ) -> None:
        self._communicator = communicator
        self._role = role
        self._topology = topology
        self._message_set = message_set
        self._local_layout = message_set.create_local_layout(topology.rank, specs)

    def pack_messages(self, tensors: Sequence[Tensor]) -> Tensor:
        """Quantize this chunk of the unsharded `tensors` into the argument of `reduce_messages`."""
        messages = tensors[0].new_empty(self._message_set.total_size, dtype=torch.uint8)
        self._reduce_layout.pack_message(tensors, messages)
        return messages

    def reduce_messages(self, messages: Tensor, local_shards: Sequence[Tensor], factor: float) -> None:
        received = self._route.exchange_messages(messages)
        self._communicator.bytes_sent[self._role] += self._route.bytes_sent
        self._local_layout.unpack_messages(received, local_shards, factor)

    def start_all_gather(self, local_shards: Sequence[Tensor]) -> "AllGatherHandle":
        all_gather = self._all_gather
        messages = local_shards[0].new_empty(all_gather.buffer_size, dtype=torch.uint8)
        self._local_layout.pack_message(local_shards, messages[all_gather.local_range])
        self._communicator.bytes_sent[self._role] += all_gather.bytes_sent
        return AllGatherHandle(self._gather_layout, messages, all_gather.start_transfers(messages))

    @cached_property
    def _route(self) -> DirectRoute:
        return select_route(self._topology, self._message_set)

    @cached_property
    def _reduce_layout(self) -> MessageLayout:
        return self._message_set.create_layout(self._route.send_order)

    @cached_property
    def _all_gather(self) -> ByteAllGather:
        return ByteAllGather(self._topology, self._message_set.sizes, "fp8" in self._message_set.precisions)

    @cached_property
    def _gather_layout(self) -> MessageLayout:
        return self._message_set.create_layout()


class AllGatherHandle(NamedTuple):
    """An all-gather of one chunk that has been started."""

    layout: MessageLayout
    messages: Tensor
    works: list[distributed.Work]

    def unpack_tensors(self, tensors: Sequence[Tensor]) -> None:
        """Wait for the all-gather, and dequantize its result into the unsharded `tensors`."""
        wait_for_works(self.works)
        self.layout.unpack_messages(self.messages[None], tensors)
