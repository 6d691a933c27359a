"""The FP8 checkpoint formats: the scales of a weight, and the `quantization_config` that describes them."""

import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fp8plan.errors import Fp8PlanError, suggest_name
from fp8plan.formats import BLOCK, E4M3
from fp8plan.kernels.scales import compute_scale


class CheckpointFormat(NamedTuple):
    """How a checkpoint stores an FP8 weight of shape (out_features, in_features)."""

    scale_suffix: str
    """Appended to a weight's key, it gives the key of the scales. The weight is its FP8 data times its scales."""
    imported_format: str
    """The `ImportedWeight.format` of a loaded weight whose bytes can be written as they are."""
    dimension_multiple: int
    """Both dimensions of an FP8 weight must be multiples of this."""
    quantize_weight: Callable[[Tensor], tuple[Tensor, Tensor]]
    """Returns the FP8 data and the scales of an fp32 weight."""
    create_config: Callable[[Sequence[str], Sequence[str]], dict[str, Any]]
    """Returns the `quantization_config`, given the names of the unquantized and of the quantized modules."""


def _compute_scale(amax: Tensor) -> Tensor:
    """Return the smallest power of two with which `amax` rounds to a finite E4M3 value.

    Training casts with powers of two, which leave the mantissas alone, so the checkpoint gets the values that the model
    was trained with. They are exact in bf16, and their rounded `amax` gives the same scale again.
    """
    scale = compute_scale(amax, E4M3)
    return compute_scale((amax / scale).to(torch.float8_e4m3fn).float() * scale, E4M3)


def _cast_to_fp8(weight: Tensor, scale: Tensor) -> Tensor:
    return (weight / scale).clamp_(-E4M3.max, E4M3.max).to(torch.float8_e4m3fn)


def _quantize_channels(weight: Tensor) -> tuple[Tensor, Tensor]:
    """Give each row a scale, so that a loader can concatenate q, k and v without requantizing them."""
    scale = _compute_scale(weight.abs().amax(dim=1, keepdim=True))
    return _cast_to_fp8(weight, scale), scale.bfloat16()


def _quantize_blocks(weight: Tensor) -> tuple[Tensor, Tensor]:
    blocks = weight.unflatten(1, (-1, BLOCK)).unflatten(0, (-1, BLOCK))
    scale = _compute_scale(blocks.abs().amax(dim=(1, 3), keepdim=True))
    return _cast_to_fp8(blocks, scale).reshape(weight.shape), scale.squeeze((1, 3))


def _create_compressed_tensors_config(ignored_names: Sequence[str], _quantized_names: Sequence[str]) -> dict[str, Any]:
    fp8_arguments = {"num_bits": 8, "type": "float", "symmetric": True}
    scheme = {
        "targets": ["Linear"],
        "weights": fp8_arguments | {"strategy": "channel", "dynamic": False},
        "input_activations": fp8_arguments | {"strategy": "token", "dynamic": True},
    }
    return {
        "quant_method": "compressed-tensors",
        "format": "float-quantized",
        "quantization_status": "compressed",
        "config_groups": {"group_0": scheme},
        "ignore": list(ignored_names),
    }


def _create_block_config(ignored_names: Sequence[str], quantized_names: Sequence[str]) -> dict[str, Any]:
    """vLLM compares `ignored_layers` exactly. transformers matches `modules_to_not_convert` by prefix or suffix."""
    patterns = []
    for name in ignored_names:
        is_ambiguous = any(other.startswith(name) or other.endswith(name) for other in quantized_names)
        patterns.append(f"^{re.escape(name)}$" if is_ambiguous else name)
    return {
        "quant_method": "fp8",
        "fmt": "e4m3",
        "activation_scheme": "dynamic",
        "weight_block_size": [BLOCK, BLOCK],
        "ignored_layers": list(ignored_names),
        "modules_to_not_convert": patterns,
    }


_FORMATS = {
    # vLLM's FP8 GEMM needs multiples of 16, as torch's does.
    "compressed-tensors": CheckpointFormat(
        "_scale", "fp8 row", 16, _quantize_channels, _create_compressed_tensors_config
    ),
    # transformers derives the block size from the shape of the scales, and would misread a partial block.
    "block": CheckpointFormat("_scale_inv", "fp8 block", BLOCK, _quantize_blocks, _create_block_config),
}


def get_checkpoint_format(name: str) -> CheckpointFormat:
    """Return the format called `name`, or raise `Fp8PlanError`."""
    if name not in _FORMATS:
        advice = f"{suggest_name(name, _FORMATS)}The formats are {', '.join(_FORMATS)}."
        raise Fp8PlanError(f'"{name}" is not a checkpoint format\n  {advice}')
    return _FORMATS[name]
