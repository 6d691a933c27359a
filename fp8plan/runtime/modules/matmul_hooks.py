"""Lets `check` and the monitor intercept every planned matmul. The blocks of a hooked model run eagerly."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor, nn

from fp8plan.kernels.linear import Recipe, create_weight_input


class MatmulCall(NamedTuple):
    """The arguments of one planned matmul, with the module and the path of its weight."""

    module: nn.Module
    path: tuple[str, ...]
    x: Tensor
    weight: Tensor
    bias: Tensor | None
    quantized_weights: tuple[Tensor, ...]
    recipe: Recipe

    def dequantize_weight(self) -> Tensor:
        """Return the weight in bf16, whichever way it is stored."""
        return create_weight_input([self.weight.detach()], self.quantized_weights).materialize_matrix(torch.bfloat16)


MatmulHook: TypeAlias = Callable[[MatmulCall], Tensor | None]
"""Returns the result of a matmul, or `None` to let it run as planned."""

_active_hooks: list[tuple[frozenset[nn.Module], MatmulHook]] = []
"""Pairs of a model's modules and its hook. This is global, because recomputation runs on autograd's thread."""


def get_matmul_hook(module: nn.Module) -> MatmulHook | None:
    """Return the newest active hook of the model that contains `module`, or `None` if it has none."""
    for modules, hook in _active_hooks[::-1]:  # a copy, since other threads may change the list
        if module in modules:
            return hook
    return None


@contextmanager
def use_matmul_hook(model: nn.Module, hook: MatmulHook) -> Iterator[None]:
    """Make `hook` the active one for the modules of `model`, for the duration of the context."""
    entry = (frozenset(model.modules()), hook)
    _active_hooks.append(entry)
    try:
        yield
    finally:
        _active_hooks.remove(entry)
