"""Keeps the activations in bf16 around the layers that autocast leaves alone, such as norms and embeddings."""

from typing import Any

import torch
from torch import Tensor

from fp8plan.runtime.compat.pickle_names import pickle_as
from fp8plan.runtime.modules.subclassing import Forward
from fp8plan.trace.calls import cast_to_bf16


@pickle_as("wrap_bf16_forward")
def wrap_bf16_forward(forward: Forward) -> Forward:
    """Wrap the `forward` of such a layer to take its inputs in the dtype of its weights, and to return bf16."""

    def run_bf16_forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        args = _cast_to_fp32(args) if self._fp8plan.has_fp32_weights else cast_to_bf16(args)
        return cast_to_bf16(forward(self, *args, **kwargs))

    return run_bf16_forward


def _cast_to_fp32(value: Any) -> Any:
    """Cast the bf16 tensors in `value`, a tensor or nested tuples, to fp32. Return anything else unchanged."""
    if type(value) is tuple:
        return tuple([_cast_to_fp32(element) for element in value])
    return value.float() if isinstance(value, Tensor) and value.dtype == torch.bfloat16 else value
