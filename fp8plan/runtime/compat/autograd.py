"""The state of autograd and the hooks of a parameter, which torch exposes only through private names."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor


def is_graph_retained() -> bool:
    """Return whether the running backward was called with `retain_graph`."""
    return torch._C._autograd._get_current_graph_task_keep_graph()


def is_accumulating_all_grads() -> bool:
    """Return whether the running backward writes every `.grad`, unlike `autograd.grad` and `backward(inputs=...)`."""
    return torch.autograd._is_checkpoint_valid()


def is_in_function_forward() -> bool:
    """Return whether the `forward` of an `autograd.Function` has disabled gradients, as opposed to `no_grad`."""
    return not (torch.is_grad_enabled() or torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


def will_accumulate_grad() -> bool:
    """Return whether the gradient that a parameter's hook is receiving goes to `.grad`, and not to `autograd.grad`."""
    try:
        return torch._C._will_engine_execute_node(torch._C._current_autograd_node())
    except RuntimeError:  # torch refuses the query for a leaf under `autograd.grad`
        return False


def enqueue_backward_callback(callback: Callable[[], None]) -> None:
    """Call `callback` at the end of the running backward."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def get_post_accumulate_hooks(parameter: Tensor) -> list[Any]:
    """Return the hooks that run once `parameter.grad` is complete."""
    return [*(parameter._post_accumulate_grad_hooks or {}).values()]


def get_grad_hooks(parameter: Tensor) -> list[Any]:
    """Return the hooks of `parameter` that run before its gradient is accumulated, then those that run after."""
    pre_hooks = parameter._backward_hooks
    post_hooks = parameter._post_accumulate_grad_hooks
    return [*(pre_hooks.values() if pre_hooks else ()), *(post_hooks.values() if post_hooks else ())]


def has_saved_tensors_hooks() -> bool:
    """Return whether `saved_tensors_hooks` are active, as under activation checkpointing or offloading."""
    return bool(torch._C._autograd._top_saved_tensors_default_hooks(False))


def skip_autograd_dispatch() -> AbstractContextManager[Any]:
    """Return a context in which ops skip autograd and the tracking of views and versions.

    `inference_mode` does the same, but creates tensors that a later training step could not use.
    """
    return torch._C._AutoDispatchBelowADInplaceOrView()


def is_in_backward() -> bool:
    """Return whether this thread is running a backward."""
    return torch._C._current_graph_task_id() != -1


def has_accumulator_hooks(parameter: Tensor) -> bool:
    """Return whether Python code has hooked the `AccumulateGrad` node of `parameter`."""
    if not parameter.requires_grad or parameter.is_inference():
        return False
    accumulator = _get_accumulator(parameter)
    hook_count = 0
    for register_hook in (accumulator.register_hook, accumulator.register_prehook):
        with register_hook(print) as handle:  # only a handle leads to the table of hooks
            hook_count += len(handle.hooks_dict_ref()) - 1
    return hook_count > 0


def is_accumulator_referenced(parameter: Tensor) -> bool:
    """Return whether a graph or a reducer keeps the `AccumulateGrad` node of `parameter` alive."""
    if not parameter.requires_grad or parameter.is_inference():
        return False
    _get_accumulator(parameter).metadata["fp8plan"] = True  # an unreferenced node is freed with this mark
    return _get_accumulator(parameter).metadata.pop("fp8plan", False)


def _get_accumulator(parameter: Tensor) -> Any:
    with torch.inference_mode(False), torch.enable_grad():
        return torch.autograd.graph.get_gradient_edge(parameter).node
