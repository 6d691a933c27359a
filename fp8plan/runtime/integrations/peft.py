"""Makes PEFT's merging exact. Its layers are intercepted, because diffusers' `fuse_lora` calls them directly.

Adding an adapter to a bf16 weight and subtracting it again rounds twice, and repeated cycles would move the base. So a
merge keeps the base's values in host memory, and unmerging restores them.
"""

import functools
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from torch import Tensor, nn

from fp8plan.runtime.compat import dtensor
from fp8plan.runtime.parameters import registry
from fp8plan.runtime.parameters.fp8_storage import copy_to_host
from fp8plan.runtime.parameters.master_remainder import compute_checksum
from fp8plan.runtime.parameters.module_state import find_compiled_models, get_runtime


class _UnmergedWeight(NamedTuple):
    """One parameter of a base layer, before any adapter was merged into it."""

    host_values: Tensor
    merged_checksum: int
    """Of the parameter after the merge. It differs if the parameter is then trained or loaded."""


_unmerged_weights: weakref.WeakKeyDictionary[nn.Module, dict[str, _UnmergedWeight]] = weakref.WeakKeyDictionary()
"""By adapter layer and parameter name."""


def intercept_merge_and_unload(merge: Callable[..., Any], tuner: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Store the compiled models that contain the base of `tuner` in bf16 from now on, then call PEFT's `merge`."""
    _disable_fp8_weights(tuner.model)
    return merge(tuner, *args, **kwargs)


def patch_adapter_layers() -> Callable[[], None]:
    """Intercept `merge` and `unmerge` of each of PEFT's layer classes. Return the function that undoes this."""
    from peft.tuners.tuners_utils import BaseTunerLayer

    originals = []
    for layer_class in set(_iter_subclasses(BaseTunerLayer)):
        for name, wrap_method in (("merge", _wrap_merge), ("unmerge", _wrap_unmerge)):
            if name in vars(layer_class):
                originals.append((layer_class, name, vars(layer_class)[name]))
                setattr(layer_class, name, wrap_method(vars(layer_class)[name]))

    def restore_methods() -> None:
        for layer_class, name, method in originals:
            setattr(layer_class, name, method)

    return restore_methods


def _iter_subclasses(base_class: Any) -> Iterator[type]:
    for subclass in base_class.__subclasses__():
        yield subclass
        yield from _iter_subclasses(subclass)


def _wrap_merge(merge: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(merge)
    def merge_adapters(layer: Any, *args: Any, **kwargs: Any) -> Any:
        if layer.merged:
            host_values = _pop_unmerged_values(layer)
        else:
            host_values = {name: copy_to_host(weight) for name, weight in _get_planned_weights(layer).items()}
        result = merge(layer, *args, **kwargs)
        if host_values and layer.merged:
            _unmerged_weights[layer] = {
                name: _UnmergedWeight(host_values[name], compute_checksum(weight))
                for name, weight in _get_planned_weights(layer).items()
                if name in host_values
            }
        return result

    return merge_adapters


def _wrap_unmerge(unmerge: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(unmerge)
    def unmerge_adapters(layer: Any, *args: Any, **kwargs: Any) -> Any:
        host_values = _pop_unmerged_values(layer)
        result = unmerge(layer, *args, **kwargs)
        for name, weight in _get_planned_weights(layer).items():
            if name in host_values and not layer.merged:
                weight.copy_(host_values[name])
        return result

    return unmerge_adapters


def _disable_fp8_weights(module: nn.Module) -> None:
    for model in find_compiled_models([module]):
        get_runtime(model).disable_fp8_weights(model)


def _get_planned_weights(layer: Any) -> dict[str, Tensor]:
    """Return, by name, an alias of this rank's shard of each planned parameter of the base of the adapter `layer`."""
    return {
        name: dtensor.get_local_shard(parameter).data
        for name, parameter in layer.get_base_layer().named_parameters()
        if registry.get_parameter_state(parameter) and parameter.is_floating_point() and not parameter.is_meta
    }


def _pop_unmerged_values(layer: Any) -> dict[str, Tensor]:
    """Remove what was saved for `layer`. Return the values of the parameters that are unchanged since the merge."""
    saved_weights = _unmerged_weights.pop(layer, {})
    return {
        name: saved_weights[name].host_values
        for name, weight in _get_planned_weights(layer).items()
        if name in saved_weights and saved_weights[name].merged_checksum == compute_checksum(weight)
    }
