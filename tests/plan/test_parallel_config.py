"""Tests how each engine affects a plan's precisions, collectives and state size."""

import functools
from typing import get_args

import pytest

import fp8plan
from fp8plan.formats import UNSHARDED_ENGINES, EngineName
from fp8plan.plan.analysis import trace_model_info
from fp8plan.plan.forecast.workload import WorkloadOptions
from fp8plan.plan.parallel_config import ENGINES, create_parallel_config
from fp8plan.plan.planner import create_plan
from fp8plan.policy.loader import load_policy
from tests.support import build_llama, make_fp8_policy

MATRIX_NAME = "model.layers.0.mlp.down_proj.weight"
NORM_NAME = "model.layers.0.input_layernorm.weight"
LLAMA_SIZES = {"hidden_size": 256, "intermediate_size": 1024}


@functools.cache
def trace_llama():
    return trace_model_info(build_llama(**LLAMA_SIZES))


def plan_llama(preset, engine, gpus=4):
    policy = load_policy(make_fp8_policy(preset))
    return create_plan(trace_llama(), policy, WorkloadOptions(), create_parallel_config(engine, gpus))


def test_engines_has_an_entry_for_each_engine_name():
    assert tuple(ENGINES) == get_args(EngineName)


def test_engines_agrees_with_unsharded_engines():
    assert tuple(name for name, engine in ENGINES.items() if not engine.is_sharded) == UNSHARDED_ENGINES


@pytest.mark.parametrize(
    ("preset", "engine", "expected_weight", "expected_grad", "expected_gather"),
    [
        ("o3", "ddp", "bf16", "bf16", None),
        ("o3", "fsdp1", "bf16", "bf16", "fp8"),
        ("o3", "FSDP2", "bf16", "fp8", "fp8"),
        ("o2", "zero1", "bf16", "bf16", "bf16"),
        ("o3", "zero2", "fp8", "bf16", "fp8"),
        ("o3", "zero3", "bf16", "bf16", "fp8"),
    ],
)
def test_plan_tensor_uses_only_precisions_that_the_engine_supports(
    preset, engine, expected_weight, expected_grad, expected_gather
):
    plan = plan_llama(preset, engine)
    tensor = next(tensor for tensor in plan.tensors if tensor.name == MATRIX_NAME)
    assert tensor.weight == expected_weight
    assert tensor.grad == expected_grad
    assert plan.get_collective_precisions("gather").get(MATRIX_NAME) == expected_gather
    assert plan.get_collective_precisions("reduce")[MATRIX_NAME] == "fp8"
    assert plan.get_collective_precisions("reduce")[NORM_NAME] == "bf16"
    assert ("grad stays bf16" in tensor.reason) == (expected_grad == "bf16")
    assert fp8plan.Plan.model_validate_json(plan.to_json()) == plan


def test_plan_collectives_orders_all_gathers_forward_and_reductions_backward():
    plan = fp8plan.analyze(build_llama(**LLAMA_SIZES), make_fp8_policy(), gpus=4)
    order = [
        (collective.role, collective.block)
        for collective in plan.collectives
        if collective.precision == "fp8" and collective.block is not None
    ]
    assert order == [("gather", 0), ("gather", 1), ("reduce", 1), ("reduce", 0)]
    report = str(fp8plan.describe(plan))
    assert "FSDP2 on 4 GPUs" in report
    assert "14 tensors in the blocks" in report


def test_plan_collectives_is_empty_on_one_gpu():
    assert not plan_llama("o2", "fsdp2", gpus=1).collectives


def test_state_bytes_counts_one_shard_of_each_sharded_role():
    unsharded = plan_llama("o2", None, gpus=1).memory
    fsdp2 = plan_llama("o2", "fsdp2").memory
    zero1 = plan_llama("o2", "zero1").memory
    assert fsdp2.state_bytes == pytest.approx(unsharded.state_bytes / 4, rel=0.001)
    assert zero1.by_role["weight"] == unsharded.by_role["weight"]
    assert zero1.by_role["master"] == fsdp2.by_role["master"]


def test_analyze_rejects_unknown_engine():
    with pytest.raises(fp8plan.Fp8PlanError, match='Did you mean "zero3"'):
        fp8plan.analyze(build_llama(), engine="zero-3", gpus=4)
