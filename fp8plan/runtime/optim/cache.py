"""What fp8plan remembers about each optimizer between its steps."""

import weakref
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from torch import Tensor
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from fp8plan.runtime.parameters.accumulation import GradAccumulator

if TYPE_CHECKING:
    from fp8plan.runtime.optim.step import PreparedStep


@dataclass
class OptimizerCache:
    """The record of one optimizer. A copy or a pickle of the optimizer starts without it, as it does without hooks."""

    parameter_ids: set[int] | None = None
    """The `id` of each parameter that the optimizer had when the compiled models were last prepared for it."""
    tracked_ids: set[int] = field(default_factory=set)
    """The `id` of each parameter that it has had at any step."""
    grad_accumulators: list[GradAccumulator] = field(default_factory=list)
    """Those of the compiled models that have any of these parameters."""
    prepared_steps: "dict[int, PreparedStep]" = field(default_factory=dict)
    """By the `id` of the first parameter, because ZeRO-3 steps one optimizer with one flat buffer at a time."""
    save_hook_handle: RemovableHandle | None = None
    substituted_tensors: dict[Tensor, Tensor] = field(default_factory=dict)
    """While an unplanned optimizer holds fp32 masters: the bf16 tensor that each one replaces."""
    step_depth: int = 0
    """The number of unplanned `step` calls in progress, which exceeds 1 if a subclass calls its base class's."""
    has_unvalidated_state: bool = False
    """Set while a load has failed: torch.distributed.checkpoint has by then written into the state's own tensors."""

    @property
    def has_save_hook(self) -> bool:
        """Whether the hook is registered. Calling the optimizer's `__init__` again discards its table of hooks."""
        return self.save_hook_handle is not None and self.save_hook_handle.hooks_dict_ref() is not None


_CACHES: weakref.WeakKeyDictionary[Optimizer, OptimizerCache] = weakref.WeakKeyDictionary()


def ensure_cache(optimizer: Optimizer) -> OptimizerCache:
    """Return the record of `optimizer`, which is created on the first call."""
    cache = _CACHES.get(optimizer)
    if cache is None:
        cache = OptimizerCache()
        _CACHES[optimizer] = cache
    return cache
