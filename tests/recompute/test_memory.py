"""The peak memory under `recompute: auto`, from really tracked tensors or from the GPU's allocator."""

import gc
import random
from collections import Counter
from contextlib import nullcontext

import pytest
import torch

import fp8plan
from fp8plan.plan.recompute import select_retained_blocks
from fp8plan.runtime.recompute import meter
from tests.recompute.support import (
    ALL_BLOCKS,
    BLOCK_COUNT,
    BlockStack,
    call_block,
    compile_stack,
    run_checkpointed_block,
    run_step,
)
from tests.support import assert_gradients_identical
from tests.tracked_memory import track_memory

pytestmark = pytest.mark.usefixtures("eager")

SHAPE = (4, 256)


def train_stack(steps, run_block=run_checkpointed_block, capacity_bytes=2**40, **settings):
    """Run one step for each list of shapes in `steps`. Return the model, the peak, and the summaries of each step."""
    with track_memory(capacity_bytes) as tracking_meter:
        model = compile_stack(BlockStack(run_block), **settings)
        optimizer = torch.optim.AdamW(model.parameters())
        summaries = [run_step(model, optimizer, *shapes) for shapes in steps]
    return model, tracking_meter.peak_bytes, summaries


def test_select_retained_blocks_takes_fewest_bytes_per_flop_then_the_last_blocks():
    bytes_by_block = {0: 100, 1: 100, 2: 100, 3: 100, 4: 40}
    flops_by_block = {0: 900, 1: 100, 2: 100, 3: 100, 4: 10}
    assert select_retained_blocks(bytes_by_block, flops_by_block, 250) == {0, 3, 4}


@pytest.mark.parametrize("headroom", [1.0, 2.5])
def test_recompute_auto_fits_wherever_the_script_fits(headroom):
    steps = [[SHAPE]] * 3
    script_model, script_peak, _ = train_stack(steps, recompute="script")
    model, peak, summaries = train_stack(steps, capacity_bytes=int(headroom * script_peak))
    assert peak <= headroom * script_peak
    assert summaries[0][0].recomputed_blocks == ALL_BLOCKS
    assert bool(summaries[-1][0].retained_blocks) == (headroom > 2)
    assert_gradients_identical(model.state_dict(), script_model.state_dict())


def test_memory_limit_recomputes_blocks_that_the_script_does_not_checkpoint():
    steps = [[SHAPE]] * 3
    unlimited_model, unlimited_peak, unlimited_summaries = train_stack(steps, call_block)
    limit = int(0.9 * unlimited_peak)
    model, peak, summaries = train_stack(steps, call_block, memory_limit=limit)
    assert unlimited_summaries[-1] == [None]
    assert peak <= limit
    assert 0 < len(summaries[-1][0].recomputed_blocks) < BLOCK_COUNT
    assert fp8plan.verify(model).recompute == summaries[-1][0]
    assert_gradients_identical(model.state_dict(), unlimited_model.state_dict())


def test_verify_reports_a_peak_above_memory_limit():
    model, _, _ = train_stack([[(16, 256)]], memory_limit="1MiB")
    with pytest.raises(fp8plan.Fp8PlanError, match="`memory_limit` is 1,048,576"):
        fp8plan.verify(model)


def test_recompute_auto_leaves_room_for_a_second_forward():
    steps = [[SHAPE, SHAPE]] * 4
    _, script_peak, _ = train_stack(steps, recompute="script")
    _, peak, summaries = train_stack(steps, capacity_bytes=int(2.5 * script_peak))
    assert peak <= 2.5 * script_peak
    assert 0 < sum(len(summary.retained_blocks) for summary in summaries[-1]) < 2 * BLOCK_COUNT


def test_recompute_auto_evicts_retained_blocks_for_an_unforeseen_second_forward():
    steps = [*[[SHAPE]] * 2, [SHAPE, (12, 256)]]
    script_model, script_peak, _ = train_stack(steps, recompute="script")
    model, peak, summaries = train_stack(steps, capacity_bytes=script_peak)
    assert summaries[-1][0].retained_blocks
    assert peak <= script_peak
    assert_gradients_identical(model.state_dict(), script_model.state_dict())


def test_recompute_auto_yields_to_other_users_of_the_device():
    with track_memory(2**25) as tracking_meter:
        model = compile_stack(BlockStack())
        optimizer = torch.optim.AdamW(model.parameters())

        def count_retained_blocks():
            return len(run_step(model, optimizer, SHAPE)[0].retained_blocks)

        assert [count_retained_blocks(), count_retained_blocks()] == [0, BLOCK_COUNT]
        tracking_meter.capacity_bytes = 2**20  # another process
        assert count_retained_blocks() == 0
        tracking_meter.capacity_bytes = 2**25
        assert count_retained_blocks() == BLOCK_COUNT
        reference_weights = torch.empty(2**25 - 2**20, dtype=torch.uint8)
        assert count_retained_blocks() == 0
        assert tracking_meter.peak_bytes - reference_weights.nbytes <= 2**20


@pytest.mark.parametrize("step_count", [20, pytest.param(1000, marks=pytest.mark.full)])
def test_memory_limit_holds_with_changing_lengths_and_rare_large_batches(device, step_count):
    width, row_count = (16, 4) if device == "cpu" else (256, 64)
    generator = random.Random(0)
    shapes = [(row_count, generator.randint(48, 256)) for _ in range(step_count)]
    large_shape = (4 * row_count, 256)
    for fraction in (0.4, 0.6, 0.9):
        shapes[int(fraction * step_count)] = large_shape

    def train_model(shapes, **settings):
        """Return the peak, and how many steps kept each number of blocks."""
        gc.collect()
        if device == "cuda":
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()
        with track_memory() if device == "cpu" else nullcontext():
            model = compile_stack(BlockStack(call_block, width=width).to(device), **settings)
            if settings["recompute"] == "script":
                model.run_block = run_checkpointed_block
            optimizer = torch.optim.SGD(model.parameters(), momentum=0.9)
            retained_counts = Counter(len(run_step(model, optimizer, shape)[0].retained_blocks) for shape in shapes)
            return meter.create_meter(torch.device(device)).read_usage().peak_bytes, retained_counts

    script_peak, _ = train_model([shapes[0], large_shape], recompute="script")
    limit = int(1.02 * script_peak)  # the GPU's allocator rounds sizes by what it has cached
    peak, retained_counts = train_model(shapes, recompute="auto", memory_limit=limit)
    assert peak <= limit
    assert retained_counts[0] >= 3
    assert retained_counts[BLOCK_COUNT] > step_count / 2
