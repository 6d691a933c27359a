"""Reads the example values of graph nodes and compares their sizes, which may be symbolic, without adding guards.

Dynamo's graph stores a node's example value in `meta["example_value"]`, and a graph of ATen ops in `meta["val"]`.
"""

from collections.abc import Iterable
from typing import Any

from torch import SymInt, Tensor, fx
from torch.fx.experimental.symbolic_shapes import statically_known_true

Size = int | SymInt


def get_example_value(node: fx.Node) -> Any:
    """Return the example value of `node` in Dynamo's graph, or `None` if it has none."""
    return node.meta.get("example_value")


def set_example_value(node: fx.Node, value: Tensor) -> None:
    """Give `node`, which a pass has added to Dynamo's graph, the example value that later passes read."""
    node.meta["example_value"] = value


def get_example_tensors(node: fx.Node) -> list[Tensor]:
    """Return the tensors in the example value of `node` in Dynamo's graph, which may be a list or a tuple."""
    value = get_example_value(node)
    elements = value if isinstance(value, list | tuple) else [value]
    return [element for element in elements if isinstance(element, Tensor)]


def get_fake_tensor(node: fx.Node) -> Tensor:
    """Return the example value of `node` in a graph of ATen ops."""
    return node.meta["val"]


def is_plain_fake_tensor(value: object) -> bool:
    """Return whether `value` is the example value of an ordinary tensor, and not of a subclass such as `DTensor`."""
    return type(value).__name__ == "FakeTensor"  # by name, because the class is private to torch


def is_statically_equal(first: Size, second: Size) -> bool:
    """Return whether two sizes are equal for all values of their symbols."""
    return statically_known_true(first == second)


def has_equal_sizes(first: Iterable[Size], second: Iterable[Size]) -> bool:
    """Return whether the sizes in `first` and `second` are statically equal in pairs, up to the end of the shorter."""
    return all(map(is_statically_equal, first, second))


def has_same_matrix_shape(value: Tensor, matrix: Tensor) -> bool:
    """Return whether `value` and `matrix` have the same shape once all dimensions but the last are flattened."""
    if value.ndim == 0 or matrix.ndim == 0:
        return False
    return is_statically_equal(value.shape[-1], matrix.shape[-1]) and is_statically_equal(value.numel(), matrix.numel())
