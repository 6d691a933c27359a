"""Lists and merges the modules of a model's skeleton, under the names that they have without adapters."""

import sys
from collections.abc import Iterator, Set
from typing import Any

from torch import Tensor, nn

from fp8plan.errors import ModelError
from fp8plan.runtime.export.skeleton import GatheringConverter, SkeletonConverter
from fp8plan.runtime.parameters.imported_storage import DROPPED_BIT_COUNT, add_fp8_dither, is_on_fp8_grid


def is_adapter_layer(module: nn.Module) -> bool:
    """Return whether PEFT has put `module` in place of one of the model's modules."""
    if "peft" not in sys.modules:
        return False
    from peft.tuners.tuners_utils import BaseTunerLayer
    from peft.utils.other import AuxiliaryTrainingWrapper

    return isinstance(module, BaseTunerLayer | AuxiliaryTrainingWrapper)


def get_base_module(module: Any) -> nn.Module:
    """Return the module that the adapter layer `module` has replaced, or `module` itself if it is no adapter layer."""
    while is_adapter_layer(module):
        module = module.base_layer if "base_layer" in module._modules else module.original_module
    return module


def iter_source_modules(module: nn.Module, path: str = "") -> Iterator[tuple[str, nn.Module]]:
    """Yield `module` and its descendants with their paths, except for those inside an adapter layer."""
    yield path, module
    if is_adapter_layer(module):
        return
    for name, child in module._modules.items():
        if child is not None:
            yield from iter_source_modules(child, f"{path}.{name}".lstrip("."))


def iter_saved_tensors(path: str, module: nn.Module) -> Iterator[tuple[str, nn.Module, str]]:
    """Yield the key, owning module and attribute name of each tensor that the source `module` at `path` saves."""
    if is_adapter_layer(module):
        for base_path, base_module in iter_source_modules(get_base_module(module), path):
            yield from iter_saved_tensors(base_path, base_module)
        return
    for name, tensor in {**module._parameters, **module._buffers}.items():
        if tensor is not None and name not in module._non_persistent_buffers_set:
            yield f"{path}.{name}".lstrip("."), module, name


def gather_module(path: str, module: nn.Module, source: SkeletonConverter) -> nn.Module | dict[str, Tensor]:
    """Return the tensors of the source `module` by key, or a CPU copy of an adapter layer. This may be a collective."""
    if is_adapter_layer(module):
        return GatheringConverter(source).convert_value(module)
    return {key: source.gather_tensor(getattr(module, name)) for key, _, name in iter_saved_tensors(path, module)}


def extract_merged_tensors(path: str, layer: nn.Module, fp8_keys: Set[str]) -> dict[str, Tensor]:
    """Merge the active adapters of `layer`, a result of `gather_module`, and return its tensors by key.

    Those of `fp8_keys` are rounded to bf16 first, as trained weights are. A base from an FP8 checkpoint may lie on the
    FP8 grid, and rounding to the nearest value would then remove the adapter. Such a weight is dithered instead, which
    makes the rounding stochastic.
    """
    dithered_keys = {key for key, base in _get_tensors(path, layer).items() if key in fp8_keys and is_on_fp8_grid(base)}
    tensors = _get_tensors(path, _merge_adapters(path, layer))
    for key in tensors.keys() & fp8_keys:
        merged = tensors[key]
        tensors[key] = add_fp8_dither(merged, DROPPED_BIT_COUNT) if key in dithered_keys else merged.bfloat16().float()
    return tensors


def _get_tensors(path: str, module: nn.Module) -> dict[str, Tensor]:
    return {
        key: getattr(owner, name).detach()
        for source_path, source in iter_source_modules(module, path)
        for key, owner, name in iter_saved_tensors(source_path, source)
    }


def _merge_adapters(path: str, layer: Any) -> nn.Module:
    while is_adapter_layer(layer):
        try:
            if hasattr(layer, "unload_and_optionally_merge_module"):
                layer = layer.unload_and_optionally_merge_module(merge=True, safe_merge=False, adapter_names=None)
            else:
                if set(layer.active_adapters) - set(layer.merged_adapters):
                    layer.merge()
                layer = layer.base_layer
        except (NotImplementedError, ValueError, RuntimeError) as error:
            raise ModelError(
                f"PEFT cannot merge the adapter of {path}: {error}\n"
                "  Export the base model, and serve the adapter beside it."
            ) from error
    return layer
