"""Opens models that fp8plan 0.1.0 pickled. Their pickles name modules, classes and fields that no longer exist.

Importing fp8plan registers a placeholder for each such module, which resolves the old names when pickle asks for them.
This module is therefore imported first, and imports torch only inside its functions.
"""

import functools
import pkgutil
import sys
from types import ModuleType, SimpleNamespace
from typing import Any

_RECORD = f"{__name__}:_Record"
_SCALE_SUFFIX = "_fp8_scale"
"""Appended to the name of an FP8 weight, it named the buffer of the weight's row scales."""
_OLD_NAMES: dict[str, dict[str, str]] = {
    "kernels.codes": {"Stored": "fp8plan.kernels.block_quantization:BlockQuantizedTensor"},
    "plan.structure": dict.fromkeys(("Attention", "Param", "Site", "Stage", "Structure", "WideOp"), _RECORD),
    "policy.policy": dict.fromkeys(("PlacedRule", "Policy"), _RECORD),
    "runtime.binding": {"_blank": f"{__name__}:_create_migrating_module"},
    "runtime.blocks": {"compiled": "fp8plan.pickled:compile_forward"},
    "runtime.engines": {},
    "runtime.engines.engine": {"Engine": _RECORD},
    "runtime.engines.routes": {"Traffic": _RECORD},
    "runtime.entries": {
        "root": "fp8plan.pickled:wrap_root_forward",
        "backbone": "fp8plan.pickled:wrap_backbone_forward",
    },
    "runtime.libraries": {},
    "runtime.libraries.averaging": {"_under_autocast": "fp8plan.pickled:wrap_autocast_forward"},
    "runtime.libraries.transformer_engine": {
        "layer_owner": "fp8plan.pickled:wrap_te_layer_forward",
        "_region": _RECORD,
    },
    "runtime.low_bits": {"_on_load": "fp8plan.pickled:load_remainders_hook"},
    "runtime.optimizers": {"Adam": "fp8plan.pickled:Adam", "AdamW": "fp8plan.pickled:AdamW"},
    "runtime.owners": {
        "BoundSite": "fp8plan.runtime.parameters.module_state:MatmulConfig",
        "any_owner": "fp8plan.pickled:wrap_generic_forward",
        "embedding_owner": "fp8plan.pickled:wrap_embedding_forward",
        "in_bf16": "fp8plan.pickled:wrap_bf16_forward",
        "linear_owner": "fp8plan.pickled:wrap_linear_forward",
    },
    "runtime.replay": {"Replays": _RECORD},
    "runtime.upkeep": {"Runtime": _RECORD},
    "runtime.weights": {
        "_export": "fp8plan.pickled:dequantize_weights_hook",
        "_import": _RECORD,
    },
}
"""For each module of 0.1.0 that a pickle can name: what each of its names resolves to."""

_RENAMED_FIELDS = {
    "policy_is_default": "is_default_policy",
    "gave_fp32": "was_fp32",
    "structure": "model_info",
    "was_merged_into": "has_merged_adapters",
    "_shapes": "traced_architecture",
    "places": "source_locations",
    "where": "source_location",
    "sites": "matmuls",
    "is_known_code": "uses_only_library_modules",
    "stages": "activation_stats",
    "obstacle": "unsupported_reason",
    "whole": "is_full_matrix",
    "inner": "produces_mlp_intermediate",
    "after_inner": "consumes_mlp_intermediate",
    "input_is_kept": "is_input_saved",
    "result_is_kept": "is_output_saved",
    "why_fp32": "fp32_reason",
    "shared": "key_elements",
    "kept": "saved_elements",
    "normed": "saved_residual_elements",
    "entry": "saved_input_elements",
    "masks": "mask_elements",
    "scores": "score_rows",
    "moved": "moved_elements",
}
"""The fields of the runtime, the policy and the model analysis."""
_TRANSIENT_RUNTIME_FIELDS = (
    "engine",
    "replays",
    "evaluations",
    "decoding",
    "is_handed_over",
    "region",
    "watcher",
    "_seen",
)


class _Record(SimpleNamespace):
    """Receives the fields of an object whose class no longer exists."""


def register_old_modules() -> None:
    """Make each module of `_OLD_NAMES` importable."""
    for relative_name in _OLD_NAMES:
        module = ModuleType(f"fp8plan.{relative_name}", "A placeholder for opening pickles of fp8plan 0.1.0.")
        vars(module)["__getattr__"] = functools.partial(_resolve_old_name, relative_name)
        vars(module)["__path__"] = []
        sys.modules[module.__name__] = module


def _resolve_old_name(module_name: str, name: str) -> Any:
    if name not in _OLD_NAMES[module_name]:
        raise AttributeError(f"module 'fp8plan.{module_name}' has no attribute {name!r}")
    return pkgutil.resolve_name(_OLD_NAMES[module_name][name])


def _create_migrating_module(base_class: Any, wrappers: tuple[Any, ...]) -> Any:
    """Return an uninitialized wrapped module that migrates itself and its submodules once pickle has filled it."""
    from fp8plan.runtime.modules.subclassing import get_wrapped_class

    return object.__new__(_get_migrating_class(get_wrapped_class(base_class, wrappers)))


@functools.cache
def _get_migrating_class(wrapped_class: Any) -> Any:
    def set_state(module: Any, state: Any) -> None:
        module.__class__ = wrapped_class
        module.__setstate__(state)
        for submodule in module.modules():
            _migrate_module(submodule)

    members = {"__setstate__": set_state, "__module__": wrapped_class.__module__}
    return type(wrapped_class)(wrapped_class.__name__, (wrapped_class,), members)


def _migrate_module(module: Any) -> None:
    """Move the attributes that 0.1.0 attached to `module` into its `ModuleState`."""
    from fp8plan.runtime.parameters.module_state import update_module_state

    attributes = vars(module)
    fields = {}
    if isinstance(attributes.get("_fp8plan"), _Record):
        fields["runtime"] = _migrate_runtime(attributes.pop("_fp8plan"))
    for attribute, field in (
        ("_fp8plan_sites", "matmuls"),
        ("_fp8plan_bare_below", "fast_path_max_tokens"),
        ("_fp8plan_low_bits", "master_remainders"),
        ("_fp8plan_ranges", "flat_ranges"),
    ):
        if attribute in attributes:
            fields[field] = attributes.pop(attribute)
    if "master_remainders" in fields:  # format 2 has no checksums
        remainders = fields["master_remainders"]
        fields["master_remainders"] = {name: remainders[name]._replace(block_metadata=None) for name in remainders}
    if fields:
        update_module_state(module, **fields)
    _migrate_fp8_weights(module)


def _migrate_fp8_weights(module: Any) -> None:
    """Give each parameter of `module` that is FP8 data, with its scales in a buffer, a storage that holds both."""
    from fp8plan.runtime.compat import dtensor
    from fp8plan.runtime.parameters.fp8_storage import Fp8Storage
    from fp8plan.runtime.parameters.fp8_weight import attach_storage

    for buffer_name in [name for name in module._buffers if name.endswith(_SCALE_SUFFIX)]:
        parameter = module._parameters[buffer_name.removesuffix(_SCALE_SUFFIX)]
        scale = dtensor.get_local_shard(module._buffers[buffer_name])
        qdata = dtensor.get_local_shard(parameter).data
        if len(scale) != len(qdata):  # the buffer dates from before the sharding
            scale = dtensor.slice_local_shard(parameter, scale.expand(parameter.shape))[:, :1].clone()
        delattr(module, buffer_name)
        attach_storage(parameter, Fp8Storage(qdata, scale))
    for key, wrapped_hook in list(module._load_state_dict_pre_hooks.items()):
        if getattr(wrapped_hook, "hook", None) is _Record:  # it quantized the loaded weights
            del module._load_state_dict_pre_hooks[key]


def _migrate_runtime(record: _Record) -> Any:
    from fp8plan.runtime.model_runtime import Lifecycle, load_runtime

    for name in _TRANSIENT_RUNTIME_FIELDS:
        delattr(record, name)
    fields = _to_builtin_types(record)
    if fields.pop("is_dormant"):
        lifecycle = Lifecycle.INACTIVE_COPY
    else:
        lifecycle = Lifecycle.AWAITING_INPUTS if fields["plan"] is None else Lifecycle.PLANNED
    return load_runtime(fields | {"lifecycle": lifecycle.value})


def _to_builtin_types(value: Any) -> Any:
    """Return `value` with a dict in place of each record and pydantic model, under the current field names."""
    from pydantic import BaseModel

    if isinstance(value, _Record):
        return {_RENAMED_FIELDS.get(name, name): _to_builtin_types(field) for name, field in vars(value).items()}
    if isinstance(value, BaseModel):
        return {name: _to_builtin_types(field) for name, field in vars(value).items()}
    if type(value) is tuple:
        return tuple(map(_to_builtin_types, value))
    return value
