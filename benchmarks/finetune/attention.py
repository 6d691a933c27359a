"""Variable-length FlashAttention for the peers, through torch's own kernel.

It does what transformers' `flash_attention_2` does, without that package: a padded batch is unpadded around the kernel.
"""

import inspect
from functools import partial
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch.nn.attention.varlen import varlen_attn

_GQA_OPTIONS = {"enable_gqa": True} if "enable_gqa" in inspect.signature(varlen_attn).parameters else {}
"""torch 2.11 takes grouped queries without this option."""
_CAUSAL_WINDOW = (-1, 0)


def use_varlen_attention(model: Any, max_length: int) -> None:
    """Make `model` read `cu_seq_lens_q`, and for a padded batch `token_indices`, in place of an attention mask."""
    transformers.AttentionInterface.register("varlen", partial(_compute_attention, max_length))
    model.set_attn_implementation("varlen")


def _compute_attention(
    max_length: int,
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    *,
    scaling: float,
    cu_seq_lens_q: Tensor,
    token_indices: Tensor | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    row_count, head_count, length, head_dim = query.shape
    operands = [tensor.transpose(1, 2).flatten(0, 1).bfloat16().contiguous() for tensor in (query, key, value)]
    if token_indices is not None:
        operands = [tensor.index_select(0, token_indices) for tensor in operands]
    if query.is_cuda:
        lengths = (cu_seq_lens_q, cu_seq_lens_q, max_length, max_length)
        output = varlen_attn(*operands, *lengths, scale=scaling, window_size=_CAUSAL_WINDOW, **_GQA_OPTIONS)
    else:
        output = _compute_masked_attention(*operands, cu_seq_lens_q, scaling)
    if token_indices is not None:
        output = output.new_zeros(row_count * length, head_count, head_dim).index_copy(0, token_indices, output)
    return output.view(row_count, length, head_count, head_dim), None


def _compute_masked_attention(query: Tensor, key: Tensor, value: Tensor, offsets: Tensor, scaling: float) -> Tensor:
    """Return what `varlen_attn`, which has no CPU kernel, would."""
    row_indices = torch.bucketize(torch.arange(len(query)), offsets, right=True)
    mask = (row_indices[:, None] == row_indices).tril()
    operands = [tensor.transpose(0, 1)[None] for tensor in (query, key, value)]
    output = nn.functional.scaled_dot_product_attention(*operands, mask, scale=scaling, enable_gqa=True)
    return output[0].transpose(0, 1).contiguous()
