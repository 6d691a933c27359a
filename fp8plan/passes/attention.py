"""The pre-grad passes that rewrite calls of `scaled_dot_product_attention` (SDPA).

Query, key and value have the shape [batch, heads, tokens, head_dim].
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import statically_known_true

from fp8plan.kernels.attention import (
    MASKED_ATTENTION_OP,
    MAX_HEAD_DIM,
    PADDED_CAUSAL_SDPA,
    SDPA_WITHOUT_CUDNN,
    supports_masked_kernel,
)
from fp8plan.kernels.attention_packed import PACKED_ATTENTION_OP
from fp8plan.passes.node_args import get_args, get_first_arg
from fp8plan.passes.values import (
    get_example_value,
    has_equal_sizes,
    is_plain_fake_tensor,
    is_statically_equal,
    set_example_value,
)
from fp8plan.trace.calls import SDPA


class _SdpaArgs(NamedTuple):
    """The arguments of an SDPA node, with torch's defaults. A scalar that is computed in the graph is a node too."""

    query: fx.Node
    key: fx.Node
    value: fx.Node
    attn_mask: fx.Node | None = None
    dropout_p: float | fx.Node = 0.0
    is_causal: bool | fx.Node = False
    scale: float | fx.Node | None = None
    enable_gqa: bool | fx.Node = False


def replace_masked_sdpa(graph: fx.Graph) -> None:
    """Replace SDPA under a boolean mask by the kernel that skips fully masked tiles.

    Before:
        out = sdpa(q, repeat_heads(k), repeat_heads(v), mask)
    After:
        out = attention(q, k, v, mask, scale)

    Without a mask, torch's kernel is faster. Calls with dropout or an additive mask also stay with torch.
    """
    for node, args in _iter_sdpa_calls(graph):
        if args.attn_mask is None or args.dropout_p or args.is_causal:
            continue
        if isinstance(args.scale, fx.Node) or not (args.scale is None or args.scale > 0):
            continue
        example_values = map(get_example_value, (node, args.query, args.key, args.value, args.attn_mask))
        if not _can_use_masked_kernel(*example_values):
            continue
        with graph.inserting_before(node):
            key, value = _remove_head_repeats(graph, args.key, args.value)
        head_dim = get_example_value(args.query).shape[-1]
        scale = float(args.scale or head_dim**-0.5)
        _replace_call(node, MASKED_ATTENTION_OP, args.query, key, value, args.attn_mask, scale)


def share_packed_attention_heads(graph: fx.Graph) -> None:
    """Give the attention of packed tokens its keys and values before their heads were repeated.

    Before:
        out = packed_attention(q, repeat_heads(k), repeat_heads(v), tile_kinds, mask_words, scale)
    After:
        out = packed_attention(q, k, v, tile_kinds, mask_words, scale)
    """
    for node in graph.find_nodes(op="call_function", target=PACKED_ATTENTION_OP):
        query, key, value, *other_args = node.args
        with graph.inserting_before(node):
            node.args = (query, *_remove_head_repeats(graph, key, value), *other_args)


def clone_attention_values(graph: fx.Graph) -> None:
    """Copy SDPA's value if it is a slice of a larger tensor and the query is not.

    Before:
        q, k, v = split(qkv)
        out = sdpa(rope(q), rope(k), v)
    After:
        q, k, v = split(qkv)
        out = sdpa(rope(q), rope(k), v.clone())

    SDPA saves its inputs for backward. Without the copy, `v` would keep all of `qkv` alive.
    """
    packed_nodes = graph.find_nodes(op="call_function", target=PACKED_ATTENTION_OP)
    packed_calls = [(node, _SdpaArgs(*get_args(node)[:3])) for node in packed_nodes]
    for node, args in (*_iter_sdpa_calls(graph), *packed_calls):
        query = get_example_value(args.query)
        value = get_example_value(args.value)
        if not is_plain_fake_tensor(value) or value._base is None or value._base is query._base:
            continue
        value_width = value.shape[1] * value.shape[-1]
        if statically_known_true(value._base.shape[-1] > value_width) and args.value.op != "placeholder":
            with graph.inserting_before(node):
                cloned_value = graph.call_method("clone", (args.value,))
            set_example_value(cloned_value, value)
            node.replace_input_with(args.value, cloned_value)


def make_attention_bias_contiguous(graph: fx.Graph) -> None:
    """Make SDPA's mask contiguous if its last dimension is strided.

    Before:
        out = sdpa(q, k, v, bias.permute(2, 0, 1))
    After:
        out = sdpa(q, k, v, bias.permute(2, 0, 1).contiguous())

    torch's fused kernels reject such an additive mask, and SDPA then falls back to fp32 matmuls.
    """
    for node, args in _iter_sdpa_calls(graph):
        if args.attn_mask is None:
            continue
        mask = get_example_value(args.attn_mask)
        if mask.ndim == 0 or statically_known_true(mask.stride(-1) <= 1):
            continue
        # The backward of the fused kernels fails if only the mask requires a gradient.
        qkv = map(get_example_value, (args.query, args.key, args.value))
        if mask.requires_grad and not any(tensor.requires_grad for tensor in qkv):
            continue
        with graph.inserting_before(node):
            contiguous_mask = graph.call_method("contiguous", (args.attn_mask,))
        set_example_value(contiguous_mask, mask.contiguous())
        node.replace_input_with(args.attn_mask, contiguous_mask)


def rewrite_dynamic_sdpa(graph: fx.Graph) -> None:
    """Limit the sequence lengths that cuDNN sees, once the length has changed and Dynamo has made it symbolic.

    Before:
        a = sdpa(q, k, v, mask)
        b = sdpa(q, k, v, is_causal=True)
    After:
        a = SDPA_WITHOUT_CUDNN(q, k, v, mask)
        b = PADDED_CAUSAL_SDPA(q, k, v, length_multiple)

    cuDNN takes about 0.1 s to prepare for each new length.
    """
    for node, args in _iter_sdpa_calls(graph):
        key = get_example_value(args.key)
        if not is_plain_fake_tensor(key) or not isinstance(key.shape[-2], torch.SymInt):
            continue
        if any(isinstance(option, fx.Node) for option in (args.dropout_p, args.scale, args.is_causal, args.enable_gqa)):
            continue
        key_length = key.shape[-2]
        query_length = get_example_value(args.query).shape[-2]
        qkv = (args.query, args.key, args.value)
        if args.attn_mask is not None:
            if not args.is_causal and not args.enable_gqa:
                _replace_call(node, SDPA_WITHOUT_CUDNN, *qkv, args.attn_mask, args.dropout_p, args.scale)
        elif args.is_causal and key.ndim == 4 and is_statically_equal(query_length, key_length):
            length_multiple = _choose_length_multiple(key_length)
            _replace_call(node, PADDED_CAUSAL_SDPA, *qkv, args.dropout_p, args.scale, args.enable_gqa, length_multiple)


def _iter_sdpa_calls(graph: fx.Graph) -> Iterator[tuple[fx.Node, _SdpaArgs]]:
    for node in graph.find_nodes(op="call_function", target=SDPA):
        kwargs = {name: value for name, value in node.kwargs.items() if name in _SdpaArgs._fields}
        yield node, _SdpaArgs(*get_args(node), **kwargs)


def _replace_call(node: fx.Node, target: Any, *args: Any) -> None:
    node.target = target
    node.args = args
    node.kwargs = {}


def _choose_length_multiple(length: torch.SymInt) -> int:
    """Return the multiple to which sequences of about `length` tokens are padded.

    Padding to a full cuDNN tile of 128 costs no time, but would multiply the saved activations of short sequences.
    """
    traced_length = length.node.hint or 0  # reading the hint adds no guard
    for multiple in (128, 64, 32):
        if traced_length >= 8 * multiple:
            return multiple
    return 16


def _can_use_masked_kernel(output: Tensor, query: Tensor, key: Tensor, value: Tensor, mask: Tensor) -> bool:
    """Return whether `MASKED_ATTENTION_OP` supports an SDPA call with these example values."""
    if not all(map(is_plain_fake_tensor, (query, key, value, mask))) or {query.ndim, key.ndim, value.ndim} != {4}:
        return False
    if not supports_masked_kernel(query.device):
        return False
    if output.dtype != torch.bfloat16 or mask.dtype != torch.bool:
        return False
    batch_size, head_count, _, head_dim = query.shape
    key_batch_size, key_head_count, _, _ = key.shape
    if not isinstance(head_dim, int) or head_dim > MAX_HEAD_DIM:
        return False
    # These comparisons add guards if the sizes are symbolic.
    if not all(key_size == value_size for key_size, value_size in zip(key.shape, value.shape, strict=True)):
        return False
    return bool(batch_size == key_batch_size and head_count % key_head_count == 0)


def _remove_head_repeats(graph: fx.Graph, key: fx.Node, value: fx.Node) -> tuple[fx.Node, fx.Node]:
    """Return `key` and `value` as they were before their heads were repeated, or unchanged if they were not.

    Under a mask, models repeat the key and value heads for each query head, because torch's kernels then need that.
    """
    key_source = _find_repeat_source(key)
    value_source = _find_repeat_source(value)
    if key_source is None or value_source is None:
        return key, value
    if get_example_value(key_source).shape[1] != get_example_value(value_source).shape[1]:
        return key, value
    return graph.call_method("squeeze", (key_source, 2)), graph.call_method("squeeze", (value_source, 2))


def _find_repeat_source(node: fx.Node) -> fx.Node | None:
    """Return `x` if `node` is `x.expand(batch, heads, repeats, tokens, head_dim).reshape(batch, -1, tokens, head_dim)`.

    `x` must have the shape [batch, heads, 1, tokens, head_dim], with a static number of heads.
    """
    if node.target != "reshape":
        return None
    expanded = get_first_arg(node)
    if expanded.target != "expand":
        return None
    source = get_first_arg(expanded)
    source_shape = get_example_value(source).shape
    if len(source_shape) != 5 or not isinstance(source_shape[1], int):
        return None
    batch_size, _, token_count, head_dim = get_example_value(node).shape
    head_count = get_example_value(expanded).shape[1]
    return source if has_equal_sizes(source_shape, (batch_size, head_count, 1, token_count, head_dim)) else None
