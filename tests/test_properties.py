"""Property-based tests over random policies and random blocks."""

import copy
import functools
import warnings

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional

import fp8plan
from fp8plan.passes import pipeline
from fp8plan.plan.analysis import trace_model_info
from fp8plan.plan.parallel_config import ENGINE_TITLES, create_parallel_config
from fp8plan.plan.planner import create_plan
from fp8plan.policy.loader import PRESETS, load_policy
from tests.support import (
    ResidualNet,
    assert_gradients_close,
    build_llama,
    collect_gradients,
    compute_relative_error,
    make_fp8_policy,
)

GEMM_PRECISIONS = st.sampled_from(["bf16", "fp8", "row", "block"])
LOW_PRECISIONS = st.sampled_from(["bf16", "fp8"])
ALL_PRECISIONS = st.sampled_from(["fp32", "bf16", "fp8"])
PRECISIONS_BY_GEMM = st.fixed_dictionaries(
    {}, optional=dict.fromkeys(("output", "grad_input", "grad_weight"), GEMM_PRECISIONS)
)
ROLES = st.fixed_dictionaries(
    {"variance": ALL_PRECISIONS},
    optional={
        "matmul": GEMM_PRECISIONS | PRECISIONS_BY_GEMM,
        "saved": st.sampled_from(["bf16", "fp8", "fp8_inner"]),
        "master": st.sampled_from([16, 24, 32]),
        **dict.fromkeys(("weight", "grad", "gather"), LOW_PRECISIONS),
        **dict.fromkeys(("momentum", "reduce"), ALL_PRECISIONS),
    },
)
MATCHES = st.sampled_from(["**", "lm_head", "**.mlp", {"block": -1}, {"kind": ["norm", "linear"]}, {"max_width": 32}])
RULES = st.lists(st.builds(lambda roles, match: roles | {"match": match}, ROLES, MATCHES), max_size=3)
POLICIES = st.fixed_dictionaries(
    {
        "extends": st.sampled_from(sorted(PRESETS)),
        "fp8_when": st.sampled_from(["faster", "always"]),
        "defaults": ROLES,
        "rules": RULES,
    }
)


@pytest.fixture(scope="module")
def model_info():
    return trace_model_info(build_llama())


@given(policy=POLICIES, engine=st.sampled_from([None, *ENGINE_TITLES]))
def test_plan_of_any_policy_round_trips_through_json(model_info, tmp_path_factory, policy, engine):
    gpu_count = 4 if engine else 1
    plan = create_plan(model_info, load_policy(policy), parallel_config=create_parallel_config(engine, gpu_count))
    path = tmp_path_factory.getbasetemp() / "plan.json"
    plan.save(path)
    assert fp8plan.Plan.load(path) == plan
    assert not fp8plan.diff(plan, path)
    assert plan.memory.state_bytes > 0
    assert plan.memory.peak_bytes > plan.memory.state_bytes
    assert plan.model in str(fp8plan.describe(plan))


ACTIVATIONS = [functional.silu, functional.gelu, torch.tanh, lambda x: x.relu().square(), lambda x: x * x.sigmoid() + 1]
BLOCK_OPTIONS = st.fixed_dictionaries(
    {
        "activation": st.sampled_from(ACTIVATIONS),
        "is_gated": st.booleans(),
        "has_bias": st.booleans(),
        "norm_class": st.sampled_from([nn.LayerNorm, nn.RMSNorm]),
    }
)


class ConfigurableBlock(nn.Module):
    """A residual MLP after a norm."""

    def __init__(self, width, intermediate_width, activation, is_gated, has_bias, norm_class):
        super().__init__()
        self.norm = norm_class(width)
        self.activation = activation
        projection_count = 2 if is_gated else 1
        self.up_projections = nn.ModuleList(
            nn.Linear(width, intermediate_width, has_bias) for _ in range(projection_count)
        )
        self.down_projection = nn.Linear(intermediate_width, width, has_bias)

    def forward(self, x):
        normalized = self.norm(x)
        pre_activation, *gates = (projection(normalized) for projection in self.up_projections)
        hidden = self.activation(pre_activation)
        return x + self.down_projection(hidden * gates[0] if gates else hidden)


OPTIONAL_PASSES = [
    pipeline.merge_sibling_linears,
    *pipeline.JOINT_PASSES,
    *(graph_pass for graph_pass in pipeline.POST_GRAD_PASSES if graph_pass is not pipeline.quantize_all_gathers),
]
"""All passes but those for attention and collectives, which `ConfigurableBlock` does not have."""


@pytest.mark.parametrize(
    "disabled_pass",
    [
        pytest.param(None, id="none"),
        *(pytest.param(graph_pass, id=graph_pass.__name__, marks=pytest.mark.full) for graph_pass in OPTIONAL_PASSES),
    ],
)
@settings(max_examples=2)  # the first example is always the minimal one
@given(
    width=st.integers(17, 40),
    intermediate_width=st.integers(41, 80),
    block_options=BLOCK_OPTIONS,
    token_count=st.integers(2, 40),
    preset=st.sampled_from(["o2", "o3", "blockwise"]),
)
def test_passes_preserve_outputs_and_gradients_of_random_blocks(
    width, intermediate_width, block_options, token_count, preset, disabled_pass
):
    """This runs with all passes, and without each of `OPTIONAL_PASSES` in turn."""
    reference_model = ResidualNet(
        width, intermediate_width, block=functools.partial(ConfigurableBlock, **block_options)
    )
    x = torch.randn(token_count, width)
    model = fp8plan.compile(copy.deepcopy(reference_model), make_fp8_policy(preset))
    torch.compiler.reset()
    with pytest.MonkeyPatch.context() as monkeypatch, warnings.catch_warnings(action="ignore"):
        for name in ("PRE_GRAD_PASSES", "JOINT_PASSES", "POST_GRAD_PASSES"):
            passes = tuple(graph_pass for graph_pass in getattr(pipeline, name) if graph_pass is not disabled_pass)
            monkeypatch.setattr(pipeline, name, passes)
        actual = model(x)
        expected = reference_model(x)
        actual.square().sum().backward()
        expected.square().sum().backward()
    assert compute_relative_error(actual, expected) < 0.08
    assert_gradients_close(
        collect_gradients(model), collect_gradients(reference_model), tolerance=0.4, total_tolerance=0.2
    )
    block_matmul_count = 3 if block_options["is_gated"] else 2
    head_matmul_count = 1 if preset == "o3" else 0
    assert fp8plan.verify(model).fp8_matmuls == 2 * block_matmul_count + head_matmul_count
