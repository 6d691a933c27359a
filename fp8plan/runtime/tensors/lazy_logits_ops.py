"""The ops that are recorded on lazy logits instead of run, because a fused reduction can still follow them.

Each recorder takes a `LazyCall`, and returns the node of its result, or `None` if that needs the values.
"""

from collections.abc import Callable, Sequence
from functools import partial
from types import EllipsisType, NoneType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from fp8plan.runtime.compat.modes import suspend_dispatch_modes
from fp8plan.runtime.tensors.lazy_logits_graph import LazyOp, LazyValue, Quantity, TensorFunction
from fp8plan.runtime.tensors.logits_placeholder import Placeholder, create_op_placeholder

_MAX_PART_COUNT = 256
"""The most lazy tensors that one `split` or `unbind` returns."""
_PRODUCT_QUANTITIES: dict[frozenset[str], Quantity] = {
    frozenset({"probs", "log_probs"}): "probs_times_log_probs",
    frozenset({"probs", "logits"}): "probs_times_logits",
}


class LazyCall(NamedTuple):
    """A call of the torch function `func` whose first argument is the tensor of `node`."""

    node: LazyOp
    func: Callable[..., Any]
    args: tuple[Any, ...]
    """The other positional arguments. A lazy tensor of the same head call is given as its node."""
    kwargs: dict[str, Any]

    @property
    def operands(self) -> tuple[Any, ...]:
        return (*self.args, *self.kwargs.values())

    def bind_operands(self) -> Callable[[Tensor], Any]:
        """Return the function that makes this call on another tensor. It holds no reference to `node`."""
        func, args, kwargs = self[1:]
        return lambda tensor: func(tensor, *args, **kwargs)

    def match_arguments(self, **defaults: Any) -> dict[str, Any] | None:
        """Return the operands by name, for the parameters `defaults` in their order, or `None` if there are others."""
        if len(self.args) > len(defaults) or not self.kwargs.keys() <= defaults.keys():
            return None
        return defaults | dict(zip(defaults, self.args, strict=False)) | self.kwargs

    def is_class_dim(self, dim: Any) -> bool:
        """Return whether `dim`, an integer or a sequence of one, is the dimension of the classes."""
        if isinstance(dim, tuple | list) and len(dim) == 1:
            dim = dim[0]
        class_dim = self.node.value.class_dim
        return type(dim) is int and dim in (class_dim, class_dim - self.node.meta_tensor.ndim)

    def infer_dtype(self) -> torch.dtype:
        """Return the dtype of the result, by making the call on an empty tensor. Autocast ignores meta tensors."""
        meta_tensor = self.node.meta_tensor
        empty_tensor = self.node.hidden.new_empty((0,) * meta_tensor.ndim, dtype=meta_tensor.dtype)
        return self.bind_operands()(empty_tensor).dtype


def create_node(parents: Sequence[LazyOp], op: Callable[..., Tensor], meta_tensor: Tensor, value: LazyValue) -> LazyOp:
    """Return the node of `op(*parents)`, or the first parent if the op returns that unchanged."""
    parent = parents[0]
    if meta_tensor is parent.meta_tensor:
        return parent
    placeholder = None
    placeholders = [node.placeholder for node in parents if node.placeholder is not None]
    if parent.is_differentiable:
        with suspend_dispatch_modes():
            if meta_tensor.untyped_storage() is parent.meta_tensor.untyped_storage():
                placeholder = Placeholder(op(placeholders[0].tensor), None, placeholders, op)
            else:
                placeholder = create_op_placeholder(meta_tensor, placeholders, op)
    return LazyOp(parent.head_call, parents, op, meta_tensor, value, placeholder)


def create_detached_node(node: LazyOp, op: TensorFunction) -> LazyOp:
    """Return the node of `op`, which copies or aliases `node` without its gradient."""
    return LazyOp(node.head_call, [node], op, node.meta_tensor.detach(), node.value, None)


def _record_detach(call: LazyCall) -> LazyOp:
    return create_detached_node(call.node, Tensor.detach)


def _record_conversion(call: LazyCall) -> LazyOp | None:
    if not all(isinstance(operand, torch.dtype) and operand.is_floating_point for operand in call.operands):
        return None
    op = call.bind_operands()
    return create_node([call.node], op, op(call.node.meta_tensor), call.node.value)


def _record_reshape(call: LazyCall) -> LazyOp | None:
    node = call.node
    if any(isinstance(operand, torch.dtype | Tensor | LazyOp) for operand in call.operands):
        return None
    op = call.bind_operands()
    meta_tensor = op(node.meta_tensor)
    if not call.is_class_dim(-1) or meta_tensor.shape[-1] != node.meta_tensor.shape[-1]:
        return None
    row_indices = node.value.row_indices.reshape(*meta_tensor.shape[:-1], 1)
    value = node.value._replace(row_indices=row_indices, class_dim=meta_tensor.ndim - 1)
    return create_node([node], op, meta_tensor, value)


def _record_view(call: LazyCall) -> LazyOp | None:
    if any(isinstance(operand, Tensor | LazyOp) for operand in call.operands):
        return None
    op = call.bind_operands()
    value = _describe_view(call.node, *map(op, _create_view_probes(call.node)))
    return None if value is None else create_node([call.node], op, op(call.node.meta_tensor), value)


def _record_split(call: LazyCall) -> tuple[LazyOp, ...] | None:
    node = call.node
    if any(isinstance(operand, Tensor | LazyOp) for operand in call.operands):
        return None
    split = call.bind_operands()
    meta_tensors = split(node.meta_tensor)
    if len(meta_tensors) > _MAX_PART_COUNT:
        return None
    class_probe, row_probe = _create_view_probes(node)
    with suspend_dispatch_modes():
        values = list(map(partial(_describe_view, node), split(class_probe), split(row_probe)))
        # One autograd node for all parts writes the gradient of the logits once, if they are computed.
        placeholder_parts = split(node.placeholder.tensor) if node.placeholder and node.is_differentiable else None
    parts = []
    for index, (meta_tensor, value) in enumerate(zip(meta_tensors, values, strict=True)):
        if value is None:
            return None
        op = partial(_select_part, split, index)
        placeholder = None
        if node.placeholder and placeholder_parts:
            placeholder = Placeholder(placeholder_parts[index], None, [node.placeholder], op)
        parts.append(LazyOp(node.head_call, [node], op, meta_tensor, value, placeholder))
    return tuple(parts)


def _select_part(split: Callable[[Tensor], Sequence[Tensor]], index: int, tensor: Tensor) -> Tensor:
    return split(tensor)[index]


def _create_view_probes(node: LazyOp) -> tuple[Tensor, Tensor]:
    """Return a meta tensor whose only stride is that of the classes, and the row indices, both shaped like `node`."""
    shape = node.meta_tensor.shape
    class_dim = node.value.class_dim
    strides = [1 if dim == class_dim else 0 for dim in range(len(shape))]
    with suspend_dispatch_modes():
        return torch.empty_strided(shape, strides, device="meta"), node.value.row_indices.expand(shape)


def _describe_view(node: LazyOp, class_probe: Tensor, row_probe: Tensor) -> LazyValue | None:
    """Return the value of a view of `node`, given the same view of its probes, or `None` if it splits the classes.

    Logits may keep only their leading classes, as for a padded vocabulary.
    """
    class_dims = [dim for dim, size in enumerate(class_probe.shape) if size > 1 and class_probe.stride(dim) == 1]
    if len(class_dims) != 1 or class_probe.storage_offset():
        return None
    (class_dim,) = class_dims
    value = node.value._replace(row_indices=row_probe.narrow(class_dim, 0, 1), class_dim=class_dim)
    class_count = class_probe.shape[class_dim]
    if class_count == node.meta_tensor.shape[node.value.class_dim]:
        return value
    return value._replace(transform=value.transform.slice_classes(class_count)) if value.quantity == "logits" else None


def record_indexing(call: LazyCall) -> LazyOp | None:
    """Record slices, or a selection of rows by masks and index tensors."""
    node = call.node
    indices = call.args[0] if isinstance(call.args[0], tuple) else call.args
    if all(type(index) in (slice, int, EllipsisType, NoneType) for index in indices):
        return _record_view(call)
    if not call.is_class_dim(-1) or not _is_last_dim_preserved(indices, node.meta_tensor.ndim):
        return None
    indices = tree_map_only(Tensor, Tensor.clone, indices)  # the op may run after the caller has overwritten them
    row_indices = node.value.row_indices[indices]
    meta_tensor = node.meta_tensor.new_empty((*row_indices.shape[:-1], node.meta_tensor.shape[-1]))
    value = node.value._replace(row_indices=row_indices, class_dim=meta_tensor.ndim - 1)
    return create_node([node], lambda tensor: tensor[indices], meta_tensor, value)


def _is_last_dim_preserved(indices: Sequence[Any], ndim: int) -> bool:
    """Return whether indexing a tensor of `ndim` dimensions by `indices` leaves its last dimension whole and last."""
    if not all(type(index) in (Tensor, slice, int, EllipsisType) for index in indices):
        return False
    if isinstance(indices[-1], slice) and indices[-1] == slice(None):
        return True
    if indices[-1] is Ellipsis:
        indices = indices[:-1]
    if any(index is Ellipsis for index in indices):
        return False
    mask_dtypes = (torch.bool, torch.uint8)
    return sum(index.ndim if getattr(index, "dtype", None) in mask_dtypes else 1 for index in indices) < ndim


def _record_multiplication(call: LazyCall) -> LazyOp | None:
    operand = call.operands[0] if len(call.operands) == 1 else None
    if isinstance(operand, LazyOp):
        return _record_product(call.node, operand)
    return _record_scaling(call, operand) if isinstance(operand, int | float) else None


def _record_division(call: LazyCall) -> LazyOp | None:
    operand = call.operands[0] if len(call.operands) == 1 else None
    return _record_scaling(call, 1 / operand) if isinstance(operand, int | float) and operand else None


def _record_negation(call: LazyCall) -> LazyOp | None:
    return None if call.operands else _record_scaling(call, -1)


def _record_scaling(call: LazyCall, factor: float) -> LazyOp | None:
    node = call.node
    if node.value.quantity != "logits":
        value = node.value._replace(factor=node.value.factor * factor)
    elif 0 < factor < torch.inf:
        value = node.value._replace(transform=node.value.transform.scale_by(factor))
    else:
        return None
    return create_node([node], call.bind_operands(), torch.empty_like(node.meta_tensor), value)


def _record_product(first: LazyOp, second: LazyOp) -> LazyOp | None:
    """Record the terms of an entropy: probabilities times the log-probabilities or logits of the same distribution."""
    quantity = _PRODUCT_QUANTITIES.get(frozenset({first.value.quantity, second.value.quantity}))
    if quantity is None or first.is_differentiable != second.is_differentiable:
        return None
    if first.value.row_indices is not second.value.row_indices or first.value.transform != second.value.transform:
        return None
    dtype = torch.promote_types(first.meta_tensor.dtype, second.meta_tensor.dtype)
    value = first.value._replace(quantity=quantity, factor=first.value.factor * second.value.factor)
    return create_node([first, second], torch.mul, torch.empty_like(first.meta_tensor, dtype=dtype), value)


def _record_tanh(call: LazyCall) -> LazyOp | None:
    node = call.node
    if call.operands or node.value.quantity != "logits" or node.value.transform.cap is not None:
        return None
    value = node.value._replace(transform=node.value.transform._replace(cap=1.0))
    return create_node([node], torch.tanh, torch.empty_like(node.meta_tensor), value)


def _record_softmax(quantity: Quantity, call: LazyCall) -> LazyOp | None:
    node = call.node
    arguments = call.match_arguments(dim=None, dtype=None, _stacklevel=None)
    if arguments is None or not call.is_class_dim(arguments["dim"]) or node.value.quantity != "logits":
        return None
    dtype = call.infer_dtype()
    op = partial(torch.softmax if quantity == "probs" else torch.log_softmax, dim=node.value.class_dim, dtype=dtype)
    meta_tensor = node.meta_tensor.new_empty(node.meta_tensor.shape, dtype=dtype)
    return create_node([node], op, meta_tensor, node.value._replace(quantity=quantity))


def _record_exp(call: LazyCall) -> LazyOp | None:
    node = call.node
    if call.operands or node.value.quantity != "log_probs" or node.value.factor != 1:
        return None
    dtype = call.infer_dtype()
    meta_tensor = torch.empty_like(node.meta_tensor, dtype=dtype)
    value = node.value._replace(quantity="probs")
    return create_node([node], lambda tensor: tensor.to(dtype).exp(), meta_tensor, value)


RECORDERS: dict[str, Callable[[LazyCall], LazyOp | tuple[LazyOp, ...] | None]] = {
    "detach": _record_detach,
    **dict.fromkeys(("float", "bfloat16", "to", "contiguous"), _record_conversion),
    **dict.fromkeys(("view", "reshape", "flatten"), _record_reshape),
    **dict.fromkeys(("transpose", "permute", "movedim", "narrow", "select", "squeeze", "unsqueeze"), _record_view),
    **dict.fromkeys(("unbind", "split", "chunk"), _record_split),
    "__getitem__": record_indexing,
    **dict.fromkeys(("mul", "__mul__", "__rmul__"), _record_multiplication),
    **dict.fromkeys(("div", "__truediv__"), _record_division),
    **dict.fromkeys(("neg", "__neg__"), _record_negation),
    "tanh": _record_tanh,
    "softmax": partial(_record_softmax, "probs"),
    "log_softmax": partial(_record_softmax, "log_probs"),
    "exp": _record_exp,
}
"""By the name of the torch function or method."""
