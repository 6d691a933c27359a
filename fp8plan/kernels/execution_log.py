"""A record of the FP8 GEMMs that have run on each weight, which `fp8plan.verify` compares with the plan.

The matmul op itself writes the record, in eager and in compiled code, so a graph rewrite cannot add a false entry.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from weakref import WeakKeyDictionary

from torch import Tensor, UntypedStorage

FULL_LOGITS = "full logits"
"""The op name of a head whose lazy logits were computed."""

_records: WeakKeyDictionary[UntypedStorage, set[tuple[int, str, str]]] = WeakKeyDictionary()
"""Maps a weight's storage to its (storage offset, GEMM name, scaling) records."""
_head_records: WeakKeyDictionary[UntypedStorage, set[tuple[int, str]]] = WeakKeyDictionary()
"""Maps the storage of a head's weight to its (storage offset, op name) records."""
_original_weights: WeakKeyDictionary[UntypedStorage, Tensor] = WeakKeyDictionary()
"""Maps the storage of a result of `clone_weight` to the weight that was cloned."""
_IS_RECORDING = ContextVar("fp8plan_is_recording", default=True)


def clone_weight(weight: Tensor) -> Tensor:
    """Return a copy of `weight` whose GEMMs are recorded for `weight`."""
    clone = weight.clone()
    _original_weights[clone.untyped_storage()] = _original_weights.get(weight.untyped_storage(), weight)
    return clone


def record_gemm(weight: Tensor, gemm: str, scaling: str) -> None:
    """Record that `gemm`, one of `formats.GEMMS`, has run in FP8 for `weight`."""
    if not _IS_RECORDING.get():
        return
    weight = _original_weights.get(weight.untyped_storage(), weight)
    _records.setdefault(weight.untyped_storage(), set()).add((int(weight.storage_offset()), gemm, scaling))


def record_head_op(weight: Tensor, op_name: str) -> None:
    """Record that the reduction `op_name` has run fused with the head of `weight`, or that it gave `FULL_LOGITS`."""
    _head_records.setdefault(weight.untyped_storage(), set()).add((int(weight.storage_offset()), op_name))


def get_executed_gemms(weight: Tensor) -> set[tuple[str, str]]:
    """Return the (GEMM name, scaling) pairs recorded for `weight` or a slice of it, such as ("output", "tensor")."""
    records = _records.get(weight.untyped_storage(), ())
    return {(gemm, scaling) for offset, gemm, scaling in records if offset in _get_storage_range(weight)}


def get_head_ops(weight: Tensor) -> set[str]:
    """Return the op names that `record_head_op` has recorded for `weight`."""
    records = _head_records.get(weight.untyped_storage(), ())
    return {op_name for offset, op_name in records if offset in _get_storage_range(weight)}


def copy_records(source: Tensor, target: Tensor) -> None:
    """Record for `target`, which replaces the weight `source`, the GEMMs that have run for that."""
    for gemm, scaling in get_executed_gemms(source):
        _records.setdefault(target.untyped_storage(), set()).add((int(target.storage_offset()), gemm, scaling))


def clear_records(weight: Tensor) -> None:
    """Delete the records of all tensors that share the storage of `weight`."""
    _records.pop(weight.untyped_storage(), None)
    _head_records.pop(weight.untyped_storage(), None)


def _get_storage_range(weight: Tensor) -> range:
    start = int(weight.storage_offset())
    return range(start, start + max(weight.numel(), 1))


@contextmanager
def disable_recording() -> Iterator[None]:
    """Record no GEMM of the current thread inside the context, for diagnostic GEMMs that are not part of the plan."""
    token = _IS_RECORDING.set(False)
    try:
        yield
    finally:
        _IS_RECORDING.reset(token)
