"""Tests how rules, speed forecasts and the GPU decide precisions, and the comparison of plans."""

import functools
import json

import pytest
import torch
from torch import nn

import fp8plan
from fp8plan.plan.analysis import trace_model_info
from fp8plan.plan.forecast.workload import WorkloadOptions
from fp8plan.plan.gpus import match_gpu
from fp8plan.plan.planner import create_plan
from fp8plan.policy.loader import load_policy
from tests.support import build_gpt2, build_llama, make_fp8_policy


@functools.cache
def trace_llama():
    return trace_model_info(build_llama())


def plan_llama(policy, **arguments):
    return create_plan(trace_llama(), load_policy(policy), **arguments)


def index_by_name(entries):
    return {entry.name: entry for entry in entries}


def test_rules_merge_by_key_and_later_ones_take_precedence():
    rules = [
        {"match": "**.mlp", "matmul": {"scaling": "row", "grad_weight": "bf16"}, "variance": "bf16"},
        {"match": {"name": "**.down_proj", "block": -1}, "matmul": {"output": "block"}},
        {"match": {"kind": "head"}, "matmul": "fp8"},
    ]
    plan = plan_llama(make_fp8_policy(rules=rules))
    matmuls = index_by_name(plan.matmuls)
    assert matmuls["model.layers.0.self_attn.q_proj"].gemm_precisions == ("tensor", "tensor", "tensor")
    assert matmuls["model.layers.0.mlp.down_proj"].gemm_precisions == ("row", "row", "bf16")
    assert matmuls["model.layers.0.mlp.down_proj"].saved == "bf16"
    assert matmuls["model.layers.1.mlp.down_proj"].gemm_precisions == ("block", "row", "bf16")
    assert matmuls["model.layers.1.mlp.down_proj"].reason == 'rule for "**.down_proj" and block -1'
    assert matmuls["lm_head"].precision == "fp8"
    assert index_by_name(plan.tensors)["model.layers.0.mlp.up_proj.weight"].variance == "bf16"


def test_plan_matmul_keeps_the_head_in_bf16_unless_fp8_is_requested():
    head = plan_llama(make_fp8_policy(rules=[{"match": "**", "matmul": {"scaling": "row"}}])).matmuls[-1]
    assert head.precision == "bf16"
    assert "sensitive" in head.reason
    assert plan_llama(make_fp8_policy("o3")).matmuls[-1].precision == "fp8"


def test_rules_match_on_max_width_and_op():
    plan = plan_llama(make_fp8_policy(rules=[{"match": {"max_width": 32, "op": "linear"}, "matmul": "bf16"}]))
    bf16_modules = {matmul.module.rpartition(".")[2] for matmul in plan.matmuls if matmul.precision == "bf16"}
    assert bf16_modules == {"k_proj", "v_proj", "lm_head"}


@pytest.mark.parametrize(
    ("match", "expected_message"),
    [
        ("output", r'my.yaml:3: this rule matches nothing: "output"\n  Did you mean "lm_head"\?'),
        ("down_proj", r'Did you mean "\*\*.down_proj"'),
        ('"model.layers.*.mlp.dwon_proj"', r'Did you mean "model.layers.\*.mlp.down_proj"'),
        ("[lm_head, lm_haed]", 'matches nothing: "lm_haed"'),
        ("{block: [0, 7]}", "has 2 blocks"),
        ("{kind: router}", "No matmul or tensor"),
        ("model.norm", "sets how a matmul runs, but matches none"),
    ],
)
def test_check_rules_rejects_a_rule_that_matches_nothing(tmp_path, match, expected_message):
    policy_path = tmp_path / "my.yaml"
    policy_path.write_text(f"extends: o2\nrules:\n- match: {match}\n  matmul: bf16\n")
    with pytest.raises(fp8plan.Fp8PlanError, match=expected_message):
        plan_llama(policy_path)


def test_create_plan_gives_tied_weights_one_tensor_and_a_separate_matmul():
    plan = fp8plan.analyze(build_gpt2(), make_fp8_policy("o3", rules=[{"match": "lm_head", "momentum": "fp32"}]))
    tensors = index_by_name(plan.tensors)
    embedding = tensors["transformer.wte.weight"]
    assert embedding.aliases == ("lm_head.weight",)
    assert embedding.momentum == "fp32"
    assert embedding.gather == "bf16"
    assert "lm_head.weight" not in tensors
    assert index_by_name(plan.matmuls)["lm_head"].precision == "fp8"


class SmallAndLargeLinears(nn.Module):
    def __init__(self):
        super().__init__()
        self.small = nn.Linear(4096, 128)
        self.large = nn.Linear(4096, 14336)
        self.out = nn.Linear(14464, 2)

    def forward(self, x):
        return self.out(torch.cat([self.small(x), self.large(x)], -1))


def test_create_plan_uses_fp8_where_it_is_forecast_to_be_faster():
    with torch.device("meta"):
        model_info = trace_model_info(SmallAndLargeLinears())
    plan = create_plan(model_info, load_policy("o2"))
    assert [matmul.precision for matmul in plan.matmuls] == ["bf16", "fp8", "bf16"]
    assert "slower at 8,192 tokens" in plan.matmuls[0].reason
    assert 128 <= plan.min_tokens <= 2048
    assert create_plan(model_info, load_policy({"tokens": 64})).fp8_share == 0
    forced_plan = create_plan(model_info, load_policy({"rules": [{"match": "small", "matmul": "fp8"}]}))
    assert forced_plan.matmuls[0].precision == "fp8"


@pytest.mark.parametrize(("key_value_head_count", "expected_precision"), [(4, "fp8"), (2, "bf16")])
def test_estimate_fp8_gains_groups_keys_and_values_with_queries_unless_gate_sized(
    key_value_head_count, expected_precision
):
    with torch.device("meta"):
        model = build_llama(
            hidden_size=2048, intermediate_size=5632, num_attention_heads=32, num_key_value_heads=key_value_head_count
        )
    plan = create_plan(trace_model_info(model), load_policy("o2"))
    query, key, value = plan.matmuls[:3]
    assert query.precision == "fp8"
    assert key.precision == expected_precision
    assert value.precision == expected_precision
    assert plan.min_tokens > 0


@pytest.mark.parametrize(
    ("capability", "preset", "unsupported_reason"),
    [
        ((8, 0), "o2", "no FP8 units"),
        ((8, 9), "o2", ""),
        ((9, 0), "blockwise", ""),
        ((10, 0), "o2", ""),
        ((10, 0), "blockwise", "no block-scaled"),
        ((12, 0), "o2", ""),
        ((12, 0), "blockwise", "no block-scaled"),
    ],
)
def test_gpu_capability_restricts_matmuls_but_not_state(capability, preset, unsupported_reason):
    options = WorkloadOptions(match_gpu("unlisted GPU", capability, 2**36))
    plan = plan_llama(make_fp8_policy(preset), options=options)
    assert (plan.fp8_share == 0) == bool(unsupported_reason)
    assert unsupported_reason in plan.matmuls[0].reason
    assert plan.memory.state_bytes == plan_llama(make_fp8_policy(preset)).memory.state_bytes


def test_diff_lists_changed_roles():
    before = plan_llama(make_fp8_policy())
    after = plan_llama(make_fp8_policy(rules=[{"match": "**.0.mlp.up_proj", "matmul": "bf16"}]))
    plan_diff = fp8plan.diff(before, after)
    assert [(change.role, change.before, change.after) for change in plan_diff.changes] == [
        ("matmul", "fp8", "bf16"),
        ("saved", "fp8", "bf16"),
        ("gather", "fp8", "bf16"),
    ]
    assert json.loads(plan_diff.to_json())["changes"][0]["name"] == "model.layers.0.mlp.up_proj"


def test_diff_reports_added_and_removed_entries_as_absent():
    two_layers = plan_llama("o2")
    three_layers = fp8plan.analyze(build_llama(num_hidden_layers=3))
    assert {change.before for change in fp8plan.diff(two_layers, three_layers).changes} == {"absent"}
    assert {change.after for change in fp8plan.diff(three_layers, two_layers).changes} == {"absent"}
