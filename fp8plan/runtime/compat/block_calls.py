"""The private state of torch and transformers that shows who observes a block, and which call backward repeats."""

import sys
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.nn.modules import module as torch_module

_HOOK_TABLE_NAMES = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
OUTPUT_CAPTURE_MODULE = "transformers.utils.output_capturing"


def get_next_sequence_number() -> int:
    """Return the sequence number that the next autograd node of this thread will get."""
    return torch.autograd._get_sequence_nr()


def get_running_sequence_number() -> int | None:
    """Return the sequence number of the autograd node that this thread runs, or `None` outside backward."""
    node: Any = torch._C._current_autograd_node()
    return None if node is None else node._sequence_nr()


def iter_hooks(modules: Iterable[nn.Module]) -> Iterator[Callable[..., Any]]:
    """Yield the global module hooks, and the forward and backward hooks of `modules`."""
    for name in _HOOK_TABLE_NAMES:
        yield from getattr(torch_module, f"_global{name}").values()
    for attributes in map(vars, modules):
        for name in _HOOK_TABLE_NAMES:
            if attributes[name]:
                yield from attributes[name].values()


def get_defining_module(hook: Any) -> str:
    """Return the name of the Python module that defines `hook`."""
    while isinstance(hook, partial):
        hook = hook.func
    return getattr(hook, "__module__", None) or ""


def get_captured_outputs() -> dict[str, Any]:
    """Return the lists in which transformers collects values for this call's `output_*` arguments, by their names."""
    module = sys.modules.get(OUTPUT_CAPTURE_MODULE)
    return (module and module._active_collector.get()) or {}


def mark_length_dynamic(tensor: torch.Tensor) -> torch.Tensor:
    """Make Dynamo compile for any length of the 1-D `tensor` at once, and return it."""
    torch._dynamo.maybe_mark_dynamic(tensor, 0)
    return tensor
