"""Checkpoints that are loaded on another number of ranks, or through full state dicts."""

import pytest
import torch
from torch.distributed.checkpoint import CheckpointException
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict

import fp8plan
from tests.engines.scenarios import (
    Checkpoint,
    compute_mean_losses,
    create_trainer,
    hash_tensors,
    run_training,
)
from tests.engines.trainers import get_full_tensor

STEP_COUNT = 4


@torch.compiler.set_stance("force_eager")
def save_or_load_state(engine, step_count, path, should_save):
    """Return the unsharded optimizer state and master weights at the checkpoint, and the loss of the next step."""
    trainer = create_trainer(engine)
    if should_save:
        trainer.run_steps(step_count)
        trainer.save_checkpoint(path)
    else:
        trainer.load_checkpoint(path)
    optimizer_state = {
        (index, key): get_full_tensor(value)
        for index, state in fp8plan.stock_state_dict(trainer.optimizer)["state"].items()
        for key, value in state.items()
    }
    master_weights = fp8plan.master_state_dict(trainer.model, trainer.optimizer)
    return {"optimizer": optimizer_state, "masters": master_weights, "loss": trainer.run_step(step_count).loss}


@pytest.mark.parametrize("step_count", [0, 3])
@pytest.mark.full
def test_fsdp2_checkpoint_of_two_ranks_loads_on_one_and_three(run_on_ranks, step_count, tmp_path):
    options = {"step_count": step_count, "path": str(tmp_path)}
    saved = run_on_ranks(2, save_or_load_state, engine="fsdp2", should_save=True, **options)
    expected_loss = sum(result["loss"] for result in saved) / len(saved)
    loaded_on_one = [save_or_load_state("single", should_save=False, **options)]
    loaded_on_three = run_on_ranks(3, save_or_load_state, engine="fsdp2", should_save=False, **options)
    for loaded in (loaded_on_one, loaded_on_three):
        torch.testing.assert_close(loaded[0]["optimizer"], saved[0]["optimizer"], rtol=0, atol=0)
        torch.testing.assert_close(loaded[0]["masters"], saved[0]["masters"], rtol=0, atol=0)
        assert sum(result["loss"] for result in loaded) / len(loaded) == pytest.approx(expected_loss, rel=0.005)


@pytest.mark.full
@pytest.mark.parametrize("engine", ["fsdp1", "ddp+zro"])
def test_consolidated_checkpoint_of_two_ranks_resumes_on_three(run_on_ranks, engine, tmp_path):
    options = {"engine": engine, "step_count": STEP_COUNT, "eager": True}
    checkpoint = Checkpoint(str(tmp_path / "checkpoint"), step=2)
    expected_losses = compute_mean_losses(run_on_ranks(2, run_training, save=checkpoint, **options))
    actual_losses = compute_mean_losses(run_on_ranks(3, run_training, load=checkpoint, **options))
    assert actual_losses == pytest.approx(expected_losses[checkpoint.step :], rel=0.002)


@torch.compiler.set_stance("force_eager")
def copy_full_state_dicts():
    """Copy one trainer's state to another. Return the next step and the hash of the weights after it, for both."""
    source = create_trainer("fsdp2")
    target = create_trainer("fsdp2")
    # As under Accelerate, the optimizer loads a state dict with other parameters before it gets the sharded ones.
    optimizer = torch.optim.AdamW([torch.zeros(1)])
    optimizer.load_state_dict(optimizer.state_dict())
    optimizer.param_groups = target.optimizer.param_groups
    target.optimizer = optimizer

    source.run_step(0)
    options = StateDictOptions(full_state_dict=True)
    model_state, optimizer_state = get_state_dict(source.model, source.optimizer, options=options)
    set_state_dict(
        target.model, target.optimizer, model_state_dict=model_state, optim_state_dict=optimizer_state, options=options
    )
    return [(trainer.run_step(1), hash_tensors(trainer.gather_weights().values())) for trainer in (source, target)]


@pytest.mark.full
def test_fsdp2_resumes_exactly_from_full_state_dicts(run_on_ranks):
    expected, actual = run_on_ranks(2, copy_full_state_dicts)[0]
    assert actual == expected


def create_tensor_parallel_options(intermediate_size):
    model_config = {"hidden_size": 256, "intermediate_size": intermediate_size}
    return {"step_count": STEP_COUNT, "eager": True, "model_config": model_config}


@pytest.mark.full
def test_tensor_parallel_checkpoint_with_aligned_shards_loads_in_single_process(run_on_ranks, tmp_path):
    options = create_tensor_parallel_options(intermediate_size=512)
    checkpoint = Checkpoint(str(tmp_path), step=2)
    expected = run_on_ranks(2, run_training, engine="tp", save=checkpoint, **options)[0]
    actual = run_training("single", load=checkpoint, **options)
    assert actual.losses == pytest.approx(expected.losses[checkpoint.step :], rel=0.005)


@pytest.mark.full
def test_tensor_parallel_checkpoint_with_unaligned_shards_is_rejected_in_single_process(run_on_ranks, tmp_path):
    options = create_tensor_parallel_options(intermediate_size=192)
    checkpoint = Checkpoint(str(tmp_path), step=2)
    run_on_ranks(2, run_training, engine="tp", save=checkpoint, **options)
    with pytest.raises(CheckpointException, match="Size mismatch"):
        run_training("single", load=checkpoint, **options)
