"""Brings the analysis of a model up to date with changes that need no new trace."""

from dataclasses import replace

from torch import nn

from fp8plan.plan.model_info import ModelInfo
from fp8plan.runtime.modules.apply_plan import resolve_parameter
from fp8plan.runtime.parameters import registry
from fp8plan.trace.wrapping import get_named_modules


def update_trainable(model_info: ModelInfo, model: nn.Module, has_trained: bool, ignores_freezing: bool) -> ModelInfo:
    """Return `model_info` with the current `requires_grad` of each parameter, and whether it has been trained."""
    modules = get_named_modules(model)
    params = []
    for param in model_info.params:
        parameter = registry.get_parameter(*resolve_parameter(modules, param.names[0]))
        was_trained = param.was_trained or (param.trainable and has_trained)
        is_trainable = parameter.requires_grad or (param.trainable and ignores_freezing)
        params.append(replace(param, trainable=is_trainable, was_trained=was_trained))
    return replace(model_info, params=tuple(params))


def include_pending_updates(model_info: ModelInfo, model: nn.Module) -> ModelInfo:
    """Return `model_info` with each frozen parameter that an optimizer still steps marked as trainable."""
    modules = get_named_modules(model)
    params = []
    for param in model_info.params:
        parameter = registry.get_parameter(*resolve_parameter(modules, param.names[0]))
        params.append(replace(param, trainable=param.trainable or registry.has_pending_update(parameter)))
    return replace(model_info, params=tuple(params))


def exclude_head(model_info: ModelInfo) -> ModelInfo:
    """Return `model_info` with its head marked as unsupported, for a model whose `forward` is patched."""
    reason = "another library has replaced the model's `forward`, and may multiply by this weight itself"
    matmuls = [
        replace(matmul, unsupported_reason=reason) if matmul.kind == "head" else matmul for matmul in model_info.matmuls
    ]
    return replace(model_info, matmuls=tuple(matmuls))
