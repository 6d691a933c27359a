"""The fused backward pass of a normalization layer, against autograd and the PyTorch reference."""

import pytest
import torch
from torch.nn import functional

from fp8plan.kernels.norm import MAX_ROW_WIDTH, NORM_BACKWARD_OP, compute_reference
from fp8plan.kernels.prologue import PointwiseInput
from tests.support import compute_relative_error, is_bitwise_equal

X_INDEX = 1
"""The index of the layer's input in the result of `create_layer_norm_inputs`."""
NORMALIZED_EXPR = "((x[1] - x[3]) * x[4])"
WEIGHTED_GRAD_EXPR = "(x[0] * x[2])"


def create_layer_norm_inputs(shape, device):
    """Return the gradient of the output, the input, the weight, the mean and the reciprocal standard deviation."""
    grad_output = torch.randn(shape, device=device, dtype=torch.bfloat16)
    x = torch.randn(shape, device=device, dtype=torch.bfloat16)
    weight = torch.randn(shape[-1], device=device).bfloat16()
    variance, mean = torch.var_mean(x.float(), -1, correction=0, keepdim=True)
    return [grad_output, x, weight, mean, (variance + 1e-5).rsqrt()]


def create_layer_norm_exprs(width):
    """Return the prologue expressions for the gradients of the input, the weight and the bias."""

    def create_row_mean_expr(prologue_expr):
        return f"(m.sum(m.where(inside, {prologue_expr}, 0.0), 1, True) / {width}.0)"

    mean_grad = create_row_mean_expr(WEIGHTED_GRAD_EXPR)
    mean_projection = create_row_mean_expr(f"{WEIGHTED_GRAD_EXPR} * {NORMALIZED_EXPR}")
    grad_input = f"x[4] * ({WEIGHTED_GRAD_EXPR} - {mean_grad} - {NORMALIZED_EXPR} * {mean_projection})"
    return [grad_input, f"x[0] * {NORMALIZED_EXPR}", "x[0]"]


@pytest.mark.parametrize(
    "shape",
    [
        (1, 8),
        (3, 5, 50),
        (300, 768),
        pytest.param((2, 140, 4096), marks=pytest.mark.full),
        (3, 5120),
        pytest.param((2, MAX_ROW_WIDTH), marks=pytest.mark.full),
    ],
    ids=str,
)
def test_norm_backward_matches_autograd_and_is_deterministic(kernel_device, shape):
    width = shape[-1]
    inputs = create_layer_norm_inputs(shape, kernel_device)
    grad_output, x, weight, *_ = inputs
    x, weight, bias = (tensor.double().requires_grad_() for tensor in (x, weight, weight))
    functional.layer_norm(x, (width,), weight, bias).backward(grad_output.double())

    args = (inputs, create_layer_norm_exprs(width), X_INDEX, [False, True, False])
    actual = NORM_BACKWARD_OP(*args)
    assert [grad.shape for grad in actual] == [shape, (width,), (width,)]
    assert [grad.dtype for grad in actual] == [torch.bfloat16, torch.float32, torch.bfloat16]
    grad_input, grad_weight, grad_bias = actual
    assert compute_relative_error(grad_input, x.grad) < 3e-3
    assert compute_relative_error(grad_weight, weight.grad) < 1e-5
    assert compute_relative_error(grad_bias, bias.grad) < 3e-3
    for first_result, second_result in zip(actual, NORM_BACKWARD_OP(*args), strict=True):
        assert is_bitwise_equal(first_result, second_result)


@pytest.mark.parametrize(
    ("width", "residual_count"),
    [
        (1280, 3),
        pytest.param(1280, 7, marks=pytest.mark.full),
        pytest.param(MAX_ROW_WIDTH, 3, marks=pytest.mark.full),
        (MAX_ROW_WIDTH, 7),
    ],
)
def test_norm_backward_handles_inputs_within_and_beyond_shared_memory(kernel_device, width, residual_count):
    inputs = create_layer_norm_inputs((9, width), kernel_device)
    prologue_exprs = create_layer_norm_exprs(width)
    for _ in range(residual_count):
        prologue_exprs[0] += f" + x[{len(inputs)}]"
        inputs.append(torch.randn_like(inputs[0]))
    actual = NORM_BACKWARD_OP(inputs, prologue_exprs, X_INDEX, [True, True, True])
    expected = compute_reference(PointwiseInput(inputs, prologue_exprs))
    for actual_grad, expected_grad in zip(actual, expected, strict=True):
        assert compute_relative_error(actual_grad, expected_grad) < 1e-5


@pytest.mark.gpu
def test_norm_backward_addresses_more_than_two_billion_elements():
    repeat_count = 4100
    small_inputs = create_layer_norm_inputs((128, 4096), "cuda")
    inputs = [tensor.repeat(repeat_count, 1) if tensor.ndim > 1 else tensor for tensor in small_inputs]
    prologue_exprs = create_layer_norm_exprs(4096)
    grad_input, *actual_sums = NORM_BACKWARD_OP(inputs, prologue_exprs, X_INDEX, [False, True, True])
    expected_grad_input, *expected_sums = compute_reference(PointwiseInput(small_inputs, prologue_exprs))
    assert grad_input.numel() > 2**31
    assert compute_relative_error(grad_input[:128], expected_grad_input) < 3e-3
    assert compute_relative_error(grad_input[-128:], expected_grad_input) < 3e-3
    for actual_sum, expected_sum in zip(actual_sums, expected_sums, strict=True):
        assert compute_relative_error(actual_sum / repeat_count, expected_sum) < 1e-4
