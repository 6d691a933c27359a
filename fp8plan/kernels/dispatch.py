"""The choice between a Triton kernel and its PyTorch reference, and the library that holds fp8plan's custom ops."""

from collections.abc import Callable
from functools import cache
from importlib import import_module
from typing import Any

import torch

LIBRARY = torch.library.Library("fp8plan", "DEF")
IS_ROCM = torch.version.hip is not None
"""Whether torch's "cuda" devices are AMD GPUs. They run the references, because the kernels contain PTX."""


def define_op(schema: str, implementation: Callable[..., Any], fake_implementation: Callable[..., Any]) -> Any:
    """Define a custom op that compilers do not decompose, and return its default overload.

    The op has no derivative. Only autograd functions call it, so it skips the autograd dispatch key.
    """
    name = LIBRARY.define(schema)
    LIBRARY.impl(name, implementation, "CompositeExplicitAutograd")
    LIBRARY.impl(name, torch.library.fallthrough_kernel, "Autograd")
    torch.library.register_fake(f"fp8plan::{name}", fake_implementation, lib=LIBRARY)
    return getattr(torch.ops.fp8plan, name).default


def uses_triton(tensor: torch.Tensor) -> bool:
    """Return whether an op on `tensor` runs its Triton kernel rather than its reference."""
    return tensor.is_cuda and not IS_ROCM


@cache
def import_triton_module(name: str) -> Any:
    """Import `fp8plan.kernels.<name>` on first use, because a CPU build of torch comes without Triton."""
    return import_module(f"fp8plan.kernels.{name}")
