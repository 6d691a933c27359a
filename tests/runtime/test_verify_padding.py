"""What `verify` reports about `padding: skip`."""

import pytest

import fp8plan
from tests.models.padding import build_decoder, make_masked_batch, run_step

pytestmark = pytest.mark.usefixtures("eager")


def test_verify_counts_skipped_tokens_and_says_why_none_are_skipped():
    model = fp8plan.compile(build_decoder(), "bf16")
    run_step(model, make_masked_batch((48, 48)))
    assert fp8plan.verify(model).padding is None
    run_step(model, make_masked_batch())
    assert "no backward has shown yet" in fp8plan.verify(model).padding.compute_reason
    run_step(model, make_masked_batch())
    assert str(fp8plan.verify(model)).endswith("\n96 masked tokens were skipped")
    run_step(model, make_masked_batch() | {"output_hidden_states": True})
    assert fp8plan.verify(model).padding.compute_reason == "the call has `output_hidden_states`"


def test_verify_raises_if_a_block_cannot_skip_padding_as_planned():
    model = fp8plan.compile(build_decoder(), "bf16")
    model.set_attn_implementation("eager")
    run_step(model, make_masked_batch())
    with pytest.raises(fp8plan.Fp8PlanError, match="planned to skip padding, but its attention implementation"):
        fp8plan.verify(model)
