"""Tests the serialization of plans, and the migration of stored ones."""

import json
import pickle

import pytest
import torch

import fp8plan
from fp8plan.plan.plan import Plan, TensorPlan
from tests.support import ResidualNet, make_fp8_policy

STORED_TENSOR = {
    "name": "extra.weight",
    "aliases": [],
    "kind": "other",
    "block": None,
    "shape": [32, 32],
    "weight": "bf16",
    "master": 32,
    "grad": "bf16",
    "momentum": "fp32",
    "variance": "fp32",
    "reduce": "bf16",
    "gather": "bf16",
}
"""A tensor as fp8plan 0.1.0 stored it, apart from its `reason`."""
STORED_REASONS = [("the policy's default", True), ("the policy's default; the trace did not reach it", False)]


@pytest.mark.parametrize(("reason", "expected"), STORED_REASONS)
def test_tensor_plan_derives_missing_is_reached_from_reason(reason, expected):
    tensor = TensorPlan.model_validate(STORED_TENSOR | {"reason": reason})
    assert tensor.is_reached is expected


@pytest.mark.parametrize(("reason", "expected"), STORED_REASONS)
def test_tensor_plan_derives_is_reached_from_old_pickle(reason, expected):
    tensor = TensorPlan.model_validate(STORED_TENSOR | {"reason": reason})
    del vars(tensor)["is_reached"]
    assert pickle.loads(pickle.dumps(tensor)).is_reached is expected


def test_tensor_plan_omits_is_reached_when_true():
    stored = STORED_TENSOR | {"reason": "the policy's default"}
    assert TensorPlan.model_validate(stored).model_dump(mode="json") == stored


def test_tensor_plan_round_trips_is_reached_independently_of_reason():
    tensor = TensorPlan.model_validate(STORED_TENSOR | {"reason": "reworded", "is_reached": False})
    assert TensorPlan.model_validate_json(tensor.model_dump_json()).is_reached is False


@pytest.fixture(scope="module")
def plan():
    model = ResidualNet()
    model.unused = torch.nn.Linear(32, 32, bias=False)
    return fp8plan.analyze(model, make_fp8_policy(), example_inputs=torch.ones(3, 32))


def test_analyze_marks_only_unused_parameters_as_unreached(plan):
    assert [tensor.name for tensor in plan.tensors if not tensor.is_reached] == ["unused.weight"]


def test_plan_to_dict_equals_the_parsed_json(plan):
    assert plan.to_dict() == json.loads(plan.to_json())


def test_plan_to_dict_round_trips(plan):
    assert Plan.model_validate(plan.to_dict()) == plan
