"""Which optimizer checkpoints load and which are rejected, directly and through `torch.distributed.checkpoint`."""

import copy
import functools

import pytest
import torch
from torch import nn, optim
from torch.distributed import checkpoint as dcp
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict

import fp8plan
from tests.support import compute_relative_error, make_fp8_policy

pytestmark = [pytest.mark.usefixtures("eager"), pytest.mark.filterwarnings("ignore:torch.distributed is")]

FLATTENED = StateDictOptions(flatten_optimizer_state_dict=True)
INPUT_IDS = torch.arange(16)
"""The other half of the embedding's rows never has a gradient."""


def create_run(preset="o2", create_optimizer=optim.AdamW):
    """Return a small model and its optimizer. A `preset` of `None` leaves the model uncompiled."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(32, 32), nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 32))
    if preset is not None:
        fp8plan.compile(model, make_fp8_policy(preset), example_inputs=INPUT_IDS)
    return model, create_optimizer(model.parameters())


def run_steps(model, optimizer, step_count=2, loss_factor=1.0):
    for _ in range(step_count):
        (model(INPUT_IDS).float().square().mean() * loss_factor).backward()
        optimizer.step()
        optimizer.zero_grad()


@functools.cache
def get_trained_run(preset):
    """Return a model and its optimizer after two steps. Tests must not modify them."""
    run = create_run(preset)
    run_steps(*run)
    return run


def assert_runs_continue_identically(resumed_run, original_run):
    run_steps(*resumed_run)
    run_steps(*original_run)
    actual, expected = fp8plan.master_state_dict(*resumed_run), fp8plan.master_state_dict(*original_run)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def load_distributed_checkpoint(run, path, options=None):
    model_state, optimizer_state = get_state_dict(*run, options=options)
    state_dict = {"model": model_state, "optimizer": optimizer_state}
    dcp.load(state_dict, checkpoint_id=path)
    set_state_dict(*run, model_state_dict=model_state, optim_state_dict=state_dict["optimizer"], options=options)


def save_distributed_checkpoint(state_dicts, path):
    dcp.save(dict(zip(("model", "optimizer"), state_dicts, strict=True)), checkpoint_id=path)


@pytest.mark.parametrize(
    ("preset", "create_optimizer"),
    [("o2", optim.AdamW), ("o1", optim.AdamW), ("o2", functools.partial(optim.SGD, momentum=0.9))],
)
def test_flattened_checkpoint_resumes_exactly(tmp_path, preset, create_optimizer):
    original_run, resumed_run = create_run(preset, create_optimizer), create_run(preset, create_optimizer)
    run_steps(*original_run)
    save_distributed_checkpoint(get_state_dict(*original_run, options=FLATTENED), tmp_path)
    load_distributed_checkpoint(resumed_run, tmp_path, FLATTENED)
    assert_runs_continue_identically(resumed_run, original_run)


@pytest.mark.parametrize(("source_preset", "target_preset"), [(None, "o2"), ("o2", "o1")])
def test_flattened_checkpoint_of_other_formats_is_converted(source_preset, target_preset):
    source_run, (model, optimizer) = get_trained_run(source_preset), create_run(target_preset)
    model_state, optimizer_state = get_state_dict(*source_run, options=FLATTENED)
    set_state_dict(model, optimizer, model_state_dict=model_state, optim_state_dict=optimizer_state, options=FLATTENED)
    actual_states = fp8plan.stock_state_dict(optimizer)["state"]
    for index, expected_state in fp8plan.stock_state_dict(source_run[1])["state"].items():
        for key, expected in expected_state.items():
            assert compute_relative_error(actual_states[index][key], expected) < 0.04, (index, key)


def test_flattened_checkpoint_without_moment_is_rejected():
    model, optimizer = create_run()
    model_state, optimizer_state = get_state_dict(*get_trained_run("o2"), options=FLATTENED)
    del optimizer_state["state.1.weight.variance"], optimizer_state["state.1.weight.variance_scale"]
    with pytest.raises(fp8plan.Fp8PlanError, match=r'1\.weight lacks "variance"'):
        set_state_dict(
            model, optimizer, model_state_dict=model_state, optim_state_dict=optimizer_state, options=FLATTENED
        )


def test_distributed_checkpoint_of_8_bit_moments_is_not_misread_as_floats(tmp_path):
    save_distributed_checkpoint(get_state_dict(*get_trained_run("o2")), tmp_path)
    run = create_run("o1")
    with pytest.raises(fp8plan.Fp8PlanError, match="8-bit data that was cast"):
        load_distributed_checkpoint(run, tmp_path)
    with pytest.raises(fp8plan.Fp8PlanError, match="8-bit data that was cast"):  # `dcp.load` wrote in place
        run_steps(*run)


def remove_entries(*keys):
    return lambda state: [state.pop(key) for key in keys]


def zero_entries(*keys):
    return lambda state: [state[key].zero_() for key in keys]


def set_last_element(key, value):
    return lambda state: state[key].view(-1)[-1:].fill_(value)


@pytest.mark.parametrize(
    ("preset", "corrupt_state", "message"),
    [
        ("o2", remove_entries("variance", "variance_scale"), 'lacks "variance"'),
        ("o2", remove_entries("momentum", "momentum_scale"), 'lacks "momentum"'),
        ("o2", remove_entries("momentum", "momentum_scale", "variance", "variance_scale"), 'lacks "momentum"'),
        ("o2", remove_entries("step"), 'lacks "step"'),
        ("o2", zero_entries("momentum"), 'zeroed "momentum"'),
        ("o2", zero_entries("momentum_scale"), 'zeroed "momentum_scale"'),
        ("o2", zero_entries("variance"), 'zeroed "variance"'),
        ("o2", zero_entries("variance_scale"), 'zeroed "variance_scale"'),
        ("o2", zero_entries("variance", "variance_scale"), 'zeroed "variance"'),
        ("o2", zero_entries("momentum", "momentum_scale", "variance", "variance_scale"), 'zeroed "momentum_scale"'),
        ("o2", set_last_element("variance_scale", 0), 'zeroed "variance_scale"'),
        ("o2", set_last_element("momentum", 0xFF), 'non-finite "momentum"'),
        ("o2", set_last_element("momentum_scale", torch.nan), 'non-finite or negative "momentum_scale"'),
        ("o2", set_last_element("variance_scale", torch.inf), 'non-finite or negative "variance_scale"'),
        ("o2", set_last_element("step", torch.nan), '"step" of nan'),
        ("o1", zero_entries("momentum"), 'zeroed "momentum"'),
        ("o1", zero_entries("variance"), 'zeroed "variance"'),
        ("o1", set_last_element("momentum", -torch.inf), 'non-finite "momentum"'),
        ("o1", set_last_element("variance", torch.nan), 'non-finite "variance"'),
        ("o1", set_last_element("variance", -1), 'negative "variance"'),
        (None, remove_entries("exp_avg_sq"), 'lacks "variance" .*"exp_avg_sq"'),
        (None, zero_entries("exp_avg"), 'zeroed "exp_avg"'),
        (None, zero_entries("exp_avg_sq"), 'zeroed "exp_avg_sq"'),
        (None, set_last_element("exp_avg", torch.nan), 'non-finite "exp_avg"'),
    ],
)
def test_load_rejects_damaged_moment_by_name_without_changes(preset, corrupt_state, message):
    checkpoint = copy.deepcopy(get_trained_run(preset)[1].state_dict())
    checkpoint["param_groups"][0]["lr"] = 0.5
    corrupt_state(checkpoint["state"][3])
    _, optimizer = get_trained_run("blockwise")
    expected = copy.deepcopy(optimizer.state_dict())
    with pytest.raises(fp8plan.Fp8PlanError, match=rf"3\.weight .*{message}"):
        optimizer.load_state_dict(checkpoint)
    torch.testing.assert_close(optimizer.state_dict()["state"], expected["state"], rtol=0, atol=0)
    assert optimizer.param_groups[0]["lr"] == expected["param_groups"][0]["lr"]


@pytest.mark.parametrize("preset", ["o2", "o1"])
@pytest.mark.parametrize(
    ("create_optimizer", "loss_factors"),
    [
        pytest.param(optim.AdamW, (), id="before the first step"),
        pytest.param(optim.AdamW, (1,), id="unused embedding rows"),
        pytest.param(optim.AdamW, (0, 0), id="zero gradients"),
        pytest.param(optim.AdamW, (1e-25,), id="variance underflows"),
        pytest.param(functools.partial(optim.AdamW, betas=(0.0, 0.9)), (1, 0), id="beta1 is zero"),
        pytest.param(functools.partial(optim.AdamW, betas=(0.9, 0.0)), (1, 0), id="beta2 is zero"),
        pytest.param(functools.partial(optim.AdamW, betas=(1e-20, 0.9)), (1, 0, 0, 0), id="momentum underflows"),
        pytest.param(optim.SGD, (1,), id="no moments"),
    ],
)
def test_load_accepts_legitimate_zeros(preset, create_optimizer, loss_factors):
    original_run, resumed_run = create_run(preset, create_optimizer), create_run(preset, create_optimizer)
    for loss_factor in loss_factors:
        run_steps(*original_run, 1, loss_factor)
    resumed_run[0].load_state_dict(fp8plan.master_state_dict(*original_run))
    resumed_run[1].load_state_dict(original_run[1].state_dict())
    actual, expected = (fp8plan.stock_state_dict(optimizer)["state"] for _, optimizer in (resumed_run, original_run))
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def test_load_accepts_empty_parameter_and_parameter_without_state():
    model, _ = create_run(None)
    model.empty = nn.Parameter(torch.empty(0, 32))
    model.unused = nn.Parameter(torch.ones(32, 32))
    fp8plan.compile(model, make_fp8_policy(), example_inputs=INPUT_IDS)
    optimizer = optim.AdamW(model.parameters())
    model.empty.grad = torch.zeros_like(model.empty)
    run_steps(model, optimizer, 1)
    optimizer.load_state_dict(optimizer.state_dict())
    assert optimizer.state[model.empty]["step"] == 1
    assert model.unused not in optimizer.state
