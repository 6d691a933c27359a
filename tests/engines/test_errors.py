"""Whatever cannot run as planned raises an error on every rank."""

import re
from functools import partial
from unittest import mock

import pytest
import torch
from torch import distributed
from torch.distributed import fsdp
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.tensor import Shard

import fp8plan
from tests.engines.scenarios import FIRST_BLOCK_IN_BF16, MlpModel, create_trainer, get_error_message
from tests.engines.trainers import TRAINERS, import_deepspeed
from tests.support import build_llama, make_batch, make_fp8_policy


@torch.compiler.set_stance("force_eager")
def run_and_get_error(scenario, **arguments):
    return get_error_message(partial(scenario, **arguments))


def train_with_different_policies(engine):
    policy = FIRST_BLOCK_IN_BF16 if distributed.get_rank() == 0 else make_fp8_policy("o3")
    create_trainer(engine, policy).run_step(0)


@pytest.mark.parametrize("engine", ["ddp", "fsdp1", "fsdp2", "zero2", "zero3", "sp"])
def test_plan_mismatch_is_named_on_every_rank(run_on_ranks, engine):
    for message in run_on_ranks(2, run_and_get_error, scenario=train_with_different_policies, engine=engine):
        assert re.search(r"ranks 0 and 1 have different plans: .*layers\.0.* bf16 against fp8", message)


def compile_ddp_wrapper():
    fp8plan.compile(TRAINERS["ddp"](build_llama(), "cpu").wrapped_model)


def register_ddp_comm_hook():
    trainer = create_trainer("ddp")
    trainer.wrapped_model.register_comm_hook(None, allreduce_hook)
    trainer.run_step(0)


def wrap_untraced_model_in_fsdp1():
    TRAINERS["fsdp1"](fp8plan.compile(MlpModel(), make_fp8_policy()), "cpu")


def step_zero2_with_muon():
    def create_muon(param_groups, lr):
        return torch.optim.Muon(param_groups[0]["params"], lr)

    create_trainer("zero2", create_client_optimizer=create_muon, zero_allow_untested_optimizer=True).run_step(0)


def set_fsdp2_param_dtype_to_fp16():
    create_trainer("fsdp2", mp_policy=fsdp.MixedPrecisionPolicy(torch.float16)).run_step(0)


def shard_fsdp2_by_columns():
    create_trainer("fsdp2", shard_placement_fn=lambda parameter: Shard(parameter.ndim - 1)).run_step(0)


@pytest.mark.parametrize(
    ("scenario", "expected_text"),
    [
        (compile_ddp_wrapper, "Call fp8plan.compile first"),
        (register_ddp_comm_hook, "communication hook"),
        (wrap_untraced_model_in_fsdp1, "example_inputs"),
        pytest.param(step_zero2_with_muon, "Muon", marks=pytest.mark.full),
        (set_fsdp2_param_dtype_to_fp16, "param_dtype"),
        (shard_fsdp2_by_columns, "shard_placement_fn"),
    ],
)
def test_unsupported_usage_raises_on_every_rank(run_on_ranks, scenario, expected_text):
    for message in run_on_ranks(2, run_and_get_error, scenario=scenario):
        assert expected_text in message


def train_with_disabled_override(engine, target):
    """Disable `target`, as if a new release of `engine` no longer called the method that fp8plan overrides."""
    if engine == "fsdp2":
        replacement = mock.PropertyMock(return_value=False)
    else:
        import_deepspeed()
        replacement = mock.Mock()
    with mock.patch(f"fp8plan.runtime.distributed.{target}", replacement):
        trainer = create_trainer(engine)
        if engine == "zero2":
            trainer.run_step(0)
        else:  # these engines all-gather in the forward pass, which must raise already
            trainer.compute_loss(make_batch()["input_ids"])


@pytest.mark.parametrize(
    ("engine", "role", "target"),
    [
        ("fsdp2", "gather", "fsdp2.param.PlannedParam.is_gathered_in_fp8"),
        ("zero3", "gather", "deepspeed.zero3.Zero3Engine._patch_all_gather"),
        ("zero2", "gather", "deepspeed.fp8_replicas.Fp8Replicas.update_from_masters"),
        ("zero2", "reduce", "deepspeed.zero12_gradients.Zero12Gradients.replace_reduction"),
    ],
)
def test_missing_fp8_collective_fails_first_step(run_on_ranks, engine, role, target):
    messages = run_on_ranks(2, run_and_get_error, scenario=train_with_disabled_override, engine=engine, target=target)
    for message in messages:
        assert f"the plan sets `{role}: fp8`" in message


def verify_without_fsdp1_comm_hook():
    trainer = create_trainer("fsdp1")
    with torch.no_grad():
        trainer.compute_loss(make_batch()["input_ids"])  # installs the plan, and with it the hook
    trainer.wrapped_model._comm_hook = None
    trainer.run_step(0)
    fp8plan.verify(trainer.model)


def test_verify_names_gradient_sent_in_bf16(run_on_ranks):
    message, _ = run_on_ranks(2, run_and_get_error, scenario=verify_without_fsdp1_comm_hook)
    assert "lm_head.weight: its reduce is planned in FP8" in message
