"""The kernels that read a weight directly, on one that has stayed fp32."""

import pytest
import torch

from fp8plan.formats import E4M3
from fp8plan.kernels import row_quantization
from fp8plan.kernels.prologue import PointwiseInput
from tests.kernels.test_cast import GRANULARITIES, assert_matches_reference
from tests.support import is_bitwise_equal


@pytest.mark.parametrize("granularity", GRANULARITIES)
def test_cast_of_merged_fp32_weights_matches_reference(kernel_device, granularity):
    weights = [torch.randn(row_count, 144, device=kernel_device) for row_count in (128, 48)]
    assert_matches_reference(PointwiseInput.from_parts(weights), E4M3, granularity)


def test_quantize_rows_of_fp32_weight_matches_reference(kernel_device):
    weight = torch.randn(5, 200, device=kernel_device)
    expected = row_quantization.quantize_rows_reference(weight)
    assert all(map(is_bitwise_equal, row_quantization.QUANTIZE_ROWS_OP(weight), expected))
