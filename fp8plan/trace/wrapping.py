"""Reads a model's original structure through the wrappers of FSDP, ZeRO, checkpointing and `torch.compile`."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

WRAPPER_CHILD_NAMES = frozenset(("_checkpoint_wrapped_module", "_fsdp_wrapped_module", "_orig_mod"))
"""The attribute names under which wrapper modules hold the wrapped module."""


def get_original_class(module: nn.Module) -> Any:
    """Return the class of `module` without the dynamic subclasses that fp8plan and FSDP2 add."""
    classes = type(module).__mro__
    original_class = next(
        base_class
        for base_class in classes
        if not hasattr(base_class, "_fp8plan_wrappers") and not hasattr(base_class, "set_reshard_after_backward")
    )
    parametrized_class = next(filter(is_parametrized_class, classes[: classes.index(original_class)]), None)
    return original_class if parametrized_class is None else replace_base_class(parametrized_class, original_class)


def is_parametrized_class(module_class: type) -> bool:
    """Return whether `module_class` is the subclass that `register_parametrization` has given one module."""
    return module_class.__module__ == parametrize.__name__ and "__getstate__" in vars(module_class)


def is_orthogonal_map(module: nn.Module) -> bool:
    """Return whether `module` is the parametrization that `parametrizations.orthogonal` registers."""
    return "orthogonal_map" in vars(module)


def replace_base_class(parametrized_class: type, base_class: type) -> Any:
    """Return a copy of `parametrized_class` that derives from `base_class`. Deep copies share the class itself."""
    return type(parametrized_class)(parametrized_class.__name__, (base_class,), dict(vars(parametrized_class)))


def uses_only_library_modules(model: nn.Module) -> bool:
    """Return whether every module of `model` has a class from `torch.nn` or transformers."""
    return all(
        get_original_class(module).__module__.startswith(("torch.nn.", "transformers.")) for module in model.modules()
    )


def unwrap_module(module: nn.Module) -> nn.Module:
    """Return the module inside any number of wrapper modules, or `module` itself if it is not a wrapper."""
    for name in WRAPPER_CHILD_NAMES:
        child = module._modules.get(name)
        if child is not None:
            return unwrap_module(child)
    return module


def get_named_modules(model: nn.Module) -> dict[str, nn.Module]:
    """Return the unwrapped modules of `model` by their names in a plan. A shared module appears under each name."""
    named_modules = [("", unwrap_module(model))]
    for path, module in named_modules:  # breadth first: the list grows during the loop
        for name, child in module._modules.items():
            if child is not None:
                named_modules.append((f"{path}.{name}".lstrip("."), unwrap_module(child)))
    return dict(named_modules)


def get_direct_parameters(module: nn.Module) -> dict[str, Any]:
    """Return the parameters that `module` itself registers. Under ZeRO-3, a lookup by name would all-gather one."""
    return dict(module._parameters.items())


def get_unsharded_shape(tensor: Tensor) -> torch.Size:
    """Return the full shape of `tensor`, also for a ZeRO-3 parameter, which is empty between its uses."""
    return getattr(tensor, "ds_shape", tensor.shape)
