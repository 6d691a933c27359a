"""Low-overhead launches of Triton kernels.

A transformer block makes about sixty launches per step. Triton's usual launch path takes more host time than the
small kernels take GPU time, which leaves the GPU idle.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait
from triton.language.target_info import cuda_capability_geq

_H100_SHARED_MEMORY_BYTES = 232_448


def get_shared_memory_bytes(device: torch.device) -> int:
    """Return the most shared memory that one program can use on `device`. Triton's interpreter emulates an H100."""
    if device.type != "cuda":
        return _H100_SHARED_MEMORY_BYTES
    return torch.cuda.get_device_properties(device).shared_memory_per_block_optin  # type: ignore[attr-defined]


class DeviceGuard:
    """A context manager that makes `device` current and returns its raw stream, which several launches can share.

    On a CPU, where Triton's interpreter runs the kernels, it does nothing and returns `None`.
    """

    def __init__(self, device: torch.device) -> None:
        self.device_index = device.index if device.type == "cuda" else -1

    def __enter__(self) -> int | None:
        if self.device_index < 0:
            self.previous_index = self.device_index
            return None
        self.previous_index = torch.cuda._exchange_device(self.device_index)
        return triton.runtime.driver.active.get_current_stream(self.device_index)

    def __exit__(self, *_: object) -> None:
        if self.previous_index != self.device_index:
            torch.cuda.set_device(self.previous_index)


class CachedLauncher:
    """A kernel with a fixed grid and fixed trailing arguments, which looks up its compiled code only on the first call.

    Triton does not specialize the kernel again, so the leading arguments must be floats, or tensors that have the same
    dtype and alignment on every call.

    `uses_pdl` enables programmatic dependent launch on Hopper and later: the GPU sets the kernel up while the previous
    one still runs. Such a kernel must begin with `wait_for_prior_grid`.
    """

    def __init__(
        self, kernel: Any, program_count: int, warp_count: int, *fixed_args: Any, uses_pdl: bool = False
    ) -> None:
        self.kernel = kernel
        self.grid = (program_count, 1, 1)
        self.warp_count = warp_count
        self.fixed_args = fixed_args
        self.uses_pdl = uses_pdl
        self.compiled: Any = None

    def __call__(self, stream: int | None, *leading_args: Any) -> None:
        compiled = self.compiled
        if compiled is None:  # always true under Triton's interpreter, whose launch returns `None`
            options = {"launch_pdl": True} if self.uses_pdl and cuda_capability_geq(9) else {}
            self.compiled = self.kernel[self.grid](
                *leading_args, *self.fixed_args, num_warps=self.warp_count, **options
            )
            return
        # Like Inductor, call the compiled launcher directly and skip Triton's profiler support.
        compiled.run(
            *self.grid,
            stream,
            compiled.function,
            compiled.packed_metadata,
            None,  # launch metadata
            None,  # launch enter hook
            None,  # launch exit hook
            *leading_args,
            *self.fixed_args,
        )


@triton.jit
def wait_for_prior_grid(LAUNCHES_DEPENDENTS: tl.constexpr) -> None:
    """Wait until all earlier kernels on the stream have finished.

    `LAUNCHES_DEPENDENTS` lets the next kernel start early. Set it only if that kernel is known to call this function.
    """
    if cuda_capability_geq(9):
        gdc_wait()
        if LAUNCHES_DEPENDENTS:
            gdc_launch_dependents()
