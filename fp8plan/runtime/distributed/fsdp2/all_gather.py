"""Routes FSDP2's all-gather, whose messages FSDP2 itself packs and unpacks."""

from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup, Work
from torch.distributed.fsdp._fully_shard._fsdp_collectives import DefaultAllGather

from fp8plan.plan.routing import is_two_hop_gather
from fp8plan.runtime.distributed.all_gather import ByteAllGather, wait_for_works
from fp8plan.runtime.distributed.topology import discover_topology


class RoutedAllGather(DefaultAllGather):
    """Takes two hops if the message `is_quantized` and that saves bytes between nodes, or else FSDP2's own route."""

    def __init__(self, is_quantized: bool) -> None:
        self.is_quantized = is_quantized
        self.routes: dict[tuple[ProcessGroup, int], ByteAllGather | None] = {}

    def __call__(
        self, output_tensor: Tensor, input_tensor: Tensor, group: ProcessGroup, async_op: bool = False
    ) -> Work | None:
        key = (group, input_tensor.nbytes)
        if key not in self.routes:
            self.routes[key] = self._select_route(input_tensor, group)
        route = self.routes[key]
        if route is None:
            return super().__call__(output_tensor, input_tensor, group, async_op)
        # `input_tensor` is this rank's range of `output_tensor`. FSDP2 records an event on the stream after this call.
        wait_for_works(route.start_transfers(output_tensor.view(torch.uint8)))
        return None

    def _select_route(self, input_tensor: Tensor, group: ProcessGroup) -> ByteAllGather | None:
        if not self.is_quantized:
            return None
        topology = discover_topology(group, input_tensor.device)
        if not is_two_hop_gather(topology.world_size, len(topology.nodes)):
            return None
        return ByteAllGather(topology, [input_tensor.nbytes] * topology.world_size, is_quantized=True)


def is_default_all_gather(all_gather: Any) -> bool:
    """Return whether the user has left the `all_gather` of a parameter group to FSDP2."""
    return type(all_gather) in (DefaultAllGather, RoutedAllGather)
