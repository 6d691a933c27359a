"""Flattened and damaged optimizer checkpoints under the sharding engines."""

import copy
import functools

import pytest
import torch
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict

import fp8plan
from tests.engines.scenarios import create_trainer

pytestmark = pytest.mark.full


@torch.compiler.set_stance("force_eager")
def resume_from_flattened_state(engine):
    """Copy one trainer's state to another, and return the next two steps of each."""
    source, target = create_trainer(engine), create_trainer(engine)
    source.run_step(0)
    source.optimizer.zero_grad()
    options = StateDictOptions(flatten_optimizer_state_dict=True, full_state_dict=engine == "fsdp1")
    model_state, optimizer_state = get_state_dict(source.wrapped_model, source.optimizer, options=options)
    state_dicts = {"model_state_dict": model_state, "optim_state_dict": optimizer_state}
    set_state_dict(target.wrapped_model, target.optimizer, **state_dicts, options=options)
    return [[trainer.run_step(step) for step in (1, 2)] for trainer in (source, target)]


@pytest.mark.parametrize("engine", ["fsdp2", "fsdp1"])
def test_flattened_state_resumes_exactly(run_on_ranks, engine):
    for expected, actual in run_on_ranks(2, resume_from_flattened_state, engine=engine):
        assert actual == expected


@torch.compiler.set_stance("force_eager")
def load_zeroed_variance(engine):
    """Return the error from loading a checkpoint whose variances are zeroed, and the step counts after it."""
    trainer = create_trainer(engine)
    trainer.run_step(0)
    if engine == "zero2":
        zero_optimizer = trainer.wrapped_model.optimizer
        optimizer = zero_optimizer.optimizer
        checkpoint = copy.deepcopy(zero_optimizer.state_dict())
        states = checkpoint["base_optimizer_state"]["state"]
        load_checkpoint = functools.partial(zero_optimizer.load_state_dict, [checkpoint] * 2)
    else:
        optimizer = trainer.optimizer
        checkpoint = copy.deepcopy(optimizer.state_dict())
        states = checkpoint["state"]
        load_checkpoint = functools.partial(optimizer.load_state_dict, checkpoint)
    trainer.run_step(1)
    for state in states.values():
        for key in state.keys() & {"variance", "exp_avg_sq"}:
            state[key].zero_()
    with pytest.raises(fp8plan.Fp8PlanError) as error:
        load_checkpoint()
    return str(error.value), {int(state["step"]) for state in optimizer.state.values() if state}


@pytest.mark.parametrize(("engine", "key"), [("fsdp2", "variance"), ("fsdp1", "exp_avg_sq"), ("zero2", "exp_avg_sq")])
def test_load_rejects_zeroed_variance_on_every_rank(run_on_ranks, engine, key):
    for message, step_counts in run_on_ranks(2, load_zeroed_variance, engine=engine):
        assert f'.weight has a zeroed "{key}"' in message
        assert step_counts == {2}
