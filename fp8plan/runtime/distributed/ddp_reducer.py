"""Keeps DDP's buckets in the dtypes of the parameters. After a cast, DDP would silently stop reducing a gradient."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import distributed, nn
from torch.nn.parallel import DistributedDataParallel

from fp8plan.runtime.distributed.base import find_parameter_ref
from fp8plan.runtime.parameters import master_remainder
from fp8plan.runtime.parameters.module_state import compiled_models, get_runtime

_BUCKET_DTYPES_ATTR = "_fp8plan_bucket_dtypes"


def intercept_ddp_init(
    initialize: Callable[..., None], wrapper: Any, /, module: nn.Module, *args: Any, **kwargs: Any
) -> None:
    """Cast the weights of each compiled model that shares parameters with `module`, then construct DDP's `wrapper`."""
    parameter_ids = set(map(id, module.parameters()))
    for model in list(compiled_models):
        if not parameter_ids.isdisjoint(map(id, model.parameters())):
            get_runtime(model).prepare_for_buckets(model)
    initialize(wrapper, module, *args, **kwargs)
    vars(wrapper)[_BUCKET_DTYPES_ATTR] = _list_trained_dtypes(wrapper)
    if inspect.signature(initialize).bind(wrapper, module, *args, **kwargs).arguments.get("init_sync", True):
        _broadcast_remainders(wrapper)


def _broadcast_remainders(wrapper: Any) -> None:
    """Complete DDP's broadcast of the bf16 weights. A weight may return to fp32 before the ranks next synchronize."""
    parameter_refs = [ref for ref in map(find_parameter_ref, wrapper._module_parameters) if ref is not None]
    group = wrapper.process_group
    if parameter_refs and group.size() > 1 and distributed.get_backend(group) != "fake":
        master_remainder.broadcast_remainders(parameter_refs, group, wrapper.device)


def rebuild_reducer_if_cast(wrapper: Any) -> None:
    """Give `wrapper` a new reducer, with the same hooks, if a parameter has changed its dtype. No collective runs."""
    dtypes = _list_trained_dtypes(wrapper)
    bucket_dtypes = vars(wrapper).setdefault(_BUCKET_DTYPES_ATTR, dtypes)
    if all(None in pair or pair[0] == pair[1] for pair in zip(dtypes, bucket_dtypes, strict=True)):
        return
    wrapper._remove_autograd_hooks()
    wrapper.__setstate__({"process_group": wrapper.process_group})  # this builds the reducer of an unpickled wrapper
    comm_hooks, wrapper._comm_hooks = wrapper._comm_hooks, []
    for hook, state in comm_hooks:
        wrapper.register_comm_hook(state, hook)
    is_in_forward = DistributedDataParallel._get_active_ddp_module() is wrapper
    if is_in_forward and torch.is_grad_enabled() and wrapper.require_backward_grad_sync:
        wrapper.reducer.prepare_for_forward()
    vars(wrapper)[_BUCKET_DTYPES_ATTR] = dtypes


def _list_trained_dtypes(wrapper: Any) -> list[torch.dtype | None]:
    """Return the dtype of each parameter of `wrapper`, or `None` for a frozen one."""
    return [parameter.dtype if parameter.requires_grad else None for parameter in wrapper._module_parameters]
