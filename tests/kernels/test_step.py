"""The fused optimizer step: the kernel against its reference, and the accuracy of the low-precision state."""

import copy

import pytest
import torch

from fp8plan.kernels import gradients, step
from fp8plan.kernels.block_quantization import (
    BlockQuantizedTensor,
    allocate_zeros,
    read_master,
    read_signed,
    read_variance,
)
from fp8plan.kernels.step import Coefficients, ParamStepArgs
from tests.support import compute_relative_error

REMAINDER_DTYPES = {16: None, 24: (torch.int8,), 32: (torch.int16,)}
MOMENT_DTYPES = {"fp32": (torch.float32,), "bf16": (torch.bfloat16,), "fp8": (torch.uint8, torch.bfloat16), None: None}


def make_param(shape, master_bits=24, momentum="fp8", variance="fp8", device="cpu"):
    """Return a random bf16 weight and gradient, with zero state in the specified formats."""
    weight = torch.randn(shape, device=device).bfloat16()
    grad = BlockQuantizedTensor(torch.randn(shape, device=device).bfloat16())
    state_dtypes = (REMAINDER_DTYPES[master_bits], MOMENT_DTYPES[momentum], MOMENT_DTYPES[variance])
    state = [None if dtypes is None else allocate_zeros(weight, *dtypes) for dtypes in state_dtypes]
    return ParamStepArgs(weight, grad, *state, seed=12345)


def make_adam_coefficients(step_number, lr=1e-3):
    beta2 = 0.999
    return Coefficients(
        lr=lr / (1 - 0.9**step_number),
        beta1=0.9,
        gain=0.1,
        beta2=beta2,
        square_gain=1 - beta2,
        correction=(1 - beta2**step_number) ** -0.5,
        eps=1e-12,
    )


def run_reference_adam(param, grads):
    """Take one reference step for each of `grads`, and return the master weight as blocks."""
    for step_number, grad in enumerate(grads, 1):
        seed = step_number * 0x45D9F3B3 % 2**31
        coefficients = make_adam_coefficients(step_number)
        step.step_reference(param._replace(grad=BlockQuantizedTensor(grad), seed=seed), coefficients)
    return read_param_master(param)


def read_param_master(param):
    return read_master(param.weight, param.remainder)


def copy_to_misaligned_address(tensor):
    return torch.cat([tensor.new_zeros(1), tensor.flatten()])[1:].view(tensor.shape)


@pytest.mark.parametrize(
    ("master_bits", "momentum", "variance"),
    [
        (24, "fp8", "fp8"),
        (32, "fp32", "fp32"),
        pytest.param(16, "bf16", "bf16", marks=pytest.mark.full),
        pytest.param(16, "fp8", "bf16", marks=pytest.mark.full),
        pytest.param(24, "fp8", None, marks=pytest.mark.full),
        pytest.param(32, None, None, marks=pytest.mark.full),
    ],
)
def test_step_kernel_matches_reference(kernel_device, master_bits, momentum, variance):
    shapes = [(70, 256), (5, 200), (3,), (), (4, 3, 3, 3), (6, 144), (33, 128)]
    params = [make_param(shape, master_bits, momentum, variance, kernel_device) for shape in shapes]
    params[0] = params[0]._replace(grad=gradients.quantize_grad(params[0].grad.values))
    initial_weight = params[0].weight.clone()
    reference_params = copy.deepcopy(params)
    params[-1] = params[-1]._replace(grad=BlockQuantizedTensor(copy_to_misaligned_address(params[-1].grad.values)))

    multi_tensor_step = step.MultiTensorStep([param._replace(seed=7) for param in params])
    for step_number in (1, 2):
        coefficients = make_adam_coefficients(step_number, lr=0.01)
        coefficients = coefficients._replace(decay=0.999, l2=0.1, grad_factor=0.5, grad_coefficient=0.25)
        seed = step_number * 99991
        multi_tensor_step.step([param.grad for param in params], seed - 7, coefficients)
        for param in reference_params:
            step.step_reference(param._replace(seed=seed), coefficients)

    def compute_mismatch_fraction(read_state, magnitude):
        """Both sides use the same noise, so they differ only where the last bit of an fp32 sum changes a rounding."""
        actual = torch.cat([read_state(param).flatten() for param in params])
        expected = torch.cat([read_state(param).flatten() for param in reference_params])
        return (~torch.isclose(actual, expected, rtol=1e-4, atol=magnitude * 1e-4)).float().mean()

    assert compute_mismatch_fraction(read_param_master, 0.01) < 0.002
    if momentum:
        assert compute_mismatch_fraction(lambda param: read_signed(param.momentum), 0.1) < 0.002
    if variance:
        assert compute_mismatch_fraction(lambda param: read_variance(param.variance), 1e-4) < 0.002
    assert compute_relative_error(params[0].weight, initial_weight) > 0.005


@pytest.mark.parametrize("master_bits", [16, 24, 32])
def test_step_accumulates_updates_far_below_bf16_resolution(master_bits):
    param = make_param((64, 128), master_bits, None, None)
    param.weight.fill_(1.0)
    grad = BlockQuantizedTensor(torch.ones(64, 128))
    for step_index in range(200):
        step.step_reference(param._replace(grad=grad, seed=step_index * 1_000_003), Coefficients(lr=-1e-5))
    assert read_param_master(param).mean().item() - 1 == pytest.approx(2e-3, rel=0.05)


def test_step_sets_weight_to_nearest_bf16_of_master():
    param = make_param((16, 128), 32)
    master = run_reference_adam(param, torch.randn(5, 16, 128))[:, 0]
    actual_error = (param.weight.float() - master).abs()
    minimum_error = (master.bfloat16().float() - master).abs()
    assert (actual_error <= minimum_error).all()


def test_step_ignores_remainder_of_zeroed_weight(kernel_device):
    param = make_param((2, 128), 24, None, None, kernel_device)
    step.step_parameters([param], Coefficients(lr=1e-4))
    unmodified_row = read_param_master(param)[1]
    param.weight.data[0] = 0
    step.step_parameters([param], Coefficients(lr=0.0))
    master = read_param_master(param)
    assert not master[0].any()
    assert torch.equal(master[1], unmodified_row)
    assert not torch.equal(unmodified_row[0], param.weight[1].float())  # this row has a nonzero remainder


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
@pytest.mark.parametrize("is_quantized", [False, True])
def test_step_propagates_non_finite_gradient_to_weight(kernel_device, value, is_quantized):
    param = make_param((2, 128), device=kernel_device)
    param.grad.values[0, 3] = value
    if is_quantized:
        param = param._replace(grad=gradients.quantize_grad(param.grad.values))
    step.step_parameters([param], make_adam_coefficients(1))
    assert param.weight[0, 3].isnan()
    assert param.weight[1].isfinite().all()


def test_step_with_zero_gradient_leaves_weight_unchanged(kernel_device):
    param = make_param((2, 200), device=kernel_device)
    initial_weight = param.weight.clone()
    param.grad.values.zero_()
    step.step_parameters([param], make_adam_coefficients(1)._replace(eps=1e-8))
    assert torch.equal(param.weight, initial_weight)


def test_fp8_moments_stay_accurate_beside_channel_with_1000x_gradients():
    grads = torch.randn(300, 16, 128) + 0.5
    grads[..., 7] *= 1000
    masters = {}
    for precision in ("fp8", "fp32"):
        param = make_param((16, 128), 32, precision, precision)
        param.weight.zero_()
        masters[precision] = run_reference_adam(param, grads)[:, 0, 8:]
    assert masters["fp8"].mean().item() == pytest.approx(masters["fp32"].mean().item(), rel=0.02)
    assert compute_relative_error(masters["fp8"], masters["fp32"]) < 0.1


def test_fp8_variance_tracks_shrinking_gradients():
    """A step changes the variance by 0.1%, and its levels are 9% apart. Rounding to nearest would never change it."""
    grads = torch.randn(1500, 4, 128) * torch.logspace(0, -2, 1500)[:, None, None]
    mean_variances = {}
    for precision in ("fp8", "fp32"):
        param = make_param((4, 128), 32, None, precision)
        run_reference_adam(param, grads)
        mean_variances[precision] = read_variance(param.variance).mean().item()
    assert mean_variances["fp8"] == pytest.approx(mean_variances["fp32"], rel=0.04)


@pytest.mark.gpu
def test_step_kernel_handles_more_than_two_billion_elements():
    weight = torch.ones(2**17 + 8, 2**14, dtype=torch.bfloat16, device="cuda")
    remainder = allocate_zeros(weight, torch.int8, torch.int16)
    momentum = allocate_zeros(weight, torch.uint8, torch.bfloat16)
    param = ParamStepArgs(weight, gradients.quantize_grad(weight), remainder, momentum, variance=None, seed=1)
    step.step_parameters([param], Coefficients(lr=0.5))
    assert weight.amin() == 0.5
    assert weight.amax() == 0.5
