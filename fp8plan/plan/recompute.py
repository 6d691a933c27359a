"""Selects the blocks that keep their activations. The forecast and the runtime share this rule."""

from collections import defaultdict
from collections.abc import Mapping

from fp8plan.plan.model_info import ModelInfo

USABLE_MEMORY_FRACTION = 0.92
"""The part of the memory that kept activations may fill. The rest is a margin for fragmentation and estimate errors."""
IRREVOCABLE_FRACTION = 0.5
"""The part of the room for activations that may go to those that cannot be evicted, as in CUDA graphs."""


def compute_block_flops(model_info: ModelInfo) -> dict[int, float]:
    """Return, by block index, the forward FLOPs of the block's weight matmuls for one token."""
    flops_by_block: dict[int, float] = defaultdict(float)
    for info in model_info.matmuls:
        if info.block is not None:
            flops_by_block[info.block] += 2 * info.in_features * info.out_features * info.calls * info.rows
    return dict(flops_by_block)


def select_retained_blocks(
    bytes_by_block: Mapping[int, float], flops_by_block: Mapping[int, float], budget_bytes: float
) -> set[int]:
    """Return the blocks whose activations fit `budget_bytes`, taking the fewest bytes per saved FLOP first.

    Among equal blocks the last ones are kept: backward frees them before it has allocated most gradients.
    """

    def get_sort_key(block: int) -> tuple[float, int]:
        bytes_per_flop = bytes_by_block[block] / max(flops_by_block.get(block, 0), 1)
        return float(f"{bytes_per_flop:.1e}"), -block  # two digits, so that the allocator's rounding decides nothing

    retained_blocks = set()
    for block in sorted(bytes_by_block, key=get_sort_key):
        if bytes_by_block[block] <= budget_bytes:
            budget_bytes -= bytes_by_block[block]
            retained_blocks.add(block)
    return retained_blocks
