"""Wraps a module's `forward` by giving the module a subclass of its class.

With a subclass, Dynamo sees equal blocks as equal, and copying and pickling keep working. The subclass has the name of
the original class, by which transformers and the sharding engines recognize a module.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeAlias

from torch import nn

from fp8plan.errors import ModelError
from fp8plan.runtime.compat.pickle_names import pickle_as
from fp8plan.runtime.modules.partial_gradients import replace_grad_all_reduce_hook
from fp8plan.runtime.parameters.module_state import EMPTY_MODULE_STATE, MODULE_STATE_ATTR, restored_modules
from fp8plan.trace.transformers_parallel import has_parallel_forward, set_module_class
from fp8plan.trace.wrapping import is_parametrized_class, replace_base_class

Forward: TypeAlias = Callable[..., Any]
Wrapper: TypeAlias = Callable[[Forward], Forward]
"""A function from one unbound `forward` to another, named with `pickle_as`. The outermost may add class `members`."""


def get_wrappers(module: nn.Module) -> tuple[Wrapper, ...]:
    """Return the wrappers around the `forward` of `module`, innermost first."""
    return getattr(type(module), "_fp8plan_wrappers", ())


def get_base_class(module: nn.Module) -> Any:
    """Return the class that `module` had before it was wrapped."""
    module_class = _get_unparametrized_class(module)
    return getattr(module_class, "_fp8plan_base_class", module_class)


def _get_unparametrized_class(module: nn.Module) -> Any:
    """Return the class of `module` below that of its parametrizations, which torch requires to be the outermost."""
    return type(module).__bases__[0] if is_parametrized_class(type(module)) else type(module)


def check_wrappable(name: str, module: nn.Module, wrappers: tuple[Wrapper, ...]) -> None:
    """Raise `ModelError` if `wrappers` would not take effect on `module`, which the error calls `name`."""
    if _can_keep_class(module, wrappers):
        return
    if wrappers and "forward" in vars(module) and not has_parallel_forward(module):
        raise ModelError(
            f"the `forward` of {name or 'the model'} has been replaced, and would bypass the plan\n"
            "  Call fp8plan.compile before whatever replaces it, such as Accelerate's `prepare` or a device map."
        )
    if _was_subclassed(module):
        raise ModelError(
            f"the class of {name or 'the model'} was changed after fp8plan.compile, so its plan cannot change\n"
            "  Make every change to the model before you compile it."
        )


def wrap_forward(module: nn.Module, wrappers: tuple[Wrapper, ...]) -> None:
    """Replace the wrappers of `module` with `wrappers`, of which the first is the innermost."""
    replace_grad_all_reduce_hook(module)  # it would break the graph of a compiled block
    if _can_keep_class(module, wrappers):
        return
    wrapped_class = get_wrapped_class(get_base_class(module), wrappers)
    if is_parametrized_class(type(module)):
        wrapped_class = replace_base_class(type(module), wrapped_class)
    set_module_class(module, wrapped_class)


@functools.cache
def get_wrapped_class(base_class: Any, wrappers: tuple[Wrapper, ...]) -> Any:
    """Return the one subclass of `base_class` whose `forward` has these `wrappers`."""
    if not wrappers:
        return base_class
    forward: Forward = base_class.forward
    for wrapper in wrappers:
        forward = wrapper(forward)
    members = {
        # Trainer and `generate` read the signature.
        "forward": functools.update_wrapper(forward, base_class.forward, updated=()),
        "__reduce_ex__": lambda self, _: (_create_wrapped_module, (base_class, wrappers), self.__getstate__()),
        "__module__": base_class.__module__,
        "__qualname__": base_class.__qualname__,
        "_fp8plan_base_class": base_class,
        "_fp8plan_wrappers": wrappers,
        # The default for a module without a planned matmul, and for one made by `type(model)(config)`.
        MODULE_STATE_ATTR: EMPTY_MODULE_STATE,
    }
    members |= getattr(wrappers[-1], "members", {})
    return type(base_class)(base_class.__name__, (base_class,), members)


@pickle_as("create_wrapped_module")
def _create_wrapped_module(base_class: Any, wrappers: tuple[Wrapper, ...]) -> nn.Module:
    """Return an uninitialized instance of the wrapped class, for pickle to restore its state into."""
    module = object.__new__(get_wrapped_class(base_class, wrappers))
    restored_modules.add(module)
    return module


def _was_subclassed(module: nn.Module) -> bool:
    """Return whether another library, such as FSDP2, has given `module` a subclass of its wrapped class."""
    return _get_unparametrized_class(module) is not get_wrapped_class(get_base_class(module), get_wrappers(module))


def _can_keep_class(module: nn.Module, wrappers: tuple[Wrapper, ...]) -> bool:
    """Return whether the class of `module` already serves for `wrappers`.

    A surplus wrapper is harmless: without a planned matmul it calls the original `forward`.
    """
    current_wrappers = get_wrappers(module)
    return wrappers == current_wrappers or (_was_subclassed(module) and set(wrappers) < set(current_wrappers))
