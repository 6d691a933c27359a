"""The private parts of torch that a tensor subclass needs."""

from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from fp8plan.runtime.compat.modes import bind_op_arguments

DISABLED_TORCH_FUNCTION: Any = torch._C._disabled_torch_function_impl
disable_subclass_functions = torch._C.DisableTorchFunctionSubclass
"""A context manager inside which no subclass's `__torch_function__` is called."""


def create_wrapper_like(subclass: Any, tensor: Tensor, device: torch.device) -> Any:
    """Return an instance of `subclass` without memory, with the layout and dtype of `tensor`, that reports `device`."""
    return Tensor._make_wrapper_subclass(
        subclass, tensor.shape, tensor.stride(), tensor.storage_offset(), dtype=tensor.dtype, device=device
    )


def set_native_data(tensor: Tensor, values: Tensor) -> None:
    """Do `tensor.data = values`, and bypass what the class of `tensor` overrides."""
    with disable_subclass_functions():
        vars(torch._C.TensorBase)["data"].__set__(tensor, values)


def list_written_arguments(op: Any, args: Any, kwargs: dict[str, Any]) -> list[Any]:
    """Return the tensors among `args` and `kwargs` that the schema of `op` marks as written."""
    values = bind_op_arguments(op, args, kwargs)
    arguments = [argument for argument in op._schema.arguments if argument.alias_info and argument.alias_info.is_write]
    return tree_leaves([values.get(argument.name) for argument in arguments])
