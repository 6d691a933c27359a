"""The only module of fp8plan that a pickled model or optimizer names. `runtime/compat/pickle_names.py` fills it."""

from typing import Any

from fp8plan.runtime import api  # noqa: F401  (defines the wrappers, hooks and loaders)
from fp8plan.runtime.compat.pickle_names import PICKLED_OBJECTS
from fp8plan.runtime.integrations import ema  # noqa: F401
from fp8plan.runtime.optim import optimizers  # noqa: F401


def __getattr__(name: str) -> Any:
    if name not in PICKLED_OBJECTS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}; a newer fp8plan may have written it")
    return PICKLED_OBJECTS[name]
