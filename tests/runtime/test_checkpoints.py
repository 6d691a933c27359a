"""Saving, loading, converting and exporting the training state."""

import copy
import io
import subprocess
import sys

import pytest
import torch
from torch import optim
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import fp8plan
from fp8plan.runtime.parameters import master_remainder
from tests.support import (
    ResidualNet,
    build_llama,
    compute_relative_error,
    is_bitwise_equal,
    make_batch,
    make_fp8_policy,
    train_steps,
)

RESUME_SCRIPT = """
import sys, torch, fp8plan
from tests.support import build_llama, make_fp8_policy, train_steps
path, device = sys.argv[1:]
torch.use_deterministic_algorithms(True)
checkpoint = torch.load(path, weights_only=True)
model = fp8plan.compile(build_llama().to(device), make_fp8_policy("o3"))
optimizer = torch.optim.AdamW(model.parameters())
optimizer.load_state_dict(checkpoint["optimizer"])
model.load_state_dict(checkpoint["model"])
train_steps(model, optimizer, range(10, 20))
fp8plan.verify(model)
torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, path)
"""


def train_llama(preset, step_count=3, device="cpu"):
    """Return a trained Llama and its AdamW. A `preset` of `None` leaves the model uncompiled."""
    model = build_llama().to(device)
    if preset is not None:
        fp8plan.compile(model, make_fp8_policy(preset))
    optimizer = optim.AdamW(model.parameters())
    train_steps(model, optimizer, step_count)
    return model, optimizer


def export_moments(optimizer, native_key):
    """Return one moment of all parameters, as `stock_state_dict` exports it, in one vector."""
    states = fp8plan.stock_state_dict(optimizer)["state"].values()
    return torch.cat([state[native_key].flatten() for state in states])


def save_and_load_model(model):
    file = io.BytesIO()
    torch.save(model, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def assert_tensors_identical(actual, expected):
    for name, value in expected.items():
        assert is_bitwise_equal(actual[name], value), name


def assert_masters_close(model, optimizer, expected, tolerance):
    actual = fp8plan.master_state_dict(model, optimizer)
    for name, value in expected.items():
        assert compute_relative_error(actual[name], value) < tolerance, name


@pytest.fixture
def deterministic():
    """Without this, attention on a GPU sums in any order, and Inductor selects its reductions by timing them."""
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.fixture(scope="module")
def o2_checkpoint():
    """The optimizer's `state_dict` after one step under `o2`. Tests must not modify it."""
    with torch.compiler.set_stance("force_eager"):
        _, optimizer = train_llama("o2", 1)
    return optimizer.state_dict()


@pytest.fixture(scope="module")
def o2_run():
    """A model and its optimizer after three steps under `o2`. Tests must not modify them."""
    with torch.compiler.set_stance("force_eager"):
        return train_llama("o2")


@pytest.mark.full
@pytest.mark.usefixtures("deterministic")
def test_resume_in_new_process_is_bitwise_identical(device, tmp_path, request):
    torch.compiler.reset()  # graphs compiled for other shapes would differ from the new process's in their last bits
    model, optimizer = train_llama("o3", 10, device)
    path = tmp_path / "checkpoint.pt"
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, path)
    subprocess.run([sys.executable, "-c", RESUME_SCRIPT, path, device], check=True, cwd=request.config.rootpath)
    train_steps(model, optimizer, range(10, 20))
    resumed = torch.load(path, weights_only=True)
    assert_tensors_identical(resumed["model"], model.state_dict())
    for key, state in optimizer.state_dict()["state"].items():
        assert_tensors_identical(resumed["optimizer"]["state"][key], state)


@pytest.mark.usefixtures("eager")
class TestLoadStateDict:
    @pytest.mark.parametrize(
        ("source_preset", "target_preset", "tolerance"),
        [
            pytest.param(None, "bf16", 1e-7, marks=pytest.mark.full),
            (None, "o2", 0.04),
            ("o2", "o1", 1e-7),
            pytest.param("o1", "o2", 0.04, marks=pytest.mark.full),
            pytest.param("o2", "blockwise", 0.003, marks=pytest.mark.full),
        ],
    )
    def test_load_converts_native_state_and_other_policies(self, source_preset, target_preset, tolerance):
        source_model, source_optimizer = train_llama(source_preset)
        model = fp8plan.compile(build_llama(), make_fp8_policy(target_preset))
        model.load_state_dict(source_model.state_dict())
        optimizer = optim.AdamW(model.parameters())
        optimizer.load_state_dict(source_optimizer.state_dict())
        for native_key in ("exp_avg", "exp_avg_sq"):
            actual = export_moments(optimizer, native_key)
            expected = export_moments(source_optimizer, native_key)
            assert compute_relative_error(actual, expected) < tolerance
        if source_preset is not None:
            actual = fp8plan.master_state_dict(model, optimizer)["lm_head.weight"]
            expected = fp8plan.master_state_dict(source_model, source_optimizer)["lm_head.weight"]
            assert compute_relative_error(actual, expected) < 2e-5
        actual_losses = train_steps(model, optimizer, range(3, 6))
        expected_losses = train_steps(source_model, source_optimizer, range(3, 6))
        assert actual_losses == pytest.approx(expected_losses, rel=0.005)
        assert fp8plan.verify(model).state_bytes == fp8plan.plan_of(model).memory.state_bytes

    def test_load_works_before_first_batch(self):
        def run_step(model, optimizer):
            optimizer.zero_grad()
            model(torch.ones(4, 32)).square().sum().backward()
            optimizer.step()

        source_model = fp8plan.compile(ResidualNet(), make_fp8_policy())
        source_optimizer = optim.AdamW(source_model.parameters())
        model = fp8plan.compile(ResidualNet(), make_fp8_policy())
        optimizer = optim.AdamW(model.parameters())
        run_step(source_model, source_optimizer)
        model.load_state_dict(source_model.state_dict())
        optimizer.load_state_dict(source_optimizer.state_dict())
        run_step(source_model, source_optimizer)
        run_step(model, optimizer)
        assert list(model.state_dict()) == list(source_model.state_dict())
        assert_tensors_identical(model.state_dict(), source_model.state_dict())

    @pytest.mark.parametrize(
        ("corrupt_checkpoint", "message"),
        [
            (lambda saved: saved["state"][1].pop("momentum_scale"), r'q_proj\.weight lacks "momentum_scale"'),
            (lambda saved: saved["state"][1].pop("variance"), 'no "variance"'),
            (lambda saved: saved["state"][1].update(master=torch.zeros(3, dtype=torch.int8)), "not have its shape"),
            (lambda saved: saved["state"][1].update(variance_scale=torch.zeros(64, 1)), "unknown format"),
            (
                lambda saved: saved["state"][1].update(variance_scale=torch.zeros(3, 1, dtype=torch.bfloat16)),
                r'"variance_scale" of shape \(3, 1\), not \(64, 1\)',
            ),
            (lambda saved: saved["param_groups"][0].update(fp8plan_format=3), "Upgrade fp8plan"),
        ],
    )
    def test_load_rejects_damaged_checkpoint_without_changes(self, o2_run, o2_checkpoint, corrupt_checkpoint, message):
        model, optimizer = o2_run
        checkpoint = copy.deepcopy(o2_checkpoint)
        corrupt_checkpoint(checkpoint)
        with pytest.raises(fp8plan.Fp8PlanError, match=message):
            optimizer.load_state_dict(checkpoint)
        assert optimizer.state[model.lm_head.weight]["step"] == 3

    def test_planned_state_on_uncompiled_model_error_names_export(self, o2_run):
        _, source_optimizer = o2_run
        model = build_llama()
        optimizer = optim.AdamW(model.parameters())
        optimizer.load_state_dict(source_optimizer.state_dict())
        with pytest.raises(fp8plan.Fp8PlanError, match="stock_state_dict"):
            train_steps(model, optimizer, 1)

    def test_compile_keeps_moments_of_earlier_steps(self):
        model, optimizer = train_llama(None)
        reference_model, reference_optimizer = copy.deepcopy((model, optimizer))
        fp8plan.compile(model, make_fp8_policy())
        actual = train_steps(model, optimizer, range(3, 6))
        expected = train_steps(reference_model, reference_optimizer, range(3, 6))
        assert actual == pytest.approx(expected, rel=0.005)
        assert optimizer.state[model.lm_head.weight]["step"] == 6

    @pytest.mark.parametrize("duplicate", [copy.deepcopy, save_and_load_model])
    def test_fp8_load_hook_runs_once_on_copied_model(self, duplicate):
        inputs = torch.randn(8, 32)
        source_model = fp8plan.compile(
            ResidualNet().requires_grad_(False), make_fp8_policy("o3"), example_inputs=inputs
        )
        model = fp8plan.compile(duplicate(source_model), make_fp8_policy("o3"), example_inputs=inputs)
        model.load_state_dict(source_model.state_dict())  # a second hook would quantize the FP8 data again
        assert torch.equal(model(inputs), source_model(inputs))


@pytest.mark.usefixtures("eager")
class TestMasterWeights:
    @pytest.mark.parametrize(
        "source",
        ["compile", pytest.param("load", marks=pytest.mark.full), "load after a step", "copy"],
    )
    @pytest.mark.parametrize(("preset", "tolerance"), [("o1", 1e-9), pytest.param("o2", 2e-5, marks=pytest.mark.full)])
    def test_master_starts_from_all_bits_of_fp32_weights(self, device, source, preset, tolerance):
        expected = build_llama().state_dict()
        is_loaded = source.startswith("load")
        model = build_llama().bfloat16() if is_loaded else build_llama()
        fp8plan.compile(model.to(device), make_fp8_policy(preset))
        if source == "copy":
            model = copy.deepcopy(model)
        optimizer = optim.AdamW(model.parameters(), lr=0.0)
        if source == "load after a step":
            train_steps(model, optimizer, 1)
        if is_loaded:
            model.load_state_dict(expected)
        assert_masters_close(model, optimizer, expected, tolerance)
        train_steps(model, optimizer, 1)
        assert_masters_close(model, optimizer, expected, tolerance)

    def test_master_has_no_remainder_after_loading_bf16_weights(self):
        model = fp8plan.compile(build_llama(), make_fp8_policy("o1"))
        model.load_state_dict(build_llama().bfloat16().state_dict())
        optimizer = optim.AdamW(model.parameters(), lr=0.0)
        train_steps(model, optimizer, 1)
        masters = fp8plan.master_state_dict(model, optimizer)
        for name, value in model.state_dict().items():
            assert torch.equal(masters[name], value.float()), name

    def test_exported_state_continues_without_fp8plan(self):
        model, optimizer = train_llama("o2")
        masters = fp8plan.master_state_dict(model, optimizer)
        assert 1e-4 < compute_relative_error(model.lm_head.weight, masters["lm_head.weight"]) < 3e-3
        native_model = build_llama()
        native_model.load_state_dict(masters)
        native_optimizer = optim.AdamW(native_model.parameters())
        native_optimizer.load_state_dict(fp8plan.stock_state_dict(optimizer))
        actual = train_steps(native_model, native_optimizer, range(3, 6))
        expected = train_steps(model, optimizer, range(3, 6))
        assert actual == pytest.approx(expected, rel=0.005)

    def test_master_state_dict_exports_resized_weight_without_changing_remainder(self):
        expected = build_llama().lm_head.weight
        model = fp8plan.compile(build_llama(), "bf16")
        model(**make_batch())
        remainder = master_remainder.get_remainder(model.lm_head, "weight")
        model.lm_head.weight.data = torch.cat([model.lm_head.weight.data, torch.ones(3, 64, dtype=torch.bfloat16)])
        actual = fp8plan.master_state_dict(model)["lm_head.weight"]
        assert compute_relative_error(actual[:-3], expected) < 1e-9
        assert (actual[-3:] == 1).all()
        assert master_remainder.get_remainder(model.lm_head, "weight") is remainder

    @pytest.mark.parametrize("wrap_module", [checkpoint_wrapper, torch.compile])
    def test_master_state_dict_keeps_keys_of_wrapped_modules(self, wrap_module):
        model = fp8plan.compile(ResidualNet(), "bf16")
        model.blocks[0] = wrap_module(model.blocks[0])
        masters = fp8plan.master_state_dict(model)
        assert list(masters) == list(model.state_dict())
        for (name, actual), expected in zip(masters.items(), ResidualNet().state_dict().values(), strict=True):
            torch.testing.assert_close(actual, expected, rtol=1e-6, atol=0, msg=name)
