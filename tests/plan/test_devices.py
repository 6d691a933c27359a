"""Plans for installed GPUs, whose properties the tests substitute."""

import pickle
from dataclasses import replace
from functools import cache
from types import SimpleNamespace

import pytest
import torch

from fp8plan.kernels import dispatch
from fp8plan.passes import attention
from fp8plan.plan.analysis import trace_model_info
from fp8plan.plan.devices import detect_gpu, is_multi_device
from fp8plan.plan.forecast.workload import WorkloadOptions
from fp8plan.plan.gpus import load_gpu, match_gpu
from fp8plan.plan.plan import Plan
from fp8plan.plan.planner import create_plan
from fp8plan.policy.loader import load_policy
from fp8plan.report.summaries import summarize_plan
from fp8plan.runtime.cuda_graphs.manager import is_gpu_idle
from fp8plan.runtime.distributed.base import Engine
from fp8plan.runtime.model_runtime import ModelRuntime
from tests.support import build_llama, make_fp8_policy

GIB = 2**30
H100 = SimpleNamespace(name="NVIDIA H100 80GB HBM3", major=9, minor=0, total_memory=int(79.2 * GIB))
B200 = SimpleNamespace(name="NVIDIA B200", major=10, minor=0, total_memory=178 * GIB)
MI300X = SimpleNamespace(name="AMD Instinct MI300X", major=9, minor=4, total_memory=192 * GIB)


@cache
def trace_llama():
    return trace_model_info(build_llama())


@pytest.fixture
def install_gpus(monkeypatch):
    """A function that makes torch report the GPUs `properties` and a build, and returns their devices."""

    def set_gpus(*properties, cuda="13.0", hip=None):
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: properties[device.index])
        monkeypatch.setattr(torch.version, "cuda", cuda)
        monkeypatch.setattr(torch.version, "hip", hip)
        return {torch.device("cuda", index) for index in range(len(properties))}

    return set_gpus


def plan_on_devices(devices, preset="o2"):
    """Return the plan that the runtime creates for a Llama that computes on `devices`."""
    engine = Engine()
    engine.get_planning_devices = lambda _: devices
    runtime = ModelRuntime(load_policy(make_fp8_policy(preset)), is_default_policy=False, was_fp32=True)
    return runtime.create_plan(build_llama(), trace_llama(), engine)


@pytest.mark.parametrize(
    ("name", "capability", "memory_gib", "rates_name"),
    [
        ("NVIDIA A100-SXM4-40GB", (8, 0), 39.5, "A100"),
        ("NVIDIA H100 80GB HBM3 MIG 1g.10gb", (9, 0), 9.8, "H100"),
        ("NVIDIA GH200 480GB", (9, 0), 95.0, "H200"),
        ("NVIDIA RTX A1000", (8, 6), 7.7, "H100"),
    ],
)
def test_match_gpu_keeps_installed_memory_and_capability(name, capability, memory_gib, rates_name):
    gpu = match_gpu(name, capability, int(memory_gib * GIB))
    assert gpu.name == name
    assert gpu.memory_gib == memory_gib
    assert gpu.capability == capability[0] + capability[1] / 10
    assert gpu.memory_gb_s == load_gpu(rates_name).memory_gb_s
    assert not gpu.measured


@pytest.mark.parametrize("preset", ["o2", "blockwise"])
def test_plan_for_installed_h100_equals_default_plan(install_gpus, preset):
    expected = create_plan(trace_llama(), load_policy(make_fp8_policy(preset)))
    actual = plan_on_devices(install_gpus(H100, cuda="12.9"), preset)
    assert actual == expected
    assert actual.fp8_share > 0
    assert "restriction" not in actual.to_json()
    assert "rocm" not in actual.to_json()


def test_plan_under_rocm_has_no_fp8_matmul_and_no_cuda_graph(install_gpus):
    plan = plan_on_devices(install_gpus(MI300X, cuda=None, hip="7.0.0"))
    assert plan.fp8_share == 0
    assert "AMD Instinct MI300X runs under ROCm" in plan.matmuls[0].reason
    assert plan.replay_tokens == 0
    assert "ROCm" in plan.replay_restriction


@pytest.mark.parametrize("is_rocm", [False, True])
def test_dispatch_and_attention_pass_keep_kernels_off_rocm(monkeypatch, is_rocm):
    monkeypatch.setattr(dispatch, "IS_ROCM", is_rocm)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (9, 4) if is_rocm else (9, 0))
    assert dispatch.uses_triton(SimpleNamespace(is_cuda=True)) != is_rocm
    assert attention.supports_masked_kernel(torch.device("cuda", 0)) != is_rocm


@pytest.mark.parametrize(
    ("gpus", "cuda", "reason"),
    [([H100], "12.8", "needs cuBLASLt 12.9"), ([H100, B200], "13.0", "a GPU of capability 10.0")],
)
def test_plan_avoids_only_block_scaling_where_torch_lacks_it(install_gpus, gpus, cuda, reason):
    devices = install_gpus(*gpus, cuda=cuda)
    plan = plan_on_devices(devices, "blockwise")
    assert plan.fp8_share == 0
    assert reason in plan.matmuls[0].reason
    assert plan_on_devices(devices, "o2").fp8_share > 0


def test_plan_keeps_block_scaling_for_experts_without_cublaslt_support(install_gpus):
    experts = replace(trace_llama().matmuls[0], experts=4, in_features=128, out_features=128)
    model_info = replace(trace_llama(), matmuls=(experts,))
    options = WorkloadOptions(detect_gpu(install_gpus(H100, cuda="12.8")))
    assert create_plan(model_info, load_policy(make_fp8_policy("blockwise")), options).matmuls[0].output == "block"


def test_plan_on_several_devices_has_no_cuda_graph(install_gpus):
    assert plan_on_devices(install_gpus(H100)).replay_tokens > 0
    plan = plan_on_devices(install_gpus(H100, H100))
    assert plan.replay_tokens == 0
    assert plan.whole_replay_tokens == 0
    assert plan.fp8_share > 0
    assert summarize_plan(plan)[-1].startswith("no CUDA graphs: the model's parameters are on several devices")


@pytest.mark.parametrize(
    ("names", "expected"), [(["cuda:1"], False), (["cpu", "meta"], False), (["cuda:0", "meta"], True)]
)
def test_is_multi_device_needs_a_gpu_and_another_device(names, expected):
    assert is_multi_device(set(map(torch.device, names))) == expected


def test_is_gpu_idle_queries_the_given_device(monkeypatch):
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: SimpleNamespace(query=lambda: device.index == 1))
    assert is_gpu_idle(torch.device("cuda", 1))
    assert not is_gpu_idle(torch.device("cuda", 0))


def test_plan_keeps_restrictions_through_json(install_gpus, tmp_path):
    plan = plan_on_devices(install_gpus(H100, H100, cuda="12.8"))
    plan.save(tmp_path / "plan.json")
    assert Plan.load(tmp_path / "plan.json") == plan


def test_plan_unpickles_without_added_fields():
    expected = create_plan(trace_llama(), load_policy("o2"))
    stored = expected.model_copy(deep=True)
    del vars(stored)["replay_restriction"]
    del vars(stored.forecast.setting.gpu)["is_rocm"]
    assert pickle.loads(pickle.dumps(stored)) == expected
