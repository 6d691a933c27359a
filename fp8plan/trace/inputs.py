"""The inputs with which a model is traced."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import nn

from fp8plan.trace import huggingface

_AUDIO_SAMPLE_COUNT = 16000
"""One second of audio at 16 kHz."""


class Inputs(NamedTuple):
    """The arguments of one call of a module."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]


def to_inputs(example: Any) -> Inputs:
    """Convert `example`: a mapping to keyword arguments, a tuple or list to positional ones, else to one argument."""
    if isinstance(example, Inputs):
        return example
    if isinstance(example, Mapping):
        return Inputs((), dict(example))
    if isinstance(example, tuple | list):
        return Inputs(tuple(example), {})
    return Inputs((example,), {})


def get_known_inputs(model: nn.Module, example: Any) -> Inputs | None:
    """Return the user's `example`, else inputs derived from a Hugging Face model's config, else `None`."""
    if example is not None:
        return to_inputs(example)
    if huggingface.is_multimodal(model):
        return None
    derived_inputs = huggingface.derive_inputs(model)
    return None if derived_inputs is None else to_inputs(derived_inputs)


def guess_inputs(model: nn.Module) -> Inputs | None:
    """Return the main input of a Hugging Face `model`, else an input that fits its first layer, else `None`.

    Only static analysis guesses. `compile` waits for the first batch instead.
    """
    derived_inputs = huggingface.derive_inputs(model)
    if derived_inputs is not None:
        return to_inputs(derived_inputs)
    if getattr(model, "main_input_name", None) == "input_values":
        return to_inputs(torch.zeros(1, _AUDIO_SAMPLE_COUNT))
    for module in model.modules():
        if isinstance(module, nn.Embedding):
            return to_inputs(torch.zeros(2, 8, dtype=torch.long))
        if isinstance(module, nn.Linear):
            return to_inputs(torch.zeros(2, 8, module.in_features))
        if isinstance(module, nn.Conv2d):
            return to_inputs(torch.zeros(2, module.in_channels, 224, 224))
    return None


def is_plain_value(value: Any) -> bool:
    """Return whether `value` holds only tensors, numbers, strings and `None`, in tuples, lists and dicts."""
    if isinstance(value, dict):
        return all(map(is_plain_value, value.values()))
    if isinstance(value, tuple | list):
        return all(map(is_plain_value, value))
    return value is None or isinstance(value, torch.Tensor | int | float | str)
