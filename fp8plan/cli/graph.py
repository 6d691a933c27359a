"""`fp8plan graph`."""

from pathlib import Path
from typing import Annotated

import typer

from fp8plan.cli import options
from fp8plan.cli.output import print_report, show_progress, write_file
from fp8plan.errors import Fp8PlanError


def run_graph(
    model: options.Model,
    policy: options.Policy = options.DEFAULT_PRESET,
    block_index: Annotated[int, typer.Option("--block", help="Index of the repeated block, in execution order.")] = 0,
    svg_path: Annotated[
        Path | None, typer.Option("--svg", metavar="FILE", help="Also draw the graphs before and after the passes.")
    ] = None,
) -> None:
    """Print a block's FX graphs, and each pass's changes to them."""
    from fp8plan.policy.loader import load_policy

    loaded_policy = load_policy(policy)
    with show_progress(f"tracing {model}"):
        from fp8plan.plan.analysis import trace_with_example
        from fp8plan.plan.graph_analysis import analyze_graph
        from fp8plan.plan.planner import create_plan
        from fp8plan.report.graphs import render_graph_report, render_graph_svg
        from fp8plan.runtime.diagnostics.graph_dump import record_rewrites
        from fp8plan.trace.model_loader import load_model

        module, example_inputs, _ = load_model(model)
        trace = trace_with_example(module, example_inputs)
        plan = create_plan(analyze_graph(trace), loaded_policy)
        block_count = len(plan.blocks)
        if not -block_count <= block_index < block_count:
            raise Fp8PlanError(
                f"--block {block_index} is out of range for {plan.model}\n"
                f"  It has {block_count} repeated blocks, numbered from 0."
            )
        block_name = plan.blocks[block_index]
        rewrites = record_rewrites(module, plan, block_name, trace.first_inputs[block_name])
    if svg_path:
        write_file(svg_path, render_graph_svg(block_name, rewrites))
    print_report(render_graph_report(block_name, rewrites))
