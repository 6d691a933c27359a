"""Replaces the gradient buckets of ZeRO-3, whose layout follows each rank's own order of gradients.

Reductions and all-gathers share a process group, so all ranks must start them in one order. A reduction therefore
starts only where DeepSpeed all-gathers a module for its backward pass, or at the end. It covers whole blocks, with
zeros for the gradients that a rank lacks, so the order of gradients within a block has no effect.
"""

import functools
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, distributed
from torch.distributed import ProcessGroup

from fp8plan.plan import routing
from fp8plan.runtime.distributed.base import get_tensor_plan
from fp8plan.runtime.distributed.collectives import Communicator
from fp8plan.runtime.distributed.deepspeed.clipping import find_flat_view
from fp8plan.runtime.distributed.reduction_stream import ReductionStream
from fp8plan.runtime.distributed.shard_sums import ShardSum
from fp8plan.runtime.distributed.shards import ShardSpec


class Zero3Gradients:
    """Reduces the gradients of DeepSpeed's `optimizer`. `specs` describes each parameter, by its id."""

    def __init__(
        self, optimizer: Any, specs: Mapping[int, ShardSpec], communicator: Communicator, group: ProcessGroup
    ) -> None:
        self._optimizer = optimizer
        self._specs = specs
        self._communicator = communicator
        self._group = group
        self._world_size = distributed.get_world_size(group)
        self._stream = ReductionStream(optimizer.reduce_and_partition_stream)
        self._min_bucket_length = min(optimizer.reduce_bucket_size, routing.MAX_BUCKET_ELEMENTS)
        self._units = _group_into_units([parameter for group in optimizer.fp16_groups for parameter in group])
        self._pending_parameters: dict[int, Any] = {}
        """The parameters of each unit that has a gradient in `_grads`, by their `ds_id`."""
        self._pending_length = 0
        self._grads: dict[int, Tensor] = {}
        """By the `ds_id` of the parameter."""
        self._sums: dict[int, ShardSum] = defaultdict(ShardSum)
        """By the `ds_id` of the parameter."""

    def replace_reduction(self) -> None:
        """Override the methods of the optimizer that fill, reduce and flatten its buckets, and free those."""
        optimizer = self._optimizer
        for bucket in optimizer.ipg_buckets.values():
            bucket.buffer = bucket.buffer.new_empty(0)
        optimizer.reduce_independent_p_g_buckets_and_remove_grads = self._add_gradient
        optimizer.independent_gradient_partition_epilogue = functools.partial(
            self._finish_backward, optimizer.independent_gradient_partition_epilogue
        )
        optimizer.flatten = functools.partial(self._flatten_tensors, optimizer.flatten)
        if self._world_size > 1:
            module_hooks = optimizer.parameter_offload
            module_hooks.pre_sub_module_backward_function = functools.partial(
                self._begin_module_backward, module_hooks.pre_sub_module_backward_function
            )

    @torch.no_grad()
    def _add_gradient(self, parameter: Any) -> None:
        if parameter.grad is None or not getattr(parameter, "ds_grad_is_ready", True):
            return
        grad = parameter.grad.contiguous().view(-1)
        parameter.grad = None
        if self._world_size == 1:
            self._store_shards([parameter], [grad])
            return
        earlier_grad = self._grads.get(parameter.ds_id)
        self._grads[parameter.ds_id] = grad if earlier_grad is None else earlier_grad + grad
        if parameter.ds_id not in self._pending_parameters:
            for member in self._units[parameter.ds_id]:
                self._pending_parameters[member.ds_id] = member
                self._pending_length += member.ds_numel

    def _begin_module_backward(self, original_fn: Callable[[Any], None], module: Any) -> None:
        original_fn(module)  # first, so that the all-gather does not wait for the reduction
        if self._pending_length >= self._min_bucket_length:
            self._reduce_pending_grads()

    def _finish_backward(self, original_fn: Callable[[], None]) -> None:
        self._reduce_pending_grads()
        with self._stream.run_reduction([]):  # it zeroes unused gradients there, which the last step must have read
            original_fn()
        self._stream.wait_for_reduction()

    @torch.no_grad()
    def _reduce_pending_grads(self) -> None:
        if not self._pending_parameters:
            return
        optimizer = self._optimizer
        parameters = [parameter for _, parameter in sorted(self._pending_parameters.items())]
        self._pending_parameters = {}
        self._pending_length = 0
        specs = [self._specs[id(parameter)] for parameter in parameters]
        device = parameters[0].ds_tensor.device
        collective = self._communicator.prepare_collective("reduce", specs, self._group, device)
        inputs = collective.prepare_inputs([self._pop_grad(parameter) for parameter in parameters])
        with self._stream.run_reduction(inputs):
            dtype = optimizer.gradient_accumulation_dtype
            shards = [torch.empty(spec.get_length(collective.rank), dtype=dtype, device=device) for spec in specs]
            collective.reduce_scatter(inputs, shards, optimizer.sequence_parallel_size / self._world_size)
            self._store_shards(parameters, shards)

    def _store_shards(self, parameters: Sequence[Any], shards: Sequence[Tensor]) -> None:
        """Add the reduced `shards` to DeepSpeed's gradient buffer. It writes the first one of a step itself."""
        totals = self._optimizer._DeepSpeedZeroOptimizer_Stage3__param_id_to_grad_partition
        for parameter, shard in zip(parameters, shards, strict=True):
            if parameter.ds_id in self._optimizer._offload_boundary_param_ids:  # it has a sum, even without offloading
                self._sums[parameter.ds_id].add_shard(totals[parameter.ds_id][: len(shard)], shard)
            else:
                self._optimizer.partition_grads([parameter], [shard])
                self._sums.pop(parameter.ds_id, None)

    def _pop_grad(self, parameter: Any) -> Tensor:
        grad = self._grads.pop(parameter.ds_id, None)
        return parameter.ds_tensor.new_zeros(parameter.ds_numel) if grad is None else grad

    def _flatten_tensors(self, original_fn: Callable[[Sequence[Tensor]], Tensor], tensors: Sequence[Tensor]) -> Tensor:
        """Return `original_fn(tensors)`, or a view for the gradient shards of a group, which are flat already."""
        is_gradient_list = any(tensors is grads for grads in self._optimizer.averaged_gradients.values())
        flat_view = find_flat_view(tensors) if is_gradient_list else None
        return original_fn(tensors) if flat_view is None else flat_view


def _group_into_units(parameters: Sequence[Any]) -> dict[int, list[Any]]:
    """Return, by the `ds_id` of each of `parameters`, those that are always reduced with it: its block, or itself."""
    blocks: dict[int, list[Any]] = defaultdict(list)
    units = {}
    for parameter in parameters:
        tensor = get_tensor_plan(parameter)
        block = None if tensor is None or tensor.aliases else tensor.block
        unit = [] if block is None else blocks[block]
        unit.append(parameter)
        units[parameter.ds_id] = unit
    return units
