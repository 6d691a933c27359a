"""Under each engine, the plan is for the device that computes, wherever the parameters are stored."""

from unittest.mock import patch

import pytest
import torch
from torch.distributed import fsdp

import fp8plan
from fp8plan.kernels import execution_log
from fp8plan.plan import devices
from fp8plan.plan.gpus import load_gpu
from fp8plan.runtime.distributed import base
from fp8plan.runtime.distributed.fsdp1 import _predict_compute_device
from tests.engines.scenarios import mark_full
from tests.engines.trainers import TRAINERS
from tests.support import build_llama, make_fp8_policy


def train_on_emulated_gpu(engine, gpu_name):
    """Train one step, with the CPU in the role of `gpu_name` and the parameters reported to be on no GPU.

    Return the plan after `compile`, the plan after the step, and the number of FP8 GEMMs that ran.
    """
    options = {"offload_policy": fsdp.CPUOffloadPolicy(pin_memory=False)} if engine == "fsdp2" else {}
    with (
        patch.object(base, "get_parameter_devices", return_value={torch.device("meta")}),
        patch.object(devices, "query_gpu", lambda device: load_gpu(gpu_name) if device.type == "cpu" else None),
        patch.object(execution_log, "record_gemm", wraps=execution_log.record_gemm) as record_gemm,
        torch.compiler.set_stance("force_eager"),
    ):
        model = fp8plan.compile(build_llama().train(), make_fp8_policy("o3"))
        initial_plan = fp8plan.plan_of(model)
        TRAINERS[engine](model, "cpu", **options).run_step(0)
        fp8plan.verify(model)
        return initial_plan, fp8plan.plan_of(model), record_gemm.call_count


@pytest.mark.parametrize("gpu_name", ["A100", mark_full("L40S")])
@pytest.mark.parametrize("engine", ["fsdp1", "fsdp2", mark_full("zero2"), mark_full("zero3")])
def test_engine_plans_for_its_compute_device(run_on_ranks, engine, gpu_name):
    has_fp8_units = gpu_name != "A100"
    for initial_plan, plan, gemm_count in run_on_ranks(2, train_on_emulated_gpu, engine=engine, gpu_name=gpu_name):
        assert initial_plan.forecast.setting.gpu.name == "H100"
        assert plan.forecast.setting.gpu.name == gpu_name
        assert (plan.fp8_share > 0) == has_fp8_units
        assert (gemm_count > 0) == has_fp8_units


@pytest.mark.parametrize(
    ("device_id", "expected"),
    [(torch.device("cuda", 1), torch.device("cuda", 1)), (None, torch.device("cuda"))],
)
def test_predict_compute_device_selects_gpu_for_module_on_cpu(device_id, expected):
    with patch.object(torch.accelerator, "current_accelerator", return_value=torch.device("cuda")):
        assert _predict_compute_device(torch.nn.Linear(2, 2), device_id) == expected
