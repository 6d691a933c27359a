"""Random sequences of ordinary operations, on a compiled model and on its plain twin."""

import copy
import io
import random

import pytest
import torch
from torch import nn
from torch.nn import functional

import fp8plan
from tests.support import assert_gradients_close, collect_gradients, compute_relative_error, make_fp8_policy

pytestmark = pytest.mark.usefixtures("eager")
WIDTH = 32
LAYER_INDICES = (0, 1, 2, 4)
OPERATION_COUNT = 40


@pytest.fixture
def assume_planned_optimizer():
    """Override the shared fixture, so that only real optimizers count."""


class Run:
    """A model with its optimizer. Each public method is one operation, and draws its arguments from `rng`."""

    def __init__(self, policy, optimizer_class):
        self.policy = policy
        self.optimizer_class = optimizer_class
        self.model, self.optimizer = self._create_model()

    def run_forward(self, rng):
        with torch.no_grad():
            return {"output": self.model(self._draw_matrix(rng, 64))}

    def run_backward(self, rng):
        inputs = self._draw_matrix(rng, 64)
        loss = functional.mse_loss(self.model(inputs), inputs[:, :16] + 1)
        if loss.requires_grad:
            loss.backward()
        return collect_gradients(self.model)

    def step_optimizer(self, rng):
        self.optimizer.step()
        self.optimizer.zero_grad()

    def freeze_layer(self, rng):
        self.model[rng.choice(LAYER_INDICES)].requires_grad_(False)

    def unfreeze_layer(self, rng):
        self.model[rng.choice(LAYER_INDICES)].requires_grad_(True)

    def write_weight(self, rng):
        weight = self.model[rng.choice((0, 2))].weight
        values = self._draw_matrix(rng, WIDTH) * 0.1
        with torch.no_grad():
            rng.choice((weight, weight.data)).copy_(values)

    def cast_model(self, rng):
        self.model.float()

    def copy_model(self, rng):
        self.step_optimizer(rng)  # torch does not copy the gradient of a parameter
        self.model, self.optimizer = copy.deepcopy((self.model, self.optimizer))

    def pickle_model(self, rng):
        self.step_optimizer(rng)
        self.model, self.optimizer = self._save_and_load((self.model, self.optimizer))

    def resume_checkpoint(self, rng):
        model_state, optimizer_state = self._save_and_load((self.model.state_dict(), self.optimizer.state_dict()))
        self.model, self.optimizer = self._create_model()
        self.model.load_state_dict(model_state)
        self.optimizer.load_state_dict(optimizer_state)

    def _create_model(self):
        torch.manual_seed(0)
        layers = [nn.Linear(WIDTH, WIDTH), nn.LayerNorm(WIDTH), nn.Linear(WIDTH, WIDTH), nn.GELU()]
        model = nn.Sequential(*layers, nn.Linear(WIDTH, 16))
        if self.policy:
            fp8plan.compile(model, self.policy, example_inputs=torch.ones(1, WIDTH))
        return model, self.optimizer_class(model.parameters())

    def _draw_matrix(self, rng, row_count):
        return torch.randn(row_count, WIDTH, generator=torch.Generator().manual_seed(rng.getrandbits(32)))

    def _save_and_load(self, value):
        file = io.BytesIO()
        torch.save(value, file)
        file.seek(0)
        return torch.load(file, weights_only=False)


OPERATIONS = [name for name in vars(Run) if not name.startswith("_")] + ["run_backward", "step_optimizer"] * 3
# A large `eps` makes an update proportional to its gradient. Otherwise FP8's error would flip the smallest ones.
OPTIMIZERS = {
    "AdamW": lambda parameters: torch.optim.AdamW(parameters, 0.02, eps=0.1),
    "SGD": lambda parameters: torch.optim.SGD(parameters, 0.05, momentum=0.5),
    "RMSprop": lambda parameters: torch.optim.RMSprop(parameters, 0.01, eps=0.1),
}


@pytest.mark.parametrize("preset", ["o2", "o3"])
@pytest.mark.parametrize(
    "seed", [seed if seed < 3 else pytest.param(seed, marks=pytest.mark.full) for seed in range(18)]
)
def test_compiled_model_follows_plain_pytorch_through_random_operations(seed, preset):
    create_optimizer = list(OPTIMIZERS.values())[seed % len(OPTIMIZERS)]
    runs = [Run(policy, create_optimizer) for policy in (make_fp8_policy(preset), None)]
    operations = random.Random(seed).choices(OPERATIONS, k=OPERATION_COUNT)
    for index, operation in enumerate(operations):
        print(operation)  # pytest shows the sequence of a failed test
        before = [fp8plan.master_state_dict(run.model, run.optimizer) for run in runs]
        actual, expected = (getattr(run, operation)(random.Random(f"{seed} {index}")) for run in runs)
        if actual or expected:
            assert_gradients_close(actual, expected, tolerance=0.3, total_tolerance=0.2)
        after = [fp8plan.master_state_dict(run.model, run.optimizer) for run in runs]
        for name, expected_weight in after[1].items():
            actual_change, expected_change = (new[name] - old[name] for new, old in zip(after, before, strict=True))
            bf16_error = 2**-8 * expected_weight.norm()  # freezing and `state_dict` round a weight once
            assert (actual_change - expected_change).norm() <= 0.3 * expected_change.norm() + bf16_error, name

    for run in runs:
        run.model.requires_grad_(True)
        run.run_backward(random.Random(seed))
        run.optimizer.step()
    actual, expected = (run.run_forward(random.Random(seed))["output"] for run in runs)
    assert compute_relative_error(actual, expected) < 0.1
    assert fp8plan.verify(runs[0].model).fp8_matmuls >= 2
