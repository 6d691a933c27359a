"""The post-grad pass that fuses elementwise ops into the cast that reads their result."""

from torch import fx

from fp8plan.kernels.cast import CAST_OP
from fp8plan.passes.elementwise import aten
from fp8plan.passes.emit import pin_input_strides
from fp8plan.passes.node_args import get_args, get_cast_args
from fp8plan.passes.producers import build_prologue_exprs, create_identity_prologue, find_fusible_nodes

_MAX_INPUT_COUNT = 8


def fuse_cast_producers(graph: fx.Graph) -> None:
    """Move the elementwise ops that produce a cast's input into the cast's prologue.

    Before:
        s  = sigmoid(gate)
        h  = gate * s * up
        h8 = cast([h], ["x[0]"])
    After:
        h8 = cast([gate, up], ["x[0] * m.sigmoid(x[0]) * x[1]"])

    `h` is never written in bf16. The pass knows no model or activation function: norms, GELU, SwiGLU and their
    gradients all fuse by the same rule. A `cat` before the cast is replaced by one expression for each of its parts.
    """
    for cast in graph.find_nodes(op="call_function", target=CAST_OP):
        if list(get_cast_args(cast).prologue_exprs) == ["x[0]"]:
            _fuse_producers(cast)
    graph.eliminate_dead_code()


def fuse_backward_cast_producers(graph: fx.Graph) -> None:
    """Apply `fuse_cast_producers` to a backward graph, and leave each cast of a forward graph its bf16 input.

    A prologue skips the rounding to bf16, and which ops it absorbs depends on their other users. The same layer would
    give other results with an adapter than without, or in training than in evaluation.
    """
    if any(str(node.target).startswith("tangents") for node in graph.find_nodes(op="placeholder")):
        fuse_cast_producers(graph)
        return
    for cast in graph.find_nodes(op="call_function", target=CAST_OP):
        if list(get_cast_args(cast).prologue_exprs) == ["x[0]"]:
            pin_input_strides(cast)


def _fuse_producers(cast: fx.Node) -> None:
    args = get_cast_args(cast)
    matrix = args.inputs[0]
    if _is_removable_cat(matrix):
        parts, _ = get_args(matrix)
        removed_users = {cast, matrix}
    else:
        parts = [matrix]
        removed_users = {cast}
    group = find_fusible_nodes(parts, removed_users)
    prologue = build_prologue_exprs(parts, group, _MAX_INPUT_COUNT) or create_identity_prologue(parts)
    dim = 1 if len(parts) > 1 else args.dim
    cast.args = tuple(args._replace(inputs=prologue.inputs, prologue_exprs=prologue.exprs, dim=dim))
    pin_input_strides(cast)


def _is_removable_cat(node: fx.Node) -> bool:
    """Return whether `node` concatenates matrices along their columns, and only casts read the result."""
    if node.target is not aten.cat.default:
        return False
    _, *dim = node.args
    return dim in ([1], [-1]) and all(user.target is CAST_OP for user in node.users)
