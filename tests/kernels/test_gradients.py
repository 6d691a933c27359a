"""The operations on 8-bit gradients."""

import pytest
import torch

from fp8plan.kernels import dispatch, gradients
from fp8plan.kernels.block_quantization import (
    BlockQuantizedTensor,
    allocate_zeros,
    reshape_from_blocks,
    reshape_to_blocks,
)
from tests.support import is_bitwise_equal


def assert_bitwise_equal(actual, expected):
    """Compare two `BlockQuantizedTensor`s."""
    assert is_bitwise_equal(actual.values, expected.values)
    if expected.block_metadata is None:
        assert actual.block_metadata is None
    else:
        assert is_bitwise_equal(actual.block_metadata, expected.block_metadata)


def collect_grads(grads):
    """Run a `GradCollector` that quantizes the gradients with at least two dimensions."""
    collector = gradients.GradCollector(grads, [grad.ndim > 1 for grad in grads])
    buffers = collector.allocate_buffers()
    collector.fill_buffers(buffers)
    return buffers.parts


@pytest.mark.parametrize("shape", [(40, 256), (3, 200), (5,)])
def test_quantize_grad_matches_blockwise_e4m3_cast(kernel_device, shape):
    grad = torch.randn(shape, device=kernel_device)
    grad = (grad * torch.randn(shape, device=kernel_device).mul(3).exp()).bfloat16()
    quantized = gradients.quantize_grad(grad)
    scales = quantized.block_metadata[..., None]
    expected_blocks = (reshape_to_blocks(grad) / scales).to(torch.float8_e4m3fn).float() * scales
    expected = reshape_from_blocks(expected_blocks, shape)
    assert is_bitwise_equal(gradients.dequantize_grad(quantized), expected.bfloat16())

    norms = gradients.compute_norms([quantized, gradients.quantize_grad(grad * 2)])
    expected_norm = expected.norm().item()
    assert norms.tolist() == pytest.approx([expected_norm, 2 * expected_norm], rel=1e-5)


@pytest.mark.parametrize("shapes", [[(70, 128), (48,), (3, 16, 16)], [(5, 131), (), (7,), (2, 1)]])
def test_grad_collector_matches_quantize_grad(kernel_device, shapes):
    grads = [torch.randn(shape, device=kernel_device).bfloat16() for shape in shapes]
    for grad, actual in zip(grads, collect_grads(grads), strict=True):
        expected = gradients.quantize_grad(grad) if grad.ndim > 1 else BlockQuantizedTensor(grad)
        assert_bitwise_equal(actual, expected)


@pytest.mark.parametrize("has_base", [False, True])
@pytest.mark.parametrize("is_quantized", [False, True])
def test_add_rows_kernel_matches_reference(kernel_device, monkeypatch, is_quantized, has_base):
    ids = torch.tensor([3] * 19 + [0, 9, 5, 5, 9])[torch.randperm(24)]
    # Sums of small integers do not depend on the order of addition.
    rows = torch.randint(-99, 99, (24, 600)).bfloat16()
    base = torch.randint(-99, 99, (10, 600)).bfloat16()
    target_dtypes = (torch.uint8, torch.float32) if is_quantized else (torch.bfloat16,)

    def run_add_rows(device):
        target = allocate_zeros(base.to(device), *target_dtypes)
        gradients.add_rows(target, base.to(device) if has_base else None, ids.to(device), rows.to(device), padding_id=5)
        return target

    actual = run_add_rows(kernel_device)
    monkeypatch.setattr(dispatch, "uses_triton", lambda _: False)
    assert_bitwise_equal(actual, run_add_rows("cpu"))
    assert actual.values.any(1).nonzero().flatten().tolist() == [0, 3, 9]


@pytest.mark.gpu
def test_gradient_kernels_handle_more_than_two_billion_elements():
    grad = torch.ones(2**17 + 8, 2**14, dtype=torch.bfloat16, device="cuda")
    (quantized,) = collect_grads([grad])
    last_row_ids = torch.tensor([len(grad) - 1] * 2, device="cuda")
    gradients.add_rows(quantized, grad, last_row_ids, grad[:2], padding_id=-1)
    assert gradients.dequantize_grad(quantized)[-2:].unique(dim=1).tolist() == [[1.0], [3.0]]
