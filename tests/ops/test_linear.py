"""The custom op `fp8plan::linear` in eager mode."""

import re

import pytest
import torch
from torch.nn import functional

from fp8plan.formats import E4M3, E5M2
from fp8plan.kernels import execution_log
from fp8plan.kernels.cast import cast_to_fp8, dequantize_operand
from fp8plan.kernels.linear import Recipe
from fp8plan.kernels.prologue import PointwiseInput
from fp8plan.ops.library import FP8_LINEAR_OP, LinearArgs, call_fp8_linear
from tests.support import compute_relative_error

TENSORWISE = Recipe("tensor", "tensor", "tensor", "fp8")
UNIFORM_RECIPES = [TENSORWISE, Recipe("row", "row", "row", "fp8"), Recipe("block", "block", "block", "fp8")]
MIXED_RECIPES = [Recipe("row", "tensor", "bf16", "bf16"), Recipe("bf16", "block", "tensor", "bf16")]


def make_operands(token_count, in_features, out_features, device):
    """Return a random input, weight and output gradient in bf16."""
    x = torch.randn(token_count, in_features, device=device).bfloat16()
    weight = torch.randn(out_features, in_features, device=device).bfloat16()
    grad_output = torch.randn(token_count, out_features, device=device).bfloat16()
    return x.requires_grad_(), weight.requires_grad_(), grad_output


def run_gemms(x, weight, grad_output, recipe):
    """Run forward and backward under `recipe`, and return the result of each GEMM by its name."""
    output = call_fp8_linear(x, weight, None, (), recipe)
    grad_input, grad_weight = torch.autograd.grad(output, (x, weight), grad_output)
    return {"output": output, "grad_input": grad_input, "grad_weight": grad_weight}


def compute_reference_gemms(x, weight, grad_output):
    """Return the results that `run_gemms` approximates, in the dtype of the arguments."""
    return {"output": x @ weight.t(), "grad_input": grad_output @ weight, "grad_weight": grad_output.t() @ x}


def round_to_fp8(matrix, fp8_format):
    (operand,) = cast_to_fp8(PointwiseInput([matrix.detach()]), fp8_format, "tensor")
    return dequantize_operand(operand, "tensor")


@pytest.mark.parametrize("recipe", UNIFORM_RECIPES + MIXED_RECIPES, ids=str)
@pytest.mark.parametrize("shape", [(1, 64, 48), (7, 712, 33), (17, 40, 1031), (33, 128, 256), (512, 1024, 512)])
def test_linear_gemms_have_the_error_of_their_precision(device, recipe, shape):
    x, weight, grad_output = make_operands(*shape, device)
    actual = run_gemms(x, weight, grad_output, recipe)
    expected = compute_reference_gemms(x.double(), weight.double(), grad_output.double())
    precisions = {gemm: getattr(recipe, gemm) for gemm in expected}
    for gemm, precision in precisions.items():
        assert actual[gemm].shape == expected[gemm].shape, gemm
        error = compute_relative_error(actual[gemm], expected[gemm])
        if precision == "bf16":
            assert error < 0.004, gemm
        else:
            assert 0.015 < error < 0.08, gemm
    fp8_gemms = {(gemm, precision) for gemm, precision in precisions.items() if precision != "bf16"}
    assert execution_log.get_executed_gemms(weight) == fp8_gemms


def test_linear_gemms_match_those_of_the_rounded_operands(device):
    """The bound is far below the error of FP8 itself, so that this error cannot mask a defect."""
    x, weight, grad_output = make_operands(96, 160, 64, device)
    actual = run_gemms(x, weight, grad_output, TENSORWISE)
    expected = compute_reference_gemms(
        round_to_fp8(x, E4M3), round_to_fp8(weight, E4M3), round_to_fp8(grad_output, E5M2)
    )
    for gemm in expected:
        assert compute_relative_error(actual[gemm], expected[gemm]) < 0.003, gemm


@pytest.mark.parametrize("recipe", UNIFORM_RECIPES, ids=str)
def test_linear_gives_a_column_major_weight_a_column_major_gradient(device, recipe):
    x, weight, grad_output = make_operands(48, 64, 80, device)
    transposed_weight = weight.detach().t().contiguous().requires_grad_()
    actual = run_gemms(x, transposed_weight.t(), grad_output, recipe)
    expected = run_gemms(x, weight, grad_output, recipe)
    for gemm in expected:
        assert compute_relative_error(actual[gemm], expected[gemm]) < 0.003, gemm
    assert actual["grad_weight"].t().is_contiguous()


def test_linear_with_merged_weights_matches_separate_calls(device):
    x, merged_weight, _ = make_operands(64, 64, 96, device)
    weights = [merged_weight[:64].detach(), merged_weight[64:].detach() / 4]
    outputs = FP8_LINEAR_OP(x, weights, [], list(TENSORWISE), [])
    for actual, weight in zip(outputs, weights, strict=True):
        expected = call_fp8_linear(x, weight, None, (), TENSORWISE)
        assert compute_relative_error(actual, expected) < 1e-3


def test_linear_saves_only_the_fp8_input():
    x, weight, _ = make_operands(256, 64, 64, "cpu")
    saved_tensors = []

    def record_tensor(tensor):
        saved_tensors.append(tensor)
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(record_tensor, lambda tensor: tensor):
        call_fp8_linear(x, weight, None, (), TENSORWISE)
    activation_dtypes = [tensor.dtype for tensor in saved_tensors if tensor.ndim > 0 and tensor is not weight]
    assert activation_dtypes == [torch.float8_e4m3fn]


def test_linear_is_accurate_with_an_outlier_channel(device):
    x, weight, _ = make_operands(64, 64, 64, device)
    x = x.detach() * torch.tensor([1.0] * 63 + [1e4], device=device).bfloat16()
    actual = call_fp8_linear(x, weight, None, (), TENSORWISE)
    expected = functional.linear(x.double(), weight.double())
    assert compute_relative_error(actual, expected) < 0.06


def test_linear_of_zero_input_gives_zero_output_and_weight_gradient(device):
    x, weight, grad_output = make_operands(16, 16, 16, device)
    results = run_gemms((x * 0).detach().requires_grad_(), weight, grad_output, TENSORWISE)
    assert not results["output"].any()
    assert not results["grad_weight"].any()


def test_linear_rejects_mismatched_in_features_that_pad_to_the_same_size():
    with pytest.raises(RuntimeError, match=re.escape("input.shape[-1] (30) must equal weight.shape[1] (31)")):
        call_fp8_linear(torch.ones(4, 30), torch.ones(8, 31).bfloat16(), None, (), TENSORWISE)


def test_linear_args_match_the_op_schema():
    assert LinearArgs._fields == tuple(argument.name for argument in FP8_LINEAR_OP._schema.arguments)
