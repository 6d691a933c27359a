"""Recognizes the layers that transformers and bitsandbytes create for a quantized checkpoint, and undoes their changes.

Such a layer runs a kernel of its own on a weight that is quantized data. Tracing and training need the plain layer.
"""

import copy
import math
from typing import Any

import torch
from torch import Tensor, nn

from fp8plan.errors import ModelError
from fp8plan.formats import BLOCK, ImportedWeight
from fp8plan.trace.huggingface import is_pretrained
from fp8plan.trace.wrapping import get_direct_parameters, get_original_class

_SCALE_SUFFIXES = ("_scale_inv", "_scale")
"""Appended to a weight's name, each gives a name of its scales. Both multiply the FP8 data."""
_QUANTIZATION_PARAMETER_SUFFIXES = (*_SCALE_SUFFIXES, "_zero_point")
_FP8_LINEAR_CLASS_NAMES = ("FP8Linear", "CompressedTensorsFP8Linear")
_OTHER_FP8_CLASS_NAMES = ("FP8Experts", "FP8GroupedLinear", "FP8Embedding")
_COMPRESSED_TENSORS_ATTRIBUTES = ("forward", "quantization_scheme", "quantization_status", "quantization_enabled")


def is_4bit_layer(module: nn.Module) -> bool:
    """Return whether `module` is a 4-bit linear layer of bitsandbytes."""
    return isinstance(module, nn.Linear) and "quant_storage" in vars(module)


def get_quant_state(layer: Any) -> Any:
    """Return the `QuantState` of the 4-bit `layer`, or raise `ModelError` if its weight is not quantized yet."""
    quant_state = getattr(get_direct_parameters(layer)["weight"], "quant_state", None) or layer.quant_state
    if quant_state is None:
        raise ModelError(
            "a 4-bit layer of bitsandbytes has not quantized its weight yet\n"
            "  Move the model to its device before fp8plan.compile."
        )
    return quant_state


def find_weight_scale(module: nn.Module, name: str) -> Tensor | None:
    """Return the scales of the parameter `name` of `module`, or `None` unless that is the FP8 data of a checkpoint."""
    parameters = get_direct_parameters(module)
    if parameters[name].dtype != torch.float8_e4m3fn:
        return None
    return next((parameters[name + suffix] for suffix in _SCALE_SUFFIXES if name + suffix in parameters), None)


def describe_fp8_layout(shape: tuple[int, ...], scale_shape: tuple[int, ...]) -> ImportedWeight | None:
    """Return the format of FP8 data of `shape` with scales of `scale_shape`, or `None` if no matmul reads it."""
    if len(shape) != 2:
        return None
    if scale_shape == tuple(math.ceil(size / BLOCK) for size in shape):
        return ImportedWeight("fp8 block", math.prod(shape) + 4 * math.prod(scale_shape))
    if math.prod(scale_shape) == 1 or scale_shape in ((shape[0],), (shape[0], 1), (1, shape[0])):
        return ImportedWeight("fp8 row", math.prod(shape) + 4 * shape[0])
    return None


def describe_imported_weight(module: nn.Module, name: str) -> ImportedWeight | None:
    """Return the format of the parameter `name` of `module`, if it still holds a quantized checkpoint's bytes."""
    weight = get_direct_parameters(module)[name]
    if name == "weight" and is_4bit_layer(module):
        quant_state = get_quant_state(module)
        return ImportedWeight(quant_state.quant_type, weight.nbytes + quant_state.absmax.nbytes)
    scale = find_weight_scale(module, name)
    if scale is not None:
        return describe_fp8_layout(tuple(weight.shape), tuple(scale.shape))
    return getattr(vars(weight).get("fp8_storage"), "imported_weight", None)  # `compile` has imported it


def is_fp8_layer(module: nn.Module) -> bool:
    """Return whether transformers has replaced or patched `module` for an FP8 or compressed-tensors checkpoint."""
    module_class = get_original_class(module)
    is_replaced = module_class.__name__ in (*_FP8_LINEAR_CLASS_NAMES, *_OTHER_FP8_CLASS_NAMES)
    return (is_replaced and module_class.__module__.startswith("transformers.")) or "quantization_scheme" in vars(
        module
    )


def check_fp8_layers(model: nn.Module) -> None:
    """Raise `ModelError` if a layer of `model` is from a compressed-tensors checkpoint in another format than FP8."""
    for path, module in model.named_modules():
        scheme = vars(module).get("quantization_scheme")
        if scheme is None:
            continue
        arguments = scheme.weights
        if arguments is None or (arguments.type, arguments.num_bits, arguments.symmetric) != ("float", 8, True):
            raise ModelError(
                f"{path} has a compressed-tensors scheme other than symmetric FP8 weights\n"
                "  Load an FP8 checkpoint without a quantized key-value cache, or the unquantized model."
            )


def restore_fp8_layers(model: nn.Module) -> None:
    """Give each FP8 layer of `model` its architecture's class and `forward`, and remove its scales."""
    other_layers = {}
    for module in model.modules():
        if not is_fp8_layer(module):
            continue
        for name in _COMPRESSED_TENSORS_ATTRIBUTES:
            vars(module).pop(name, None)
        for name in list(module._parameters):
            if name.endswith(_QUANTIZATION_PARAMETER_SUFFIXES):
                del module._parameters[name]
        class_name = get_original_class(module).__name__
        if class_name in _FP8_LINEAR_CLASS_NAMES:
            module.__class__ = nn.Linear
        elif class_name in _OTHER_FP8_CLASS_NAMES:
            other_layers[id(module)] = module
    for pretrained_model in model.modules():
        if other_layers and is_pretrained(pretrained_model) and not hasattr(pretrained_model, "get_base_model"):
            _restore_architecture_classes(pretrained_model, other_layers)


def restore_fake_layers(fake_model: nn.Module) -> None:
    """Make each quantized layer of `fake_model`, a copy that is about to be traced, a plain layer."""
    check_fp8_layers(fake_model)
    for module in fake_model.modules():
        if vars(module).pop("_original_forward_func", None):  # compressed-tensors has wrapped it for offloading
            del module.forward
        if is_4bit_layer(module):
            layer: Any = module
            layer.__class__ = nn.Linear
            weight = layer.weight.new_empty((layer.out_features, layer.in_features), dtype=torch.bfloat16)
            layer.weight = nn.Parameter(weight, requires_grad=False)
    restore_fp8_layers(fake_model)


def _restore_architecture_classes(pretrained_model: Any, layers: dict[int, nn.Module]) -> None:
    """Restore and remove those of `layers` that are in `pretrained_model`, after an empty model of its config."""
    with torch.device("meta"):
        plain_model = get_original_class(pretrained_model)._from_config(copy.deepcopy(pretrained_model.config))
    for path, layer in pretrained_model.named_modules():
        if layers.pop(id(layer), None) is None:
            continue
        plain_layer = plain_model.get_submodule(path.replace(".base_layer", ""))
        layer.__class__ = type(plain_layer)
        for name, value in vars(plain_layer).items():
            if name not in vars(nn.Module()) and name != "config":
                vars(layer)[name] = value
        layer._modules.update(plain_layer._modules)
