"""Calls that extend a key-value cache without gradients, as those of `generate` do. The host is their bottleneck.

fp8plan does not compile them, because that would take longer than most generation does. Instead, all calls on one cache
share one check of the model's guard. Calls that are too small for FP8 take a fast path, which skips the FP8 ops and
autograd dispatch. That saves more host time than autocast costs.
"""

import weakref
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from fp8plan.formats import UNSHARDED_ENGINES
from fp8plan.kernels.attention import disable_cudnn_sdpa
from fp8plan.plan.plan import Plan
from fp8plan.runtime.compat.autograd import skip_autograd_dispatch
from fp8plan.runtime.compat.dynamo import is_tracing
from fp8plan.runtime.compat.guards import ModuleHookGuard
from fp8plan.runtime.forward_context import ForwardContext, get_forward_context
from fp8plan.runtime.inference.gemv import GemvDecompositionMode
from fp8plan.trace.huggingface import find_kv_cache
from fp8plan.trace.inputs import Inputs
from fp8plan.trace.wrapping import uses_only_library_modules


class _TracingState:
    """`ForwardContext.skips_fp8_ops` while Dynamo traces, since Dynamo cannot read a context variable."""

    def __init__(self) -> None:
        self.skips_fp8_ops = False


_tracing_state = _TracingState()


def should_skip_fp8_ops() -> bool:
    """Return whether the running call takes the fast path. In such a call, `Tensor._base` of a view may be unset."""
    if is_tracing():
        return _tracing_state.skips_fp8_ops and not torch.is_grad_enabled()
    context = get_forward_context()
    return context is not None and context.skips_fp8_ops


def get_fast_path_token_limit(plan: Plan) -> int | None:
    """Return the token count below which a call needs no FP8 op, or `None` if `generate` may not compile the model."""
    if any(matmul.backend == "te" for matmul in plan.matmuls):
        return None
    if plan.engine not in UNSHARDED_ENGINES or any(tensor.weight == "fp8" for tensor in plan.tensors):
        return 0
    return plan.min_decode_tokens or plan.min_tokens


def is_generate_compiling(module: Any, kwargs: Mapping[str, Any]) -> bool:
    """Return whether `generate` is compiling `module` for a static cache. An eager call has then applied the plan."""
    if not is_tracing() or torch.is_grad_enabled() or module.training:
        return False
    if module._fp8plan.fast_path_max_tokens is None:
        return False
    return getattr(find_kv_cache(kwargs.values()), "is_compileable", False)


def trace_decode_call(forward: Callable[..., Any], module: Any, args: Any, kwargs: Any) -> tuple[Any, bool]:
    """Run `forward` while `generate` compiles `module`. Return its output, and whether the caller had autocast on.

    Small steps skip the FP8 ops, which would double the number of guards that Dynamo checks for each token.
    """
    input_ids = _find_input_ids(kwargs)
    device_type = (next(module.parameters()) if input_ids is None else input_ids).device.type
    had_autocast = torch.is_autocast_enabled(device_type)
    is_decode_step = input_ids is not None and input_ids.shape[-1] == 1
    caller_skips_fp8_ops = _tracing_state.skips_fp8_ops  # the root module's wrapper calls the backbone's
    starts_fast_path = (
        not caller_skips_fp8_ops and is_decode_step and bool(input_ids.numel() < module._fp8plan.fast_path_max_tokens)
    )
    uses_gemv = starts_fast_path and input_ids.numel() == 1
    _tracing_state.skips_fp8_ops = caller_skips_fp8_ops or starts_fast_path
    try:
        with torch.autocast(device_type, torch.bfloat16), GemvDecompositionMode() if uses_gemv else nullcontext():
            return forward(module, *args, **kwargs), had_autocast
    finally:
        _tracing_state.skips_fp8_ops = caller_skips_fp8_ops


class DecodeState:
    """What consecutive calls on one key-value cache share. A new plan replaces it."""

    def __init__(self, model: nn.Module, plan: Plan) -> None:
        self.device = torch.device("cpu")
        """The device of the latest call."""
        self._get_latest_cache: Callable[[], Any] = lambda: None
        self._is_unsharded = plan.engine in UNSHARDED_ENGINES
        self._hook_guard = ModuleHookGuard(model.modules())
        self._fast_path_token_limit = 0
        has_ordinary_parameters = all(type(parameter) is nn.Parameter for parameter in model.parameters())
        if has_ordinary_parameters and uses_only_library_modules(model):
            self._fast_path_token_limit = get_fast_path_token_limit(plan) or 0

    def is_decode_step(self, cache: Any, inputs: Inputs) -> bool:
        """Return whether this call extends the latest call's `cache` by one token for each sequence.

        This is never so under a sharding engine, which may expose other parameters on each call.
        """
        if not self._is_unsharded or self._get_latest_cache() is not cache:
            return False
        return getattr(_find_input_ids(inputs.kwargs), "shape", ())[1:] == (1,)

    def run_forward(
        self,
        context: ForwardContext,
        forward: Callable[..., Any],
        inputs: Inputs,
        cache: Any,
        device: torch.device,
        is_decode_step: bool,
    ) -> Any:
        """Run `forward` on `inputs`, which contain `cache`, on the fast path if the call is small enough."""
        self._get_latest_cache = weakref.ref(cache)
        self.device = device
        input_ids = _find_input_ids(inputs.kwargs)
        context.skips_fp8_ops = (
            input_ids is not None
            # A first call may bring an image or an encoder's states, which have more tokens than `input_ids`.
            and (is_decode_step or _has_only_text_inputs(inputs, cache))
            and input_ids.numel() < self._fast_path_token_limit
            and not self._hook_guard.has_hooks()
        )
        with (
            disable_cudnn_sdpa() if is_decode_step else nullcontext(),
            skip_autograd_dispatch() if context.skips_fp8_ops else nullcontext(),
        ):
            return forward(*inputs.args, **inputs.kwargs)


def _find_input_ids(kwargs: Mapping[str, Any]) -> Any:
    return kwargs.get("decoder_input_ids", kwargs.get("input_ids"))


def _has_only_text_inputs(inputs: Inputs, cache: Any) -> bool:
    """Return whether each argument other than `cache` is `None`, an integer, or a tensor of integers or booleans."""
    return all(
        not value.is_floating_point() if isinstance(value, Tensor) else isinstance(value, int | None)
        for value in (*inputs.args, *inputs.kwargs.values())
        if value is not cache
    )
