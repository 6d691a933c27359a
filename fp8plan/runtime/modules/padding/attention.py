"""Runs a block's attention on packed tokens, while the rest of the block runs as written."""

from collections.abc import Callable
from types import FunctionType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fp8plan.kernels.attention import MAX_HEAD_DIM, supports_masked_kernel
from fp8plan.kernels.attention_band import create_band_mask
from fp8plan.kernels.attention_packed import PACKED_ATTENTION_OP
from fp8plan.runtime.compat.block_calls import mark_length_dynamic
from fp8plan.runtime.modules.padding.layout import TokenLayout
from fp8plan.runtime.modules.subclassing import Forward
from fp8plan.trace.calls import SDPA, SDPA_ARGUMENTS, is_attention_matmul, redispatch_call


class AttentionInputs(NamedTuple):
    """What attention needs to know about the padded batch. A compiled graph takes only the tensors that it reads."""

    positions: Tensor
    mask: Tensor
    """The padded mask, of the shape [batch, heads or 1, length or 1, length]."""
    band_mask: tuple[Tensor, ...]
    """The flattened tensors of the `BandMask`. It is empty if attention must run in the padded layout."""


def create_attention_inputs(layout: TokenLayout, argument: Tensor, mask: Tensor, allows_band: bool) -> AttentionInputs:
    """Return the attention inputs of a block that has received the mask `argument`, whose 4-D form is `mask`."""

    def create_flat_band_mask() -> tuple[Tensor, ...]:
        if mask.dtype != torch.bool or mask.shape[1] != 1 or not supports_masked_kernel(mask.device):
            return ()
        square_mask = mask[:, 0].expand(-1, mask.shape[-1], -1)
        band_mask = create_band_mask(square_mask, layout.positions, layout.selected_count)
        return tuple(mark_length_dynamic(tensor.flatten().detach()) for tensor in band_mask)

    band_mask = layout.compute_once("band mask", argument, create_flat_band_mask) if allows_band else ()
    return AttentionInputs(layout.positions, mask, band_mask)


def create_packed_forward(forward: Forward) -> Forward:
    """Return `forward` for packed tokens. It takes `AttentionInputs` first, and also returns the attention count."""

    def run_packed_forward(self: nn.Module, attention_inputs: AttentionInputs, /, *args: Any, **kwargs: Any) -> Any:
        mode = _PackedAttentionMode(attention_inputs)
        with mode:
            output = forward(self, *args, **kwargs)
        return output, mode.attention_count

    # Dynamo keeps graphs, their limit and the shapes that it has seen for each code object, so each class gets its own.
    code = run_packed_forward.__code__.replace(co_name=f"packed_{forward.__qualname__.replace('.', '_')}")
    return FunctionType(code, globals(), closure=run_packed_forward.__closure__)


class _PackedAttentionMode(TorchFunctionMode):
    """Replaces SDPA, and the two matmuls of unfused attention. `plan.packing_analysis` has checked these calls."""

    def __init__(self, inputs: AttentionInputs) -> None:
        super().__init__()
        self.inputs = inputs
        self.attention_count = 0

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is SDPA:
            self.attention_count += 1
            return self._run_sdpa(**dict(zip(SDPA_ARGUMENTS, args, strict=False)), **kwargs)
        if not is_attention_matmul(func, args, kwargs):
            return redispatch_call(func, args, kwargs)
        # The scores keep the padded shape, and so fit the mask that the block adds to them.
        self.attention_count += 1
        if self.attention_count % 2:
            return torch.matmul(self._unpack_heads(args[0]), self._unpack_heads(args[1].mT).mT)
        return self._pack_heads(torch.matmul(args[0], self._unpack_heads(args[1])))

    def _run_sdpa(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        scale: float | None = None,
        enable_gqa: bool = False,
    ) -> Tensor:
        """Run attention under the padded batch's mask, for which `attn_mask` stands."""
        head_dim = query.shape[3]
        is_bf16 = query.dtype == torch.bfloat16 or torch.is_autocast_enabled(query.device.type)
        has_supported_heads = head_dim <= MAX_HEAD_DIM and key.shape == value.shape
        has_supported_options = not dropout_p and not is_causal and (scale is None or scale > 0)
        if self.inputs.band_mask and is_bf16 and has_supported_heads and has_supported_options:
            return PACKED_ATTENTION_OP(query, key, value, *self.inputs.band_mask, scale or head_dim**-0.5)
        query, key, value = [self._unpack_heads(tensor) for tensor in (query, key, value)]
        output = SDPA(query, key, value, self.inputs.mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa)
        return self._pack_heads(output)

    def _unpack_heads(self, packed: Tensor) -> Tensor:
        """Return [1, heads, tokens, head_dim] as [batch, heads, length, head_dim], with zeros at skipped tokens."""
        batch_size, _, _, length = self.inputs.mask.shape
        rows = packed[0].transpose(0, 1)
        padded = rows.new_zeros(batch_size * length, *rows.shape[1:]).index_copy(0, self.inputs.positions, rows)
        return padded.view(batch_size, length, *rows.shape[1:]).transpose(1, 2)

    def _pack_heads(self, padded: Tensor) -> Tensor:
        return padded.transpose(1, 2).flatten(0, 1).index_select(0, self.inputs.positions)[None].transpose(1, 2)
