"""The reductions over the classes that run fused with the head's matmul.

Each takes a `LazyCall`, and returns its result, or `None` if that needs the full logits.
"""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fp8plan.errors import ModelError
from fp8plan.kernels import execution_log
from fp8plan.kernels.loss import Head
from fp8plan.runtime.tensors.fused_loss import compute_fused_cross_entropy
from fp8plan.runtime.tensors.fused_rows import RowReducer, RowValues
from fp8plan.runtime.tensors.lazy_logits_graph import FusedLoss, LazyOp, TensorFunction
from fp8plan.runtime.tensors.lazy_logits_ops import LazyCall, record_indexing
from fp8plan.runtime.tensors.logits_placeholder import DeferredGraph
from fp8plan.runtime.tensors.row_selection import select_rows

_LOSS_DEFAULTS = {"target": None, "weight": None, "size_average": None, "ignore_index": -100, "reduce": None}
_LOSS_DEFAULTS |= {"reduction": "mean", "label_smoothing": 0.0}  # type: ignore[dict-item]


def record_fused_op(node: LazyOp, op_name: str) -> Head:
    """Log that the reduction `op_name` runs fused on `node`, and return the head."""
    head = node.head_call.head
    assert head is not None
    execution_log.record_head_op(head.parameter, op_name)
    return head


def ensure_reducer(node: LazyOp) -> RowReducer:
    """Return the reducer that `node` shares with all nodes of its head call that have its transform."""
    head_call = node.head_call
    transform = node.value.transform
    if transform not in head_call.reducers:
        head_call.reducers[transform] = RowReducer(head_call.hidden_rows, transform)
    return head_call.reducers[transform]


def reduce_rows(
    node: LazyOp, op_name: str, class_indices: Tensor | None = None, selection: Tensor | None = None
) -> RowValues:
    """Return the values of the flattened rows of `node`, or of those at the indices `selection`."""
    reducer = ensure_reducer(node)
    is_cached = reducer.has_cached_any(ancestor.value.row_indices for ancestor in node.iter_lineage())
    row_indices = node.value.row_indices if selection is None else node.value.row_indices.reshape(-1)[selection]
    with torch.set_grad_enabled(node.is_differentiable):
        return reducer.reduce_rows(record_fused_op(node, op_name), row_indices, class_indices, is_cached)


def select_hidden_rows(node: LazyOp, selection: Tensor | None) -> Tensor:
    """Return the head's input for the flattened rows of `node`, or for those at the indices `selection`."""
    hidden_rows = node.head_call.hidden_rows
    row_indices = node.value.row_indices.reshape(-1)
    if selection is not None:
        return hidden_rows.index_select(0, row_indices[selection])
    *_, root = node.iter_lineage()
    is_identity = row_indices.is_set_to(root.value.row_indices.view(-1))
    return hidden_rows if is_identity else hidden_rows.index_select(0, row_indices)


def _fuse_loss(expected_quantity: str, call: LazyCall) -> Tensor | None:
    """Fuse `cross_entropy` or `nll_loss`, which read `expected_quantity`."""
    node = call.node
    arguments = call.match_arguments(**_LOSS_DEFAULTS)
    if arguments is None or node.value.quantity != expected_quantity or node.value.factor != 1:
        return None
    if arguments["label_smoothing"] or any(
        arguments[name] is not None for name in ("weight", "size_average", "reduce")
    ):
        return None
    target, reduction = arguments["target"], arguments["reduction"]
    if node.value.class_dim != 1 or reduction not in ("none", "mean", "sum") or not _is_index_tensor(target, node):
        return None
    if target.shape != node.value.row_indices.squeeze(1).shape or not target.numel():
        return None

    head = record_fused_op(node, "cross-entropy")
    row_mask = target.reshape(-1) != arguments["ignore_index"]
    labels = torch.where(row_mask, target.reshape(-1), 0)  # any other out-of-range label must still fail in the gather
    selection = select_rows(row_mask, head.weight)
    if selection is not None:
        row_mask, labels = row_mask[selection], labels[selection]
    if reduction != "none":
        with torch.set_grad_enabled(node.is_differentiable):
            hidden = select_hidden_rows(node, selection)
            loss = compute_fused_cross_entropy(
                hidden, head, node.value.transform, labels, row_mask, reduction == "mean"
            )
        return connect_result(node, loss, call.bind_operands(), keeps_head=False)

    statistics, label_logits = reduce_rows(node, "cross-entropy", labels[:, None], selection)
    losses = torch.where(row_mask, statistics.lse - label_logits[:, 0], 0.0)
    if selection is not None:
        losses = losses.new_zeros(target.numel()).index_copy(0, selection, losses)
    dtype = torch.float32 if torch.is_autocast_enabled(target.device.type) else node.meta_tensor.dtype
    return connect_result(node, losses.view(target.shape).to(dtype), call.bind_operands())


def _fuse_gather(call: LazyCall) -> Tensor | None:
    arguments = call.match_arguments(dim=None, index=None)
    return _gather_classes(call.node, arguments["index"]) if arguments and call.is_class_dim(arguments["dim"]) else None


def _fuse_take_along_dim(call: LazyCall) -> Tensor | None:
    arguments = call.match_arguments(indices=None, dim=None)
    if arguments is None or not call.is_class_dim(arguments["dim"]):
        return None
    return _gather_classes(call.node, arguments["indices"], wraps_negative_indices=True)


def _fuse_indexing(call: LazyCall) -> Tensor | None:
    """Fuse `logits[rows, classes]`, with an index tensor for each dimension."""
    node = call.node
    (indices,) = call.args
    if not isinstance(indices, tuple) or not 1 < len(indices) == node.meta_tensor.ndim or not call.is_class_dim(-1):
        return None
    if not all(_is_index_tensor(index, node) and index.ndim for index in indices):
        return None
    *row_indices, class_indices = torch.broadcast_tensors(*indices)
    if class_indices.numel() > node.value.row_indices.numel():  # each element would multiply its row again
        return None
    rows = record_indexing(call._replace(args=(tuple(row_indices),)))
    result = None if rows is None else _gather_classes(rows, class_indices[..., None], wraps_negative_indices=True)
    return None if result is None else result[..., 0]


def _gather_classes(node: LazyOp, index: Any, wraps_negative_indices: bool = False) -> Tensor | None:
    """Return `gather` of `index` along the classes of `node`."""
    row_indices, class_dim, _, quantity, factor = node.value
    if quantity not in ("logits", "log_probs", "probs") or not _is_index_tensor(index, node):
        return None
    if index.ndim != row_indices.ndim or not index.shape[class_dim]:
        return None
    if index.narrow(class_dim, 0, 1).shape != row_indices.shape:
        return None
    if wraps_negative_indices:
        index = torch.where(index < 0, index + node.meta_tensor.shape[class_dim], index)
    class_indices = index.movedim(class_dim, -1)
    flat_indices = class_indices.reshape(row_indices.numel(), class_indices.shape[-1])
    statistics, result = reduce_rows(node, "gather" if quantity == "logits" else "log-probabilities", flat_indices)
    if quantity != "logits":
        log_probs = result - statistics.lse[:, None]
        result = factor * (log_probs if quantity == "log_probs" else log_probs.exp())
    result = result.view(class_indices.shape).movedim(-1, class_dim).contiguous().to(node.meta_tensor.dtype)
    return connect_result(node, result, lambda logits: logits.gather(class_dim, index))


def _fuse_logsumexp(call: LazyCall) -> Tensor | None:
    shape = _match_reduction(call)
    if shape is None or call.node.value.quantity != "logits":
        return None
    lse = reduce_rows(call.node, "log-sum-exp").statistics.lse
    return connect_result(call.node, lse.view(shape).to(call.infer_dtype()), call.bind_operands())


def _fuse_sum(call: LazyCall) -> Tensor | None:
    """Fuse the sum that completes an entropy."""
    shape = _match_reduction(call)
    value = call.node.value
    if shape is None or value.quantity not in ("probs_times_log_probs", "probs_times_logits"):
        return None
    lse, entropy, *_ = reduce_rows(call.node, "entropy").statistics
    result = value.factor * (lse - entropy if value.quantity == "probs_times_logits" else -entropy)
    return connect_result(call.node, result.view(shape).to(call.infer_dtype()), call.bind_operands())


def _fuse_argmax(call: LazyCall) -> Tensor | None:
    shape = _match_reduction(call)
    value = call.node.value
    if shape is None or value.quantity not in ("logits", "log_probs", "probs") or not value.factor > 0:
        return None
    with torch.no_grad():
        return reduce_rows(call.node, "argmax").statistics.argmax.long().view(shape)


def _fuse_max(call: LazyCall) -> Any:
    indices = _fuse_argmax(call)
    if indices is None:
        return None
    values = _gather_classes(call.node, indices.view(call.node.value.row_indices.shape))
    return None if values is None else torch.return_types.max((values.view(indices.shape), indices))


def _match_reduction(call: LazyCall) -> torch.Size | None:
    """Return the shape of the result if `call` has only the operands `dim` and `keepdim`, and reduces the classes."""
    arguments = call.match_arguments(dim=None, keepdim=False)
    if arguments is None or not call.is_class_dim(arguments["dim"]):
        return None
    row_indices, class_dim, *_ = call.node.value
    return row_indices.shape if arguments["keepdim"] else row_indices.squeeze(class_dim).shape


def _is_index_tensor(value: Any, node: LazyOp) -> bool:
    return isinstance(value, Tensor) and value.dtype == torch.long and value.device == node.hidden.device


def connect_result(node: LazyOp, result: Tensor, compute_unfused: TensorFunction, keeps_head: bool = True) -> Tensor:
    """Return `result`, the fused `compute_unfused(node)`, with a gradient that can be rerouted through the logits.

    `keeps_head` lets the result keep the head's weight alive until its backward, as that of a row's value does anyway.
    """
    if node.placeholder is None or not result.requires_grad:
        return result
    dtype = result.dtype
    fused_loss = FusedLoss(node.placeholder, lambda logits: compute_unfused(logits.float()).to(dtype), DeferredGraph())
    node.head_call.fused_losses.append(fused_loss)
    *_, root = node.iter_lineage()
    get_root = (lambda: root) if keeps_head else weakref.ref(root)
    result = _GradientSwitch.apply(result, node.placeholder.tensor, fused_loss.unfused_graph, get_root)
    return node.apply_backward_hooks(result)


class _GradientSwitch(torch.autograd.Function):
    """Sends the gradient to the fused `result`, or to the logits' `placeholder` once `unfused_graph` is recorded."""

    @staticmethod
    def forward(
        ctx: Any, result: Tensor, placeholder: Tensor, unfused_graph: DeferredGraph, get_root: Callable[[], Any]
    ) -> Tensor:
        ctx.unfused_graph = unfused_graph
        ctx.get_root = get_root
        ctx.set_materialize_grads(False)
        return result.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        unfused_graph = ctx.unfused_graph
        if grad is not None and torch.is_grad_enabled() and not unfused_graph.is_recorded:
            root = ctx.get_root()
            if root is None:
                raise ModelError(
                    "`create_graph=True` needs the logits of a fused loss, but they have been freed\n"
                    "  Keep the model's output in a variable until this backward."
                )
            root.head_call.unfuse_losses()
        grads: tuple[Tensor | None, ...] = (grad, None)
        if grad is not None and unfused_graph.is_recorded:
            grads = (None, *unfused_graph.compute_grads(grad))
        unfused_graph.free_unless_retained()
        if unfused_graph.is_freed:
            ctx.get_root = lambda: None
        return *grads, None, None


REDUCTIONS: dict[str, Callable[[LazyCall], Any]] = {
    "cross_entropy": lambda call: _fuse_loss("logits", call),
    "nll_loss": lambda call: _fuse_loss("log_probs", call),
    "gather": _fuse_gather,
    "take_along_dim": _fuse_take_along_dim,
    "__getitem__": _fuse_indexing,
    "logsumexp": _fuse_logsumexp,
    "sum": _fuse_sum,
    "argmax": _fuse_argmax,
    "max": _fuse_max,
}
"""By the name of the torch function or method."""
