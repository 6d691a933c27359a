"""The matmul ops, called directly, against torch's `linear` in fp64."""

import pytest
import torch
from torch.nn import functional

from fp8plan.formats import E4M3, E5M2
from fp8plan.kernels.cast import cast_to_fp8, dequantize_operand
from fp8plan.kernels.matmul import SCALED_MM_OP, ScaledMmArgs, get_rhs_granularity
from fp8plan.kernels.prologue import PointwiseInput
from fp8plan.ops.library import FP8_LINEAR_OP
from tests.support import compute_relative_error


@pytest.mark.parametrize("scaling", ["tensor", "row", "block"])
@pytest.mark.parametrize(
    ("gemm", "has_bias"), [("output", False), ("output", True), ("grad_input", False), ("grad_weight", False)]
)
def test_scaled_mm_matches_linear_on_the_dequantized_operands(device, scaling, gemm, has_bias):
    row_count = 33
    column_count = 50
    a, b = (torch.randn(count, 200, device=device).bfloat16() for count in (row_count, column_count))
    bias = torch.randn(column_count, device=device).bfloat16() if has_bias else None
    b_granularity = get_rhs_granularity(scaling, gemm)
    a_fp8 = cast_to_fp8(PointwiseInput([a]), E4M3 if gemm == "output" else E5M2, scaling)[0]
    b_fp8 = cast_to_fp8(PointwiseInput([b]), E4M3, b_granularity)[0]
    args = ScaledMmArgs(
        *a_fp8,
        *b_fp8,
        row_count,
        column_count,
        gemm,
        scaling,
        weights=[],
        bias=bias,
        is_head=False,
        saves_mlp_intermediate=False,
    )
    actual = SCALED_MM_OP(*args)
    expected = functional.linear(
        dequantize_operand(a_fp8, scaling)[:row_count].double(),
        dequantize_operand(b_fp8, b_granularity)[:column_count].double(),
        bias.double() if has_bias else None,
    )
    assert actual.shape == expected.shape
    assert compute_relative_error(actual, expected) < 0.005


@pytest.mark.parametrize("scaling", ["tensor", "row", "block"])
def test_linear_with_merged_weights_and_biases_matches_torch_gradients(device, scaling):
    shapes = {"x": (3, 11, 64), "weight_0": (64, 64), "weight_1": (32, 64), "bias_0": (64,), "bias_1": (32,)}
    inputs = {name: torch.randn(shape, device=device).bfloat16().requires_grad_() for name, shape in shapes.items()}
    fp64_inputs = {name: tensor.detach().double().requires_grad_() for name, tensor in inputs.items()}
    weights = [inputs["weight_0"], inputs["weight_1"]]
    biases = [inputs["bias_0"], inputs["bias_1"]]
    actual = FP8_LINEAR_OP(inputs["x"], weights, [], [scaling, scaling, scaling, "fp8"], biases)
    expected = [
        functional.linear(fp64_inputs["x"], fp64_inputs[f"weight_{index}"], fp64_inputs[f"bias_{index}"])
        for index in range(2)
    ]
    for index in range(2):
        assert compute_relative_error(actual[index], expected[index]) < 0.06, f"output {index}"
    output_gradients = [torch.randn_like(output) for output in actual]
    torch.autograd.backward(actual, output_gradients)
    torch.autograd.backward(expected, [gradient.double() for gradient in output_gradients])
    for name in shapes:
        tolerance = 0.01 if name.startswith("bias") else 0.08  # bias gradients are summed before the FP8 cast
        assert compute_relative_error(inputs[name].grad, fp64_inputs[name].grad) < tolerance, f"gradient of {name}"
