"""`check` and the monitor."""

import copy

import pytest
import torch

import fp8plan
from tests.support import build_llama, is_bitwise_equal, make_batch, make_fp8_policy, train_steps

OUTLIER_MATMUL = "model.layers.1.mlp.down_proj"


@pytest.fixture(scope="module")
def trained_model():
    model = build_llama()
    train_steps(model, torch.optim.AdamW(model.parameters(), 2e-3), 12)
    model.zero_grad()
    return model


def add_outliers(model):
    """Return a copy in which one input channel of one matmul is 2^20 times larger, and its weights are zero."""
    model = copy.deepcopy(model)
    mlp = model.model.layers[1].mlp
    mlp.gate_proj.weight.data[7] *= 2**10
    mlp.up_proj.weight.data[7] *= 2**10
    mlp.down_proj.weight.data[:, 7] = 0
    return model


def test_check_finds_outliers_and_its_rules_meet_the_budget(trained_model, device):
    model = add_outliers(trained_model).to(device)
    inputs = make_batch(99, (8, 33), device)
    before = copy.deepcopy(model.state_dict())
    result = fp8plan.check(model, inputs, make_fp8_policy(), budget=0.01)
    worst = result.layers[0]
    assert worst.name == OUTLIER_MATMUL
    assert len(result.layers) == 14
    assert worst.snr_db < 10 < min(layer.snr_db for layer in result.layers[1:])
    assert worst.underflow["input"] > 0.5
    assert result.gap > 0.01 >= result.gap_after
    assert OUTLIER_MATMUL in result.exceptions
    assert result.after.block_fp8_share > 0.7
    assert all(map(is_bitwise_equal, model.state_dict().values(), before.values()))
    assert type(model.lm_head) is torch.nn.Linear

    overridden_model = fp8plan.compile(model, make_fp8_policy(rules=result.rules))
    assert not fp8plan.diff(fp8plan.plan_of(overridden_model), result.after)
    assert overridden_model.eval()(**inputs).loss.item() == pytest.approx(
        result.bf16_loss * (1 + result.gap_after), rel=1e-3
    )


def test_check_overrides_nothing_in_a_model_without_outliers(trained_model):
    result = fp8plan.check(trained_model, {"input_ids": make_batch()["input_ids"]}, make_fp8_policy("o3"), budget=0.02)
    assert result.exceptions == {}
    assert len(result.layers) == 15
    assert "No override is needed" in str(fp8plan.describe(result))


@pytest.mark.parametrize("checkpointing", [False, pytest.param(True, marks=pytest.mark.full)])
def test_monitor_reports_at_its_interval(device, checkpointing):
    model = fp8plan.compile(build_llama().to(device), make_fp8_policy())
    reports = []
    if checkpointing:
        model.gradient_checkpointing_enable()
    monitor = fp8plan.monitor(model, every=3, report=reports.append)
    losses = train_steps(model, optimizer := torch.optim.AdamW(model.parameters()), 5)
    monitor.remove()
    train_steps(model, optimizer, 3)
    assert [(report.step, len(report.layers), report.non_finite) for report in reports] == [
        (1, 14, None),
        (4, 14, None),
    ]
    assert all(20 < layer.snr_db < 40 for layer in reports[1].layers)
    assert losses[-1] < losses[0]
    assert fp8plan.verify(model).fp8_matmuls == 14


@pytest.mark.usefixtures("eager")
@pytest.mark.parametrize("location", ["the result of model.layers.1.mlp.up_proj", "the gradient of model.layers.0."])
def test_monitor_names_the_first_layer_that_is_not_finite(capsys, location):
    model = fp8plan.compile(build_llama(), make_fp8_policy())
    fp8plan.monitor(model, every=100)
    train_steps(model, optimizer := torch.optim.AdamW(model.parameters()), 2)
    if "result" in location:
        model.model.layers[1].mlp.up_proj.weight.data[3, 3] = torch.inf
    else:
        model.model.layers[0].register_full_backward_pre_hook(lambda _, grads: (grads[0] * torch.nan,))
    train_steps(model, optimizer, 2)
    printed = " ".join(capsys.readouterr().err.split())
    assert f"step 3: the first value that is not finite is in {location}" in printed
    assert "step 4" not in printed
