"""Runs planned matmuls on Transformer Engine's kernels, through its own layers and recipes."""

import contextlib
import functools
import importlib.util
import itertools
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils._pytree import tree_leaves, tree_map_only

from fp8plan.errors import Fp8PlanError
from fp8plan.formats import ALIGNMENT
from fp8plan.kernels import execution_log
from fp8plan.plan.plan import Plan
from fp8plan.runtime.compat.pickle_names import pickle_as
from fp8plan.runtime.modules.subclassing import Forward

_RECIPE_CLASS_NAMES = {"tensor": "Float8CurrentScaling", "delayed": "DelayedScaling", "block": "Float8BlockScaling"}
_TE_LINEARS: "weakref.WeakKeyDictionary[nn.Module, dict[Any, Any]]" = weakref.WeakKeyDictionary()
"""A `te.Linear` for each matmul of a module. It has no weight of its own, and holds the history of delayed scales."""


def require_transformer_engine() -> None:
    """Raise `Fp8PlanError` unless Transformer Engine is installed."""
    if importlib.util.find_spec("transformer_engine") is None:
        raise Fp8PlanError(
            "this policy says `backend: te`, and Transformer Engine is not installed\n"
            "  Install fp8plan's `te` extra, or remove that line to use the kernels of fp8plan."
        )


def get_forward_context_factory(plan: Plan) -> Callable[[], Any]:
    """Return the function that creates the context manager for each forward under `plan`.

    Transformer Engine updates delayed scales when its outermost region ends, which must happen once for each forward.
    """
    has_delayed_scaling = any(matmul.output == "delayed" for matmul in plan.matmuls)
    return functools.partial(_create_fp8_region, "delayed") if has_delayed_scaling else contextlib.nullcontext


@torch.compiler.disable
def run_te_linear(module: nn.Module, path: tuple[str, ...], x: Tensor, weight: Tensor, scaling: str) -> Tensor:
    """Return `x @ weight.T` from Transformer Engine's kernels. `module` and `path` identify the matmul."""
    layers = _TE_LINEARS.setdefault(module, {})
    key = (path, weight.shape, scaling)
    with torch._C.DisableTorchFunction():
        if key not in layers:
            out_features, in_features = weight.shape
            layers[key] = _import_te().Linear(
                in_features, out_features, bias=False, params_dtype=torch.bfloat16, device="meta"
            )
        layer = layers[key]
        vars(layer)["weight"] = weight.contiguous()
        try:
            return _run_in_fp8(layer, layer, x.bfloat16(), [weight], scaling)
        finally:
            del vars(layer)["weight"]


@pickle_as("wrap_te_layer_forward")
def wrap_te_layer_forward(forward: Forward) -> Forward:
    """Wrap the `forward` of a Transformer Engine layer. The plan overrides any FP8 region that the model has opened."""

    @torch.compiler.disable
    def run_te_layer(self: Any, inp: Tensor, *args: Any, **kwargs: Any) -> Any:
        matmuls = self._fp8plan.matmuls
        with _concatenate_split_parameters(self):
            if not matmuls or inp.shape[:-1].numel() < max(matmuls[0].min_tokens, 1):
                with _import_te().autocast(enabled=False):
                    return forward(self, inp, *args, **kwargs)
            weights = [getattr(self, matmul.path[0]) for matmul in matmuls]
            scaling = matmuls[0].recipe.output
            return _run_in_fp8(self, lambda x: forward(self, x, *args, **kwargs), inp, weights, scaling)

    return run_te_layer


def _import_te() -> Any:
    return importlib.import_module("transformer_engine.pytorch")


@functools.cache
def _get_te_recipe(scaling: str) -> Any:
    recipe_class = getattr(importlib.import_module("transformer_engine.common.recipe"), _RECIPE_CLASS_NAMES[scaling])
    if scaling == "delayed":
        return recipe_class(reduce_amax=False)  # each rank casts only its own operands
    return recipe_class()


def _create_fp8_region(scaling: str) -> Any:
    return _import_te().autocast(recipe=_get_te_recipe(scaling))


def _run_in_fp8(
    layer: Any, forward: Callable[[Tensor], Any], x: Tensor, weights: Sequence[Tensor], scaling: str
) -> Any:
    """Call `forward` of `layer` on `x` in an FP8 region, with its rows padded to `ALIGNMENT`, and log its GEMMs."""
    if not x.is_cuda:
        raise Fp8PlanError("Transformer Engine runs only on a GPU\n  Move the model there, or leave out `backend: te`.")
    row_count = x.shape[:-1].numel()
    padding = -row_count % ALIGNMENT
    with _create_fp8_region(scaling):
        output = forward(functional.pad(x.reshape(row_count, -1), (0, 0, 0, padding)) if padding else x)

    def record_gemms(gemms: Sequence[str]) -> None:
        if layer.fp8:
            for weight, gemm in itertools.product(weights, gemms):
                execution_log.record_gemm(weight, gemm, scaling)

    def remove_padding(tensor: Tensor) -> Tensor:
        return tensor[:row_count].reshape(*x.shape[:-1], -1) if tensor.ndim == 2 else tensor

    record_gemms(["output"])
    main_output = tree_leaves(output)[0]
    if main_output.requires_grad:
        sources = {"grad_input": x, "grad_weight": weights[0]}
        backward_gemms = [gemm for gemm, source in sources.items() if source.requires_grad]
        main_output.register_hook(lambda _: record_gemms(backward_gemms))
    return tree_map_only(Tensor, remove_padding, output) if padding else output


@contextlib.contextmanager
def _concatenate_split_parameters(layer: Any) -> Iterator[None]:
    """Show `layer` a weight or bias that is split into several parameters, such as q, k and v, as one tensor.

    It would treat parts at adjacent addresses as one buffer, and read past the end of the first. After their cast to
    bf16 each part has its own allocation, and the allocator may well make those adjacent.
    """
    attributes = vars(layer)
    split_names = {key: attributes[key] for key in ("weight_names", "bias_names") if len(attributes.get(key, ())) > 1}
    for key, names in split_names.items():
        attributes[f"joined_{key}"] = torch.cat([getattr(layer, name) for name in names])
        attributes[key] = [f"joined_{key}"]
    try:
        yield
    finally:
        for key, names in split_names.items():
            attributes[key] = names
            del attributes[f"joined_{key}"]
