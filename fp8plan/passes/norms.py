"""The post-grad passes that rewrite the reductions of normalization layers.

A row sum reduces the last dimension, and a column sum reduces all other dimensions.
"""

import operator
from collections import defaultdict
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, fx

from fp8plan.kernels.norm import MAX_ROW_WIDTH, NORM_BACKWARD_OP
from fp8plan.ops.strides import compute_contiguous_strides
from fp8plan.passes.compat import stable_topological_sort
from fp8plan.passes.elementwise import CONVERT_OP, RESHAPE_OPS, aten
from fp8plan.passes.emit import depends_on, emit_node, pin_input_strides
from fp8plan.passes.node_args import get_args, get_first_arg, get_item_index
from fp8plan.passes.producers import build_prologue_exprs, can_compute_in_prologue, find_fusible_nodes, get_group_inputs
from fp8plan.passes.values import get_fake_tensor, has_equal_sizes, has_same_matrix_shape, is_statically_equal

_MAX_INPUT_COUNT = 12
_SUPPORTED_DTYPES = (torch.bfloat16, torch.float32)


def decompose_var_mean(graph: fx.Graph) -> None:
    """Compute the variance of each row in two reductions.

    Before:
        variance, mean = var_mean(x, -1)
    After:
        mean     = x.mean(-1)
        variance = ((x - mean) * (x - mean)).mean(-1)

    Inductor's single reduction divides for each element, which takes longer than reading a row again from the cache.
    """
    for node in graph.find_nodes(op="call_function", target=aten.var_mean.correction):
        x, *optional_dims = node.args
        value = get_fake_tensor(x)
        last_dim = [value.ndim - 1]
        if node.kwargs != {"correction": 0, "keepdim": True} or value.dtype != torch.float32:
            continue
        if optional_dims != [last_dim]:
            continue
        with graph.inserting_before(node):
            mean = emit_node(graph, aten.mean.dim, x, last_dim, True)
            deviation = emit_node(graph, aten.sub.Tensor, x, mean)
            squared_deviation = emit_node(graph, aten.mul.Tensor, deviation, deviation)
            variance = emit_node(graph, aten.mean.dim, squared_deviation, last_dim, True)
        outputs = (variance, mean)
        for getitem in list(node.users):
            getitem.replace_all_uses_with(outputs[get_item_index(getitem)])
    graph.eliminate_dead_code()


def fuse_norm_backward(graph: fx.Graph) -> None:
    """Compute the input gradient and the parameter gradients of a norm in one kernel.

    Before:
        a  = row_sum(g * w * x)
        dx = residual + f(g, w, x, a)
        dw = column_sum(g * x)
    After:
        dx, dw = norm_backward([g, w, x, residual], prologue_exprs)

    Each input is then read once. The pass matches only the reductions, so it applies to any kind of norm.
    """
    # For each input gradient, the row sums and the elementwise ops that lead from them to it.
    row_sum_nodes: dict[fx.Node, set[fx.Node]] = defaultdict(set)
    for row_sum in filter(_is_row_sum, _find_sums(graph)):
        chain = _find_single_user_chain(row_sum, can_compute_in_prologue)
        grad_input = chain[-1]
        if has_same_matrix_shape(get_fake_tensor(grad_input), _get_summed_tensor(row_sum)):
            row_sum_nodes[grad_input].update(chain)
    for grad_input in sorted(row_sum_nodes):
        _fuse_gradients(graph, grad_input, row_sum_nodes[grad_input])


def _fuse_gradients(graph: fx.Graph, grad_input: fx.Node, row_sum_nodes: set[fx.Node]) -> None:
    """Replace `grad_input` and the column sums over its inputs by `NORM_BACKWARD_OP`, if that supports them."""
    column_sums = _find_column_sums(graph, grad_input, row_sum_nodes)
    if not column_sums:
        return  # Inductor's kernel is then as fast
    roots = [grad_input, *map(get_first_arg, column_sums)]
    group = find_fusible_nodes(roots, set(column_sums), row_sum_nodes)
    prologue = build_prologue_exprs(roots, group, _MAX_INPUT_COUNT)
    if prologue is None:
        return

    matrix = get_fake_tensor(grad_input)
    inputs = [get_fake_tensor(node) for node in prologue.inputs]
    parameter_grads = [_find_single_user_chain(node, _is_reshape_or_conversion)[-1] for node in column_sums]
    output_dtypes = [get_fake_tensor(node).dtype for node in (grad_input, *parameter_grads)]
    shape_input_index = _find_input_with_same_rows(inputs, matrix)
    if shape_input_index is None or not _has_supported_strides(inputs, matrix):
        return
    if any(dtype not in _SUPPORTED_DTYPES for dtype in output_dtypes):
        return

    are_fp32 = [dtype == torch.float32 for dtype in output_dtypes]
    with graph.inserting_before(grad_input):
        fused = emit_node(graph, NORM_BACKWARD_OP, prologue.inputs, prologue.exprs, shape_input_index, are_fp32)
        pin_input_strides(fused)
        grad_input.replace_all_uses_with(emit_node(graph, operator.getitem, fused, 0))
        for index, parameter_grad in enumerate(parameter_grads, start=1):
            column_sum = emit_node(graph, operator.getitem, fused, index)
            shape = list(get_fake_tensor(parameter_grad).shape)
            parameter_grad.replace_all_uses_with(emit_node(graph, aten.reshape.default, column_sum, shape))
    stable_topological_sort(graph)  # the users of the column sums now depend on the inputs of `grad_input`
    graph.eliminate_dead_code()


def _find_column_sums(graph: fx.Graph, grad_input: fx.Node, row_sum_nodes: set[fx.Node]) -> list[fx.Node]:
    """Return the column sums that need no matrix besides those from which `grad_input` is computed."""
    matrix = get_fake_tensor(grad_input)
    all_nodes = set(graph.nodes)

    def find_source_matrices(node: fx.Node) -> set[fx.Node]:
        group = find_fusible_nodes([node], removed_users=all_nodes, required_nodes=row_sum_nodes)
        sources = get_group_inputs([node], group)
        return {source for source in sources if has_same_matrix_shape(get_fake_tensor(source), matrix)}

    available_matrices = find_source_matrices(grad_input)
    column_sums = []
    for node in _find_sums(graph):
        if not _is_column_sum(node, matrix) or depends_on(grad_input, node):
            continue
        needed_matrices = find_source_matrices(get_first_arg(node))
        if needed_matrices and needed_matrices <= available_matrices:
            column_sums.append(node)
    return column_sums


def _find_sums(graph: fx.Graph) -> list[fx.Node]:
    return graph.find_nodes(op="call_function", target=aten.sum.dim_IntList)


def _get_summed_tensor(sum_node: fx.Node) -> Tensor:
    return get_fake_tensor(get_first_arg(sum_node))


def _get_summed_dims(sum_node: fx.Node) -> list[int]:
    """Return the dimensions that `sum_node` lists, as sorted non-negative indices."""
    source, dims, *_ = get_args(sum_node)
    if dims is None:
        return []
    return sorted(dim % get_fake_tensor(source).ndim for dim in dims)


def _is_row_sum(sum_node: fx.Node) -> bool:
    """Return whether `sum_node` is a row sum with `keepdim=True` whose rows fit the kernel."""
    x = _get_summed_tensor(sum_node)
    if x.ndim < 2 or x.dtype not in _SUPPORTED_DTYPES:
        return False
    row_width = x.shape[-1]
    if not isinstance(row_width, int) or not 1 < row_width <= MAX_ROW_WIDTH:
        return False
    _, _, *optional_keepdim = sum_node.args
    return optional_keepdim == [True] and _get_summed_dims(sum_node) == [x.ndim - 1]


def _is_column_sum(sum_node: fx.Node, matrix: Tensor) -> bool:
    """Return whether `sum_node` is a column sum of a tensor of the size of `matrix`."""
    x = _get_summed_tensor(sum_node)
    if x.ndim < 2 or x.dtype not in _SUPPORTED_DTYPES:
        return False
    return has_same_matrix_shape(x, matrix) and _get_summed_dims(sum_node) == list(range(x.ndim - 1))


def _find_single_user_chain(node: fx.Node, predicate: Callable[[fx.Node], bool]) -> list[fx.Node]:
    """Return `node`, its only user, that node's only user and so on, for as long as the users satisfy `predicate`."""
    chain = [node]
    while len(chain[-1].users) == 1:
        (user,) = chain[-1].users
        if not predicate(user):
            break
        chain.append(user)
    return chain


def _is_reshape_or_conversion(node: fx.Node) -> bool:
    return node.target in (*RESHAPE_OPS, CONVERT_OP) and get_fake_tensor(node).dtype in _SUPPORTED_DTYPES


def _find_input_with_same_rows(inputs: Sequence[Tensor], matrix: Tensor) -> int | None:
    """Return the index of an input with the leading sizes of `matrix`. The op derives its output's shape from it."""
    for index, value in enumerate(inputs):
        if value.ndim == matrix.ndim and has_equal_sizes(value.shape[:-1], matrix.shape[:-1]):
            return index
    return None


def _has_supported_strides(inputs: Sequence[Tensor], matrix: Tensor) -> bool:
    """Return whether the output `matrix` is contiguous, and each input of its size can be viewed as two-dimensional."""
    full_size_inputs = [value for value in inputs if has_same_matrix_shape(value, matrix)]
    return _is_contiguous(matrix) and all(value.ndim == 2 or _is_contiguous(value) for value in full_size_inputs)


def _is_contiguous(value: Tensor) -> bool:
    """Return whether `value` is statically known to be contiguous. `Tensor.is_contiguous` would add guards."""
    contiguous_strides = compute_contiguous_strides(value.shape)
    return all(
        is_statically_equal(size, 1) or is_statically_equal(stride, contiguous_stride)
        for size, stride, contiguous_stride in zip(value.shape, value.stride(), contiguous_strides, strict=True)
    )
