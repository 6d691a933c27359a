"""The attention ops for dynamic sequence lengths, against torch's `scaled_dot_product_attention` in fp64."""

import pytest
import torch
from torch.nn import functional

from fp8plan.kernels.attention import PADDED_CAUSAL_SDPA, SDPA_WITHOUT_CUDNN
from tests.support import compute_relative_error

TOLERANCES = {torch.float32: 1e-4, torch.bfloat16: 0.02}
HEAD_COUNT = 4
parametrize_dtype = pytest.mark.parametrize("dtype", TOLERANCES, ids=str)


def make_inputs(query_length, key_length, key_head_count, dtype, device):
    """Return q, k and v as token-major [batch, heads, tokens, head_dim] tensors."""
    sizes = ((query_length, HEAD_COUNT), (key_length, key_head_count), (key_length, key_head_count))
    return [torch.randn(2, *size, 16).to(device, dtype).transpose(1, 2).requires_grad_() for size in sizes]


def make_mask(kind, query_length, key_length):
    query_index = torch.arange(query_length)[:, None]
    key_index = torch.arange(key_length)
    if kind == "additive":
        return torch.randn(2, HEAD_COUNT, query_length, key_length)
    if kind == "causal":
        return (key_index <= query_index).repeat(2, 1, 1, 1)
    lengths = torch.tensor([key_length, key_length // 3]).view(2, 1, 1, 1)
    return (key_index < lengths).repeat(1, 1, query_length, 1)


def assert_matches_sdpa(actual, inputs, **options):
    """Compare the output and each input's gradient. `inputs` are q, k, v and optionally a mask."""
    exact_inputs = [tensor.detach().cpu() for tensor in inputs]
    exact_inputs = [
        tensor.double().requires_grad_() if tensor.is_floating_point() else tensor for tensor in exact_inputs
    ]
    expected = functional.scaled_dot_product_attention(*exact_inputs, **options)
    tolerance = TOLERANCES[inputs[0].dtype]
    assert actual.shape == expected.shape
    assert compute_relative_error(actual, expected) < tolerance
    output_gradient = torch.randn_like(actual)
    actual.backward(output_gradient)
    expected.backward(output_gradient.cpu().double())
    for name, tensor, exact in zip(("q", "k", "v", "mask"), inputs, exact_inputs, strict=False):
        if tensor.is_floating_point():
            assert compute_relative_error(tensor.grad, exact.grad) < tolerance, f"gradient of {name}"


@parametrize_dtype
@pytest.mark.parametrize(("key_head_count", "scale"), [(HEAD_COUNT, None), (2, 0.4), (1, None)])
@pytest.mark.parametrize(("length", "length_multiple"), [(7, 16), (32, 16), (33, 16), (127, 128), (130, 128)])
def test_padded_causal_sdpa_matches_causal_sdpa(device, length, length_multiple, key_head_count, scale, dtype):
    inputs = make_inputs(length, length, key_head_count, dtype, device)
    is_gqa = key_head_count != HEAD_COUNT
    actual = PADDED_CAUSAL_SDPA(*inputs, 0.0, scale, is_gqa, length_multiple)
    assert_matches_sdpa(actual, inputs, is_causal=True, scale=scale, enable_gqa=is_gqa)


@parametrize_dtype
@pytest.mark.parametrize("mask_kind", ["causal", "padding", "additive"])
@pytest.mark.parametrize(("query_length", "key_length", "scale"), [(32, 32, None), (33, 33, 0.4), (7, 21, None)])
def test_sdpa_without_cudnn_matches_masked_sdpa(device, query_length, key_length, scale, mask_kind, dtype):
    inputs = make_inputs(query_length, key_length, HEAD_COUNT, dtype, device)
    mask = make_mask(mask_kind, query_length, key_length).to(device)
    inputs.append(mask.to(dtype).requires_grad_() if mask.is_floating_point() else mask)
    assert_matches_sdpa(SDPA_WITHOUT_CUDNN(*inputs, 0.0, scale), inputs, scale=scale)


@pytest.mark.parametrize("op_name", ["sdpa_without_cudnn", "padded_causal_sdpa"])
def test_dynamic_attention_applies_dropout_to_the_attention_weights(device, op_name):
    """With identity matrices as values, the output is the matrix of attention weights."""
    q, k, _ = make_inputs(16, 16, HEAD_COUNT, torch.float32, device)
    v = torch.eye(16, device=device).repeat(2, HEAD_COUNT, 1, 1)
    mask = make_mask("causal", 16, 16).to(device)
    if op_name == "sdpa_without_cudnn":
        actual = SDPA_WITHOUT_CUDNN(q, k, v, mask, 0.25, None)
    else:
        actual = PADDED_CAUSAL_SDPA(q, k, v, 0.25, None, False, 32)
    weights = functional.scaled_dot_product_attention(q, k, v, mask)
    keep_mask = actual != 0
    assert (keep_mask.sum() / weights.count_nonzero()).item() == pytest.approx(0.75, abs=0.06)
    assert compute_relative_error(actual, weights * keep_mask / 0.75) < TOLERANCES[torch.float32]


def test_sdpa_without_cudnn_restores_the_cudnn_setting():
    was_enabled = torch.backends.cuda.cudnn_sdp_enabled()
    SDPA_WITHOUT_CUDNN(*make_inputs(7, 7, HEAD_COUNT, torch.float32, "cpu"), make_mask("causal", 7, 7), 0.0, None)
    assert torch.backends.cuda.cudnn_sdp_enabled() == was_enabled
