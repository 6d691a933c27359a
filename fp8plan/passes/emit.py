"""Adds nodes to a graph of ATen ops, and checks which nodes can be combined into one."""

from typing import Any

from torch import fx
from torch.utils._pytree import tree_map_only

from fp8plan.passes.values import get_fake_tensor


def emit_node(graph: fx.Graph, target: Any, *args: Any, **kwargs: Any) -> fx.Node:
    """Insert a call of `target` into `graph`, with the example value that Inductor and later passes read."""
    node = graph.call_function(target, args, kwargs)
    fake_args, fake_kwargs = tree_map_only(fx.Node, get_fake_tensor, (args, kwargs))
    node.meta["val"] = target(*fake_args, **fake_kwargs)
    return node


def pin_input_strides(node: fx.Node) -> None:
    """Record the strides with which Inductor must pass the inputs of the custom op `node`.

    Inductor pairs the recorded values with the arguments by position, so call this whenever `node.args` changes.
    """
    node.meta["eager_input_vals"] = (fx.map_arg(node.args, get_fake_tensor), {})


def depends_on(node: fx.Node, ancestor: fx.Node) -> bool:
    """Return whether `node` is computed from `ancestor`, in which case one op cannot replace both."""
    descendants = {ancestor}
    current = ancestor
    while current < node:  # nodes compare by their order in the graph
        current = current.next
        if not descendants.isdisjoint(current.all_input_nodes):
            descendants.add(current)
    return node in descendants
