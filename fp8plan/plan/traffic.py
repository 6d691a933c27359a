"""Counts the bytes and the time of one collective on each GPU's two links: inside its node, and between nodes.

A ring is assumed to run once through each GPU's network adapter, as NCCL's does, so all adapters carry equal parts.
"""

from dataclasses import dataclass
from typing import NamedTuple

from fp8plan.plan import routing
from fp8plan.plan.parallel_config import ParallelConfig

_LINK_EFFICIENCY = 0.8
"""The fraction of a link's data-sheet bandwidth that a collective achieves."""


class LinkSpeeds(NamedTuple):
    """In GB/s for each GPU and each direction."""

    intra_node: float
    inter_node: float

    def compute_seconds(self, intra_node_bytes: float, inter_node_bytes: float) -> tuple[float, float]:
        """Return how long each of the two links takes for its bytes."""
        bytes_per_gb = 1e9 * _LINK_EFFICIENCY
        return intra_node_bytes / self.intra_node / bytes_per_gb, inter_node_bytes / self.inter_node / bytes_per_gb


@dataclass(frozen=True)
class Cost:
    """What one GPU sends, and how long that takes. Collectives run one after another, so their costs add up."""

    intra_node_bytes: float = 0
    inter_node_bytes: float = 0
    seconds: float = 0

    def __add__(self, other: "Cost") -> "Cost":
        return Cost(
            self.intra_node_bytes + other.intra_node_bytes,
            self.inter_node_bytes + other.inter_node_bytes,
            self.seconds + other.seconds,
        )

    def __mul__(self, count: int) -> "Cost":
        return Cost(self.intra_node_bytes * count, self.inter_node_bytes * count, self.seconds * count)


class RankGroup:
    """A process group of `size` ranks, of which up to `max_node_size` share a node.

    The `byte_count` of each method is that of the unsharded tensors.
    """

    def __init__(self, size: int, max_node_size: int, speeds: LinkSpeeds) -> None:
        self.size = size
        self.node_size = min(max_node_size, size)
        self.node_count = -(-size // self.node_size)
        self._speeds = speeds

    def estimate_ring(self, byte_count: float) -> Cost:
        """Estimate the backend's own reduce-scatter or all-gather."""
        sent_bytes = byte_count * (1 - 1 / self.size)
        inter_node_bytes = sent_bytes / self.node_size if self.node_count > 1 else 0
        return self._create_cost(sent_bytes - inter_node_bytes, inter_node_bytes)

    def estimate_reduce_scatter(self, byte_count: float, is_quantized: bool) -> Cost:
        if is_quantized and routing.is_two_hop_reduction(self.size, self.node_count):
            return self._estimate_two_hops(byte_count)
        return self.estimate_ring(byte_count)  # on one link, an all-to-all sends as much

    def estimate_all_gather(self, byte_count: float, is_quantized: bool) -> Cost:
        if is_quantized and routing.is_two_hop_gather(self.size, self.node_count):
            return self._estimate_two_hops(byte_count)
        return self.estimate_ring(byte_count)

    def estimate_all_reduce(self, byte_count: float, is_quantized: bool) -> Cost:
        reduce_scatter = self.estimate_reduce_scatter(byte_count, is_quantized)
        return reduce_scatter + self.estimate_all_gather(byte_count, is_quantized)

    def estimate_stripe_exchange(self, byte_count: float) -> Cost:
        """Estimate the all-to-all that moves the summed stripes of ZeRO-1 and ZeRO-2 to their owners."""
        if self.size <= 2:
            return Cost()
        peer_count = self.node_size if self.node_count == 2 else self.size
        bytes_per_peer = byte_count / self.size / peer_count
        return self._create_cost(bytes_per_peer * (self.node_size - 1), bytes_per_peer * (peer_count - self.node_size))

    def estimate_equalizing_hop(self, excess_bytes: float, byte_count: float) -> Cost:
        """Estimate the hop before a ring all-gather in which some ranks own `excess_bytes` more than the others."""
        if self.size == 2 or routing.is_two_hop_gather(self.size, self.node_count):
            return Cost()
        sent_bytes = min(excess_bytes, byte_count / self.size)
        return self._create_cost(0, sent_bytes) if self.node_count > 1 else self._create_cost(sent_bytes, 0)

    def _estimate_two_hops(self, byte_count: float) -> Cost:
        intra_node_hop = self._create_cost(byte_count * (1 - 1 / self.node_size), 0)
        return intra_node_hop + self._create_cost(0, byte_count / self.node_size * (1 - 1 / self.node_count))

    def _create_cost(self, intra_node_bytes: float, inter_node_bytes: float) -> Cost:
        """Return the cost of one call, in which both links work at the same time."""
        seconds = max(self._speeds.compute_seconds(intra_node_bytes, inter_node_bytes))
        return Cost(intra_node_bytes, inter_node_bytes, seconds)


def create_rank_groups(parallel_config: ParallelConfig, speeds: LinkSpeeds) -> tuple[RankGroup, RankGroup]:
    """Return the group that shards the parameters, and the one that replicates each shard."""
    shard_group = RankGroup(parallel_config.shards, parallel_config.gpus_per_node, speeds)
    replicas_per_node = max(parallel_config.gpus_per_node // parallel_config.shards, 1)
    return shard_group, RankGroup(parallel_config.replicas, replicas_per_node, speeds)
