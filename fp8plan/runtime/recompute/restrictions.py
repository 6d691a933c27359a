"""Finds the blocks whose results, and not only their speed, depend on whether they are recomputed."""

from collections.abc import Sequence
from typing import Any

from torch import nn

from fp8plan.plan.plan import Plan
from fp8plan.runtime.compat.checkpoint import has_forward_hooks
from fp8plan.runtime.compat.tensor_ops import get_version_counter
from fp8plan.trace.wrapping import get_original_class

_LIBRARY_PREFIXES = ("torch.nn.", "transformers.", "peft.")
_REENTRANT_ADVICE = "; pass use_reentrant=False"


def get_buffer_versions(block: nn.Module) -> list[tuple[int, int]]:
    """Return a value that changes when a buffer of `block` is written or replaced, as a running mean is."""
    return [(id(buffer), get_version_counter(buffer)) for buffer in block.buffers() if not buffer.is_inference()]


class ReentrantRestrictions:
    """Tells which blocks give the same gradients with and without a reentrant checkpoint.

    Its first call runs without gradients. So a tensor that leaves the block other than as an output, such as a
    router's auxiliary loss, would gain a gradient if the checkpoint were skipped.
    """

    def __init__(self, plan: Plan, blocks: Sequence[nn.Module]) -> None:
        self._submodules = [list(block.modules())[1:] for block in blocks]
        self._reasons: dict[int, str] = {}
        for index, block in enumerate(blocks):
            if not all(
                get_original_class(module).__module__.startswith(_LIBRARY_PREFIXES) for module in block.modules()
            ):
                self._reasons[index] = "its checkpoint is reentrant, and it has code of unknown side effects"
        # Each reentrant backward adds to `.grad` by itself, which rounds differently.
        shared_blocks = [tensor.block for tensor in plan.tensors if tensor.aliases]
        shared_blocks += [matmul.block for matmul in plan.matmuls if matmul.calls > 1 and not matmul.experts]
        if any(block is not None for block in shared_blocks):
            reason = "its checkpoint is reentrant, and blocks share weights"
            self._reasons = dict.fromkeys(range(len(blocks)), reason)

    def find_restriction(self, block: int, arguments: Sequence[Any] = ()) -> str | None:
        """Return why the reentrant checkpoint of `block`, which is called with `arguments`, must stay, or `None`."""
        if block in self._reasons:
            return self._reasons[block] + _REENTRANT_ADVICE
        if any(map(has_forward_hooks, self._submodules[block])):
            return "its checkpoint is reentrant, and its layers have forward hooks" + _REENTRANT_ADVICE
        if any(isinstance(argument, dict | list) for argument in arguments):
            return "its checkpoint is reentrant, and it has a mutable argument" + _REENTRANT_ADVICE
        return None
