"""Tests that unmodified architectures train in FP8 with about the loss and the gradients of their fp32 originals."""

import contextlib
import copy

import pytest
import torch

import fp8plan
from tests.models.zoo import ZOO
from tests.support import assert_gradients_close, collect_gradients, make_fp8_policy


def assert_gradients_match_reference(name, model, reference_model):
    # In a mixture of experts, rounding routes some tokens to other experts, which adds to the error.
    tolerance = 0.5 if name in ("mixtral", "qwen3-moe") else 0.4
    assert_gradients_close(
        collect_gradients(model), collect_gradients(reference_model), tolerance=tolerance, total_tolerance=0.2
    )


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["qwen3-moe", "nn.TransformerDecoder", "bare weights"])
def test_compile_runs_grouped_sliced_and_functional_matmuls_on_gpu(name):
    reference_model, inputs = ZOO[name]()
    inputs = {key: value.cuda() for key, value in inputs.items()}
    model = fp8plan.compile(copy.deepcopy(reference_model.eval().cuda()), make_fp8_policy())
    model(**inputs).loss.backward()
    reference_model(**inputs).loss.backward()
    assert_gradients_match_reference(name, model, reference_model)
    assert fp8plan.verify(model).fp8_matmuls >= 10


@pytest.mark.parametrize("mode", ["eager", pytest.param("compiled", marks=pytest.mark.full)])
@pytest.mark.parametrize("name", ZOO)
def test_compile_runs_all_block_matmuls_in_fp8_and_matches_reference(name, mode):
    reference_model, inputs = ZOO[name]()
    reference_model.eval()  # compiled dropout would draw different masks
    model = fp8plan.compile(copy.deepcopy(reference_model), make_fp8_policy())
    expected_loss = reference_model(**inputs).loss
    expected_loss.backward()
    with torch.compiler.set_stance("force_eager") if mode == "eager" else contextlib.nullcontext():
        actual_loss = model(**inputs).loss
        actual_loss.backward()
    assert actual_loss.item() == pytest.approx(expected_loss.item(), rel=0.02)
    assert_gradients_match_reference(name, model, reference_model)
    assert list(model.state_dict()) == list(reference_model.state_dict())

    if mode == "compiled":
        with torch.inference_mode():
            assert model(**inputs).loss.item() == pytest.approx(expected_loss.item(), rel=0.02)

    torch.optim.AdamW(model.parameters()).step()
    block_matmuls = [
        matmul for matmul in fp8plan.plan_of(model).matmuls if matmul.block is not None and matmul.kind != "router"
    ]
    assert len(block_matmuls) >= 8
    assert [(matmul.weight, matmul.reason) for matmul in block_matmuls if matmul.precision != "fp8"] == []
    assert fp8plan.verify(model).fp8_matmuls >= len(block_matmuls)
