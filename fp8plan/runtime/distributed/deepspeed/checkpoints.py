"""Frozen weights in DeepSpeed's checkpoints, below stage 3."""

import functools
from collections.abc import Callable
from typing import Any

from deepspeed.checkpoint.constants import FROZEN_PARAM_FRAGMENTS
from torch import Tensor

from fp8plan.runtime.distributed.base import find_parameter_ref
from fp8plan.runtime.parameters import weight_storage


def patch_frozen_checkpoints(ds_engine: Any) -> None:
    """Keep `ds_engine`, which saves and loads frozen parameters a second time, from taking FP8 data without scales."""
    vars(ds_engine)["_get_param_fragment_func"] = _dequantize_frozen_parameter
    vars(ds_engine)["load_module_state_dict"] = functools.partial(
        _load_without_frozen_fragments, ds_engine.load_module_state_dict
    )


def _dequantize_frozen_parameter(parameter: Tensor) -> Tensor:
    """Return the values of the frozen `parameter` on the CPU, for a checkpoint."""
    parameter_ref = find_parameter_ref(parameter)
    if parameter_ref is None:
        return parameter.detach().cpu()
    return weight_storage.get_dequantized_weight(*parameter_ref).cpu()


def _load_without_frozen_fragments(
    load_module_state_dict: Callable[..., Any], /, checkpoint: dict[str, Any], **options: Any
) -> Any:
    """Load `checkpoint` without its second copy of the frozen parameters. The module's state dict has them too."""
    return load_module_state_dict(checkpoint | {FROZEN_PARAM_FRAGMENTS: None}, **options)
