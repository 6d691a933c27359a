"""`Monitor`: the measurements of `check` at intervals during training, and the first layer that is not finite."""

import weakref
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils._pytree import tree_leaves

from fp8plan.errors import Fp8PlanError
from fp8plan.formats import UNSHARDED_ENGINES
from fp8plan.plan.check_results import MonitorReport
from fp8plan.plan.plan import Plan
from fp8plan.runtime.api import require_runtime
from fp8plan.runtime.compat.autograd import enqueue_backward_callback
from fp8plan.runtime.diagnostics.default_loss import compute_default_loss
from fp8plan.runtime.diagnostics.error_probe import ErrorProbe
from fp8plan.runtime.diagnostics.non_finite import BoundaryLocator, RerunLocator
from fp8plan.runtime.optim.step import list_parameters
from fp8plan.runtime.tensors.lazy_logits import LazyLogits
from fp8plan.trace.inputs import Inputs


class Monitor:
    """Measures the first micro-batch of one in `every` optimizer steps, until `remove`.

    That micro-batch runs eagerly, and takes more time and memory. Each rank measures its own batch and shards.
    """

    def __init__(self, model: nn.Module, every: int, report: Callable[[MonitorReport], Any]) -> None:
        if every < 1:
            raise Fp8PlanError(f"`every` cannot be {every}\n  It counts optimizer steps, from 1.")
        self._every = every
        self._report = report
        self._active_probe = ExitStack()
        """Keeps a probe's matmul hook active from a forward until the end of its backward."""
        self._attach_model(model, completed_steps=0)
        # The hook is global, and must not keep the model alive.
        step_hook = register_optimizer_step_post_hook(partial(_call_if_alive, weakref.WeakMethod(self._record_step)))
        self._remove_step_hook = weakref.finalize(self, step_hook.remove)

    def remove(self) -> None:
        """Stop monitoring."""
        self._detach_model()
        self._remove_step_hook()

    def restart_training(self, model: nn.Module, completed_steps: int) -> None:
        """Monitor `model` from now on, and give its next step the number `completed_steps + 1`."""
        if self._remove_step_hook.alive:
            self._detach_model()
            self._attach_model(model, completed_steps)

    def _attach_model(self, model: nn.Module, completed_steps: int) -> None:
        self._model, self._runtime = require_runtime(model)
        self._step_number = completed_steps + 1
        self._has_stepped = False
        """Whether an optimizer has stepped since the last training call. Several optimizers make one step."""
        self._is_measurement_due = True
        self._has_reported_non_finite = False
        self._runtime.forward_hook = self._run_forward

    def _detach_model(self) -> None:
        if self._runtime.forward_hook == self._run_forward:  # a later monitor may have replaced this one
            self._runtime.forward_hook = None
        self._active_probe.close()

    def _record_step(self, optimizer: Optimizer) -> None:
        if not self._has_stepped:
            stepped_ids = set(map(id, self._runtime.engine.get_stepped_tensors(self._model)))
            self._has_stepped = not stepped_ids.isdisjoint(map(id, list_parameters(optimizer)))

    def _run_forward(self, forward: Callable[[], Any], inputs: Inputs) -> Any:
        """Run one training call, and arrange for a report at the end of its backward."""
        self._active_probe.close()  # left by a call whose backward has not run
        plan = self._runtime.plan
        assert plan is not None
        if self._has_stepped:
            self._has_stepped = False
            self._step_number += 1
            self._is_measurement_due = (self._step_number - 1) % self._every == 0
        probe = None
        if self._is_measurement_due:
            self._is_measurement_due = False
            probe = ErrorProbe(self._model, plan)
            self._active_probe.enter_context(probe.intercept_matmuls({}, should_measure=True))

        locator: BoundaryLocator | RerunLocator
        if self._is_sharded(plan):
            locator = BoundaryLocator()
            with locator.hook_modules(self._model, plan):
                output = forward()
            locator.check_output("the model", output)
        else:
            locator = RerunLocator(self._model, plan, inputs, self._runtime.engine.get_compute_device(self._model))
            output = forward()
        with torch.no_grad():
            loss = compute_default_loss(output, inputs) if probe else None
        _call_after_backward(output, partial(self._send_report, self._step_number, probe, loss, locator))
        return output

    def _is_sharded(self, plan: Plan) -> bool:
        """Return whether a forward of the model runs collectives, as under FSDP, ZeRO or tensor parallelism."""
        if self._runtime.engine.is_flat or plan.engine not in UNSHARDED_ENGINES:
            return True
        return DTensor in map(type, self._model.parameters())

    def _send_report(
        self, step_number: int, probe: ErrorProbe | None, loss: Tensor | None, locator: BoundaryLocator | RerunLocator
    ) -> None:
        """Report at the end of backward, before clipping could spread a NaN over every gradient."""
        self._active_probe.close()
        location = None if self._has_reported_non_finite else locator.find_location()
        if location:
            self._has_reported_non_finite = True
        if probe or location:
            layers = probe.summarize_errors(1.0 if loss is None else loss.item()) if probe else ()
            self._report(MonitorReport(step_number, layers, location))


def _call_if_alive(method_ref: "weakref.WeakMethod[Any]", optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    method = method_ref()
    if method is not None:
        method(optimizer)


def _call_after_backward(output: Any, callback: Callable[[], None]) -> None:
    """Call `callback` at the end of the first backward that reaches any tensor of `output`."""
    is_enqueued = False

    def enqueue_once(grad: Tensor) -> None:
        nonlocal is_enqueued
        if not is_enqueued:
            is_enqueued = True
            enqueue_backward_callback(callback)

    for leaf in tree_leaves(output):
        if type(leaf) is LazyLogits and leaf.node.head_call.head:  # a hook on them would compute them
            leaf = leaf.node.hidden
        if isinstance(leaf, Tensor) and leaf.requires_grad:
            leaf.register_hook(enqueue_once)
