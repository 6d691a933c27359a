"""All passes together preserve the loss and each parameter's gradient."""

import re

import pytest
import torch

import fp8plan
from fp8plan.passes import backend
from tests.passes.support import (
    EAGER_TOLERANCES,
    REFERENCE_TOLERANCES,
    assert_step_matches_eager,
    run_training_step,
    shares_training_steps,
)
from tests.support import (
    assert_gradients_close,
    build_bert,
    build_gpt2,
    build_llama,
    collect_gradients,
    make_batch,
    make_fp8_policy,
)


@pytest.mark.usefixtures("eager")
@pytest.mark.parametrize("tolerances", [REFERENCE_TOLERANCES, EAGER_TOLERANCES], ids=["reference", "eager"])
def test_assert_gradients_close_rejects_a_zero_gradient_of_any_llama_parameter(tolerances):
    model = build_llama()
    model(**make_batch()).loss.backward()
    expected = collect_gradients(model)
    assert_gradients_close(expected, expected, **tolerances)
    for name, parameter in model.named_parameters():
        with pytest.raises(AssertionError, match=re.escape(f"{name}: relative error 1 ")):
            assert_gradients_close(expected | {name: torch.zeros_like(parameter)}, expected, **tolerances)


@shares_training_steps
@pytest.mark.parametrize(
    ("build_model", "preset"),
    [
        (build_llama, "o2"),
        (build_gpt2, "o2"),
        (build_bert, "o2"),
        (build_llama, "o3"),
        (build_gpt2, "o3"),
        (build_llama, "blockwise"),
    ],
)
def test_compiled_model_matches_eager_loss_and_gradients(get_training_step, device, build_model, preset):
    assert_step_matches_eager(get_training_step(build_model, preset, device))


@pytest.mark.full
@pytest.mark.parametrize(("build_model", "preset"), [(build_llama, "o3"), (build_gpt2, "o2"), (build_bert, "o2")])
def test_inductor_compiles_rewritten_graphs(monkeypatch, build_model, preset):
    """This takes the same path as a GPU, with Inductor generating C++ instead of Triton."""
    torch.compiler.reset()
    monkeypatch.setattr(backend, "should_generate_code", lambda _: True)
    model = fp8plan.compile(build_model(), make_fp8_policy(preset))
    for shape in ((3, 33), (2, 20)):
        model.zero_grad()
        assert_step_matches_eager(run_training_step(model, make_batch(shape=shape)))
    torch.compiler.reset()
