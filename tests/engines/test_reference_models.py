"""TRL's DPO and distillation on two ranks, where each engine wraps the reference model or the teacher too."""

import os
from contextlib import contextmanager

import pytest
import torch
import transformers
from torch import distributed

import fp8plan
from tests.engines.huggingface import configure_accelerate, create_engine_arguments
from tests.support import build_llama, make_fp8_policy


@contextmanager
def configure_engine(engine):
    with configure_accelerate(engine, "cpu"):
        os.environ["ACCELERATE_MIXED_PRECISION"] = "bf16"
        if engine.startswith("zero"):
            import deepspeed

            deepspeed.init_distributed("gloo")  # on a GPU, Accelerate does this before TRL loads a second model
        yield


@torch.compiler.set_stance("force_eager")
def train_dpo(engine, directory):
    """Return the logs of DPO with a synchronized reference, and the FP8 matmul count of the policy model."""
    from tests.libraries.trl_trainers import PREFERENCES, create_trainer, train_and_get_logs

    model = fp8plan.compile(transformers.AutoModelForCausalLM.from_pretrained(directory), make_fp8_policy("o3"))
    settings = {"per_device_train_batch_size": 2, "sync_ref_model": True, "ref_model_sync_steps": 2, "bf16": True}
    settings["max_steps"] = 3
    with configure_engine(engine):
        trainer = create_trainer("DPO", model, directory, PREFERENCES, settings | create_engine_arguments(engine))
        logs = train_and_get_logs(trainer)
        assert trainer.accelerator.num_processes == 2
        assert fp8plan.plan_of(model).engine == engine
        distributed.barrier()
        return logs, fp8plan.verify(model).fp8_matmuls


@pytest.mark.full
@pytest.mark.parametrize("engine", ["ddp", "fsdp1", "fsdp2", "zero2", "zero3"])
def test_dpo_trainer_starts_at_zero_margin_under_each_engine(run_on_ranks, tmp_path, engine):
    build_llama(initializer_range=0.1).save_pretrained(tmp_path)
    (logs, fp8_matmul_count), _ = run_on_ranks(2, train_dpo, engine=engine, directory=tmp_path)
    assert logs[0]["rewards/chosen"] == logs[0]["rewards/rejected"] == 0
    assert logs[1]["loss"] < 0.6
    assert 0 < logs[2]["rewards/margins"] < 10  # a reference with unscaled FP8 data would give hundreds
    assert fp8_matmul_count == 15


@torch.compiler.set_stance("force_eager")
def train_with_trl(engine, name, directory, is_compiled):
    """Return the logs of DPO with LoRA or of distillation."""
    import peft

    from tests.libraries.trl_trainers import PREFERENCES, create_trainer, train_and_get_logs

    model = build_llama(initializer_range=0.1)
    if is_compiled:
        fp8plan.compile(model, make_fp8_policy("o3"))
    settings = {"per_device_train_batch_size": 2, "bf16": True, "max_steps": 2, **create_engine_arguments(engine)}
    if name == "DPO":
        rows, options = PREFERENCES, {"peft_config": peft.LoraConfig(target_modules="all-linear", lora_alpha=128)}
    else:
        rows = [{"prompt": row["prompt"]} for row in PREFERENCES]
        options = {"teacher_model": build_llama(initializer_range=0.15, hidden_size=48)}
        settings |= {"max_completion_length": 1}
    with configure_engine(engine):
        trainer = create_trainer(name, model, directory, rows, settings, **options)
        logs = train_and_get_logs(trainer)
        assert trainer.accelerator.num_processes == 2
        if is_compiled:
            assert fp8plan.plan_of(model).engine == engine
            assert fp8plan.verify(model).fp8_matmuls == 15
        distributed.barrier()
        return logs


@pytest.mark.full
@pytest.mark.parametrize("engine", ["fsdp2", "zero3"])
def test_dpo_trainer_with_lora_starts_at_zero_margin_on_sharded_fp8_head(run_on_ranks, tmp_path, engine):
    logs, _ = run_on_ranks(2, train_with_trl, engine=engine, name="DPO", directory=tmp_path, is_compiled=True)
    assert logs[0]["rewards/chosen"] == logs[0]["rewards/rejected"] == 0
    assert logs[1]["loss"] < 0.6


@pytest.mark.full
@pytest.mark.parametrize("engine", ["fsdp2", "zero3"])
def test_distillation_trainer_follows_uncompiled_model_on_sharded_fp8_head(run_on_ranks, tmp_path, engine):
    options = {"engine": engine, "name": "Distillation", "directory": tmp_path}
    (log, _), _ = run_on_ranks(2, train_with_trl, is_compiled=True, **options)
    (expected_log, _), _ = run_on_ranks(2, train_with_trl, is_compiled=False, **options)
    for name in ("loss", "entropy", "grad_norm"):
        assert log[name] == pytest.approx(expected_log[name], rel=0.1), name
