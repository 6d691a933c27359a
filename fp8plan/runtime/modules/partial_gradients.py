"""Sums the gradient of a replicated parameter that sees only this rank's heads, such as Qwen3's `q_norm`.

transformers does that in a backward hook of the module, which all-reduces `parameter.grad`. The hook breaks the block's
graph, and under gradient accumulation it sums the earlier micro-batches again. An autograd node replaces it.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Replicate

from fp8plan.trace import transformers_parallel


def replace_grad_all_reduce_hook(module: nn.Module) -> None:
    """Replace transformers' all-reduce hook on `module`, if it has one, with a parallel `forward`."""
    mesh = transformers_parallel.remove_grad_all_reduce_hook(module)
    if mesh is not None:
        _get_parallel_style().install_forward(module, mesh)


@cache
def _get_parallel_style() -> Any:
    from transformers.distributed.tensor_parallel import TensorParallelLayer

    class PartialGradientStyle(TensorParallelLayer):
        def context_around_forward(self, module: nn.Module, mesh: DeviceMesh) -> Any:
            return _sum_parameter_gradients(module, mesh)

    return PartialGradientStyle()


@contextmanager
def _sum_parameter_gradients(module: Any, mesh: DeviceMesh) -> Iterator[None]:
    """Inside the context, replace each parameter of `module` with an alias whose gradient is summed over `mesh`."""
    parameters = dict(module.named_parameters(recurse=False))
    for name, parameter in parameters.items():
        replicated = DTensor.from_local(parameter, mesh, [Replicate()], run_check=False)
        module._parameters[name] = replicated.to_local(grad_placements=[Partial()])
    try:
        yield
    finally:
        module._parameters.update(parameters)
