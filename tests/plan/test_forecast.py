"""Tests the forecasts of memory, step time and communication."""

import pytest
import torch
import transformers

import fp8plan
from fp8plan.plan.analysis import trace_model_info
from fp8plan.plan.forecast.workload import WorkloadOptions
from fp8plan.plan.gpus import load_gpu
from fp8plan.plan.parallel_config import create_parallel_config
from fp8plan.plan.planner import create_plan
from fp8plan.policy.loader import load_policy
from tests.models.zoo import ZOO
from tests.support import build_llama, make_batch, make_fp8_policy


@pytest.fixture(scope="module")
def plan_large_llama():
    """A function that plans a Llama of 2.8 billion parameters under `o2`, with the given workload options."""
    sizes = {"hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32, "num_key_value_heads": 8}
    with torch.device("meta"):
        model_info = trace_model_info(build_llama(**sizes, num_hidden_layers=8, vocab_size=128256))

    def plan_workload(gpu="H100", gpus=1, engine=None, batch=2, seq=4096, policy="o2", **other_options):
        options = WorkloadOptions(load_gpu(gpu), batch=batch, seq=seq, **other_options)
        return create_plan(model_info, load_policy(policy), options, create_parallel_config(engine, gpus))

    return plan_workload


@pytest.mark.parametrize(
    ("name", "preset"),
    [
        pytest.param("llama", "o2", marks=pytest.mark.full),
        ("llama", "o3"),
        pytest.param("phi3", "bf16", marks=pytest.mark.full),
        pytest.param("phi3", "o3", marks=pytest.mark.full),
        pytest.param("gpt-neox", "o2", marks=pytest.mark.full),
    ],
)
def test_saved_bytes_forecast_matches_compiled_blocks(name, preset):
    torch.compiler.reset()  # a graph with dynamic sequence lengths would also save their padding
    model, _ = ZOO[name]()
    model = fp8plan.compile(model, make_fp8_policy(preset))
    forecast_bytes = fp8plan.analyze(model, make_fp8_policy(preset), batch=4, seq=64).memory.by_role["saved"]
    bytes_by_pointer = {}

    def record_storage(tensor):
        bytes_by_pointer[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(record_storage, lambda tensor: tensor):
        output = model.base_model(input_ids=make_batch(shape=(4, 64))["input_ids"])
    weight_pointers = {parameter.data_ptr() for parameter in model.parameters()}
    saved_bytes = sum(size for pointer, size in bytes_by_pointer.items() if pointer not in weight_pointers)
    assert forecast_bytes == pytest.approx(saved_bytes + output.last_hidden_state.nbytes, rel=0.05)


def test_workload_options_change_the_forecast_but_no_precision(plan_large_llama):
    default = plan_large_llama()
    checkpointed = plan_large_llama(checkpointing=True, policy={"recompute": "script"})
    accumulated = plan_large_llama(accumulate=4)
    longer = plan_large_llama(batch=1, seq=8192)
    assert checkpointed.memory.peak_bytes < default.memory.peak_bytes
    assert default.memory.peak_bytes < accumulated.memory.peak_bytes
    assert default.forecast.step.ms < checkpointed.forecast.step.ms
    assert checkpointed.forecast.step.ms < accumulated.forecast.step.ms
    assert accumulated.forecast.step.ms < 4 * default.forecast.step.ms
    assert longer.forecast.step.ms_by_kind["attention"] > 1.8 * default.forecast.step.ms_by_kind["attention"]
    assert default.forecast.step.ms < default.forecast.mixed_precision_step.ms
    for plan in (plan_large_llama(checkpointing=True), accumulated, longer):
        assert not fp8plan.diff(default, plan).changes


def test_forecast_recomputes_no_checkpointed_block_that_fits(plan_large_llama):
    default = plan_large_llama()
    checkpointed = plan_large_llama(checkpointing=True)
    assert default.memory.recompute_reason is None
    assert checkpointed.forecast.step == default.forecast.step
    assert "recomputes 0 of 8 blocks: their activations fit 92% of the GPU's" in str(fp8plan.describe(checkpointed))


def test_forecast_recomputes_the_first_blocks_until_the_step_fits_memory_limit(plan_large_llama):
    unlimited = plan_large_llama(batch=8)
    scripted = plan_large_llama(batch=8, checkpointing=True, policy={"recompute": "script"})
    limit = (unlimited.memory.peak_bytes + scripted.memory.peak_bytes) // 2
    limited = plan_large_llama(batch=8, policy={"memory_limit": limit})
    recomputed_count = len(limited.memory.recomputed_blocks)
    assert 0 < recomputed_count < 8
    assert limited.memory.recomputed_blocks == tuple(range(recomputed_count))
    assert scripted.memory.peak_bytes < limited.memory.peak_bytes <= 0.92 * limit
    assert unlimited.forecast.step.ms < limited.forecast.step.ms < scripted.forecast.step.ms
    too_small = plan_large_llama(batch=8, policy={"memory_limit": "1GiB"}).memory
    assert too_small.recomputed_blocks == tuple(range(8))
    assert too_small.recompute_reason == "even so, the step exceeds 92% of `memory_limit`, 1.0 GiB"


def test_gpu_option_sets_step_time_fp8_support_and_measured_flag(plan_large_llama, tmp_path):
    gpu_file = tmp_path / "custom.yaml"
    gpu_file.write_text("Memory_GiB: 40\ncapability: 9.0\nbf16_tflops: 400\nmemory_gb_s: 900")
    fastest_first = ("b200", "H200", "h100", "L40S", "RTX 4090")
    plans = {gpu: plan_large_llama(gpu=gpu) for gpu in (*fastest_first, "A100", gpu_file)}
    step_times = [plans[gpu].forecast.step.ms for gpu in fastest_first]
    assert step_times == sorted(step_times)
    assert [gpu for gpu, plan in plans.items() if not plan.fp8_share] == ["A100", gpu_file]
    assert [gpu for gpu, plan in plans.items() if "data sheet only" not in str(fp8plan.describe(plan))] == ["h100"]


@pytest.mark.parametrize(("engine", "copy_count"), [("ddp", 2), ("fsdp2", 3), ("zero2", 3 + 1 / 8)])
def test_step_forecast_counts_sent_bytes_and_is_bound_by_a_slow_link(plan_large_llama, engine, copy_count):
    fast_step = plan_large_llama(gpus=8, engine=engine).forecast.step
    slow_step = plan_large_llama(gpus=8, engine=engine, link=1).forecast.step
    assert fast_step.wire_bytes == pytest.approx(copy_count * 2.8e9 * 7 / 8, rel=0.05)
    assert fast_step.ms_by_kind["wire"] == 0
    assert slow_step.ms > slow_step.wire_bytes / 1e6


def test_analyze_takes_the_sequence_length_from_an_image_model():
    with torch.device("meta"):
        model = transformers.ViTForImageClassification(transformers.ViTConfig(num_hidden_layers=2))
    assert fp8plan.analyze(model, batch=10).memory.tokens == 10 * 197
    with pytest.raises(fp8plan.Fp8PlanError, match="always has 197 tokens"):
        fp8plan.analyze(model, seq=100)
