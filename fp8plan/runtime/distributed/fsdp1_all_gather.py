"""FSDP1's all-gather in FP8. FSDP1 needs a flat bf16 parameter, so the weights are dequantized on arrival."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.fsdp._common_utils import HandleTrainingState

from fp8plan.runtime.distributed.all_gather import all_gather_single
from fp8plan.runtime.distributed.collectives import Communicator
from fp8plan.runtime.distributed.shards import ShardSpec

_COMPUTE_STATES = (HandleTrainingState.FORWARD, HandleTrainingState.BACKWARD_PRE)


class FlatParamAllGather:
    """Overrides the all-gather of the `FlatParamHandle` `handle`. `prepare_fn` precedes each in forward or backward."""

    def __init__(self, handle: Any, communicator: Communicator, prepare_fn: Callable[[], None]) -> None:
        self._handle = handle
        self._communicator = communicator
        self._prepare_fn = prepare_fn
        self._specs: Sequence[ShardSpec] = ()
        """Those of all parameters of the flat parameter if any is sent in FP8, or else empty."""
        self._has_rounded_values = False
        self._original_all_gather = handle._all_gather_flat_param
        self._original_unshard = handle.unshard
        handle._all_gather_flat_param = self._gather_flat_param
        handle.unshard = self._unshard_flat_param

    def set_specs(self, specs: Sequence[ShardSpec]) -> None:
        """Send the parameters as `specs` describe. Without an FP8 one, FSDP1's own all-gather runs."""
        self._specs = specs if any(spec.precision == "fp8" for spec in specs) else ()

    def _unshard_flat_param(self) -> None:
        """Unshard. `summon_full_params` saves the values and writes them back, so it must not find rounded ones."""
        handle = self._handle
        if self._has_rounded_values and handle._training_state not in _COMPUTE_STATES and not handle.needs_unshard():
            unsharded = handle._get_padded_unsharded_flat_param().data
            all_gather_single(unsharded, handle.flat_param._local_shard.to(unsharded), group=handle.process_group)
            self._has_rounded_values = False
        self._original_unshard()

    @torch.no_grad()
    def _gather_flat_param(self, unsharded: Tensor) -> Tensor:
        handle = self._handle
        is_computing = handle._training_state in _COMPUTE_STATES
        if is_computing:
            self._prepare_fn()
        self._has_rounded_values = is_computing and bool(self._specs)
        if not self._has_rounded_values:
            return self._original_all_gather(unsharded)

        shard = handle.flat_param.data
        collective = self._communicator.prepare_collective("gather", self._specs, handle.process_group, shard.device)
        local_shards = []
        outputs = []
        for spec in self._specs:
            start = max(spec.bounds.offset - collective.rank * len(shard), 0)
            local_shards.append(shard[start : start + spec.get_length(collective.rank)])
            # `data` keeps the version counter, which the views that autograd has saved share, unchanged.
            outputs.append(unsharded.data.narrow(0, spec.bounds.offset, spec.bounds.length))
        collective.all_gather(local_shards, outputs)
        if shard.is_cuda:  # under CPU offloading it is a copy from another stream, which FSDP1 now drops
            shard.record_stream(torch.cuda.current_stream())
        return unsharded
