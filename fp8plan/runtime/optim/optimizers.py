"""`fp8plan.Adam` and `fp8plan.AdamW`. They step as torch's do on a compiled model, and reject any other model."""

from typing import Any

import torch

from fp8plan.errors import OptimizerError
from fp8plan.runtime.compat.pickle_names import pickle_as
from fp8plan.runtime.optim.step import list_parameters
from fp8plan.runtime.parameters.registry import get_parameter_state


def _require_compiled_model(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    """Raise before a step unless `optimizer` has a parameter of a compiled model."""
    if not any(get_parameter_state(parameter) for parameter in list_parameters(optimizer)):
        raise OptimizerError(
            f"fp8plan.{type(optimizer).__name__} has no parameter of a compiled model\n"
            "  Call fp8plan.compile(model) before the first step."
        )


@pickle_as("Adam")
class Adam(torch.optim.Adam):
    """`torch.optim.Adam`, with its state in the formats of the model's plan."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.register_step_pre_hook(_require_compiled_model)


@pickle_as("AdamW")
class AdamW(Adam, torch.optim.AdamW):
    """`torch.optim.AdamW`, with its state in the formats of the model's plan."""
