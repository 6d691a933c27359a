"""Tests the ranking of precision overrides, and their conversion to policy rules."""

import pytest
import torch

import fp8plan
from fp8plan.plan.check_results import CheckResult, LayerError, rank_overrides
from tests.support import ResidualNet, make_fp8_policy


def plan_residual_net(rules=()):
    return fp8plan.analyze(ResidualNet(), make_fp8_policy(rules=list(rules)), example_inputs=torch.ones(3, 32))


@pytest.fixture(scope="module")
def plan():
    return plan_residual_net()


def test_check_result_rules_apply_exactly_the_overrides(plan):
    overrides = {"blocks.0.up": "bf16", "blocks.1.down": "row", "blocks.1.gate": "row"}
    result = CheckResult(
        layers=(),
        budget=0.003,
        bf16_loss=1.0,
        gap=0.01,
        exceptions=overrides,
        gap_after=0.0,
        expected=0.01,
        expected_after=0.0,
        before=plan,
        after=plan,
    )
    assert result.rules == [
        {"match": ["blocks.1.gate.weight", "blocks.1.down.weight"], "matmul": "row"},
        {"match": ["blocks.0.up.weight"], "matmul": "bf16"},
    ]
    changes = fp8plan.diff(plan, plan_residual_net(result.rules)).changes
    actual = {change.name: change.after for change in changes if change.role == "matmul"}
    assert actual == {"blocks.0.up": "bf16", "blocks.1.down": "fp8 row", "blocks.1.gate": "fp8 row"}


def test_rank_overrides_orders_by_gain_per_cost(plan):
    improved_by_row = LayerError("blocks.0.up", 20.0, {}, effect=0.010, effect_under={"row": 0.001, "block": 0.001})
    improved_only_by_bf16 = LayerError("blocks.1.up", 20.0, {}, effect=0.005, effect_under={"row": 0.005})
    overrides = rank_overrides([improved_only_by_bf16, improved_by_row], plan)
    assert [(override.name, override.to) for override in overrides] == [
        ("blocks.0.up", "row"),
        ("blocks.1.up", "bf16"),
        ("blocks.0.up", "bf16"),
    ]
    assert [override.gain for override in overrides] == pytest.approx([0.009, 0.005, 0.001])
