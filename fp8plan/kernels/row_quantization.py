"""E4M3 with a power-of-two scale for each row: the format in which weights are stored and all-gathered in FP8.

Rows are independent, so ranks that hold different rows quantize them without communication. A later cast to another
power-of-two scale changes only exponents, and rounds only the values that become subnormal. The scales are stored as
the int32 bit patterns of fp32 values, because `.half()` and the distributed engines' casts skip integer tensors.
"""

import torch
from torch import Tensor

from fp8plan.formats import E4M3
from fp8plan.kernels import dispatch
from fp8plan.kernels.scales import compute_scale


def quantize_rows_reference(values: Tensor) -> tuple[Tensor, Tensor]:
    """Return the E4M3 data of `values` and its scales, of shape [..., 1], computed in PyTorch."""
    scale = compute_scale(values.abs().amax(-1, keepdim=True).float(), E4M3)
    qdata = (values / scale).to(torch.float8_e4m3fn)
    return qdata.contiguous(), scale.view(torch.int32).contiguous()


def dequantize_rows(qdata: Tensor, scale: Tensor) -> Tensor:
    """Return `qdata * scale` in bf16, which represents any E4M3 value times a power of two exactly."""
    return qdata.detach().bfloat16() * scale.view(torch.float32).bfloat16()


def quantize_rows_into(values: Tensor, qdata: Tensor, scale: Tensor) -> None:
    """Quantize `values` into the preallocated `qdata` and `scale`."""
    if dispatch.uses_triton(values) and values.numel():
        dispatch.import_triton_module("row_quantization_triton").quantize_rows_into(values.contiguous(), qdata, scale)
        return
    reference_qdata, reference_scale = quantize_rows_reference(values)
    qdata.copy_(reference_qdata)
    scale.copy_(reference_scale)


def _quantize_rows(values: Tensor) -> tuple[Tensor, Tensor]:
    qdata, scale = _allocate_outputs(values)
    quantize_rows_into(values, qdata, scale)
    return qdata, scale


def _allocate_outputs(values: Tensor) -> tuple[Tensor, Tensor]:
    scale = values.new_empty((*values.shape[:-1], 1), dtype=torch.int32)
    qdata = values.new_empty(values.shape, dtype=torch.float8_e4m3fn)
    return qdata, scale


QUANTIZE_ROWS_OP = dispatch.define_op(
    "quantize_rows(Tensor values) -> (Tensor, Tensor)", _quantize_rows, _allocate_outputs
)
