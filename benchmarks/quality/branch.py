"""One branch: a checkpoint trained on given batches under one variant, through the public API."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

import fp8plan
from fp8plan.runtime.parameters.module_state import find_compiled_submodules

REFERENCE, CONTROL = "fp32 state", "bf16 AdamW"
"""The control is torch's AdamW on bf16 weights. A benchmark that it passes cannot tell good from bad."""
POLICIES = {name: {"extends": name, "fp8_when": "always"} for name in ("o1", "o2", "o3", "blockwise")}
POLICIES["o2 state"] = {"extends": "o2", "defaults": {"matmul": "bf16"}}


def prepare_variant(model: nn.Module, variant: str) -> nn.Module:
    if variant in POLICIES:
        return fp8plan.compile(model, POLICIES[variant])
    return model.bfloat16() if variant == CONTROL else model


def compute_loss(model: nn.Module, ids: Tensor, in_bf16: bool = True) -> Tensor:
    ids = ids.to(next(model.parameters()).device).long()
    with torch.autocast(ids.device.type, torch.bfloat16, enabled=in_bf16):
        return model(input_ids=ids, labels=ids, use_cache=False).loss


@torch.no_grad()
def compute_validation_loss(model: nn.Module, batches: Sequence[Tensor], in_bf16: bool = True) -> float:
    model.eval()
    return torch.stack([compute_loss(model, ids, in_bf16) for ids in batches]).mean().item()


def train_branch(
    model: nn.Module,
    optimizer: torch.optim.Optimizer,
    batches: Sequence[Tensor],
    validation_batches: Sequence[Tensor],
    get_learning_rate: Callable[[int], float],
    every: int,
) -> dict[str, Any]:
    """Return the validation loss after each `every` steps. A compiled model must have run as planned."""
    curve = {}
    for step, ids in enumerate(batches, 1):
        for group in optimizer.param_groups:
            group["lr"] = get_learning_rate(step)
        optimizer.zero_grad()
        compute_loss(model.train(), ids).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        if step % every == 0:
            curve[step] = compute_validation_loss(model, validation_batches)
    result: dict[str, Any] = {"curve": curve, "loss": curve[len(batches)]}
    if find_compiled_submodules(model):
        result["fp8_matmuls"] = fp8plan.verify(model).fp8_matmuls
    return result


def print_gaps(title: str, results: dict[str, dict[str, Any]], key: str = "loss") -> None:
    print(title)
    for variant, result in results.items():
        gap = result[key] / results[REFERENCE][key] - 1
        pairs = zip(result.get("losses", ()), results[REFERENCE].get("losses", ()), strict=True)
        by_order = " ".join(f"{loss / reference_loss - 1:+.2%}" for loss, reference_loss in pairs)
        matmuls = f"{result.get('fp8_matmuls', 0):2} matmuls in FP8"
        print(f"  {variant:12} {result[key]:.4f} {gap:+8.2%}   {matmuls}   {by_order}".rstrip(), flush=True)
