"""Freezing and unfreezing parameters at any point of a step."""

import peft
import pytest
import torch
from torch import nn

import fp8plan
from fp8plan.runtime.parameters import weight_storage
from fp8plan.runtime.parameters.module_state import get_runtime
from tests.support import (
    ResidualNet,
    build_llama,
    compile_and_cast,
    is_bitwise_equal,
    make_batch,
    make_fp8_policy,
    train_steps,
)

INPUTS = torch.randn(16, 32, generator=torch.Generator().manual_seed(0))


def train_with_interruption(preset, phase, is_grad_enabled):
    """Train for three steps. In `phase` of each, freeze the model and call it."""
    model = fp8plan.compile(ResidualNet(), make_fp8_policy(preset), example_inputs=INPUTS)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5)
    with torch.no_grad():
        model(INPUTS)  # the first call casts the weights
    plan = get_runtime(model).plan

    def interrupt_step(current_phase):
        model.requires_grad_(current_phase != phase)
        if current_phase == phase:
            with torch.set_grad_enabled(is_grad_enabled):
                model(INPUTS)
            model.requires_grad_(phase != "step")

    for _ in range(3):
        optimizer.zero_grad()
        interrupt_step("forward")
        loss = model(INPUTS).square().mean()
        interrupt_step("backward")
        loss.backward()
        interrupt_step("step")
        optimizer.step()
    assert get_runtime(model).plan is plan
    assert fp8plan.verify(model).fp8_matmuls == 7
    return fp8plan.master_state_dict(model, optimizer)


@pytest.mark.usefixtures("eager")
@pytest.mark.parametrize(
    ("phase", "is_grad_enabled"), [("forward", False), ("backward", False), ("backward", True), ("step", True)]
)
def test_temporary_freezing_changes_neither_plan_nor_updates(phase, is_grad_enabled):
    actual = train_with_interruption("o3", phase, is_grad_enabled)
    torch.testing.assert_close(actual, train_with_interruption("o3", None, False), rtol=0, atol=0)


@pytest.mark.usefixtures("eager")
@pytest.mark.parametrize("set_to_none", [False, True])
def test_frozen_layer_is_stepped_only_if_it_has_a_gradient(set_to_none):
    model = fp8plan.compile(build_llama(), make_fp8_policy("o3"))
    optimizer = torch.optim.AdamW(model.parameters())
    train_steps(model, optimizer, 1)
    weight = model.model.layers[0].mlp.up_proj.weight.requires_grad_(False)
    initial_weight = weight.detach().clone()
    optimizer.zero_grad(set_to_none)
    model.model.extra_norm = nn.LayerNorm(4)  # forces a new trace
    model(**make_batch()).loss.backward()
    optimizer.step()
    assert optimizer.state[weight]["step"] == (1 if set_to_none else 2)
    if not set_to_none:
        assert not is_bitwise_equal(weight.detach(), initial_weight)


@pytest.mark.full
def test_disable_adapter_keeps_plan_compiled_graphs_and_cuda_graph_manager():
    config = peft.LoraConfig(target_modules="all-linear")
    model = compile_and_cast(peft.get_peft_model(build_llama(), config), make_fp8_policy("o3"))
    optimizer = torch.optim.AdamW(model.parameters())
    manager = get_runtime(model).training_graphs
    losses = []
    for stance in ("default", "fail_on_recompile", "fail_on_recompile"):
        with torch.compiler.set_stance(stance):
            optimizer.zero_grad()
            loss = model(**make_batch()).loss
            with torch.no_grad(), model.disable_adapter():
                model(**make_batch(), use_cache=False)
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
    assert losses[-1] < losses[0]
    assert get_runtime(model).training_graphs is manager
    assert fp8plan.verify(model).fp8_matmuls == 15


def test_gathered_weight_follows_later_requires_grad():
    layer = nn.Linear(16, 4, bias=False)
    layer.weight = nn.Parameter(torch.ones(4, 16).to(torch.float8_e4m3fn), requires_grad=False)
    weight_storage.mark_gathered(layer.weight, torch.ones(4, 1))
    frozen_proxy, _ = weight_storage.get_matmul_operands(layer, "weight", layer.weight)
    assert not frozen_proxy.requires_grad
    grad_proxy, _ = weight_storage.get_matmul_operands(layer, "weight", layer.weight.requires_grad_(True))
    grad_proxy.sum().backward()
    assert torch.equal(layer.weight.grad, torch.ones(4, 16, dtype=torch.bfloat16))
