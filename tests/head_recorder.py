"""Observes the work and the memory of a model's head."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

GEMM_NAMES = {"mm", "addmm", "scaled_mm"}


class HeadRecorder(TorchDispatchMode):
    """Records the ops whose result has as many columns as a head with `class_count` classes, padded or not."""

    def __init__(self, class_count):
        super().__init__()
        self.column_counts = range(class_count, class_count + 16)
        self.multiplied_row_count = 0
        """The rows of logits that GEMMs have computed."""
        self.max_numel = 0
        """The most elements in the storage of any op's result."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        for tensor in tree_leaves(result):
            if type(tensor) is torch.Tensor and not tensor.is_meta:
                self.max_numel = max(self.max_numel, tensor.untyped_storage().nbytes() // tensor.itemsize)
        is_gemm = func.overloadpacket.__name__ in GEMM_NAMES
        if is_gemm and result.shape[-1] in self.column_counts and len(result) > 1:  # one row is a bias gradient
            self.multiplied_row_count += len(result)
        return result
