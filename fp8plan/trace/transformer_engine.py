"""Trace stubs for Transformer Engine's layers, whose kernels do not accept fake tensors.

A stub has the layer's matmuls, dataflow and output shapes, but not its exact arithmetic. Its parameters are named as
in the layer's `forward`, since a model may pass them by keyword.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional


def get_te_layer_name(module: nn.Module) -> str | None:
    """Return the name of the Transformer Engine class that `module` is an instance of, or `None`."""
    for base_class in type(module).__mro__:
        if base_class.__module__.startswith("transformer_engine."):
            return base_class.__name__
    return None


def is_te_matmul_layer(module: nn.Module) -> bool:
    """Return whether `module` is a Transformer Engine layer that multiplies by weights that it holds directly."""
    return get_te_layer_name(module) in ("Linear", "LayerNormLinear", "LayerNormMLP")


def get_traceable_forward(module: nn.Module) -> Callable[..., Any]:
    """Return the trace stub of a Transformer Engine `module`, or the `forward` of any other."""
    trace_stub = _TRACE_STUBS.get(get_te_layer_name(module) or "")
    return functools.partial(trace_stub, module) if trace_stub else module.forward


def _apply_norm(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return functional.layer_norm(x.bfloat16(), weight.shape, weight, bias)


def _apply_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    # A layer without a bias holds an empty tensor that is not a parameter.
    return functional.linear(x, weight, bias if isinstance(bias, nn.Parameter) else None)


def _pack_outputs(layer: Any, output: Tensor, bias: Tensor, norm_output: Tensor) -> Tensor | tuple[Tensor, ...]:
    """Return `output`, in a tuple with `bias` and `norm_output` if `layer` is configured to return them."""
    extra_outputs = []
    if layer.return_bias:
        extra_outputs.append(bias)
    if getattr(layer, "return_layernorm_output", False):
        extra_outputs.append(norm_output)
    return (output, *extra_outputs) if extra_outputs else output


def _trace_linear(layer: Any, inp: Tensor, *args: Any, **kwargs: Any) -> Any:
    x = inp
    if hasattr(layer, "layer_norm_weight"):
        x = _apply_norm(inp, layer.layer_norm_weight, layer.layer_norm_bias)
    weights = [getattr(layer, name) for name in layer.weight_names]
    biases = [getattr(layer, name) for name in layer.bias_names]
    outputs = [_apply_linear(x, weight, bias) for weight, bias in zip(weights, biases, strict=True)]
    output = torch.cat(outputs, -1) if len(outputs) > 1 else outputs[0]
    return _pack_outputs(layer, output, torch.cat(biases), x)


def _trace_mlp(layer: Any, inp: Tensor, *args: Any, **kwargs: Any) -> Any:
    x = _apply_norm(inp, layer.layer_norm_weight, layer.layer_norm_bias)
    intermediate = functional.gelu(_apply_linear(x, layer.fc1_weight, layer.fc1_bias))
    intermediate = intermediate[..., : layer.fc2_weight.shape[1]]  # a gated activation halves the width
    output = _apply_linear(intermediate, layer.fc2_weight, layer.fc2_bias)
    return _pack_outputs(layer, output, layer.fc2_bias, x)


def _trace_norm(layer: Any, input: Tensor) -> Tensor:
    return _apply_norm(input, layer.weight, getattr(layer, "bias", None))


def _trace_attention(
    layer: Any, query_layer: Tensor, key_layer: Tensor, value_layer: Tensor, *args: Any, **kwargs: Any
) -> Tensor:
    qkv_format = kwargs.get("qkv_format") or layer.qkv_format
    sequence_dim = max(qkv_format.find("s"), 0)  # "sbhd", "bshd", or "thd", whose tokens come first
    query, key, value = (tensor.movedim(sequence_dim, -2) for tensor in (query_layer, key_layer, value_layer))
    output = functional.scaled_dot_product_attention(query, key, value, enable_gqa=True)
    return output.movedim(-2, sequence_dim).flatten(-2)


def _trace_without_rope(layer: Any, *args: Any, **kwargs: Any) -> Any:
    return layer.__class__.forward(layer, *args, **kwargs | {"rotary_pos_emb": None})


_TRACE_STUBS: dict[str, Callable[..., Any]] = {
    "Linear": _trace_linear,
    "LayerNormLinear": _trace_linear,
    "LayerNormMLP": _trace_mlp,
    "LayerNorm": _trace_norm,
    "RMSNorm": _trace_norm,
    "DotProductAttention": _trace_attention,
    "MultiheadAttention": _trace_without_rope,
}
