"""One fine-tuning job under one stack: the model, its batches, and a step of the plain loop."""

import gc
from typing import NamedTuple

import torch
from torch import Tensor

from benchmarks.finetune import losses
from benchmarks.finetune.attention import use_varlen_attention
from benchmarks.finetune.jobs import Job, Layout, Row, collate_rows
from benchmarks.measure import DEVICE, TrainingRun
from benchmarks.stacks import PLANNED, STACKS

MAX_GRAD_NORM = 1.0
_CHECKPOINTED_FRACTIONS = (0, 0.25, 0.5, 0.75, 1)
_TRIAL_STEP_COUNT = 2
"""The second step is the first with optimizer state."""
_SEARCHED_BATCH_COUNT = 256


class Variant(NamedTuple):
    """A stack with options, named as in `torchao+liger+tuned`."""

    stack: str
    uses_liger: bool
    is_tuned: bool
    """Whether the script packs its batches, skips the head for ignored labels, and checkpoints only as it must."""


def parse_variant(name: str) -> Variant:
    stack, *options = name.split("+")
    if stack not in STACKS:
        raise ValueError(f'"{stack}" is no stack. The stacks are: {", ".join(STACKS)}')
    if not set(options) <= ({"liger", "tuned"} if stack not in PLANNED else set()):
        raise ValueError(f'"{name}" has an invalid option. A peer takes +liger and +tuned, and fp8plan takes none')
    return Variant(stack, "liger" in options, "tuned" in options)


class FineTuningRun(TrainingRun):
    def __init__(self, job: Job, variant: Variant) -> None:
        is_packed = variant.is_tuned and job.loss == "sft"
        workload = job.workload._replace(is_packed_by_hand=is_packed, uses_liger=variant.uses_liger)
        super().__init__(workload, variant.stack)
        self.job = job
        self.variant = variant
        self.is_planned = variant.stack in PLANNED
        self.layout: Layout = "padded"
        if not self.is_planned and job.loss == "sft":
            self.layout = "packed" if is_packed else "indexed"
            use_varlen_attention(self.model, workload.seq)
        self.compute_loss = self._select_loss()
        self.checkpointed_block_count = len(self.model.model.layers)
        self._created_batch_count = 0

    def create_rows(self, batch_index: int) -> list[Row]:
        """Return rows with the lengths of batch number `batch_index`, and tokens that no earlier batch had."""
        self._created_batch_count += 1
        return self.job.create_rows(batch_index, token_seed=self._created_batch_count)

    def list_batch_indices(self, step_index: int) -> range:
        micro_batch_count = self.workload.micro_batch_count
        return range(step_index * micro_batch_count, (step_index + 1) * micro_batch_count)

    def prepare_batch(self, batch_index: int) -> losses.Batch:
        """Return a batch in host memory, as a data loader would."""
        batch = collate_rows(self.create_rows(batch_index), self.layout)
        if self.layout == "packed":
            batch = losses.add_counted_rows(batch)
        return {name: tensor.pin_memory() if DEVICE == "cuda" else tensor for name, tensor in batch.items()}

    def run_step(self, batches: list[losses.Batch]) -> Tensor:
        """Accumulate the gradients of `batches`, clip them and step. Return the loss of the first batch."""
        batch_losses = []
        for index, batch in enumerate(batches):
            if self.accumulation is not None:
                self.accumulation.begin_micro_batch(index)
            inputs = {name: tensor.to(DEVICE, non_blocking=True) for name, tensor in batch.items()}
            with torch.autocast(DEVICE, torch.bfloat16), self.context():
                loss = self.compute_loss(self.model, inputs)
            (loss / len(batches)).backward()
            batch_losses.append(loss.detach())
        if self.accumulation is not None:
            self.accumulation.end_accumulation()
        torch.nn.utils.clip_grad_norm_(self.model.parameters(), MAX_GRAD_NORM)
        self.step_optimizer()
        return batch_losses[0]

    def minimize_checkpointing(self) -> None:
        """Checkpoint the fewest blocks, in quarters of the model, with which the largest batch fits."""
        largest_index = max(range(_SEARCHED_BATCH_COUNT), key=lambda index: sum(self.job.draw_lengths(index)))
        for fraction in _CHECKPOINTED_FRACTIONS:
            self.set_checkpointed_fraction(fraction)
            try:
                for _ in range(_TRIAL_STEP_COUNT):
                    micro_batch_count = min(self.workload.micro_batch_count, 2)
                    self.run_step([self.prepare_batch(largest_index) for _ in range(micro_batch_count)])
                return
            except torch.OutOfMemoryError:
                if fraction == 1:
                    raise
            self.optimizer.zero_grad()
            gc.collect()
            torch.cuda.empty_cache()

    def set_checkpointed_fraction(self, fraction: float) -> None:
        blocks = self.model.model.layers
        self.checkpointed_block_count = round(fraction * len(blocks))
        for index, block in enumerate(blocks):
            block.gradient_checkpointing = index < self.checkpointed_block_count

    def _select_loss(self) -> losses.Loss:
        if self.job.loss == "dpo":
            if self.variant.uses_liger:
                return losses.compute_liger_dpo_loss
            is_uncompiled = self.is_planned or self.variant.stack == "eager"
            return losses.compute_dpo_loss if is_uncompiled else losses.compute_compiled_dpo_loss
        if self.variant.uses_liger:
            return losses.compute_liger_loss
        return losses.compute_counted_rows_loss if self.layout == "packed" else losses.compute_model_loss
