"""Computes, in one pass over lazy logits, all that a language-model trainer reads about each token."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fp8plan.kernels.loss_softmax import RowStatistics, compute_statistics_reference
from fp8plan.runtime.tensors.fused_loss import compute_fused_cross_entropy
from fp8plan.runtime.tensors.fused_rows import RowValues
from fp8plan.runtime.tensors.lazy_logits import find_lazy_node
from fp8plan.runtime.tensors.lazy_logits_graph import LazyOp
from fp8plan.runtime.tensors.lazy_logits_reductions import (
    connect_result,
    ensure_reducer,
    record_fused_op,
    reduce_rows,
    select_hidden_rows,
)

_OP_NAME = "log-probabilities"


class TokenQuery(NamedTuple):
    """The classes to score in each row. The matrices have a row for each label, and are padded with -1."""

    labels: Tensor
    support_ids: Tensor
    """If it has columns, the classes over which log-probabilities are normalized, as after top-k sampling."""
    score_ids: Tensor
    """Further classes whose log-probabilities are returned."""

    def get_class_indices(self) -> Tensor:
        """Return the classes whose logits are needed: the label, then the support, then the further classes."""
        return torch.cat([self.labels[:, None], self.support_ids.clamp(min=0), self.score_ids.clamp(min=0)], 1)


class TokenScores(NamedTuple):
    """The results for each row. `log_probs`, `entropy` and `score_log_probs` are differentiable."""

    log_probs: Tensor
    entropy: Tensor
    log_sum_sq_probs: Tensor
    mean_logits: Tensor
    is_top1: Tensor
    score_log_probs: Tensor


class UniformGradHint(NamedTuple):
    """Predicts that the first `row_count` log-probabilities get equal gradients, and that the others get none."""

    row_count: int
    on_mismatch: Callable[[], None]
    """Called by a backward in which the prediction is wrong. Its gradients are still correct."""


def compute_token_scores(logits: Tensor, query: TokenQuery, hint: UniformGradHint | None = None) -> TokenScores:
    """Return the fp32 scores of the matrix `logits`, which may be lazy.

    With `hint`, the gradients are computed in forward, as for a summed cross-entropy, which saves one GEMM of four.
    """
    class_indices = query.get_class_indices()
    node = find_lazy_node(logits)
    if node is None:
        logits = logits.float()
        return _derive_scores(RowValues(compute_statistics_reference(logits), logits.gather(1, class_indices)), query)

    if hint is not None and node.is_differentiable and class_indices.shape[1] == 1:
        scores = _compute_scores_and_grads(node, query, hint)
    else:
        scores = _derive_scores(reduce_rows(node, _OP_NAME, class_indices), query)
    fields = enumerate(scores)
    return TokenScores(*(connect_result(node, score, partial(_compute_field, query, index)) for index, score in fields))


def _compute_field(query: TokenQuery, index: int, logits: Tensor) -> Tensor:
    return compute_token_scores(logits, query)[index]


def _derive_scores(values: RowValues, query: TokenQuery) -> TokenScores:
    statistics, gathered_logits = values
    column_counts = [1, query.support_ids.shape[1], query.score_ids.shape[1]]
    label_logits, support_logits, score_logits = gathered_logits.split(column_counts, 1)
    label_lse = score_lse = statistics.lse[:, None]
    if query.support_ids.shape[1]:
        support_ids, order = query.support_ids.sort(1)
        is_repeated = support_ids.diff(dim=1, prepend=torch.full_like(support_ids[:, :1], -1)) == 0
        # The padding is finite, so that a row without a support has no NaN gradient.
        padding = torch.finfo(torch.float32).min
        support_logits = support_logits.gather(1, order).masked_fill(is_repeated | (support_ids < 0), padding)
        score_lse = support_logits.logsumexp(1, keepdim=True)
        other_logits = support_logits.masked_fill(support_ids == query.labels[:, None], padding)
        label_lse = torch.cat([label_logits, other_logits], 1).logsumexp(1, keepdim=True)
    return TokenScores(
        log_probs=(label_logits - label_lse)[:, 0],
        entropy=statistics.entropy,
        log_sum_sq_probs=statistics.log_squared_prob_sum.detach(),
        mean_logits=statistics.mean_logit.detach(),
        is_top1=statistics.argmax == query.labels,
        score_log_probs=(score_logits - score_lse).masked_fill(query.score_ids < 0, 0.0),
    )


def _compute_scores_and_grads(node: LazyOp, query: TokenQuery, hint: UniformGradHint) -> TokenScores:
    """Return the scores as a by-product of the summed cross-entropy, whose gradients serve if `hint` is right."""
    head = record_fused_op(node, _OP_NAME)
    labels = query.labels
    row_mask = torch.arange(len(labels), device=labels.device) < hint.row_count
    row_values = labels.new_empty((len(RowStatistics._fields) + 1, len(labels)), dtype=torch.float32)
    hidden = select_hidden_rows(node, None)
    loss_sum = compute_fused_cross_entropy(
        hidden, head, node.value.transform, labels, row_mask, is_mean=False, row_values=row_values
    )
    values = RowValues(RowStatistics(*row_values[:-1]), row_values[-1, :, None])
    values = ensure_reducer(node).connect_values(head, values, node.value.row_indices.reshape(-1), labels[:, None])
    scores = _derive_scores(values, query)
    return scores._replace(log_probs=_UniformGradSwitch.apply(scores.log_probs, loss_sum, row_mask, hint))


class _UniformGradSwitch(torch.autograd.Function):
    """Returns `log_probs`. A gradient that `hint` has predicted goes to `loss_sum`, their negated sum, instead."""

    @staticmethod
    def forward(ctx: Any, log_probs: Tensor, loss_sum: Tensor, row_mask: Tensor, hint: UniformGradHint) -> Tensor:
        ctx.row_mask = row_mask
        ctx.hint = hint
        ctx.set_materialize_grads(False)
        return log_probs.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        if grad is None:
            return None, None, None, None
        if torch.equal(grad, torch.where(ctx.row_mask, grad[0], 0.0)):
            return None, -grad[0], None, None
        ctx.hint.on_mismatch()
        return grad, None, None, None
