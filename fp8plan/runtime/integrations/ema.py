"""Keeps the moving averages of torch and diffusers in fp32, where their small increments are not rounded away.

They copy a compiled model's weights, which are bf16, and with a decay of 0.999 would never change. The average of any
other model is not affected.
"""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from fp8plan.runtime.compat.pickle_names import pickle_as
from fp8plan.runtime.modules import subclassing
from fp8plan.runtime.modules.deepcopy import restore_fp32_model
from fp8plan.runtime.parameters import registry, weight_storage
from fp8plan.runtime.parameters.module_state import find_compiled_submodules, get_runtime, set_runtime


def intercept_ema_model_init(
    initialize: Callable[..., None], average: Any, /, parameters: Any, *args: Any, **kwargs: Any
) -> None:
    """Construct diffusers' `EMAModel`, then upcast its shadows of planned, trained `parameters` to fp32."""
    is_module = isinstance(parameters, nn.Module)
    parameter_list = list(parameters.parameters() if is_module else parameters)
    initialize(average, parameters if is_module else parameter_list, *args, **kwargs)
    for index, parameter in enumerate(parameter_list):
        if registry.get_parameter_state(parameter) and parameter.requires_grad:
            average.shadow_params[index] = average.shadow_params[index].float()


def intercept_averaged_model_init(initialize: Callable[..., None], average: Any, /, *args: Any, **kwargs: Any) -> None:
    """Construct an `AveragedModel`, then turn each compiled model in its copy into an ordinary fp32 model."""
    initialize(average, *args, **kwargs)
    for model in find_compiled_submodules(average.module, include_inactive=True):
        was_fp32 = get_runtime(model).was_fp32
        set_runtime(model, None)
        restore_fp32_model(model)
        subclassing.wrap_forward(model, () if was_fp32 else (wrap_autocast_forward,))


def intercept_update_parameters(update: Callable[..., None], average: Any, /, model: Any) -> None:
    """Update an `AveragedModel` from the weights of `model`, dequantized and upcast if it is compiled."""
    if find_compiled_submodules(model, include_inactive=True):
        model = _UpcastModelView(model, average.module)
    update(average, model)


@pickle_as("wrap_autocast_forward")
def wrap_autocast_forward(forward: subclassing.Forward) -> subclassing.Forward:
    """Wrap the `forward` of the fp32 average of a model that took and returned bf16 before it was compiled."""

    def run_autocast_forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        with torch.autocast(next(self.parameters()).device.type, torch.bfloat16):
            return forward(self, *args, **kwargs)

    return run_autocast_forward


class _UpcastModelView:
    """Shows `update_parameters` the parameters and buffers of `model`, in the dtypes of `average`."""

    def __init__(self, model: nn.Module, average: nn.Module) -> None:
        self.model = model
        self.average = average

    def parameters(self) -> Iterator[Tensor]:
        for (name, _), averaged in zip(self.model.named_parameters(), self.average.parameters(), strict=True):
            module_name, _, parameter_name = name.rpartition(".")
            module = self.model.get_submodule(module_name)
            yield weight_storage.get_dequantized_weight(module, parameter_name).to(averaged)

    def buffers(self) -> Iterator[Tensor]:
        return self.model.buffers()
