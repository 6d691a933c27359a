"""Makes ranks choose alike wherever recomputing a block changes the collectives that they run."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
from torch import distributed

from fp8plan.plan.parallel_config import ENGINES
from fp8plan.runtime.compat.checkpoint import count_collectives

if TYPE_CHECKING:
    from fp8plan.runtime.distributed.base import Engine


class RankAgreement:
    """The process groups whose ranks must select the same modes in each forward call.

    A recomputed block gathers its weights again under FSDP and ZeRO-3, and repeats the collectives of tensor
    parallelism. ZeRO-1 and ZeRO-2 fill their buckets in the order in which gradients arrive, which only a reentrant
    checkpoint changes. DDP's buckets are fixed, so its ranks choose alone, and may run unequal numbers of calls.
    """

    def __init__(self, engine: "Engine", is_reentrant: bool) -> None:
        assert engine.plan is not None
        capabilities = ENGINES[engine.plan.engine]
        is_independent = capabilities.uses_all_reduce or (capabilities.keeps_replicas and not is_reentrant)
        is_real = distributed.is_available() and distributed.is_initialized() and distributed.get_backend() != "fake"
        groups = engine.get_process_groups() if is_real and not is_independent else {}
        self._devices = {group: info.device for group, info in groups.items() if group.size() > 1}
        agreeing_rank_count = math.prod(group.size() for group in self._devices)
        self._has_other_ranks = is_real and agreeing_rank_count != distributed.get_world_size()

    def reduce_minimum(self, values: Sequence[int]) -> list[int]:
        """Return the elementwise minimum of `values` over the ranks. This is a collective, and waits for the device."""
        for group, device in self._devices.items():
            tensor = torch.tensor(values, dtype=torch.int32, device=device)
            distributed.all_reduce(tensor, distributed.ReduceOp.MIN, group)
            values = tensor.tolist()
        return list(values)

    def count_foreign_collectives(self) -> int:
        """Return the number of collectives so far that may involve a rank outside this agreement."""
        return count_collectives(self._devices) if self._has_other_ranks else 0
