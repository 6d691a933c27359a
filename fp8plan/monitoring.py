"""`monitor`, which connects the runtime's measurements to the terminal report or to a trainer's log."""

import sys
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from rich.console import Console
from torch import distributed, nn

from fp8plan.plan.check_results import MonitorReport
from fp8plan.report.terminal import render_monitor_report
from fp8plan.runtime.diagnostics.monitor import Monitor

if TYPE_CHECKING:
    from transformers import Trainer


def monitor(
    model: "nn.Module | Trainer", every: int = 100, report: Callable[[MonitorReport], Any] | None = None
) -> Monitor:
    """Measure the FP8 error of `model` once in `every` optimizer steps, starting with the next step.

    In any step, it also names the first layer that produces a NaN or an Inf. `report` receives each `MonitorReport` at
    the end of backward. By default, reports are printed to standard error. If `model` is a transformers `Trainer`, its
    model is monitored, and the reports go to its reporters.
    """
    trainer_module = sys.modules.get("transformers.trainer")
    if trainer_module is not None and isinstance(model, trainer_module.Trainer):
        from fp8plan.runtime.diagnostics.trainer_logging import monitor_trainer

        return monitor_trainer(model, every, report or partial(_print_report, prints_layers=False))
    return Monitor(model, every, report or partial(_print_report, prints_layers=True))


def _print_report(report: MonitorReport, prints_layers: bool) -> None:
    """Print a value that is not finite on any rank, and with `prints_layers` the measurements on rank 0."""
    rank = distributed.get_rank() if distributed.is_initialized() else None
    if rank or not prints_layers:
        report = replace(report, layers=())
    if report.layers or report.non_finite:
        Console(stderr=True).print(render_monitor_report(report, rank))
