"""Muon on sharded parameters."""

import pytest
import torch
from torch import distributed, nn
from torch.distributed import fsdp
from torch.distributed.tensor import DTensor, distribute_tensor, parallel

import fp8plan
from tests.engines.scenarios import create_trainer, mark_full
from tests.engines.trainers import get_device_mesh
from tests.support import compute_relative_error, make_fp8_policy

SHAPES = [(32, 48), (32, 48), (32, 48), (33, 16), (1, 64)]
"""Two batches of one shape on two ranks, an uneven matrix, and one whose shard is empty on all ranks but the first."""


class Projections(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.ModuleList(nn.Linear(columns, rows, bias=False) for rows, columns in SHAPES)

    def forward(self, x):
        return sum(layer(x[:, : layer.in_features]).sum() for layer in self.layers)


def shard_model(model, layout):
    world_size = distributed.get_world_size()
    mesh = get_device_mesh("cpu", 2, world_size // 2, names=("outer", "inner"))
    if layout == "tp":
        parallel.parallelize_module(model.layers[0], mesh["outer"], parallel.ColwiseParallel())
        parallel.parallelize_module(model.layers[1], mesh["outer"], parallel.RowwiseParallel())
    elif layout == "fsdp2":
        fsdp.fully_shard(model, mesh=get_device_mesh("cpu", world_size))
    elif layout == "hsdp":
        fsdp.fully_shard(model, mesh=mesh)


def step_with_fixed_gradients(layout):
    """Return the change of each master weight in three steps, on gradients that do not depend on `layout`."""
    model = Projections()
    initial_weights = {name: value.clone() for name, value in model.state_dict().items()}
    if layout:
        shard_model(model, layout)
    fp8plan.compile(model, {"extends": "bf16", "defaults": {"momentum": "fp32"}}, example_inputs=torch.ones(4, 64))
    optimizer = torch.optim.Muon(model.parameters(), lr=0.02)
    generator = torch.Generator().manual_seed(1)
    for _ in range(3):
        for parameter in model.parameters():
            grad = torch.randn(parameter.shape, generator=generator).bfloat16().to(parameter.dtype)
            if isinstance(parameter, DTensor):
                grad = distribute_tensor(grad, parameter.device_mesh, parameter.placements, src_data_rank=None)
            parameter.grad = grad
        optimizer.step()
    return {name: value - initial_weights[name] for name, value in fp8plan.master_state_dict(model, optimizer).items()}


@pytest.mark.parametrize(("world_size", "layout"), [(2, "fsdp2"), mark_full(2, "tp"), mark_full(4, "hsdp")])
def test_muon_updates_shards_like_whole_matrices(run_on_ranks, world_size, layout):
    expected = step_with_fixed_gradients(None)
    for updates in run_on_ranks(world_size, step_with_fixed_gradients, layout=layout):
        for name in expected:
            assert compute_relative_error(updates[name], expected[name]) < 1e-4, name


def train_with_muon(engine):
    with torch.compiler.set_stance("force_eager"):
        trainer = create_trainer(engine, make_fp8_policy("o3"), checkpointing=False)
        matrices = [parameter for parameter in trainer.model.model.layers.parameters() if parameter.ndim == 2]
        trainer.optimizer = torch.optim.Muon(matrices, lr=0.01)
        losses = [step.loss for step in trainer.run_steps(4)]
    return losses, fp8plan.verify(trainer.model).fp8_matmuls


@pytest.mark.full
@pytest.mark.parametrize(("world_size", "engine"), [(2, "fsdp2"), (4, "tp")])
def test_muon_trains_like_one_process(run_on_ranks, world_size, engine):
    expected_losses, expected_matmul_count = train_with_muon("single")
    results = run_on_ranks(world_size, train_with_muon, engine=engine)
    losses = torch.tensor([losses for losses, _ in results]).mean(0).tolist()
    assert losses == pytest.approx(expected_losses, rel=0.01)
    assert losses[-1] < 0.95 * losses[0]
    assert {matmul_count for _, matmul_count in results} == {expected_matmul_count}
