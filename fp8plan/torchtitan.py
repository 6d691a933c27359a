"""The model converter through which torchtitan trains a model with fp8plan.

model_registry("8B", converters=[Fp8PlanConverter.Config(policy="o2")])
"""

import dataclasses
import functools
import logging
from dataclasses import dataclass
from typing import Any

import torch
from torchtitan.models.common.decoder import Decoder
from torchtitan.protocols.model import ModelConfigConverter

from fp8plan.errors import ModelError
from fp8plan.policy.loader import DEFAULT_POLICY, load_policy
from fp8plan.runtime import api

logger = logging.getLogger(__name__)

_EXAMPLE_LENGTH = 16
_UNSUPPORTED_DEGREES = (
    "tensor_parallel_degree",
    "context_parallel_degree",
    "pipeline_parallel_degree",
    "expert_parallel_degree",
)


class Fp8PlanConverter(ModelConfigConverter):
    """Compiles a decoder once torchtitan has sharded and initialized it, and before it builds the optimizer."""

    @dataclass(kw_only=True, slots=True)
    class Config(ModelConfigConverter.Config):
        policy: Any = DEFAULT_POLICY
        """A preset's name, the path of a policy file, or a dict with a policy's keys."""

    def __init__(self, config: Config) -> None:
        load_policy(config.policy)  # an invalid policy fails before the ranks start
        self.policy = config.policy

    def convert(self, model_config: Any) -> Any:
        """Return a copy of `model_config` that builds a subclass of its model, which compiles itself."""
        if not isinstance(model_config, Decoder.Config):
            raise ModelError(
                f"Fp8PlanConverter takes the config of a Decoder, not {type(model_config).__qualname__}\n"
                "  Call fp8plan.compile on another model after its `init_weights`, with `example_inputs`."
            )
        fields = {field.name: getattr(model_config, field.name) for field in dataclasses.fields(model_config)}
        config_class: Any = type(model_config)
        return _get_compiling_class(config_class).Config(**fields, fp8plan_policy=self.policy)


@functools.cache
def _get_compiling_class(config_class: Any) -> Any:
    """Return a subclass of the model class that `config_class` builds."""
    model_class = config_class._owner

    class CompilingModel(model_class):  # type: ignore[misc, valid-type]
        @dataclass(kw_only=True, slots=True)
        class Config(config_class):
            fp8plan_policy: Any

            def update_from_config(self, *, config: Any, **kwargs: Any) -> None:
                _adapt_trainer_config(config)
                config_class.update_from_config(self, config=config, **kwargs)

        def init_states(self, **kwargs: Any) -> None:
            super().init_states(**kwargs)
            # A checkpoint is loaded before the first batch, and its optimizer state needs the plan.
            example_inputs = _create_example_inputs(self, kwargs.get("buffer_device"))
            api.compile(self, self.config.fp8plan_policy, example_inputs=example_inputs)

    CompilingModel.__name__ = model_class.__name__
    return CompilingModel


def _adapt_trainer_config(config: Any) -> None:
    """Turn off what fp8plan does itself, and raise for a kind of parallelism that it cannot trace in torchtitan."""
    for name in _UNSUPPORTED_DEGREES:
        degree = getattr(config.parallelism, name)
        if degree > 1:
            raise ModelError(
                f"Fp8PlanConverter does not support `parallelism.{name}={degree}`\n"
                "  Use `data_parallel_shard_degree` and `data_parallel_replicate_degree`."
            )
    if config.parallelism.spmd_backend != "partial_dtensor":  # the meshes exist already, so it is too late to set it
        raise ModelError(
            f"`parallelism.spmd_backend={config.parallelism.spmd_backend}` replaces the `forward` of each layer\n"
            "  Set it to `partial_dtensor`, which shards the same way under data parallelism."
        )
    logger.info("fp8plan compiles the blocks and captures their CUDA graphs, in place of torchtitan")
    config.training.disable_cuda_graphs = True
    config.compile.components = [component for component in config.compile.components if component != "model"]


def _create_example_inputs(model: Any, buffer_device: torch.device | None) -> dict[str, Any]:
    """Return the arguments for one document. `buffer_device` is the compute device if the weights are offloaded."""
    positions = torch.arange(_EXAMPLE_LENGTH, device=buffer_device or next(model.parameters()).device)[None]
    return {
        "tokens": torch.zeros_like(positions),
        "positions": positions,
        "attention_masks": model.get_attention_masks(positions=positions),
    }
