"""Represents an embedding's gradient by the rows that were looked up.

torch would fill a bf16 table with zeros, add the rows, add a tied head's gradient, and leave the sum to be quantized.
Here the rows are written directly into the FP8 gradient, or added to the bf16 one that accumulates micro-batches.
"""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from fp8plan.kernels import block_quantization, gradients
from fp8plan.kernels.block_quantization import BlockQuantizedTensor
from fp8plan.runtime.compat.autograd import is_accumulating_all_grads

aten = torch.ops.aten

_MIN_TABLE_ELEMENTS = 2**26
"""For a smaller table, the dense gradient costs less GPU time than this path costs host time."""
_EMBEDDING_SIGNATURE = inspect.signature(functional.embedding)
_UNSUPPORTED_OPTIONS = ("max_norm", "scale_grad_by_freq", "sparse")
_NO_PADDING_INDEX = -1


def is_large_embedding(module: nn.Module) -> bool:
    """Return whether `module` is an embedding that is large enough to gain from a `RowsGrad`."""
    return isinstance(module, nn.Embedding) and module.num_embeddings * module.embedding_dim >= _MIN_TABLE_ELEMENTS


class EmbeddingLookupMode(TorchFunctionMode):
    """Makes calls of `F.embedding` on `table` produce a `RowsGrad` in backward."""

    def __init__(self, table: Tensor) -> None:
        super().__init__()
        self.table = table

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is functional.embedding:
            arguments = _EMBEDDING_SIGNATURE.bind(*args, **kwargs).arguments
            is_supported = not any(map(arguments.get, _UNSUPPORTED_OPTIONS))
            if is_supported and arguments["weight"] is self.table and arguments["input"].numel():
                padding_index = arguments.get("padding_idx")
                padding_index = _NO_PADDING_INDEX if padding_index is None else padding_index % len(self.table)
                return _EmbeddingLookup.apply(self.table, arguments["input"], padding_index)
        return func(*args, **kwargs)


class _RowUpdates(NamedTuple):
    """The gradient of each looked-up row, in the argument order of `gradients.add_rows`."""

    ids: Tensor
    """Of shape `[tokens]`. An id may repeat."""
    rows: Tensor
    """Of shape `[tokens, embedding_dim]`."""
    padding_index: int
    """The id that receives no gradient, or `_NO_PADDING_INDEX`."""


class _EmbeddingLookup(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, table: Tensor, ids: Tensor, padding_index: int) -> Tensor:
        ctx.save_for_backward(ids)
        ctx.table_shape = table.shape
        ctx.padding_index = padding_index
        return torch.embedding(table, ids)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (ids,) = ctx.saved_tensors
        row_count, embedding_dim = ctx.table_shape
        if not is_accumulating_all_grads():  # `autograd.grad` returns the gradient to its caller, so it must be dense
            dense_grad = aten.embedding_dense_backward(
                grad, ids, row_count, ctx.padding_index, scale_grad_by_freq=False
            )
            return dense_grad, None, None
        updates = _RowUpdates(ids.reshape(-1), grad.reshape(-1, embedding_dim), ctx.padding_index)
        return RowsGrad(ctx.table_shape, updates, None), None, None


class RowsGrad(Tensor):
    """The sum of `dense_grad` and `updates`. It exists from the embedding's backward until `quantize_grad_hook`."""

    updates: _RowUpdates
    dense_grad: Tensor | None
    """The gradient from another use of the table, such as a tied head."""
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(cls, shape: torch.Size, updates: _RowUpdates, dense_grad: Tensor | None) -> "RowsGrad":
        self = Tensor._make_wrapper_subclass(cls, shape, dtype=updates.rows.dtype, device=updates.rows.device)
        self.updates = updates
        self.dense_grad = dense_grad
        return self

    def __init__(self, *_: Any) -> None:
        pass

    def quantize_sum(self) -> BlockQuantizedTensor:
        """Return the gradient in FP8, without materializing it in bf16."""
        if self.dense_grad is None:
            quantized = block_quantization.allocate_zeros(self, torch.uint8, torch.float32)
        else:
            quantized = gradients.quantize_grad(self.dense_grad)
        gradients.add_rows(quantized, self.dense_grad, *self.updates)
        return quantized

    def add_to(self, target: Tensor) -> Tensor:
        """Add the gradient to the dense tensor `target` in place, and return `target`."""
        if self.dense_grad is not None:
            target.add_(self.dense_grad)
        gradients.add_rows(BlockQuantizedTensor(target), target, *self.updates)
        return target

    def materialize_sum(self) -> Tensor:
        """Return the gradient as a dense tensor."""
        return self.add_to(torch.zeros(self.shape, dtype=self.dtype, device=self.device))

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if func is aten.detach.default:
            (grad,) = args
            return cls(grad.shape, grad.updates, grad.dense_grad)
        if func is aten.add.Tensor and not kwargs:
            grad, other = args if type(args[0]) is cls else reversed(args)
            if grad.dense_grad is None and type(other) is Tensor and other.layout == torch.strided:
                return cls(grad.shape, grad.updates, other.contiguous())
        args, kwargs = tree_map_only(cls, cls.materialize_sum, (args, kwargs or {}))
        return func(*args, **kwargs)
