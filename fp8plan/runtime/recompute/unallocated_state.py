"""Estimates the training state that the plan foresees, and that is not allocated yet."""

from typing import TYPE_CHECKING

from fp8plan.formats import BYTES
from fp8plan.runtime.compat import dtensor
from fp8plan.runtime.parameters import registry
from fp8plan.runtime.tensors.fp8_grad import Fp8Grad

if TYPE_CHECKING:
    from fp8plan.runtime.distributed.base import Engine

_OPTIMIZER_ROLES = ("master", "momentum", "variance")


class UnallocatedState:
    """Reads the progress of training from one trainable parameter, since a loop over all would slow each call."""

    def __init__(self, engine: "Engine") -> None:
        plan = engine.plan
        assert plan is not None
        trained_tensors = [tensor for tensor in plan.tensors if tensor.grad and tensor.is_reached]
        self._parameter_ref = engine.parameter_refs[trained_tensors[-1].name] if trained_tensors else None
        self._planned_grad_bytes = plan.memory.by_role["grad"]
        # Micro-batches accumulate in bf16.
        has_fp8_grads = any(tensor.grad == "fp8" for tensor in trained_tensors)
        self._accumulated_grad_bytes = self._planned_grad_bytes * (BYTES["bf16"] if has_fp8_grads else 1)
        self._optimizer_bytes = sum(plan.memory.by_role[role] for role in _OPTIMIZER_ROLES)

    def update_estimate(self, has_run_backward: bool) -> int:
        """Return the bytes of the missing gradients and optimizer state, and remember if the optimizer has stepped."""
        if self._parameter_ref is None:
            return 0
        parameter = registry.get_parameter(*self._parameter_ref)
        state = registry.get_parameter_state(parameter)
        grad = parameter.grad
        if (has_run_backward and grad is None) or (state is not None and state.optimizer is not None):
            self._optimizer_bytes = 0
        if grad is None:
            return self._optimizer_bytes + self._accumulated_grad_bytes
        local_grad = dtensor.get_local_shard(grad)
        if isinstance(local_grad, Fp8Grad) and local_grad.contents.storage.block_metadata is not None:
            return self._optimizer_bytes + self._accumulated_grad_bytes - self._planned_grad_bytes
        return self._optimizer_bytes
