"""Detects the engine that distributes a model. The user wraps the model as usual and does not tell fp8plan.

DDP is detected during each forward call. FSDP2 and `deepspeed.zero.Init` are detected from the parameters.
FSDP2's first all-gather and the constructors of FSDP1 and DeepSpeed run before any forward call of the model, so
`runtime/patches.py` intercepts those three. An engine's adapter is imported only once its package is in use.
"""

import sys

from torch import nn

from fp8plan.errors import ModelError
from fp8plan.runtime.distributed import ddp
from fp8plan.runtime.distributed.base import Engine

_WRAPPER_CLASS_NAMES = frozenset({"DistributedDataParallel", "FullyShardedDataParallel", "DeepSpeedEngine"})
_FLATTENED_PARAMETER_ATTRS = ("_hp_mapping", "_z3_optimizer", "_fsdp_flattened")
"""The attributes that ZeRO-1 and ZeRO-2, ZeRO-3, and FSDP1 set on a parameter that they manage."""


def detect_sharding_engine(model: nn.Module, current: Engine) -> Engine:
    """Return a new engine if ZeRO-3 or FSDP2 has newly sharded the parameters of `model`, or else `current`."""
    if type(current) is Engine and any(hasattr(parameter, "ds_id") for parameter in model.parameters()):
        from fp8plan.runtime.distributed.deepspeed.zero3 import Zero3Engine

        return Zero3Engine()
    if not current.is_flat and "torch.distributed.fsdp" in sys.modules:
        from fp8plan.runtime.distributed.fsdp2.adapter import detect_fsdp2_engine

        return detect_fsdp2_engine(model, current)
    return current


def detect_replication_engine(model: nn.Module, current: Engine) -> Engine:
    """Return a new engine if a new DDP wrapper is calling `model`, or else `current`. Every forward calls this."""
    if vars(model).get("_is_replica"):
        raise ModelError(
            "nn.DataParallel copies the model on each call, and the copies have no plan\n"
            "  Start a process for each GPU, with torchrun or `accelerate launch`, or limit this one to a single GPU\n"
            "  with CUDA_VISIBLE_DEVICES. Trainer uses nn.DataParallel when one process sees several GPUs."
        )
    return ddp.detect_ddp_engine(model, current)


def reject_wrapped_model(model: nn.Module) -> None:
    """Raise if DDP, FSDP1 or DeepSpeed has wrapped `model`, and so allocated its buffers for the original dtypes."""
    class_names = {cls.__name__ for module in model.modules() for cls in type(module).__mro__}
    wrapper_name = min(class_names & _WRAPPER_CLASS_NAMES, default=None)
    is_flattened = any(
        hasattr(parameter, attribute) for parameter in model.parameters() for attribute in _FLATTENED_PARAMETER_ATTRS
    )
    if wrapper_name or is_flattened:
        raise ModelError(
            f"this model is already wrapped in {wrapper_name or 'FSDP1 or DeepSpeed'}\n"
            "  Call fp8plan.compile first, and wrap the model that it returns."
        )
