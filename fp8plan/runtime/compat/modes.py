"""The parts of torch's function modes and dispatch modes that it exposes only through private names."""

import functools
import operator
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import Tensor
from torch._C import DispatchKey
from torch.overrides import TorchFunctionMode, _get_current_function_mode_stack, _pop_mode, _push_mode
from torch.utils._python_dispatch import TorchDispatchMode

_BACKEND_KEYS = torch._C._dispatch_keyset_full_after(DispatchKey.BackendSelect)


class RuntimeDispatchMode(TorchDispatchMode):
    """A dispatch mode under which compiled code runs as usual. It sees the ops that such code calls at run time.

    Under an ordinary dispatch mode, Dynamo's guards fail and the frame runs eagerly.
    """

    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True


def is_higher_order_op(op: Any) -> bool:
    """Return whether `op` takes a function as an argument, as `torch.cond` does. Such an op has no schema."""
    return isinstance(op, torch._ops.HigherOrderOperator)


def has_python_dispatch(tensor: Tensor) -> bool:
    """Return whether `tensor` is of a subclass that defines `__torch_dispatch__`."""
    return torch._C._dispatch_keys(tensor).has(DispatchKey.Python)


def bind_op_arguments(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    """Return `args` and `kwargs` by their names in the schema of `op`. Defaults are not filled in."""
    return dict(zip((argument.name for argument in op._schema.arguments), args, strict=False)) | kwargs


def run_backend_kernel(
    mode: TorchDispatchMode, op: Any, tensors: Sequence[Tensor], args: Sequence[Any], kwargs: dict[str, Any]
) -> Any:
    """Run `op` from the `__torch_dispatch__` of `mode`, so that `mode` also sees the ops that the kernel calls.

    `tensors` are those in `args` and `kwargs`. Calling `op` itself would hide the nested ops.
    """
    arguments = bind_op_arguments(op, args, kwargs)
    has_wrapped_number = any(
        isinstance(argument.type, torch.TensorType) and isinstance(arguments.get(argument.name), int | float | complex)
        for argument in op._schema.arguments
    )
    # `redispatch` neither converts a number back to a tensor nor selects a backend from a `device` argument.
    if not tensors or has_wrapped_number or op.has_kernel_for_dispatch_key(DispatchKey.BackendSelect):
        return op(*args, **kwargs)
    keys = functools.reduce(operator.or_, map(torch._C._dispatch_keys, tensors))
    with mode:
        return op.redispatch(keys & _BACKEND_KEYS, *args, **kwargs)


def suspend_dispatch_modes() -> AbstractContextManager[Any]:
    """Return a context in which no dispatch mode sees the ops of this thread."""
    return torch._C._DisableTorchDispatch()


@contextmanager
def suspend_function_mode(mode: TorchFunctionMode) -> Iterator[None]:
    """Remove `mode` from this thread's stack for the duration of the body. All other modes stay active."""
    stack = _get_current_function_mode_stack()
    _replace_function_modes([other for other in stack if other is not mode])
    try:
        yield
    finally:
        _replace_function_modes(stack)


def _replace_function_modes(modes: Sequence[TorchFunctionMode]) -> None:
    for _ in _get_current_function_mode_stack():
        _pop_mode()
    for mode in modes:
        _push_mode(mode)
