"""The fused head and its losses, against autograd in fp64."""

import pytest
import torch
from torch.nn import functional

from fp8plan.kernels import execution_log, loss
from fp8plan.kernels.linear import Recipe
from fp8plan.kernels.loss_divergence import Teacher, compute_divergence
from fp8plan.kernels.loss_per_token import RowGrads, compute_head_grads, compute_row_values
from fp8plan.kernels.loss_softmax import LogitTransform, RowStatistics, compute_logsumexp, compute_statistics
from tests.support import compute_relative_error

RECIPES = {
    "bf16": Recipe(),
    "tensor": Recipe("tensor", "tensor", "tensor", "fp8"),
    "row": Recipe("row", "row", "row", "fp8"),
    "block": Recipe("block", "block", "block", "fp8"),
    "bf16_grad_weight": Recipe("tensor", "tensor", "bf16"),
}


@pytest.mark.parametrize(
    ("recipe_name", "class_count", "has_bias_and_cap"),
    [
        ("bf16", 141, True),
        pytest.param("bf16", 128, False, marks=pytest.mark.full),
        ("tensor", 141, True),
        pytest.param("tensor", 128, False, marks=pytest.mark.full),
        pytest.param("row", 141, True, marks=pytest.mark.full),
        ("row", 128, False),
        pytest.param("block", 141, True, marks=pytest.mark.full),
        ("block", 128, False),
        pytest.param("bf16_grad_weight", 141, True, marks=pytest.mark.full),
        ("bf16_grad_weight", 128, False),
    ],
)
def test_cross_entropy_in_chunks_matches_torch(kernel_device, monkeypatch, recipe_name, class_count, has_bias_and_cap):
    # These give three chunks, of which the first two share one GEMM for the weight gradient.
    monkeypatch.setattr("fp8plan.formats.LOSS_CHUNK_BYTES", 1)
    monkeypatch.setattr(loss, "get_max_pending_rows", lambda _, chunk_row_count: 2 * chunk_row_count)
    recipe = RECIPES[recipe_name]
    row_count = 270
    hidden, weight, bias = (
        (torch.randn(shape, device=kernel_device) * 0.4).bfloat16()
        for shape in ((row_count, 40), (class_count, 40), (class_count,))
    )
    target = torch.randint(0, class_count, (row_count,), device=kernel_device)
    row_mask = torch.rand(row_count, device=kernel_device) > 0.2
    loss_weight = torch.tensor(1 / 7, device=kernel_device)
    grad_output = torch.tensor(2.0 if has_bias_and_cap else 1.0, device=kernel_device)
    inputs = {"hidden": hidden, "weight": weight}
    logit_transform = LogitTransform()
    if has_bias_and_cap:
        inputs["bias"] = bias
        logit_transform = LogitTransform(scale=0.5, cap=3.0)

    head = loss.Head(weight, inputs.get("bias"), (), recipe, weight)
    loss_scale = loss_weight * logit_transform.slope
    needs_grads = (True, True, has_bias_and_cap)
    actual_loss, partial_grads = loss.compute_cross_entropy(
        hidden, head, target, row_mask, loss_scale, needs_grads, logit_transform
    )
    hidden_grad, weight_grad, bias_grad = loss.finalize_grads(partial_grads, head, loss_scale, grad_output)
    actual_grads = {"hidden": hidden_grad, "weight": weight_grad, "bias": bias_grad}

    fp64_inputs = {name: tensor.double().requires_grad_() for name, tensor in inputs.items()}
    logits = functional.linear(*fp64_inputs.values())
    if has_bias_and_cap:
        logits = torch.tanh(logits / 2) * 3
    expected_loss = functional.cross_entropy(logits, target.where(row_mask, -100), reduction="sum")
    (expected_loss * loss_weight * grad_output).backward()

    assert actual_loss.item() == pytest.approx(expected_loss.item(), rel=2e-3)
    tolerance = 0.09 if recipe.has_fp8 else 0.01
    for name, tensor in fp64_inputs.items():
        assert compute_relative_error(actual_grads[name], tensor.grad) < tolerance, f"gradient of {name}"
    assert not hidden_grad[~row_mask].any()
    precisions = (recipe.output, recipe.grad_input, recipe.grad_weight)
    assert len(execution_log.get_executed_gemms(weight)) == len(precisions) - precisions.count("bf16")


def test_logsumexp_handles_long_rows_with_non_finite_values(kernel_device):
    logits = (torch.randn(4, 9001, device=kernel_device) * 30).bfloat16()
    logits[1, :5000] = -torch.inf
    logits[2, 77] = torch.nan
    torch.testing.assert_close(compute_logsumexp(logits), logits.float().logsumexp(1), equal_nan=True)


@pytest.mark.parametrize("transform", [LogitTransform(), LogitTransform(0.05, 30.0, 8990)], ids=["raw", "capped"])
def test_statistics_match_torch(kernel_device, transform):
    logits = (torch.randn(4, 9008, device=kernel_device) * 3).bfloat16()
    logits[0, [5, 6, 4101, 8200]] = 20  # equal maxima in one lane, in its next iteration, and in another lane
    logits[1, [8200, 17]] = 20
    logits[2, -1] = 40
    statistics = RowStatistics(*compute_statistics(logits, transform))
    values = transform.transform_values(logits[:, : transform.class_count]).double()
    probs = values.softmax(1)
    torch.testing.assert_close(statistics.lse, values.logsumexp(1).float())
    torch.testing.assert_close(statistics.entropy, torch.special.entr(probs).sum(1).float(), atol=2e-5, rtol=0)
    torch.testing.assert_close(statistics.log_squared_prob_sum, probs.square().sum(1).log().float())
    torch.testing.assert_close(statistics.mean_logit, values.mean(1).float())
    assert torch.equal(statistics.argmax.long(), values.argmax(1))


def create_head_inputs(device, row_count=18, class_count=141, width=40):
    """Return bf16 hidden states, a weight and a bias."""
    shapes = ((row_count, width), (class_count, width), (class_count,))
    return [(torch.randn(shape, device=device) * 0.4).bfloat16() for shape in shapes]


def compute_fp64_logits(inputs, transform):
    logits = functional.linear(*inputs)[:, : transform.class_count] * transform.scale
    return logits if transform.cap is None else logits.tanh() * transform.cap


def assert_head_grads_close(actual_grads, fp64_inputs, head):
    tolerance = 0.09 if head.recipe.has_fp8 else 0.012
    for name, grad, tensor in zip(("hidden", "weight", "bias"), actual_grads, fp64_inputs, strict=True):
        assert compute_relative_error(grad, tensor.grad) < tolerance, f"gradient of {name}"
    assert len(execution_log.get_executed_gemms(head.weight)) == (3 if head.recipe.has_fp8 else 0)


@pytest.mark.parametrize(
    ("recipe_name", "gather_count", "has_entropy"),
    [
        ("bf16", 3, True),
        ("tensor", 1, False),
        pytest.param("bf16", 1, True, marks=pytest.mark.full),
        pytest.param("row", 1, True, marks=pytest.mark.full),
        pytest.param("block", 3, False, marks=pytest.mark.full),
    ],
)
def test_row_values_and_their_gradients_match_torch(kernel_device, recipe_name, gather_count, has_entropy):
    hidden, weight, bias = inputs = create_head_inputs(kernel_device)
    head = loss.Head(weight, bias, (), RECIPES[recipe_name], weight)
    transform = LogitTransform(0.5, 3.0, 130)
    class_indices = torch.randint(0, 130, (len(hidden), gather_count), device=kernel_device)
    class_indices[::2, -1] = class_indices[::2, 0]
    gathered_grad = torch.randn(class_indices.shape, device=kernel_device)
    gathered_grad[::5] = 0
    entropy_grad = torch.randn(len(hidden), device=kernel_device) if has_entropy else None
    row_grads = RowGrads(-gathered_grad.sum(1), entropy_grad, gathered_grad, class_indices)

    (lse, *_), gathered_logits = compute_row_values(hidden, head, transform, class_indices)
    actual_grads = compute_head_grads(hidden, head, transform, row_grads, (True, True, True))

    fp64_inputs = [tensor.double().requires_grad_() for tensor in inputs]
    log_probs = compute_fp64_logits(fp64_inputs, transform).log_softmax(1)
    expected_loss = (log_probs.gather(1, class_indices) * gathered_grad).sum()
    if has_entropy:
        expected_loss -= ((log_probs.exp() * log_probs).sum(1) * entropy_grad).sum()
    expected_loss.backward()
    assert compute_relative_error(gathered_logits - lse[:, None], log_probs.gather(1, class_indices)) < 0.015
    assert_head_grads_close(actual_grads, fp64_inputs, head)
    assert not actual_grads[1][130:].any()


@pytest.mark.parametrize(
    ("recipe_name", "beta"),
    [
        ("bf16", 0.3),
        *(pytest.param("bf16", beta, marks=pytest.mark.full) for beta in (0.0, 1.0)),
        pytest.param("tensor", 1.0, marks=pytest.mark.full),
    ],
)
def test_divergence_matches_torch(kernel_device, recipe_name, beta):
    hidden, weight, bias = inputs = create_head_inputs(kernel_device)
    head = loss.Head(weight, bias, (), RECIPES[recipe_name], weight)
    transform = LogitTransform(0.5, 3.0)
    teacher = Teacher(*create_head_inputs(kernel_device, width=24), LogitTransform(2.0))
    row_mask = torch.rand(len(hidden), device=kernel_device) > 0.2
    loss_scale = torch.tensor(transform.slope, device=kernel_device)
    divergence, entropy, partial_grads = compute_divergence(
        hidden, head, transform, teacher, beta, row_mask, loss_scale, (True, True, True)
    )
    actual_grads = loss.finalize_grads(partial_grads, head, loss_scale, torch.ones_like(loss_scale))

    fp64_inputs = [tensor.double().requires_grad_() for tensor in inputs]
    student_probs = compute_fp64_logits(fp64_inputs, transform).softmax(1)[row_mask]
    teacher_probs = compute_fp64_logits(map(torch.Tensor.double, teacher[:3]), teacher.transform).softmax(1)[row_mask]
    mixture = (1 - beta) * student_probs + beta * teacher_probs
    teacher_kl, student_kl = ((probs * (probs / mixture).log()).sum() for probs in (teacher_probs, student_probs))
    expected = {0.0: teacher_kl, 1.0: student_kl}.get(beta, beta * teacher_kl + (1 - beta) * student_kl)
    expected.backward()
    assert divergence.item() == pytest.approx(expected.item(), rel=5e-3)
    assert entropy.item() == pytest.approx(torch.special.entr(student_probs).sum().item(), rel=2e-3)
    assert_head_grads_close(actual_grads, fp64_inputs, head)
