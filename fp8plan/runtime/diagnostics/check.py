"""`check`: each layer's FP8 error on real weights and data, and the overrides that keep the loss within a budget."""

import copy
import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from fp8plan.errors import Fp8PlanError, Fp8PlanWarning, ModelError
from fp8plan.global_settings import ignore_thread_warnings
from fp8plan.plan.analysis import check_model
from fp8plan.plan.check_results import CheckResult, create_override_rules, rank_overrides
from fp8plan.plan.devices import detect_gpu, get_parameter_devices
from fp8plan.plan.forecast.workload import WorkloadOptions
from fp8plan.plan.gpus import is_hopper
from fp8plan.plan.model_info import ModelInfo
from fp8plan.plan.planner import create_plan
from fp8plan.policy.loader import DEFAULT_POLICY, PolicyLike, append_rules, load_policy
from fp8plan.policy.resolved import Policy
from fp8plan.runtime.api import compile, require_runtime
from fp8plan.runtime.diagnostics.default_loss import compute_default_loss
from fp8plan.runtime.diagnostics.error_probe import ErrorProbe
from fp8plan.trace.compat import preserved_dispatch_mode_flags
from fp8plan.trace.inputs import Inputs, to_inputs

DEFAULT_BUDGET = 0.003
_CPU_MATMUL_OPS = (torch.ops.aten.mm.default, torch.ops.aten.addmm.default)
_NOISE_DEVIATIONS = 2
"""By how many standard deviations of its sampling noise a measured gap may exceed the budget."""
_OVERRIDE_GROWTH = 1.3
"""The factor by which the list of overrides grows each time that the measured gap is still too large."""


class CpuMatmulsInFp32(TorchDispatchMode):
    """Runs bf16 matmuls on the CPU in fp32. They sum in fp32 anyway, and take up to 60x as long without bf16 units."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func not in _CPU_MATMUL_OPS or args[0].dtype != torch.bfloat16 or not args[0].is_cpu:
            return func(*args, **(kwargs or {}))
        return func(*(tensor.float() for tensor in args), **(kwargs or {})).bfloat16()


def check(
    model: nn.Module,
    batch: Any,
    policy: PolicyLike = DEFAULT_POLICY,
    *,
    budget: float = DEFAULT_BUDGET,
    loss: Callable[[Any], Tensor] | None = None,
    progress: Callable[[int, int], Any] = lambda done, total: None,
) -> CheckResult:
    """Measure each FP8 matmul's error on a copy of `model`, without dropout, and choose precision overrides.

    `batch` is like `example_inputs`. `budget` is the fraction by which FP8 may raise the loss. `loss` computes the loss
    from the model's output; by default it is the one that the model returns, or else that of predicting the next token.
    """
    check_model(model)
    if not budget >= 0:
        raise Fp8PlanError(f"`budget` cannot be {budget}\n  It is a fraction of the loss, such as {DEFAULT_BUDGET}.")
    loaded_policy = load_policy(policy)
    inputs = to_inputs(batch)
    model_copy, model_info = _compile_frozen_copy(model, loaded_policy, inputs)
    options = WorkloadOptions(detect_gpu(get_parameter_devices(model)))
    plan = create_plan(model_info, loaded_policy, options)

    all_bf16 = {matmul.name: "bf16" for matmul in plan.matmuls if matmul.precision == "fp8" and not matmul.experts}
    has_block_scaling = is_hopper(options.gpu) and not options.gpu.block_scaling_restriction
    probe = ErrorProbe(
        model_copy,
        plan.model_copy(update={"min_tokens": 0}),
        extra_scalings=("row", "block") if has_block_scaling else ("row",),
        on_measurement=lambda matmul_count: progress(matmul_count, len(all_bf16)),
    )

    def compute_loss(overrides: Mapping[str, str], should_measure: bool = False) -> float:
        with (
            probe.intercept_matmuls(overrides, should_measure),
            torch.set_grad_enabled(should_measure),
            preserved_dispatch_mode_flags,
            CpuMatmulsInFp32(),
        ):
            output = model_copy(*inputs.args, **inputs.kwargs)
            value = loss(output) if loss else compute_default_loss(output, inputs)
            if value is None:
                raise ModelError(
                    f"{plan.model} returns neither a loss nor logits for its tokens\n"
                    "  Put labels in the batch, or give `loss`: an argument, or a function in the model's file."
                )
            if value.requires_grad:
                value.backward()
        return value.item()

    bf16_loss = compute_loss(all_bf16, should_measure=True)
    if not math.isfinite(bf16_loss) or not bf16_loss:
        raise ModelError(f"the loss is {bf16_loss} in bf16 already\n  Check the weights and the batch.")
    layers = probe.summarize_errors(bf16_loss)
    candidates = rank_overrides(layers, plan)
    # `expected_gaps[count]` is the expected gap with the first `count` candidates applied.
    total_effect = sum(layer.effect for layer in layers)
    expected_gaps = list(accumulate((-candidate.gain for candidate in candidates), initial=total_effect))

    def get_overrides(count: int) -> dict[str, str]:
        return {candidate.name: candidate.to for candidate in candidates[:count]}

    def measure_gap(count: int) -> float:
        return (compute_loss(get_overrides(count)) - bf16_loss) / abs(bf16_loss)

    def get_allowed_gap(count: int) -> float:
        """Add the noise of one batch's first-order term to the budget, or the overrides would be fitted to it."""
        variance = 2 * max(expected_gaps[count], 0) / probe.token_count / abs(bf16_loss)
        return budget + _NOISE_DEVIATIONS * math.sqrt(variance)

    gap = measure_gap(0)
    count = next((count for count, expected in enumerate(expected_gaps) if expected <= budget), len(candidates))
    gap_after = measure_gap(count) if count else gap
    while count < len(candidates) and not gap_after <= get_allowed_gap(count):
        count = min(int(count * _OVERRIDE_GROWTH) + 1, len(candidates))
        gap_after = measure_gap(count)

    overrides = get_overrides(count)
    updated_policy = append_rules(loaded_policy, create_override_rules(overrides, plan))
    updated_plan = create_plan(model_info, updated_policy, options)
    expected_after = max(expected_gaps[count], 0.0)
    return CheckResult(
        layers, budget, bf16_loss, gap, overrides, gap_after, total_effect, expected_after, plan, updated_plan
    )


def _compile_frozen_copy(model: nn.Module, policy: Policy, inputs: Inputs) -> tuple[nn.Module, ModelInfo]:
    """Return a compiled, frozen copy of `model` with bf16 weights, and the analysis of `model` as it is trained."""
    model_copy = copy.deepcopy(model).eval().requires_grad_(False)
    with ignore_thread_warnings(Fp8PlanWarning):
        compile(model_copy, append_rules(policy, [{"match": "**", "weight": "bf16"}]), example_inputs=inputs)
    _, runtime = require_runtime(model_copy)
    assert runtime.model_info is not None
    trainable_names = {name for name, parameter in model.named_parameters() if parameter.requires_grad}
    params = tuple(replace(param, trainable=param.names[0] in trainable_names) for param in runtime.model_info.params)
    return model_copy, replace(runtime.model_info, params=params)
