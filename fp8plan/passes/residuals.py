"""The joint-graph pass that saves residual sums for backward."""

from torch import fx
from torch.utils.checkpoint import CheckpointPolicy

from fp8plan.kernels.matmul import SCALED_MM_OP
from fp8plan.passes.elementwise import RESHAPE_OPS, aten
from fp8plan.passes.node_args import get_scaled_mm_args
from fp8plan.passes.values import get_fake_tensor, has_same_matrix_shape


def save_residual_sums(graph: fx.Graph) -> None:
    """Make the partitioner save a residual sum for backward, instead of the matmul output that was added.

    Before:
        y = scaled_mm(...)      # saved; backward computes x + y again
        h = x + y
    After:
        y = scaled_mm(...)
        h = x + y               # saved

    Both take the same memory. The partitioner would choose `y`, because it assumes that `h` is never written.
    """
    for matmul in graph.find_nodes(op="call_function", target=SCALED_MM_OP):
        if get_scaled_mm_args(matmul).gemm != "output":
            continue
        residual_sum = _find_residual_sum(matmul)
        if residual_sum is not None and "recompute" not in residual_sum.meta:
            residual_sum.meta["recompute"] = CheckpointPolicy.MUST_SAVE  # only if backward needs it


def _find_residual_sum(matmul: fx.Node) -> fx.Node | None:
    """Return the 16-bit addition of the same size that is the only user of `matmul`, reshapes aside, or `None`."""
    node = matmul
    while len(node.users) == 1 and (node is matmul or node.target in RESHAPE_OPS):
        (node,) = node.users
    if node.target is not aten.add.Tensor:
        return None
    value = get_fake_tensor(node)
    return node if has_same_matrix_shape(value, get_fake_tensor(matmul)) and value.itemsize == 2 else None
