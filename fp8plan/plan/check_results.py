"""The results of `check` and `monitor`, and the ranking of precision overrides that reduce the measured error."""

import glob
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from fp8plan.plan.plan import Plan

_OVERRIDE_COSTS = {"row": 0.15, "block": 0.3, "bf16": 1.0}
"""The fraction of a matmul's FP8 speedup that each override gives up."""


@dataclass(frozen=True)
class LayerError:
    """The measured quantization error of one FP8 matmul."""

    name: str
    snr_db: float
    """The signal-to-noise ratio of its output, with bf16 as the reference."""
    underflow: Mapping[str, float]
    """For `input`, `weight` and `grad`, the fraction of the values that the FP8 cast flushes to zero."""
    effect: float
    """The expected relative increase of the loss from this matmul's error alone."""
    effect_under: Mapping[str, float] = field(default_factory=dict)
    """The `effect` that it would have under each finer scaling."""


@dataclass(frozen=True)
class MonitorReport:
    """The measurements of one training step."""

    step: int
    layers: tuple[LayerError, ...]
    non_finite: str | None
    """The location of the first NaN or Inf, if there was one."""


@dataclass(frozen=True)
class CheckResult:
    """The effect of a policy on the loss of one batch, and the overrides that bring it within a budget."""

    layers: tuple[LayerError, ...]
    """The FP8 matmuls, in descending order of `effect`."""
    budget: float
    """The allowed relative increase of the loss."""
    bf16_loss: float
    gap: float
    """The measured relative increase of the loss under the policy."""
    exceptions: Mapping[str, str]
    """The overrides by matmul name: `row`, `block` or `bf16`."""
    gap_after: float
    """The `gap` with the overrides applied."""
    expected: float
    """The gap that the layers' effects predict for other data like the batch."""
    expected_after: float
    """The `expected` gap with the overrides applied."""
    before: Plan
    """The plan under the policy."""
    after: Plan
    """The plan under the policy with the overrides."""

    @property
    def rules(self) -> list[dict[str, Any]]:
        """The overrides as entries for the `rules` of a policy."""
        return create_override_rules(self.exceptions, self.before)


def create_override_rules(overrides: Mapping[str, str], plan: Plan) -> list[dict[str, Any]]:
    """Return one policy rule for each precision in `overrides`, which maps matmul names of `plan` to precisions.

    The rules match on weight names, because a module's name would also match the matmuls of its submodules.
    """
    weights_by_name = {matmul.name: matmul.weight for matmul in plan.matmuls}
    rules = []
    for precision in _OVERRIDE_COSTS:
        patterns = [glob.escape(weight) for name, weight in weights_by_name.items() if overrides.get(name) == precision]
        if patterns:
            rules.append({"match": patterns, "matmul": precision})
    return rules


class PrecisionOverride(NamedTuple):
    """A move of one matmul to a higher precision. `gain` and `cost` are relative to its previous override, if any."""

    name: str
    to: str
    """`row`, `block` or `bf16`."""
    gain: float
    """The reduction of the matmul's `effect`."""
    cost: float
    """The speedup that is given up, weighted by the matmul's FLOPs."""


def rank_overrides(layers: Sequence[LayerError], plan: Plan) -> list[PrecisionOverride]:
    """Return overrides for `layers` by descending gain per cost. A later one replaces a layer's earlier one."""
    flops_by_name = {matmul.name: max(matmul.flops, 1) for matmul in plan.matmuls}
    overrides = [override for layer in layers for override in _iter_layer_overrides(layer, flops_by_name[layer.name])]
    return sorted(overrides, key=lambda override: -override.gain / override.cost)


def _iter_layer_overrides(layer: LayerError, flops: int) -> Iterator[PrecisionOverride]:
    """Yield successive overrides of `layer`, each with the best gain per added cost, until bf16 is reached."""
    effects = {**layer.effect_under, "bf16": 0.0}
    current_effect = layer.effect
    current_cost = 0.0
    while current_cost < _OVERRIDE_COSTS["bf16"]:
        candidates = [
            PrecisionOverride(
                layer.name,
                to=precision,
                gain=current_effect - effect,
                cost=(_OVERRIDE_COSTS[precision] - current_cost) * flops,
            )
            for precision, effect in effects.items()
            if _OVERRIDE_COSTS[precision] > current_cost
        ]
        best = max(candidates, key=lambda candidate: (candidate.gain / candidate.cost, candidate.cost))
        yield best
        current_effect = effects[best.to]
        current_cost = _OVERRIDE_COSTS[best.to]
