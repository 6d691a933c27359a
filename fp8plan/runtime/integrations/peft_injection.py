"""Casts the base of a compiled model when PEFT adds adapters, before a trainer moves its fp32 weights to a GPU."""

from collections.abc import Callable
from typing import Any

from torch import nn

from fp8plan.runtime.parameters.module_state import find_compiled_models, get_runtime


def intercept_inject_adapter(
    inject: Callable[..., None], tuner: Any, /, model: nn.Module, *args: Any, **kwargs: Any
) -> None:
    """Call PEFT's `inject`, which freezes the base of `model`, then cast that base if it is compiled."""
    inject(tuner, model, *args, **kwargs)
    for root in find_compiled_models([model]):
        get_runtime(root).cast_adapter_base(root)
