"""The grouped GEMM, through the linear op of stacked experts."""

import pytest
import torch

from fp8plan.formats import GEMMS
from fp8plan.kernels import dispatch, execution_log
from fp8plan.ops.library import FP8_GROUPED_LINEAR_OP
from tests.support import compute_relative_error


def run_grouped_linear(x, weight, token_counts, is_weight_transposed, recipe):
    """Return the op's output and gradients, keyed by the GEMM that computes them."""
    x = x.detach().requires_grad_()
    weight = weight.detach().requires_grad_()
    offsets = torch.tensor(token_counts, device=x.device).cumsum(0).int()
    return run_backward(FP8_GROUPED_LINEAR_OP(x, weight, offsets, is_weight_transposed, recipe), x, weight)


def run_fp32_linear(x, weight, token_counts, is_weight_transposed):
    """Return the results of `run_grouped_linear`, computed with one fp32 matmul for each expert."""
    x = x.detach().requires_grad_()
    weight = weight.detach().requires_grad_()
    token_groups = x.float().split([*token_counts, len(x) - sum(token_counts)])
    matrices = list((weight if is_weight_transposed else weight.mT).float())
    matrices.append(matrices[0] * 0)  # for the tokens of no expert
    output = torch.cat([tokens @ matrix for tokens, matrix in zip(token_groups, matrices, strict=True)])
    return run_backward(output, x, weight)


def run_backward(output, x, weight):
    grad_output = torch.randn(output.shape, generator=torch.Generator().manual_seed(0)).to(output)
    grad_input, grad_weight = torch.autograd.grad(output, (x, weight), grad_output)
    return {"output": output, "grad_input": grad_input, "grad_weight": grad_weight}


@pytest.mark.parametrize(
    ("scaling", "shape", "is_weight_transposed"),
    [
        pytest.param("tensor", (40, 50), False, marks=pytest.mark.full),
        pytest.param("tensor", (40, 50), True, marks=pytest.mark.full),
        pytest.param("row", (144, 32), False, marks=pytest.mark.full),
        ("row", (144, 32), True),
        ("block", (128, 256), False),
        ("block", (128, 256), True),
    ],
)
def test_grouped_kernel_matches_reference_and_fp32(kernel_device, monkeypatch, scaling, shape, is_weight_transposed):
    # This covers empty experts, two experts in one 32-token tile, one that ends on a tile boundary, and 7 tokens
    # that belong to no expert.
    token_counts = [0, 3, 5, 200, 0, 16, 1]
    weight = torch.randn(len(token_counts), *shape).bfloat16()
    in_features = shape[0] if is_weight_transposed else shape[1]
    x = torch.randn(232, in_features).bfloat16()
    recipe = [scaling, scaling, scaling, "fp8"]
    device_weight = weight.to(kernel_device)
    actual = run_grouped_linear(x.to(kernel_device), device_weight, token_counts, is_weight_transposed, recipe)
    assert len(execution_log.get_executed_gemms(device_weight)) == 3

    monkeypatch.setattr(dispatch, "uses_triton", lambda _: False)
    fp8_expected = run_grouped_linear(x, weight, token_counts, is_weight_transposed, recipe)
    fp32_expected = run_fp32_linear(x, weight, token_counts, is_weight_transposed)
    for gemm in GEMMS:
        assert compute_relative_error(actual[gemm], fp8_expected[gemm]) < 5e-3, gemm
        assert 0.01 < compute_relative_error(actual[gemm], fp32_expected[gemm]) < 0.08, gemm
    assert not actual["grad_weight"][0].any()
    assert not actual["output"][sum(token_counts) :].any()


@pytest.mark.parametrize("is_weight_transposed", [False, True])
@pytest.mark.parametrize("recipe", [["tensor", "bf16", "bf16", "bf16"], ["bf16", "row", "tensor", "bf16"]])
def test_grouped_linear_runs_each_gemm_in_its_recipe_precision(device, recipe, is_weight_transposed):
    token_counts = [16, 8, 40]
    weight = torch.randn(3, 32, 48, device=device).bfloat16()
    x = torch.randn(64, 32 if is_weight_transposed else 48, device=device).bfloat16()
    actual = run_grouped_linear(x, weight, token_counts, is_weight_transposed, recipe)
    expected = run_fp32_linear(x, weight, token_counts, is_weight_transposed)
    for gemm, precision in zip(GEMMS, recipe[:3], strict=True):
        error = compute_relative_error(actual[gemm], expected[gemm])
        if precision == "bf16":
            assert error < 0.01, gemm
        else:
            assert 0.01 <= error < 0.08, gemm


@pytest.mark.gpu
def test_grouped_kernel_handles_weight_of_more_than_two_billion_elements():
    weight = torch.randn(129, 4096, 4096, dtype=torch.bfloat16, device="cuda")
    x = torch.randn(300, 4096, dtype=torch.bfloat16, device="cuda")
    actual = run_grouped_linear(x, weight, [0] * 128 + [300], False, ["tensor", "tensor", "tensor", "fp8"])
    expected = run_fp32_linear(x, weight[128:], [300], False)
    assert compute_relative_error(actual["output"], expected["output"]) < 0.08
    assert compute_relative_error(actual["grad_input"], expected["grad_input"]) < 0.08
    assert compute_relative_error(actual["grad_weight"][128:], expected["grad_weight"]) < 0.08
