"""Exports the training state in fp32, for runs and tools that do not use fp8plan."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from fp8plan.errors import OptimizerError
from fp8plan.runtime.compat import dtensor
from fp8plan.runtime.optim import third_party
from fp8plan.runtime.optim.algorithms import is_planned_optimizer, require_algorithm
from fp8plan.runtime.optim.containers import list_leaf_optimizers
from fp8plan.runtime.optim.step import list_parameters
from fp8plan.runtime.parameters import master_remainder, registry, state_formats
from fp8plan.runtime.parameters.module_state import find_compiled_submodules, get_runtime
from fp8plan.runtime.parameters.state_formats import (
    BLOCK_METADATA_KEYS,
    FORMAT_1_CHECKSUM_KEY,
    REMAINDER_KEY,
    ROLES,
    State,
)
from fp8plan.trace.wrapping import WRAPPER_CHILD_NAMES

_PLANNED_STATE_KEYS = {REMAINDER_KEY, FORMAT_1_CHECKSUM_KEY, *ROLES, *BLOCK_METADATA_KEYS.values()}


@torch.no_grad()
def master_state_dict(model: nn.Module, *optimizers: Optimizer) -> dict[str, Tensor]:
    """Return `model.state_dict()` on the CPU, with fp32 weights that include the remainders held by `optimizers`.

    Under FSDP2 or tensor parallelism this is a collective: every rank must call it, and each gets unsharded weights.
    """
    if any(get_runtime(root).engine.is_flat for root in find_compiled_submodules(model)):
        raise OptimizerError(
            "master_state_dict cannot join the flat shards of ZeRO or FSDP1\n"
            "  Under DeepSpeed, its `zero_to_fp32.py` reads them from a checkpoint. Under FSDP1, save `state_dict`."
        )
    optimizers = tuple(leaf for optimizer in optimizers for leaf in list_leaf_optimizers(optimizer))
    state_dict = model.state_dict()
    # Some wrappers remove their child's name from the keys and others do not, so both sides are compared without it.
    keys_by_name = {_strip_wrapper_names(key): key for key in state_dict}
    masters: dict[Tensor, Tensor] = {}  # tied weights stay one tensor
    for path, module in model.named_modules(remove_duplicate=False):
        for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
            key = keys_by_name.get(_strip_wrapper_names(f"{path}.{name}".lstrip(".")))
            if key is None or not parameter.is_floating_point():
                continue
            if parameter not in masters:
                masters[parameter] = gather_master_weight(module, name, state_dict[key], optimizers)
            state_dict[key] = masters[parameter]
    return {key: value.cpu() if isinstance(value, Tensor) else value for key, value in state_dict.items()}


def _strip_wrapper_names(path: str) -> str:
    return ".".join(name for name in path.split(".") if name not in WRAPPER_CHILD_NAMES)


def gather_master_weight(module: nn.Module, name: str, weight: Tensor, optimizers: tuple[Optimizer, ...]) -> Tensor:
    """Return the unsharded fp32 master of the parameter `name` on the CPU. `weight` is its value in `state_dict`."""
    parameter = registry.get_parameter(module, name)
    local_weight = dtensor.get_local_shard(weight)
    remainder = master_remainder.compute_local_remainder(module, name)
    if remainder is None and local_weight.dtype == torch.bfloat16:  # an optimizer has loaded it and not stepped yet
        states = (optimizer.state[parameter] for optimizer in optimizers if parameter in optimizer.state)
        remainder = state_formats.get_role(state_formats.get_local_state(next(states, {}), parameter), "master")
    if remainder is not None:
        remainder = state_formats.move_to_device(remainder, local_weight.device)
    master = dtensor.create_dtensor_like(parameter, state_formats.compute_master_weight(local_weight, remainder))
    if isinstance(master, DTensor):
        master = master.full_tensor()
    return master.cpu()


@torch.no_grad()
def stock_state_dict(optimizer: Optimizer) -> dict[str, Any]:
    """Return `optimizer.state_dict()` on the CPU, as torch would have written it for an fp32 model."""
    leaf_optimizers = list_leaf_optimizers(optimizer)
    if len(leaf_optimizers) > 1:
        raise OptimizerError(
            f"{type(optimizer).__name__} wraps {len(leaf_optimizers)} optimizers, which have no common state_dict\n"
            "  Call fp8plan.stock_state_dict on each of them."
        )
    (optimizer,) = leaf_optimizers
    get_native_keys = require_algorithm(optimizer).get_native_keys if is_planned_optimizer(optimizer) else None
    state_dict = optimizer.state_dict()
    states = state_dict["state"]
    keys = [key for group in state_dict["param_groups"] for key in group["params"]]
    parameters_by_key = dict(zip(keys, list_parameters(optimizer), strict=True))
    for group in state_dict["param_groups"]:
        group.pop(state_formats.FORMAT_KEY, None)
        for key in states.keys() & group["params"]:
            if get_native_keys is None:
                states[key] = _copy_to_cpu(states[key], excluded_keys={REMAINDER_KEY})
                continue
            state = third_party.dequantize_state(states[key], f"parameter {key}")
            states[key] = _to_native_state(state, parameters_by_key[key], get_native_keys(group))
    return state_dict


def _copy_to_cpu(state: State, excluded_keys: set[str]) -> State:
    return {
        key: value.to("cpu", copy=True) if isinstance(value, Tensor) else value
        for key, value in state.items()
        if key not in excluded_keys
    }


def _to_native_state(state: State, parameter: Tensor, native_keys: dict[str, str]) -> State:
    """Return a CPU copy of `state` without the master, and with each moment in fp32 under its key in `native_keys`."""
    native_state = _copy_to_cpu(state, _PLANNED_STATE_KEYS)
    for role, native_key in native_keys.items():
        moment = state_formats.get_role(state_formats.get_local_state(state, parameter), role)
        if moment is not None:
            local_values = state_formats.upcast_moment(role, moment).cpu()
            native_state[native_key] = dtensor.create_dtensor_like(parameter, local_values)
    return native_state
