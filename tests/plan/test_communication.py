"""The forecast of collectives on two links, and the choice between an FP8 reduction and the engine's ring."""

import pytest
import torch

import fp8plan
from fp8plan.plan.analysis import trace_model_info
from fp8plan.plan.forecast.workload import WorkloadOptions
from fp8plan.plan.gpus import load_gpu
from fp8plan.plan.parallel_config import ParallelConfig, create_parallel_config
from fp8plan.plan.planner import create_plan
from fp8plan.policy.loader import load_policy
from tests.support import build_llama

PARAMETER_COUNT = 2 * (4 * 4096**2 + 3 * 4096 * 8192)


@pytest.fixture(scope="module")
def plan_llama():
    with torch.device("meta"):
        sizes = {"hidden_size": 4096, "intermediate_size": 8192, "num_attention_heads": 32, "num_key_value_heads": 32}
        model_info = trace_model_info(build_llama(**sizes))

    def plan_workload(parallel_config, **options):
        return create_plan(model_info, load_policy("o2"), WorkloadOptions(**options), parallel_config)

    return plan_workload


def test_traffic_is_absent_on_one_gpu(plan_llama):
    assert plan_llama(ParallelConfig()).forecast.step.traffic is None


@pytest.mark.parametrize(
    ("parallel_config", "node_count", "intra_node_bytes", "inter_node_bytes"),
    [
        (create_parallel_config("fsdp2", 8), 1, 3 * 7 / 8, 0),
        (create_parallel_config("fsdp2", 4, gpus_per_node=2), 2, 3 / 2, 3 / 4),
        (create_parallel_config("ddp", 4, gpus_per_node=1), 4, 0, 2 * 3 / 4),
        (ParallelConfig("fsdp2", 16, replicas=2), 2, 3 * 7 / 8, 2 / 8 / 2),
    ],
)
def test_traffic_divides_the_bytes_of_each_parameter_over_the_links(
    plan_llama, parallel_config, node_count, intra_node_bytes, inter_node_bytes
):
    plan = plan_llama(parallel_config)
    traffic = plan.forecast.step.traffic
    assert traffic.nodes == node_count
    assert traffic.intra_node_bytes == pytest.approx(intra_node_bytes * PARAMETER_COUNT, rel=0.03)
    assert traffic.inter_node_bytes == pytest.approx(inter_node_bytes * PARAMETER_COUNT, rel=0.03)
    assert plan.forecast.step.wire_bytes == traffic.intra_node_bytes + traffic.inter_node_bytes
    assert fp8plan.Plan.model_validate_json(plan.to_json()) == plan


def test_network_option_selects_the_busiest_link_and_bounds_the_step(plan_llama):
    parallel_config = create_parallel_config("fsdp2", 16)
    fast_step = plan_llama(parallel_config, network=400).forecast.step
    slow_step = plan_llama(parallel_config, network=0.1).forecast.step
    assert fast_step.traffic.busiest_link == "inside a node"
    assert slow_step.traffic.busiest_link == "between nodes"
    assert "between nodes" in str(fp8plan.describe(plan_llama(parallel_config)))
    assert slow_step.ms == pytest.approx(slow_step.traffic.inter_node_ms, rel=0.01)


@pytest.mark.parametrize(("network_gb_s", "expected_precision"), [(12.5, "fp8"), (50, "fp8"), (64, "bf16")])
def test_avoid_slower_reductions_keeps_the_ring_where_both_links_are_equally_busy(
    plan_llama, network_gb_s, expected_precision
):
    parallel_config = create_parallel_config("fsdp2", 64)
    gpu = load_gpu("H100").model_copy(update={"network_gb_s": network_gb_s})
    tensors = plan_llama(parallel_config, gpu=gpu).tensors
    matrix = next(tensor for tensor in tensors if tensor.name.endswith("up_proj.weight"))
    assert matrix.reduce == expected_precision
    assert ("as long as the backend's ring" in matrix.reason) == (expected_precision == "bf16")


def test_create_parallel_config_rejects_empty_nodes():
    with pytest.raises(fp8plan.Fp8PlanError, match="`gpus_per_node` cannot be 0"):
        create_parallel_config("ddp", 2, gpus_per_node=0)
