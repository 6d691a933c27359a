"""The interception of torch's optimizers, and the step on planned state."""

import copy
import gc
import logging
import weakref
from functools import partial

import pytest
import torch
from torch import nn, optim

import fp8plan
from fp8plan.runtime.optim import algorithms
from tests.support import (
    ResidualNet,
    build_llama,
    compute_relative_error,
    is_bitwise_equal,
    make_batch,
    make_fp8_policy,
    train_steps,
)

pytestmark = pytest.mark.usefixtures("eager")


def flatten_state_dict(state_dict):
    return torch.cat([value.float().flatten() for value in state_dict.values()])


def make_param_groups(model):
    """Return a group of the matrices, and one of the other parameters with different hyperparameters."""
    matrices = [parameter for parameter in model.parameters() if parameter.ndim == 2]
    vectors = [parameter for parameter in model.parameters() if parameter.ndim != 2]
    return [{"params": matrices}, {"params": vectors, "lr": 3e-3, "weight_decay": 0.0}]


def create_stepped_linear():
    """Return a compiled linear layer that has gradients, and its AdamW after one step."""
    model = fp8plan.compile(nn.Linear(16, 16), "bf16")
    optimizer = optim.AdamW(model.parameters())
    model(torch.randn(4, 16)).sum().backward()
    optimizer.step()
    return model, optimizer


OPTIMIZER_FACTORIES = {
    "AdamW": lambda model: optim.AdamW(make_param_groups(model), 1e-3, betas=(0.8, 0.95), weight_decay=0.5),
    "Adam": lambda model: optim.Adam(make_param_groups(model), torch.tensor(1e-3), weight_decay=0.5, eps=1e-3),
    "maximize": lambda model: optim.AdamW(model.parameters(), maximize=True, fused=True),
    "SGD": lambda model: optim.SGD(make_param_groups(model), 1e-3, weight_decay=0.5),
    "dampened": lambda model: optim.SGD(make_param_groups(model), 1e-3, momentum=0.9, dampening=0.5),
    "Nesterov": lambda model: optim.SGD(make_param_groups(model), 1e-3, momentum=0.9, nesterov=True),
    "Muon": lambda model: optim.Muon(make_param_groups(model)[:1], 1e-3, adjust_lr_fn="match_rms_adamw"),
}


@pytest.mark.parametrize("optimizer_name", OPTIMIZER_FACTORIES)
@pytest.mark.parametrize(("preset", "tolerance"), [("bf16", 1e-4), ("o2", 0.08)])
def test_step_matches_native_fp32_update(device, optimizer_name, preset, tolerance):
    reference_model = ResidualNet().bfloat16().float().to(device)
    model = copy.deepcopy(reference_model)
    initial_weights = flatten_state_dict(reference_model.state_dict()).cpu()
    optimizer = OPTIMIZER_FACTORIES[optimizer_name](model)  # created before `compile`
    reference_optimizer = OPTIMIZER_FACTORIES[optimizer_name](reference_model)
    scheduler = optim.lr_scheduler.StepLR(optimizer, 2, 0.5)
    reference_scheduler = optim.lr_scheduler.StepLR(reference_optimizer, 2, 0.5)
    fp8plan.compile(model, make_fp8_policy(preset), example_inputs=torch.ones(1, 32))
    model(torch.ones(1, 32, device=device))
    for _ in range(6):
        for parameter, reference in zip(model.parameters(), reference_model.parameters(), strict=True):
            parameter.grad = torch.randn_like(parameter)
            reference.grad = parameter.grad.float()
        optimizer.step()
        reference_optimizer.step()
        scheduler.step()
        reference_scheduler.step()
    actual = flatten_state_dict(fp8plan.master_state_dict(model, optimizer)) - initial_weights
    expected = flatten_state_dict(reference_model.state_dict()).cpu() - initial_weights
    if optimizer_name == "Muon":
        tolerance = max(tolerance, 0.04)  # it orthogonalizes in bf16
    assert compute_relative_error(actual, expected) < tolerance


def test_step_runs_closure_and_user_hooks():
    reference_model = fp8plan.compile(build_llama(), make_fp8_policy())
    expected_losses = train_steps(reference_model, optim.AdamW(reference_model.parameters()), 3)
    model = fp8plan.compile(build_llama(), make_fp8_policy())
    optimizer = fp8plan.AdamW(model.parameters())
    hook_arguments = []
    optimizer.register_step_post_hook(lambda stepped_optimizer, *_: hook_arguments.append(stepped_optimizer))

    def run_closure(step):
        optimizer.zero_grad()
        loss = model(**make_batch(step)).loss
        loss.backward()
        return loss

    assert [optimizer.step(partial(run_closure, step)).item() for step in range(3)] == expected_losses
    assert hook_arguments == [optimizer] * 3
    assert is_bitwise_equal(flatten_state_dict(model.state_dict()), flatten_state_dict(reference_model.state_dict()))


@pytest.mark.parametrize(
    ("preset", "is_fused", "should_clip"),
    [
        ("o2", False, False),
        ("o2", True, False),
        pytest.param("o2", True, True, marks=pytest.mark.full),
        pytest.param("bf16", False, False, marks=pytest.mark.full),
        pytest.param("bf16", True, False, marks=pytest.mark.full),
        ("bf16", True, True),
    ],
)
def test_grad_scaler_unscales_and_skips_overflow(device, preset, is_fused, should_clip):
    def compute_update(scaler, loss_factors):
        model = fp8plan.compile(build_llama().to(device), make_fp8_policy(preset))
        optimizer = optim.AdamW(model.parameters(), eps=1e-2, fused=is_fused)  # a large eps makes the scale matter
        for loss_factor in loss_factors:
            optimizer.zero_grad()
            scaler.scale(model(**make_batch(device=device)).loss * loss_factor).backward()
            if should_clip:
                scaler.unscale_(optimizer)
                nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            scaler.step(optimizer)
            scaler.update()
        initial_weights = flatten_state_dict(build_llama().bfloat16().state_dict())
        return flatten_state_dict(fp8plan.master_state_dict(model, optimizer)) - initial_weights

    scaler = torch.amp.GradScaler(device)
    actual = compute_update(scaler, (1.0, torch.inf, 1.0))
    assert scaler.get_scale() == 2**15
    disabled_scaler = torch.amp.GradScaler(device, enabled=False)
    expected = compute_update(disabled_scaler, (1.0, 1.0))
    assert disabled_scaler.get_scale() == 1
    assert compute_relative_error(actual, expected) < 0.01


def test_step_gives_unplanned_parameter_native_update():
    model = fp8plan.compile(build_llama(), make_fp8_policy())
    unplanned_parameter = nn.Parameter(torch.zeros(3))
    optimizer = optim.AdamW([*model.parameters(), unplanned_parameter], lr=0.25)
    (model(**make_batch()).loss + unplanned_parameter.sum()).backward()
    optimizer.step()
    assert unplanned_parameter.tolist() == pytest.approx([-0.25] * 3)
    assert "exp_avg" in optimizer.state[unplanned_parameter]
    assert optimizer.state[model.lm_head.weight]["variance"].dtype == torch.uint8


def test_step_supports_mixed_state_formats():
    rules = [
        {"match": "**.q_proj", "master": 16, "momentum": "fp8", "variance": "bf16"},
        {"match": "**.mlp", "master": 32, "momentum": "bf16", "variance": "fp32", "grad": "bf16"},
    ]
    model = fp8plan.compile(build_llama(), make_fp8_policy(rules=rules))
    optimizer = optim.AdamW(model.parameters())
    losses = train_steps(model, optimizer, 4)
    assert losses[-1] < losses[0]
    assert "master" not in optimizer.state[model.model.layers[0].self_attn.q_proj.weight]
    assert fp8plan.verify(model).state_bytes == fp8plan.plan_of(model).memory.state_bytes


def test_step_rejects_unsupported_option_beside_planned_state():
    model, optimizer = create_stepped_linear()
    expected = flatten_state_dict(model.state_dict())
    optimizer.param_groups[0]["amsgrad"] = True
    with pytest.raises(fp8plan.Fp8PlanError, match="amsgrad=True"):
        optimizer.step()
    assert torch.equal(flatten_state_dict(model.state_dict()), expected)


def test_step_applies_sparse_gradients():
    model = fp8plan.compile(nn.Embedding(8, 16, sparse=True), make_fp8_policy())
    expected = model.weight.detach().clone()
    expected[1] -= 0.5
    optimizer = optim.SGD(model.parameters(), 0.25)
    model(torch.tensor([1, 1])).sum().backward()
    optimizer.step()
    assert model.weight.dtype == torch.bfloat16
    assert compute_relative_error(fp8plan.master_state_dict(model)["weight"], expected) < 1e-4


def test_step_counts_follow_deleted_state_and_missing_grad():
    model = fp8plan.compile(build_llama(), make_fp8_policy())
    optimizer = optim.AdamW(model.parameters())
    train_steps(model, optimizer, 2)
    del optimizer.state[model.lm_head.weight]
    model.model.norm.weight.grad = None
    optimizer.step()
    train_steps(model, optimizer, 1)
    assert optimizer.state[model.lm_head.weight]["step"] == 2
    assert optimizer.state[model.model.norm.weight]["step"] == 3
    assert optimizer.state[model.model.embed_tokens.weight]["step"] == 4


def test_step_hook_ignores_uncompiled_model():
    fp8plan.compile(build_llama(), make_fp8_policy())
    model = build_llama()
    losses = train_steps(model, optim.RMSprop(model.parameters(), 1e-3), 2)
    assert losses[1] < losses[0]


def test_fp8plan_adam_rejects_uncompiled_model():
    model = build_llama()
    with pytest.raises(fp8plan.Fp8PlanError, match=r"fp8plan\.compile"):
        train_steps(model, fp8plan.Adam(model.parameters()), 1)


def test_step_between_forward_and_backward_fails_version_check():
    model = fp8plan.compile(build_llama(), make_fp8_policy())
    optimizer = optim.AdamW(model.parameters())
    train_steps(model, optimizer, 1)
    loss = model(**make_batch()).loss
    optimizer.step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize(
    ("apply_change", "reason"),
    [
        (lambda bias, optimizer: optimizer.load_state_dict(optimizer.state_dict()), "no step is cached"),
        (lambda bias, optimizer: optimizer.add_param_group({"params": nn.Parameter(torch.ones(1))}), "groups"),
        (lambda bias, optimizer: setattr(bias, "grad", None), "a gradient appeared, disappeared"),
        (lambda bias, optimizer: setattr(bias, "data", bias.data.clone()), "storage was replaced"),
        (lambda bias, optimizer: optimizer.state.pop(bias), ": a parameter's state was"),
        (lambda bias, optimizer: optimizer.state[bias].pop("step"), "an entry of a parameter's state"),
        (lambda bias, optimizer: optimizer.state[bias]["step"].zero_(), "step count"),
        (lambda bias, optimizer: fp8plan.compile(nn.Linear(16, 16), "bf16"), "a plan was applied"),
    ],
)
def test_step_guard_logs_reason_for_each_rebuild(caplog, apply_change, reason):
    model, optimizer = create_stepped_linear()
    caplog.set_level(logging.DEBUG, "fp8plan.runtime.optim.step")
    optimizer.param_groups[0]["lr"] = 0.5
    optimizer.step()
    assert caplog.messages == []
    apply_change(model.bias, optimizer)
    optimizer.step()
    (message,) = caplog.messages
    assert reason in message


def test_optimizer_cache_does_not_keep_optimizer_alive():
    _, optimizer = create_stepped_linear()
    state_ref = weakref.ref(next(iter(optimizer.state.values()))["momentum"])
    del optimizer
    gc.collect()
    assert state_ref() is None


@pytest.mark.parametrize("reset_method", ["deepcopy", "__init__"])
def test_save_hook_is_registered_again_after_optimizer_loses_it(reset_method):
    model, optimizer = create_stepped_linear()
    if reset_method == "deepcopy":
        model, optimizer = copy.deepcopy((model, optimizer))
    else:
        optimizer.__init__(model.parameters())
    model(torch.randn(4, 16)).sum().backward()
    optimizer.step()
    assert len(optimizer._optimizer_state_dict_post_hooks) == 1


def test_find_algorithm_does_not_modify_fused_adam():
    fused_adam_class = type("FusedAdam", (optim.Optimizer,), {"__module__": "deepspeed.ops.adam.fused_adam"})
    optimizer = fused_adam_class([nn.Parameter(torch.ones(1))], {"bias_correction": True})
    optimizer.adam_w_mode = 1
    assert algorithms.find_algorithm(optimizer) is not None
    assert "decoupled_weight_decay" not in optimizer.param_groups[0]
    algorithms.normalize_param_groups(optimizer)
    assert optimizer.param_groups[0]["decoupled_weight_decay"] is True


class OptimizerContainer(optim.Optimizer):
    """Like torchtitan's container, it has the parameters of all its optimizers and no state of its own."""

    def __init__(self, *optimizers):
        self.optimizers = list(optimizers)
        groups = [group for optimizer in optimizers for group in optimizer.param_groups]
        super().__init__([parameter for group in groups for parameter in group["params"]], {})

    def step(self, closure=None):
        for optimizer in self.optimizers:
            optimizer.step()


class AveragingContainer(OptimizerContainer):
    """Like Lookahead, it also writes to the weights, through `.data` and from another method."""

    def step(self, closure=None):
        super().step()
        self.scale_weights()

    def scale_weights(self):
        for parameter in self.param_groups[0]["params"]:
            parameter.data *= 0.9999


def create_group_optimizers(model, vector_optimizer_class=optim.SGD):
    matrix_group, vector_group = make_param_groups(model)
    return optim.AdamW([matrix_group], 1e-5), vector_optimizer_class([vector_group])


@pytest.mark.parametrize("is_nested", [False, True])
def test_container_steps_exactly_as_its_optimizers_do(is_nested):
    reference_model, model = (fp8plan.compile(ResidualNet(), make_fp8_policy()) for _ in range(2))
    reference_optimizers = create_group_optimizers(reference_model)
    container = OptimizerContainer(*create_group_optimizers(model))
    if is_nested:
        container = OptimizerContainer(container)
    hook_calls = []
    container.register_step_pre_hook(lambda *_: hook_calls.append(None))
    for inputs in torch.randn(2, 16, 32):
        for trained_model in (reference_model, model):
            trained_model.zero_grad()
            trained_model(inputs).square().mean().backward()
        for optimizer in (*reference_optimizers, container):
            optimizer.step()
    actual = fp8plan.master_state_dict(model, container)
    expected = fp8plan.master_state_dict(reference_model, *reference_optimizers)
    assert is_bitwise_equal(flatten_state_dict(actual), flatten_state_dict(expected))
    assert len(hook_calls) == 2
    assert fp8plan.verify(model).fp8_matmuls > 0
    with pytest.raises(fp8plan.Fp8PlanError, match="wraps 2 optimizers"):
        fp8plan.stock_state_dict(container)


def test_initialize_accepts_container():
    model = ResidualNet()
    container = OptimizerContainer(*create_group_optimizers(model))
    assert fp8plan.initialize(model, container) == (model, container)


def create_container_with_extra_parameter(model):
    matrix_optimizer, _ = create_group_optimizers(model)
    container = OptimizerContainer(matrix_optimizer)
    container.add_param_group({"params": model.out.bias})
    return container


@pytest.mark.parametrize(
    ("create_container", "fp32_names"),
    [
        (lambda model: OptimizerContainer(*create_group_optimizers(model, optim.RMSprop)), {"out.bias"}),
        (lambda model: AveragingContainer(*create_group_optimizers(model)), {"out.weight", "out.bias"}),
        (create_container_with_extra_parameter, {"out.weight", "out.bias"}),
    ],
)
def test_container_with_unplanned_update_gets_fp32_weights(create_container, fp32_names):
    model = fp8plan.compile(ResidualNet(), make_fp8_policy())
    container = create_container(model)
    model(torch.randn(16, 32)).square().mean().backward()
    container.step()
    assert {name for name, p in model.out.named_parameters("out") if p.dtype == torch.float32} == fp32_names
    assert container.optimizers[0].state[model.out.weight]["momentum"].dtype == torch.uint8
    assert fp8plan.verify(model).fp8_matmuls > 0
