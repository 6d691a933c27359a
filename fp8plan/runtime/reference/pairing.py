"""Plans a compiled policy model and its reference model to give equal log-probabilities on equal weights."""

from dataclasses import replace

from torch import nn

from fp8plan.errors import ModelError
from fp8plan.plan.log_probs import create_reference_policy
from fp8plan.plan.plan import MatmulPlan
from fp8plan.policy.resolved import Policy
from fp8plan.runtime import api
from fp8plan.runtime.parameters.module_state import find_compiled_submodules, get_runtime


def match_precisions(model: nn.Module, reference: nn.Module | None) -> None:
    """Plan the compiled `model` for compared log-probabilities, and give `reference` the same matmuls.

    `reference` is compiled if necessary. It is `None` if `model` is its own reference. A repeated call changes nothing
    unless the plan of `model` has changed.
    """
    runtime = get_runtime(model)
    _set_policy(model, replace(runtime.policy, compares_log_probs=True))
    if reference is None or model in reference.modules() or reference in model.modules():
        return
    policy = create_reference_policy(runtime.policy, predict_matmuls(model))
    compiled_references = find_compiled_submodules(reference)
    if compiled_references:
        _set_policy(compiled_references[0], policy)
    else:
        _compile_reference(model, getattr(reference, "_orig_mod", reference), policy)


def predict_matmuls(model: nn.Module) -> tuple[MatmulPlan, ...]:
    """Return the matmuls of the next call of the compiled `model`, or none if it has not been traced yet."""
    runtime = get_runtime(model)
    return () if runtime.plan is None else runtime.predict_plan(model).matmuls


def _set_policy(model: nn.Module, policy: Policy) -> None:
    """Make the next call of the compiled `model` plan it under `policy`."""
    runtime = get_runtime(model)
    if runtime.policy != policy:
        runtime.policy = policy
        runtime.engine.is_installed = False


def _compile_reference(model: nn.Module, reference: nn.Module, policy: Policy) -> None:
    """Freeze `reference`, so that it gets no training state, and compile it under `policy`."""
    for parameter in set(reference.parameters()).difference(model.parameters()):
        parameter.requires_grad_(False)
    # A replaced `forward`, as an earlier trainer leaves it, may stay: it calls the backbone, which applies the plan.
    try:
        api.compile_keeping_forward(reference, policy)
    except ModelError as error:
        raise ModelError(
            f"the trainer's `ref_model` must compute as the compiled model does, but cannot be compiled: {error}"
        ) from error

    runtime, reference_runtime = get_runtime(model), get_runtime(reference)
    if reference_runtime.plan is None:  # only the `example_inputs` of `model` could be traced
        reference_runtime.model_info = runtime.model_info
        reference_runtime.traced_architecture = runtime.traced_architecture
        reference_runtime.replan_if_changed(reference)
