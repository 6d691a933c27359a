"""The post-grad pass that merges two casts of the same inputs into one kernel."""

import operator
from collections.abc import Mapping, Sequence
from itertools import combinations

from torch import fx

from fp8plan.formats import ALIGNMENT
from fp8plan.kernels.cast import CAST_OP, MULTI_CAST_OP
from fp8plan.kernels.prologue import PointwiseInput, remap_inputs
from fp8plan.passes.compat import stable_topological_sort
from fp8plan.passes.emit import depends_on, emit_node, pin_input_strides
from fp8plan.passes.node_args import get_cast_args, get_item_index
from fp8plan.passes.values import get_fake_tensor, has_equal_sizes, is_statically_equal

_MatrixShape = tuple[int, int]


def merge_cast_pairs(graph: fx.Graph) -> None:
    """Merge pairs of casts that read the same matrices, so that those are read once.

    Before:
        y8 = cast([gate, up], ["x[0]", "x[1]"])
        h8 = cast([gate, up], ["silu(x[0]) * x[1]"])
    After:
        y8, h8 = casts([gate, up], ["x[0]", "x[1]", "silu(x[0]) * x[1]"])

    Each cast keeps its format, layouts and scale. The MLP intermediate is thus saved in FP8, and recomputed from that
    copy together with its gradient, without an additional read.
    """
    part_shapes: dict[fx.Node, _MatrixShape] = {}  # of the casts that can still be merged
    for cast in graph.find_nodes(op="call_function", target=CAST_OP):
        shape = _get_part_shape(cast)
        if shape is not None:
            part_shapes[cast] = shape

    for first, second in combinations(sorted(part_shapes), 2):
        if first in part_shapes and second in part_shapes and _should_merge_casts(first, second, part_shapes):
            del part_shapes[first]
            del part_shapes[second]
            _merge_casts(graph, [first, second])


def _get_part_shape(cast: fx.Node) -> _MatrixShape | None:
    """Return the shape of each part of `cast`, or `None` if `MULTI_CAST_OP` does not support this cast.

    It supports casts that compute a tensorwise scale, and whose parts have one shape and are joined along the columns.
    """
    args = get_cast_args(cast)
    if args.granularity != "tensor" or args.scale is not None:
        return None
    if len(args.prologue_exprs) > 1 and args.dim != 1:
        return None
    inputs = [get_fake_tensor(node) for node in args.inputs]
    shape, *other_shapes = [PointwiseInput(inputs, [expr]).get_shape() for expr in args.prologue_exprs]
    _, column_count = shape
    if not is_statically_equal(column_count % ALIGNMENT, 0):
        return None
    return shape if all(has_equal_sizes(shape, other_shape) for other_shape in other_shapes) else None


def _should_merge_casts(first: fx.Node, second: fx.Node, part_shapes: Mapping[fx.Node, _MatrixShape]) -> bool:
    """Return whether two casts share a full-size input, have parts of one shape, and are independent."""
    shape = part_shapes[first]
    second_inputs = get_cast_args(second).inputs
    shared_inputs = [get_fake_tensor(node) for node in get_cast_args(first).inputs if node in second_inputs]
    shares_matrix = any(has_equal_sizes(PointwiseInput([value]).get_shape(), shape) for value in shared_inputs)
    return shares_matrix and has_equal_sizes(shape, part_shapes[second]) and not depends_on(second, first)


def _merge_casts(graph: fx.Graph, casts: Sequence[fx.Node]) -> None:
    """Replace `casts`, which are in graph order, by one call of `MULTI_CAST_OP`."""
    all_args = [get_cast_args(cast) for cast in casts]
    inputs = list(dict.fromkeys(node for args in all_args for node in args.inputs))
    prologue_exprs = []
    part_counts = []
    fp8_formats = []
    flags = []
    for args in all_args:
        new_indices = [inputs.index(node) for node in args.inputs]
        prologue_exprs += [remap_inputs(expr, new_indices) for expr in args.prologue_exprs]
        part_counts.append(len(args.prologue_exprs))
        fp8_formats.append(args.fp8_format)
        flags += [args.row_major, args.transposed, args.needs_column_sums]
    with graph.inserting_before(casts[-1]):
        merged = emit_node(graph, MULTI_CAST_OP, inputs, prologue_exprs, part_counts, fp8_formats, flags)
    pin_input_strides(merged)

    output_offset = 0
    for cast in casts:
        for getitem in list(cast.users):
            assert getitem.target is operator.getitem
            getitem.args = (merged, output_offset + get_item_index(getitem))
        output_offset += len(cast.meta["val"])
        graph.erase_node(cast)
    stable_topological_sort(graph)  # the users of the first cast now depend on the inputs of the second
