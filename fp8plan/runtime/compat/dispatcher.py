"""Extends the tables through which torch selects a kernel. Each function returns another that undoes its change."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._foreach_utils import _foreach_supported_types

UNSCALE_OP = torch.ops.aten._amp_foreach_non_finite_check_and_unscale_.default
"""The op behind `GradScaler.unscale_`. It takes the gradients, `found_inf` and the inverse scale."""


def add_foreach_type(tensor_class: type[Tensor]) -> Callable[[], None]:
    """Let gradient clipping select the `_foreach_*` ops for instances of `tensor_class` by default."""
    supported_types: list[Any] = _foreach_supported_types
    supported_types.append(tensor_class)
    return functools.partial(supported_types.remove, tensor_class)


def override_autograd_kernel(op: Any, kernel: Callable[..., Any], dispatch_key: str) -> Callable[[], None]:
    """Run `kernel` for the ATen `op` at `dispatch_key`, such as "AutogradCUDA".

    `kernel` runs below autograd, so that it can call `op` to reach torch's kernel. The override lasts only while the
    returned function is referenced.
    """

    def run_below_autograd(*args: Any) -> Any:
        with torch._C._AutoDispatchBelowAutograd():
            return kernel(*args)

    library = torch.library.Library("aten", "IMPL")
    library.impl(op, run_below_autograd, dispatch_key)
    return library._destroy
