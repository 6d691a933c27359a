"""Recognizes an optimizer that only delegates to other optimizers, such as torchtitan's `OptimizersContainer`.

Its `step` runs unchanged, and each optimizer in it is intercepted as usual. One that also updates the weights itself,
as Lookahead and SAM do, is no container, so its weights stay fp32.
"""

import functools
import inspect
from collections.abc import Iterator
from types import CodeType
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from fp8plan.runtime.optim.algorithms import find_algorithm
from fp8plan.runtime.optim.step import list_parameters


def is_zero_redundancy_optimizer(optimizer: Optimizer) -> bool:
    """Return whether `optimizer` is torch's `ZeroRedundancyOptimizer`, which wraps one for this rank's parameters."""
    return hasattr(optimizer, "consolidate_state_dict")


def list_wrapped_optimizers(optimizer: Optimizer) -> list[Optimizer]:
    """Return the optimizers that are attributes of `optimizer`, or items of a list, tuple or dict attribute."""
    wrapped_optimizers: dict[int, Optimizer] = {}
    for name, value in vars(optimizer).items():
        if name in ("state", "param_groups"):
            continue
        if isinstance(value, dict):
            items = list(value.values())
        else:
            items = list(value) if isinstance(value, list | tuple) else [value]
        wrapped_optimizers |= {id(item): item for item in items if isinstance(item, Optimizer)}
    wrapped_optimizers.pop(id(optimizer), None)
    return list(wrapped_optimizers.values())


def list_leaf_optimizers(optimizer: Optimizer) -> list[Optimizer]:
    """Return the optimizers that hold the state of `optimizer`. That is `optimizer` itself, unless it wraps others."""
    wrapped_optimizers = list_wrapped_optimizers(optimizer)
    if not wrapped_optimizers or find_algorithm(optimizer) is not None or is_zero_redundancy_optimizer(optimizer):
        return [optimizer]
    return [leaf for wrapped in wrapped_optimizers for leaf in list_leaf_optimizers(wrapped)]


def is_container(optimizer: Optimizer) -> bool:
    """Return whether `optimizer` leaves the update of all its parameters to the optimizers that it wraps."""
    wrapped_optimizers = list_wrapped_optimizers(optimizer)
    optimizer_class: type = type(optimizer)
    if not wrapped_optimizers or has_inplace_step(optimizer_class):
        return False
    state = vars(optimizer).get("state", {})
    if any(state.values()) and all(state is not wrapped.state for wrapped in wrapped_optimizers):
        return False
    wrapped_ids = {id(parameter) for wrapped in wrapped_optimizers for parameter in list_parameters(wrapped)}
    return all(id(parameter) in wrapped_ids or not parameter.requires_grad for parameter in list_parameters(optimizer))


@functools.cache
def has_inplace_step(optimizer_class: type) -> bool:
    """Return whether `step`, or a method of `optimizer_class` that it calls, names an in-place tensor operation.

    The code is inspected because a write through `.data` changes no version counter, and may come only every few steps.
    """
    subclasses = [base_class for base_class in optimizer_class.__mro__ if base_class not in Optimizer.__mro__]
    pending_names = ["step"]
    seen_names = {"step"}
    while pending_names:
        method_name = pending_names.pop()
        for base_class in subclasses:
            method: Any = vars(base_class).get(method_name)
            code = getattr(inspect.unwrap(method), "__code__", None)
            if code is None or method_name == "zero_grad":
                continue
            new_names = set(_iter_names(code)) - seen_names
            seen_names |= new_names
            pending_names += new_names
    return any(map(_is_inplace_name, seen_names))


def _iter_names(code: CodeType) -> Iterator[str]:
    """Yield the attribute and global names that `code` and its nested functions use."""
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _iter_names(constant)


def _is_inplace_name(name: str) -> bool:
    is_inplace_method = name.endswith("_") and not name.endswith("__")
    return name == "data" or (is_inplace_method and hasattr(Tensor, name.removeprefix("_foreach_")))
