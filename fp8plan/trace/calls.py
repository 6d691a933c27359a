"""Recognizes the calls that the runtime changes: matmuls that the FP8 linear op replaces, and calls with cast inputs.

The tracer and the runtime share these functions, so the plan assigns FP8 to exactly the calls that can run in it.
Dynamo traces them too, inside the runtime's `TorchFunctionMode`.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from types import FunctionType
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor, nn
from torch.nn import functional

SDPA = torch._C._nn.scaled_dot_product_attention
"""The function in traced graphs. The public name is an alias of it, which another library may have reassigned."""
SDPA_ARGUMENTS = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal")
_LINEAR_ARGUMENTS = ("input", "weight", "bias")
_GROUPED_MM_ARGUMENTS = ("input", "mat2", "offs", "bias", "out_dtype")
_ADDMM_FUNCTIONS = (torch.addmm, Tensor.addmm)
_MATMUL_FUNCTIONS = (torch.matmul, Tensor.matmul, Tensor.__matmul__, torch.mm, Tensor.mm)


class LinearEquation(NamedTuple):
    """The two permutations, as `einsum` equations, that turn a contraction into a linear layer."""

    input_equation: str
    """Moves the contracted dimensions of the input to its end."""
    contracted_ndim: int
    output_equation: str
    """Permutes the linear layer's output into the order that the caller expects."""


_EinsumForm: TypeAlias = tuple[bool, tuple[str, int, str]]
"""`LinearCall.transposed` and the fields of a `LinearEquation`, in builtin tuples, which Dynamo takes as constants."""


class LinearCall(NamedTuple):
    """A call that computes `input @ operand.T + bias`, or `input @ operand + bias` if `transposed` is set."""

    input: Tensor
    operand: Tensor
    bias: Tensor | None
    transposed: bool
    equation: LinearEquation | None = None
    offsets: Tensor | None = None
    """For a grouped matmul: the row of `input` at which each expert's rows end."""


def match_linear_calls(func: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[LinearCall]:
    """Express `func(*args, **kwargs)` as a linear layer, once for each operand that could be the weight."""
    if func is torch.einsum:
        return _match_einsum(args)
    if func is torch._grouped_mm:
        return _match_grouped_mm(args, kwargs)
    if func is torch._C._nn.linear:  # ZeRO-3 replaces `functional.linear`
        arguments = dict(zip(_LINEAR_ARGUMENTS, args, strict=False)) | dict(kwargs)
        calls = [LinearCall(arguments["input"], arguments["weight"], arguments.get("bias"), transposed=False)]
    elif func in _ADDMM_FUNCTIONS and len(args) == 3 and not kwargs:
        bias, x, weight = args
        calls = [LinearCall(x, weight, bias, transposed=True)]
    elif func in _MATMUL_FUNCTIONS and len(args) == 2 and not kwargs:
        lhs, rhs = args
        # With the weight on the left, `weight @ x` is `(x.mT @ weight.T).mT`.
        transposition = LinearEquation("...in->...ni", 1, "...no->...on") if rhs.ndim > 1 else None
        calls = [
            LinearCall(lhs, rhs, None, transposed=True),
            LinearCall(rhs, lhs, None, transposed=False, equation=transposition),
        ]
    else:
        return []
    return [call for call in calls if call.operand.ndim == 2]


def is_attention_matmul(func: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    """Return whether the call multiplies two 4-D tensors, as unfused attention does for its scores and its output."""
    return func in _MATMUL_FUNCTIONS and len(args) == 2 and not kwargs and args[0].ndim == 4 and args[1].ndim == 4


def _match_grouped_mm(args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[LinearCall]:
    arguments = dict(zip(_GROUPED_MM_ARGUMENTS, args, strict=False)) | dict(kwargs)
    if arguments.get("bias") is not None or arguments.get("out_dtype") not in (None, torch.bfloat16):
        return []
    x = arguments["input"]
    weights = arguments["mat2"]
    if x.ndim != 2 or weights.ndim != 3:
        return []
    return [LinearCall(x, weights, None, transposed=True, offsets=arguments["offs"])]


def _match_einsum(args: Sequence[Any]) -> list[LinearCall]:
    equation = args[0]
    operands = args[1:]
    if len(operands) == 1 and isinstance(operands[0], list | tuple):
        operands = operands[0]
    if not isinstance(equation, str) or len(operands) != 2:
        return []
    lhs, rhs = operands
    rhs_form, lhs_form = _parse_einsum(equation)
    calls = []
    for x, weight, form in ((lhs, rhs, rhs_form), (rhs, lhs, lhs_form)):
        if form is not None:
            is_transposed, equation_fields = form
            calls.append(LinearCall(x, weight, None, is_transposed, LinearEquation(*equation_fields)))
    return calls


@torch.compiler.assume_constant_result
def _parse_einsum(equation: str) -> tuple[_EinsumForm | None, _EinsumForm | None]:
    """Return the linear form of `equation` with its second operand as the weight, then with its first."""
    match = re.fullmatch(r"(.*),(.*)->(.*)", equation.replace(" ", ""))
    if match is None:
        return None, None
    lhs_dims, rhs_dims, output_dims = match.groups()
    return _find_linear_form(lhs_dims, rhs_dims, output_dims), _find_linear_form(rhs_dims, lhs_dims, output_dims)


def _find_linear_form(input_dims: str, weight_dims: str, output_dims: str) -> _EinsumForm | None:
    """Return the linear form of the einsum with these subscripts, or `None` if it has none.

    The weight must be a matrix in memory, so its contracted dimensions must all come first or all come last.
    """
    contracted_dims = "".join(dim for dim in weight_dims if dim in input_dims)
    feature_dims = "".join(dim for dim in weight_dims if dim not in input_dims)
    batch_dims = "".join(dim for dim in input_dims if dim not in weight_dims)
    all_dims = batch_dims.replace("...", "", 1) + weight_dims
    if not (contracted_dims and feature_dims and all_dims.isalpha()):
        return None
    if len(set(all_dims)) < len(all_dims):  # a repeated subscript takes a diagonal
        return None
    if weight_dims not in (contracted_dims + feature_dims, feature_dims + contracted_dims):
        return None
    if sorted(batch_dims + feature_dims) != sorted(output_dims):
        return None
    is_transposed = weight_dims == contracted_dims + feature_dims
    input_equation = f"{input_dims}->{batch_dims}{contracted_dims}"
    output_equation = f"{batch_dims}{feature_dims}->{output_dims}"
    return is_transposed, (input_equation, len(contracted_dims), output_equation)


def _check_key_padding_mask(mask: Tensor, source_length: int, batch_size: int) -> None:
    """Check the shape of `mask`, in place of torch's function of this name, which Dynamo cannot trace."""
    if mask.shape != (batch_size, source_length):
        raise AssertionError(
            f"key_padding_mask must have the shape ({batch_size}, {source_length}), not {tuple(mask.shape)}"
        )


_NATIVE_MHA_FORWARD = functional.multi_head_attention_forward
decomposed_mha_forward = FunctionType(
    _NATIVE_MHA_FORWARD.__code__,
    {name: value for name, value in vars(functional).items() if name != "__name__"}
    | {"has_torch_function": lambda _: False, "_check_key_padding_mask": _check_key_padding_mask},
    argdefs=_NATIVE_MHA_FORWARD.__defaults__,
)
"""A copy of `F.multi_head_attention_forward` that skips its `__torch_function__` dispatch.

A `TorchFunctionMode` sees the original as one call. With this copy it sees each matmul inside.
"""


def needs_bf16_inputs(module: nn.Module) -> bool:
    """Return whether `module` is a torch layer with weights whose inputs autocast does not cast on every device."""
    return isinstance(module, (nn.LayerNorm, nn.GroupNorm, nn.RMSNorm, nn.Bilinear, nn.RNNBase, nn.RNNCellBase))


def cast_to_bf16(value: Any) -> Any:
    """Cast the fp32 tensors in `value`, a tensor or nested tuples, to bf16. Return anything else unchanged."""
    if type(value) is tuple:
        return tuple([cast_to_bf16(element) for element in value])
    if isinstance(value, Tensor) and value.dtype == torch.float32:
        return value.bfloat16()
    return value


def redispatch_call(func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    """Run a call that a `TorchFunctionMode` has intercepted and does not change."""
    if func is Tensor.unflatten:  # Dynamo cannot trace this method when a mode calls it
        return torch.unflatten(*args, **kwargs)
    return func(*args, **kwargs)
