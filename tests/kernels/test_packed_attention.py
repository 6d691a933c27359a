"""Attention between packed tokens, against torch's `scaled_dot_product_attention` on the padded batch."""

import pytest
import torch
from torch.nn import functional

from fp8plan.kernels import dispatch
from fp8plan.kernels.attention_band import create_band_mask
from fp8plan.kernels.attention_packed import PACKED_ATTENTION_OP
from tests.kernels.test_attention import assert_outputs_and_grads_match

MASK_KINDS = ["right_padded", "left_padded", "bidirectional", "sliding_window", "random"]


def make_mask_and_positions(kind, lengths, filler_count):
    """Return a [batch, length, length] mask, the positions of its visible tokens and then of fillers, and the count."""
    indices = torch.arange(max(lengths))
    is_visible = indices < torch.tensor(lengths)[:, None]
    if kind == "left_padded":
        is_visible = is_visible.flip(1)
    distances = indices[:, None] - indices
    pair_mask = {
        "bidirectional": torch.tensor(True),
        "sliding_window": (distances >= 0) & (distances < 40),
        "random": torch.rand(distances.shape) < 0.5,
    }.get(kind, distances >= 0)
    mask = (pair_mask & is_visible[:, None]).expand(-1, *distances.shape)
    positions = is_visible.flatten().argsort(descending=True, stable=True)[: sum(lengths) + filler_count]
    return mask, positions, sum(lengths)


def assert_matches_padded_sdpa(device, kind, lengths, filler_count, head_dim):
    mask, positions, valid_count = make_mask_and_positions(kind, lengths, filler_count)
    mask, positions = mask.to(device), positions.to(device)
    q, k, v = (
        torch.randn(1, len(positions), head_count, head_dim).bfloat16().transpose(1, 2).to(device).requires_grad_()
        for head_count in (2, 1, 1)
    )
    band_mask = create_band_mask(mask, positions, valid_count)
    actual = PACKED_ATTENTION_OP(q, k, v, *(tensor.flatten() for tensor in band_mask), 0.2)

    def unpack_tokens(tensor):
        padded = tensor.new_zeros(tensor.shape[1], mask.shape[:2].numel(), head_dim).index_copy(1, positions, tensor[0])
        return padded.unflatten(1, mask.shape[:2]).transpose(0, 1)

    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        operands = map(unpack_tokens, (q, k, v))
        padded = functional.scaled_dot_product_attention(*operands, mask[:, None], scale=0.2, enable_gqa=True)
    expected = padded.transpose(0, 1).flatten(1, 2)[None, :, positions[:valid_count]]
    assert not actual[:, :, valid_count:].any()
    assert_outputs_and_grads_match(actual[:, :, :valid_count], expected, (q, k, v), torch.randn_like(expected))


@pytest.mark.parametrize(
    ("kind", "lengths"),
    [
        ("left_padded", [120, 7, 128, 90, 60]),  # the band is narrower than the matrix
        pytest.param("bidirectional", [30, 390, 5], marks=pytest.mark.full),  # it has fully visible tiles
        pytest.param("random", [100, 129, 60], marks=pytest.mark.full),
    ],
    ids=str,
)
def test_packed_attention_kernel_matches_padded_sdpa(kernel_device, kind, lengths):
    assert_matches_padded_sdpa(kernel_device, kind, lengths, filler_count=27, head_dim=24)


@pytest.mark.parametrize("kind", MASK_KINDS)
@pytest.mark.parametrize("lengths", [[33, 20, 7], [200, 3, 256, 130, 1, 255]], ids=str)
def test_packed_attention_reference_matches_padded_sdpa(kind, lengths):
    assert_matches_padded_sdpa("cpu", kind, lengths, filler_count=30, head_dim=8)


@pytest.mark.parametrize("kind", ["left_padded", "bidirectional"])
def test_band_mask_kernel_matches_reference(kernel_device, monkeypatch, kind):
    mask, positions, valid_count = make_mask_and_positions(kind, [100, 256, 250, 2], filler_count=150)
    actual = create_band_mask(mask.to(kernel_device), positions.to(kernel_device), valid_count)
    monkeypatch.setattr(dispatch, "uses_triton", lambda _: False)
    expected = create_band_mask(mask, positions, valid_count)
    assert torch.equal(actual.tile_kinds.cpu(), expected.tile_kinds)
    assert torch.equal(actual.mask_words.cpu(), expected.mask_words)


def test_band_mask_size_is_linear_in_the_number_of_samples():
    sizes = [create_band_mask(*make_mask_and_positions("right_padded", [128] * count, 0)) for count in (4, 32)]
    assert sizes[1].mask_words.nbytes == 8 * sizes[0].mask_words.nbytes


@pytest.mark.gpu
@pytest.mark.parametrize("head_dim", [64, 128, 256])
def test_packed_attention_kernel_matches_padded_sdpa_on_a_fine_tuning_batch(head_dim):
    lengths = [2048, 1376, 1040, 816, 640, 496, 352, 208]
    assert_matches_padded_sdpa("cuda", "right_padded", lengths, filler_count=192, head_dim=head_dim)
