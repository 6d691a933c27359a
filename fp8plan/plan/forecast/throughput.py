"""Tokens per second and model FLOPs utilization (MFU), from a step's time."""

from typing import NamedTuple

from fp8plan.plan.forecast.estimate_inputs import EstimateInputs
from fp8plan.plan.plan import Plan

_ATTENTION_GEMM_COUNT = 6
"""The scores and the output in forward, and two gradients for each in backward."""


class Throughput(NamedTuple):
    """The rate of one GPU."""

    tokens_per_second: float
    mfu: float | None
    """The model's FLOP/s as a fraction of the GPU's dense bf16 peak. `None` for a plan without `model_flops`."""


def count_model_flops(inputs: EstimateInputs) -> int:
    """Return the FLOPs that forward and backward need for one token, without recomputation or masked scores."""
    flops = 0.0
    for use in inputs.uses:
        info = use.info
        flops += 2 * info.in_features * info.out_features * info.calls * info.rows * len(use.gemm_precisions)
    for stats in inputs.model_info.activation_stats:
        for call in stats.attention:
            length = call.length or inputs.setting.seq
            window = min(call.window or length, length)
            mean_key_count = window * (1 - window / length / 2) if call.causal else length
            flops += 2 * call.heads * call.width * mean_key_count * _ATTENTION_GEMM_COUNT
    return round(flops)


def compute_throughput(plan: Plan, step_ms: float) -> Throughput:
    """Return the rate of one GPU, if a step of the workload in the forecast of `plan` takes `step_ms`."""
    assert plan.forecast is not None
    setting = plan.forecast.setting
    token_count = setting.batch * setting.seq * setting.accumulate / plan.tp
    tokens_per_second = 1e3 * token_count / step_ms if step_ms > 0 else 0.0
    model_flops = plan.forecast.model_flops
    if model_flops is None:
        return Throughput(tokens_per_second, None)
    return Throughput(tokens_per_second, tokens_per_second * model_flops / (1e12 * setting.gpu.bf16_tflops))
