"""Runs the chunked losses of TRL's trainers on the planned head.

TRL calls only a model's backbone, and multiplies by `lm_head.weight` in kernels of its own. These interceptors call the
head module instead, so that every engine gathers its weight as planned, and reduce the lazy logits that it returns.
This module imports TRL only inside its functions.
"""

import inspect
import math
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from functools import partial
from types import ModuleType, SimpleNamespace
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor, nn
from torch.nn import functional

from fp8plan.formats import BLOCK
from fp8plan.kernels.loss_divergence import Teacher
from fp8plan.kernels.loss_softmax import LogitTransform
from fp8plan.runtime.forward_context import ForwardContext, use_forward_context
from fp8plan.runtime.parameters.module_state import compiled_models, get_module_state
from fp8plan.runtime.tensors.fused_loss import compute_fused_divergence
from fp8plan.runtime.tensors.lazy_logits import find_lazy_node, get_min_lazy_rows
from fp8plan.runtime.tensors.lazy_logits_reductions import record_fused_op, select_hidden_rows
from fp8plan.runtime.tensors.token_scores import TokenQuery, UniformGradHint, compute_token_scores

_UTILS_MODULE = "trl.trainer.utils"
_DISTILLATION_MODULE = "trl.trainer.distillation_trainer"
_SFT_OUTPUTS = ("log_probs", "entropy", "is_top1")
"""What `SFTTrainer` requests. Its default loss gives every log-probability the same gradient."""

_current_head: ContextVar[nn.Linear | None] = ContextVar("fp8plan_trl_head", default=None)
"""The planned head for which TRL is preparing or running its kernel."""
_heads_with_uneven_grads: WeakSet[nn.Module] = WeakSet()


def calls_planned_head(model: nn.Module) -> bool:
    """Return whether TRL has replaced a `forward` in `model` with one whose loss the interceptors can run."""
    if not isinstance(getattr(sys.modules.get(_UTILS_MODULE), "_ChunkedLogProbFunction", None), SimpleNamespace):
        return False
    for module in model.modules():
        forward = inspect.unwrap(vars(module).get("forward", print), stop=_is_trl_forward)
        if _is_trl_forward(forward):
            wants_fp32 = inspect.getclosurevars(forward).nonlocals["cast_lm_head_to_fp32"]
            return not wants_fp32 and _is_plain_linear(module.get_output_embeddings())  # type: ignore[operator]
    return False


def patch_log_prob_kernel() -> Callable[[], None]:
    """Intercept the `forward` that `add_fused_lm_head` assigns. Return the function that undoes this.

    A release of TRL with other internals is left as it is, and the plan then keeps its head in bf16.
    """
    utils = sys.modules[_UTILS_MODULE]
    interceptors: dict[str, Callable[..., Any]] = {
        "align_module_device": _track_head,
        "maybe_gather_lm_head_ctx": _skip_gather,
        "_use_triton": _should_drop_ignored_rows,
        "_supports_trl_loss_kernel": _should_use_logits_kernel,
    }
    kernel = getattr(utils, "_ChunkedLogProbFunction", None)
    if kernel is None or not interceptors.keys() <= vars(utils).keys():
        return lambda: None
    if _list_parameters(kernel.forward)[1:] != _list_parameters(_compute_log_probs)[1:]:
        return lambda: None
    replacements: dict[str, Any] = {
        name: partial(function, vars(utils)[name]) for name, function in interceptors.items()
    }
    replacements["_ChunkedLogProbFunction"] = SimpleNamespace(apply=partial(_intercept_log_probs, kernel.apply))
    return _replace_globals(utils, replacements)


def patch_divergence_loss() -> Callable[[], None]:
    """Intercept the loss of `DistillationTrainer`. Return the function that undoes this."""
    module = sys.modules[_DISTILLATION_MODULE]
    original = getattr(module, "_chunked_divergence_loss", None)
    if original is None or _list_parameters(original) != _list_parameters(_compute_divergence_loss)[1:]:
        return lambda: None
    return _replace_globals(module, {"_chunked_divergence_loss": partial(_intercept_divergence_loss, original)})


def _replace_globals(module: ModuleType, replacements: dict[str, Any]) -> Callable[[], None]:
    originals = {name: vars(module)[name] for name in replacements}
    vars(module).update(replacements)
    return partial(vars(module).update, originals)


def _list_parameters(function: Callable[..., Any]) -> list[str]:
    return list(inspect.signature(function).parameters)


def _is_trl_forward(function: Any) -> bool:
    return getattr(function, "__globals__", {}).get("__name__") == _UTILS_MODULE and (
        "cast_lm_head_to_fp32" in function.__code__.co_freevars
    )


def _is_plain_linear(module: Any) -> bool:
    """Return whether calling `module` multiplies by its `weight`, as TRL's kernels do. A PEFT wrapper may not."""
    return isinstance(module, nn.Linear) and "forward" not in vars(module)


def _is_fused_head(module: Any) -> bool:
    return _is_plain_linear(module) and any(config.fused_loss for config in get_module_state(module).matmuls)


@contextmanager
def _track_head(
    align_module_device: Callable[..., Any], module: nn.Module, *args: Any, **kwargs: Any
) -> Iterator[None]:
    """Make `module` the current head if it is planned. Only this call of TRL receives the module, not its weight."""
    token = _current_head.set(module if _is_fused_head(module) else None)  # type: ignore[arg-type]
    try:
        with align_module_device(module, *args, **kwargs):
            yield
    finally:
        _current_head.reset(token)


def _skip_gather(gather: Callable[..., Any], *parameters: Tensor | None) -> AbstractContextManager[Any]:
    """ZeRO-3's own hooks gather the weight of a head that is called."""
    return gather(*parameters) if _current_head.get() is None else nullcontext()


def _should_drop_ignored_rows(uses_triton: Callable[[torch.device], bool], device: torch.device) -> bool:
    """TRL drops the rows without a label only for its Triton kernels."""
    return _current_head.get() is not None or uses_triton(device)


def _should_use_logits_kernel(supports_kernel: Callable[..., bool], logits: Tensor, *args: Any, **kwargs: Any) -> bool:
    """The Triton kernel of `selective_log_softmax` would compute lazy logits. Its fallback to torch ops runs fused."""
    return find_lazy_node(logits) is None and supports_kernel(logits, *args, **kwargs)


def _intercept_log_probs(original: Callable[..., Any], *args: Any) -> Any:
    head = _current_head.get()
    return original(*args) if head is None else _compute_log_probs(head, *args)


@torch.compiler.disable
def _compute_log_probs(
    head: nn.Linear,
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    temperature: float,
    chunk_size: int,
    final_logit_softcapping: float | None,
    logit_scale: float,
    outputs: tuple[str, ...],
    support_ids: Tensor | None,
    score_ids: Tensor | None,
    vocab_size: int | None,
) -> tuple[Tensor | None, ...]:
    """Return the results of TRL's `ChunkedLogProbFunction`, whose parameters follow `head`."""
    row_count = len(hidden)
    transform = _create_transform(logit_scale, final_logit_softcapping, temperature, vocab_size)
    logits = transform.transform_values(_call_head(head, hidden)[:, : transform.class_count])
    no_ids = targets.new_empty((row_count, 0))
    id_tensors = (targets, no_ids if support_ids is None else support_ids, no_ids if score_ids is None else score_ids)
    query = TokenQuery(*(_pad_rows(ids, len(logits)) for ids in id_tensors))
    hint = None
    if outputs == _SFT_OUTPUTS and head not in _heads_with_uneven_grads:
        hint = UniformGradHint(row_count, partial(_heads_with_uneven_grads.add, head))
    scores = compute_token_scores(logits, query, hint)
    names = {"log_probs", *outputs} if score_ids is None else {"log_probs", "score_log_probs", *outputs}
    return tuple(values[:row_count] if name in names else None for name, values in scores._asdict().items())


def _intercept_divergence_loss(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Run the loss on the student's head if that is planned in FP8. For a bf16 head, TRL's fp32 logits are better."""
    arguments = inspect.signature(original).bind(*args, **kwargs)
    arguments.apply_defaults()
    weight = arguments.arguments["student_lm_head_weight"]
    for model in list(compiled_models):
        head = model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None  # type: ignore[operator]
        if _is_fused_head(head) and head.weight is weight and get_module_state(head).matmuls[0].recipe.has_fp8:  # type: ignore[union-attr, arg-type]
            result = _compute_divergence_loss(head, **arguments.arguments)
            if result is not None:
                return result
    return original(*args, **kwargs)


@torch.compiler.disable
def _compute_divergence_loss(
    head: nn.Linear,
    student_hidden_states: Tensor,
    teacher_hidden_states: Tensor,
    student_lm_head_weight: Tensor,
    teacher_lm_head_weight: Tensor,
    completion_mask: Tensor,
    beta: float,
    num_items_in_batch: Tensor | int | None,
    student_lm_head_bias: Tensor | None,
    teacher_lm_head_bias: Tensor | None,
    student_logit_scale: float,
    teacher_logit_scale: float,
    student_final_logit_softcapping: float | None,
    teacher_final_logit_softcapping: float | None,
    temperature: float,
    vocab_size: int | None,
) -> tuple[Tensor, Tensor, Tensor] | None:
    """Return the results of TRL's `_chunked_divergence_loss`, or `None` if a hook of `head` has read its logits."""
    token_mask = completion_mask != 0
    hidden = student_hidden_states[token_mask]
    node = find_lazy_node(_call_head(head, hidden))
    if node is None:
        return None
    padded_hidden = select_hidden_rows(node, None)
    row_mask = torch.arange(len(padded_hidden), device=hidden.device) < len(hidden)
    transform = _create_transform(student_logit_scale, student_final_logit_softcapping, temperature, vocab_size)

    device_type = hidden.device.type
    dtype = (
        torch.get_autocast_dtype(device_type) if torch.is_autocast_enabled(device_type) else teacher_hidden_states.dtype
    )
    with sys.modules[_UTILS_MODULE].maybe_gather_lm_head_ctx(teacher_lm_head_weight, teacher_lm_head_bias):
        teacher = Teacher(
            hidden=_pad_rows(teacher_hidden_states[token_mask], len(padded_hidden)).to(dtype),
            weight=_get_full_tensor(teacher_lm_head_weight).to(dtype),
            bias=None if teacher_lm_head_bias is None else _get_full_tensor(teacher_lm_head_bias).to(dtype),
            transform=_create_transform(teacher_logit_scale, teacher_final_logit_softcapping, temperature, vocab_size),
        )
        divergence, entropy = compute_fused_divergence(
            padded_hidden, record_fused_op(node, "divergence"), transform, teacher, beta, row_mask
        )
    token_count = token_mask.sum()
    divisor = token_count.clamp(min=1) if num_items_in_batch is None else num_items_in_batch
    if isinstance(divisor, Tensor):
        divisor = divisor.to(hidden.device)
    return node.apply_backward_hooks(divergence) / divisor, entropy, token_count


def _create_transform(scale: float, cap: float | None, temperature: float, class_count: int | None) -> LogitTransform:
    """Return `cap * tanh(scale * logits / cap) / temperature`, or the same without a cap."""
    transform = LogitTransform(scale if cap is None else scale / cap, cap, class_count)
    return transform.scale_by(1 / temperature)


def _call_head(head: nn.Linear, hidden: Tensor) -> Tensor:
    """Return the logits of the rows `hidden`, followed by zero rows up to a positive multiple of `BLOCK`.

    The head is called on enough rows to return lazy logits in its planned precision, however few labels a batch has.
    """
    row_count = max(math.ceil(len(hidden) / BLOCK), 1) * BLOCK
    (config,) = get_module_state(head).matmuls
    min_row_count = max(config.min_tokens, get_min_lazy_rows(hidden.shape[1]))
    with use_forward_context(ForwardContext()):
        return head(_pad_rows(hidden, max(row_count, min_row_count)))[:row_count]


def _pad_rows(tensor: Tensor, row_count: int) -> Tensor:
    return functional.pad(tensor, (0, 0) * (tensor.ndim - 1) + (0, row_count - len(tensor)))


def _get_full_tensor(parameter: Any) -> Tensor:
    """Return the values of `parameter`, which FSDP2 may have sharded."""
    return (parameter.full_tensor() if hasattr(parameter, "placements") else parameter).detach()
