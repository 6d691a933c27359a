"""Decides from shapes alone which keys a checkpoint has, and which of its weights are FP8.

A key is a tensor's name in the model. A checkpoint key is its name on disk, which transformers may derive by
renaming it, or by splitting stacked experts into one matrix for each expert and projection.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from fp8plan.errors import ModelError
from fp8plan.plan.plan import MatmulPlan, Plan
from fp8plan.runtime.export.checkpoint_formats import CheckpointFormat
from fp8plan.runtime.export.source_modules import (
    is_adapter_layer,
    iter_saved_tensors,
    iter_source_modules,
)
from fp8plan.runtime.modules.apply_plan import resolve_parameter
from fp8plan.trace.wrapping import get_named_modules

_FUSED_PROJECTIONS = (
    ("q_proj", "k_proj", "v_proj", "b_proj", "g_proj"),
    ("query", "key", "value"),
    ("wq", "wk", "wv"),
    ("q_a_proj", "kv_a_proj_with_mqa"),
    ("gate_proj", "up_proj", "dense_h_to_4h"),
    ("w1", "w3"),
    ("c_fc_0", "c_fc_1"),
    ("in_proj_qkv", "in_proj_z"),
    ("in_proj_b", "in_proj_a"),
)
"""The sibling modules that vLLM concatenates into one weight, which must have one precision."""
_EXPERT_KEY = re.compile(r"(.*\.experts)\.\d+\.\w+\.weight")
_VLLM_EXPERT_NAMES = ("0.gate_proj", "0.up_proj", "0.down_proj")
"""vLLM looks up the scheme of a layer's experts under these names, whatever the checkpoint calls them."""

_TensorRef = tuple[nn.Module, str]


@dataclass(frozen=True)
class Layout:
    """The contents of a checkpoint."""

    checkpoint_shapes: dict[str, torch.Size]
    """By checkpoint key, without the scales."""
    omitted_keys: set[str]
    """The keys that are not saved, such as that of a tied head."""
    is_untied: bool
    """Whether weights that the config ties have different values, as with an adapter on the embedding."""
    fp8_keys: set[str]
    fp8_checkpoint_keys: set[str]
    unadapted_weights: dict[str, Tensor]
    """By checkpoint key, each FP8 weight that is one parameter of the skeleton, with no adapter on it."""
    bf16_checkpoint_keys: set[str]
    """The unquantized parameters. Buffers, and parameters that the model needs in fp32, keep their dtype."""
    bf16_reasons: dict[str, str]
    """By key, why a weight stays in bf16 although the plan runs its forward GEMM in FP8."""
    quantization_config: dict[str, Any]


def convert_to_checkpoint_keys(model: Any, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Return `tensors` as `save_pretrained` would store them. A tensor that is only renamed keeps its identity."""
    from transformers.core_model_loading import revert_weight_conversion

    return revert_weight_conversion(model, tensors)


def create_layout(model: Any, plan_root: nn.Module, plan: Plan, checkpoint_format: CheckpointFormat) -> Layout:
    """Return the layout for `model`, the skeleton of a `PreTrainedModel`. The names in `plan` start at `plan_root`."""
    refs: dict[str, _TensorRef] = {}
    adapted_keys = set()
    for path, module in iter_source_modules(model):
        for key, owner, name in iter_saved_tensors(path, module):
            refs[key] = (owner, name)
            if is_adapter_layer(module):
                adapted_keys.add(key)
    tied_keys, is_untied = _find_tied_keys(model, refs, adapted_keys)
    omitted_keys = tied_keys | set(model._keys_to_ignore_on_save or ())
    meta_tensors = {key: torch.empty(getattr(*ref).shape, device="meta") for key, ref in refs.items()}
    checkpoint_tensors = convert_to_checkpoint_keys(
        model, {key: tensor for key, tensor in meta_tensors.items() if key not in omitted_keys}
    )
    renamed_keys = {id(tensor): checkpoint_key for checkpoint_key, tensor in checkpoint_tensors.items()}

    plan_modules = get_named_modules(plan_root)
    matmuls_by_ref = defaultdict(list)
    for matmul in plan.matmuls:
        matmuls_by_ref[resolve_parameter(plan_modules, matmul.weight)].append(matmul)
    fp32_refs = {resolve_parameter(plan_modules, tensor.name) for tensor in plan.tensors if tensor.weight == "fp32"}
    use_counts = Counter(id(getattr(*ref)) for ref in refs.values())

    checkpoint_keys_by_key: dict[str, list[str]] = {}  # of the weights that can be FP8
    unchanged_checkpoint_keys = set()
    bf16_reasons = {}
    for key, (owner, name) in refs.items():
        renamed_key = renamed_keys.get(id(meta_tensors[key]))
        if name in owner._buffers or (owner, name) in fp32_refs or _requires_fp32(model, key):
            unchanged_checkpoint_keys.add(renamed_key)
        matmuls = matmuls_by_ref[owner, name]
        if not matmuls or any(matmul.output == "bf16" for matmul in matmuls):
            continue
        if matmuls[0].experts:
            matrices = convert_to_checkpoint_keys(model, {key: meta_tensors[key]})
        else:
            matrices = {renamed_key: meta_tensors[key]} if renamed_key else {}
        is_shared = use_counts[id(getattr(owner, name))] > 1
        reason = _find_bf16_reason(matmuls[0], (owner, name), is_shared, matrices, checkpoint_format)
        if reason:
            bf16_reasons[key] = reason
        else:
            checkpoint_keys_by_key[key] = list(matrices)

    candidate_keys = {checkpoint_key for keys in checkpoint_keys_by_key.values() for checkpoint_key in keys}
    bf16_key_by_group = {
        _get_fused_group(key): key
        for key in checkpoint_tensors
        if key.endswith(".weight") and key not in candidate_keys
    }
    for key, checkpoint_keys in list(checkpoint_keys_by_key.items()):
        if _get_fused_group(checkpoint_keys[0]) in bf16_key_by_group:
            bf16_reasons[key] = "vLLM fuses it with a weight that is bf16"
            del checkpoint_keys_by_key[key]
    fp8_checkpoint_keys = {checkpoint_key for keys in checkpoint_keys_by_key.values() for checkpoint_key in keys}
    if not fp8_checkpoint_keys:
        raise _create_no_fp8_error(plan, bf16_reasons)

    # transformers matches the config against its modules' names, and vLLM against the checkpoint's.
    fp8_keys = fp8_checkpoint_keys | checkpoint_keys_by_key.keys()
    quantized_names = {_get_module_name(key) for key in fp8_keys}
    ignored_names = _list_unquantized_modules(meta_tensors | checkpoint_tensors, fp8_keys) - quantized_names
    return Layout(
        checkpoint_shapes={key: tensor.shape for key, tensor in checkpoint_tensors.items()},
        omitted_keys=omitted_keys,
        is_untied=is_untied,
        fp8_keys=set(checkpoint_keys_by_key),
        fp8_checkpoint_keys=fp8_checkpoint_keys,
        unadapted_weights={
            checkpoint_keys[0]: getattr(*refs[key])
            for key, checkpoint_keys in checkpoint_keys_by_key.items()
            if key not in adapted_keys and meta_tensors[key].ndim == 2
        },
        bf16_checkpoint_keys=checkpoint_tensors.keys() - fp8_checkpoint_keys - unchanged_checkpoint_keys,
        bf16_reasons=bf16_reasons,
        quantization_config=checkpoint_format.create_config(sorted(ignored_names), sorted(quantized_names)),
    )


def _find_tied_keys(model: Any, refs: Mapping[str, _TensorRef], adapted_keys: set[str]) -> tuple[set[str], bool]:
    """Return the keys that a loader restores by tying, and whether the config must stop tying them instead."""
    ties = {target: source for target, source in model.all_tied_weights_keys.items() if {target, source} <= refs.keys()}
    for target, source in ties.items():
        if {target, source} & adapted_keys or getattr(*refs[target]) is not getattr(*refs[source]):
            return set(), True
    return set(ties), False


def _requires_fp32(model: Any, key: str) -> bool:
    return any(re.search(pattern, key) for pattern in model._keep_in_fp32_modules_strict or ())


def _find_bf16_reason(
    matmul: MatmulPlan,
    ref: _TensorRef,
    is_shared: bool,
    matrices: Mapping[str, Tensor],
    checkpoint_format: CheckpointFormat,
) -> str | None:
    """Return why loaders cannot read the weight of `matmul` in FP8. `matrices` is its form in the checkpoint."""
    owner, name = ref
    if matmul.kind != "linear":
        return f"vLLM loads a {matmul.kind} in bf16"
    if is_shared:
        return "it is tied to another weight"
    if matmul.experts:
        if not all(_EXPERT_KEY.fullmatch(key) and matrix.ndim == 2 for key, matrix in matrices.items()):
            return "this architecture's checkpoints stack their experts, and the format has a matrix for each expert"
    elif type(owner) is not nn.Linear or name != "weight":
        return f"loaders quantize nn.Linear, and its module is a {type(owner).__name__}"
    if not matrices:
        return "transformers rearranges it on loading, and would not rearrange its scales"
    multiple = checkpoint_format.dimension_multiple
    if any(size % multiple for matrix in matrices.values() for size in matrix.shape):
        return f"the format needs dimensions that are multiples of {multiple}"
    return None


def _get_module_name(key: str) -> str:
    return key.rpartition(".")[0]


def _get_fused_group(checkpoint_key: str) -> tuple[str, ...]:
    """Return an identifier that is equal for the weights that vLLM loads into one module."""
    if expert_match := _EXPERT_KEY.fullmatch(checkpoint_key):
        return (expert_match[1],)
    parent, _, name = _get_module_name(checkpoint_key).rpartition(".")
    return parent, *next((names for names in _FUSED_PROJECTIONS if name in names), (name,))


def _list_unquantized_modules(tensors: Mapping[str, Tensor], fp8_keys: set[str]) -> set[str]:
    """Return the name of each module with a matrix in `tensors` that is not among `fp8_keys`."""
    names = set()
    for key, tensor in tensors.items():
        if tensor.ndim < 2 or key in fp8_keys:
            continue
        names.add(_get_module_name(key))
        expert_match = _EXPERT_KEY.fullmatch(key)
        if expert_match or (tensor.ndim == 3 and _get_module_name(key).endswith(".experts")):
            experts_name = expert_match[1] if expert_match else _get_module_name(key)
            names |= {experts_name, *(f"{experts_name}.{name}" for name in _VLLM_EXPERT_NAMES)}
    return names - {""}


def _create_no_fp8_error(plan: Plan, bf16_reasons: Mapping[str, str]) -> ModelError:
    problem = f"no weight of {plan.model} would be exported in FP8"
    if bf16_reasons:
        key, reason = next(iter(bf16_reasons.items()))
        return ModelError(
            f"{problem}: {key} stays in bf16 because {reason}\n"
            "  The format compressed-tensors accepts the most shapes. `save_pretrained` writes a bf16 checkpoint."
        )
    reasons = Counter(matmul.reason for matmul in plan.matmuls).most_common(1)
    return ModelError(
        f"{problem}: {reasons[0][0] if reasons else 'it has no matmul with a weight'}\n"
        "  Pass a `policy` that runs matmuls in FP8, such as one with `fp8_when: always`."
    )
