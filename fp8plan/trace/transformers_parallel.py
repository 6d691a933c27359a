"""Reads through the tensor and expert parallelism of transformers, which `DistributedConfig` selects.

transformers replaces the `forward` of each parallel module, on the instance, with a closure:

    def tp_forward(*args, **kwargs):
        ... redistribute the inputs ...
        output = original_forward(*args, **kwargs)
        ... redistribute the output ...

This module holds every private name of that mechanism.
"""

from collections.abc import Callable
from types import CellType, FunctionType, MethodType
from typing import Any

from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

_TRANSFORMERS_MODULE = "transformers.distributed.tensor_parallel"


def _find_closure_cell(function: object, variable_name: str) -> CellType | None:
    """Return the cell of `variable_name` if `function` is a closure of transformers' tensor parallelism with one."""
    if not isinstance(function, FunctionType) or function.__module__ != _TRANSFORMERS_MODULE:
        return None
    return dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)).get(variable_name)


def _find_inner_forward_cell(module: nn.Module) -> CellType | None:
    """Return the cell through which the parallel `forward` of `module` calls a method of `module`, if there is one."""
    cell = _find_closure_cell(vars(module).get("forward"), "original_forward")
    if cell is None or getattr(cell.cell_contents, "__self__", None) is not module:
        return None
    is_class_method = any(vars(base).get("forward") is cell.cell_contents.__func__ for base in type(module).__mro__)
    return cell if is_class_method else None


def has_parallel_forward(module: nn.Module) -> bool:
    """Return whether transformers' parallelism, and nothing else, has replaced the `forward` of `module`."""
    return _find_inner_forward_cell(module) is not None


def set_module_class(module: nn.Module, module_class: Any) -> None:
    """Assign `module.__class__`, and make a parallel `forward` call the `forward` of `module_class`."""
    cell = _find_inner_forward_cell(module)
    module.__class__ = module_class
    if cell is not None:
        cell.cell_contents = MethodType(module_class.forward, module)


def get_unsharded_attributes(module: nn.Module) -> dict[str, Any]:
    """Return the attributes of `module` that expert parallelism has changed, with their original values."""
    if "num_experts" not in vars(module):
        return {}
    for parameter in module.parameters(recurse=False):
        if not isinstance(parameter, DTensor) or parameter.ndim != 3 or not parameter.placements[-1].is_shard(0):
            continue
        if len(parameter) == vars(module)["num_experts"] * parameter.device_mesh.shape[-1]:
            return {"num_experts": len(parameter)}
    return {}


def remove_grad_all_reduce_hook(module: nn.Module) -> DeviceMesh | None:
    """Remove the backward hook of the style `replicated_with_grad_allreduce`, and return its mesh if there was one."""
    hooks: dict[int, Callable[..., Any]] = module._backward_hooks
    for handle_id, hook in hooks.items():
        cell = _find_closure_cell(hook, "mesh")
        if cell is not None and hook.__name__ == "_all_reduce_grads":
            del hooks[handle_id]
            return cell.cell_contents
    return None


def list_sharded_parameters(model: Any) -> list[nn.Parameter]:
    """Return the parameters that the `tp_plan` of `model`, or of the model below its PEFT adapters, would shard."""
    from transformers.distributed import tensor_parallel

    pretrained_model = model.get_base_model() if hasattr(model, "get_base_model") else model
    parameters = []
    for name, parameter in pretrained_model.named_parameters(remove_duplicate=False):
        style_name = tensor_parallel._get_parameter_tp_plan(name.replace(".base_layer.", "."), model.tp_plan) or ""
        is_replicated_bias = "rowwise" in style_name and parameter.ndim == 1
        if not is_replicated_bias and any(kind in style_name for kind in ("colwise", "rowwise")):
            parameters.append(parameter)
    return parameters
