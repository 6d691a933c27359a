"""Common patterns in user models that a compiled model must support."""

import copy
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune

import fp8plan
from tests.support import ResidualNet, compute_relative_error, is_bitwise_equal, make_fp8_policy

INPUTS = torch.randn(24, 32, generator=torch.Generator().manual_seed(0))


class MixedAutocastNet(ResidualNet):
    """Runs `first` in fp32 through an autocast decorator, and `out` through an autocast region."""

    def __init__(self, device="cpu"):
        super().__init__()
        self.first = nn.Linear(32, 32)
        self.device = device
        self.run_in_fp32 = torch.autocast(device, enabled=False)(lambda layer, hidden: layer(hidden.float()))

    def forward(self, inputs):
        hidden = self.run_in_fp32(self.first, inputs)
        with torch.autocast(self.device, torch.bfloat16):
            hidden = self.blocks[1](self.blocks[0](hidden))
        with torch.autocast(self.device, enabled=False):
            return self.out(hidden.float())


class ComplexFilterNet(ResidualNet):
    def __init__(self):
        super().__init__()
        self.filter = nn.Parameter(torch.randn(32, dtype=torch.cfloat))

    def forward(self, inputs):
        return super().forward(torch.fft.ifft(torch.fft.fft(inputs) * self.filter).real)


def build_reparametrized_net(reparametrize_layer):
    """Return a `ResidualNet` after calling `reparametrize_layer` on the `up` layer of each block."""
    model = ResidualNet()
    for block in model.blocks:
        reparametrize_layer(block.up)
    return model


def measure_weight_change(model):
    """Return the absolute change of each master weight over three SGD steps, in one vector."""
    optimizer = torch.optim.SGD(model.parameters(), 0.02)

    def flatten_masters():
        return torch.cat([value.flatten() for value in fp8plan.master_state_dict(model, optimizer).values()])

    initial_weights = flatten_masters()
    for _ in range(3):
        (model(INPUTS) - 1).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    return (flatten_masters() - initial_weights).abs()


@pytest.mark.parametrize(
    "example_inputs",
    [
        pytest.param(INPUTS, id="planned by compile", marks=pytest.mark.full),
        pytest.param(None, id="planned on the first batch"),
    ],
)
def test_layers_outside_autocast_keep_exact_fp32_weights(device, example_inputs):
    reference_model = MixedAutocastNet(device).to(device)
    model = fp8plan.compile(copy.deepcopy(reference_model), make_fp8_policy("o3"), example_inputs=example_inputs)
    output = model(INPUTS.to(device))
    output.sum().backward()
    assert compute_relative_error(output, reference_model(INPUTS.to(device))) < 0.08
    for name in ("first.weight", "out.bias"):
        assert is_bitwise_equal(model.get_parameter(name), reference_model.get_parameter(name)), name
    torch.optim.AdamW(model.parameters()).step()
    assert fp8plan.verify(model).fp8_matmuls == 6


def test_analyze_plans_cuda_autocast_regions_without_gpu():
    cpu_plan = fp8plan.analyze(MixedAutocastNet("cpu"), make_fp8_policy("o3"), example_inputs=INPUTS)
    cuda_plan = fp8plan.analyze(MixedAutocastNet("cuda"), make_fp8_policy("o3"), example_inputs=INPUTS)
    assert cuda_plan == cpu_plan
    assert [matmul.module for matmul in cuda_plan.matmuls if "outside autocast" in matmul.reason] == ["first", "out"]


@pytest.mark.usefixtures("eager")
@pytest.mark.parametrize(
    ("build_model", "fp8_matmul_count"),
    [
        (ComplexFilterNet, 6),
        (partial(build_reparametrized_net, parametrizations.weight_norm), 4),
        (partial(build_reparametrized_net, parametrizations.spectral_norm), 4),
        (partial(build_reparametrized_net, lambda layer: prune.l1_unstructured(layer, "weight", 0.5)), 4),
    ],
    ids=["complex", "weight norm", "spectral norm", "pruned"],
)
def test_training_with_complex_or_reparametrized_weights_matches_fp32(build_model, fp8_matmul_count):
    model = fp8plan.compile(build_model(), make_fp8_policy())
    actual = measure_weight_change(model)
    expected = measure_weight_change(build_model())
    assert compute_relative_error(actual, expected) < 0.08
    assert fp8plan.verify(model).fp8_matmuls == fp8_matmul_count


def test_functional_call_is_rejected_without_modifying_its_tensors():
    model = fp8plan.compile(ResidualNet(), make_fp8_policy())
    substitutes = ResidualNet().state_dict()
    with pytest.raises(fp8plan.Fp8PlanError, match="functional_call"):
        torch.func.functional_call(model, substitutes, INPUTS)
    torch.testing.assert_close(substitutes, ResidualNet().state_dict(), rtol=0, atol=0)
