import pytest
import torch
from torch import nn

import fp8plan
from fp8plan.plan.plan import UNREACHED
from fp8plan.trace.inputs import to_inputs
from fp8plan.trace.recorder import trace_forward
from tests.support import ResidualNet, build_llama, compute_relative_error, make_batch, make_fp8_policy


def test_trace_forward_records_module_and_parameter_names():
    graph = trace_forward(ResidualNet(), to_inputs(torch.ones(2, 32))).graph
    graph.lint()
    matmuls = graph.find_nodes(op="call_function", target=torch.ops.aten.addmm.default)
    assert [node.meta["module"] for node in matmuls[:3]] == ["blocks.0.gate", "blocks.0.up", "blocks.0.down"]
    _, _, transposed_weight = matmuls[0].args
    (weight,) = transposed_weight.args
    assert weight.meta["parameter"] == "blocks.0.gate.weight"


class StatefulNet(ResidualNet):
    """Its `forward` sets an attribute, appends to a list, updates buffers and draws random numbers."""

    def __init__(self):
        super().__init__()
        self.table = None
        self.seen_inputs = []
        self.norm = nn.BatchNorm1d(32)

    def forward(self, x):
        self.table = torch.rand(32)
        self.seen_inputs.append(x)
        return super().forward(self.norm(x) + self.table)


def test_trace_has_no_side_effects():
    model = StatefulNet().eval()
    hook_calls = []
    model.out.register_forward_hook(lambda *_: hook_calls.append(1))
    rng_state = torch.get_rng_state()
    fp8plan.analyze(model, example_inputs=torch.ones(2, 32))
    assert model.table is None
    assert model.seen_inputs == []
    assert hook_calls == []
    assert not model.training
    assert model.norm.num_batches_tracked == 0
    assert model.out.weight.dtype == torch.float32
    assert torch.equal(torch.get_rng_state(), rng_state)


def test_trace_does_not_mutate_kv_cache():
    model = build_llama()
    input_ids = make_batch()["input_ids"]
    cache = model(input_ids).past_key_values
    plan = fp8plan.analyze(model, example_inputs={"input_ids": input_ids, "past_key_values": cache})
    assert cache.get_seq_length() == 33
    assert type(cache.layers[0].keys) is torch.Tensor
    forecast_fields = {"memory", "forecast"}  # a cache copies the keys, and the forecasts count that copy
    assert plan.model_dump(exclude=forecast_fields) == fp8plan.analyze(model).model_dump(exclude=forecast_fields)


class DataDependentNet(ResidualNet):
    def __init__(self):
        super().__init__()
        self.rare = nn.Linear(32, 32)

    def forward(self, x):
        if x.sum() > 0:
            x = self.rare(x)
        return super().forward(x[x[:, 0] > 0] * x.max().item())


def test_trace_assumes_false_condition_and_reports_unreached_module():
    plan = fp8plan.analyze(DataDependentNet(), example_inputs=torch.ones(2, 32))
    unreached = {matmul.module: matmul.precision for matmul in plan.matmuls if matmul.reason == UNREACHED}
    assert unreached == {"rare": "bf16"}
    assert "not reached by the trace: rare" in str(fp8plan.describe(plan))


class RoutedNet(ResidualNet):
    """Each block is an expert that receives the rows that a router assigns to it."""

    def forward(self, x):
        expert_indices = self.out(x).argmax(1)
        expert_inputs = x[expert_indices.argsort()].split(expert_indices.bincount(minlength=2).tolist())
        return torch.cat([block(rows) for block, rows in zip(self.blocks, expert_inputs, strict=True)]) + x


def test_trace_reaches_every_expert_through_data_dependent_split(eager):
    reference_model = RoutedNet(outputs=2).bfloat16()
    x = torch.randn(41, 32).bfloat16()
    model = fp8plan.compile(RoutedNet(outputs=2), make_fp8_policy())
    assert compute_relative_error(model(x), reference_model(x)) < 0.05
    assert fp8plan.verify(model).fp8_matmuls == 6


class AssertingNet(DataDependentNet):
    def forward(self, x):
        assert x.isfinite().all()
        if not torch.allclose(x, x):
            raise ValueError(f"up to {x.max().item()}")
        torch._check_tensor_all(x < 9)
        return super().forward(x)


def test_trace_assumes_that_data_dependent_assertions_hold():
    actual = fp8plan.analyze(AssertingNet(), example_inputs=torch.ones(2, 32))
    expected = fp8plan.analyze(DataDependentNet(), example_inputs=torch.ones(2, 32))
    assert actual.matmuls == expected.matmuls


def test_trace_reports_real_error_after_assertions():
    with pytest.raises(fp8plan.Fp8PlanError, match=r"failed in blocks\.0\.norm"):
        fp8plan.analyze(AssertingNet(), example_inputs=torch.ones(2, 31))


def test_trace_error_shows_line_of_user_code():
    with pytest.raises(fp8plan.Fp8PlanError, match=r"failed in blocks\.0\.norm.*\n.*\.py:\d+: \w+ = self.norm\(x\)"):
        fp8plan.analyze(ResidualNet(), example_inputs=torch.ones(2, 31))
