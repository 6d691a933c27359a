"""Compiles Triton kernels for a GPU architecture, without a GPU. Use one architecture in each process."""

from unittest import mock

import triton
from triton.backends.compiler import GPUTarget

from fp8plan.kernels import dispatch, fast_math_triton, tiles_triton


class CompileOnlyDriver:
    """The part of Triton's driver interface that compilation uses."""

    def __init__(self, architecture):
        self.architecture = architecture

    def get_current_target(self):
        return GPUTarget("cuda", self.architecture, 32)

    def get_current_device(self):
        return 0

    def get_current_stream(self, _device):
        return 0


def compile_launches(function, architecture):
    """Call `function`, and return the kernels that it launches, compiled for `architecture`, such as 90. None runs."""
    compiled_kernels = []
    run_kernel = triton.JITFunction.run

    def compile_kernel(kernel, *args, warmup, **kwargs):
        compiled_kernels.append(run_kernel(kernel, *args, warmup=True, **kwargs))

    triton.runtime.driver.set_active(CompileOnlyDriver(architecture))
    # The tensors are on the CPU, so the choices that depend on their device are patched to those for a GPU.
    with (
        mock.patch.object(dispatch, "uses_triton", return_value=True),
        mock.patch.object(tiles_triton, "_INTERPRETER_MATH", fast_math_triton),
        mock.patch.object(triton.JITFunction, "run", compile_kernel),
    ):
        function()
    return compiled_kernels
