"""Reads the options and the state of the Adam optimizers of bitsandbytes and torchao, without importing either."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fp8plan.errors import OptimizerError
from fp8plan.runtime.compat import dtensor
from fp8plan.runtime.parameters import state_formats
from fp8plan.runtime.parameters.registry import get_parameter_state
from fp8plan.runtime.parameters.state_formats import State

BITSANDBYTES_STEP = "bitsandbytes.optim.optimizer.Optimizer8bit.step"
TORCHAO_ADAM_STEP = "torchao.optim.adam._AdamBase.step"
_BITSANDBYTES_UPDATE = "bitsandbytes.optim.optimizer.Optimizer2State.update_step"
BITSANDBYTES_NESTED_KEY = "__bnb_optimizer_quant_state__"
_BITSANDBYTES_BLOCK_SIZE = 256
_BITSANDBYTES_MOMENT_KEYS = {"exp_avg": ("state1", "qmap1", "absmax1"), "exp_avg_sq": ("state2", "qmap2", "absmax2")}
"""For each of torch's moments: the keys of its data, of the value of each byte, and of each block's scale."""
_BITSANDBYTES_NEUTRAL_OPTIONS = {"max_unorm": 0.0, "skip_zeros": False, "percentile_clipping": 100}
"""The options that change the update, each with the value that turns it off."""
_HYPERPARAMETERS = ("lr", "betas", "eps", "weight_decay")


def get_qualified_name(method: Callable[..., Any]) -> str:
    """Return the module and the name of the function that `method` decorates."""
    function = inspect.unwrap(method)
    return f"{getattr(function, '__module__', '')}.{getattr(function, '__qualname__', '')}"


def is_bitsandbytes_adam(optimizer: Any) -> bool:
    """Return whether the bitsandbytes `optimizer` computes Adam. Its LAMB, Lion and others have the same `step`."""
    return (
        getattr(optimizer, "optimizer_name", None) == "adam"
        and get_qualified_name(optimizer.update_step) == _BITSANDBYTES_UPDATE
    )


def collect_bitsandbytes_overrides(optimizer: Any) -> dict[int, dict[str, Any]]:
    """Return the hyperparameters that `GlobalOptimManager` overrides, by the index of each planned parameter.

    Overrides of the state's format, such as `optim_bits`, are omitted: the plan determines that.
    """
    if not optimizer.initialized:  # as its own first step would, which only a proxy of `optimizer` runs
        optimizer.check_overrides()
        optimizer.initialized = True
    _reject_bitsandbytes_options(optimizer, vars(optimizer.args))
    manager = optimizer.mng
    overrides: dict[int, dict[str, Any]] = {}
    if not manager.index2config and not manager.pid2config:
        return overrides
    first_index = 0
    for group_index, group in enumerate(optimizer.param_groups):
        for index, parameter in enumerate(group["params"]):
            config = manager.index2config.get((group_index, index), {}) | manager.pid2config.get(id(parameter), {})
            if config and get_parameter_state(parameter):
                _reject_bitsandbytes_options(optimizer, config)
                overrides[first_index + index] = {key: config[key] for key in _HYPERPARAMETERS if key in config}
        first_index += len(group["params"])
    return overrides


def _reject_bitsandbytes_options(optimizer: Any, options: dict[str, Any]) -> None:
    for option, neutral_value in _BITSANDBYTES_NEUTRAL_OPTIONS.items():
        if options.get(option, neutral_value) != neutral_value:
            raise OptimizerError(
                f"{type(optimizer).__name__} with {option}={options[option]} is not supported on a compiled model\n"
                f"  Omit `{option}`."
            )


def dequantize_state(state: State, name: str) -> State:
    """Return the `state` of the parameter `name` as torch's Adam stores it, or `state` itself if it needs no change.

    Quantized moments become fp32 on the CPU, so that those of a whole model are never on the GPU at once.
    """
    if BITSANDBYTES_NESTED_KEY in state or "state1" in state or "state2" in state:
        return _dequantize_bitsandbytes_state(state | state.get(BITSANDBYTES_NESTED_KEY, {}), name)
    moments = {}
    for key, value in state.items():
        local_value: Any = dtensor.get_local_shard(value)
        if type(local_value).__module__.startswith("torchao.optim."):
            moments[key] = dtensor.create_dtensor_like(value, local_value.dequantize(torch.float32).cpu())
    return state | moments if moments else state


def _dequantize_bitsandbytes_state(state: State, name: str) -> State:
    native_state = {"step": state["step"]} if "step" in state else {}
    for native_key, keys in _BITSANDBYTES_MOMENT_KEYS.items():
        data_key, table_key, scale_key = keys
        if data_key in state and state[data_key].is_floating_point():
            native_state[native_key] = state[data_key]
            continue
        for key in keys:
            if key not in state:
                state_formats.raise_state_problem(name, f'lacks "{key}" of the blockwise Adam of bitsandbytes')
        native_state[native_key] = _dequantize_bitsandbytes_moment(state, data_key, table_key, scale_key, name)
    return native_state


def _dequantize_bitsandbytes_moment(state: State, data_key: str, table_key: str, scale_key: str, name: str) -> Tensor:
    """Return `table[data] * scale` in fp32, where each scale covers 256 consecutive elements of the flattened data."""
    qdata = state[data_key].cpu()
    scales = state[scale_key].cpu().float()
    padding = -qdata.numel() % _BITSANDBYTES_BLOCK_SIZE
    block_count = (qdata.numel() + padding) // _BITSANDBYTES_BLOCK_SIZE
    if scales.shape != (block_count,):
        problem = f'has an "{scale_key}" of shape {tuple(scales.shape)}, not ({block_count},)'
        state_formats.raise_state_problem(name, problem)
    normalized_values = state[table_key].cpu().float()[qdata.flatten().int()]
    blocks = torch.nn.functional.pad(normalized_values, (0, padding)).view(block_count, _BITSANDBYTES_BLOCK_SIZE)
    # Byte 0 is the most negative value of a momentum, so its zeroed data would not dequantize to zeros.
    if scales.any() and qdata.numel() > 1 and not qdata.any():
        state_formats.raise_state_problem(name, f'has a zeroed "{data_key}"')
    return blocks.mul_(scales[:, None]).flatten()[: qdata.numel()].view(qdata.shape)
