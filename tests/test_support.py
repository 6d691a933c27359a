"""The gradient comparisons that the other tests rely on."""

import pytest
import torch

from tests.support import assert_gradients_close, assert_gradients_identical

TOLERANCES = {"tolerance": 0.3, "total_tolerance": 0.15}
EXPECTED = {"large": torch.full((4,), 100.0), "small": torch.full((4,), 1e-3), "zero": torch.zeros(4)}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"small": torch.zeros(4)}, "small: relative error 1 "),
        ({"small": torch.full((4,), torch.nan)}, "small: relative error nan"),
        ({"zero": torch.full((4,), 1e-9)}, "zero: relative error inf"),
        ({"small": None}, "missing gradients: .*small"),
        ({"other": torch.ones(4)}, "unexpected gradients: .*other"),
        ({"large": torch.full((4,), 120.0)}, "total error 0.2 "),
    ],
)
def test_assert_gradients_close_reports_the_mismatch(changes, message):
    actual = {name: gradient for name, gradient in (EXPECTED | changes).items() if gradient is not None}
    with pytest.raises(AssertionError, match=message):
        assert_gradients_close(actual, EXPECTED, **TOLERANCES)


def test_assert_gradients_close_bounds_a_key_bias_by_the_query_bias():
    expected = {"self.query.bias": torch.ones(4), "self.key.bias": torch.full((4,), 1e-9)}
    assert_gradients_close(expected | {"self.key.bias": torch.full((4,), 0.01)}, expected, **TOLERANCES)
    with pytest.raises(AssertionError, match=r"self\.key\.bias"):
        assert_gradients_close(expected | {"self.key.bias": torch.full((4,), 0.1)}, expected, **TOLERANCES)


def test_assert_gradients_close_rejects_a_zero_query_gradient_in_a_fused_weight():
    expected = {"h.0.attn.c_attn.weight": torch.tensor([[1e-3, 1e-3, 1.0]])}
    actual = {"h.0.attn.c_attn.weight": torch.tensor([[0.0, 1e-3, 1.0]])}
    with pytest.raises(AssertionError, match=r"c_attn\.query\.weight"):
        assert_gradients_close(actual, expected, **TOLERANCES)


def test_assert_gradients_identical_rejects_a_difference_in_the_last_bit():
    actual = EXPECTED | {"small": EXPECTED["small"].nextafter(torch.ones(4))}
    with pytest.raises(AssertionError, match="small"):
        assert_gradients_identical(actual, EXPECTED)
