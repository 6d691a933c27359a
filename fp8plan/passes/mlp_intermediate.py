"""The joint-graph pass that saves the MLP intermediate in FP8, for the policy's `saved: fp8_inner`."""

import operator
from typing import Any

import torch
from torch import fx
from torch.utils.checkpoint import CheckpointPolicy

from fp8plan.formats import ALIGNMENT, E4M3
from fp8plan.kernels.cast import CAST_OP, CastArgs
from fp8plan.kernels.matmul import SCALED_MM_OP
from fp8plan.passes.elementwise import CONVERT_OP, aten
from fp8plan.passes.emit import emit_node
from fp8plan.passes.node_args import get_args, get_cast_args, get_first_arg, get_item_index, get_scaled_mm_args
from fp8plan.passes.producers import create_identity_prologue


def save_mlp_intermediate_in_fp8(graph: fx.Graph) -> None:
    """Make backward recompute an MLP's intermediate activations from one FP8 copy. Forward results are unchanged.

    Before:
        y = scaled_mm(..., saves_mlp_intermediate=True)
        h = activation(y)
        backward(y, h, cast(h))
    After:
        y  = scaled_mm(..., saves_mlp_intermediate=True)
        h  = activation(y)
        y8 = cast(y)                # the only saved tensor
        y2 = dequantize(y8)
        h2 = activation(y2)
        backward(y2, h2, cast(h2))

    The nodes after `y8` are marked for recomputation, which leaves `y8` as the partitioner's cheapest cut.
    """
    backward_nodes = _find_backward_nodes(graph)
    for matmul in graph.find_nodes(op="call_function", target=SCALED_MM_OP):
        is_checkpointed = "recompute" in matmul.meta  # then none of its activations are saved
        if get_scaled_mm_args(matmul).saves_mlp_intermediate and not is_checkpointed:
            _redirect_backward_users(graph, matmul, backward_nodes)
    graph.eliminate_dead_code()


def _find_backward_nodes(graph: fx.Graph) -> set[fx.Node]:
    """Return the nodes of the joint graph that depend on an incoming gradient, except for the output node."""
    backward_nodes: set[fx.Node] = set()
    for node in graph.nodes:
        if str(node.target).startswith("tangents") or not backward_nodes.isdisjoint(node.all_input_nodes):
            backward_nodes.add(node)
    return backward_nodes - {graph.output_node()}


def _redirect_backward_users(graph: fx.Graph, matmul: fx.Node, backward_nodes: set[fx.Node]) -> None:
    """Make `backward_nodes` read recomputed copies of the output of `matmul` and of the activations after it."""
    forward_nodes = _find_recomputable_nodes(matmul, backward_nodes)
    backward_users = sorted({user for node in forward_nodes for user in node.users if user in backward_nodes})
    if not backward_users:
        return
    subgraph = _RecomputedSubgraph(graph, matmul, forward_nodes)
    for user in backward_users:
        with graph.inserting_before(user):
            user.args = fx.map_arg(user.args, subgraph.recompute_node)


def _find_recomputable_nodes(matmul: fx.Node, backward_nodes: set[fx.Node]) -> set[fx.Node]:
    """Return `matmul` and the forward nodes that are cheap to compute from it, up to the next matmul."""
    nodes = {matmul}
    pending = [matmul]
    while pending:
        for user in pending.pop().users:
            if _is_cheap_to_recompute(user) and user not in backward_nodes and user not in nodes:
                nodes.add(user)
                pending.append(user)
    return nodes


def _is_cheap_to_recompute(node: fx.Node) -> bool:
    if node.target in (CAST_OP, operator.getitem, CONVERT_OP):
        return True
    return getattr(node.target, "is_view", False) or torch.Tag.pointwise in getattr(node.target, "tags", ())


def _get_output_parts(matmul: fx.Node) -> list[fx.Node]:
    """Return the parts of equal and aligned width into which the output of `matmul` is split, or else `[matmul]`."""
    split = next(iter(matmul.users))
    if split.target is not aten.split_with_sizes.default or len(matmul.users) != 1:
        return [matmul]
    widths = _get_split_widths(split)
    parts = sorted(split.users, key=get_item_index)
    if len(parts) == len(widths) and len(set(widths)) == 1 and widths[0] % ALIGNMENT == 0:
        return parts
    return [matmul]


def _get_split_widths(split: fx.Node) -> list[int]:
    _, widths, *_ = get_args(split)
    return widths


class _RecomputedSubgraph:
    """Saves the output of `matmul` in FP8, and emits copies of `forward_nodes` that are computed from that."""

    def __init__(self, graph: fx.Graph, matmul: fx.Node, forward_nodes: set[fx.Node]) -> None:
        self.graph = graph
        self.matmul = matmul
        self.forward_nodes = forward_nodes
        self.copies: dict[fx.Node, fx.Node] = {}

        # The cast reads the same parts as the activation function, so that `merge_cast_pairs` can merge the two.
        parts = _get_output_parts(matmul)
        prologue = create_identity_prologue(parts)
        cast_args = CastArgs(
            inputs=prologue.inputs,  # type: ignore[arg-type]
            prologue_exprs=prologue.exprs,
            dim=1,
            fp8_format=E4M3.name,
            granularity="tensor",
            row_major=True,
            transposed=False,
            scale=None,
            needs_column_sums=False,
        )
        with graph.inserting_before(max(parts).next):
            cast = emit_node(graph, CAST_OP, *cast_args)
            self.saved_qdata = emit_node(graph, operator.getitem, cast, 0)
            self.saved_scale = emit_node(graph, operator.getitem, cast, 1)

    def recompute_node(self, node: fx.Node) -> fx.Node:
        """Return the copy of `node`, which is emitted on first use, or `node` itself if it is outside the subgraph."""
        if node not in self.forward_nodes:
            return node
        if node not in self.copies:
            self.copies[node] = self._copy_node(node)
        return self.copies[node]

    def _copy_node(self, node: fx.Node) -> fx.Node:
        if node is self.matmul:
            return self._dequantize_columns(0, get_scaled_mm_args(node).column_count)
        if node.target is CAST_OP:
            return self._copy_cast(node)
        if node.target is operator.getitem:
            source = get_first_arg(node)
            if source.target is CAST_OP:
                return self._copy_cast_output(source, get_item_index(node))
            if source.target is aten.split_with_sizes.default and get_first_arg(source) is self.matmul:
                return self._dequantize_part(source, get_item_index(node))
        args = fx.map_arg(node.args, self.recompute_node)
        kwargs = fx.map_arg(node.kwargs, self.recompute_node)
        return self._emit_recomputed(node.target, *args, **kwargs)

    def _copy_cast(self, cast: fx.Node) -> fx.Node:
        """Copy the cast of the next matmul's input with only the transposed layout, since backward reads no other."""
        args = get_cast_args(cast)
        inputs = fx.map_arg(args.inputs, self.recompute_node)
        args = args._replace(inputs=inputs, row_major=False, transposed=True, needs_column_sums=False)
        return self._emit_recomputed(CAST_OP, *args)

    def _copy_cast_output(self, cast: fx.Node, index: int) -> fx.Node:
        """Select what replaces output `index` of `cast` from its copy, which returns the transpose and its scale."""
        transpose_index = 1 if get_cast_args(cast).row_major else 0
        copy_index = 0 if index == transpose_index else 1
        return self._emit_recomputed(operator.getitem, self.recompute_node(cast), copy_index)

    def _dequantize_part(self, split: fx.Node, index: int) -> fx.Node:
        """Dequantize only the columns of output `index` of `split`, so that these ops can fuse into its user."""
        widths = _get_split_widths(split)
        start = sum(widths[:index])
        return self._dequantize_columns(start, start + widths[index])

    def _dequantize_columns(self, start: int, end: int | fx.Node) -> fx.Node:
        # The partitioner doubles the cost of a tensor that only fusible ops read, so without this `detach` the FP8
        # copy would tie with the bf16 output.
        qdata = self._emit_recomputed(aten.detach.default, self.saved_qdata)
        row_count = get_scaled_mm_args(self.matmul).row_count
        qdata = self._emit_recomputed(aten.slice.Tensor, qdata, 0, 0, row_count)  # removes the padding
        qdata = self._emit_recomputed(aten.slice.Tensor, qdata, 1, start, end)
        unscaled_values = self._emit_recomputed(CONVERT_OP, qdata, torch.float32)
        values = self._emit_recomputed(aten.mul.Tensor, unscaled_values, self.saved_scale)
        return self._emit_recomputed(CONVERT_OP, values, torch.bfloat16)

    def _emit_recomputed(self, target: Any, *args: Any, **kwargs: Any) -> fx.Node:
        """Emit a node that the partitioner must compute in backward and may not save."""
        node = emit_node(self.graph, target, *args, **kwargs)
        node.meta.update(recompute=CheckpointPolicy.MUST_RECOMPUTE, ac_graph_id=0)
        return node
