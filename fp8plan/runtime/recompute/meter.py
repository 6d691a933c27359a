"""The memory readings on which all choices are based. Nothing else in this package depends on the device."""

import time
from typing import NamedTuple, Protocol

import torch

_DRIVER_QUERY_INTERVAL_SECONDS = 1.0
_DEFAULT_POOL_ID = (0, 0)


class MemoryUsage(NamedTuple):
    allocated_bytes: int
    peak_bytes: int
    """The most that was allocated since the process started, or since the script reset the peak."""


class MemoryMeter(Protocol):
    """The tensor memory of this process on one device. No method may wait for the device."""

    def read_usage(self) -> MemoryUsage:
        """Return the current and the highest number of allocated bytes."""

    def read_capacity(self) -> int | None:
        """Return the value that `allocated_bytes` can safely reach, or `None` if it cannot be read now."""


class CudaMemoryMeter:
    """Reads torch's caching allocator. It never resets the peak, which belongs to the script."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._query_time = -_DRIVER_QUERY_INTERVAL_SECONDS
        self._reserved_bytes = -1
        self._reservable_bytes = 0
        self._idle_pool_bytes = 0

    def read_usage(self) -> MemoryUsage:
        allocated = torch.cuda.memory_stats_as_nested_dict(self._device)["allocated_bytes"]["all"]
        return MemoryUsage(allocated["current"], allocated["peak"])

    def read_capacity(self) -> int | None:
        if torch.cuda.is_current_stream_capturing():
            return None
        stats = torch.cuda.memory_stats_as_nested_dict(self._device)
        reserved_bytes = stats["reserved_bytes"]["all"]["current"]
        has_reserved_changed = reserved_bytes != self._reserved_bytes
        if has_reserved_changed:
            self._reserved_bytes = reserved_bytes
            self._idle_pool_bytes = self._count_idle_pool_bytes()
        if has_reserved_changed or time.monotonic() - self._query_time > _DRIVER_QUERY_INTERVAL_SECONDS:
            self._query_time = time.monotonic()
            self._reservable_bytes = self._query_reservable_bytes()
        # The free parts of a segment in use can be too small for a tensor, and cannot be returned to the driver.
        fragmented_bytes = stats["inactive_split_bytes"]["all"]["current"]
        return self._reservable_bytes - self._idle_pool_bytes - fragmented_bytes

    def _query_reservable_bytes(self) -> int:
        free_bytes, total_bytes = torch.cuda.mem_get_info(self._device)
        process_bytes = self._reserved_bytes + free_bytes
        # Other processes may grow, so half as much as they hold stays free. The CUDA context and NCCL count among them.
        foreign_bytes = max(total_bytes - process_bytes, 0)
        allowed_bytes = int(torch.cuda.get_per_process_memory_fraction(self._device) * total_bytes)
        return min(process_bytes - min(foreign_bytes, process_bytes) // 2, allowed_bytes)

    def _count_idle_pool_bytes(self) -> int:
        """Return the unallocated bytes in the private pools of CUDA graphs and vLLM, which no other tensor can use."""
        return sum(
            segment["total_size"] - segment["allocated_size"]
            for segment in torch.cuda.memory_snapshot()
            if segment["device"] == self._device.index and tuple(segment["segment_pool_id"]) != _DEFAULT_POOL_ID
        )


def create_meter(device: torch.device) -> MemoryMeter | None:
    """Return the meter for `device`, or `None` if torch keeps no memory statistics for it."""
    if device.type != "cuda" or torch.cuda.get_allocator_backend() != "native":
        return None
    return CudaMemoryMeter(torch.device("cuda", torch.cuda.current_device()) if device.index is None else device)
