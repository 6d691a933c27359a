"""The outermost wrapper of a repeated block, which shows the block to planned recomputation."""

from typing import Any

import torch
from torch import nn

from fp8plan.runtime.compat import dynamo
from fp8plan.runtime.compat.pickle_names import pickle_as
from fp8plan.runtime.modules.subclassing import Forward
from fp8plan.runtime.recompute.tracked_forward import get_tracked_forward


@pickle_as("wrap_recomputed_forward")
def wrap_recomputed_forward(forward: Forward) -> Forward:
    """Wrap the `forward` of a block so that the running training call can measure it, and checkpoint it."""

    def run_block_forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if not dynamo.is_tracing():
            return run_tracked(self, args, kwargs)
        if dynamo.is_tracing_fullgraph() or not (self.training or torch.is_grad_enabled()):
            return forward(self, *args, **kwargs)
        return run_outside_dynamo(self, args, kwargs)

    def run_tracked(self: nn.Module, args: Any, kwargs: Any) -> Any:
        tracked_forward = get_tracked_forward()
        if tracked_forward is None:
            return forward(self, *args, **kwargs)
        return tracked_forward.run_block(forward, self, args, kwargs)

    run_outside_dynamo = torch.compiler.disable(run_tracked)
    return run_block_forward
