"""The pre-grad pass that merges linear layers with a common input into one matmul."""

import operator
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx

from fp8plan.ops.library import FP8_LINEAR_OP
from fp8plan.passes.node_args import get_args, get_first_arg, get_linear_args
from fp8plan.passes.values import get_example_tensors, get_example_value, has_equal_sizes, is_plain_fake_tensor
from fp8plan.trace.calls import SDPA

_NATIVE_LINEAR = torch._C._nn.linear
"""The function that `F.linear` normally is. That public name is reassigned under DeepSpeed's ZeRO-3."""
_MAX_SMALL_OUT_FEATURES = 256
"""The number of output features up to which a bf16 matmul takes as long as reading its input."""


def merge_sibling_linears(graph: fx.Graph) -> None:
    """Merge the calls of `FP8_LINEAR_OP` that read the same input. The weights stay separate parameters.

    Before:
        q = linear(x, [wq])
        k = linear(x, [wk])
        v = linear(x, [wv])
    After:
        q, k, v = linear(x, [wq, wk, wv])

    One cast stacks the weights, one larger matmul replaces three, and backward no longer sums three gradients of `x`.
    Calls of `F.linear` with few output features, such as the down-projections of LoRA adapters, are merged too.
    """
    mutated_storages = _find_mutated_storages(graph)
    # A key is the function that merges the group, followed by everything that its nodes must have in common.
    sibling_groups: dict[tuple[Any, ...], list[fx.Node]] = defaultdict(list)
    region_index = 0
    for node in graph.nodes:
        if _is_mergeable_fp8_linear(node, mutated_storages):
            args = get_linear_args(node)
            options = (len(args.quantized_weights), tuple(args.recipe), _is_attention_projection(node))
            sibling_groups[_merge_fp8_linears, region_index, args.x, options].append(node)
        elif _is_mergeable_small_linear(node, mutated_storages):
            weight_dtype = get_example_value(_get_native_weight(node)).dtype
            sibling_groups[_merge_small_linears, region_index, get_first_arg(node), weight_dtype].append(node)
        elif node.op == "call_function" and get_example_value(node) is None:
            region_index += 1  # a change of grad mode or autocast, across which no op may move

    for (merge_group, *_), siblings in sibling_groups.items():
        if len(siblings) > 1:
            merge_group(graph, siblings)


def _find_mutated_storages(graph: fx.Graph) -> set[int]:
    """Return the IDs of the storages that `graph` writes in place.

    An in-place op increments the version counter of the example tensor, whichever syntax the model uses for it.
    """
    tensors = (tensor for node in graph.nodes for tensor in get_example_tensors(node))
    return {id(tensor.untyped_storage()) for tensor in tensors if not tensor.is_inference() and tensor._version > 0}


def _get_storage_ids(node: fx.Node) -> set[int]:
    return {id(tensor.untyped_storage()) for tensor in get_example_tensors(node)}


def _get_native_weight(linear: fx.Node) -> fx.Node:
    """Return the weight of a call of `F.linear` with positional arguments."""
    _, weight, *_ = get_args(linear)
    return weight


def _is_mergeable_fp8_linear(node: fx.Node, mutated_storages: set[int]) -> bool:
    if node.target is not FP8_LINEAR_OP:
        return False
    args = get_linear_args(node)
    biases = [bias for bias in args.biases if bias is not None]
    return _can_move_linear(node, [*args.weights, *biases], mutated_storages)


def _is_mergeable_small_linear(node: fx.Node, mutated_storages: set[int]) -> bool:
    """Return whether `node` is a call of `F.linear` without a bias and with few output features that can be merged."""
    if node.target is not _NATIVE_LINEAR or node.kwargs:
        return False
    _, weight_node, *optional_bias = get_args(node)
    if optional_bias not in ([], [None]):
        return False
    weight = get_example_value(weight_node)
    if not is_plain_fake_tensor(weight) or weight.ndim != 2 or len(weight) > _MAX_SMALL_OUT_FEATURES:
        return False
    return _can_move_linear(node, [weight_node], mutated_storages)


def _can_move_linear(linear: fx.Node, parameters: Sequence[fx.Node], mutated_storages: set[int]) -> bool:
    """Return whether `parameters` are inputs of the graph, and nothing mutates the input or output of `linear`."""
    if any(parameter.op not in ("placeholder", "get_attr") for parameter in parameters):
        return False
    return mutated_storages.isdisjoint(_get_storage_ids(get_first_arg(linear)) | _get_storage_ids(linear))


def _is_attention_projection(linear: fx.Node) -> bool:
    """Return whether the output of `linear` reaches SDPA without passing through another `FP8_LINEAR_OP`.

    Such layers are not merged with those of a parallel MLP. The MLP's activations would be saved for backward as a
    slice of the merged output, and would keep the query, key and value alive too.
    """
    visited = {linear}
    pending = [linear]
    while pending:
        node = pending.pop()
        users = [user for user in node.users if user not in visited and user.target is not FP8_LINEAR_OP]
        if any(user.target is SDPA for user in users):
            return True
        visited.update(users)
        pending += users
    return False


def _merge_fp8_linears(graph: fx.Graph, siblings: Sequence[fx.Node]) -> None:
    all_args = [get_linear_args(linear) for linear in siblings]
    merged_args = all_args[0]._replace(
        weights=[weight for args in all_args for weight in args.weights],
        quantized_weights=[tensor for args in all_args for tensor in args.quantized_weights],
        biases=[bias for args in all_args for bias in args.biases],
    )
    with graph.inserting_before(siblings[0]):
        merged = graph.call_function(FP8_LINEAR_OP, tuple(merged_args))

    # Either all outputs stay slices or none does: a saved slice would keep the columns of the copied outputs alive.
    can_stay_slices = all(_is_only_viewed_for_sdpa(output) for linear in siblings for output in linear.users)
    for index, linear in enumerate(siblings):
        for output in list(linear.users):  # the `getitem` that unpacks the op's list of one tensor
            output.args = (merged, index)
            if not can_stay_slices:
                _make_contiguous_if_aliased(graph, output)
        graph.erase_node(linear)


def _merge_small_linears(graph: fx.Graph, siblings: Sequence[fx.Node]) -> None:
    weights = [_get_native_weight(linear) for linear in siblings]
    out_features = [len(get_example_value(weight)) for weight in weights]
    with graph.inserting_before(siblings[0]):
        merged_weight = graph.call_function(torch.cat, (weights,))
        merged = graph.call_function(_NATIVE_LINEAR, (get_first_arg(siblings[0]), merged_weight))
        outputs = graph.call_method("split", (merged, out_features, -1))
    for index, linear in enumerate(siblings):
        linear.target = operator.getitem
        linear.args = (outputs, index)
        _make_contiguous_if_aliased(graph, linear)


def _make_contiguous_if_aliased(graph: fx.Graph, output: fx.Node) -> None:
    """Insert `contiguous` after `output`, which is now a slice of the merged output, if it is viewed or returned.

    Arithmetic accepts any strides, but `view` may not.
    """
    storage_ids = _get_storage_ids(output)
    if any(user.op == "output" or _get_storage_ids(user) & storage_ids for user in output.users):
        with graph.inserting_after(output):
            contiguous_output = graph.call_method("contiguous", (output,))
        output.replace_all_uses_with(contiguous_output, lambda user: user is not contiguous_output)


def _is_only_viewed_for_sdpa(node: fx.Node) -> bool:
    """Return whether the values of `node` reach only SDPA, through views that are also valid on a column slice."""
    value = get_example_value(node)
    for user in node.users:
        user_value = get_example_value(user)
        if not isinstance(value, Tensor) or not isinstance(user_value, Tensor):
            is_allowed = user.target == "size"
        elif user.target is SDPA:
            is_allowed = True
        else:
            is_allowed = _is_head_view(user, value) and _is_only_viewed_for_sdpa(user)
        if not is_allowed:
            return False
    return True


def _is_head_view(node: fx.Node, source: Tensor) -> bool:
    """Return whether `node` reorders the dimensions of `source`, or splits its last dimension into heads."""
    if node.target in ("transpose", "permute"):
        return True
    if node.target not in ("view", "unflatten"):
        return False
    view = get_example_value(node)
    return view.ndim == source.ndim + 1 and has_equal_sizes(source.shape[:-1], view.shape)
