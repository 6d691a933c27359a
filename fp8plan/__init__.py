"""Compiles an unmodified PyTorch model for FP8 training."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from fp8plan.errors import Fp8PlanError
from fp8plan.pickle_migration import register_old_modules

if TYPE_CHECKING:
    from fp8plan.monitoring import monitor
    from fp8plan.plan.analysis import analyze
    from fp8plan.plan.diff import diff
    from fp8plan.plan.plan import Plan
    from fp8plan.report.api import describe
    from fp8plan.runtime.api import compile, initialize, plan_of
    from fp8plan.runtime.diagnostics.check import check
    from fp8plan.runtime.diagnostics.verify import verify
    from fp8plan.runtime.export.api import export_checkpoint
    from fp8plan.runtime.optim.export import master_state_dict, stock_state_dict
    from fp8plan.runtime.optim.optimizers import Adam, AdamW

__all__ = [
    "Adam",
    "AdamW",
    "Fp8PlanError",
    "Plan",
    "analyze",
    "check",
    "compile",
    "describe",
    "diff",
    "export_checkpoint",
    "initialize",
    "master_state_dict",
    "monitor",
    "plan_of",
    "stock_state_dict",
    "verify",
]

# Loaded on first use: most of these import torch, which takes seconds.
_EXPORT_MODULES = {
    "Adam": "runtime.optim.optimizers",
    "AdamW": "runtime.optim.optimizers",
    "Plan": "plan.plan",
    "analyze": "plan.analysis",
    "check": "runtime.diagnostics.check",
    "compile": "runtime.api",
    "describe": "report.api",
    "diff": "plan.diff",
    "export_checkpoint": "runtime.export.api",
    "initialize": "runtime.api",
    "master_state_dict": "runtime.optim.export",
    "monitor": "monitoring",
    "plan_of": "runtime.api",
    "stock_state_dict": "runtime.optim.export",
    "verify": "runtime.diagnostics.verify",
}


register_old_modules()


def __getattr__(name: str) -> Any:
    if name not in _EXPORT_MODULES:
        raise AttributeError(f"module 'fp8plan' has no attribute {name!r}")
    return getattr(import_module(f"fp8plan.{_EXPORT_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
