"""Lets an unplanned optimizer step the fp32 masters of weights that must stay bf16, as under FSDP1 and ZeRO.

For the duration of a `step` or `load_state_dict`, the optimizer holds an fp32 copy in place of each such tensor. Its
state is therefore fp32. Afterwards each copy is split into the bf16 weight and a 16-bit remainder again.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from fp8plan.kernels import block_quantization
from fp8plan.kernels.block_quantization import BlockQuantizedTensor
from fp8plan.runtime.compat import dtensor
from fp8plan.runtime.optim.cache import ensure_cache
from fp8plan.runtime.optim.step import list_parameters
from fp8plan.runtime.parameters import master_remainder, registry, state_formats
from fp8plan.runtime.parameters.registry import ParameterRef
from fp8plan.runtime.parameters.state_formats import REMAINDER_KEY


class _Range(NamedTuple):
    """The part of a stepped tensor's local shard that belongs to one parameter."""

    index: Any
    parameter_ref: ParameterRef | None
    """`None` for a parameter outside the compiled model. It has no remainder, and is rounded stochastically."""


def needs_fp32_master(tensor: Tensor) -> bool:
    """Return whether `tensor` is bf16, and its plan gives it a 32-bit master."""
    parameter_state = registry.get_parameter_state(tensor)
    if parameter_state is None or tensor.dtype != torch.bfloat16:
        return False
    return bool(parameter_state.slices) or (parameter_state.plan is not None and parameter_state.plan.master == 32)


@torch.no_grad()
def substitute_masters(optimizer: Optimizer) -> None:
    """Replace each tensor of `optimizer` that `needs_fp32_master` with that master, which has an fp32 gradient."""
    masters = {tensor: _create_master(tensor) for tensor in list_parameters(optimizer) if needs_fp32_master(tensor)}
    for tensor, master in masters.items():
        vars(master).update(vars(tensor))  # some optimizers read attributes that the script has set
        del vars(master)[registry.PARAMETER_STATE_ATTR]
        master.grad = None if tensor.grad is None else tensor.grad.float()
    _replace_tensors(optimizer, masters)
    upcast_state(optimizer, list(masters.values()))
    ensure_cache(optimizer).substituted_tensors |= {master: tensor for tensor, master in masters.items()}


@torch.no_grad()
def restore_weights(optimizer: Optimizer, *, should_store_masters: bool) -> None:
    """Undo `substitute_masters`, with the values of the masters if `should_store_masters`."""
    cache = ensure_cache(optimizer)
    tensors, cache.substituted_tensors = cache.substituted_tensors, {}
    _replace_tensors(optimizer, tensors)
    if should_store_masters:
        for master, tensor in tensors.items():
            store_master(tensor, master)


@contextmanager
def use_masters_for_load(optimizer: Optimizer) -> Iterator[None]:
    """Make `optimizer.load_state_dict` keep the state in fp32, and restore the remainders of `add_saved_remainders`."""
    remainders: dict[Tensor, Tensor] = {}

    def pop_remainders(_: Optimizer, state_dict: Any) -> Any:
        keys = [key for group in state_dict["param_groups"] for key in group["params"]]
        states = {key: dict(state) for key, state in state_dict["state"].items()}
        for key, tensor in zip(keys, tensors, strict=False):
            if REMAINDER_KEY in states.get(key, ()):
                remainders[tensor] = states[key].pop(REMAINDER_KEY)
        return state_dict | {"state": states}

    tensors = list_parameters(optimizer)
    substitute_masters(optimizer)
    try:
        with optimizer.register_load_state_dict_pre_hook(pop_remainders):
            yield
    finally:
        restore_weights(optimizer, should_store_masters=False)
    for tensor, remainder in remainders.items():
        if needs_fp32_master(tensor):
            local_remainder = dtensor.slice_local_shard(tensor, remainder)
            set_remainders(tensor, local_remainder.to(dtensor.get_local_shard(tensor).device, torch.int16))


def add_saved_remainders(optimizer: Optimizer, state_dict: Any) -> None:
    """Add to each state in `state_dict` the remainders of its tensor, in fp32, since FSDP1 gathers only one dtype."""
    keys = [key for group in state_dict["param_groups"] for key in group["params"]]
    for key, tensor in zip(keys, list_parameters(optimizer), strict=True):
        if needs_fp32_master(tensor) and state_dict["state"].get(key):
            weight = dtensor.get_local_shard(tensor).detach()
            low_bits = _compute_local_master(tensor).view(torch.int32) - weight.float().view(torch.int32)
            remainders = dtensor.create_dtensor_like(tensor, low_bits.float())
            state_dict["state"][key] = state_dict["state"][key] | {REMAINDER_KEY: remainders}


def upcast_state(optimizer: Optimizer, parameters: list[Tensor]) -> None:
    """Cast to fp32 the state that `optimizer` created for the fp32 `parameters` while they were bf16."""
    for parameter in parameters:
        state = optimizer.state.get(parameter, {}) if parameter.dtype == torch.float32 else {}
        for key, value in state.items():
            if isinstance(value, Tensor) and value.dtype == torch.bfloat16 and value.shape == parameter.shape:
                state[key] = value.float()


def set_remainders(tensor: Tensor, local_remainder: Tensor) -> None:
    """Give each parameter in `tensor` its range of `local_remainder`, which has the shape of the local shard."""
    for index, parameter_ref in _list_ranges(tensor):
        master_remainder.replace_remainder(parameter_ref, BlockQuantizedTensor(local_remainder[index]))


def store_master(tensor: Tensor, master: Tensor) -> None:
    """Split the fp32 `master` into the bf16 `tensor` and the remainders of its parameters."""
    local_weight = dtensor.get_local_shard(tensor).detach()
    local_master = dtensor.get_local_shard(master).detach()
    for index, parameter_ref in _list_ranges(tensor):
        weight, values = local_weight[index], local_master[index]
        remainder = None if parameter_ref is None else block_quantization.allocate_zeros(weight, torch.int16)
        for rows in block_quantization.iter_row_slices(weight):
            blocks = block_quantization.reshape_to_blocks(values[rows])
            if remainder is None:
                seed = int(blocks.view(torch.int32).sum() % 2**31)  # it differs between steps, and not between replicas
                noise = block_quantization.generate_noise(blocks, seed)
                block_quantization.write_master(weight[rows], None, blocks, noise)
            else:
                block_quantization.write_master(weight[rows], block_quantization.slice_rows(remainder, rows), blocks, 0)
        master_remainder.replace_remainder(parameter_ref, remainder)
    torch.autograd.graph.increment_version(tensor)


def _create_master(tensor: Tensor) -> Tensor:
    return dtensor.create_dtensor_like(tensor, _compute_local_master(tensor)).requires_grad_(tensor.requires_grad)


def _compute_local_master(tensor: Tensor) -> Tensor:
    local_weight = dtensor.get_local_shard(tensor).detach()
    master = local_weight.float()
    for index, parameter_ref in _list_ranges(tensor):
        remainder = master_remainder.find_remainder(parameter_ref)
        if remainder is not None:
            remainder = state_formats.move_to_device(remainder, local_weight.device)
            master[index] = state_formats.compute_master_weight(local_weight[index], remainder)
    return master


def _list_ranges(tensor: Tensor) -> list[_Range]:
    parameter_state = registry.get_parameter_state(tensor)
    assert parameter_state is not None
    if parameter_state.slices is None:
        return [_Range(..., parameter_state.parameter_ref)]
    return [_Range(flat_slice.span, flat_slice.parameter_ref) for flat_slice in parameter_state.slices]


def _replace_tensors(optimizer: Optimizer, replacements: Mapping[Tensor, Tensor]) -> None:
    """Replace the keys of `replacements` with its values in the groups and the state of `optimizer`, in place."""
    if not replacements:
        return
    for group in optimizer.param_groups:
        group["params"][:] = [replacements.get(tensor, tensor) for tensor in group["params"]]
    for old, new in replacements.items():
        if old in optimizer.state:
            optimizer.state[new] = optimizer.state.pop(old)
