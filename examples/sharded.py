"""What the distributed examples share: the process group, the compiled model, the data and a training loop."""

import os
from collections.abc import Iterator
from pathlib import Path

import torch
from model import Transformer, example_inputs
from torch import Tensor, distributed, nn
from torch.nn import functional

import fp8plan

HAS_GPU = torch.cuda.is_available()
DEVICE = "cuda" if HAS_GPU else "cpu"
STEP_COUNT = 30
BATCH_SIZE = 4
SEQUENCE_LENGTH = 2048 if HAS_GPU else 64
LEARNING_RATE = 3e-4 if HAS_GPU else 5e-3


def init_distributed() -> None:
    if HAS_GPU:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    distributed.init_process_group("nccl" if HAS_GPU else "gloo")


def build_compiled_model() -> nn.Module:
    """Return the same model on every rank. On a CPU it is tiny, and its policy forces FP8, which is emulated."""
    torch.manual_seed(0)
    model = Transformer().cuda() if HAS_GPU else Transformer(width=128, blocks=2, vocabulary=256)
    policy = "o2" if HAS_GPU else Path(__file__).with_name("always.yaml")
    return fp8plan.compile(model, policy, example_inputs=example_inputs())  # the one added line


def iter_losses(model: nn.Module, data_seed: int) -> Iterator[Tensor]:
    """Yield the loss of each step. The task is to predict the next byte of a Python source file."""
    text = torch.tensor(list(Path(os.__file__).read_bytes()), device=DEVICE)
    sequences = text.unfold(0, SEQUENCE_LENGTH + 1, 1)
    generator = torch.Generator().manual_seed(data_seed)
    for _ in range(STEP_COUNT):
        batch = sequences[torch.randint(len(sequences), (BATCH_SIZE,), generator=generator)]
        yield functional.cross_entropy(model(batch[:, :-1]).flatten(0, 1), batch[:, 1:].flatten())


def train_model(model: nn.Module, data_seed: int) -> list[Tensor]:
    """Train `model`, and return the loss of each step."""
    optimizer = torch.optim.AdamW(model.parameters(), lr=LEARNING_RATE)
    losses = []
    for loss in iter_losses(model, data_seed):
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.detach())
    return losses


def print_report(model: nn.Module, losses: list[Tensor]) -> None:
    """Verify on every rank that `model` ran as planned, and print the plan and the losses on rank 0."""
    verify_result = fp8plan.verify(model)
    if distributed.get_rank() == 0:
        print(fp8plan.describe(fp8plan.plan_of(model)))
        print(f"\nloss {losses[0]:.2f} -> {losses[-1]:.2f} on {distributed.get_world_size()} ranks; {verify_result}")
