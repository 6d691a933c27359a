"""The Adam optimizers of bitsandbytes and torchao on a compiled model. Each test skips without its package."""

import copy
import io
import pkgutil

import pytest
import torch
from torch import nn, optim

import fp8plan
from tests.support import build_llama, compute_relative_error, make_batch, make_fp8_policy

pytestmark = [pytest.mark.usefixtures("eager"), pytest.mark.filterwarnings("ignore:Paged optimizers")]

INPUTS = torch.randn(16, 64, generator=torch.Generator().manual_seed(0))
BITSANDBYTES_ADAMW = "bitsandbytes.optim:AdamW8bit"
TORCHAO_ADAMW = "torchao.optim:AdamW8bit"


def import_class(class_path):
    pytest.importorskip(class_path.partition(":")[0])
    return pkgutil.resolve_name(class_path)


@pytest.fixture
def override_manager():
    manager = import_class("bitsandbytes.optim:GlobalOptimManager").get_instance()
    manager.initialize()
    yield manager
    manager.initialize()


def create_model(preset="o2"):
    """Return an MLP whose matrices are large enough for both packages to quantize their moments."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 64)).bfloat16().float()
    return model if preset is None else fp8plan.compile(model, make_fp8_policy(preset), example_inputs=INPUTS)


def run_steps(model, optimizer, step_count=3):
    scheduler = optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    for _ in range(step_count):
        optimizer.zero_grad()
        model(INPUTS).float().square().mean().backward()
        optimizer.step()
        scheduler.step()


def assert_masters_identical(actual_run, expected_run):
    actual, expected = fp8plan.master_state_dict(*actual_run), fp8plan.master_state_dict(*expected_run)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def save_and_load(state_dict):
    file = io.BytesIO()
    torch.save(state_dict, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


@pytest.mark.parametrize(
    "class_path",
    [
        *(f"bitsandbytes.optim:{name}" for name in ("AdamW8bit", "PagedAdamW8bit", "PagedAdamW32bit", "Adam8bit")),
        *(f"torchao.optim:{name}" for name in ("AdamW8bit", "AdamW4bit", "AdamWFp8", "Adam8bit")),
    ],
)
def test_step_matches_update_of_package(class_path):
    optimizer_class = import_class(class_path)
    options = {"lr": 1e-2, "betas": (0.8, 0.95), "eps": 0.1, "weight_decay": 2.0}
    model = fp8plan.compile(nn.Linear(16, 16).bfloat16().float(), "bf16")
    # Neither package quantizes the moments of so small a parameter, so they give an exact reference.
    references = [nn.Parameter(parameter.detach().float()) for parameter in model.parameters()]
    initial_weights = [reference.detach().clone() for reference in references]
    optimizers = [optimizer_class(parameters, **options) for parameters in (model.parameters(), references)]
    schedulers = [optim.lr_scheduler.ExponentialLR(optimizer, 0.5) for optimizer in optimizers]
    model(torch.ones(1, 16))
    for _ in range(4):
        for parameter, reference in zip(model.parameters(), references, strict=True):
            parameter.grad = torch.randn_like(parameter)
            reference.grad = parameter.grad.float()
        for optimizer, scheduler in zip(optimizers, schedulers, strict=True):
            optimizer.step()
            scheduler.step()
    masters = fp8plan.master_state_dict(model, optimizers[0]).values()
    for master, reference, initial_weight in zip(masters, references, initial_weights, strict=True):
        assert compute_relative_error(master - initial_weight, reference - initial_weight) < 1e-4


@pytest.mark.parametrize("class_path", [BITSANDBYTES_ADAMW, TORCHAO_ADAMW])
def test_step_and_resume_are_identical_to_planned_adamw(class_path):
    optimizer_class = import_class(class_path)
    reference_model, model, resumed_model = (create_model() for _ in range(3))
    lr = 2**-10  # torchao stores it in fp32
    reference_optimizer = optim.AdamW(reference_model.parameters(), lr)
    optimizer, resumed_optimizer = (optimizer_class(module.parameters(), lr) for module in (model, resumed_model))
    for run in ((reference_model, reference_optimizer), (model, optimizer)):
        run_steps(*run)
        for state in run[1].state.values():
            state["step"].fill_(1001)  # not representable in bf16, to which bitsandbytes would cast it
    resumed_model.load_state_dict(model.state_dict())
    resumed_optimizer.load_state_dict(save_and_load(optimizer.state_dict()))
    run_steps(reference_model, reference_optimizer)
    run_steps(resumed_model, resumed_optimizer)
    assert_masters_identical((resumed_model, resumed_optimizer), (reference_model, reference_optimizer))
    assert fp8plan.verify(resumed_model).fp8_matmuls > 0
    assert fp8plan.verify(resumed_model).state_bytes == fp8plan.plan_of(resumed_model).memory.state_bytes


@pytest.mark.parametrize("is_loaded", [True, False])
@pytest.mark.parametrize("class_path", [BITSANDBYTES_ADAMW, TORCHAO_ADAMW, "torchao.optim:AdamWFp8"])
def test_quantized_state_of_package_continues_as_in_package(class_path, is_loaded):
    optimizer_class = import_class(class_path)
    reference_model = create_model(None)
    reference_optimizer = optimizer_class(reference_model.parameters())
    run_steps(reference_model, reference_optimizer)
    checkpoint = save_and_load(reference_optimizer.state_dict())
    model = copy.deepcopy(reference_model)
    optimizer = optimizer_class(model.parameters())
    if is_loaded:
        fp8plan.compile(model, "bf16", example_inputs=INPUTS)
    optimizer.load_state_dict(checkpoint)
    if not is_loaded:
        fp8plan.compile(model, "bf16", example_inputs=INPUTS)
    initial_weights = copy.deepcopy(reference_model.state_dict())
    for parameter, reference in zip(model.parameters(), reference_model.parameters(), strict=True):
        parameter.grad = reference.grad.to(parameter.dtype)
        reference.grad = parameter.grad.float()
    optimizer.step()
    reference_optimizer.step()
    masters = fp8plan.master_state_dict(model, optimizer)
    for name, expected in reference_model.state_dict().items():
        assert compute_relative_error(masters[name] - initial_weights[name], expected - initial_weights[name]) < 1e-3


@pytest.mark.parametrize(
    ("corrupt_state", "message"),
    [
        (lambda state: state.pop("absmax2"), 'lacks "absmax2"'),
        (lambda state: state.pop("state2"), 'lacks "state2"'),
        (lambda state: state.update(absmax1=torch.ones(2)), '"absmax1" of shape'),
        (lambda state: state["state1"].zero_(), 'zeroed "state1"'),
        (lambda state: state["absmax2"].zero_(), 'zeroed "exp_avg_sq"'),
        (lambda state: state["absmax1"].fill_(torch.nan), 'non-finite "exp_avg"'),
    ],
)
def test_bitsandbytes_load_rejects_damaged_state_by_name(corrupt_state, message):
    optimizer_class = import_class(BITSANDBYTES_ADAMW)
    source_model = create_model(None)
    source_optimizer = optimizer_class(source_model.parameters())
    run_steps(source_model, source_optimizer, 1)
    corrupt_state(source_optimizer.state[source_model[2].weight])
    optimizer = optimizer_class(create_model().parameters())
    with pytest.raises(fp8plan.Fp8PlanError, match=rf"2\.weight .*{message}"):
        optimizer.load_state_dict(source_optimizer.state_dict())
    assert not optimizer.state


def test_bitsandbytes_overrides_apply_to_their_parameters(override_manager):
    reference_model, model = create_model(), create_model()
    unplanned_parameter = nn.Parameter(torch.zeros(3))
    parameters = [*model.parameters(), unplanned_parameter]
    override_manager.override_config(model[0].weight, key_value_dict={"lr": 0.25, "betas": (0.5, 0.6)})
    override_manager.register_parameters(parameters)
    override_manager.register_module_override(model[2], "bias", {"weight_decay": 5.0, "optim_bits": 32})
    optimizer = import_class(BITSANDBYTES_ADAMW)(parameters)
    groups = [{"params": [parameter]} for parameter in reference_model.parameters()]
    groups[0] |= {"lr": 0.25, "betas": (0.5, 0.6)}
    groups[3] |= {"weight_decay": 5.0}
    reference_optimizer = optim.AdamW(groups)
    for trained_model in (reference_model, model):
        trained_model(INPUTS).float().square().mean().backward()
    unplanned_parameter.grad = torch.ones(3)
    for _ in range(2):
        optimizer.step()
        reference_optimizer.step()
    assert_masters_identical((model, optimizer), (reference_model, reference_optimizer))
    assert unplanned_parameter.tolist() == pytest.approx([-2e-3] * 3, rel=1e-3)


def test_bitsandbytes_override_of_unsupported_option_is_rejected(override_manager):
    model = create_model()
    override_manager.override_config(model[0].weight, "skip_zeros", True)
    with pytest.raises(fp8plan.Fp8PlanError, match="skip_zeros=True"):
        run_steps(model, import_class(BITSANDBYTES_ADAMW)(model.parameters()))


@pytest.mark.parametrize("class_name", ["LAMB8bit", "Lion8bit", "AdEMAMix8bit"])
def test_bitsandbytes_optimizer_other_than_adam_steps_fp32_weights(class_name):
    model = create_model()
    initial_loss = create_model(None)(INPUTS).square().mean()
    optimizer = import_class(f"bitsandbytes.optim:{class_name}")(model.parameters())
    run_steps(model, optimizer)
    assert model(INPUTS).square().mean() < initial_loss
    assert model[0].weight.dtype == torch.float32
    assert fp8plan.verify(model).fp8_matmuls == 1  # the second layer is the head


@pytest.mark.full
@pytest.mark.parametrize("optimizer_name", ["adamw_8bit", "paged_adamw_8bit", "paged_adamw_32bit", "adamw_torch_8bit"])
def test_trainer_trains_and_resumes_with_named_optimizer(tmp_path, request, optimizer_name):
    transformers = pytest.importorskip("transformers")
    if "torch" in optimizer_name:
        pytest.importorskip("torchao")
    else:
        request.getfixturevalue("override_manager")
    rows = [{"input_ids": input_ids, "labels": input_ids} for input_ids in make_batch()["input_ids"]]

    def run_trainer(name, checkpoint=None):
        model = fp8plan.compile(build_llama(), make_fp8_policy())
        settings = {"max_steps": 2, "save_steps": 1, "learning_rate": 2**-10, "weight_decay": 0.1, "use_cpu": True}
        arguments = transformers.TrainingArguments(tmp_path / name, optim=name, **settings)
        trainer = transformers.Trainer(model, arguments, train_dataset=rows)
        trainer.train(checkpoint)
        assert fp8plan.verify(model).fp8_matmuls == 14
        return model, trainer.optimizer

    expected_run = run_trainer("adamw_torch")
    assert_masters_identical(run_trainer(optimizer_name), expected_run)
    assert_masters_identical(run_trainer(optimizer_name, str(tmp_path / optimizer_name / "checkpoint-1")), expected_run)
