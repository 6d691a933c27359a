"""The routes of a reduce-scatter. Each turns the messages of all ranks into the sum of this rank's shards."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, distributed

from fp8plan.kernels.comm_buffer import COMM_DTYPES, MessageLayout
from fp8plan.plan.routing import is_two_hop_reduction
from fp8plan.runtime.distributed.all_gather import all_gather_single
from fp8plan.runtime.distributed.shards import MessageSet, align_length
from fp8plan.runtime.distributed.topology import Topology

# As with `all_gather_single`, torch 2.11 has only the older name.
_reduce_scatter_single: Callable[..., Any] = getattr(
    distributed, "reduce_scatter_single", distributed.reduce_scatter_tensor
)


class DirectRoute:
    """One all-to-all, which quantizes each gradient once. It suits one node, or nodes with one rank each."""

    def __init__(self, topology: Topology, message_set: MessageSet) -> None:
        self.topology = topology
        self.message_set = message_set
        self.local_size = message_set.sizes[topology.rank]
        self.bytes_sent = message_set.total_size - self.local_size
        self.send_order: Sequence[int] = range(topology.world_size)
        """The ranks in the order of their messages in the argument of `exchange_messages`."""
        self._received_sizes = [self.local_size] * topology.world_size

    def exchange_messages(self, messages: Tensor) -> Tensor:
        """Send `messages`, and return a matrix whose rows are messages that add up to this rank's shards."""
        rank = self.topology.rank
        group = self.topology.group
        received = messages.new_empty(self.topology.world_size, self.local_size)
        if len(received) == 2 and self.message_set.has_equal_sizes:
            # Two ranks swap one message each. NCCL's ring all-gather does that 1.5x as fast as its send and receive.
            all_gather_single(received.view(-1), messages.view(2, -1)[1 - rank], group=group)
            received[rank] = messages.view(2, -1)[rank]
        else:
            distributed.all_to_all_single(
                received.view(-1), messages, self._received_sizes, self.message_set.sizes, group=group
            )
        return received


class RingRoute(DirectRoute):
    """The backend's own reduce-scatter, for unquantized messages between nodes. It uses both links at the same time."""

    def exchange_messages(self, messages: Tensor) -> Tensor:
        (precision,) = self.message_set.precisions
        dtype = COMM_DTYPES[precision]
        total = messages.new_empty(self.local_size)
        _reduce_scatter_single(total.view(dtype), messages.view(dtype), group=self.topology.group)
        return total[None]


class TwoHopRoute(DirectRoute):
    """Sums the messages of a node in fp32 on a relay rank, which sends each element between nodes once.

    Both hops are all-to-alls of the whole group in which most sizes are zero, so no process group is created.
    """

    def __init__(self, topology: Topology, message_set: MessageSet) -> None:
        super().__init__(topology, message_set)
        rank = topology.rank
        sizes = message_set.sizes
        relays = topology.find_relays(topology.local_ranks)
        self.send_order = sorted(relays, key=lambda owner: (relays[owner], owner))
        relayed_owners = [owner for owner in self.send_order if relays[owner] == rank]
        self._relayed_size = sum(sizes[owner] for owner in relayed_owners)

        self._intra_node_sent_sizes = [0] * topology.world_size
        for owner, relay in relays.items():
            self._intra_node_sent_sizes[relay] += sizes[owner]
        self._intra_node_received_sizes = self._create_sizes(dict.fromkeys(topology.local_ranks, self._relayed_size))
        self._inter_node_sent_sizes = self._create_sizes({owner: sizes[owner] for owner in relayed_owners})
        sources = [rank, *topology.find_remote_relays()]
        self._inter_node_received_sizes = self._create_sizes(dict.fromkeys(sources, self.local_size))

        segments = []
        self._sum_length = 0
        for segment in message_set.create_segments(relayed_owners):
            segments.append(segment._replace(tensor_index=0, start=self._sum_length))
            self._sum_length += align_length(segment.length)
        self._sum_layout = MessageLayout(segments)
        """Maps one fp32 tensor to the messages that this rank relays."""

    def exchange_messages(self, messages: Tensor) -> Tensor:
        node_sums = self._sum_inside_node(messages)
        received = messages.new_empty(len(self.topology.nodes), self.local_size)
        distributed.all_to_all_single(
            received.view(-1),
            node_sums,
            self._inter_node_received_sizes,
            self._inter_node_sent_sizes,
            group=self.topology.group,
        )
        return received

    def _sum_inside_node(self, messages: Tensor) -> Tensor:
        """Return the messages that this rank relays, summed over its node and quantized again."""
        received = messages.new_empty(len(self.topology.local_ranks), self._relayed_size)
        distributed.all_to_all_single(
            received.view(-1),
            messages,
            self._intra_node_received_sizes,
            self._intra_node_sent_sizes,
            group=self.topology.group,
        )
        if len(received) == 1:
            return received[0]
        sums = messages.new_empty(self._sum_length, dtype=torch.float32)
        self._sum_layout.unpack_messages(received, [sums])
        self._sum_layout.pack_message([sums], received[0])
        return received[0]

    def _create_sizes(self, size_by_rank: dict[int, int]) -> list[int]:
        return [size_by_rank.get(rank, 0) for rank in range(self.topology.world_size)]


def select_route(topology: Topology, message_set: MessageSet) -> DirectRoute:
    """Return the route for `message_set`. The choice depends only on what all ranks know."""
    if not is_two_hop_reduction(topology.world_size, len(topology.nodes)):
        return DirectRoute(topology, message_set)
    if message_set.has_equal_sizes and message_set.precisions in ({"bf16"}, {"fp32"}):
        return RingRoute(topology, message_set)
    return TwoHopRoute(topology, message_set)
