"""fp8plan and its peers. Each takes a model and returns it with its optimizer and the context of its forward."""

import contextlib
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn

import fp8plan
from benchmarks.workloads import Workload

LR = 1e-5


class PreparedRun(NamedTuple):
    model: nn.Module
    optimizer: torch.optim.Optimizer
    context: Callable[[], Any] = contextlib.nullcontext
    accumulation: Any = None
    """An object with `begin_micro_batch(index)` and `end_accumulation()`, if the stack must be told of them."""


class Stack(NamedTuple):
    prepare: Callable[[Any, Workload], PreparedRun]
    sound: bool = True
    """Whether it keeps small updates: by fp32 weights, remainder bits or stochastic rounding."""
    bf16_weights: bool = False
    llama_only: bool = False


def _create_adamw(model: nn.Module) -> torch.optim.Optimizer:
    return torch.optim.AdamW(model.parameters(), LR, fused=True)


def _create_adamw_8bit(model: nn.Module) -> torch.optim.Optimizer:
    from torchao.optim import AdamW8bit

    return AdamW8bit(model.parameters(), LR, bf16_stochastic_round=True)


def _prepare_fp8plan(policy: Any, model: Any, workload: Workload) -> PreparedRun:
    model = fp8plan.compile(model, policy)
    return PreparedRun(model, _create_adamw(model))


def _prepare_fp8plan_fsdp2(policy: str, model: Any, workload: Workload) -> PreparedRun:
    from torch.distributed.fsdp import fully_shard

    torch.distributed.init_process_group(store=torch.distributed.HashStore(), rank=0, world_size=1)
    model = fp8plan.compile(model, policy)
    for module in (*model.model.layers, model):
        fully_shard(module)
    return PreparedRun(model, _create_adamw(model))


def _prepare_eager(model: Any, workload: Workload) -> PreparedRun:
    return PreparedRun(model, _create_adamw(model))


def _compile_loss(model: Any) -> None:
    for name in {"norm", "final_layer_norm"} & dict(model.base_model.named_children()).keys():
        model.base_model.get_submodule(name).compile()
    model.loss_function = torch.compile(model.loss_function)


def compile_blocks(model: Any) -> None:
    for part in (module for module in model.modules() if type(module).__name__ in model._no_split_modules):
        part.compile()
    head = model.get_output_embeddings()
    if head:
        head.compile()
        _compile_loss(model)


def _patch_experts_to_bf16() -> None:
    """Cast the operands of grouped matmuls, which autocast skips. transformers would otherwise loop in fp32."""
    from transformers.integrations import moe

    moe._grouped_mm = lambda x, weight, offs: torch._grouped_mm(x.bfloat16(), weight.bfloat16(), offs)


def _prepare_compiled(model: Any, workload: Workload, optimizer: Callable[..., Any] = _create_adamw) -> PreparedRun:
    """Compile a large model block by block, a small one as one graph, and a launch-bound one with CUDA graphs."""
    if any("experts" in key for key in workload.config):
        _patch_experts_to_bf16()
    if workload.is_large:
        compile_blocks(model)
    else:
        model.compile(mode="reduce-overhead" if workload.batch * workload.seq <= 4096 else None)
    return PreparedRun(model, optimizer(model))


def _prepare_torchao(
    recipe: str, head: bool, optimizer: Callable[..., Any], model: Any, workload: Workload
) -> PreparedRun:
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    def should_convert(layer: nn.Linear, name: str) -> bool:
        is_head = layer is model.get_output_embeddings()
        return layer.out_features % 16 == 0 and (head or not is_head) and "lora_" not in name

    frozen = [name for name, parameter in model.named_parameters() if not parameter.requires_grad]
    convert_to_float8_training(
        model, module_filter_fn=should_convert, config=Float8LinearConfig.from_recipe_name(recipe)
    )
    assert not any(model.get_parameter(name).requires_grad for name in frozen)
    return _prepare_compiled(model, workload, optimizer)


def _prepare_te(replaces_blocks: bool, optimizer: Callable[..., Any], model: Any, workload: Workload) -> PreparedRun:
    """Convert `model` to Transformer Engine with delayed scaling, its fastest recipe, and the head in FP8 too."""
    import transformer_engine.pytorch as te
    from transformer_engine.common.recipe import DelayedScaling

    from benchmarks import te_model

    te_model.convert_model(model, workload, replaces_blocks)
    _compile_loss(model)
    accumulation = te_model.TeAccumulation(model) if workload.micro_batch_count > 1 else None
    return PreparedRun(model, optimizer(model), partial(te.autocast, recipe=DelayedScaling()), accumulation)


PLANNED = {name: Stack(partial(_prepare_fp8plan, name)) for name in ("o2", "o3", "o1", "blockwise", "bf16")}
PLANNED["o2-always"] = Stack(partial(_prepare_fp8plan, {"fp8_when": "always"}))
PLANNED["o2-fsdp2"] = Stack(partial(_prepare_fp8plan_fsdp2, "o2"), llama_only=True)
_UNSKIPPED = {"padding": "compute", "recompute": "script"}
_BF16_MATMULS = {"defaults": {"matmul": "bf16"}}
ABLATIONS = {
    "o2-padded": Stack(partial(_prepare_fp8plan, {"padding": "compute"})),
    "o2-unskipped": Stack(partial(_prepare_fp8plan, _UNSKIPPED)),
    "o2-bf16": Stack(partial(_prepare_fp8plan, _BF16_MATMULS)),
    "o2-bf16-unskipped": Stack(partial(_prepare_fp8plan, _BF16_MATMULS | _UNSKIPPED)),
}
PLANNED |= ABLATIONS
PEERS = {
    "eager": Stack(_prepare_eager),
    "compiled": Stack(_prepare_compiled),
    "te-linear": Stack(partial(_prepare_te, False, _create_adamw), llama_only=True),
    "te-blocks": Stack(partial(_prepare_te, True, _create_adamw), llama_only=True),
    "te-blocks-8bit": Stack(partial(_prepare_te, True, _create_adamw_8bit), bf16_weights=True, llama_only=True),
    "torchao-row": Stack(partial(_prepare_torchao, "rowwise", False, _create_adamw)),
    "torchao": Stack(partial(_prepare_torchao, "tensorwise", False, _create_adamw)),
    "torchao-head": Stack(partial(_prepare_torchao, "tensorwise", True, _create_adamw)),
    "torchao-head-8bit": Stack(partial(_prepare_torchao, "tensorwise", True, _create_adamw_8bit), bf16_weights=True),
    "torchao-head-bf16": Stack(
        partial(_prepare_torchao, "tensorwise", True, _create_adamw), sound=False, bf16_weights=True
    ),
}
STACKS = PLANNED | PEERS
