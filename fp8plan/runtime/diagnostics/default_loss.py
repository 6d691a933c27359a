"""The loss of a model that fp8plan runs by itself, as `check` and `bench` do."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor
from torch.nn import functional
from torch.utils._pytree import tree_leaves

from fp8plan.trace.inputs import Inputs

_IGNORE_INDEX = -100


def find_first_tensor(value: Any) -> Tensor | None:
    """Return the first tensor in the nested containers of `value`, or `None` if there is none."""
    return next((leaf for leaf in tree_leaves(value) if isinstance(leaf, Tensor)), None)


def compute_default_loss(output: Any, inputs: Inputs) -> Tensor | None:
    """Return the loss in the model's `output`, or else the next-token loss of its logits, or else `None`."""
    returned_loss = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", None)
    if returned_loss is not None:
        return returned_loss
    for leaf in tree_leaves(output):
        if isinstance(leaf, Tensor) and leaf.ndim == 0:
            return leaf
    return _compute_next_token_loss(output, inputs)


def _compute_next_token_loss(output: Any, inputs: Inputs) -> Tensor | None:
    """Return the loss of predicting each next token, if `inputs` begins with token ids and `output` with logits."""
    logits = find_first_tensor(output)
    token_ids = find_first_tensor(inputs)
    if logits is None or token_ids is None or (isinstance(output, Mapping) and "logits" not in output):
        return None
    if token_ids.is_floating_point() or token_ids.ndim != 2 or logits.shape[:-1] != token_ids.shape:
        return None
    labels = functional.pad(token_ids[:, 1:], (0, 1), value=_IGNORE_INDEX)
    attention_mask = inputs.kwargs.get("attention_mask")
    if attention_mask is not None:
        labels = labels.masked_fill(functional.pad(attention_mask[:, 1:], (0, 1)) == 0, _IGNORE_INDEX)
    return functional.cross_entropy(logits.flatten(0, 1).float(), labels.flatten())
