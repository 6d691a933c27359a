"""All-gathers byte ranges in place, on the route that suits the nodes and the sizes of the ranges."""

from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

from torch import Tensor, distributed

from fp8plan.formats import pad_byte_count
from fp8plan.plan.routing import is_two_hop_gather
from fp8plan.runtime.distributed.topology import Topology

# Newer releases of torch deprecate `all_gather_into_tensor`, and torch 2.11 has no other name for it.
all_gather_single: Callable[..., Any] = getattr(distributed, "all_gather_single", distributed.all_gather_into_tensor)


class _Transfer(NamedTuple):
    """A point-to-point send or receive of the bytes from `start` to `stop`."""

    is_send: bool
    peer: int
    start: int
    stop: int


class ByteAllGather:
    """Fills a uint8 buffer that consists of one range for each rank, of `sizes` bytes. It allocates no memory.

    - On a few nodes, and if `is_quantized`, each range goes to one rank of every other node, which passes it on.
    - Otherwise the backend's ring runs. It needs equal ranges, so neighbors first pass on the differences.
    """

    def __init__(self, topology: Topology, sizes: Sequence[int], is_quantized: bool) -> None:
        self.topology = topology
        self._offsets = list(accumulate(sizes, initial=0))
        self.local_range = slice(self._offsets[topology.rank], self._offsets[topology.rank + 1])
        """The bytes that this rank must have written before `start_transfers`."""
        self.buffer_size = self._offsets[-1]
        """The length of the buffer, which may end in padding."""
        self._ring_size = 0
        """The bytes that each rank contributes to the ring, or 0 if none runs."""
        has_equal_sizes = len(set(sizes)) == 1
        uses_two_hops = is_quantized and is_two_hop_gather(topology.world_size, len(topology.nodes))
        if uses_two_hops or (topology.world_size == 2 and not has_equal_sizes):
            hops = self._plan_relayed_hops()
        elif has_equal_sizes:
            hops = []
            self._ring_size = sizes[0]
        else:
            self._ring_size = pad_byte_count(-(-self.buffer_size // topology.world_size))
            self.buffer_size = self._ring_size * topology.world_size
            hops = [self._plan_equalizing_hop()]
        self._hops = [[transfer for transfer in hop if transfer.start < transfer.stop] for hop in hops]
        self.bytes_sent = self._ring_size * (topology.world_size - 1) + sum(
            transfer.stop - transfer.start for hop in self._hops for transfer in hop if transfer.is_send
        )

    def start_transfers(self, buffer: Tensor) -> list[distributed.Work]:
        """Start to fill `buffer`, and return the operations to wait for."""
        group = self.topology.group
        works: list[distributed.Work] = []
        for hop in filter(None, self._hops):
            wait_for_works(works)
            ops = []
            for is_send, peer, start, stop in hop:
                op: Callable[..., Any] = distributed.isend if is_send else distributed.irecv
                ops.append(distributed.P2POp(op, buffer[start:stop], group=group, group_peer=peer))
            works = distributed.batch_isend_irecv(ops)
        if self._ring_size:
            wait_for_works(works)
            local_bytes = buffer.narrow(0, self.topology.rank * self._ring_size, self._ring_size)
            works = [all_gather_single(buffer, local_bytes, group=group, async_op=True)]
        return works

    def _plan_relayed_hops(self) -> list[list[_Transfer]]:
        """Return the transfers between nodes, and those inside the node."""
        topology = self.topology
        rank = topology.rank
        between_nodes = [self._create_transfer(True, relay, rank) for relay in topology.find_remote_relays()]
        inside_node = []
        for owner, relay in sorted(topology.find_relays(topology.local_ranks).items()):
            if relay != rank:
                inside_node.append(self._create_transfer(False, relay, owner))
                continue
            if owner != rank:
                between_nodes.append(self._create_transfer(False, owner, owner))
            inside_node += [self._create_transfer(True, peer, owner) for peer in topology.local_ranks if peer != rank]
        return [between_nodes, inside_node]

    def _create_transfer(self, is_send: bool, peer: int, owner: int) -> _Transfer:
        return _Transfer(is_send, peer, self._offsets[owner], self._offsets[owner + 1])

    def _plan_equalizing_hop(self) -> list[_Transfer]:
        """Return the transfers after which each rank has its `_ring_size` bytes of the buffer."""
        rank = self.topology.rank
        transfers = []
        for peer in range(self.topology.world_size):
            if peer != rank:
                transfers.append(_Transfer(True, peer, *self._find_overlap(owner=rank, ring_rank=peer)))
                transfers.append(_Transfer(False, peer, *self._find_overlap(owner=peer, ring_rank=rank)))
        return transfers

    def _find_overlap(self, owner: int, ring_rank: int) -> tuple[int, int]:
        start = max(self._offsets[owner], ring_rank * self._ring_size)
        return start, min(self._offsets[owner + 1], (ring_rank + 1) * self._ring_size)


def wait_for_works(works: list[distributed.Work]) -> None:
    """Wait for each of `works`, and empty the list. On a GPU, the current stream waits and the host does not."""
    while works:
        works.pop().wait()
