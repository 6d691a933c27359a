"""Names the arguments of a block's call, so that the analysis and the runtime can find and replace the same ones.

An argument's path is the name of its parameter, followed by an index for an element of a tuple or list:
`position_embeddings.0`.
"""

import inspect
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

from torch import nn

from fp8plan.trace.inputs import Inputs

CONSTANT_TYPES = (bool, int, float, str, type(None))
_POSITIONAL_KINDS = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)
_IGNORED_FLAGS = ("use_cache",)
"""Without a cache among the arguments, this flag has no effect."""


def get_parameters(block: nn.Module) -> Mapping[str, inspect.Parameter]:
    """Return the parameters of the `forward` of the class of `block`, after `self`."""
    return _get_method_parameters(type(block).forward)


@cache
def _get_method_parameters(method: Any) -> Mapping[str, inspect.Parameter]:
    return dict(list(inspect.signature(method).parameters.items())[1:])


@cache
def _get_positional_names(method: Any, argument_count: int) -> Sequence[str]:
    parameters = _get_method_parameters(method)
    names = [name for name, parameter in parameters.items() if parameter.kind in _POSITIONAL_KINDS]
    names += [f"args[{index}]" for index in range(argument_count - len(names))]
    return names[:argument_count]


def flatten_arguments(block: nn.Module, inputs: Inputs) -> dict[str, Any]:
    """Return the arguments of a call of `block` by their paths."""
    names = _get_positional_names(type(block).forward, len(inputs.args))
    arguments: dict[str, Any] = {}
    for name, value in (*zip(names, inputs.args, strict=True), *inputs.kwargs.items()):
        if type(value) in (tuple, list):
            arguments.update((f"{name}.{index}", element) for index, element in enumerate(value))
        else:
            arguments[name] = value
    return arguments


def replace_arguments(block: nn.Module, inputs: Inputs, replacements: Mapping[str, Any]) -> Inputs:
    """Return `inputs`, a call of `block`, with `replacements` in place of the arguments at their paths."""

    def replace_argument(name: str, value: Any) -> Any:
        if type(value) in (tuple, list):
            return type(value)(replacements.get(f"{name}.{index}", element) for index, element in enumerate(value))
        return replacements.get(name, value)

    names = _get_positional_names(type(block).forward, len(inputs.args))
    args = tuple(map(replace_argument, names, inputs.args))
    return Inputs(args, {name: replace_argument(name, value) for name, value in inputs.kwargs.items()})


def list_enabled_flags(block: nn.Module, arguments: Mapping[str, Any]) -> tuple[str, ...]:
    """Return the named parameters of `block.forward` that are `True` in `arguments`. Each may select other code."""
    return tuple(
        name
        for name, parameter in get_parameters(block).items()
        if arguments.get(name, parameter.default) is True and name not in _IGNORED_FLAGS
    )
