"""The elementwise ATen ops that a prologue expression can contain, each with the template of its expression.

`fp8plan.kernels.prologue` defines the syntax. Booleans are represented as 0.0 and 1.0.
"""

import math
from typing import Any

import torch
from torch import fx

aten = torch.ops.aten
prims = torch.ops.prims

CONVERT_OP = prims.convert_element_type.default
RESHAPE_OPS = (aten.reshape.default, aten.view.default, aten._unsafe_view.default)

_TEMPLATES: dict[Any, str] = {
    aten.add: "({0} + {1})",
    aten.sub: "({0} - {1})",
    aten.mul: "({0} * {1})",
    aten.div: "({0} / {1})",
    aten.neg: "(-{0})",
    aten.reciprocal: "m.reciprocal({0})",
    aten.exp: "m.exp({0})",
    aten.erf: "m.erf({0})",
    aten.sigmoid: "m.sigmoid({0})",
    aten.tanh: "(2.0 * m.sigmoid(2.0 * {0}) - 1.0)",
    aten.relu: "m.where({0} < 0.0, 0.0, {0})",
    aten.where: "m.where({0} != 0.0, {1}, {2})",
    aten.le: "m.where({0} <= {1}, 1.0, 0.0)",
    aten.gt: "m.where({0} > {1}, 1.0, 0.0)",
    aten.clone: "{0}",
    aten.alias: "{0}",
    prims.convert_element_type: "{0}",  # Inductor also skips the rounding between the ops that it fuses
}
_POW_TEMPLATES_BY_EXPONENT: dict[float, str] = {1: "{0}", 2: "({0} * {0})", 3: "({0} * {0} * {0})"}
_DIV_BY_TENSOR_TEMPLATE = "({0} * m.reciprocal({1}))"


def get_expr_template(node: fx.Node) -> str | None:
    """Return `node` as a format string over its arguments, or `None` if a prologue expression cannot compute it."""
    value = node.meta.get("val")
    if not isinstance(value, torch.Tensor) or value.dtype == torch.float64:
        return None
    if not value.is_floating_point() and value.dtype != torch.bool:
        return None
    if node.kwargs.keys() - {"memory_format"}:
        return None

    op = getattr(node.target, "overloadpacket", None)
    if op is aten.pow:
        _, exponent = node.args
        return _POW_TEMPLATES_BY_EXPONENT.get(exponent) if isinstance(exponent, int | float) else None
    if op is aten.div:
        _, divisor = node.args
        if isinstance(divisor, fx.Node):
            return _DIV_BY_TENSOR_TEMPLATE
    if op is prims.convert_element_type:
        # A conversion to bool or FP8 changes the values too much to be skipped.
        return _TEMPLATES[op] if value.is_floating_point() and value.itemsize > 1 else None
    constants = [arg for arg in node.args if not isinstance(arg, fx.Node)]
    if all(isinstance(constant, int | float) and math.isfinite(constant) for constant in constants):
        return _TEMPLATES.get(op)
    return None
