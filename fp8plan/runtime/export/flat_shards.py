"""Joins one parameter at a time from the flat buffers of FSDP1 or ZeRO."""

from collections import defaultdict
from typing import Any, NamedTuple

import torch
from torch import Tensor, distributed, nn

from fp8plan.runtime.distributed.base import StrongParameterRef
from fp8plan.runtime.distributed.flat_base import get_flat_slices
from fp8plan.runtime.parameters.module_state import get_module_state
from fp8plan.trace.wrapping import get_direct_parameters


class Fsdp1Member(NamedTuple):
    """A parameter in the flat parameter of an FSDP1 unit. Its module holds a shard of it, or nothing."""

    unit: Any
    offset: int
    shape: torch.Size


class _Shard(NamedTuple):
    """The elements of a flattened parameter that this rank owns, from the index `start`."""

    start: int
    values: Tensor


class FlatShardReader:
    """Reads the parameters of a model that `engine`, a `FlatEngine`, has flattened. Nothing is changed."""

    def __init__(self, engine: Any) -> None:
        self._engine = engine
        units = getattr(engine, "units", ())
        self._device = units[-1].compute_device if units else engine.device
        self.fsdp1_members = _list_fsdp1_members(units)
        self._buffer_slices = {
            flat_slice.plan.name: buffer.detach().view(-1)[flat_slice.span]
            for buffer in (() if engine.shards_weights else engine.buffers)
            for flat_slice in get_flat_slices(buffer)
        }
        """Under ZeRO-1 and ZeRO-2, by name in the plan: this rank's part of each trained weight."""

    def gather_weight(self, module: nn.Module, name: str) -> Tensor:
        """Return the unsharded parameter `name` of `module` in fp32 on the CPU. This may be a collective."""
        member = self.fsdp1_members.get(module, {}).get(name)
        if member is not None:
            group = member.unit.process_group if member.unit._handle.uses_sharded_strategy else None
            return self._join_shards(_get_fsdp1_shard(member), member.shape, group)
        parameter = get_direct_parameters(module)[name]
        if hasattr(parameter, "ds_tensor"):
            group = parameter.ds_process_group or distributed.group.WORLD
            start = distributed.get_rank(group) * parameter.ds_tensor.numel()
            shard = _Shard(start, parameter.ds_tensor[: max(parameter.ds_numel - start, 0)])
            return self._join_shards(shard, parameter.ds_shape, group)
        tensor_plan = self._engine.tensor_plans.get(StrongParameterRef(module, name))
        if tensor_plan is None or not tensor_plan.is_replica:
            return parameter.detach().to("cpu", torch.float32, copy=True)
        shard = _Shard(0, torch.empty(0))
        if tensor_plan.name in self._buffer_slices:  # the replica is FP8, and the shards hold the bf16 weight
            shard = _Shard(get_module_state(module).flat_ranges[name].start, self._buffer_slices[tensor_plan.name])
        return self._join_shards(shard, parameter.shape, self._engine.group)

    def _join_shards(self, shard: _Shard, shape: torch.Size, group: Any) -> Tensor:
        """Return the tensor of `shape` that the shards of the ranks in `group` cover.

        The ranks sum the bit patterns, which is exact, since only one of them has each element.
        """
        values = torch.zeros(shape.numel(), device=self._device)
        values[shard.start : shard.start + len(shard.values)] = shard.values
        if group is not None:
            distributed.all_reduce(values.view(torch.int32), group=group)
        return values.view(shape).cpu()


def _list_fsdp1_members(units: Any) -> dict[nn.Module, dict[str, Fsdp1Member]]:
    """Return each parameter of `units` by module and name. A tied one has one member under all its names."""
    members: dict[nn.Module, dict[str, Fsdp1Member]] = defaultdict(dict)
    for unit in units:
        flat_param = unit._handle.flat_param
        infos = zip(flat_param._param_infos, flat_param._shapes, strict=True)
        offset = 0
        for length, is_padding in zip(flat_param._numels_with_padding, flat_param._is_padding_mask, strict=True):
            if not is_padding:
                info, shape = next(infos)
                members[info.module][info.param_name] = Fsdp1Member(unit, offset, shape)
            offset += length
        for info in flat_param._shared_param_infos:
            members[info.module][info.param_name] = members[info.prim_module][info.prim_param_name]
    return members


def _get_fsdp1_shard(member: Fsdp1Member) -> _Shard:
    handle = member.unit._handle
    # After its first call, the root's flat parameter may be unsharded.
    flat_shard = getattr(handle.flat_param, "_local_shard", handle.flat_param).detach()
    shard_offset = member.unit.rank * len(flat_shard) if handle.uses_sharded_strategy else 0
    start = member.offset - shard_offset
    stop = start + member.shape.numel()
    return _Shard(max(-start, 0), flat_shard[max(start, 0) : max(stop, 0)])
