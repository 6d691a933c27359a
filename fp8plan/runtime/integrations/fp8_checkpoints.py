"""Turns a model that transformers has loaded from an FP8 checkpoint into one that can be trained.

A frozen matrix keeps the checkpoint's bytes, and reads as its values. Any other weight is dequantized to bf16.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from fp8plan.errors import ModelError
from fp8plan.kernels.weight_decoding import expand_block_scales
from fp8plan.plan.plan import Plan
from fp8plan.runtime.modules.apply_plan import resolve_parameter
from fp8plan.runtime.parameters.fp8_weight import attach_storage
from fp8plan.runtime.parameters.imported_storage import ImportedFp8Storage, add_fp8_dither, is_on_fp8_grid
from fp8plan.trace import quantized_layers
from fp8plan.trace.wrapping import get_direct_parameters, get_named_modules

_DEQUANTIZING_OP_NAMES = ("Fp8Dequantize", "DecompressExperts")
"""The ops with which transformers dequantizes weights while it loads them."""
_BF16_EXTRA_BITS = 4


@torch.no_grad()
def import_fp8_checkpoint(model: nn.Module) -> bool:
    """Convert the FP8 layers of `model` in place, and return whether it was loaded from an FP8 checkpoint.

    Parameters keep their identity. The scales stop being parameters, and the model no longer counts as quantized.
    """
    was_dequantized = any(map(has_dequantizing_conversions, model.modules()))
    if not was_dequantized and not any(map(quantized_layers.is_fp8_layer, model.modules())):
        return False
    quantized_layers.check_fp8_layers(model)
    _check_importable(model)
    _remove_offloading(model)
    for module in model.modules():
        for name, parameter in get_direct_parameters(module).items():
            scale = None if parameter is None else quantized_layers.find_weight_scale(module, name)
            if scale is not None:
                _import_weight(parameter, scale)
    quantized_layers.restore_fp8_layers(model)
    for module in model.modules():
        _remove_quantizer(module)
    return True


def has_dequantizing_conversions(module: nn.Module) -> bool:
    """Return whether transformers has dequantized weights of the model `module`, and would try to undo that to save."""
    conversions = vars(module).get("_weight_conversions") or ()
    operations = (operation for conversion in conversions for operation in getattr(conversion, "operations", ()))
    return any(type(operation).__name__ in _DEQUANTIZING_OP_NAMES for operation in operations)


@torch.no_grad()
def dither_trained_weights(model: nn.Module, plan: Plan) -> None:
    """Spread each trained weight that lies on the FP8 grid over the values that round to it.

    With power-of-two scales, a loaded value is exactly one that the matmul's cast produces. The forward pass would not
    change until updates had moved it by half an FP8 step, about 3%. After dithering, the cast gives the same bytes, and
    any update flips a proportional share of them, as for weights that were never quantized.
    """
    modules = get_named_modules(model)
    for weight_name in {matmul.weight for matmul in plan.matmuls if matmul.output != "bf16"}:
        module, name = resolve_parameter(modules, weight_name)
        parameter = get_direct_parameters(module)[name]
        if not parameter.requires_grad or parameter.is_meta:
            continue
        weight = parameter.to_local() if isinstance(parameter, DTensor) else parameter
        for matrix in weight.unbind() if weight.ndim == 3 else [weight]:
            if is_on_fp8_grid(matrix):
                matrix.copy_(add_fp8_dither(matrix, _BF16_EXTRA_BITS))


def _check_importable(model: nn.Module) -> None:
    """Raise `ModelError` if a weight of `model` cannot be converted, or an adapter has read its raw bytes."""
    for path, module in model.named_modules():
        base_layer = module._modules.get("base_layer")
        is_dora = base_layer is not None and any(vars(module).get("use_dora", {}).values())
        if base_layer is not None and is_dora and base_layer.weight.dtype == torch.float8_e4m3fn:
            raise ModelError(
                f"DoRA has taken the magnitudes of {path} from FP8 data, without its scales\n"
                "  Freeze the model with `requires_grad_(False)`, call fp8plan.compile, and add the adapter after that."
            )
        if not quantized_layers.is_fp8_layer(module):
            continue
        for name, parameter in module.named_parameters(recurse=False):
            if isinstance(parameter, DTensor) or hasattr(parameter, "ds_id"):
                raise ModelError(
                    f"{path}.{name} was sharded as FP8 data, apart from its scales\n"
                    "  Call fp8plan.compile before the model is sharded."
                )
            if not parameter.is_floating_point():
                raise ModelError(
                    f"{path}.{name} has the dtype {parameter.dtype}, and only E4M3 weights with floating-point scales "
                    "are imported\n  Load the model with `dequantize=True` in its quantization config."
                )


def _remove_offloading(model: nn.Module) -> None:
    """Undo the offloading wrappers that compressed-tensors puts on every module when it decompresses a model."""
    for module in model.modules():
        if "_original_forward_func" in vars(module):
            from compressed_tensors.offload.module import remove_module_offload

            remove_module_offload(module, onload_tensors=True)
            if getattr(module.forward, "__func__", None) is type(module).forward:
                del module.forward


def _import_weight(parameter: Any, scale: Tensor) -> None:
    qdata = parameter.data
    imported_weight = quantized_layers.describe_fp8_layout(tuple(qdata.shape), tuple(scale.shape))
    if imported_weight is None:
        scale = scale.float().reshape(scale.shape + (1,) * (qdata.ndim - scale.ndim))
        parameter.data = qdata.bfloat16().mul_(expand_block_scales(scale, qdata.shape))
        return
    storage = ImportedFp8Storage(qdata, scale, imported_weight)
    if parameter.requires_grad:
        parameter.data = storage.dequantize_data()
    else:
        attach_storage(parameter, storage)


def _remove_quantizer(module: Any) -> None:
    """If `module` is a transformers model, make `Trainer` and `save_pretrained` treat it as an unquantized one."""
    attributes = vars(module)
    if "ct_decompress_hook" in attributes:
        attributes.pop("ct_decompress_hook").remove()
    if "hf_quantizer" in attributes or has_dequantizing_conversions(module):
        module._weight_conversions = None  # the architecture's default
    if "hf_quantizer" in attributes:
        module.hf_quantizer.remove_quantization_config(module)
