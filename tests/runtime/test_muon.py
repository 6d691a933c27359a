"""Compares fp8plan's Newton-Schulz iteration and learning-rate adjustment with `torch.optim.Muon`."""

import pytest
import torch
from torch import nn, optim

import fp8plan
from fp8plan.runtime.optim import muon

pytestmark = pytest.mark.usefixtures("eager")


@pytest.mark.parametrize("adjust_lr_fn", [None, "original", "match_rms_adamw", "spectral_unclamped"])
@pytest.mark.parametrize("shape", [(16, 48), (48, 16), (32, 32)], ids=str)
@pytest.mark.parametrize("options", [{}, {"ns_steps": 2, "ns_coefficients": (2.0, -1.5, 0.5), "eps": 100.0}])
def test_muon_update_equals_torch(shape, adjust_lr_fn, options):
    if adjust_lr_fn == "spectral_unclamped" and torch.__version__ < "2.14":
        pytest.skip("torch 2.14 adds this adjust_lr_fn")
    grad = torch.randn(shape).bfloat16()
    parameter = nn.Parameter(torch.zeros(shape))
    parameter.grad = grad.float()
    optimizer = optim.Muon([parameter], lr=0.5, momentum=0.0, adjust_lr_fn=adjust_lr_fn, **options)
    optimizer.step()

    group = optimizer.param_groups[0]
    update = muon.orthogonalize_matrix(grad, group["ns_coefficients"], group["ns_steps"], group["eps"])
    actual = -muon.adjust_learning_rate(0.5, adjust_lr_fn, shape) * update.float()
    torch.testing.assert_close(actual, parameter.detach(), rtol=1e-6, atol=0)


@pytest.mark.parametrize(("shape", "expected"), [((16, 64), 0.25), ((64, 16), 1.0)])
def test_adjust_learning_rate_does_not_clamp_spectral_factor(shape, expected):
    assert muon.adjust_learning_rate(0.5, "spectral_unclamped", shape) == expected


def test_orthogonalize_matrix_keeps_zeros():
    assert not muon.orthogonalize_matrix(torch.zeros(4, 8, dtype=torch.bfloat16), (3.0, -4.0, 2.0), 5, 1e-7).any()


def test_orthogonalize_matrix_rejects_vector():
    with pytest.raises(fp8plan.Fp8PlanError, match=r"shape \(4,\), which is not a matrix"):
        muon.orthogonalize_matrix(torch.ones(4), (3.0, -4.0, 2.0), 5, 1e-7)


@pytest.mark.parametrize(
    ("option", "value"), [("adjust_lr_fn", "unknown"), ("ns_steps", 100), ("ns_coefficients", (1.0, 2.0))]
)
def test_muon_rejects_unsupported_option_before_updating(option, value):
    model = fp8plan.compile(nn.Linear(16, 16, bias=False), "bf16")
    model(torch.randn(4, 16)).sum().backward()
    expected = model.weight.detach().clone()
    optimizer = optim.Muon([{"params": [model.weight], option: value}])
    with pytest.raises(fp8plan.Fp8PlanError, match=f"{option}="):
        optimizer.step()
    assert torch.equal(model.weight, expected)
    assert not optimizer.state
