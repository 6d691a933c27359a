"""Gives the objects that a pickled model refers to names in one module, which survive moves and renames."""

from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")

PICKLED_OBJECTS: dict[str, Any] = {}
"""The functions and classes that `fp8plan.pickled` exports, by name."""


def pickle_as(name: str) -> Callable[[T], T]:
    """Return a decorator that makes pickle refer to a function or class as `fp8plan.pickled.<name>`.

    Stored files contain `name`, so it must never change.
    """

    def register_object(target: Any) -> Any:
        target.__module__ = "fp8plan.pickled"
        target.__qualname__ = name
        PICKLED_OBJECTS[name] = target
        return target

    return register_object
