"""The losses of the fine-tuning scripts. Each takes a model and a batch on its device."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from benchmarks.finetune.jobs import IGNORED_LABEL

Batch = dict[str, Tensor]
Loss = Callable[[Any, Batch], Tensor]

DPO_BETA = 0.1
_ROW_MULTIPLE = 64


def compute_model_loss(model: Any, batch: Batch) -> Tensor:
    """Return the cross-entropy that the model computes from `labels`."""
    return model(**batch).loss


def add_counted_rows(batch: Batch) -> Batch:
    """Add the positions whose next token has a label, and enough others to give FP8 matmuls an aligned row count."""
    is_ignored = _shift_labels(batch["labels"]).flatten() == IGNORED_LABEL
    row_count = -(-int((~is_ignored).sum()) // _ROW_MULTIPLE) * _ROW_MULTIPLE
    return batch | {"counted_rows": is_ignored.int().argsort(stable=True)[:row_count]}


def compute_counted_rows_loss(model: Any, batch: Batch) -> Tensor:
    """Return the cross-entropy from the logits of `counted_rows` alone, as a hand-tuned script does."""
    hidden, targets = _compute_head_inputs(model, batch)
    return model.loss_function(model.lm_head(hidden), None, model.config.vocab_size, shift_labels=targets)


def compute_liger_loss(model: Any, batch: Batch) -> Tensor:
    """Return Liger's fused cross-entropy. The weight is cast once, where autocast would cast it for each chunk."""
    from liger_kernel.transformers import LigerFusedLinearCrossEntropyLoss

    hidden, targets = _compute_head_inputs(model, batch)
    return LigerFusedLinearCrossEntropyLoss()(model.lm_head.weight.bfloat16(), hidden.bfloat16(), targets)


def compute_dpo_loss(model: Any, batch: Batch) -> Tensor:
    """Return the DPO loss, as a script writes it. The first half of the rows is chosen, and the second rejected."""
    return _compute_preference_loss(model(input_ids=batch["input_ids"]).logits, batch["input_ids"])


def compute_compiled_dpo_loss(model: Any, batch: Batch) -> Tensor:
    return _get_compiled_preference_loss()(model(input_ids=batch["input_ids"]).logits, batch["input_ids"])


def compute_liger_dpo_loss(model: Any, batch: Batch) -> Tensor:
    from liger_kernel.chunked_loss import LigerFusedLinearDPOLoss

    hidden = model.model(input_ids=batch["input_ids"]).last_hidden_state
    fused_loss = LigerFusedLinearDPOLoss(beta=DPO_BETA, use_ref_model=False)
    loss, _ = fused_loss(model.lm_head.weight.bfloat16(), hidden.bfloat16(), _shift_labels(batch["input_ids"]))
    return loss


def _compute_preference_loss(logits: Tensor, token_ids: Tensor) -> Tensor:
    """The log-probabilities of a reference model would be precomputed constants, and are taken as equal."""
    log_probs = logits[:, :-1].float().log_softmax(-1).gather(-1, token_ids[:, 1:, None]).squeeze(-1)
    chosen, rejected = log_probs.sum(-1).chunk(2)
    return -functional.logsigmoid(DPO_BETA * (chosen - rejected)).mean()


@cache
def _get_compiled_preference_loss() -> Callable[[Tensor, Tensor], Tensor]:
    return torch.compile(_compute_preference_loss)


def _shift_labels(labels: Tensor) -> Tensor:
    return functional.pad(labels[:, 1:], (0, 1), value=IGNORED_LABEL)


def _compute_head_inputs(model: Any, batch: Batch) -> tuple[Tensor, Tensor]:
    """Return the hidden states as rows, and the target of each."""
    inputs = {name: value for name, value in batch.items() if name not in ("labels", "counted_rows")}
    hidden = model.model(**inputs).last_hidden_state.flatten(0, 1)
    targets = _shift_labels(batch["labels"]).flatten()
    if "counted_rows" in batch:
        return hidden[batch["counted_rows"]], targets[batch["counted_rows"]]
    return hidden, targets
