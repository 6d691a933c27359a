"""E4M3 with a scale for each row."""

import pytest
import torch

from fp8plan.kernels.row_quantization import QUANTIZE_ROWS_OP, dequantize_rows, quantize_rows_reference
from tests.support import compute_relative_error, is_bitwise_equal


@pytest.mark.parametrize("shape", [(1, 1), (7, 50), (3, 2, 4100), pytest.param((256, 2048), marks=pytest.mark.full)])
def test_quantize_rows_kernel_matches_reference(shape, kernel_device):
    values = (torch.randn(shape) * torch.logspace(-20, 20, shape[-2])[:, None]).bfloat16()
    if shape[0] > 1:
        values[..., 0, :] *= 0  # a row of signed zeros
    qdata, scale = QUANTIZE_ROWS_OP(values.to(kernel_device))
    expected_qdata, expected_scale = quantize_rows_reference(values)
    assert is_bitwise_equal(qdata, expected_qdata)
    assert is_bitwise_equal(scale, expected_scale)
    assert compute_relative_error(dequantize_rows(qdata, scale), values) < 0.04


def test_quantize_rows_turns_non_finite_row_into_nan(kernel_device):
    values = torch.ones(2, 40, dtype=torch.bfloat16, device=kernel_device)
    values[1, 7] = torch.inf
    actual = dequantize_rows(*QUANTIZE_ROWS_OP(values))
    assert not actual[0].isnan().any()
    assert actual[1].isnan().all()
