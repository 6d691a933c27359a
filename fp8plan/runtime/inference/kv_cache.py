"""Lets the blocks of a transformers model share one compiled graph in an evaluation that fills an empty cache.

A block indexes a real key-value cache with its layer index, so Dynamo would compile each block separately. The block
therefore receives a `_DeferredCache`, whose updates are applied to the real cache after the compiled call.
"""

import functools
import logging
from collections.abc import Callable
from typing import Any

from torch import Tensor

logger = logging.getLogger(__name__)


class DeferredCacheRunner:
    """Runs one class of block compiled, with a deferred cache, until a call turns out to need the real cache."""

    def __init__(self) -> None:
        self._can_defer = True

    def run_block(
        self, cache: Any, run_compiled: Callable[..., Any], run_eager: Callable[..., Any], args: Any, kwargs: Any
    ) -> Any:
        """Return the block's output for `args` and `kwargs`, which contain `cache`."""
        if not _is_default_cache(cache):
            logger.debug("a block runs eagerly: its %s is not a default cache", type(cache).__name__)
        elif self._can_defer:
            deferred_cache = _get_deferred_cache_type(cache.__class__)()
            deferred_args = [deferred_cache if value is cache else value for value in args]
            deferred_kwargs = {name: deferred_cache if value is cache else value for name, value in kwargs.items()}
            try:
                output = run_compiled(deferred_args, deferred_kwargs)
                deferred_cache.apply_updates(cache)
            except _RealCacheRequiredError as error:
                logger.debug("a block runs eagerly from now on: %s", str(error))
                self._can_defer = False
            else:
                return output
        return run_eager(*args, **kwargs)


class _RealCacheRequiredError(AttributeError):
    """A block uses its cache in a way that a `_DeferredCache` cannot reproduce. The message says how.

    It is an `AttributeError` because Dynamo probes each argument with `hasattr`.
    """


class _DeferredCache:
    """Records the calls of `update`, and returns what an empty default cache would. Any other use raises."""

    def __init__(self) -> None:
        self.updates: list[tuple[Any, ...]] = []

    def __repr__(self) -> str:
        return "<deferred cache>"

    def __getattr__(self, name: str) -> Any:
        raise _RealCacheRequiredError(f"it reads `{name}` of its cache")

    def __getitem__(self, index: Any) -> Any:
        raise _RealCacheRequiredError("it indexes or iterates over its cache")

    def __len__(self) -> int:
        raise _RealCacheRequiredError("it reads the length of its cache")

    def __bool__(self) -> bool:
        return True

    def update(
        self, key_states: Tensor, value_states: Tensor, layer_idx: int, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        self.updates.append((key_states, value_states, layer_idx, args, kwargs))
        return key_states, value_states

    def apply_updates(self, cache: Any) -> None:
        """Apply the recorded updates to `cache`. If one of its layers was not empty, raise and apply none."""
        layer_indices = [layer_index for _, _, layer_index, _, _ in self.updates]
        if len(set(layer_indices)) < len(layer_indices) or any(map(cache.get_seq_length, layer_indices)):
            raise _RealCacheRequiredError("it updates a layer of the cache that is not empty")
        for key_states, value_states, layer_index, args, kwargs in self.updates:
            cache.update(key_states, value_states, layer_index, *args, **kwargs)


@functools.cache
def _get_deferred_cache_type(cache_type: type) -> type[_DeferredCache]:
    """Return a subclass of `cache_type`, so that `isinstance` gives the same result as for the real cache."""
    return type("DeferredCache", (_DeferredCache, cache_type), {})


def _is_default_cache(cache: Any) -> bool:
    """Return whether `cache` is of the kind that a model creates itself, whose empty layers return their inputs."""
    layer_types = {type(layer).__name__ for layer in getattr(cache, "layers", ())}
    return type(cache).__name__ == "DynamicCache" and layer_types <= {"DynamicLayer", "DynamicSlidingWindowLayer"}
