"""Mixtures of experts, frozen FP8 weights and Transformer Engine's layers, on several ranks."""

from functools import cache

import pytest
import torch
from torch import distributed
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import fp8plan
from tests.engines.trainers import TRAINERS
from tests.libraries.test_transformer_engine import TransformerEngineModel, requires_transformer_engine
from tests.models.zoo import ZOO
from tests.support import build_llama, make_batch, make_fp8_policy


@torch.compiler.set_stance("force_eager")
def train_moe(engine):
    """Train with so few tokens that most of the 128 experts get none on a rank, and the ranks use different ones."""
    torch.manual_seed(0)
    model = ZOO["qwen3-moe"]()[0]
    trainer = TRAINERS[engine](fp8plan.compile(model, make_fp8_policy()), "cpu")
    return trainer.run_steps(2), fp8plan.verify(model)


train_moe_reference = cache(train_moe)


@pytest.mark.full
@pytest.mark.parametrize("engine", ["ddp", "fsdp2", "zero3"])
def test_moe_with_unused_experts_matches_single_process(run_on_ranks, engine):
    (first_steps, verify_result), (second_steps, _) = run_on_ranks(2, train_moe, engine=engine)
    expected_steps, _ = train_moe_reference("single")
    mean_losses = [(first.loss + second.loss) / 2 for first, second in zip(first_steps, second_steps, strict=True)]
    assert mean_losses == pytest.approx([step.loss for step in expected_steps], rel=0.01)
    assert first_steps[0].grad_norm == second_steps[0].grad_norm
    assert first_steps[0].grad_norm == pytest.approx(expected_steps[0].grad_norm, rel=0.05)
    assert verify_result.fp8_matmuls == 12
    assert verify_result.bytes_sent["reduce"] > 0


@torch.compiler.set_stance("force_eager")
def train_with_frozen_blocks(engine, **options):
    """Return the losses, and one frozen weight after a round trip through the state dict."""
    model = build_llama()
    model.model.layers.requires_grad_(False)
    trainer = TRAINERS[engine](fp8plan.compile(model, make_fp8_policy("o3")), "cpu", **options)
    trainer.clip_grads = lambda: torch.zeros(())
    losses = [step.loss for step in trainer.run_steps(2)]
    assert fp8plan.verify(model).fp8_matmuls == 15
    model.load_state_dict(model.state_dict())
    return losses, trainer.gather_weights()["model.layers.0.mlp.down_proj.weight"]


@pytest.mark.full
@pytest.mark.parametrize(
    ("engine", "options"),
    [
        ("tp", {"src_data_rank": None}),
        ("tp", {}),
        ("ddp", {}),
        ("fsdp1", {}),
        ("fsdp2", {}),
        ("zero2", {}),
        ("zero3", {}),
    ],
    ids=str,
)
def test_engine_keeps_loaded_values_of_frozen_fp8_weights(run_on_ranks, engine, options):
    actual_losses, actual_weight = run_on_ranks(2, train_with_frozen_blocks, engine=engine, **options)[1]
    expected_losses, _ = train_with_frozen_blocks("single")
    assert actual_losses == pytest.approx(expected_losses, rel=0.002)
    loaded_dtype = torch.bfloat16 if engine in ("fsdp1", "zero2", "zero3") else torch.float32
    assert torch.equal(actual_weight, build_llama().model.layers[0].mlp.down_proj.weight.to(loaded_dtype))


def train_transformer_engine_model(engine, device):
    """Return the decrease of the loss over ten steps, the plan, and the result of `verify`."""
    model = fp8plan.compile(TransformerEngineModel(), make_fp8_policy(), example_inputs=make_batch())
    if engine == "ddp":
        wrapped_model = DistributedDataParallel(model)
    else:
        for module in (*model.blocks, model):
            fully_shard(module)
        wrapped_model = model
    optimizer = torch.optim.AdamW(model.parameters(), 2e-3)
    losses = []
    for step in range(10):
        loss = wrapped_model(**make_batch(2 * step + distributed.get_rank(), device=device)).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses[0] - losses[-1], fp8plan.plan_of(model), fp8plan.verify(model)


@requires_transformer_engine
@pytest.mark.gpu
@pytest.mark.parametrize("engine", ["ddp", "fsdp2"])
def test_transformer_engine_layers_reduce_gradients_in_fp8(run_on_ranks, engine):
    results = run_on_ranks(2, train_transformer_engine_model, engine=engine, device="cuda")
    loss_decrease, plan, verify_result = results[0]
    assert loss_decrease > 0.5
    assert plan.engine == engine
    assert plan.get_collective_precisions("reduce")["blocks.0.layernorm_mlp.fc1_weight"] == "fp8"
    assert verify_result.fp8_matmuls == 10
    assert verify_result.bytes_sent["reduce"] > 0
