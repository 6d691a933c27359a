"""Packing tensors into the messages of a collective, and unpacking their sum."""

import pytest
import torch

from fp8plan.formats import compute_comm_bytes
from fp8plan.kernels.comm_buffer import MessageLayout, Segment
from tests.support import compute_relative_error, is_bitwise_equal

RANK_COUNT = 3
FACTOR = 0.25
# Each entry is (tensor index, start, length, precision).
RANGES = [
    (0, 0, 4608, "fp8"),
    (0, 4609, 391, "fp8"),
    (1, 0, 0, "fp8"),
    (1, 1, 130, "bf16"),
    (2, 16, 48, "fp32"),
    (2, 0, 1, "fp8"),
]


def make_layout():
    """Return the layout of `RANGES`, and the size of its message in bytes."""
    segments = []
    byte_count = 0
    for tensor_index, start, length, precision in RANGES:
        segments.append(Segment(tensor_index, start, length, precision, byte_count))
        byte_count += compute_comm_bytes(length, precision)
    return MessageLayout(segments), byte_count


def reduce_tensors(tensors_by_rank, device):
    """Pack one message for each rank and unpack their sum. Return the messages and the unpacked tensors."""
    layout, byte_count = make_layout()
    messages = torch.zeros(RANK_COUNT, byte_count, dtype=torch.uint8, device=device)
    for tensors, message in zip(tensors_by_rank, messages, strict=True):
        layout.pack_message([tensor.to(device) for tensor in tensors], message)
    sums = [torch.zeros_like(tensor, device=device) for tensor in tensors_by_rank[0]]
    layout.unpack_messages(messages, sums, FACTOR)
    return messages, sums


@pytest.fixture
def tensors_by_rank():
    magnitudes = torch.logspace(-30, 30, 5000)
    return [
        [(torch.randn(5000) * magnitudes).bfloat16(), torch.randn(131).bfloat16(), torch.randn(64)]
        for _ in range(RANK_COUNT)
    ]


@pytest.fixture
def reference_results(tensors_by_rank):
    """Request this before `kernel_device`, which replaces the reference with the kernels."""
    return reduce_tensors(tensors_by_rank, "cpu")


def test_unpack_messages_is_within_format_error(tensors_by_rank, reference_results):
    _, actual = reference_results
    expected = [sum(tensor.double() for tensor in tensors) * FACTOR for tensors in zip(*tensors_by_rank, strict=True)]
    for actual_block, expected_block in zip(actual[0][:4608].split(128), expected[0][:4608].split(128), strict=True):
        assert compute_relative_error(actual_block, expected_block) < 0.08
    assert compute_relative_error(actual[1][1:], expected[1][1:]) < 0.004
    assert compute_relative_error(actual[2][16:], expected[2][16:]) < 1e-6


def test_unpack_messages_writes_only_inside_segments(reference_results):
    _, sums = reference_results
    assert sums[0][4608] == 0
    assert sums[1][0] == 0
    assert sums[2][1] == 0


def test_message_kernels_match_reference_bitwise(tensors_by_rank, reference_results, kernel_device):
    expected_messages, expected_sums = reference_results
    actual_messages, actual_sums = reduce_tensors(tensors_by_rank, kernel_device)
    assert is_bitwise_equal(actual_messages, expected_messages)
    for actual, expected in zip(actual_sums, expected_sums, strict=True):
        assert is_bitwise_equal(actual, expected)
