"""Operations on tensors and on lists of tensors that torch exposes only through private names."""

from collections.abc import Iterable

import torch
from torch import Tensor

_MAX_SEPARATE_COPIES = 3
"""Up to this many tensors are copied one by one. A foreach kernel saves launches, but takes the GPU longer."""


def get_version_counter(tensor: Tensor) -> int:
    """Return the number of in-place writes to `tensor` and its views. An inference tensor has no such counter."""
    return tensor._version


def create_unowned_alias(tensor: Tensor) -> Tensor:
    """Return a tensor at the address of `tensor` that neither keeps its memory allocated nor adds to its use count."""
    storage = tensor.untyped_storage()
    unowned_storage = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), tensor.device, storage.nbytes())
    return tensor.new_empty(0).set_(unowned_storage, tensor.storage_offset(), tensor.shape, tensor.stride())


def copy_tensors(targets: list[Tensor], sources: list[Tensor]) -> None:
    """Copy each of `sources` into the corresponding one of `targets`."""
    if len(targets) > _MAX_SEPARATE_COPIES:
        torch._foreach_copy_(targets, sources)
    else:
        list(map(Tensor.copy_, targets, sources))  # `map` keeps this per-step loop in C


def clone_tensors(tensors: list[Tensor]) -> Iterable[Tensor]:
    """Return a copy of each of the floating-point `tensors`."""
    if len(tensors) > _MAX_SEPARATE_COPIES:
        return torch._foreach_mul(tensors, 1)
    return map(torch.clone, tensors)


def add_tensors(targets: list[Tensor], addends: list[Tensor]) -> None:
    """Add each of `addends` to the corresponding one of `targets`, in place."""
    torch._foreach_add_(targets, addends)
