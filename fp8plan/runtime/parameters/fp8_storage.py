"""The tensors behind a frozen weight that is stored in FP8."""

from functools import cached_property

import torch
from torch import Tensor, nn
from torch.nn import functional

from fp8plan.kernels import row_quantization


def copy_to_host(values: Tensor) -> Tensor:
    """Return a contiguous copy of `values` in host memory. The copy of a meta tensor is a meta tensor."""
    device = "meta" if values.is_meta else "cpu"
    return values.detach().to(device, copy=True, memory_format=torch.contiguous_format)


class Fp8Storage:
    """FP8 data with row scales on a device, and the unrounded values in host memory. A weight's views share it."""

    def __init__(self, qdata: Tensor, scale: Tensor) -> None:
        self.qdata = nn.Parameter(qdata, requires_grad=False)
        """A parameter, so that CUDA graphs read it in place."""
        self.scale = scale
        self.operand: Tensor = self.qdata
        """What planned matmuls take as the weight: `qdata`, or a DTensor around it if the weight is one."""

    @classmethod
    def from_values(cls, values: Tensor) -> "Fp8Storage":
        """Return a storage that holds a copy of `values`, and their FP8 data on the same device."""
        storage = cls(*row_quantization.quantize_rows_reference(values.detach().bfloat16()))
        storage.host_values = copy_to_host(values)
        return storage

    @cached_property
    @torch.inference_mode(False)
    def host_values(self) -> Tensor:
        """The unrounded values. A storage that was created from FP8 data derives them when they are first read."""
        return copy_to_host(self.dequantize_data())

    @property
    def dtype(self) -> torch.dtype:
        """The dtype of `host_values`, which this does not create."""
        return self.host_values.dtype if "host_values" in vars(self) else torch.bfloat16

    @property
    def quantized_tensors(self) -> tuple[Tensor, ...]:
        """The `quantized_weights` of `fp8plan::linear`."""
        return self.qdata, self.scale

    def dequantize_data(self) -> Tensor:
        """Return the values of the FP8 data in bf16, on its device."""
        return row_quantization.dequantize_rows(self.qdata, self.scale)

    def quantize_values(self, values: Tensor) -> tuple[Tensor, Tensor]:
        """Return the FP8 data and the scales that would store `values`."""
        return row_quantization.quantize_rows_reference(values.bfloat16())

    @torch.inference_mode(False)
    @torch.no_grad()
    def update_fp8_data(self, values: Tensor) -> None:
        """Quantize `values`, which equal `host_values`. The addresses change only if `values` is on another device."""
        qdata, scale = self.quantize_values(values)
        if qdata.device == self.qdata.device:
            self.qdata.copy_(qdata)
            self.scale.copy_(scale)
        else:
            self.qdata.data = qdata
            self.scale = scale

    def get_padded_shard(self, row_count: int, device: torch.device) -> tuple[Tensor, Tensor]:
        """Return the FP8 data as bytes and its scales on `device`, each padded with zeros to `row_count` rows."""
        qdata = self.qdata.detach().view(torch.uint8).to(device, non_blocking=True)
        scale = self.scale.to(device, non_blocking=True)
        if len(qdata) == row_count:
            return qdata, scale
        padding = (0, 0, 0, row_count - len(qdata))
        return functional.pad(qdata, padding), functional.pad(scale, padding)

    def pin_fp8_data(self) -> None:
        """Move the FP8 data and its scales, which an engine has offloaded to the host, to pinned memory."""
        self.qdata.data = self.qdata.data.pin_memory()
        self.scale = self.scale.pin_memory()
