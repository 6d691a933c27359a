"""The mode of the running forward call of a compiled model. The root module's wrapper creates it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any
from weakref import WeakSet

import torch
from torch import nn

from fp8plan.trace.inputs import Inputs

if TYPE_CHECKING:
    from fp8plan.runtime.cuda_graphs.branch_guards import BranchRecorder
    from fp8plan.runtime.cuda_graphs.manager import CudaGraphManager
    from fp8plan.runtime.modules.padding.call import PaddedCall
    from fp8plan.runtime.tensors.lazy_logits_graph import HeadCall


@dataclass
class ForwardContext:
    """What the wrappers of blocks and layers need to know about the call that they are part of."""

    is_evaluation: bool = False
    """Whether the call has no gradients and only plain arguments, so that its blocks may run compiled. Any other
    inference runs eagerly: an object among its arguments is most likely a cache, which would recompile each block."""
    skips_fp8_ops: bool = False
    """Whether the call is a decode step too small for FP8, whose layers run their original `forward`."""
    logits_dtype: torch.dtype = torch.bfloat16
    """The dtype that a head returns. A later upcast would give the caller a copy that the loss does not use."""
    graph_manager: "CudaGraphManager | None" = None
    """The manager that captures or replays this call's blocks as CUDA graphs, if any does."""
    branch_recorder: "BranchRecorder | None" = None
    """The mode that intercepts branches on tensor values, while this call is captured as a full-model CUDA graph."""
    on_loss_unfused: Callable[[], None] | None = None
    """Called when the gradient of this call's logits is requested after a fused loss."""
    head_calls: "WeakSet[HeadCall]" = field(default_factory=WeakSet)
    """The calls of a head that have returned lazy logits."""
    padded_call: "PaddedCall | None" = None
    """The decisions of `padding: skip`, if this is a training call that may have padding."""

    def get_padded_call(self) -> "PaddedCall | None":
        """Return `padded_call`, except while a full-model CUDA graph is captured, which cannot read the mask."""
        return self.padded_call if self.branch_recorder is None else None

    def get_packed_token_count(self, block: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> int | None:
        """Return the tokens that `block` computes for these arguments, or `None` if it skips no padding."""
        call = self.get_padded_call()
        stack_pass = None if call is None else call.prepare_block(block, Inputs(args, kwargs))
        return stack_pass.layout.token_count if stack_pass is not None and stack_pass.is_packed else None


_CURRENT: ContextVar[ForwardContext | None] = ContextVar("fp8plan_forward_context", default=None)


def get_forward_context() -> ForwardContext | None:
    """Return the context of this thread's running forward call, or `None` outside a compiled model."""
    return _CURRENT.get()


@contextmanager
def use_forward_context(context: ForwardContext) -> Iterator[None]:
    """Make `context` the current one for the duration of a forward call."""
    token = _CURRENT.set(context)
    try:
        yield
    finally:
        _CURRENT.reset(token)
