"""`export_checkpoint`."""

import os
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import distributed, nn
from torch.distributed.tensor import DTensor

from fp8plan.errors import Fp8PlanError, ModelError, warn_user
from fp8plan.plan.analysis import analyze, check_model
from fp8plan.policy.loader import PolicyLike
from fp8plan.runtime.api import plan_of
from fp8plan.runtime.export import metadata_files, source_modules
from fp8plan.runtime.export.checkpoint_formats import get_checkpoint_format
from fp8plan.runtime.export.flat_shards import FlatShardReader
from fp8plan.runtime.export.layout import create_layout
from fp8plan.runtime.export.module_writer import CLI_ADVICE, ModuleWriter
from fp8plan.runtime.export.skeleton import SkeletonConverter
from fp8plan.runtime.export.writer import CheckpointWriter
from fp8plan.runtime.parameters import registry
from fp8plan.runtime.parameters.module_state import find_compiled_submodules, get_runtime
from fp8plan.trace.huggingface import is_pretrained
from fp8plan.trace.quantized_layers import is_4bit_layer, is_fp8_layer
from fp8plan.trace.wrapping import unwrap_module

_UNCOMPILED_POLICY = {"extends": "o2", "fp8_when": "always"}
"""For a model without a plan. The forecast of training speed has no bearing on what is served in FP8."""


@dataclass(frozen=True)
class ExportResult:
    """What `export_checkpoint` stored in FP8."""

    fp8_weights: tuple[str, ...]
    """The keys of the checkpoint's FP8 weights."""
    bf16_reasons: dict[str, str]
    """By parameter name, why a weight is stored in bf16 although the plan runs its forward GEMM in FP8."""


@torch.no_grad()
def export_checkpoint(
    model: nn.Module,
    output_directory: str | os.PathLike[str],
    *,
    format: str = "compressed-tensors",
    policy: PolicyLike | None = None,
    tokenizer: Any = None,
) -> ExportResult:
    """Write the weights of `model`, with its adapters merged, as an FP8 checkpoint. `model` is not changed.

    Under FSDP, ZeRO or tensor parallelism this is a collective, which every rank must call. Only rank 0 writes.

    Args:
        model: A transformers model, which may be inside PEFT's and an engine's wrappers.
        output_directory: A path that does not exist. It appears only once the checkpoint is complete.
        format: `compressed-tensors`, with a scale for each row, or `block`, with one for each 128x128 block.
        policy: Selects the FP8 weights in place of the model's plan. For a model that is not compiled, the default
            is `o2` with `fp8_when: always`.
        tokenizer: The tokenizer or processor to save. By default, it is loaded from where the model was.
    """
    checkpoint_format = get_checkpoint_format(format)
    check_model(model)
    compiled_roots = find_compiled_submodules(model, include_inactive=True)
    live_model = _find_pretrained_model(model)
    _check_exportable(model, live_model)
    plan_root = compiled_roots[0] if compiled_roots else live_model
    flat_reader = _create_flat_reader(model, compiled_roots)
    source = SkeletonConverter(flat_reader)
    root_skeleton = source.create_skeleton(plan_root)
    pretrained_model = source.create_skeleton(live_model)
    if policy is None and compiled_roots:
        plan = plan_of(plan_root)
    else:  # the GPU that exports is not the one that serves, and may have no FP8 units
        plan = analyze(root_skeleton, _UNCOMPILED_POLICY if policy is None else policy, gpu="H100")
    layout = create_layout(pretrained_model, root_skeleton, plan, checkpoint_format)
    result = ExportResult(tuple(sorted(layout.fp8_checkpoint_keys)), layout.bf16_reasons)

    has_dtensors = any(isinstance(parameter, DTensor) for parameter in _list_parameters(live_model))
    is_sharded = has_dtensors or flat_reader is not None
    is_replicated = bool(compiled_roots) and _get_engine_name(plan_root) == "ddp"
    is_writer = not (is_sharded or is_replicated) or distributed.get_rank() == 0
    if not is_writer and not is_sharded:
        return result

    writer = CheckpointWriter(Path(output_directory))
    run_on_writer = partial(_run_on_writer, writer.output_directory, is_writer, is_sharded)
    module_writer = ModuleWriter(pretrained_model, source, layout, checkpoint_format, writer)
    try:
        run_on_writer(writer.create_staging_directory)
        run_on_writer(partial(metadata_files.write_configs, pretrained_model, layout, writer.staging_directory))
        run_on_writer(partial(metadata_files.write_tokenizer, pretrained_model, tokenizer, writer.staging_directory))
        for modules in _group_sibling_modules(pretrained_model):
            copies = {path: source_modules.gather_module(path, module, source) for path, module in modules.items()}
            run_on_writer(partial(module_writer.write_modules, copies))
            del copies
        run_on_writer(module_writer.finalize_checkpoint)
    finally:
        writer.remove_staging_directory()
    if is_writer:
        _warn_bf16_weights(layout.bf16_reasons)
    return result


def _list_parameters(model: nn.Module) -> list[torch.Tensor]:
    """Return the parameters of `model` as the optimizer holds them, even while FSDP2 has gathered some."""
    return [registry.get_persistent_parameter(parameter) for parameter in model.parameters()]


def _get_engine_name(root: nn.Module) -> str | None:
    plan = get_runtime(root).plan
    return None if plan is None else plan.engine


def _create_flat_reader(model: nn.Module, compiled_roots: list[nn.Module]) -> FlatShardReader | None:
    """Return a reader for the parameters of `model` if FSDP1 or ZeRO has flattened them."""
    for root in compiled_roots:
        runtime = get_runtime(root)
        if runtime.engine.is_flat:
            runtime.replan_if_changed(root)  # before the first step, the engine has not registered its buffers
            return FlatShardReader(runtime.engine)
    if any(hasattr(parameter, "ds_id") or hasattr(parameter, "_fsdp_flattened") for parameter in model.parameters()):
        raise ModelError(f"ZeRO-3 or FSDP1 has sharded this model, and it is not compiled\n{CLI_ADVICE}")
    return None


def _find_pretrained_model(model: nn.Module) -> Any:
    """Return the one outermost `PreTrainedModel` in `model`."""
    module = unwrap_module(model)
    if is_pretrained(module) and not hasattr(module, "get_base_model"):
        return module
    candidates: dict[str, nn.Module] = {}
    for path, child in module.named_modules():
        is_nested = any(path.startswith(f"{outer_path}.") for outer_path in candidates)
        if not is_nested and is_pretrained(child) and not hasattr(child, "get_base_model"):
            candidates[path] = child
    if len(candidates) != 1:
        raise ModelError(
            f"{type(module).__name__} contains {len(candidates)} transformers models, and a checkpoint holds one\n"
            "  Pass a PreTrainedModel or a PeftModel: loaders build the model from its config."
        )
    return next(iter(candidates.values()))


def _check_exportable(model: nn.Module, pretrained_model: Any) -> None:
    """Raise if the checkpoint would not compute what `model` does."""
    quantization_config = getattr(pretrained_model.config, "quantization_config", None)
    if any(map(is_fp8_layer, model.modules())):
        raise ModelError(
            "this model holds the FP8 layers of a checkpoint\n  Call fp8plan.compile on it first, which imports them."
        )
    if quantization_config and not any(map(is_4bit_layer, model.modules())):
        raise ModelError(
            "this model was loaded from a checkpoint that is neither FP8 nor bitsandbytes' 4-bit\n"
            "  Export the unquantized model, with any adapter on it."
        )
    if any(parameter.is_meta for parameter in pretrained_model.parameters()):
        raise ModelError("this model has parameters on the meta device\n  Load all its weights, without offloading.")
    for module in model.modules():
        if hasattr(type(module), "active_peft_config") and module.active_peft_config.is_prompt_learning:  # type: ignore[union-attr]
            raise ModelError(
                "a prompt-learning adapter cannot be merged into weights\n  Export `model.get_base_model()`."
            )
        if source_modules.is_adapter_layer(module) and module.disable_adapters:
            raise ModelError("this model's adapters are disabled\n  Enable them to merge them, or unload them.")


def _group_sibling_modules(model: nn.Module) -> list[dict[str, nn.Module]]:
    """Group the modules that save tensors by their parent, since transformers may join siblings into one tensor."""
    groups: dict[str, dict[str, nn.Module]] = defaultdict(dict)
    for path, module in source_modules.iter_source_modules(model):
        if any(source_modules.iter_saved_tensors(path, module)):
            groups[path.rpartition(".")[0]][path] = module
    return list(groups.values())


def _run_on_writer(output_directory: Path, is_writer: bool, is_sharded: bool, action: Callable[[], None]) -> None:
    """Run `action` on the writing rank. If it raises, all ranks do, so that none waits in the next collective."""
    has_succeeded = [False]
    try:
        if is_writer:
            action()
            has_succeeded[0] = True
    except OSError as error:
        raise Fp8PlanError(
            f"cannot write {output_directory}: {error}\n  Name a writable location with enough free space."
        ) from error
    finally:
        if is_sharded:
            distributed.broadcast_object_list(has_succeeded, src=0)
    if not has_succeeded[0]:
        raise Fp8PlanError(f"rank 0 could not export to {output_directory}\n  Its error names the cause.")


def _warn_bf16_weights(bf16_reasons: dict[str, str]) -> None:
    for reason in dict.fromkeys(bf16_reasons.values()):
        keys = [key for key in bf16_reasons if bf16_reasons[key] == reason]
        others = f" (and {len(keys) - 1} more)" if len(keys) > 1 else ""
        warn_user(f"{keys[0]}{others} is planned in FP8 and exported in bf16, because {reason}.")
