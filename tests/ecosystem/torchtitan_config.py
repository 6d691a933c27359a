"""torchtitan's debug model with the converter. Without a GPU, importing this lets torchtitan run on the CPU."""

import sys
from types import SimpleNamespace

import torch
from torch.nn.attention import flex_attention
from torchtitan.tools import utils

if not torch.cuda.is_available():
    # torchtitan assumes an accelerator, and torch refuses FlexAttention's backward on a CPU, where its reference works.
    cpu_module = SimpleNamespace(
        **dict.fromkeys(("set_device", "reset_peak_memory_stats", "empty_cache", "synchronize"), lambda *_: None),
        device_count=lambda: 1,
        current_device=lambda: 0,
        get_device_name=lambda _: "CPU",
        get_device_properties=lambda _: SimpleNamespace(total_memory=2**40),
        memory_stats=lambda _: {},
    )
    for name, module in list(sys.modules.items()):
        if name.startswith("torchtitan.") and vars(module).get("device_type") == "cuda":
            vars(module).update(device_type="cpu", device_module=cpu_module)
    utils.get_local_device = lambda: torch.device("cpu")
    flex_attention._validate_device = lambda *_: None

if not hasattr(torch.distributed, "set_timeout"):  # torchtitan calls it, and it is new in torch 2.14
    torch.distributed.set_timeout = lambda *_: None


def create_config():
    from torchtitan.models.llama3 import model_registry
    from torchtitan.models.llama3.config_registry import llama3_debugmodel

    from fp8plan.torchtitan import Fp8PlanConverter

    config = llama3_debugmodel()
    config.model_spec = model_registry("debugmodel", converters=[Fp8PlanConverter.Config(policy="always.yaml")])
    config.parallelism.spmd_backend = "partial_dtensor"
    return config
