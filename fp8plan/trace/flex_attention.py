"""Lets the tracer record FlexAttention, whose higher-order op no dispatch mode can enter."""

from typing import Any

import torch
from torch import Tensor

from fp8plan.trace.calls import SDPA


def is_flex_attention_op(func: Any) -> bool:
    """Return whether `func` is the op that `flex_attention` calls."""
    return getattr(func, "namespace", None) == "higher_order" and func.name() == "flex_attention"


def emulate_flex_attention(query: Tensor, key: Tensor, value: Tensor, *_: Any) -> tuple[Tensor, Tensor, Tensor]:
    """Return tensors with the shapes and the dataflow of the op's output, log-sum-exp and maximum scores.

    Their values are not the op's, since the masks and score functions are ignored. Only fake tensors may be passed.
    """
    output = SDPA(query, key, value, enable_gqa=True)
    row_statistics = output[..., 0].to(torch.float32)
    return output, row_statistics, row_statistics
