"""`Fp8Grad`, compared with a bf16 gradient of the same values."""

import copy
import pickle

import pytest
import torch
from torch.nn.utils import clip_grad_norm_, clip_grad_value_

import fp8plan
from fp8plan.runtime.patches import install_patches
from fp8plan.runtime.tensors.fp8_grad import Fp8Grad, quantize_grad_hook
from tests.support import (
    assert_gradients_close,
    assert_gradients_identical,
    build_llama,
    collect_gradients,
    compute_relative_error,
    make_batch,
    make_fp8_policy,
)

pytestmark = pytest.mark.usefixtures("eager")


def make_parameter_pair(device="cpu"):
    """Return a parameter with an FP8 gradient, and a reference whose gradient has the same values in bf16."""
    install_patches()  # as `compile` would, so that clipping selects the `_foreach_*` ops
    parameter = torch.zeros(6, 200, dtype=torch.bfloat16, device=device, requires_grad=True)
    parameter.grad = torch.randn_like(parameter)
    quantize_grad_hook(parameter)
    reference = torch.zeros_like(parameter, requires_grad=True)
    reference.grad = parameter.grad.clone()
    return parameter, reference


def has_fp8_grad(parameter):
    return isinstance(parameter.grad, Fp8Grad) and parameter.grad.contents.storage.values.itemsize == 1


def assign_grad_data(parameter):
    parameter.grad.data = parameter.grad.data / 3


FP8_PRESERVING_OPS = {
    "clip": lambda parameter: clip_grad_norm_(parameter, 0.5),
    "clip foreach": lambda parameter: clip_grad_norm_([parameter], 0.5, foreach=True),
    "clip by max norm": lambda parameter: clip_grad_norm_(parameter, 0.5, norm_type="inf"),
    "foreach L1 norm in fp32": lambda parameter: torch._foreach_norm([parameter.grad], 1, torch.float32)[0],
    "divide": lambda parameter: parameter.grad.div_(3),
    "scale data": lambda parameter: parameter.grad.data.mul_(-3),
    "zero": lambda parameter: parameter.grad.zero_(),
    "norm": lambda parameter: parameter.grad.detach().norm(),
    "row norms": lambda parameter: parameter.grad.norm(dim=1),
    "arithmetic": lambda parameter: (parameter.grad.float() ** 2).mean(),
    "tolist": lambda parameter: torch.tensor(parameter.grad.tolist()),
    "numpy": lambda parameter: torch.from_numpy(parameter.grad.float().cpu().numpy()),
    "pickle": lambda parameter: pickle.loads(pickle.dumps(parameter.grad)),
    "deepcopy": lambda parameter: copy.deepcopy(parameter.grad),
}
UPCASTING_OPS = {
    "clamp": lambda parameter: clip_grad_value_(parameter, 0.1),
    "mask a row": lambda parameter: parameter.grad.__setitem__(2, 0),
    "write a view": lambda parameter: parameter.grad.view(-1)[::2].add_(1),
    "write rows": lambda parameter: torch.stack([row.mul_(2) for row in parameter.grad]),
    "out": lambda parameter: torch.neg(parameter.grad, out=parameter.grad),
    "assign data": assign_grad_data,
    "scale by a vector": lambda parameter: parameter.grad.mul_(torch.arange(200, device=parameter.device)),
}
ALL_OPS = FP8_PRESERVING_OPS | UPCASTING_OPS


@pytest.mark.parametrize("op_name", ALL_OPS)
def test_fp8_grad_behaves_as_bf16_tensor(device, op_name):
    parameter, reference = make_parameter_pair(device)
    actual = ALL_OPS[op_name](parameter)
    expected = ALL_OPS[op_name](reference)
    if expected is not None:
        torch.testing.assert_close(actual.clone(), expected, rtol=0.01, atol=1e-6)
    torch.testing.assert_close(parameter.grad.clone(), reference.grad, rtol=0.01, atol=1e-6)
    assert has_fp8_grad(parameter) == (op_name in FP8_PRESERVING_OPS)


def test_clip_grad_norm_mixes_fp8_upcast_and_bf16_grads(device):
    parameters, references = zip(*(make_parameter_pair(device) for _ in range(4)), strict=True)
    parameters[1].grad.add_(0.0)
    parameters[2].grad = references[2].grad.clone()
    actual_norm = clip_grad_norm_(parameters, 0.5, foreach=True)
    expected_norm = clip_grad_norm_(references, 0.5, foreach=True)
    assert actual_norm.item() == pytest.approx(expected_norm.item(), rel=0.01)
    for parameter, reference in zip(parameters, references, strict=True):
        assert compute_relative_error(parameter.grad.clone(), reference.grad) < 0.01
    assert list(map(has_fp8_grad, parameters)) == [True, False, False, True]


@pytest.mark.parametrize("micro_batch_count", [3, pytest.param(16, marks=pytest.mark.full)])
def test_fp8_grad_accumulates_micro_batches_in_bf16(device, micro_batch_count):
    def accumulate_grads(grad_precision):
        model = fp8plan.compile(build_llama().to(device), make_fp8_policy(defaults={"grad": grad_precision}))
        for step in range(micro_batch_count):
            model(**make_batch(step, (1, 16), device)).loss.backward()
        return model

    model = accumulate_grads("fp8")
    reference_model = accumulate_grads("bf16")
    # Only the first micro-batch is rounded to FP8, so the error falls as more are added.
    scale = (16 / micro_batch_count) ** 0.5
    assert_gradients_close(
        collect_gradients(model),
        collect_gradients(reference_model),
        tolerance=0.02 * scale,
        total_tolerance=0.01 * scale,
    )
    fp8plan.verify(model)


@pytest.mark.parametrize("set_to_none", [pytest.param(True, marks=pytest.mark.full), False])
def test_zero_grad_returns_grad_to_fp8(set_to_none):
    model = fp8plan.compile(build_llama(), make_fp8_policy())
    optimizer = torch.optim.AdamW(model.parameters(), foreach=True)
    model(**make_batch()).loss.backward()
    expected = collect_gradients(model)
    model(**make_batch(1)).loss.backward()
    assert not has_fp8_grad(model.lm_head.weight)
    optimizer.zero_grad(set_to_none)
    model(**make_batch()).loss.backward()
    assert has_fp8_grad(model.lm_head.weight)
    assert_gradients_identical(collect_gradients(model), expected)
