"""Decomposes the matmuls of a single token into reductions, while `generate` compiles the model.

cuBLAS takes several times as long for a small matrix-vector product as reading the weight does. Inductor fuses the
equivalent reduction with sibling projections and with the ops around it.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor, bfloat16, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from fp8plan.trace.calls import redispatch_call

_MAX_WEIGHT_ELEMENTS = 2**22
"""cuBLAS is as fast as the reduction for a larger weight."""


class GemvDecompositionMode(TorchFunctionMode):
    """Replaces `F.linear` of one token and a small bf16 weight by a multiplication and a sum."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is functional.linear and not kwargs and _is_small_gemv(*args):
            return _compute_gemv_as_sum(*args)
        return redispatch_call(func, args, kwargs or {})


def _is_small_gemv(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> bool:
    is_bf16_matrix = type(weight) is nn.Parameter and weight.ndim == 2 and weight.dtype == bfloat16
    return is_bf16_matrix and weight.numel() <= _MAX_WEIGHT_ELEMENTS and x.numel() == x.shape[-1] == weight.shape[1]


def _compute_gemv_as_sum(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    output = (x.unsqueeze(-2).float() * weight.float()).sum(-1)
    return (output if bias is None else output + bias).bfloat16()
