"""Chooses the tokens of a padded batch that blocks compute, and moves tensors between the padded and packed layouts.

A padded tensor begins with [batch, length], and a packed one with [1, token_count]. The packed tokens are the selected
ones in their original order, then fillers: masked tokens that round the count up to a bucket size.
"""

from collections.abc import Callable
from functools import cached_property
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from fp8plan.plan.model_info import TokenArgument
from fp8plan.runtime.compat.tensor_ops import get_version_counter

ResultT = TypeVar("ResultT")

_MAX_HIDDEN_BIAS = -9000.0
"""An additive mask hides a key with a bias of at most this. Older models use -10,000, which bf16 rounds to -9,984."""
_BUCKETS_PER_DOUBLING = 8
_MIN_BUCKET_STEP = 16
_MAX_PACKED_FRACTION = 7 / 8
"""Packing copies each block's input and output, so it needs to skip more than a few tokens."""


def round_up_to_bucket(token_count: int) -> int:
    """Return the smallest bucket size that holds `token_count` tokens."""
    step = max((1 << (token_count.bit_length() - 1)) // _BUCKETS_PER_DOUBLING, _MIN_BUCKET_STEP)
    return -(-token_count // step) * step


def find_required_tokens(mask: Tensor, read_tokens: Tensor | None) -> Tensor:
    """Return, as a boolean [batch, length], the tokens that `mask` shows as keys and those that `read_tokens` need.

    `mask` has the shape [batch, heads or 1, length or 1, length]. `read_tokens` are those whose outputs are used.
    """
    is_additive = mask.is_floating_point()
    is_visible = mask.amax((1, 2)) > _MAX_HIDDEN_BIAS if is_additive else mask.any((1, 2))
    is_required = is_visible if read_tokens is None else is_visible | read_tokens
    if not is_additive:
        return is_required
    # Where an additive mask hides all keys of a query, softmax gives weight to each of them.
    sees_no_key = mask.amax(3).amin(1) <= _MAX_HIDDEN_BIAS
    return is_required | (is_required & sees_no_key).any(1, keepdim=True)


def find_selected_tokens(mask: Tensor, labeled_tokens: Tensor | None) -> Tensor:
    """Return `find_required_tokens`, and the few masked tokens that losses outside the model commonly read."""
    is_selected = find_required_tokens(mask, labeled_tokens)
    is_row_empty = ~is_selected.any(1, keepdim=True)
    if mask.is_floating_point():  # a masked token at the start of a row would need all others
        return is_selected | is_row_empty
    # The last token of left padding predicts the first visible one.
    is_selected[:, :-1] |= is_selected[:, 1:].clone()
    # Pooling reads the first or the last token of a row that has no visible one.
    is_selected[:, :: max(is_selected.shape[1] - 1, 1)] |= is_row_empty
    return is_selected


def create_layout(is_selected: Tensor) -> "TokenLayout | None":
    """Return the layout for the boolean [batch, length] `is_selected`, or `None` if it would skip too few tokens.

    This makes the host wait for the device.
    """
    selected_count = int(is_selected.sum())
    if round_up_to_bucket(selected_count) > _MAX_PACKED_FRACTION * is_selected.numel():
        return None
    return TokenLayout(is_selected, selected_count)


class TokenLayout:
    """The packed order of one batch. Shapes depend only on `token_count`; the rest is data on the device."""

    def __init__(self, is_selected: Tensor, selected_count: int) -> None:
        self.is_selected = is_selected
        self.selected_count = selected_count
        self.token_count = round_up_to_bucket(selected_count)
        self._results_by_tensor = WeakIdKeyDictionary()

    @cached_property
    def positions(self) -> Tensor:
        """For each packed token, its index in the flattened batch."""
        return self.is_selected.flatten().byte().argsort(descending=True, stable=True)[: self.token_count].clone()

    @cached_property
    def _source_indices(self) -> Tensor:
        """For each token of the flattened batch, its packed index. Skipped tokens take the first packed token."""
        is_selected = self.is_selected.flatten()
        return (is_selected.cumsum(0) - 1) * is_selected

    def compute_once(self, key: object, tensor: Tensor, compute: Callable[[], ResultT]) -> ResultT:
        """Return `compute()`, which depends on `tensor`. The blocks share the result while `tensor` is unchanged."""
        if tensor.requires_grad or tensor.is_inference():
            return compute()
        results = self._results_by_tensor.setdefault(tensor, {})
        versioned_key = (key, get_version_counter(tensor))
        if versioned_key not in results:
            results[versioned_key] = compute()
        return results[versioned_key]

    def pack_argument(self, tensor: Tensor, argument: TokenArgument) -> Tensor:
        """Return the packed form of `tensor`, a per-token argument such as position embeddings."""
        dim = argument.token_dim

        def gather_tokens() -> Tensor:
            if argument.has_batch_dim and tensor.shape[dim - 1] > 1:
                return tensor.flatten(dim - 1, dim).unsqueeze(dim - 1).index_select(dim, self.positions)
            return tensor.index_select(dim, self.positions % self.is_selected.shape[1])

        return self.compute_once(dim, tensor, gather_tokens)

    def pack_hidden_states(self, hidden_states: Tensor) -> Tensor:
        """Return the packed form of the [batch, length, features] `hidden_states`."""
        return _Pack.apply(hidden_states, self)

    def unpack_output(self, output: Tensor, check_gradient: Callable[[Tensor], None]) -> Tensor:
        """Return the padded form of `output`, which begins with [1, token_count] or, flattened, with [token_count].

        Skipped tokens repeat the first packed token. With zeros there, a loss such as a norm would have no gradient
        at them, and would go unnoticed. Backward passes the padded gradient to `check_gradient`.
        """
        return _Unpack.apply(output, self, check_gradient)


_SELECTED_ONLY_ATTRIBUTE = "_fp8plan_selected_only"
"""Marks a gradient that is zero at the skipped tokens. It holds the id of the layout and the tensor's version."""


class _Pack(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, padded: Tensor, layout: TokenLayout) -> Tensor:
        ctx.layout = layout
        return _gather_rows(padded.flatten(0, 1), layout.positions, (1, layout.token_count))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        layout = ctx.layout
        padded_grad = grad.new_zeros(*layout.is_selected.shape, grad.shape[2])
        padded_grad.flatten(0, 1).index_copy_(
            0, layout.positions[: layout.selected_count], grad[0, : layout.selected_count]
        )
        setattr(padded_grad, _SELECTED_ONLY_ATTRIBUTE, (id(layout), get_version_counter(padded_grad)))
        return padded_grad, None


class _Unpack(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, packed: Tensor, layout: TokenLayout, check_gradient: Callable[[Tensor], None]) -> Tensor:
        ctx.layout = layout
        ctx.check_gradient = check_gradient
        ctx.is_flattened = len(packed) == layout.token_count
        if ctx.is_flattened:
            return packed.index_select(0, layout._source_indices)
        return _gather_rows(packed[0], layout._source_indices, layout.is_selected.shape)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        layout = ctx.layout
        if getattr(grad, _SELECTED_ONLY_ATTRIBUTE, None) != (id(layout), get_version_counter(grad)):
            ctx.check_gradient(grad)
        if ctx.is_flattened:
            return grad.index_select(0, layout.positions), None, None
        return grad.flatten(0, 1).index_select(0, layout.positions)[None], None, None


def _gather_rows(rows: Tensor, indices: Tensor, leading_shape: tuple[int, ...]) -> Tensor:
    """Return `rows[indices]` with two leading dimensions. It is no view, so the caller may change it in place."""
    output = rows.new_empty(*leading_shape, *rows.shape[1:])
    torch.index_select(rows, 0, indices, out=output.flatten(0, 1))
    return output
