import copy
import pickle

import pytest
import torch
from torch.nn.utils import parameters_to_vector
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

import fp8plan
from fp8plan.runtime.parameters.fp8_weight import get_stored_weight
from tests.support import ResidualNet, build_llama, compute_relative_error, make_batch, make_fp8_policy, train_steps

pytestmark = pytest.mark.usefixtures("eager")

DECAY = 0.999


def create_moving_average(model, **options):
    return AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(DECAY), **options)


@pytest.mark.parametrize("use_buffers", [False, True])
@pytest.mark.parametrize("creation_time", ["before", "after"])
def test_averaged_model_follows_the_weights_as_in_fp32(device, creation_time, use_buffers):
    model = build_llama(tie_word_embeddings=True).to(device)
    model.model.layers[0].mlp.requires_grad_(False)
    early_average = create_moving_average(model, use_buffers=use_buffers)
    fp8plan.compile(model, make_fp8_policy("o3"))
    assert get_stored_weight(model.model.layers[0].mlp.up_proj.weight).dtype == torch.float8_e4m3fn
    average = early_average if creation_time == "before" else create_moving_average(model, use_buffers=use_buffers)
    optimizer = torch.optim.AdamW(model.parameters())
    average.update_parameters(model)
    initial = {name: value.double() for name, value in model.state_dict().items()}
    expected = copy.deepcopy(initial)
    for step in range(4):
        train_steps(model, optimizer, [step])
        average.update_parameters(model)
        average(**make_batch(device=device))  # a call must not plan it again
        for name, value in model.state_dict().items():
            expected[name].lerp_(value.double(), 1 - DECAY)

    def compute_change(state):
        return torch.cat([(state[name] - initial[name]).flatten() for name in initial])

    assert compute_relative_error(compute_change(average.module.state_dict()), compute_change(expected)) < 0.01
    assert fp8plan.verify(model).fp8_matmuls


@pytest.mark.parametrize("average_kind", ["a deep copy", "diffusers"])
def test_deep_copy_and_diffusers_averages_follow_the_weights(device, average_kind):
    diffusers = pytest.importorskip("diffusers.training_utils")
    model = fp8plan.compile(build_llama().to(device), make_fp8_policy("o3"))
    model_copy = copy.deepcopy(model)
    shadows = diffusers.EMAModel(model.parameters(), DECAY, min_decay=DECAY)
    averaged = list(model_copy.parameters()) if average_kind == "a deep copy" else shadows.shadow_params
    optimizer = torch.optim.AdamW(model.parameters())
    initial = parameters_to_vector(averaged).detach().double()
    shadows.optimization_step = 9
    expected = initial
    for step in range(4):
        train_steps(model, optimizer, [step])
        shadows.step(model.parameters())
        with torch.no_grad():
            model_copy(**make_batch(device=device))
            for copied, trained in zip(model_copy.parameters(), model.parameters(), strict=True):
                copied.data.mul_(DECAY).add_(trained.data, alpha=1 - DECAY)
            expected = expected.lerp(parameters_to_vector(model.parameters()).double(), 1 - DECAY)
    assert compute_relative_error(parameters_to_vector(averaged) - initial, expected - initial) < 0.05
    assert fp8plan.verify(model).fp8_matmuls == 15


def test_deep_copy_is_the_fp32_model_until_it_is_trained():
    model_copy = copy.deepcopy(fp8plan.compile(build_llama(), make_fp8_policy()))
    with torch.no_grad():
        assert model_copy(**make_batch()).loss == build_llama()(**make_batch()).loss
    train_steps(model_copy, torch.optim.AdamW(model_copy.parameters()), 1)
    assert model_copy.dtype == torch.bfloat16
    assert fp8plan.verify(model_copy).fp8_matmuls == 14


def test_averaged_model_loads_without_rounding():
    model = fp8plan.compile(build_llama(), make_fp8_policy())
    saved = AveragedModel(build_llama()).state_dict()
    average = AveragedModel(model)
    average.load_state_dict(saved)
    torch.testing.assert_close(average.state_dict(), saved, rtol=0, atol=0)
    torch.testing.assert_close(average(**make_batch()).loss, build_llama()(**make_batch()).loss)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_averaged_model_keeps_the_input_and_output_dtype(device, dtype):
    x = torch.randn(4, 32).to(device, dtype)
    model = fp8plan.compile(ResidualNet().to(device, dtype), make_fp8_policy(), example_inputs=x)
    average = pickle.loads(pickle.dumps(AveragedModel(model)))
    average.update_parameters(model)
    assert {p.dtype for p in average.parameters()} == {torch.float32}
    assert average(x).dtype == dtype
    assert compute_relative_error(average(x), model(x)) < 0.05


def test_averaged_model_of_an_uncompiled_model_is_unchanged():
    fp8plan.compile(build_llama(), make_fp8_policy())
    average = AveragedModel(uncompiled_model := ResidualNet().bfloat16())
    average.update_parameters(uncompiled_model)
    assert {p.dtype for p in average.parameters()} == {torch.bfloat16}
