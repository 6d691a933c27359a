"""Records the graphs that the passes produce, and compares compiled models with references."""

import copy
from contextlib import contextmanager
from typing import NamedTuple

import pytest
import torch
from torch import Tensor, fx

import fp8plan
from fp8plan.kernels.cast import CAST_OP, CastArgs
from fp8plan.passes import pipeline
from tests.support import assert_gradients_close, collect_gradients, compute_relative_error, make_batch, make_fp8_policy

REFERENCE_TOLERANCES = {"tolerance": 0.3, "total_tolerance": 0.15}
"""The gradient bounds for an FP8 model against the unconverted model."""
EAGER_TOLERANCES = {"tolerance": 0.25, "total_tolerance": 0.08}
"""The gradient bounds for a compiled FP8 model against the same model in eager mode."""

shares_training_steps = pytest.mark.xdist_group("training_steps")
"""The mark of the tests that use `get_training_step`. It runs them in one process, where they share its cache."""


class TrainingStep(NamedTuple):
    """The results of one forward and backward pass of an FP8 model, both compiled and in eager mode."""

    graphs: list[fx.Graph]
    """The forward and backward graph of a block, after the passes."""
    loss: Tensor
    eager_loss: Tensor
    gradients: dict[str, Tensor]
    eager_gradients: dict[str, Tensor]
    fp8_matmul_count: int


@contextmanager
def record_graphs():
    """Reset Dynamo, and yield a list that receives each forward and backward graph with a cast, after the passes."""
    graphs = []

    def record_graph(graph):
        if find_calls(graph, CAST_OP):
            graphs.append(graph)

    torch.compiler.reset()
    with (
        pytest.MonkeyPatch.context() as monkeypatch,
        torch.compiler.config.patch(force_disable_caches=torch.cuda.is_available()),
    ):
        monkeypatch.setattr(pipeline, "POST_GRAD_PASSES", (*pipeline.POST_GRAD_PASSES, record_graph))
        yield graphs


def find_calls(graph, op):
    return graph.find_nodes(op="call_function", target=op)


def get_prologue_exprs(graph):
    """Return the prologue expressions of all casts in `graph`."""
    return [expr for cast in find_calls(graph, CAST_OP) for expr in CastArgs(*cast.args).prologue_exprs]


def count_fused_rotations(graph):
    """Return the number of prologue expressions in `graph` that compute the backward of a rotary embedding."""
    return sum("rotate_half" in expr for expr in get_prologue_exprs(graph))


def compile_copy(reference_model, preset="o2"):
    """Return a copy of `reference_model` that is compiled under `preset`, with FP8 wherever it is possible."""
    return fp8plan.compile(copy.deepcopy(reference_model), make_fp8_policy(preset))


def run_training_step(model, inputs, graphs=()):
    """Run `model` compiled and a copy of it in eager mode. `graphs` is the list from `record_graphs`, if any."""
    eager_model = copy.deepcopy(model)
    loss = _run_forward_and_backward(model, inputs, "default")
    eager_loss = _run_forward_and_backward(eager_model, inputs, "force_eager")
    return TrainingStep(
        graphs=list(graphs),
        loss=loss,
        eager_loss=eager_loss,
        gradients=collect_gradients(model),
        eager_gradients=collect_gradients(eager_model),
        fp8_matmul_count=fp8plan.verify(model).fp8_matmuls,
    )


def record_training_step(build_model, preset, device):
    """Compile the result of `build_model()` under `preset`, and return its first `TrainingStep` on `device`."""
    with record_graphs() as graphs:
        model = fp8plan.compile(build_model().to(device), make_fp8_policy(preset))
        return run_training_step(model, make_batch(device=device), graphs)


def _run_forward_and_backward(model, inputs, stance):
    with torch.compiler.set_stance(stance):
        loss = model(**inputs).loss
        loss.float().square().mean().backward()
    return loss.detach()


def assert_step_matches_eager(step, loss_tolerance=1e-3, tolerances=EAGER_TOLERANCES):
    """Compare the loss and each parameter's gradient in `step` between compiled and eager execution."""
    assert compute_relative_error(step.loss, step.eager_loss) < loss_tolerance
    assert_gradients_close(step.gradients, step.eager_gradients, **tolerances)


def assert_backward_matches_reference(model, reference_model, inputs):
    """Run both models on `inputs`, and compare each parameter's gradient."""
    for module in (model, reference_model):
        module.zero_grad()
        module(**inputs).loss.backward()
    assert_gradients_close(collect_gradients(model), collect_gradients(reference_model), **REFERENCE_TOLERANCES)
