"""Reads the arguments of graph nodes by name.

The ops' named tuples declare tensors and integers, but in a graph those fields hold nodes, so they are returned as
`Any`. Convert a named tuple with `tuple()` before storing it in `node.args`, or its class enters the generated code.
"""

from typing import Any

from torch import fx

from fp8plan.kernels.cast import CastArgs
from fp8plan.kernels.matmul import ScaledMmArgs
from fp8plan.ops.library import LinearArgs


def get_args(node: fx.Node) -> tuple[Any, ...]:
    """Return `node.args` without FX's union type, for a caller that knows the op's schema and unpacks them."""
    return node.args


def get_first_arg(node: fx.Node) -> fx.Node:
    """Return the node that `node` operates on: `self` of an ATen op or a method, or the container of a `getitem`."""
    return get_args(node)[0]


def get_item_index(getitem: fx.Node) -> int:
    """Return the index that a call of `operator.getitem` selects."""
    _, index = get_args(getitem)
    return index


def get_cast_args(node: fx.Node) -> Any:
    """Return the `CastArgs` of a call of `CAST_OP`."""
    return CastArgs(*get_args(node))


def get_scaled_mm_args(node: fx.Node) -> Any:
    """Return the `ScaledMmArgs` of a call of `SCALED_MM_OP`."""
    return ScaledMmArgs(*get_args(node))


def get_linear_args(node: fx.Node) -> Any:
    """Return the `LinearArgs` of a call of `FP8_LINEAR_OP`."""
    return LinearArgs(*get_args(node))
