"""Tells the planner which weights hold the bytes of a quantized checkpoint."""

from dataclasses import replace

from torch import nn

from fp8plan.plan.model_info import ModelInfo
from fp8plan.trace.quantized_layers import describe_imported_weight
from fp8plan.trace.wrapping import get_direct_parameters, get_named_modules


def mark_imported_weights(model_info: ModelInfo, model: nn.Module) -> ModelInfo:
    """Return `model_info` with the current `imported` of each parameter. Sharding or unfreezing one changes that."""
    modules = get_named_modules(model)
    params = []
    for param in model_info.params:
        module_name, _, name = param.names[0].rpartition(".")
        module = modules[module_name]
        is_registered = get_direct_parameters(module).get(name) is not None  # FSDP1 hides parameters
        imported = describe_imported_weight(module, name) if is_registered else None
        params.append(param if imported == param.imported else replace(param, imported=imported))
    return replace(model_info, params=tuple(params))
