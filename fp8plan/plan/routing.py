"""The rules for routing a collective, which the runtime follows and the forecast counts."""

MAX_MESSAGE_BYTES = 2**28
"""A reduction of more bytes than this is split into chunks that run one after another and reuse their memory."""
MAX_BUCKET_ELEMENTS = 2**27
"""The limit on DeepSpeed's `reduce_bucket_size`."""
DEFAULT_GPUS_PER_NODE = 8
_MAX_TWO_HOP_GATHER_RATIO = 0.8


def is_two_hop_reduction(rank_count: int, node_count: int) -> bool:
    """Return whether a reduction sums inside each node before it sends between nodes."""
    return 1 < node_count < rank_count


def is_two_hop_gather(rank_count: int, node_count: int) -> bool:
    """Return whether an FP8 all-gather sends between nodes first, instead of using the backend's ring.

    A ring also crosses each node boundary only once, and it uses both links at the same time. It sends
    `1 - 1 / rank_count` of the bytes between nodes, and two hops send `1 - 1 / node_count`, which pays on few nodes.
    """
    return node_count > 1 and 1 - 1 / node_count <= _MAX_TWO_HOP_GATHER_RATIO * (1 - 1 / rank_count)
