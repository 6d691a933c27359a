"""One block's FX graphs before and after each pass, without running it."""

import contextlib
import re
from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch import Tensor, fx, nn
from torch.utils._pytree import tree_map_only

from fp8plan.errors import ModelError
from fp8plan.formats import GEMMS
from fp8plan.kernels.cast import CAST_OP, MULTI_CAST_OP
from fp8plan.passes.backend import compile_graph
from fp8plan.plan.plan import Plan
from fp8plan.plan.rewrites import Op, Rewrite
from fp8plan.runtime.modules.apply_plan import apply_plan
from fp8plan.runtime.patches import install_patches
from fp8plan.trace.inputs import Inputs
from fp8plan.trace.wrapping import get_original_class

# These are names, because Dynamo's graph holds Python calls, which have no tags.
_VIEW_NAMES = {
    "getitem",
    "view",
    "reshape",
    "transpose",
    "contiguous",
    "expand",
    "unsqueeze",
    "flatten",
    "unflatten",
    "split",
}
_ELEMENTWISE_NAMES = {"add", "mul", "neg", "pow", "rsqrt", "to", "cat", "mean", "sum", "silu", "gelu"}
_ELEMENTWISE_NAMES |= {"convert_element_type", "full", "slice_scatter"}


class _CompilationFinished(Exception):
    """Raised in place of running the compiled block."""


def record_rewrites(model: nn.Module, plan: Plan, block_name: str, inputs: Inputs) -> list[Rewrite]:
    """Compile the block `block_name` for `inputs`, and return its graphs before and after each pass.

    `model` is unusable afterwards. Its weights may be on the meta device, since only their shapes are read.
    """
    install_patches()
    apply_plan(model, plan.model_copy(update={"min_tokens": 0}))
    block = model.get_submodule(block_name).to_empty(device="cpu").train()
    args, kwargs = tree_map_only(Tensor, lambda tensor: torch.zeros(tensor.shape, dtype=tensor.dtype), tuple(inputs))
    for value in args[:1] or kwargs.values():
        if isinstance(value, Tensor) and value.is_floating_point():
            value.requires_grad_()
            break
    rewrites: list[Rewrite] = []

    def record_pass(stage: str, graph_pass: Any, graph: fx.Graph) -> None:
        ops_before = _list_ops(graph)
        graph_pass(graph)
        if stage == "post_grad":
            is_backward = any(op.name.startswith("tangents") for op in ops_before)
            stage = "backward" if is_backward else "forward"
        rewrites.append(Rewrite(stage, graph_pass.__name__, ops_before, _list_ops(graph)))

    def compile_without_running(graph: fx.GraphModule, example_inputs: Sequence[Any]) -> Any:
        compile_graph(graph, example_inputs, record_pass)
        return _stop_execution

    compiled_forward = torch.compile(get_original_class(block).forward, backend=compile_without_running, dynamic=False)
    with (
        contextlib.suppress(_CompilationFinished),
        torch._functorch.config.patch(force_non_lazy_backward_lowering=True),
        torch.autocast("cpu", torch.bfloat16),
    ):
        compiled_forward(block, *args, **kwargs)
    if not rewrites:
        raise ModelError(
            f"Dynamo found no graph in {block_name}\n  Its matmuls run in the planned precision, but unfused."
        )
    return rewrites


def _stop_execution(*args: Any) -> None:
    raise _CompilationFinished


def _list_ops(graph: fx.Graph) -> tuple[Op, ...]:
    return tuple(_describe_node(node) for node in graph.nodes if node.op != "output")


def _describe_node(node: fx.Node) -> Op:
    target = node.target if isinstance(node.target, str) else getattr(node.target, "__name__", "").partition(".")[0]
    arguments = ", ".join([*map(repr, node.args), *(f"{key}={value!r}" for key, value in node.kwargs.items())])
    kind = _classify_node(node, target)
    label = _create_fp8_label(node, target) if kind == "fp8" else target
    return Op(node.name, target, arguments, label, tuple(source.name for source in node.all_input_nodes), kind)


def _classify_node(node: fx.Node, target: str) -> Literal["input", "fp8", "view", "elementwise", "other"]:
    if node.op in ("placeholder", "get_attr"):
        return "input"
    is_attention = "atten" in target or "sdpa" in target
    if getattr(node.target, "namespace", "") == "fp8plan" and not is_attention:
        return "fp8"
    if getattr(node.target, "is_view", False) or target in _VIEW_NAMES:
        return "view"
    if torch.Tag.pointwise in getattr(node.target, "tags", ()) or target in _ELEMENTWISE_NAMES:
        return "elementwise"
    return "other"


def _create_fp8_label(node: Any, target: str) -> str:
    """Return the label in a picture for `node`, which calls the op of fp8plan named `target`."""
    if node.target in (CAST_OP, MULTI_CAST_OP):
        _, prologue_exprs, _, fp8_formats, *_ = node.args
        label = f"cast to {fp8_formats if node.target is CAST_OP else ' and '.join(fp8_formats)}"
        has_prologue = any(not re.fullmatch(r"x\[\d+\]", expression) for expression in prologue_exprs)
        return f"elementwise ops and {label}" if has_prologue else label
    gemm = next((argument for argument in node.args if argument in GEMMS), None)
    return f"FP8 matmul: {gemm}" if gemm else f"planned {target}"
