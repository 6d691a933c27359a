"""Models, training runs and comparisons that the engine tests share. The runs execute on each rank."""

import hashlib
from typing import Any, NamedTuple

import pytest
import torch
from torch import nn
from transformers.modeling_outputs import CausalLMOutput

import fp8plan
from tests.engines.trainers import TRAINERS, StepResult
from tests.support import ResidualNet, build_llama, make_fp8_policy

FIRST_BLOCK_IN_BF16 = make_fp8_policy("o3", rules=[{"match": {"block": 0}, "matmul": "bf16"}])


def mark_full(*values, **options):
    """Return a parameter set that only the full tier runs."""
    return pytest.param(*values, marks=pytest.mark.full, **options)


class MlpModel(nn.Module):
    """A model with no config to derive its inputs from. The trainers can call it like a language model."""

    def __init__(self, width=32, intermediate_size=64, output_size=None):
        super().__init__()
        self.width = width
        self.net = ResidualNet(width, intermediate_size, output_size or width)

    def forward(self, input_ids, labels):
        hidden = self.net(nn.functional.one_hot(input_ids % self.width, self.width).float())
        return CausalLMOutput(loss=(hidden.float() - 1).square().mean())


class Checkpoint(NamedTuple):
    path: str
    step: int
    """The number of steps that precede it."""


class TrainingResult(NamedTuple):
    """The outcome of `run_training` on one rank."""

    steps: list[StepResult]
    weights_hash: str
    replicas_hash: str
    verify_result: Any
    plan: fp8plan.Plan
    replay_count: int

    @property
    def losses(self):
        return [step.loss for step in self.steps]

    @property
    def grad_norms(self):
        return [step.grad_norm for step in self.steps]


def hash_tensors(tensors):
    data = b"".join(tensor.contiguous().view(-1).view(torch.uint8).numpy().tobytes() for tensor in tensors)
    return hashlib.sha256(data).hexdigest()


def get_error_message(function):
    """Return the message of the `Fp8PlanError` that `function` raises, or "" if it raises none."""
    try:
        function()
    except fp8plan.Fp8PlanError as error:
        return str(error)
    return ""


def create_trainer(engine, policy=None, device="cpu", checkpointing=True, model_config=(), **options):
    """Return a trainer for a compiled Llama. `options` go to the engine, and `policy` defaults to `o3`."""
    model = build_llama(**dict(model_config)).to(device)
    if checkpointing:
        model.gradient_checkpointing_enable()
    fp8plan.compile(model.train(), policy or make_fp8_policy("o3"))
    return TRAINERS[engine](model, device, **options)


def run_training(engine, step_count, save=None, load=None, eager=False, **options):
    """Train up to step `step_count`. `save` and `load` are `Checkpoint`s, and `options` go to `create_trainer`."""
    with torch.compiler.set_stance("force_eager" if eager else "default"):
        trainer = create_trainer(engine, **options)
        if load:
            trainer.load_checkpoint(load.path)
        steps = []
        for step in range(load.step if load else 0, step_count):
            if save and step == save.step:
                trainer.save_checkpoint(save.path)
            steps.append(trainer.run_step(step))
    return TrainingResult(
        steps=steps,
        verify_result=fp8plan.verify(trainer.model),
        plan=fp8plan.plan_of(trainer.model),
        weights_hash=hash_tensors(trainer.gather_weights().values()),
        replicas_hash=hash_tensors(trainer.get_replicated_tensors()),
        replay_count=trainer.model._fp8plan.runtime.training_graphs.replay_count,
    )


def compute_mean_losses(results):
    """Return the loss of each step, averaged over the `TrainingResult`s of all ranks."""
    return torch.tensor([result.losses for result in results]).mean(0).tolist()


def assert_steps_close(steps_by_rank, expected_steps):
    """Compare the `StepResult`s of all ranks with those of a single process that had the global batch."""
    losses = torch.tensor([[step.loss for step in steps] for steps in steps_by_rank]).mean(0).tolist()
    torch.testing.assert_close(losses, [step.loss for step in expected_steps], rtol=0.01, atol=0)
    grad_norms = [step.grad_norm for step in steps_by_rank[0]]
    torch.testing.assert_close(grad_norms, [step.grad_norm for step in expected_steps], rtol=0.05, atol=0)
