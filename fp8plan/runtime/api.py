"""`compile`, `initialize` and `plan_of`."""

from typing import Any, TypeVar

import torch
from torch import nn

from fp8plan.errors import ModelError
from fp8plan.plan.analysis import check_model, trace_model_info
from fp8plan.plan.plan import Plan
from fp8plan.policy.loader import DEFAULT_POLICY, PolicyLike, check_opt_level, load_policy
from fp8plan.runtime.distributed import detection
from fp8plan.runtime.integrations.fp8_checkpoints import dither_trained_weights, import_fp8_checkpoint
from fp8plan.runtime.model_runtime import ModelRuntime
from fp8plan.runtime.modules import subclassing, transformer_engine
from fp8plan.runtime.modules.layer_forward import wrap_generic_forward
from fp8plan.runtime.modules.root_forward import wrap_root_forward
from fp8plan.runtime.ownership import Trigger, prepare_untraced_weights
from fp8plan.runtime.parameters.module_state import (
    find_compiled_submodules,
    get_module_state,
    get_runtime,
    set_runtime,
)
from fp8plan.runtime.patches import install_patches
from fp8plan.trace.inputs import get_known_inputs

ModuleT = TypeVar("ModuleT", bound=nn.Module)
OptimizerT = TypeVar("OptimizerT", bound=torch.optim.Optimizer)
_ROOT_WRAPPERS = (wrap_generic_forward, wrap_root_forward)


def compile(model: ModuleT, policy: PolicyLike = DEFAULT_POLICY, *, example_inputs: Any = None) -> ModuleT:
    """Trace `model`, plan it under `policy` and apply the plan in place. Return the same object.

    `example_inputs` is a tensor, a tuple of arguments or a mapping of keyword arguments. Without it, a Hugging
    Face model's inputs are derived from its config, and any other model is traced on its first batch.
    """
    check_model(model)
    root = getattr(model, "_orig_mod", model)  # fp8plan's compilation replaces that of `torch.compile(model)`
    detection.reject_wrapped_model(root)
    subclassing.check_wrappable("", root, _ROOT_WRAPPERS)
    runtime = _create_runtime(root, policy)
    is_from_fp8_checkpoint = import_fp8_checkpoint(root)
    inputs = get_known_inputs(root, example_inputs)
    runtime.attach_detected_engine(root)

    if inputs is None:
        prepare_untraced_weights(
            root, Trigger.COMPILE, runtime.engine.is_flat
        )  # the first batch runs the three steps below
    else:
        model_info = trace_model_info(root, inputs)
        unplanned_weights = runtime.find_unplanned_weights(root, model_info, runtime.engine, Trigger.COMPILE)
        plan = runtime.create_plan(root, model_info, runtime.engine, unplanned_weights)
        if is_from_fp8_checkpoint:
            dither_trained_weights(root, plan)
        runtime.apply_plan(root, model_info, plan, unplanned_weights)

    subclassing.wrap_forward(root, _ROOT_WRAPPERS)
    set_runtime(root, runtime)
    install_patches()
    return model


def compile_keeping_forward(model: nn.Module, policy: PolicyLike) -> None:
    """Compile `model` and keep any `forward` that a library has assigned to it. That must call the backbone."""
    replaced_forward = vars(model).pop("forward", None)
    try:
        compile(model, policy)
    finally:
        if replaced_forward is not None:
            model.forward = replaced_forward


def _create_runtime(root: nn.Module, policy: PolicyLike) -> ModelRuntime:
    """Create the runtime for `root`, which may have been compiled before under another policy."""
    loaded_policy = load_policy(policy)
    if loaded_policy.backend == "te":
        transformer_engine.require_transformer_engine()
    previous_runtime = get_module_state(root).runtime
    if previous_runtime is None:
        was_fp32 = all(parameter.dtype == torch.float32 for parameter in root.parameters())
    else:
        was_fp32 = previous_runtime.was_fp32
    return ModelRuntime(loaded_policy, is_default_policy=policy is DEFAULT_POLICY, was_fp32=was_fp32)


def initialize(
    model: ModuleT, optimizer: OptimizerT, opt_level: str = "O2", use_te: bool = False
) -> tuple[ModuleT, OptimizerT]:
    """Compile `model` under the preset of MS-AMP's `opt_level`, and return it with `optimizer`.

    The optimizer is intercepted at its first step, as any other is. `use_te` selects Transformer Engine's kernels.
    """
    check_opt_level(opt_level, "`opt_level`")
    policy: PolicyLike = {"extends": opt_level, "backend": "te"} if use_te else opt_level
    return compile(model, policy), optimizer


def plan_of(model: nn.Module) -> Plan:
    """Return the plan that the next call of `model` runs under. The model is not changed.

    Before the first call, a parameter that has no optimizer yet is assumed to get a planned one.
    """
    root, runtime = require_runtime(model)
    return runtime.predict_plan(root)


def require_runtime(model: nn.Module) -> tuple[nn.Module, ModelRuntime]:
    """Return the root of the compiled model inside `model`, and its runtime. Raise unless that has a plan."""
    check_model(model)
    roots = find_compiled_submodules(model, include_inactive=True)
    if not roots:
        raise ModelError(
            "this model has no plan\n  Call fp8plan.compile(model) first; fp8plan.analyze(model) does not apply one."
        )
    runtime = get_runtime(roots[0])
    if runtime.plan is None:
        raise ModelError(
            "this model's plan is finished on its first batch\n"
            "  Call the model once, or give fp8plan.compile `example_inputs`."
        )
    return roots[0], runtime
