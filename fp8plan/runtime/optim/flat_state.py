"""The optimizer state of a flat buffer, which ZeRO and FSDP1 step in place of the parameters in it.

Each parameter keeps its planned formats, so each slice of the buffer has its own state, in a list under `SLICES_KEY`.
A checkpoint merges them into the state of a native optimizer, one fp32 value for each element, which the engines can
gather and reshard. The upcast is exact, and so is the conversion back. Loaded state is split at the next step.
"""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from fp8plan.runtime.parameters import master_remainder, state_formats
from fp8plan.runtime.parameters.registry import FlatParamSlice
from fp8plan.runtime.parameters.state_formats import REMAINDER_KEY, State

SLICES_KEY = "pieces"


def split_state(state: State, slices: Sequence[FlatParamSlice]) -> list[State]:
    """Move the merged tensors that a checkpoint has put in `state` to the states of `slices`, and return those."""
    slice_states = state.setdefault(SLICES_KEY, [{} for _ in slices])
    for key in (REMAINDER_KEY, *state_formats.NATIVE_KEY_TO_ROLE):
        merged_values = state.pop(key, None)
        if merged_values is None:
            continue
        for flat_slice, slice_state in zip(slices, slice_states, strict=True):
            slice_state[key] = merged_values.view(-1)[flat_slice.span].clone()
    return slice_states


def merge_slices(
    state: State, buffer: Tensor, slices: Sequence[FlatParamSlice], native_keys: Mapping[str, str]
) -> State:
    """Return the `state` of `buffer` as a checkpoint stores it, with the moments and the remainders in fp32."""
    if SLICES_KEY not in state:
        return state
    merged_state = gather_native_moments(state, buffer, slices, native_keys)
    merged_state[REMAINDER_KEY] = gather_remainders(state, buffer, slices).float()
    return merged_state


def gather_native_moments(
    state: State, buffer: Tensor, slices: Sequence[FlatParamSlice], native_keys: Mapping[str, str]
) -> State:
    """Return the `state` of `buffer` without remainders, each moment on the CPU under its key in `native_keys`."""
    native_state = {key: value for key, value in state.items() if key not in (SLICES_KEY, REMAINDER_KEY)}
    if SLICES_KEY not in state:
        return native_state
    for role, native_key in native_keys.items():
        if native_key in native_state:
            continue
        merged_values = torch.zeros(buffer.shape, dtype=torch.float32, device="cpu")
        for flat_slice, slice_state in zip(slices, state[SLICES_KEY], strict=True):
            moment = state_formats.get_role(slice_state, role)
            if moment is not None:
                merged_values.view(-1)[flat_slice.span] = state_formats.upcast_moment(role, moment)
        native_state[native_key] = merged_values
    return native_state


def gather_remainders(state: State, buffer: Tensor, slices: Sequence[FlatParamSlice]) -> Tensor:
    """Return the int16 remainders of a 32-bit master of `buffer`, on the CPU."""
    if REMAINDER_KEY in state:
        return state[REMAINDER_KEY].to(torch.int16)
    remainders = torch.zeros(buffer.shape, dtype=torch.int16, device="cpu")
    slice_states = state.get(SLICES_KEY) or [{}] * len(slices)
    for flat_slice, slice_state in zip(slices, slice_states, strict=True):
        remainder = master_remainder.find_remainder(flat_slice.parameter_ref)
        remainder = remainder or state_formats.get_role(slice_state, "master")
        if remainder is not None:
            remainders.view(-1)[flat_slice.span] = state_formats.convert_remainder(remainder, torch.int16).values
    return remainders
