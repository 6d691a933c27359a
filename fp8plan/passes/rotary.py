"""The post-grad pass that fuses the backward of a rotary position embedding (RoPE) into the following cast."""

import sys
from typing import Any, NamedTuple

from torch import fx

from fp8plan.kernels.cast import CAST_OP
from fp8plan.kernels.prologue import compact_inputs, get_input_indices
from fp8plan.passes.compat import MULTIPLE, CallFunction, Ignored, KeywordArg
from fp8plan.passes.elementwise import aten
from fp8plan.passes.emit import emit_node, pin_input_strides
from fp8plan.passes.node_args import get_cast_args, get_first_arg
from fp8plan.passes.values import get_fake_tensor, has_equal_sizes, is_statically_equal

_SUPPORTED_HEAD_DIMS = (16, 32, 64, 128)
"""A tile of the cast kernel must hold complete heads."""
_SWAP_HEADS_AND_TOKENS = [0, 2, 1, 3]
_HEAD_DIM_AXIS = 3


class _RopeMatch(NamedTuple):
    """The values that `_ROPE_BACKWARD_PATTERN` captures. `grad` has the shape [batch, heads, tokens, head_dim]."""

    grad: fx.Node
    cos: fx.Node
    sin: fx.Node
    half_dim: int
    head_dim: int


def _build_rope_backward_pattern() -> Any:
    """Return the pattern of ops that autograd generates for `x * cos + rotate_half(x) * sin`."""
    grad, cos, sin, half_dim, head_dim = map(KeywordArg, _RopeMatch._fields)
    grad_sin = CallFunction(aten.mul.Tensor, grad, sin, _users=2)
    first_half = CallFunction(aten.slice.Tensor, grad_sin, _HEAD_DIM_AXIS, 0, half_dim)
    second_half = CallFunction(aten.slice.Tensor, grad_sin, _HEAD_DIM_AXIS, half_dim, head_dim)
    negated_first_half = CallFunction(aten.neg.default, first_half)
    zeros = CallFunction(aten.full.default, Ignored(), 0, _users=MULTIPLE)
    rotated = CallFunction(
        aten.add.Tensor,
        CallFunction(aten.slice_scatter.default, zeros, negated_first_half, _HEAD_DIM_AXIS, half_dim, sys.maxsize),
        CallFunction(aten.slice_scatter.default, zeros, second_half, _HEAD_DIM_AXIS, 0, half_dim),
    )
    grad_input = CallFunction(aten.add.Tensor, rotated, CallFunction(aten.mul.Tensor, grad, cos))
    return CallFunction(aten.permute.default, grad_input, _SWAP_HEADS_AND_TOKENS)


_ROPE_BACKWARD_PATTERN = _build_rope_backward_pattern()


def fuse_rope_backward(graph: fx.Graph) -> None:
    """Move the backward of `rotate_half` RoPE into the prologue of the tensorwise cast that reads its result.

    Before:
        a, b = split_halves(g * sin)
        dq   = g * cos + cat(b, -a)
        dq8  = cast([dq], ["x[0]"])
    After:
        dq8  = cast([g, cos, sin], ["x[0] * x[1] + rotate_half(x[0] * x[2], half=64)"])

    The cast reads attention's gradient without a copy, and repeats the tables for each head and sequence.
    """
    for cast in graph.find_nodes(op="call_function", target=CAST_OP):
        if get_cast_args(cast).granularity == "tensor":
            _fuse_into_cast(graph, cast)
    graph.eliminate_dead_code()


def _fuse_into_cast(graph: fx.Graph, cast: fx.Node) -> None:
    """Rewrite each expression of `cast` that only reads an input, if that input is the result of RoPE's backward."""
    args = get_cast_args(cast)
    inputs_by_expr = {f"x[{index}]": node for index, node in enumerate(args.inputs)}
    matches = [
        _match_rope_backward(inputs_by_expr[expr]) if expr in inputs_by_expr else None for expr in args.prologue_exprs
    ]
    if all(match is None for match in matches):
        return

    inputs = list(args.inputs)
    exprs = []
    for expr, match in zip(args.prologue_exprs, matches, strict=True):
        if match is None:
            exprs.append(expr)
            continue
        with graph.inserting_before(cast):
            operands = [_emit_grad_matrix(graph, match), match.cos, match.sin]
        inputs += operands
        grad, cos, sin = (f"x[{inputs.index(operand)}]" for operand in operands)
        exprs.append(f"({grad} * {cos} + rotate_half({grad} * {sin}, half={match.half_dim}))")

    used_indices = get_input_indices(" ".join(exprs))
    used_inputs = [inputs[index] for index in used_indices]
    compacted_exprs = [compact_inputs(expr, used_indices) for expr in exprs]
    cast.args = tuple(args._replace(inputs=used_inputs, prologue_exprs=compacted_exprs))
    pin_input_strides(cast)


def _match_rope_backward(matrix: fx.Node) -> _RopeMatch | None:
    """Return the operands of RoPE's backward if `matrix` is its result, with all heads of a token in one row."""
    node = matrix
    while node.target in (aten.reshape.default, aten.clone.default) and sum(map(_is_data_user, node.users)) == 1:
        node = get_first_arg(node)
    pattern_match = _ROPE_BACKWARD_PATTERN.match(node)
    if not pattern_match:
        return None

    match = _RopeMatch(**pattern_match.kwargs)
    _, head_count, token_count, head_dim = get_fake_tensor(match.grad).shape
    if not isinstance(head_dim, int) or head_dim not in _SUPPORTED_HEAD_DIMS:
        return None
    if match.half_dim * 2 != head_dim or match.head_dim != head_dim:
        return None
    if not is_statically_equal(get_fake_tensor(matrix).shape[-1], head_count * head_dim):
        return None
    return match if all(_is_rope_table(table, token_count, head_dim) for table in (match.cos, match.sin)) else None


def _is_rope_table(table: fx.node.Argument, token_count: int, head_dim: int) -> bool:
    """Return whether `table` is a tensor of the shape [batch or 1, 1, `token_count`, `head_dim`]."""
    if not isinstance(table, fx.Node):
        return False
    shape = get_fake_tensor(table).shape
    return len(shape) == 4 and has_equal_sizes(shape[1:], (1, token_count, head_dim))


def _is_data_user(user: fx.Node) -> bool:
    """Return whether `user` needs the values of its input, and not only the sizes."""
    if user.target is aten.reshape.default:
        return any(map(_is_data_user, user.users))
    return user.target is not aten.sym_size.int


def _emit_grad_matrix(graph: fx.Graph, match: _RopeMatch) -> fx.Node:
    """Emit `match.grad` as a matrix of the shape [batch * tokens, heads * head_dim]."""
    token_major_grad = emit_node(graph, aten.permute.default, match.grad, _SWAP_HEADS_AND_TOKENS)
    _, _, head_count, _ = get_fake_tensor(token_major_grad).shape
    return emit_node(graph, aten.reshape.default, token_major_grad, [-1, int(head_count) * match.head_dim])
