"""Records the branches that a model takes on tensor values, so that a CUDA graph can check them on the GPU.

`if tensor:` makes the host wait for the GPU, which a capture forbids. So the first run records each outcome. Later runs
take the recorded branch without reading the tensor, and compare it with that outcome on the GPU.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fp8plan.runtime.forward_context import get_forward_context
from fp8plan.trace.calls import redispatch_call


class BranchRecorder(TorchFunctionMode):
    """Intercepts each `if tensor:` on `device` in this thread, during one run of a model's forward.

    It is suspended inside compiled blocks, because Dynamo would compile them again under a new mode. A branch in a
    block therefore synchronizes, and the model is not captured as one graph.
    """

    def __init__(self, device: torch.device, expected_outcomes: list[bool] | None) -> None:
        """`expected_outcomes` are the `outcomes` of the first run, or `None` if this is the first run."""
        super().__init__()
        self._device = device
        self._is_first_run = expected_outcomes is None
        self.outcomes = expected_outcomes or []
        self.checks: list[Tensor] = []
        """For each branch so far, a boolean tensor: whether its condition has the recorded outcome."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.__bool__ and not torch.compiler.is_compiling():
            (condition,) = args
            if type(condition) is Tensor and condition.device == self._device:
                return self._resolve_branch(condition)
        return redispatch_call(func, args, kwargs or {})

    def _resolve_branch(self, condition: Tensor) -> bool:
        if self._is_first_run:
            self.outcomes.append(bool(condition))
        outcome = self.outcomes[len(self.checks)]
        self.checks.append(condition.bool().reshape(()) == outcome)
        return outcome


@contextmanager
def record_branches(device: torch.device, expected_outcomes: list[bool] | None) -> Iterator[BranchRecorder]:
    """Activate a `BranchRecorder`, and publish it in the running forward's context."""
    context = get_forward_context()
    assert context is not None
    recorder = BranchRecorder(device, expected_outcomes)
    context.branch_recorder = recorder
    try:
        with recorder:
            yield recorder
    finally:
        context.branch_recorder = None


def intercept_is_cuda_stream_capturing(original: Callable[[], bool]) -> bool:
    """Hide the capture of a full model from transformers.

    transformers would skip its branches on tensor values and take other paths, for example attention with an explicit
    mask. The result would not be bitwise equal to that of an uncaptured call.
    """
    context = get_forward_context()
    if context is not None and context.branch_recorder is not None:
        return False
    return original()
