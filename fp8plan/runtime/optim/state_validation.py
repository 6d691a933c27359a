"""Rejects loaded optimizer state that no sequence of steps can have produced.

Zeros alone prove nothing: a parameter or an embedding row whose gradient was always zero has zero moments. So a zero is
an error only if another tensor of the same state contradicts it.
"""

import math
from collections.abc import Collection
from typing import NamedTuple

import torch
from torch import Tensor

from fp8plan.formats import BLOCK, E4M3
from fp8plan.kernels import block_quantization
from fp8plan.kernels.block_quantization import BlockQuantizedTensor
from fp8plan.runtime.optim.algorithms import ParamGroup
from fp8plan.runtime.parameters import registry, state_formats
from fp8plan.runtime.parameters.state_formats import NATIVE_KEY_TO_ROLE, REMAINDER_KEY, State

_MIN_MOMENTUM_SCALE = torch.finfo(torch.float32).tiny
"""The scale that a step writes for a block of zeros. It never writes a scale of zero."""
_E4M3_NAN_BYTE = 0x7F
_E4M3_HALF_MAX_BYTE = 0x76
"""The largest magnitude of a block is at least this, unless the block has `_MIN_MOMENTUM_SCALE`."""
_MAX_BYTE = 0xFF
_ZERO_VARIANCE_BOUND = 2.0**-94
"""An 8-bit variance whose scale is zero reads as less than this."""
_NONZERO_MOMENTUM_BOUND = 2.0**-30
"""A larger momentum implies a variance that is at least 2^20 times `_ZERO_VARIANCE_BOUND`."""
_UNDERFLOW_BOUND = 2.0**-100


class _Moment(NamedTuple):
    """A summary of one moment."""

    key: str
    storage: BlockQuantizedTensor
    amax: Tensor
    """The largest magnitude, within a factor of 2: of each block of 8-bit data, or else of the whole tensor."""
    max_bytes: Tensor | None = None
    """For 8-bit data: the largest byte of each block, without the sign bit."""


def get_parameter_name(parameter: Tensor, index: object) -> str:
    """Return the name of `parameter` for an error message. `index` identifies it if it has no plan."""
    parameter_state = registry.get_parameter_state(parameter)
    if parameter_state is not None and parameter_state.plan is not None:
        return parameter_state.plan.name
    if parameter_state is not None and parameter_state.slices:
        return f"the flat buffer that begins with {parameter_state.slices[0].plan.name or 'an unplanned parameter'}"
    return f"parameter {index}"


def validate_loaded_state(
    state: State, parameter: Tensor, name: str, group: ParamGroup, roles: Collection[str]
) -> None:
    """Raise `OptimizerError` if `state` lacks one of the moments `roles`, or has a zeroed or non-finite tensor.

    `state` belongs to `parameter`, and was stepped with the hyperparameters of `group`. Only this rank's shard is read.
    """
    state_formats.validate_state(state, parameter, name)
    local_state = state_formats.get_local_state(state, parameter)
    state_formats.raise_state_problem(name, _find_missing_entry(local_state, roles))
    parameter_state = registry.get_parameter_state(parameter)
    if parameter_state is None or parameter_state.slices is None:
        state_formats.raise_state_problem(name, _find_value_problem(local_state, group, min_variance_count=1))
        return
    for flat_slice in parameter_state.slices:
        slice_state = {
            key: value.reshape(-1)[flat_slice.span] if key != "step" and isinstance(value, Tensor) else value
            for key, value in local_state.items()
            if key in ("step", REMAINDER_KEY, *NATIVE_KEY_TO_ROLE)
        }
        # Resharding can split a block at each end, and leave only elements that were rounded up to the block's floor.
        problem = _find_value_problem(slice_state, group, min_variance_count=2 * BLOCK)
        state_formats.raise_state_problem(flat_slice.plan.name or name, problem)


def _find_moment_key(state: State, role: str) -> str | None:
    """Return the key under which `state` holds the moment `role`, if it does."""
    native_keys = [key for key, native_role in NATIVE_KEY_TO_ROLE.items() if native_role == role]
    return next((key for key in (*native_keys, role) if state.get(key) is not None), None)


def _find_missing_entry(state: State, roles: Collection[str]) -> str | None:
    """Describe the step count or the moment that `state` lacks. Before its first step, a state needs neither."""
    missing_roles = [role for role in roles if _find_moment_key(state, role) is None]
    has_moments = len(missing_roles) < len(roles)
    if "step" in state:
        step_count = float(state["step"])
        if not 0 <= step_count < math.inf:
            return f'has a "step" of {step_count}'
    elif state_formats.has_planned_roles(state) or (has_moments and "variance" in roles):
        return 'lacks "step"'
    else:
        step_count = 0
    if missing_roles and (has_moments or step_count > 0):
        role = missing_roles[0]
        native_keys = " or ".join(f'"{key}"' for key in NATIVE_KEY_TO_ROLE if NATIVE_KEY_TO_ROLE[key] == role)
        return f'lacks "{role}" (in torch, {native_keys})'
    return None


def _find_value_problem(state: State, group: ParamGroup, min_variance_count: int) -> str | None:
    """Describe the first zeroed or non-finite tensor of the local `state`."""
    if REMAINDER_KEY in state and not state[REMAINDER_KEY].isfinite().all():
        return f'has a non-finite "{REMAINDER_KEY}"'
    step_count = state_formats.get_step_count(state)
    momentum = _summarize_moment(state, "momentum")
    variance = _summarize_moment(state, "variance")
    problem = None
    if momentum is not None:
        problem = _find_momentum_problem(momentum, step_count)
    if variance is not None:
        problem = problem or _find_variance_problem(variance)
    if problem or momentum is None or variance is None or "betas" not in group:
        return problem
    return _find_contradiction(momentum, variance, group, step_count, min_variance_count)


def _summarize_moment(state: State, role: str) -> _Moment | None:
    """Return the summary of the moment `role`, or `None` if it is absent or empty. Nothing is dequantized."""
    key = _find_moment_key(state, role)
    if key is None or not state[key].numel():
        return None
    values = state[key]
    scales = state.get(state_formats.BLOCK_METADATA_KEYS[role])
    storage = BlockQuantizedTensor(values, scales)
    if scales is None:
        return _Moment(key, storage, torch.stack(values.aminmax()).float().abs().max())
    max_bytes = _compute_max_bytes(values, role)
    if role == "momentum":
        amax = scales.float() * (E4M3.max / 2) * (max_bytes > 0)
    else:
        floor_bits = scales.float().view(torch.int32)
        amax = (floor_bits + (max_bytes.int() << block_quantization.DROPPED_BITS)).view(torch.float32)
    return _Moment(key, storage, amax, max_bytes)


def _compute_max_bytes(qdata: Tensor, role: str) -> Tensor:
    """Return the largest byte in each block of the uint8 `qdata`, without the sign bit of a momentum."""
    magnitudes = qdata & _E4M3_NAN_BYTE if role == "momentum" else qdata
    return block_quantization.reshape_to_blocks(magnitudes).amax(-1)


def _find_momentum_problem(momentum: _Moment, step_count: int) -> str | None:
    scales = momentum.storage.block_metadata
    if scales is None or momentum.max_bytes is None:
        return _find_float_problem(momentum, "momentum")
    if not scales.isfinite().all() or (scales < 0).any():
        return 'has a non-finite or negative "momentum_scale"'
    if (momentum.max_bytes == _E4M3_NAN_BYTE).any():
        return 'has a non-finite "momentum"'
    if ((scales == 0) & ((momentum.max_bytes > 0) | (step_count > 0))).any():
        return 'has a zeroed "momentum_scale"'
    if ((scales > _MIN_MOMENTUM_SCALE) & (momentum.max_bytes == 0)).any():
        return 'has a zeroed "momentum"'
    return None


def _find_variance_problem(variance: _Moment) -> str | None:
    values, floors = variance.storage
    if floors is None or variance.max_bytes is None:
        return f'has a negative "{variance.key}"' if values.min() < 0 else _find_float_problem(variance, "variance")
    if not floors.isfinite().all() or (floors < 0).any():
        return 'has a non-finite or negative "variance_scale"'
    if not variance.amax.isfinite().all():
        return 'has a non-finite "variance"'
    if ((floors > 0) & (variance.max_bytes == 0)).any():  # a positive floor is 255 levels below the block's maximum
        return 'has a zeroed "variance"'
    return None


def _find_float_problem(moment: _Moment, role: str) -> str | None:
    """Describe what is wrong with a `moment` that has no block scales."""
    if not moment.amax.isfinite():
        return f'has a non-finite "{moment.key}"'
    if moment.key == role and _is_cast_from_bytes(moment, role):
        return (
            f'has a "{role}" of 8-bit data that was cast to {moment.storage.values.dtype} without its "{role}_scale", '
            f"as torch.distributed.checkpoint does unless the policy has `{role}: fp8`"
        )
    return None


def _is_cast_from_bytes(moment: _Moment, role: str) -> bool:
    """Return whether the floating-point `moment` holds integers in the pattern of the 8-bit format of `role`."""
    values = moment.storage.values
    if values.ndim < 2 or not _E4M3_HALF_MAX_BYTE <= moment.amax <= _MAX_BYTE:
        return False
    qdata = values.to(torch.uint8)
    if not (qdata == values).all() or qdata.min() == qdata.max():
        return False
    max_bytes = _compute_max_bytes(qdata, role)
    is_normalized = max_bytes >= (_E4M3_HALF_MAX_BYTE if role == "momentum" else _MAX_BYTE)
    return bool(2 * is_normalized.sum() > max_bytes.count_nonzero())


def _find_contradiction(
    momentum: _Moment, variance: _Moment, group: ParamGroup, step_count: int, min_variance_count: int
) -> str | None:
    """Describe which of Adam's moments is zero although the other shows that there were gradients."""
    if torch.float16 in (momentum.storage.values.dtype, variance.storage.values.dtype):
        return None  # ordinary gradients underflow in fp16
    beta1, beta2 = map(float, group["betas"][:2])
    if beta2 >= beta1**2:  # otherwise the variance can decay to zero before the momentum does
        if variance.max_bytes is not None:
            has_zeroed_floor = (variance.max_bytes == _MAX_BYTE) & (variance.amax < _ZERO_VARIANCE_BOUND)
            if (has_zeroed_floor & (_compute_block_amax(momentum) > _NONZERO_MOMENTUM_BOUND)).any():
                return 'has a zeroed "variance_scale"'
        if variance.amax.max() < _ZERO_VARIANCE_BOUND and momentum.amax.max() > _NONZERO_MOMENTUM_BOUND:
            return f'has a zeroed "{variance.key}"'
    min_beta1 = min(beta1, group.get("base_momentum", beta1))  # torch's cyclic schedulers vary beta1
    # This is what remains of the largest gradient, if it came in the first step and all later ones were zero.
    decayed_gradient = math.sqrt(variance.amax.max()) * (1 - beta1) * min_beta1**step_count
    is_momentum_zero = not momentum.amax.any() and decayed_gradient > _UNDERFLOW_BOUND
    if is_momentum_zero and variance.storage.values.count_nonzero() >= min_variance_count:
        return f'has a zeroed "{momentum.key}"'
    return None


def _compute_block_amax(momentum: _Moment) -> Tensor:
    if momentum.max_bytes is not None:
        return momentum.amax
    return block_quantization.reshape_to_blocks(momentum.storage.values.abs()).amax(-1)
