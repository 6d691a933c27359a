"""Decides from the traced graph whether the runtime can replace a matmul with its FP8 op."""

from torch import fx

from fp8plan.plan.dataflow import MatmulNode, find_source, get_op_name

_TRANSPOSE_OPS = ("t", "transpose", "permute")
_SLICING_OPS = ("split", "split_with_sizes", "slice")
_SLICE_STEP_INDEX = 4
"""The position of `step` in `aten.slice(self, dim, start, end, step)`."""


def find_unsupported_reason(matmul: MatmulNode) -> str | None:
    """Return why `matmul` cannot run in FP8, or `None` if it can."""
    node = matmul.node
    parameter = matmul.parameter
    dimension_count = len(parameter.meta["shape"])
    if get_op_name(node) == "convolution":
        return "convolutions have no FP8 kernel"
    if node.meta.get("is_outside_autocast"):
        return "the model runs it outside autocast"
    if find_source(matmul.weight_operand) is not parameter:
        return "its weight is computed on each call"

    # `linear` lists the arguments that the runtime could use as the weight of the intercepted torch call.
    weight = next((argument for argument in node.meta["linear"] if find_source(argument) is parameter), None)
    if weight is None:
        if dimension_count != 2:
            return "its weight is not a matrix"
        return f"this `{node.meta['call']}` has no FP8 form"

    def is_local_transpose(candidate: fx.Node) -> bool:
        is_matrix = len(candidate.meta["shape"]) == 2 or get_op_name(node) == "_grouped_mm"
        return get_op_name(candidate) in _TRANSPOSE_OPS and is_matrix and _is_in_same_module(candidate, node)

    if find_source(weight, is_local_transpose) is parameter or _is_local_row_slice(weight, matmul):
        return None
    if dimension_count == 3:
        return 'experts run in FP8 only through `grouped_mm`, as under `experts_implementation="grouped_mm"`'
    return "it uses a copy of its weight, or a slice other than a range of rows"


def _is_local_row_slice(weight: fx.Node, matmul: MatmulNode) -> bool:
    """Return whether `weight` is a contiguous range of the parameter's rows, taken in the module of `matmul`."""
    op_name = get_op_name(weight)
    if op_name not in _SLICING_OPS or weight.args[0] is not matmul.parameter:
        return False
    if op_name == "slice" and weight.args[_SLICE_STEP_INDEX:] not in ((), (1,)):
        return False
    has_complete_rows = weight.meta["shape"][1:] == matmul.parameter.meta["shape"][1:]
    return has_complete_rows and _is_in_same_module(weight, matmul.node)


def _is_in_same_module(first: fx.Node, second: fx.Node) -> bool:
    return bool(first.meta["module"] == second.meta["module"])
