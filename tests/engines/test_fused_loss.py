"""An engine must not make the model compute its logits, which the fused loss avoids."""

from functools import partial
from unittest import mock

import pytest
import torch
from torch.nn import functional

import fp8plan
from fp8plan.ops.library import call_fp8_linear
from fp8plan.runtime.tensors import lazy_logits_graph
from tests.engines.scenarios import create_trainer, mark_full
from tests.engines.trainers import get_blocks_embedding_and_head
from tests.support import assert_gradients_close, compute_relative_error


def compute_cross_entropy(logits, input_ids):
    return functional.cross_entropy(logits[:, :-1].flatten(0, 1).float(), input_ids[:, 1:].flatten())


def compute_loss_from_lazy_logits(trainer, input_ids):
    logits = trainer.wrapped_model(input_ids=input_ids).logits
    loss = compute_cross_entropy(logits, input_ids)
    assert logits.node.computed is None
    return loss


def compute_loss_from_computed_logits(trainer, input_ids):
    logits = trainer.wrapped_model(input_ids=input_ids).logits
    with torch.no_grad():
        assert logits.isfinite().all()
    return compute_cross_entropy(logits, input_ids)


@torch.compiler.set_stance("force_eager")
def train_with_loss(engine, is_loss_outside_model, **options):
    trainer = create_trainer(engine, **options)
    if is_loss_outside_model:
        trainer.compute_loss = partial(compute_loss_from_lazy_logits, trainer)
    return torch.tensor(trainer.run_steps(3))


@pytest.mark.parametrize(
    ("engine", "engine_options"),
    [
        mark_full("fsdp1", {}, id="fsdp1"),
        mark_full("fsdp2", {}, id="fsdp2"),
        mark_full("fsdp2", {"get_units": get_blocks_embedding_and_head}, id="fsdp2-separate_head"),
        mark_full("zero2", {}, id="zero2"),
        pytest.param("zero3", {}, id="zero3"),
    ],
)
def test_loss_outside_model_stays_fused(run_on_ranks, engine, engine_options):
    expected, _ = run_on_ranks(2, train_with_loss, engine=engine, is_loss_outside_model=False, **engine_options)
    actual, _ = run_on_ranks(2, train_with_loss, engine=engine, is_loss_outside_model=True, **engine_options)
    assert compute_relative_error(actual, expected) < 0.002


def compute_loss_of_first_rank(trainer, uses_log_probs, input_ids):
    """Return a loss in which only rank 0 has labels, from the model or from masked log-probabilities."""
    mask = torch.full_like(input_ids, trainer.data_rank == 0, dtype=torch.bool)
    if not uses_log_probs:
        labels = input_ids.where(mask, -100)
        return trainer.wrapped_model(input_ids=input_ids, labels=labels, num_items_in_batch=100).loss
    logits = trainer.wrapped_model(input_ids=input_ids).logits
    shifted_logits = logits[:, :-1].float()
    log_probs = shifted_logits.gather(-1, input_ids[:, 1:, None])[..., 0] - shifted_logits.logsumexp(-1)
    assert logits.node.computed is None
    return -(log_probs * mask[:, 1:]).sum() / 100


@torch.compiler.set_stance("force_eager")
def train_on_labels_of_first_rank(engine, uses_log_probs, **options):
    """Return the results of two steps, and the update of each matrix. Those of the norms are below a bf16 step."""
    trainer = create_trainer(engine, batch_size=16, **options)
    trainer.compute_loss = partial(compute_loss_of_first_rank, trainer, uses_log_probs)
    initial_weights = trainer.gather_weights()
    steps = torch.tensor(trainer.run_steps(2))
    assert fp8plan.verify(trainer.model).fp8_matmuls == 15
    weights = trainer.gather_weights()
    return steps, {
        name: weights[name].float() - initial_weights[name].float() for name in weights if weights[name].ndim == 2
    }


@pytest.mark.parametrize(
    ("engine", "engine_options"),
    [
        mark_full("ddp", {}, id="ddp"),
        mark_full("fsdp1", {}, id="fsdp1"),
        mark_full("fsdp2", {"get_units": get_blocks_embedding_and_head}, id="fsdp2-separate_head"),
        mark_full("zero3", {}, id="zero3"),
    ],
)
def test_log_probs_train_as_cross_entropy_when_one_rank_has_no_labels(run_on_ranks, engine, engine_options):
    (expected_steps, expected_updates), (idle_steps, _) = run_on_ranks(
        2, train_on_labels_of_first_rank, engine=engine, uses_log_probs=False, **engine_options
    )
    (steps, updates), _ = run_on_ranks(
        2, train_on_labels_of_first_rank, engine=engine, uses_log_probs=True, **engine_options
    )
    assert not idle_steps[:, 0].any()
    torch.testing.assert_close(steps, expected_steps, rtol=0.03, atol=0)
    assert_gradients_close(updates, expected_updates, tolerance=0.4, total_tolerance=0.25)  # Adam amplifies noise


@torch.compiler.set_stance("force_eager")
def train_under_ddp(find_unused_parameters):
    """Take one step on the model's own loss, and two on computed logits.

    Return how often the first step computed the logits, and all three results.
    """
    trainer = create_trainer("ddp", checkpointing=False, find_unused_parameters=find_unused_parameters)
    head_matmul = mock.Mock(wraps=call_fp8_linear)
    with mock.patch.object(lazy_logits_graph, "call_fp8_linear", head_matmul):
        first_step = trainer.run_step(0)
    plan = fp8plan.plan_of(trainer.model)
    assert plan.engine == "ddp"
    assert plan.gpus == 2
    assert fp8plan.verify(trainer.model).fp8_matmuls == 15

    trainer.compute_loss = partial(compute_loss_from_computed_logits, trainer)
    return head_matmul.call_count, torch.tensor([first_step, trainer.run_step(1), trainer.run_step(2)])


@pytest.mark.full
def test_ddp_find_unused_parameters_computes_no_logits(run_on_ranks):
    """`find_unused_parameters=True` is the default of Hugging Face's `Trainer`."""
    head_matmul_count, actual = run_on_ranks(2, train_under_ddp, find_unused_parameters=True)[0]
    _, expected = run_on_ranks(2, train_under_ddp, find_unused_parameters=False)[0]
    assert head_matmul_count == 0
    assert compute_relative_error(actual, expected) < 0.002
