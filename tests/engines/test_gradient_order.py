"""What one rank decides alone, such as running a block eagerly, must not corrupt or block the others."""

import pytest
import torch
from torch import distributed, nn
from transformers.modeling_outputs import CausalLMOutput

import fp8plan
from tests.engines.scenarios import assert_steps_close, create_trainer, hash_tensors, mark_full
from tests.engines.trainers import TRAINERS
from tests.support import make_fp8_policy

WIDTH = 48
STEP_COUNT = 2


class BranchBlock(nn.Module):
    """Adds two branches of different sizes. The order in which it runs them is the order of their gradients."""

    def __init__(self):
        super().__init__()
        self.narrow = nn.Sequential(nn.Linear(WIDTH, 48), nn.Linear(48, WIDTH))
        self.wide = nn.Sequential(nn.Linear(WIDTH, 144), nn.Linear(144, WIDTH))
        self.is_reversed = False

    def forward(self, hidden):
        branches = (self.wide, self.narrow) if self.is_reversed else (self.narrow, self.wide)
        first_output, second_output = (branch(hidden) for branch in branches)
        return hidden + (first_output + second_output)


class BranchModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(BranchBlock() for _ in range(3))

    def forward(self, input_ids, labels):
        hidden = nn.functional.one_hot(input_ids % WIDTH, WIDTH).float()
        for block in self.blocks:
            hidden = block(hidden)
        return CausalLMOutput(loss=(hidden.float() - 1).square().mean())


@torch.compiler.set_stance("force_eager")
def train_with_reversed_branches(engine, reversed_rank):
    torch.manual_seed(0)
    input_ids = torch.zeros(1, 8, dtype=torch.long)
    model = fp8plan.compile(BranchModel(), make_fp8_policy("o3"), example_inputs=(input_ids, input_ids))
    trainer = TRAINERS[engine](model, "cpu")
    for block in model.blocks:
        block.is_reversed = distributed.get_rank() == reversed_rank
    steps = trainer.run_steps(STEP_COUNT)
    assert fp8plan.verify(model).fp8_matmuls == 12
    return steps, hash_tensors(trainer.gather_weights().values())


@pytest.mark.parametrize(
    ("engine", "world_size"),
    [
        ("zero2", 2),
        ("zero3", 2),
        *(mark_full(engine, 3) for engine in ("ddp", "fsdp1", "fsdp2", "zero0", "zero1", "zero2", "zero3")),
    ],
)
def test_engine_gives_same_weights_if_one_rank_reverses_its_gradients(run_on_ranks, engine, world_size):
    expected = run_on_ranks(world_size, train_with_reversed_branches, engine=engine, reversed_rank=None)
    actual = run_on_ranks(world_size, train_with_reversed_branches, engine=engine, reversed_rank=1)
    assert actual == expected


def train_with_eager_ranks(engine, eager_ranks):
    with torch.compiler.set_stance("force_eager" if distributed.get_rank() in eager_ranks else "default"):
        return create_trainer(engine, checkpointing=False).run_steps(STEP_COUNT)


@pytest.mark.full
@pytest.mark.parametrize("engine", ["zero2", "zero3"])
def test_zero_trains_if_one_rank_runs_its_blocks_eagerly(run_on_ranks, engine):
    with torch.compiler.set_stance("force_eager"):
        expected_steps = create_trainer("single", checkpointing=False).run_steps(STEP_COUNT)
    assert_steps_close(run_on_ranks(2, train_with_eager_ranks, engine=engine, eager_ranks=[1]), expected_steps)
