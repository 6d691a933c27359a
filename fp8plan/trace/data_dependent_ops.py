"""Assumed results for data-dependent ops, which cannot be computed on fake tensors."""

import sys
import traceback
from collections.abc import Iterable, Sequence
from pathlib import Path
from types import CodeType, FrameType
from typing import Any

import torch

aten = torch.ops.aten

SourceLocation = tuple[FrameType, int]
"""A stack frame and a line number in its code."""

_LIBRARY_DIRECTORIES = (Path(torch.__file__).parent, Path(__file__).parents[1], Path(traceback.__file__).parent)


def filter_user_frames(locations: Iterable[SourceLocation]) -> list[SourceLocation]:
    """Return the `locations` that are outside torch, fp8plan and the standard library."""
    return [(frame, line) for frame, line in locations if not _is_library_frame(frame)]


def _is_library_frame(frame: FrameType) -> bool:
    path = Path(frame.f_code.co_filename)
    return any(path.is_relative_to(directory) for directory in _LIBRARY_DIRECTORIES)


class DataDependentOpResolver:
    """Assumes that conditions are false, that scalars are 1 and that masks select every element.

    A condition may be an assertion. If the frame that evaluated it then raises, the trace is retried with the
    condition on that line assumed true.
    """

    def __init__(self) -> None:
        self._true_conditions: set[tuple[CodeType, int]] = set()
        self._has_assumed_scalar = False
        self._condition_frames: list[SourceLocation] = []
        """The user's stack when the last condition was evaluated, innermost frame first."""

    def resolve_op(self, op: Any, args: Sequence[Any]) -> Any:
        """Return the assumed result of `op(*args)`, or `None` if there is no assumption for `op`."""
        if op in (aten.equal.default, aten.allclose.default):
            return self._resolve_condition()
        if op is aten._local_scalar_dense.default:  # `Tensor.item` and `Tensor.__bool__`
            (tensor,) = args
            if tensor.dtype == torch.bool:
                return self._resolve_condition()
            self._has_assumed_scalar = True
            return 1.0 if tensor.is_floating_point() else 1
        return _create_dynamic_shape_result(op, args)

    def _resolve_condition(self) -> bool:
        self._condition_frames = filter_user_frames(traceback.walk_stack(sys._getframe()))
        if not self._condition_frames:
            return False
        frame, line = self._condition_frames[0]
        return (frame.f_code, line) in self._true_conditions

    def fix_split_sizes(self, op: Any, args: Sequence[Any]) -> Sequence[Any]:
        """Return `args`, with an even split if `op` is a split whose assumed sizes do not sum to the length.

        Such sizes come from `Tensor.tolist`, as when a mixture of experts counts each expert's tokens.
        """
        if op is not aten.split_with_sizes.default or not self._has_assumed_scalar:
            return args
        tensor, split_sizes, *optional_args = args
        if not split_sizes:
            return args
        dim = optional_args[0] if optional_args else 0
        if sum(split_sizes) == tensor.shape[dim]:
            return args
        size, remainder = divmod(tensor.shape[dim], len(split_sizes))
        even_sizes = [size + 1 if index < remainder else size for index in range(len(split_sizes))]
        return (tensor, even_sizes, *optional_args)

    def flip_failed_condition(self, error: BaseException) -> bool:
        """Assume that the last condition is true, if `error` was raised in a frame that evaluated it.

        Return whether an assumption changed, in which case the trace should be retried.
        """
        error_frames = filter_user_frames(traceback.walk_tb(error.__traceback__))
        if not error_frames:
            return False
        raising_frame, _ = error_frames[-1]
        if not any(frame is raising_frame for frame, _ in self._condition_frames):
            return False
        frame, line = self._condition_frames[0]
        condition = (frame.f_code, line)
        if condition in self._true_conditions:
            return False
        self._true_conditions.add(condition)
        return True


def _create_dynamic_shape_result(op: Any, args: Sequence[Any]) -> torch.Tensor | None:
    """Return a result for an `op` whose output shape depends on data, as if masks selected every element."""
    if op is aten.nonzero.default:
        tensor = args[0]
        return tensor.new_empty((tensor.numel(), tensor.ndim), dtype=torch.long)
    if op is aten.masked_select.default:
        tensor = args[0]
        return tensor.new_empty(tensor.numel())
    if op is aten.bincount.default:
        arguments = dict(zip(("input", "weights", "minlength"), args, strict=False))
        return arguments["input"].new_empty(arguments.get("minlength", 1))
    if op is aten.index.Tensor:
        tensor, indices = args
        return aten.index.Tensor(tensor, [expanded for index in indices for expanded in _expand_mask(index)])
    return None


def _expand_mask(index: torch.Tensor | None) -> list[torch.Tensor | None]:
    """Replace a boolean `index` by one integer index for each of its dimensions. Keep any other index."""
    if index is None or index.dtype != torch.bool:
        return [index]
    return [index.new_empty(index.numel(), dtype=torch.long)] * index.ndim
