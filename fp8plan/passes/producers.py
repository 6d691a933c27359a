"""Translates the elementwise ops that produce some matrices into prologue expressions over their inputs.

The matrices are the `roots`. The ops that a kernel will compute on its way to them form the fusion `group`.
"""

from collections.abc import Container, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from fp8plan.passes.elementwise import RESHAPE_OPS, aten, get_expr_template
from fp8plan.passes.values import get_fake_tensor, has_same_matrix_shape, is_statically_equal

_MAX_EXPR_LENGTH = 4000
"""The limit in characters. An expression repeats each value that it uses twice, so a deep chain grows exponentially."""
_ROW_SUM_TEMPLATE = "m.sum(m.where(inside, {0}, 0.0), 1, True)"
_IDENTITY_TEMPLATE = "{0}"
_SHAPE_OPS = (*RESHAPE_OPS, aten.expand.default)
"""The ops whose first argument is a tensor and whose other arguments are sizes."""


class Prologue(NamedTuple):
    """The nodes that a kernel reads, and for each root an expression in which `x[i]` is `inputs[i]`."""

    inputs: list[fx.Node]
    exprs: list[str]


def create_identity_prologue(roots: Sequence[fx.Node]) -> Prologue:
    """Return the prologue that reads `roots` and computes nothing."""
    return Prologue(list(roots), [f"x[{index}]" for index in range(len(roots))])


def can_compute_in_prologue(node: fx.Node) -> bool:
    """Return whether a prologue expression can compute `node` from its operands."""
    operands = _get_operands(node)
    if node.target in RESHAPE_OPS:
        return has_same_matrix_shape(get_fake_tensor(operands[0]), get_fake_tensor(node))
    if node.target is not aten.expand.default and get_expr_template(node) is None:
        return False
    return all(_can_broadcast(operand.meta.get("val"), get_fake_tensor(node)) for operand in operands)


def find_fusible_nodes(
    roots: Sequence[fx.Node], removed_users: Container[fx.Node], required_nodes: Container[fx.Node] = ()
) -> set[fx.Node]:
    """Return the fusion group of `roots`: the producers that have no other user, or that cost no additional read.

    `removed_users` do not count as users, because the rewrite deletes them. `required_nodes` join the group in any
    case: they are sums along rows and the ops that follow those.
    """
    group: set[fx.Node] = set()
    pending = set(roots)
    while pending:
        node = max(pending)  # the last in graph order, so that all its users are already decided
        pending.remove(node)
        if node in required_nodes or _should_fuse_node(node, roots, group, removed_users):
            group.add(node)
            pending.update(_get_operands(node))
    return group


def get_group_inputs(roots: Sequence[fx.Node], group: set[fx.Node]) -> list[fx.Node]:
    """Return the nodes outside `group` that a kernel must read to compute `roots`, without duplicates."""
    candidates = list(roots)
    for node in sorted(group):
        candidates += _get_operands(node)
    return list(dict.fromkeys(node for node in candidates if node not in group))


def build_prologue_exprs(roots: Sequence[fx.Node], group: set[fx.Node], max_input_count: int) -> Prologue | None:
    """Return the prologue that computes `roots` through `group`, or `None` if it would cost more than it saves."""
    inputs = get_group_inputs(roots, group)
    # Reading an fp32 intermediate would force it into memory, at twice the size of a bf16 result.
    if len(inputs) > max_input_count or any(_is_fp32_intermediate(node, roots) for node in inputs):
        return None
    exprs = {node: f"x[{index}]" for index, node in enumerate(inputs)}
    for node in sorted(group):
        exprs[node] = _format_node(node, exprs)
        if len(exprs[node]) > _MAX_EXPR_LENGTH:
            return None
    return Prologue(inputs, [exprs[root] for root in roots])


def _get_operands(node: fx.Node) -> list[fx.Node]:
    """Return the inputs of `node` without those that only give the sizes of its result."""
    return node.all_input_nodes[:1] if node.target in _SHAPE_OPS else node.all_input_nodes


def _can_broadcast(value: Any, matrix: Tensor) -> bool:
    """Return whether `value` is a tensor with one value for each element, row or column of `matrix`, or one for all."""
    if not isinstance(value, Tensor) or value.device != matrix.device or value.dtype == torch.float64:
        return False
    if has_same_matrix_shape(value, matrix) or is_statically_equal(value.numel(), 1):
        return True
    column_count = matrix.shape[-1]
    if is_statically_equal(value.shape[-1], 1) and is_statically_equal(value.numel() * column_count, matrix.numel()):
        return True  # one value for each row
    return is_statically_equal(value.shape[-1], column_count) and is_statically_equal(value.numel(), column_count)


def _should_fuse_node(
    node: fx.Node, roots: Sequence[fx.Node], group: set[fx.Node], removed_users: Container[fx.Node]
) -> bool:
    if not can_compute_in_prologue(node):
        return False
    value = get_fake_tensor(node)
    operands = _get_operands(node)
    full_size_count = sum(has_same_matrix_shape(get_fake_tensor(operand), value) for operand in operands)
    if not _has_root_shape(node, roots):
        # Fuse a unary op on a vector, since a separate kernel for it would be all launch overhead.
        return full_size_count == len(operands) == 1
    if full_size_count <= 1:
        return full_size_count == 1  # the kernel reads that operand instead of `node`, at the same cost
    return all(user in group or user in removed_users for user in node.users)


def _has_root_shape(node: fx.Node, roots: Sequence[fx.Node]) -> bool:
    return any(has_same_matrix_shape(get_fake_tensor(node), get_fake_tensor(root)) for root in roots)


def _is_fp32_intermediate(node: fx.Node, roots: Sequence[fx.Node]) -> bool:
    """Return whether `node` is a full-size elementwise result in fp32, which Inductor would otherwise never store."""
    return get_fake_tensor(node).itemsize > 2 and get_expr_template(node) is not None and _has_root_shape(node, roots)


def _format_node(node: fx.Node, exprs: Mapping[fx.Node, str]) -> str:
    """Return the expression of `node`. `exprs` holds the expressions of its operands."""
    if node.target is aten.sum.dim_IntList:
        template = _ROW_SUM_TEMPLATE
    else:
        template = get_expr_template(node) or _IDENTITY_TEMPLATE  # reshapes and expands leave the values unchanged
    return template.format(*(_format_argument(arg, exprs) for arg in node.args))


def _format_argument(arg: fx.node.Argument, exprs: Mapping[fx.Node, str]) -> str | None:
    """Return the expression of `arg`, or `None` for an argument that no template uses, such as a shape or a dtype."""
    if isinstance(arg, fx.Node):
        return exprs.get(arg)
    if isinstance(arg, int | float):
        return repr(float(arg))
    return None
