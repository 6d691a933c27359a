"""The Dynamo backend, which runs fp8plan's passes before AOTAutograd and inside Inductor.

It reaches the private names of both only through `compat.py`.
"""

import hashlib
import logging
import time
from collections.abc import Callable, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from torch import fx

from fp8plan.kernels.linear import Recipe
from fp8plan.ops.library import FP8_GROUPED_LINEAR_OP, FP8_LINEAR_OP
from fp8plan.passes import compat, pipeline
from fp8plan.passes.node_args import get_linear_args

logger = logging.getLogger(__name__)

GraphPass = Callable[[fx.Graph], None]
PassRunner = Callable[[str, GraphPass, fx.Graph], None]
"""A function of the stage's name, a pass and a graph, which must apply the pass to the graph."""

_PACKAGE_DIRECTORY = Path(__file__).parents[1]
_INTERPRETER_CONFIG = {"fx_graph_cache": False, "fallback_random": True, "pattern_matcher": False}
"""Inductor's settings for graphs that run without code generation."""


def _apply_pass(stage: str, graph_pass: GraphPass, graph: fx.Graph) -> None:
    graph_pass(graph)


def compile_graph(module: fx.GraphModule, example_inputs: Sequence[Any], run_pass: PassRunner = _apply_pass) -> Any:
    """Compile Dynamo's graph `module` with fp8plan's passes, and return the compiled function.

    `run_pass` is called to apply each pass. `fp8plan graph` uses it to record the graph before and after.
    """
    pre_grad_passes = _PassDriver("traced", pipeline.PRE_GRAD_PASSES, run_pass)
    joint_passes = _PassDriver("joint", pipeline.JOINT_PASSES, run_pass)
    has_eager_rounding = _has_eager_rounding(module)
    post_grad_pipeline = pipeline.EAGER_ROUNDING_POST_GRAD_PASSES if has_eager_rounding else pipeline.POST_GRAD_PASSES
    post_grad_passes = _PassDriver("post_grad", post_grad_pipeline, run_pass)

    for submodule in module.modules():  # the body of an activation checkpoint is a child graph
        if isinstance(submodule, fx.GraphModule):
            pre_grad_passes(submodule.graph)
            submodule.recompile()

    config: dict[str, Any] = {"joint_custom_pre_pass": joint_passes, "post_grad_custom_pre_pass": post_grad_passes}
    if has_eager_rounding:
        config["emulate_precision_casts"] = True  # Inductor would round only the values that it stores
    # Backward must not overwrite the saved tensors, or it could not run twice under `retain_graph`.
    with compat.disable_donated_buffers():
        if should_generate_code(example_inputs):
            compiled_function = compat.compile_fx(module, example_inputs, config_patches=config)
        else:
            compiled_function = compat.compile_fx(
                module,
                example_inputs,
                inner_compile=partial(_compile_without_codegen, post_grad_passes),
                config_patches=config | _INTERPRETER_CONFIG,
            )
    compat.clear_donated_buffer_indices()
    return compiled_function


def _has_eager_rounding(module: fx.GraphModule) -> bool:
    """Return whether an FP8 op in Dynamo's graph `module` has a recipe with `rounding="eager"`."""
    graphs = [submodule.graph for submodule in module.modules() if isinstance(submodule, fx.GraphModule)]
    recipes: list[Any] = []
    for node in (node for graph in graphs for node in graph.nodes):
        if node.target is FP8_LINEAR_OP:
            recipes.append(get_linear_args(node).recipe)
        elif node.target is FP8_GROUPED_LINEAR_OP:
            recipes.append(node.args[-1])
    return any(Recipe(*recipe).rounding == "eager" for recipe in recipes)


def should_generate_code(example_inputs: Sequence[Any]) -> bool:
    """Return whether Inductor should generate kernels for a graph with `example_inputs`, which it does only on a GPU.

    A CPU only emulates a plan. It runs the rewritten graphs op by op, and so needs no C++ compiler.
    """
    return any(isinstance(value, torch.Tensor) and value.is_cuda for value in example_inputs)


def _compile_without_codegen(post_grad_passes: GraphPass, module: fx.GraphModule, *_: Any, **__: Any) -> Any:
    """Apply `post_grad_passes` to a forward or backward graph, and return a function that runs it op by op."""
    compat.view_to_reshape(module)  # as Inductor does, because an op may return other strides than were traced
    post_grad_passes(module.graph)
    module.recompile()
    return compat.make_boxed_func(module.forward)


class _PassDriver(compat.CustomGraphPass):
    """Applies the passes of one stage to a graph in order, and logs the duration of each."""

    def __init__(self, stage: str, passes: Sequence[GraphPass], run_pass: PassRunner) -> None:
        self.stage = stage
        self.passes = passes
        self.run_pass = run_pass

    def __call__(self, graph: fx.Graph) -> None:
        for graph_pass in self.passes:
            start_time = time.perf_counter()
            self.run_pass(self.stage, graph_pass, graph)
            duration_ms = (time.perf_counter() - start_time) * 1000
            logger.debug("pass %s (stage %s) took %.1f ms", graph_pass.__name__, self.stage, duration_ms)

    def uuid(self) -> str:
        """Return this object's part of Inductor's cache key."""
        return _compute_source_digest(_PACKAGE_DIRECTORY)


@cache
def _compute_source_digest(package_directory: Path) -> str:
    """Hash the source files that determine a compiled graph, so that no graph of another fp8plan version is reused."""
    source_files = [package_directory / "formats.py"]
    for subpackage in ("kernels", "ops", "passes"):
        source_files += sorted((package_directory / subpackage).rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in source_files)).hexdigest()
