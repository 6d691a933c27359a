"""Sums the reduced gradient shards of micro-batches, for the engines that keep those sums outside autograd."""

import torch
from torch import Tensor

from fp8plan.formats import MAX_BF16_MICRO_BATCHES
from fp8plan.kernels import gradients


class ShardSum:
    """Follows the sum of one shard through one optimizer step. A long bf16 sum gets 8 more bits, to stay unbiased."""

    def __init__(self) -> None:
        self._addend_count = 1
        self._remainder: Tensor | None = None

    def add_shard(self, total: Tensor, shard: Tensor) -> None:
        """Add `shard` to the flat `total`, which holds the sum of all earlier ones."""
        self._addend_count += 1
        if self._addend_count <= MAX_BF16_MICRO_BATCHES or total.dtype != torch.bfloat16 or not len(total):
            total.add_(shard)
            return
        if self._remainder is None:
            self._remainder = torch.zeros_like(total, dtype=torch.int8)
        gradients.accumulate_grad(total, self._remainder, shard)
