"""Measures each planned FP8 matmul of one eager forward and backward against bf16.

A layer's effect on the loss is estimated to second order: half the sum, over the tokens, of (gradient . error)^2, times
the number of terms that the loss is a mean of. The first-order term has a random sign, and does not carry over to
other data.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from fp8plan.kernels import error_metrics, execution_log
from fp8plan.kernels.linear import OperandRole, Recipe
from fp8plan.ops.library import call_fp8_linear
from fp8plan.ops.tensor_parallel import get_local_operands
from fp8plan.plan.check_results import LayerError
from fp8plan.plan.plan import Plan
from fp8plan.runtime.modules.matmul_hooks import MatmulCall, use_matmul_hook
from fp8plan.trace.wrapping import get_named_modules


@dataclass
class _Measurements:
    """The measurements of one matmul, with one list entry for each of its calls."""

    planned_scaling: str = ""
    sqnr: list[float] = field(default_factory=list)
    effect_by_scaling: dict[str, list[float]] = field(default_factory=lambda: defaultdict(list))
    underflow_by_role: dict[str, list[float]] = field(default_factory=lambda: defaultdict(list))


class ErrorProbe:
    """Runs the matmuls of `model` through a hook that can override their precision and measure their error."""

    def __init__(
        self,
        model: nn.Module,
        plan: Plan,
        extra_scalings: Sequence[str] = (),
        on_measurement: Callable[[int], Any] = lambda matmul_count: None,
    ) -> None:
        """`extra_scalings` are measured beside each planned one. `on_measurement` gets the count of matmuls so far."""
        self._model = model
        modules = get_named_modules(model)
        self._matmul_names = {
            (modules[matmul.module], matmul.weight.removeprefix(f"{matmul.module}.")): matmul.name
            for matmul in plan.matmuls
        }
        self._extra_scalings = extra_scalings
        self._min_tokens = plan.min_tokens
        self._on_measurement = on_measurement
        self._measurements: dict[str, _Measurements] = defaultdict(_Measurements)
        self.token_count = 1
        """The most tokens of any measured call."""

    @contextmanager
    def intercept_matmuls(self, overrides: Mapping[str, str], should_measure: bool) -> Iterator[None]:
        """Run the model eagerly, with each matmul named in `overrides` in that precision instead of the planned one."""

        def run_matmul(call: MatmulCall) -> Tensor | None:
            name = self._matmul_names.get((call.module, ".".join(call.path)))
            token_count = call.x.shape[:-1].numel()
            if name is None or not call.recipe.has_fp8 or token_count < self._min_tokens:
                return None
            recipe = _create_recipe(overrides[name]) if name in overrides else call.recipe
            output = call_fp8_linear(call.x, call.weight, call.bias, call.quantized_weights, recipe)
            if should_measure and torch.is_grad_enabled():
                output = (output if output.requires_grad else output.detach().requires_grad_()).clone()
                self.token_count = max(self.token_count, token_count)
                # A node's hook runs after those of its tensor, in which an engine all-gathers the weight again.
                assert output.grad_fn is not None
                output.grad_fn.register_prehook(lambda grads: self._measure_call(name, call, grads[0]))
            return output

        with use_matmul_hook(self._model, run_matmul):
            yield

    def summarize_errors(self, loss: float) -> tuple[LayerError, ...]:
        """Return each matmul's error, with its effect as a fraction of `loss`. The largest effect comes first."""
        factor = self.token_count / max(abs(loss), 1e-30)
        errors = []
        for name, measurements in self._measurements.items():
            effects = {scaling: sum(values) * factor for scaling, values in measurements.effect_by_scaling.items()}
            planned_effect = effects.pop(measurements.planned_scaling)
            underflow = {role: fmean(values) for role, values in measurements.underflow_by_role.items()}
            errors.append(LayerError(name, min(measurements.sqnr), underflow, planned_effect, effects))
        return tuple(sorted(errors, key=lambda error: -error.effect))

    @torch.no_grad()
    def _measure_call(self, name: str, call: MatmulCall, grad: Tensor | None) -> None:
        """Record the error of `call`, given the gradient `grad` of its output."""
        if grad is None:
            return
        x = call.x.detach()
        if isinstance(call.weight, DTensor):
            x, local_weight, grad = get_local_operands(x, call.weight.detach(), grad)
            call = call._replace(weight=local_weight)
        x = x.bfloat16().flatten(0, -2)
        grad = grad.flatten(0, -2)
        weight = call.dequantize_weight()
        planned_scaling: Any = "tensor" if call.recipe.output == "delayed" else call.recipe.output
        measurements = self._measurements[name]
        measurements.planned_scaling = planned_scaling

        reference = x.float() @ weight.float().t()
        for scaling in dict.fromkeys((planned_scaling, *self._extra_scalings)):
            with execution_log.disable_recording():
                error = call_fp8_linear(x, weight, None, (), _create_recipe(scaling)) - reference
            measurements.effect_by_scaling[scaling].append(0.5 * (grad * error).sum(1).square().sum().item())
            if scaling == planned_scaling:
                measurements.sqnr.append(error_metrics.compute_sqnr(reference, error))

        operands: dict[OperandRole, Tensor] = {"input": x, "weight": weight, "grad": grad}
        for role, matrix in operands.items():
            fraction = error_metrics.compute_underflow_fraction(matrix, role, planned_scaling)
            measurements.underflow_by_role[role].append(fraction)
        self._on_measurement(len(self._measurements))


def _create_recipe(scaling: Any) -> Recipe:
    """Return the recipe that runs all three GEMMs in bf16, or in FP8 under `scaling`."""
    return Recipe() if scaling == "bf16" else Recipe(scaling, scaling, scaling, "fp8")
