"""Masked attention, against torch's `scaled_dot_product_attention`."""

import pytest
import torch
from torch.nn import functional

from fp8plan.kernels.attention import MASKED_ATTENTION_OP
from tests.support import compute_relative_error


def make_masks(query_count, key_count):
    """Return a boolean mask of each kind, for a batch of 2 with 2 heads."""
    query = torch.arange(query_count)[:, None]
    key = torch.arange(key_count)
    lengths = torch.tensor([key_count, key_count // 3]).view(2, 1, 1, 1)
    is_causal = key <= query
    return {
        "right_padded": is_causal & (key < lengths),
        "left_padded": is_causal & (key >= key_count - lengths),
        "bidirectional": key < lengths,
        "packed": is_causal & (key // 290 == query // 290),
        "hidden_tile_between_visible_tiles": ((key < 128) | (key >= 256)).repeat(query_count, 1),
        "random_per_head": torch.rand(2, 2, query_count, key_count) < 0.5,
    }


MASK_KINDS = list(make_masks(1, 1))


def assert_outputs_and_grads_match(actual, expected, inputs, grad_out):
    """Compare two attention outputs, and their gradients with respect to `inputs`, which are q, k and v."""
    assert compute_relative_error(actual, expected) < 0.01
    actual_grads = torch.autograd.grad(actual, inputs, grad_out)
    expected_grads = torch.autograd.grad(expected, inputs, grad_out)
    for name, actual_grad, expected_grad in zip("qkv", actual_grads, expected_grads, strict=True):
        assert compute_relative_error(actual_grad, expected_grad) < 0.01, f"gradient of {name}"


def assert_matches_sdpa(device, mask_kind, query_count, key_count, head_dim):
    mask = make_masks(query_count, key_count)[mask_kind].to(device)
    q, k, v = (
        torch.randn(2, token_count, head_count, head_dim).bfloat16().transpose(1, 2).to(device).requires_grad_()
        for token_count, head_count in ((query_count, 2), (key_count, 1), (key_count, 1))
    )
    grad_out = torch.randn_like(q)
    actual = MASKED_ATTENTION_OP(q, k, v, mask, 0.2)
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        expected = functional.scaled_dot_product_attention(q, k, v, mask, scale=0.2, enable_gqa=True)
    assert_outputs_and_grads_match(actual, expected, (q, k, v), grad_out)


@pytest.mark.parametrize(
    "mask_kind",
    [kind if kind == "left_padded" else pytest.param(kind, marks=pytest.mark.full) for kind in MASK_KINDS],
)
def test_masked_attention_kernel_matches_sdpa(kernel_device, mask_kind):
    assert_matches_sdpa(kernel_device, mask_kind, query_count=270, key_count=400, head_dim=24)


@pytest.mark.parametrize("mask_kind", MASK_KINDS)
def test_masked_attention_reference_matches_sdpa(mask_kind):
    assert_matches_sdpa("cpu", mask_kind, query_count=33, key_count=40, head_dim=8)


@pytest.mark.gpu
@pytest.mark.parametrize("head_dim", [64, 96, 128, 256])
def test_masked_attention_kernel_matches_sdpa_in_every_launch_config(head_dim):
    assert_matches_sdpa("cuda", "left_padded", query_count=1031, key_count=1031, head_dim=head_dim)


@pytest.mark.gpu
def test_masked_attention_kernel_handles_mask_of_more_than_two_billion_elements():
    token_count = 49152
    document_length = 256
    q, k, v = (torch.randn(1, 1, token_count, 64, device="cuda").bfloat16().requires_grad_() for _ in range(3))
    document_ids = torch.arange(token_count, device="cuda") // document_length
    grad_out = torch.randn_like(q)
    actual = MASKED_ATTENTION_OP(q, k, v, document_ids[:, None] == document_ids, 0.125)
    inputs_by_document = [tensor.view(-1, 1, document_length, 64) for tensor in (q, k, v)]
    expected = functional.scaled_dot_product_attention(*inputs_by_document).reshape(q.shape)
    assert_outputs_and_grads_match(actual, expected, (q, k, v), grad_out)
