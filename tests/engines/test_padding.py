"""`padding: skip` under each engine, while the ranks decide differently."""

import pytest
import torch
from torch import distributed

from fp8plan.runtime.modules.padding.state import get_padding_state
from tests.engines.scenarios import create_trainer, mark_full
from tests.models.padding import make_masked_batch
from tests.support import assert_gradients_close

LENGTHS_BY_RANK = [
    [(48, 20, 7, 13), (48, 30, 9, 2), (48, 48, 48, 48), (21, 3, 3, 3)],
    [(40, 40, 40, 40), (40, 40, 40, 40), (33, 4, 12, 5), (64, 20, 20, 1)],
]
"""One batch for each micro-batch. In the second, rank 0 packs alone; in the third, rank 1 probes alone."""


def train_on_padded_batches(engine, padding, eager):
    """Take two steps. Return the change of each weight, the gradient norms, and the tokens that were skipped."""
    policy = {"extends": "bf16", "padding": padding, "recompute": "script"}
    batches = (make_masked_batch(lengths) for lengths in LENGTHS_BY_RANK[distributed.get_rank()])
    with torch.compiler.set_stance("force_eager" if eager else "default"):
        trainer = create_trainer(engine, policy)
        trainer.compute_loss = lambda _: trainer.wrapped_model(**next(batches)).loss
        initial_weights = trainer.gather_weights()
        steps = trainer.run_steps(2)
    updates = {name: weight.float() - initial_weights[name] for name, weight in trainer.gather_weights().items()}
    state = get_padding_state(trainer.model._fp8plan.runtime)
    return updates, steps, state.skipped_token_count if state else 0


@pytest.mark.parametrize(
    ("engine", "eager"),
    [("fsdp2", True), *(mark_full(name, True) for name in ("ddp", "fsdp1", "zero2")), mark_full("zero3", False)],
)
def test_padding_skip_trains_like_compute_when_ranks_decide_differently(run_on_ranks, engine, eager):
    actual, expected = (
        run_on_ranks(2, train_on_padded_batches, engine=engine, padding=padding, eager=eager or padding == "compute")
        for padding in ("skip", "compute")
    )
    assert [skipped_count for _, _, skipped_count in actual] == [(192 - 96) + (84 - 32), 256 - 112]
    for (updates, steps, _), (expected_updates, expected_steps, _) in zip(actual, expected, strict=True):
        torch.testing.assert_close(torch.tensor(steps), torch.tensor(expected_steps), rtol=0.005, atol=0)
        # Adam turns the rounding error of a gradient near zero into a full step, and a norm's weight is rounded at 1.
        matrix_updates = [{name: x for name, x in run.items() if x.ndim == 2} for run in (updates, expected_updates)]
        assert_gradients_close(*matrix_updates, tolerance=0.15, total_tolerance=0.1)
