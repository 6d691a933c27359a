"""Runs one call of a block as its `StackPass` says: on packed tokens, or as a probe."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from fp8plan.errors import ModelError
from fp8plan.runtime.compat.block_calls import get_captured_outputs
from fp8plan.runtime.modules.padding.attention import create_attention_inputs
from fp8plan.runtime.modules.padding.call import StackPass, expand_mask
from fp8plan.runtime.modules.padding.state import ROUTER_LOGITS, list_token_arguments
from fp8plan.trace import block_arguments
from fp8plan.trace.inputs import Inputs


def run_probed_block(stack_pass: StackPass, run_forward: Callable[[], Any]) -> Any:
    """Return the result of `run_forward`, a block's ordinary call, and check the gradients of its outputs."""
    padded_shape = stack_pass.layout.is_selected.shape

    def add_check(tensor: Tensor) -> Tensor:
        is_per_token = tensor.shape[:2] == padded_shape or tensor.shape[:1] == (padded_shape.numel(),)
        if tensor.requires_grad and is_per_token:
            tensor.register_hook(stack_pass.check_gradient)
        return tensor

    return _map_outputs(run_forward, add_check)


def run_packed_block(
    stack_pass: StackPass, block: nn.Module, inputs: Inputs, run_packed_forward: Callable[[Any, Any], Any]
) -> Any:
    """Pack `inputs`, pass them as `args` and `kwargs` to `run_packed_forward`, and return its output unpacked."""
    layout = stack_pass.layout
    name, _, packing = stack_pass.state.blocks_by_id[id(block)]
    arguments = block_arguments.flatten_arguments(block, inputs)
    hidden_argument, *other_arguments = list_token_arguments(block, packing, arguments)
    replacements = {hidden_argument.path: layout.pack_hidden_states(arguments[hidden_argument.path])}
    for argument in other_arguments:
        replacements[argument.path] = layout.pack_argument(arguments[argument.path], argument)

    mask = arguments[packing.mask_path]
    # A reference model computes all tokens. Attention rounds as it does only in the same, padded layout.
    allows_band = not stack_pass.state.plan.compares_log_probs
    attention_inputs = create_attention_inputs(layout, mask, expand_mask(mask, layout.is_selected.shape), allows_band)
    if not mask.is_floating_point():  # only SDPA receives it, so a view of the packed shape keeps the graph static
        packed_shape = (1, layout.token_count) if mask.ndim == 2 else (1, 1, layout.token_count, layout.token_count)
        replacements[packing.mask_path] = layout.compute_once(
            "placeholder", mask, lambda: mask.new_empty(()).expand(packed_shape)
        )
    args, kwargs = block_arguments.replace_arguments(block, inputs, replacements)

    def run_forward() -> Any:
        output, attention_count = run_packed_forward((attention_inputs, *args), kwargs)
        if attention_count != packing.attention_count:
            raise ModelError(
                f"{name} no longer calls attention as it did when it was traced, so it cannot skip padding\n"
                "  Change its attention before fp8plan.compile, or set `padding: compute` in the policy."
            )
        return output

    return _map_outputs(run_forward, lambda tensor: layout.unpack_output(tensor, stack_pass.check_gradient))


def _map_outputs(run_forward: Callable[[], Any], function: Callable[[Tensor], Tensor]) -> Any:
    """Apply `function` to the tensors that `run_forward` returns, and to the router logits that it records."""
    router_logits = get_captured_outputs().get(ROUTER_LOGITS, [])
    earlier_count = len(router_logits)
    output = run_forward()
    router_logits[earlier_count:] = map(function, router_logits[earlier_count:])
    if type(output) in (tuple, list):
        return type(output)(function(value) if isinstance(value, Tensor) else value for value in output)
    return function(output) if isinstance(output, Tensor) else output
