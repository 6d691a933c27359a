"""Planned recomputation on ranks that have different amounts of free memory."""

from contextlib import ExitStack
from unittest import mock

import pytest
import torch
from torch import distributed

import fp8plan
from fp8plan.runtime.recompute import decision
from tests.engines.scenarios import hash_tensors, mark_full
from tests.engines.trainers import TRAINERS
from tests.recompute.support import ALL_BLOCKS, BlockStack, DropoutBlock, compile_stack, get_summary, run_step
from tests.support import build_llama, make_fp8_policy
from tests.tracked_memory import track_memory

AMPLE_BYTES = 2**40
LLAMA_BLOCKS = (0, 1)


def train_with_changing_capacity(engine, use_reentrant, recompute):
    """Return the kept blocks of three steps, and a hash of the weights.

    In the second, rank 1 has no free memory. In the third, it has room for only the last block.
    """
    with torch.compiler.set_stance("force_eager"), track_memory() as tracking_meter:
        model = build_llama(attention_dropout=0.1).train()
        model.gradient_checkpointing_enable({"use_reentrant": use_reentrant})
        fp8plan.compile(model, make_fp8_policy("o2", recompute=recompute))
        trainer = TRAINERS[engine](model, "cpu")
        retained_blocks = []
        for step in range(3):
            tracking_meter.capacity_bytes = 0 if (step, distributed.get_rank()) == (1, 1) else AMPLE_BYTES
            with ExitStack() as patches:
                if (step, distributed.get_rank()) == (2, 1):
                    patches.enter_context(mock.patch.object(decision, "IRREVOCABLE_FRACTION", 0))
                    patches.enter_context(mock.patch.object(decision, "select_retained_blocks", return_value={1}))
                trainer.run_step(step)
            retained_blocks.append(get_summary(model).retained_blocks)
    return retained_blocks, hash_tensors(trainer.gather_weights().values())


@pytest.mark.parametrize(
    ("engine", "use_reentrant", "is_independent"),
    [
        mark_full("fsdp2", False, False),
        mark_full("ddp", True, True),
        mark_full("fsdp1", False, False),
        mark_full("zero2", True, False),
        mark_full("zero3", False, False),
        mark_full("tp", False, False),
    ],
)
def test_recompute_auto_gives_the_same_weights_when_one_rank_lacks_memory(
    run_on_ranks, engine, use_reentrant, is_independent
):
    options = {"engine": engine, "use_reentrant": use_reentrant}
    actual = run_on_ranks(2, train_with_changing_capacity, recompute="auto", **options)
    expected = run_on_ranks(2, train_with_changing_capacity, recompute="script", **options)
    assert actual[0][0] == ([LLAMA_BLOCKS] * 3 if is_independent else [LLAMA_BLOCKS, (), (1,)])
    assert actual[1][0] == [LLAMA_BLOCKS, (), (1,)]
    assert [weights_hash for _, weights_hash in actual] == [weights_hash for _, weights_hash in expected]


class CommunicatingBlock(DropoutBlock):
    def forward(self, x):
        if not torch.compiler.is_compiling() and type(x) is torch.Tensor:  # not while the model is traced
            distributed.all_reduce(torch.ones(1))
        return super().forward(x)


def train_communicating_blocks():
    with torch.compiler.set_stance("force_eager"), track_memory(AMPLE_BYTES * distributed.get_rank()):
        model = compile_stack(BlockStack(create_block=CommunicatingBlock))
        optimizer = torch.optim.AdamW(model.parameters())
        return [run_step(model, optimizer, (2, 8)) for _ in range(2)][-1][0]


def test_recompute_auto_leaves_a_block_with_its_own_collective_to_the_script(run_on_ranks):
    for summary in run_on_ranks(2, train_communicating_blocks):
        assert summary.recomputed_blocks == ALL_BLOCKS
        assert "it communicates with ranks that choose on their own" in summary.reason
