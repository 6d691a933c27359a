"""Sudden changes in the data, the weights, the learning rate or the mode, after which no stale value may be used."""

import copy

import pytest
import torch
from torch import nn
from torch._dynamo.utils import counters

import fp8plan
from tests.models.zoo import ZOO
from tests.support import (
    ResidualNet,
    assert_gradients_close,
    build_llama,
    collect_gradients,
    compute_relative_error,
    make_batch,
    make_fp8_policy,
    train_steps,
)


@pytest.mark.usefixtures("eager")
def test_scales_follow_outlier_channel_and_thousandfold_jump(device):
    layers = [nn.Linear(64, 64, bias=False), nn.Linear(64, 64, bias=False), nn.Linear(64, 4)]
    reference_model = nn.Sequential(*layers).to(device)
    model = fp8plan.compile(copy.deepcopy(reference_model), make_fp8_policy())
    for magnitude in (1.0, 1e3, 1e-3):
        inputs = torch.randn(99, 64, device=device) * magnitude
        inputs[1:, 5] *= 1e4
        actual = model(inputs)
        expected = reference_model(inputs)
        model.zero_grad()
        reference_model.zero_grad()
        actual.square().mean().backward()
        expected.square().mean().backward()
        assert compute_relative_error(actual, expected) < 0.15
        assert_gradients_close(
            collect_gradients(model), collect_gradients(reference_model), tolerance=0.3, total_tolerance=0.15
        )
    assert fp8plan.verify(model).fp8_matmuls == 2


def run_optimizer_step(model):
    train_steps(model, torch.optim.AdamW(model.parameters(), 0.05), 1)


def scale_weight_data(model):
    model.model.layers[0].mlp.up_proj.weight.data.mul_(-300)


def load_scaled_weights(model):
    model.load_state_dict({name: value * 4 for name, value in model.state_dict().items()})


@pytest.mark.parametrize(
    "change_weights",
    [
        pytest.param(run_optimizer_step, marks=pytest.mark.full),
        scale_weight_data,
        pytest.param(load_scaled_weights, marks=pytest.mark.full),
    ],
)
def test_forward_uses_new_weights(device, change_weights):
    model = fp8plan.compile(build_llama().to(device), make_fp8_policy("o3"))
    inputs = make_batch(device=device)
    for _ in range(4):  # enough calls for a GPU to replay CUDA graphs
        old_loss = model(**inputs).loss
        old_loss.backward()
    change_weights(model)
    reference_model = build_llama().to(device)
    reference_model.load_state_dict(model.state_dict())
    actual = model(**inputs).loss
    expected = fp8plan.compile(reference_model, make_fp8_policy("o3"))(**inputs).loss
    assert actual == expected
    assert actual != old_loss


def test_learning_rate_changes_take_effect_without_recompiling():
    model = fp8plan.compile(ResidualNet(), make_fp8_policy())
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    inputs = torch.randn(16, 32)
    learning_rates = []
    graph_counts = set()
    for step in range(4):
        if step == 3:
            optimizer.param_groups[0]["lr"] = 4e-3
        old_bias = fp8plan.master_state_dict(model, optimizer)["out.bias"]
        model(inputs).sum().backward()  # the gradient of each bias is `len(inputs)`
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
        new_bias = fp8plan.master_state_dict(model, optimizer)["out.bias"]
        learning_rates.append((old_bias - new_bias).mean().item() / len(inputs))
        graph_counts.add(counters["stats"]["unique_graphs"])
    assert learning_rates == pytest.approx([1e-3, 5e-4, 2.5e-4, 4e-3], rel=0.01)
    assert len(graph_counts) == 1


@pytest.mark.parametrize(
    "model_name",
    [
        "nn.TransformerEncoder",
        pytest.param("nn.TransformerDecoder", marks=pytest.mark.full),
        pytest.param("mixtral", marks=pytest.mark.full),
    ],
)
def test_evaluation_runs_in_planned_precision(model_name):
    reference_model, inputs = ZOO[model_name]()
    model = fp8plan.compile(copy.deepcopy(reference_model), make_fp8_policy()).eval()
    with torch.inference_mode():
        actual = model(**inputs).loss.item()
        expected = reference_model.eval()(**inputs).loss.item()
    assert actual == pytest.approx(expected, rel=0.05)
    assert fp8plan.verify(model).fp8_matmuls >= 8
