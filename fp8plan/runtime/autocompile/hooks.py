"""Compiles a script's model when a trainer, an optimizer or an engine first receives it, and checks that at each
optimizer's first step.

`fully_shard` needs no hook: it keeps the modules, so a sharded model is compiled when its optimizer is created.
"""

import functools
import gc
import inspect
import os
import sys
import weakref
from collections.abc import Callable, Iterable, Set
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from fp8plan.errors import ModelError, warn_user
from fp8plan.runtime import api
from fp8plan.runtime.autocompile import selection
from fp8plan.runtime.autocompile.session import get_session
from fp8plan.runtime.diagnostics.verify import verify
from fp8plan.runtime.optim.step import list_parameters
from fp8plan.runtime.parameters.module_state import (
    compiled_models,
    find_compiled_models,
    find_compiled_submodules,
    get_module_state,
    get_runtime,
)

_COMPILE_HINT = "Add `model = fp8plan.compile(model)` to the script, before an engine or a trainer receives the model."


@dataclass
class _HookState:
    """What the hooks have seen in this process."""

    optimizers: "weakref.WeakSet[Optimizer]" = field(default_factory=weakref.WeakSet)
    checked_optimizers: "weakref.WeakSet[Optimizer]" = field(default_factory=weakref.WeakSet)
    selected_models: "weakref.WeakSet[nn.Module]" = field(default_factory=weakref.WeakSet)
    """The models that these hooks have compiled, as opposed to the script."""
    reported_models: "weakref.WeakSet[nn.Module]" = field(default_factory=weakref.WeakSet)
    verified_models: "weakref.WeakSet[nn.Module]" = field(default_factory=weakref.WeakSet)
    unconfirmed_models: "weakref.WeakSet[nn.Module]" = field(default_factory=weakref.WeakSet)
    """The selected models that an engine received before any optimizer existed, and that none holds yet."""
    has_trainer: bool = False


_state = _HookState()


def intercept_optimizer_init(initialize: Callable[..., None], optimizer: Any, /, *args: Any, **kwargs: Any) -> None:
    """Construct `optimizer`, then compile the models whose parameters it holds."""
    initialize(optimizer, *args, **kwargs)
    _register_step_hooks()
    _state.optimizers.add(optimizer)
    parameters = [parameter for parameter in list_parameters(optimizer) if parameter.requires_grad]
    _mark_trained_models(parameters)
    uncompiled_ids = set(map(id, parameters)) - _get_compiled_ids()
    if uncompiled_ids:
        _compile_models(selection.find_root_modules(uncompiled_ids), _get_optimized_ids())


def compile_for_ddp(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> bool:
    """Compile the trained models in the `module` argument of `function`. Return whether there were any."""
    return _compile_engine_argument(_bind_arguments(function, *args, **kwargs)["module"])


def compile_for_fsdp1(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> bool:
    """Compile the trained model that the `module` argument is or belongs to. Return whether there was one."""
    return _compile_engine_argument(_bind_arguments(function, *args, **kwargs)["module"], may_be_block=True)


def compile_model_argument(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> bool:
    """Compile the trained models in the `model` argument of `function`. Return whether there were any."""
    arguments = _bind_arguments(function, *args, **kwargs)
    return not arguments.get("evaluation_mode") and _compile_engine_argument(arguments["model"])


def compile_for_prepare(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> bool:
    """Compile the trained models among the `args` of Accelerate's `prepare`. Return whether there were any."""
    results = [_compile_engine_argument(argument) for argument in args]
    return any(results)


def intercept_trainer_init(initialize: Callable[..., None], trainer: Any, /, *args: Any, **kwargs: Any) -> None:
    """Compile the model of a `Trainer` that has a training set. TRL then pairs it with its reference model."""
    _state.has_trainer = True
    arguments = _bind_arguments(initialize, trainer, *args, **kwargs)
    if arguments.get("train_dataset") is not None:
        _compile_trainer_model(arguments.get("model"))
    initialize(trainer, *args, **kwargs)


def intercept_trainer_train(train: Callable[..., Any], trainer: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Compile the model of `trainer`, or each one that its `model_init` returns, then train."""
    if trainer.model_init is None:
        _compile_trainer_model(trainer.model)
        return train(trainer, *args, **kwargs)
    create_model = trainer.call_model_init

    def create_compiled_model(*init_args: Any, **init_kwargs: Any) -> nn.Module:
        model = create_model(*init_args, **init_kwargs)
        _compile_trainer_model(model)
        return model

    trainer.call_model_init = create_compiled_model
    try:
        return train(trainer, *args, **kwargs)
    finally:
        del trainer.call_model_init


def check_first_backward() -> None:
    """Warn if no model is compiled, as in a loop that updates its weights without an optimizer."""
    if compiled_models:
        get_session().record_compiled_model()
    else:
        warn_user(
            "`backward` is running, but `fp8plan run` has compiled no model: "
            "no torch.optim optimizer holds the parameters of one yet"
        )


@functools.cache
def _register_step_hooks() -> None:
    """Register the checks around each optimizer's first step. A second call changes nothing."""
    register_optimizer_step_pre_hook(_check_first_step)
    register_optimizer_step_post_hook(_report_first_step)
    if get_session().should_verify:
        register_optimizer_step_pre_hook(_verify_trained_models)


def _bind_arguments(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> dict[str, Any]:
    return inspect.signature(function).bind(*args, **kwargs).arguments


def _get_compiled_ids() -> set[int]:
    return {id(parameter) for model in compiled_models for parameter in model.parameters()}


def _get_optimized_ids() -> set[int]:
    parameters = (parameter for optimizer in _state.optimizers for parameter in list_parameters(optimizer))
    return {id(parameter) for parameter in parameters if parameter.requires_grad}


def _compile_trainer_model(model: object) -> None:
    if isinstance(model, nn.Module):
        _compile_models([model], selection.get_trainable_ids(model))


def _compile_engine_argument(module: object, may_be_block: bool = False) -> bool:
    """Compile the trained models in `module`, or with `may_be_block` the model around it, before an engine wraps it.

    The optimizers tell which parameters are trained. Before there is one, `requires_grad` and the training mode do.
    Return whether a model was compiled.
    """
    if not isinstance(module, nn.Module) or find_compiled_submodules(module):
        return False
    if may_be_block and find_compiled_models([module]):
        return False
    trained_ids = selection.get_trainable_ids(module) - _get_compiled_ids()
    if _state.optimizers or _state.unconfirmed_models:
        gc.collect()  # the optimizer and the model of a finished run must not count
    is_confirmed = bool(_state.optimizers) or _state.has_trainer
    if is_confirmed:
        trained_ids &= _get_optimized_ids()
    if not trained_ids or (not is_confirmed and _is_auxiliary_model(module)):
        return False
    roots = selection.find_root_modules(trained_ids) if may_be_block else [module]
    models = _compile_models(roots, trained_ids)
    if not is_confirmed:
        _state.unconfirmed_models.update(models)
    return bool(models)


def _is_auxiliary_model(module: nn.Module) -> bool:
    """Return whether `module` is in evaluation mode beside a compiled model, as a teacher is.

    The mode alone does not tell, since `from_pretrained` returns every model in evaluation mode.
    """
    return not module.training and bool(compiled_models)


def _compile_models(roots: Iterable[nn.Module], trained_ids: Set[int]) -> list[nn.Module]:
    """Compile the models in `roots` that hold the parameters `trained_ids`, and return them."""
    models = []
    for root in roots:
        for model in selection.select_models(root, trained_ids, _get_compiled_ids()):
            if not selection.contains_any_parameter(
                model, _get_compiled_ids()
            ):  # two selected models may share parameters
                _compile_model(model)
                models.append(model)
    return models


def _compile_model(model: nn.Module) -> None:
    session = get_session()
    runtime = get_module_state(model).runtime  # a copy of a model that the script has compiled keeps its policy
    # The `forward` that TRL or Liger assigns to a transformers model calls the backbone, which applies the plan.
    has_backbone = selection.is_library_model(model) and getattr(model, "base_model", model) is not model
    compile_function = api.compile_keeping_forward if has_backbone else api.compile
    try:
        compile_function(model, session.policy if runtime is None else runtime.policy)
    except ModelError as error:
        raise ModelError(f"`fp8plan run` cannot compile the trained {type(model).__name__}: {error}") from error
    _state.selected_models.add(model)
    session.record_compiled_model()


def _mark_trained_models(parameters: list[Tensor]) -> None:
    """Record that the models which hold one of `parameters` are trained."""
    parameter_ids = set(map(id, parameters))
    for model in list(_state.unconfirmed_models):
        stepped_ids = map(id, get_runtime(model).engine.get_stepped_tensors(model))
        if selection.contains_any_parameter(model, parameter_ids) or not parameter_ids.isdisjoint(stepped_ids):
            _state.unconfirmed_models.discard(model)


def _check_first_step(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    """Raise unless the trained models, and only those, are compiled."""
    if optimizer in _state.checked_optimizers:
        return
    if not compiled_models:
        raise ModelError(
            f"{type(optimizer).__name__} is about to step, but `fp8plan run` found no model to compile: no "
            f"torch.nn.Module with a weight matrix holds its parameters\n  {_COMPILE_HINT}"
        )
    _mark_trained_models(list_parameters(optimizer))
    for model in _state.unconfirmed_models:
        raise ModelError(
            f"`fp8plan run` compiled a {type(model).__name__} that an engine received before any optimizer existed, "
            "but no optimizer trains it\n  Call `requires_grad_(False)` on it before the engine receives it."
        )
    get_session().record_compiled_model()
    _warn_uncompiled_weights(optimizer)


def _report_first_step(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    """Report each new plan. This follows the step, since Lightning runs the first forward in the step's closure."""
    if optimizer in _state.checked_optimizers:
        return
    _state.checked_optimizers.add(optimizer)
    parameter_ids = set(map(id, list_parameters(optimizer)))
    for model in list(compiled_models):
        plan = get_runtime(model).plan
        if plan is None and model in _state.selected_models and _has_gradient(model, parameter_ids):
            raise ModelError(
                f"`fp8plan run` compiled a {type(model).__name__}, but the script trains it without calling its "
                "`forward`\n  Call fp8plan.compile on each module that the script calls, before creating the optimizer."
            )
        is_trained = any(parameter.requires_grad for parameter in model.parameters()) or model in _state.selected_models
        if plan is not None and is_trained and model not in _state.reported_models:
            _state.reported_models.add(model)
            if _get_rank() == 0:
                get_session().report_plan(plan)


def _verify_trained_models(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    """Verify each model once it has had an optimizer step. ZeRO's all-gather follows that step and its hooks."""
    if optimizer not in _state.checked_optimizers:
        return
    for model in list(_state.reported_models):
        if model not in _state.verified_models and get_runtime(model).has_trained:
            sys.stderr.write(f"fp8plan: {verify(model)}\n")
            _state.verified_models.add(model)
            get_session().record_verified_model()


def _has_gradient(model: nn.Module, parameter_ids: Set[int]) -> bool:
    return any(id(parameter) in parameter_ids and parameter.grad is not None for parameter in model.parameters())


def _warn_uncompiled_weights(optimizer: Optimizer) -> None:
    """Warn if `optimizer` updates weight matrices that belong to no compiled model."""
    compiled_ids = _get_compiled_ids()
    shapes = [
        tuple(parameter.shape)
        for parameter in list_parameters(optimizer)
        if parameter.ndim > 1 and parameter.requires_grad and id(parameter) not in compiled_ids
    ]
    if shapes:
        warn_user(
            f"{type(optimizer).__name__} holds weights outside the compiled models, which do not run in FP8: "
            f"{len(shapes)} in all, the first of shape {shapes[0]}"
        )


def _get_rank() -> int:
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_rank()
    return int(os.environ.get("RANK", "0"))
