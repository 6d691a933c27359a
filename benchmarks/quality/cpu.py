"""Makes 300 steps of a 135M-parameter model take minutes on a CPU, not hours. The arithmetic stays the same."""

import warnings
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from fp8plan.formats import BLOCK, get_block_metadata_shape
from fp8plan.kernels import block_quantization, gradients, step

_OVERRIDES = torch.library.Library("aten", "IMPL")


def install_cpu_speedups() -> None:
    _multiply_in_fp32()
    _compile_the_step()


def _multiply_in_fp32() -> None:
    """Run bf16 matmuls in fp32. They sum in fp32 anyway, and take up to 60x as long without bf16 units."""

    def run_mm(a: Tensor, b: Tensor) -> Tensor:
        return torch.mm(a.float(), b.float(), out=torch.empty(0)).to(a.dtype)

    def run_addmm(c: Tensor, a: Tensor, b: Tensor, **factors: Any) -> Tensor:
        return torch.addmm(c.float(), a.float(), b.float(), **factors, out=torch.empty(0)).to(a.dtype)

    with warnings.catch_warnings(action="ignore"):
        _OVERRIDES.impl("mm", run_mm, "CPU")
        _OVERRIDES.impl("addmm", run_addmm, "CPU")
        _OVERRIDES.impl("addmm_", lambda c, a, b: c.copy_(run_addmm(c, a, b)), "CPU")


def _compile_the_step() -> None:
    """Compile the step for copies with one block per row. Inductor miscompiles the slice that removes padding."""
    torch._dynamo.config.recompile_limit = 64
    eager = step.step_reference
    reference = torch.compile(step.step_reference, dynamic=False)
    quantize = torch.compile(gradients.quantize_grad, dynamic=False)

    def run_compiled_step(param_args: step.ParamStepArgs, coefficients: step.Coefficients) -> None:
        shape = param_args.weight.shape
        if len(shape) < 2:
            return eager(param_args, coefficients)
        padded = []

        def reshape_to_block_rows(tensor: Tensor) -> Tensor:
            if tensor.shape != shape:
                return tensor.view(-1, 1)
            blocks = block_quantization.reshape_to_blocks(tensor.data)
            padded.append((tensor, blocks))
            return blocks.view(-1, BLOCK)

        as_tensors = step.Coefficients(*torch.tensor(coefficients).unbind())._replace(eps=coefficients.eps)
        reference(
            tree_map_only(Tensor, reshape_to_block_rows, param_args)._replace(seed=torch.tensor(param_args.seed).int()),
            as_tensors,
        )
        if shape[1] % BLOCK:
            for tensor, blocks in padded:
                tensor.copy_(block_quantization.reshape_from_blocks(blocks, shape))

    def run_compiled_quantize(grad: Tensor) -> block_quantization.BlockQuantizedTensor:
        values, scales = quantize(block_quantization.reshape_to_blocks(grad).view(-1, BLOCK))
        values = block_quantization.reshape_from_blocks(values.view(len(grad), -1), grad.shape).contiguous()
        return block_quantization.BlockQuantizedTensor(values, scales.view(get_block_metadata_shape(grad.shape)))

    step.step_reference = run_compiled_step
    gradients.quantize_grad = run_compiled_quantize
