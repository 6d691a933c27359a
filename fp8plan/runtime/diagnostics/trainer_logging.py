"""Sends the monitor's reports to the reporters of a transformers `Trainer`, such as TensorBoard."""

from collections.abc import Callable
from typing import Any

from transformers import TrainerCallback

from fp8plan.plan.check_results import MonitorReport
from fp8plan.runtime.diagnostics.monitor import Monitor


def monitor_trainer(trainer: Any, every: int, report: Callable[[MonitorReport], Any]) -> Monitor:
    """Return a monitor of the model of `trainer`, which passes each report to `report` and logs it."""
    pending_logs: dict[str, float | str] = {}

    def record_report(monitor_report: MonitorReport) -> None:
        pending_logs.update(create_logs(monitor_report))
        report(monitor_report)

    monitor = Monitor(trainer.model, every, record_report)
    trainer.add_callback(MonitorCallback(trainer, monitor, pending_logs))
    return monitor


def create_logs(report: MonitorReport) -> dict[str, float | str]:
    """Return the entries that `report` adds to Trainer's log."""
    logs: dict[str, float | str] = {}
    if report.layers:
        logs["fp8/loss_change"] = sum(layer.effect for layer in report.layers)
        logs["fp8/min_snr_db"] = min(layer.snr_db for layer in report.layers)
        logs["fp8/max_underflow"] = max(max(layer.underflow.values()) for layer in report.layers)
        logs["fp8/worst_matmul"] = report.layers[0].name
    if report.non_finite:
        logs["fp8/non_finite"] = report.non_finite
    return logs


class MonitorCallback(TrainerCallback):
    """Numbers the steps of `monitor` as `trainer` does, and logs `pending_logs` at the end of each step."""

    def __init__(self, trainer: Any, monitor: Monitor, pending_logs: dict[str, float | str]) -> None:
        self._trainer = trainer
        self._monitor = monitor
        self._pending_logs = pending_logs

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._monitor.restart_training(self._trainer.model, state.global_step)

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if not self._pending_logs:
            return
        logs = dict(self._pending_logs)
        self._pending_logs.clear()
        state.log_history.append(logs | {"step": state.global_step})
        # `Trainer.log` would cancel this step's own log record, and its overrides in TRL reset their running metrics.
        self._trainer.callback_handler.call_event("on_log", args, state, control, logs=logs)
