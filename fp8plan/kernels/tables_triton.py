"""Launch tables, with which one kernel launch processes many tensors.

A table is an int64 matrix with one row for each tensor. Each tensor is processed by a range of consecutive programs,
and column `FIRST_PROGRAM` holds the ID of the first. Each kernel defines the other columns.
"""

import numpy
import torch
import triton
import triton.language as tl
from torch import Tensor

FIRST_PROGRAM = tl.constexpr(0)


def upload_table(rows: numpy.ndarray, device: torch.device) -> Tensor:
    """Copy `rows` to `device` through pinned memory, so that the host does not synchronize with the GPU."""
    table = torch.empty(rows.shape, dtype=torch.int64, device="cpu", pin_memory=device.type == "cuda")
    table.numpy()[:] = rows
    return table.to(device, non_blocking=True)


@triton.jit
def find_table_row(table_ptr: tl.tensor, low: tl.tensor, high: tl.tensor, TABLE_WIDTH: tl.constexpr) -> tl.tensor:
    """Return a pointer to this program's row, by binary search in the rows `low` to `high - 1`.

    That is the last row whose first program ID is not greater than this program's.
    """
    while high - low > 1:
        middle = (low + high) // 2
        is_in_upper_half = tl.load(table_ptr + middle * TABLE_WIDTH + FIRST_PROGRAM) <= tl.program_id(0)
        low = tl.where(is_in_upper_half, middle, low)
        high = tl.where(is_in_upper_half, high, middle)
    return table_ptr + low * TABLE_WIDTH
