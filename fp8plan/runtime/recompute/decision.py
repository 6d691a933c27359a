"""Selects the mode of each block from a memory budget. It reads no device and changes nothing."""

from collections.abc import Mapping
from enum import IntEnum
from typing import NamedTuple

from fp8plan.plan.recompute import IRREVOCABLE_FRACTION, select_retained_blocks


class BlockMode(IntEnum):
    """How a checkpointed block runs. A lower value is safer."""

    RECOMPUTE = 0
    CACHE = 1
    """The checkpoint runs, and the activations are kept until a later forward call needs their memory."""
    KEEP = 2
    """The checkpoint is skipped, which costs the host less and allows CUDA graphs."""


class Decision(NamedTuple):
    """The choice for one forward call."""

    reason: str
    modes: Mapping[int, BlockMode] = {}
    """By block index. A block that is missing is recomputed."""
    is_measuring: bool = False
    """Whether the call measures the activations of each block, and then evicts them."""
    needs_memory: bool = False
    """Whether the call may not fit even if all its blocks are recomputed."""
    expected_peak_bytes: float | None = None
    largest_retained_bytes: float = 0
    """The activations of the largest block that is not recomputed."""


class RecomputeSummary(NamedTuple):
    """What the last training call did with the blocks that the script or `memory_limit` checkpoints."""

    retained_blocks: tuple[int, ...]
    recomputed_blocks: tuple[int, ...]
    reason: str

    def __str__(self) -> str:
        block_count = len(self.retained_blocks) + len(self.recomputed_blocks)
        return f"{len(self.recomputed_blocks)} of {block_count} checkpointed blocks were recomputed: {self.reason}"


def select_modes(
    bytes_by_block: Mapping[int, float],
    flops_by_block: Mapping[int, float],
    budget_bytes: float,
    overlapping_call_count: int,
    is_reentrant: bool,
) -> dict[int, BlockMode]:
    """Return the mode of each block whose activations fit `budget_bytes`.

    `overlapping_call_count` is the most forward calls that have waited for their backward at once.
    """
    irrevocable_bytes = IRREVOCABLE_FRACTION * budget_bytes / overlapping_call_count
    if is_reentrant or sum(bytes_by_block.values()) <= irrevocable_bytes:
        return dict.fromkeys(select_retained_blocks(bytes_by_block, flops_by_block, irrevocable_bytes), BlockMode.KEEP)
    return dict.fromkeys(select_retained_blocks(bytes_by_block, flops_by_block, budget_bytes), BlockMode.CACHE)
