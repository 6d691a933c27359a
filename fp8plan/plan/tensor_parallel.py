"""Plans for tensor parallelism without applying it, from the `tp_plan` of a Hugging Face model."""

from dataclasses import replace
from typing import Any

from fp8plan.errors import Fp8PlanError, ModelError
from fp8plan.plan.parallel_config import ParallelConfig
from fp8plan.trace import huggingface, transformers_parallel


def add_tensor_parallelism(parallel_config: ParallelConfig, model: Any, degree: int) -> ParallelConfig:
    """Return `parallel_config` as it would be with the `tp_plan` of `model` applied over `degree` GPUs."""
    if degree == 1:
        return parallel_config
    if degree < 1:
        raise Fp8PlanError(f"`tp` cannot be {degree}\n  It counts the GPUs that share each layer, from 1.")
    engine = parallel_config.capabilities
    if engine.is_distributed and not engine.shards_as_dtensors:
        raise Fp8PlanError(f"`tp` cannot be {degree} under {engine.title}\n  Combine it with the engine fsdp2.")
    if not huggingface.is_pretrained(model) or not model.config.get_text_config().base_model_tp_plan:
        raise ModelError(
            f"`tp` needs a Hugging Face model with a `tp_plan`, and {type(model).__name__} has none\n"
            "  Parallelize the model yourself, and read fp8plan.plan_of(model) after fp8plan.compile."
        )
    for name in ("num_attention_heads", "num_key_value_heads"):
        head_count = getattr(model.config.get_text_config(), name, None)
        if isinstance(head_count, int) and head_count % degree:
            raise ModelError(f"`tp` cannot be {degree}\n  It must divide the model's {name}, {head_count}.")
    if degree > parallel_config.gpus_per_node:
        raise Fp8PlanError(
            f"`tp` cannot be {degree} with {parallel_config.gpus_per_node} GPUs in a node\n"
            "  The forecast keeps tensor parallelism inside a node. Lower `tp`, or raise `gpus_per_node`."
        )

    sharded_ids = set(map(id, transformers_parallel.list_sharded_parameters(model)))
    named_parameters = model.named_parameters(remove_duplicate=False)
    tp_degree = {name: degree for name, parameter in named_parameters if id(parameter) in sharded_ids}
    return replace(parallel_config, tp_degree=tp_degree, gpus_per_node=parallel_config.gpus_per_node // degree)
