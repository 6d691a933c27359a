"""A compiled model inside `torch.compile(fullgraph=True)`."""

import pytest
import torch
from torch import nn

import fp8plan
from tests.support import (
    ResidualNet,
    assert_gradients_close,
    build_llama,
    collect_gradients,
    make_batch,
    make_fp8_policy,
    train_steps,
)


def compile_fullgraph(model):
    torch.compiler.reset()
    return torch.compile(model, fullgraph=True, backend="aot_eager")


@pytest.mark.full
def test_fullgraph_compile_trains_llama_in_fp8():
    model = fp8plan.compile(build_llama(), make_fp8_policy())
    reference_model = build_llama()
    compiled_model = compile_fullgraph(model)
    output = compiled_model(**make_batch())
    output.loss.backward()
    reference_model(**make_batch()).loss.backward()
    assert output.logits.dtype == torch.float32
    assert output.past_key_values is None
    assert_gradients_close(
        collect_gradients(model), collect_gradients(reference_model), tolerance=0.3, total_tolerance=0.2
    )

    optimizer = torch.optim.AdamW(model.parameters(), 3e-3)
    with torch.compiler.set_stance("fail_on_recompile"):
        losses = train_steps(compiled_model, optimizer, 10)
    assert losses[-1] < 0.8 * losses[0]
    assert fp8plan.verify(model).fp8_matmuls == 14


def test_fullgraph_compile_plans_on_first_batch():
    model = fp8plan.compile(ResidualNet(), make_fp8_policy())
    output = compile_fullgraph(model)(torch.randn(16, 32))
    output.sum().backward()
    assert output.dtype == torch.float32
    assert fp8plan.verify(model).fp8_matmuls == 6


@pytest.mark.full
def test_fullgraph_compile_plans_again_after_unfreezing():
    inputs = torch.randn(16, 32)
    model = ResidualNet()
    model.blocks.requires_grad_(False)
    compiled_model = compile_fullgraph(fp8plan.compile(model, make_fp8_policy("o3"), example_inputs=inputs))
    compiled_model(inputs).sum().backward()
    model.requires_grad_(True)
    compiled_model(inputs).sum().backward()
    assert model.blocks[0].up.weight.grad.float().norm() > 0
    assert fp8plan.verify(model).fp8_matmuls == 7  # `o3` also runs the head in FP8


@pytest.mark.full
def test_fullgraph_compile_evaluates_encoder_in_fp8():
    inputs = torch.randn(2, 8, 32)
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(32, 2, 64, batch_first=True), 2)
    model = fp8plan.compile(encoder, make_fp8_policy(), example_inputs=inputs).eval()
    with torch.no_grad():
        compile_fullgraph(model)(inputs)
    assert fp8plan.verify(model).fp8_matmuls == 8
    assert not torch.is_autocast_enabled("cuda")
