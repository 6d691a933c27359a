"""Finds ops that make the host wait for the GPU. Capturing one fails, and leaves the CUDA context unusable.

torch synchronizes when it reads a tensor's value, sizes an output by the data, or copies between host and device. Most
ops that do so reach one of a few primitives through the dispatcher: `masked_fill` with a tensor value calls `item`,
boolean indexing calls `nonzero`, and the fallback of `grouped_mm` copies its offsets to the host. The detector
therefore also sees the ops that each kernel calls, which covers fp8plan's custom ops too.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from fp8plan.runtime.compat.modes import (
    RuntimeDispatchMode,
    bind_op_arguments,
    has_python_dispatch,
    is_higher_order_op,
    run_backend_kernel,
)

_CONDITIONALLY_DYNAMIC_OPS = {"index", "one_hot", "repeat_interleave"}
"""These are tagged `dynamic_output_shape`, but synchronize only for some arguments, and then through a primitive."""
_DIRECTLY_SYNCHRONIZING_OPS = {"mode", "geqrf", "ormqr", "lu_unpack", "triangular_solve"}
_DIRECTLY_SYNCHRONIZING_PREFIXES = ("linalg_", "_linalg_", "cholesky", "_cholesky", "synchronize")
"""These kernels may call CUDA's synchronizing functions themselves, where no dispatch mode can see it."""
_ASYNCHRONOUS_LINALG_OPS = {"linalg_vector_norm", "linalg_cross"}
_OPS_WITH_SYNCHRONIZING_BACKWARD = {"prod", "cumprod", "scatter_reduce", "index_reduce", "masked_scatter"}
"""The backward of these reads the data, but torch may select another formula under a dispatch mode."""
_LEAF_OPS = {"copy_", "_to_copy", "detach", "mm", "addmm", "bmm", "baddbmm", "convolution", "convolution_backward"}
_LEAF_PREFIXES = ("_scaled_mm", "_scaled_dot_product_")
"""Whether these synchronize follows from their arguments, so the ops that their kernels call are not inspected."""


class HostSyncDetector(RuntimeDispatchMode):
    """Runs each op of this thread as usual, and records the first that synchronizes with a `device_type` device."""

    def __init__(self, device_type: str) -> None:
        super().__init__()
        self._device_type = device_type
        self.synchronizing_op: str | None = None

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if is_higher_order_op(func):  # its body cannot be inspected, and `cond` and `while_loop` read a predicate
            self.synchronizing_op = self.synchronizing_op or func.name()
            return func(*args, **kwargs)
        tensors = [value for value in tree_leaves((args, kwargs)) if isinstance(value, Tensor)]
        if any(map(has_python_dispatch, tensors)):
            return NotImplemented  # the subclass runs first, and its own ops arrive here
        if self.synchronizing_op is not None:
            return func(*args, **kwargs)
        name = func.overloadpacket.__name__
        if self._is_synchronizing(func, name, tensors, bind_op_arguments(func, args, kwargs)):
            self.synchronizing_op = f"{func.namespace}::{name}"
            return func(*args, **kwargs)
        if name in _LEAF_OPS or name.startswith(_LEAF_PREFIXES) or torch.Tag.pointwise in func.tags:
            return func(*args, **kwargs)
        return run_backend_kernel(self, func, tensors, args, kwargs)

    def _is_synchronizing(self, op: Any, name: str, tensors: Sequence[Tensor], arguments: dict[str, Any]) -> bool:
        if name == "copy_":
            return self._is_blocking_transfer(arguments["src"], arguments["self"].device, arguments)
        if name == "_to_copy":
            source = arguments["self"]
            return self._is_blocking_transfer(source, arguments.get("device") or source.device, arguments)
        if tensors and all(tensor.device.type != self._device_type for tensor in tensors):
            return False
        if name == "lift_fresh":  # `torch.tensor(data, device=...)` hides its copy from dispatch modes
            return arguments["self"].numel() > 0
        if torch.Tag.data_dependent_output in op.tags or any(tensor.layout != torch.strided for tensor in tensors):
            return True
        if torch.Tag.dynamic_output_shape in op.tags:
            return name not in _CONDITIONALLY_DYNAMIC_OPS
        if name.removesuffix("_") in _OPS_WITH_SYNCHRONIZING_BACKWARD:
            return any(tensor.requires_grad for tensor in tensors)
        if name in _ASYNCHRONOUS_LINALG_OPS:
            return False
        return name in _DIRECTLY_SYNCHRONIZING_OPS or name.startswith(_DIRECTLY_SYNCHRONIZING_PREFIXES)

    def _is_blocking_transfer(self, source: Any, target_device: torch.device, arguments: dict[str, Any]) -> bool:
        """Return whether copying `source` crosses between host and device, other than asynchronously when pinned."""
        source_type = source.device.type if isinstance(source, Tensor) else "cpu"
        if (source_type == self._device_type) == (target_device.type == self._device_type):
            return False
        return not (arguments.get("non_blocking") and source_type == "cpu" and source.is_pinned())
