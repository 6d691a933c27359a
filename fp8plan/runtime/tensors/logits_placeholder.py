"""Connects lazy logits to the autograd graph, before anyone knows whether they will be computed.

A model computes its loss before its caller can ask for the gradient of the logits, and an autograd edge cannot be
added later. So each lazy tensor gets a placeholder: a tensor with one element of storage that is part of the graph.
Normally no gradient flows through it. If the logits are computed, it receives their values, and the gradients of all
their uses meet in it.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge

from fp8plan.errors import ModelError
from fp8plan.runtime.compat.autograd import is_graph_retained


class DeferredGraph:
    """The backward of an autograd node. It is recorded after the node was created, or never."""

    def __init__(self) -> None:
        self._output_edge: GradientEdge | None = None
        self._input_edges: list[GradientEdge | None] = []
        self.is_freed = False

    @property
    def is_recorded(self) -> bool:
        return self._output_edge is not None

    def record_call(self, function: Callable[..., Tensor], inputs: Sequence[Tensor | None]) -> Tensor:
        """Return the detached result of `function(*inputs)`, and keep its graph for `compute_grads`."""
        with torch.inference_mode(False), torch.set_grad_enabled(not self.is_freed):
            # `compute_grads` stops at these views, so that it runs no hook of the inputs.
            views = [
                tensor.view_as(tensor) if tensor is not None and tensor.requires_grad else tensor for tensor in inputs
            ]
            output = function(*views)
            if output.requires_grad:
                self._input_edges = [_find_gradient_edge(view) for view in views]
                self._output_edge = get_gradient_edge(output)
        return output.detach()

    def compute_grads(self, grad: Tensor) -> list[Tensor | None]:
        """Return the gradient of each input of the recorded call, given `grad`, that of its output."""
        if self._output_edge is None:
            raise ModelError(
                "an earlier backward has freed the graph of these logits\n  Pass `retain_graph=True` to that backward."
            )
        edges = [edge for edge in self._input_edges if edge is not None]
        options = {"retain_graph": is_graph_retained(), "create_graph": torch.is_grad_enabled()}
        grads = iter(torch.autograd.grad([self._output_edge], edges, [grad], **options))
        return [None if edge is None else next(grads) for edge in self._input_edges]

    def free_unless_retained(self) -> None:
        """Free the recorded tensors, as autograd does for each node that a backward without `retain_graph` has run."""
        if not is_graph_retained():
            self._output_edge = None
            self._input_edges = []
            self.is_freed = True


class Placeholder:
    """The placeholder of the head's output if it has no `parents`, and otherwise that of `op(*parents)`.

    It does not refer to the head, so a loss that holds it keeps no copy of the head's weight alive.
    """

    def __init__(
        self, tensor: Tensor, graph: DeferredGraph | None, parents: Sequence["Placeholder"] = (), op: Any = None
    ) -> None:
        self.tensor = tensor
        self._graph = graph
        """`None` for a view of the parent, whose backward is torch's own."""
        self._parents = parents
        self._op = op
        self._has_values = False

    def fill_root(self, function: Callable[..., Tensor], inputs: Sequence[Tensor | None]) -> Tensor:
        """Give `tensor` the values of `function(*inputs)`, and return it. `inputs` correspond to those of its node."""
        assert self._graph is not None
        self.tensor.data = self._graph.record_call(function, inputs)
        self._has_values = True
        return self.tensor

    def fill_values(self) -> Tensor:
        """Give `tensor` and its ancestors their values, and return it. `fill_root` must have been called."""
        if not self._has_values:
            inputs = [parent.fill_values() for parent in self._parents]
            with torch.inference_mode(False):
                if self._graph is None:
                    self.tensor.data = self._op(inputs[0].detach())
                else:
                    self.tensor.data = self._graph.record_call(self._op, inputs)
            self._has_values = True
        return self.tensor

    def is_modified(self) -> bool:
        """Return whether `tensor` or an ancestor was edited in place."""
        return self.tensor._version > 0 or any(parent.is_modified() for parent in self._parents)


def create_root_placeholder(meta_tensor: Tensor, inputs: Sequence[Tensor | None]) -> Placeholder:
    """Return the placeholder of a tensor like `meta_tensor` that depends on `inputs`, on the device of the first."""
    graph = DeferredGraph()
    return Placeholder(_DeferredOp.apply(graph, meta_tensor, *inputs), graph)


def create_op_placeholder(meta_tensor: Tensor, parents: Sequence[Placeholder], op: Callable[..., Any]) -> Placeholder:
    """Return the placeholder of `op(*parents)`, a new tensor like `meta_tensor`."""
    graph = DeferredGraph()
    tensor = _DeferredOp.apply(graph, meta_tensor, *(parent.tensor for parent in parents))
    return Placeholder(tensor, graph, parents, op)


def _find_gradient_edge(tensor: Tensor | None) -> GradientEdge | None:
    return get_gradient_edge(tensor) if tensor is not None and tensor.requires_grad else None


class _DeferredOp(torch.autograd.Function):
    """Returns an uninitialized tensor with zero strides, whose backward is `graph`."""

    @staticmethod
    def forward(ctx: Any, graph: DeferredGraph, meta_tensor: Tensor, *inputs: Any) -> Tensor:
        ctx.graph = graph
        ctx.input_count = len(inputs)
        ctx.set_materialize_grads(False)
        strides = (0,) * meta_tensor.ndim
        return torch.empty_strided(meta_tensor.shape, strides, dtype=meta_tensor.dtype, device=inputs[0].device)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        grads = [None] * ctx.input_count if grad is None else ctx.graph.compute_grads(grad)
        ctx.graph.free_unless_retained()
        return None, None, *grads
