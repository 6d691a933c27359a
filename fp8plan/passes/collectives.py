"""The post-grad pass that quantizes the all-gathers inside a block, which are those of sequence parallelism."""

import operator
from functools import partial

import torch
from torch import fx

from fp8plan.formats import ALIGNMENT, E4M3
from fp8plan.kernels.cast import CAST_OP
from fp8plan.kernels.row_quantization import QUANTIZE_ROWS_OP
from fp8plan.passes.elementwise import CONVERT_OP, RESHAPE_OPS, aten
from fp8plan.passes.emit import emit_node
from fp8plan.passes.node_args import get_cast_args
from fp8plan.passes.values import get_fake_tensor

_ALL_GATHER_OP = torch.ops._c10d_functional.all_gather_into_tensor.default
_WAIT_OP = torch.ops._c10d_functional.wait_tensor.default
_DATA_MOVEMENT_OPS = (
    _ALL_GATHER_OP,
    _WAIT_OP,
    *RESHAPE_OPS,
    operator.getitem,
    aten.split.Tensor,
    aten.cat.default,
    aten.clone.default,
    aten.permute.default,
    aten.alias.default,
)
_FP32_MANTISSA_BITS = 23


def quantize_all_gathers(graph: fx.Graph) -> None:
    """Send a bf16 all-gather in FP8 if its result is only cast to E4M3.

    Before:
        g  = all_gather(x)
        g8 = cast(g)
    After:
        qdata, scale = all_gather(quantize_rows(x))
        g8 = cast(qdata * scale)

    Each token has a separate scale, so the ranks need not agree on one first. The cast then only shifts exponents, and
    the matmul receives the same values as without this pass.

    The exponent of each scale follows its row's data in the same message. Two concurrent all-gathers can crash gloo,
    whose worker threads write one string without a lock.
    """
    for all_gather in graph.find_nodes(op="call_function", target=_ALL_GATHER_OP):
        if get_fake_tensor(all_gather).dtype != torch.bfloat16 or not _is_only_cast_to_e4m3(all_gather):
            continue
        shard, *group_args = all_gather.args
        with graph.inserting_before(all_gather):
            quantized_all_gather = emit_node(graph, _ALL_GATHER_OP, _emit_quantized_message(graph, shard), *group_args)
        for wait in list(all_gather.users):
            with graph.inserting_before(wait):
                message = emit_node(graph, _WAIT_OP, quantized_all_gather)
                wait.replace_all_uses_with(_emit_dequantized_values(graph, message))
            graph.erase_node(wait)
        graph.erase_node(all_gather)


def _is_only_cast_to_e4m3(node: fx.Node) -> bool:
    """Return whether every path from `node` leads through data movement ops to a cast to E4M3."""
    if node.target is CAST_OP:
        return get_cast_args(node).fp8_format == E4M3.name
    return node.target in _DATA_MOVEMENT_OPS and all(map(_is_only_cast_to_e4m3, node.users))


def _emit_quantized_message(graph: fx.Graph, values: fx.Node) -> fx.Node:
    """Emit the uint8 message for `values`: each row in E4M3, followed by the exponent of its scale.

    The exponent is repeated `ALIGNMENT` times, so that the rows stay aligned.
    """
    emit_op = partial(emit_node, graph)
    quantized = emit_op(QUANTIZE_ROWS_OP, values)
    qdata = emit_op(operator.getitem, quantized, 0)
    scale_bits = emit_op(operator.getitem, quantized, 1)
    exponent = emit_op(aten.bitwise_right_shift.Tensor_Scalar, scale_bits, _FP32_MANTISSA_BITS)
    exponent = emit_op(CONVERT_OP, exponent, torch.uint8)
    unchanged_sizes = [-1] * (get_fake_tensor(scale_bits).ndim - 1)
    repeated_exponent = emit_op(aten.expand.default, exponent, [*unchanged_sizes, ALIGNMENT])
    qdata_bytes = emit_op(aten.view.dtype, qdata, torch.uint8)
    return emit_op(aten.cat.default, [qdata_bytes, repeated_exponent], -1)


def _emit_dequantized_values(graph: fx.Graph, message: fx.Node) -> fx.Node:
    """Emit the ops that dequantize the rows of `message` to bf16."""
    emit_op = partial(emit_node, graph)
    fp8_message = emit_op(aten.view.dtype, message, torch.float8_e4m3fn)
    qdata = emit_op(aten.slice.Tensor, fp8_message, -1, 0, -ALIGNMENT)
    exponent = emit_op(aten.slice.Tensor, message, -1, -1)
    exponent = emit_op(CONVERT_OP, exponent, torch.int32)
    scale_bits = emit_op(aten.bitwise_left_shift.Tensor_Scalar, exponent, _FP32_MANTISSA_BITS)
    scale = emit_op(aten.view.dtype, scale_bits, torch.float32)
    unscaled_values = emit_op(CONVERT_OP, qdata, torch.float32)
    values = emit_op(aten.mul.Tensor, unscaled_values, scale)
    return emit_op(CONVERT_OP, values, torch.bfloat16)
