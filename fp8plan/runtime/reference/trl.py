"""Pairs a compiled model with the reference model of a TRL trainer.

Each trainer that compares log-probabilities assigns `self.ref_model` before it patches, shards or calls the reference.
It assigns `None` if the model is its own reference. Distillation trainers keep their teacher under another name.
"""

import hashlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from transformers import Trainer, TrainerCallback

from fp8plan.runtime.compat import dtensor
from fp8plan.runtime.parameters.module_state import find_compiled_submodules, get_runtime
from fp8plan.runtime.reference.pairing import match_precisions, predict_matmuls

_SYNC_COUNT_ATTR = "_fp8plan_sync_count"
_SYNC_CHUNK_NUMEL = 2**24
_BF16_DROPPED_BIT_COUNT = 16


def register_ref_model_property() -> Callable[[], None]:
    """Intercept assignments to a trainer's `ref_model`. Return the function that undoes this."""
    return _register_property("ref_model", _attach_reference)


def register_model_hash_property() -> Callable[[], None]:
    """Intercept assignments to the cache key of precomputed log-probabilities. Return the function that undoes this."""
    return _register_property("_precompute_model_hash", _extend_model_hash)


def intercept_sync_target_model(
    sync: Callable[..., None], /, model: nn.Module, target_model: nn.Module, alpha: float
) -> None:
    """Move the weights of `target_model` toward those of `model` by the fraction `alpha`.

    For a paired reference, `sync` would round twice in bf16. That changes equal weights, and drops small increments.
    """
    references = find_compiled_submodules(target_model)
    if not references or get_runtime(references[0]).policy.policy_model_gemms is None:
        sync(model, target_model, alpha)
        return
    for module in (*model.modules(), *target_model.modules()):
        if isinstance(module, FSDPModule):  # its root stays all-gathered after a forward without a backward
            module.reshard()
    sync_count = vars(references[0]).get(_SYNC_COUNT_ATTR, 0)
    vars(references[0])[_SYNC_COUNT_ATTR] = sync_count + 1
    seeds = torch.Generator().manual_seed(sync_count)  # replicas on all ranks must round alike
    for target, source in zip(target_model.parameters(), model.parameters(), strict=True):
        for target_chunk, source_chunk in zip(_split_local_rows(target), _split_local_rows(source), strict=True):
            average = torch.lerp(target_chunk.float(), source_chunk.float(), alpha)
            seed = int(torch.randint(2**31, (), generator=seeds, device="cpu"))
            target_chunk.copy_(_round_stochastically(average, seed) if target.dtype == torch.bfloat16 else average)


def _split_local_rows(parameter: Tensor) -> tuple[Tensor, ...]:
    """Return views of this rank's shard of `parameter`, each small enough to be copied to fp32."""
    shard = torch.atleast_1d(dtensor.get_local_shard(parameter.data))
    row_length = max(shard.shape[1:].numel(), 1)
    return shard.split(max(_SYNC_CHUNK_NUMEL // row_length, 1))


def _round_stochastically(values: Tensor, seed: int) -> Tensor:
    """Round the fp32 `values` in place to numbers that bf16 represents, without bias, and return them."""
    generator = torch.Generator(values.device).manual_seed(seed)
    bits = values.view(torch.int32)
    bits += torch.empty_like(bits).random_(2**_BF16_DROPPED_BIT_COUNT, generator=generator)
    bits &= -(2**_BF16_DROPPED_BIT_COUNT)
    return values


def _register_property(name: str, intercept: Callable[[Any, nn.Module, Any], Any]) -> Callable[[], None]:
    """Make the attribute `name` of a TRL trainer with a compiled model store `intercept(trainer, model, value)`.

    For any other `Trainer`, it stays an ordinary instance attribute.
    """

    def get_value(trainer: Any) -> Any:
        if name not in vars(trainer):
            raise AttributeError(f"{type(trainer).__name__!r} object has no attribute {name!r}")
        return vars(trainer)[name]

    def set_value(trainer: Any, value: Any) -> None:
        model = _find_compiled_model(trainer)
        vars(trainer)[name] = value if model is None else intercept(trainer, model, value)

    def delete_value(trainer: Any) -> None:
        get_value(trainer)
        del vars(trainer)[name]

    setattr(Trainer, name, property(get_value, set_value, delete_value))
    return lambda: delattr(Trainer, name)


def _find_compiled_model(trainer: Any) -> nn.Module | None:
    """Return the root of the compiled model that `trainer` trains, or `None` if it has none or is not TRL's."""
    model = vars(trainer).get("model")
    if not isinstance(model, nn.Module) or not any(cls.__module__.startswith("trl.") for cls in type(trainer).__mro__):
        return None
    return next(iter(find_compiled_submodules(model, include_inactive=True)), None)


def _attach_reference(trainer: Any, model: nn.Module, reference: nn.Module | None) -> nn.Module | None:
    """Pair `model` with `reference` for as long as `trainer` runs, and return `reference`."""
    match_precisions(model, reference)
    trainer.remove_callback(_PairingCallback)
    trainer.add_callback(_PairingCallback(model, reference))
    return reference


def _extend_model_hash(trainer: Any, model: nn.Module, model_hash: str | None) -> str | None:
    """Return `model_hash`, which covers only the weights, combined with the forward precisions of `model`."""
    if model_hash is None:
        return None
    precisions = [matmul.output for matmul in predict_matmuls(model)]
    return hashlib.sha256(f"{model_hash} fp8plan {precisions}".encode()).hexdigest()


class _PairingCallback(TrainerCallback):
    """Pairs the models again, since the policy model is re-planned when it is moved, sharded or partly frozen."""

    def __init__(self, model: nn.Module, reference: nn.Module | None) -> None:
        self.model = model
        self.reference = reference

    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        match_precisions(self.model, self.reference)

    def on_step_begin(self, *args: Any, **kwargs: Any) -> None:
        match_precisions(self.model, self.reference)
