"""Finds the optimizers that hold each parameter. A script never tells fp8plan about them."""

import gc
import inspect
import weakref
from collections.abc import Callable, Set
from typing import Any, NamedTuple

from torch.optim import Optimizer

from fp8plan.runtime.optim.algorithms import is_planned_optimizer
from fp8plan.runtime.optim.containers import has_inplace_step, is_container, is_zero_redundancy_optimizer
from fp8plan.runtime.optim.step import list_parameters


class Holders(NamedTuple):
    """The live optimizers that hold one tensor."""

    has_planned: bool = False
    unplanned_name: str | None = None
    """The class of an optimizer that runs its own `step`, if there is one."""


_optimizers: "weakref.WeakSet[Optimizer]" = weakref.WeakSet()
version = 0
"""Incremented whenever an optimizer is created, gets a parameter group, or is freed."""


def increment_version() -> None:
    """Make every compiled model look up the optimizers of its parameters again."""
    global version
    version += 1


def track_optimizer(optimizer: Optimizer) -> None:
    """Record that `optimizer` exists, or that its parameters have changed."""
    if optimizer not in _optimizers:
        _optimizers.add(optimizer)
        weakref.finalize(optimizer, increment_version)
    increment_version()


def track_existing_optimizers() -> Callable[[], None]:
    """Track the optimizers that were created before the patches. Return the function that forgets all optimizers."""
    for candidate in gc.get_objects():
        if issubclass(type(candidate), Optimizer) and "param_groups" in vars(candidate):
            track_optimizer(candidate)
    return _optimizers.clear


def track_wrapping_optimizers() -> None:
    """Track the optimizers that write to weights but never call torch's `__init__`, as timm's Lookahead does.

    Scanning the heap is slow, so that happens only if such a class exists.
    """
    pending_classes: list[type] = [Optimizer]
    while pending_classes:
        subclasses: list[Any] = pending_classes.pop().__subclasses__()
        pending_classes += subclasses
        for subclass in subclasses:
            code = getattr(inspect.unwrap(subclass.__init__), "__code__", None)
            if subclass.__init__ is Optimizer.__init__ or code is None or "__init__" in code.co_names:
                continue
            if has_inplace_step(subclass):
                track_existing_optimizers()
                return


def intercept_group_change(method: Callable[..., None], optimizer: Optimizer, /, *args: Any, **kwargs: Any) -> None:
    """Call `add_param_group` or `__setstate__`, through which every optimizer gets its parameters, and track it."""
    method(optimizer, *args, **kwargs)
    track_optimizer(optimizer)


def find_holders(tensor_ids: Set[int]) -> dict[int, Holders]:
    """Return the optimizers of each of the tensors `tensor_ids` that has any, by its id."""
    holders_by_id: dict[int, Holders] = {}
    for optimizer in sorted(_optimizers, key=lambda optimizer: type(optimizer).__name__):  # all ranks name the same
        matching_ids = tensor_ids & set(map(id, list_parameters(optimizer)))
        if not matching_ids:
            continue
        if is_zero_redundancy_optimizer(optimizer):  # its inner optimizer holds only this rank's parameters
            optimizer = getattr(optimizer, "optim", optimizer)
        is_planned = is_planned_optimizer(optimizer)
        if not is_planned and is_container(optimizer):
            continue
        for tensor_id in matching_ids:
            holders = holders_by_id.get(tensor_id, Holders())
            if is_planned:
                holders_by_id[tensor_id] = holders._replace(has_planned=True)
            else:
                holders_by_id[tensor_id] = holders._replace(unplanned_name=type(optimizer).__name__)
    return holders_by_id
