"""The gradient of a large embedding, which is accumulated row by row."""

import pytest
import torch

import fp8plan
from fp8plan.runtime.tensors import embedding_grad
from tests.support import build_llama, compute_relative_error, make_batch, make_fp8_policy

pytestmark = pytest.mark.usefixtures("eager")

PADDING_ID = 20


def compute_table_grad(device, is_tied, run_backward):
    """Return the gradient of a new Llama's embedding table that `run_backward(compute_loss, table)` returns."""
    model = build_llama(tie_word_embeddings=is_tied, pad_token_id=PADDING_ID).to(device)
    fp8plan.compile(model, make_fp8_policy())
    table = model.get_input_embeddings().weight
    return run_backward(lambda step: model(**make_batch(step, device=device)).loss, table).clone()


def run_single_backward(compute_loss, table):
    compute_loss(0).backward()
    assert table.grad.contents.storage.values.itemsize == 1
    return table.grad


def run_micro_batches(compute_loss, table):
    for step in range(3):
        compute_loss(step).backward()
    return table.grad


def run_backward_after_zero(compute_loss, table):
    compute_loss(1).backward()
    table.grad.zero_()
    return run_single_backward(compute_loss, table)


def run_two_lookups_in_one_graph(compute_loss, table):
    (compute_loss(0) + compute_loss(1) + table.float().square().sum() * 1e-3).backward()
    return table.grad


def run_autograd_grad(compute_loss, table):
    (grad,) = torch.autograd.grad(compute_loss(0), table)
    assert type(grad) is torch.Tensor
    return grad


@pytest.mark.parametrize(
    ("run_backward", "is_tied"),
    [
        (run_single_backward, False),
        (run_single_backward, True),
        pytest.param(run_micro_batches, False, marks=pytest.mark.full),
        (run_micro_batches, True),
        (run_backward_after_zero, False),
        pytest.param(run_backward_after_zero, True, marks=pytest.mark.full),
        (run_two_lookups_in_one_graph, False),
        pytest.param(run_two_lookups_in_one_graph, True, marks=pytest.mark.full),
        (run_autograd_grad, False),
        pytest.param(run_autograd_grad, True, marks=pytest.mark.full),
    ],
)
def test_rows_grad_matches_dense_gradient(device, monkeypatch, run_backward, is_tied):
    expected = compute_table_grad(device, is_tied, run_backward)
    original_add_rows = embedding_grad.gradients.add_rows
    add_rows_calls = []
    monkeypatch.setattr(embedding_grad, "_MIN_TABLE_ELEMENTS", 1)
    monkeypatch.setattr(
        embedding_grad.gradients, "add_rows", lambda *args: add_rows_calls.append(original_add_rows(*args))
    )
    actual = compute_table_grad(device, is_tied, run_backward)
    assert compute_relative_error(actual, expected) < 0.02  # on a CPU, torch sums a table's rows in bf16
    assert bool(add_rows_calls) == (run_backward is not run_autograd_grad)
    assert actual[PADDING_ID].any() == is_tied  # only a tied head gives the padding row a gradient
