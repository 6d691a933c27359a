"""Runs a plan under DDP, whose communication hook all-reduces each bucket of gradients in the planned precisions."""

import contextlib
from typing import Any

import torch
from torch import Tensor, distributed, nn
from torch.distributed import ProcessGroup
from torch.distributed._composable.contract import STATE_KEY
from torch.nn.parallel import DistributedDataParallel

from fp8plan.errors import ModelError
from fp8plan.plan.parallel_config import ParallelConfig
from fp8plan.plan.plan import Plan
from fp8plan.runtime.distributed.base import Engine, ProcessGroupInfo, get_planned_name, iter_named_parameters
from fp8plan.runtime.distributed.ddp_reducer import rebuild_reducer_if_cast
from fp8plan.runtime.distributed.shards import ShardSpec, compute_shard_bounds, get_default_precision
from fp8plan.runtime.distributed.topology import estimate_ranks_per_node


def detect_ddp_engine(model: nn.Module, current: Engine) -> Engine:
    """Return a new engine if `model` is being called by a DDP wrapper that is new to `current`, or else `current`."""
    wrapper = DistributedDataParallel._get_active_ddp_module()
    for state in vars(model).get(STATE_KEY, {}).values():  # `replicate(model)` stores its DDP wrapper here
        wrapper = getattr(state, "_ddp", wrapper)
    if wrapper is None or type(current) not in (Engine, DdpEngine):
        return current
    if isinstance(current, DdpEngine) and current.wrapper is wrapper:
        return current
    if _get_managed_parameter_ids(wrapper).isdisjoint(map(id, model.parameters())):
        return current
    return DdpEngine(wrapper)


def _get_managed_parameter_ids(wrapper: DistributedDataParallel) -> set[int]:
    """Return the ids of the parameters of `wrapper`, without those that it was told to ignore."""
    return set(map(id, wrapper._module_parameters))


class DdpEngine(Engine):
    """The engine for one `DistributedDataParallel` wrapper."""

    def __init__(self, wrapper: Any) -> None:
        super().__init__()
        self.wrapper = wrapper
        self.group: ProcessGroup = wrapper.process_group
        self.device: torch.device = wrapper.device
        self.stream = torch.Stream(self.device, priority=-1) if self.device.type == "cuda" else None
        self.has_comm_hook = False

    def get_parallel_config(self, model: nn.Module) -> ParallelConfig:
        managed_ids = _get_managed_parameter_ids(self.wrapper)
        ignored_params = frozenset(
            name for name, parameter in iter_named_parameters(model) if id(parameter) not in managed_ids
        )
        return ParallelConfig(
            "ddp",
            distributed.get_world_size(self.group),
            ignored_params=ignored_params,
            gpus_per_node=estimate_ranks_per_node(self.group),
        )

    def install_plan(self, model: nn.Module, plan: Plan) -> None:
        super().install_plan(model, plan)
        rebuild_reducer_if_cast(self.wrapper)
        if not self.has_comm_hook and self._needs_comm_hook(plan):
            self._register_comm_hook()

    def get_process_groups(self) -> dict[ProcessGroup, ProcessGroupInfo]:
        return {self.group: ProcessGroupInfo(self.device, list(self.parameter_refs.values()))}

    def _needs_comm_hook(self, plan: Plan) -> bool:
        """Return whether `plan` differs from DDP's own all-reduce, which sends each gradient in its weight's dtype."""
        precisions = self.planned_precisions["reduce"]
        return any(precisions[tensor.name] != tensor.weight for tensor in plan.tensors if tensor.name in precisions)

    def _register_comm_hook(self) -> None:
        if self.wrapper._comm_hooks:
            raise ModelError(
                "this DDP wrapper has a communication hook, which would replace the planned all-reduce\n"
                "  Remove it, or set `reduce: bf16`."
            )
        self.wrapper.register_comm_hook(None, self._reduce_bucket)
        self.has_comm_hook = True

    def _reduce_bucket(self, state: None, bucket: distributed.GradBucket) -> torch.futures.Future[Tensor]:
        """Average `bucket` over the ranks on a side stream, so that the backward pass continues meanwhile.

        The returned future tells DDP which stream to wait for.
        """
        world_size = distributed.get_world_size(self.group)
        parameters = bucket.parameters()
        specs = []
        for parameter in parameters:
            name = get_planned_name(parameter)
            precision = self.planned_precisions["reduce"].get(name) or get_default_precision(parameter)
            specs.append(ShardSpec(name, precision, compute_shard_bounds(parameter.numel(), world_size)))
        buffer = bucket.buffer()
        grads = buffer.split([parameter.numel() for parameter in parameters])

        future: torch.futures.Future[Tensor] = torch.futures.Future(devices=[self.device] if self.stream else None)
        if self.stream:
            self.stream.wait_stream(torch.accelerator.current_stream(self.device))
        with self.stream or contextlib.nullcontext():
            self.communicator.all_reduce(specs, grads, self.group, 1 / world_size)
            future.set_result(buffer)
        return future
