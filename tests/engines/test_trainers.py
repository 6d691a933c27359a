"""Hugging Face's `Trainer`, TRL's `SFTTrainer` and Accelerate's launcher, under each engine."""

import subprocess
import sys
from functools import cache

import pytest
import torch
import transformers
from torch import distributed

import fp8plan
from tests.engines.huggingface import (
    SILENT_ARGUMENTS,
    configure_accelerate,
    create_engine_arguments,
    create_examples,
    create_hf_trainer,
    create_sft_trainer,
    run_trainer,
)
from tests.engines.scenarios import mark_full
from tests.support import build_llama, make_fp8_policy

WRAPPER_NAMES = {
    "ddp": "DistributedDataParallel",
    "fsdp1": "FullyShardedDataParallel",
    "fsdp2": "FSDPLlamaForCausalLM",
    "zero2": "DeepSpeedEngine",
    "zero3": "DeepSpeedEngine",
}


@pytest.fixture(scope="module")
def get_reference_losses(run_on_ranks, tmp_path_factory):
    """`get_reference_losses(device)` returns the losses of `Trainer` under DDP without fp8plan."""

    @cache
    def train_reference(device):
        directory = tmp_path_factory.mktemp("reference")
        return run_on_ranks(2, run_trainer, engine="ddp", output_directory=directory, device=device, preset=None)[0]

    return lambda device: train_reference(device).losses


@pytest.mark.parametrize("engine", ["fsdp2", *map(mark_full, ("ddp", "fsdp1", "zero2", "zero3"))])
def test_trainer_trains_evaluates_saves_and_resumes(run_on_ranks, get_reference_losses, tmp_path, device, engine):
    if engine == "fsdp1" and device == "cpu":
        pytest.skip("FSDP1 cannot offload a state dict to the CPU while it runs on the CPU")
    expected_losses = get_reference_losses(device)
    options = {"engine": engine, "device": device}
    result, second_rank = run_on_ranks(2, run_trainer, output_directory=tmp_path, **options)
    assert result.wrapper_name == WRAPPER_NAMES[engine]
    assert result.world_size == 2
    assert result.plan.engine == engine
    assert result.plan.gpus == 2
    assert result.verify_result.fp8_matmuls == 15
    assert result.verify_result.bytes_sent["reduce"] > 0
    planned_bytes_without_grads = result.plan.memory.state_bytes - result.plan.memory.by_role["grad"]
    assert result.verify_result.state_bytes == pytest.approx(planned_bytes_without_grads, rel=0.1)
    assert result.losses == pytest.approx(expected_losses, rel=0.01)
    assert result.metrics["eval_accuracy"] > 0.2
    assert result.metrics["eval_accuracy"] == second_rank.metrics["eval_accuracy"]
    if engine != "fsdp1":
        assert torch.equal(result.generated_ids, second_rank.generated_ids)

    saved_model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "final", dtype=torch.float32)
    assert type(saved_model) is transformers.LlamaForCausalLM
    saved_model_loss = saved_model(**transformers.default_data_collator(create_examples())).loss
    assert saved_model_loss.item() == pytest.approx(result.metrics["eval_loss"], rel=0.01)

    checkpoint_path = str(tmp_path / "checkpoint-3")
    resumed, _ = run_on_ranks(
        2, run_trainer, output_directory=tmp_path / "resumed", resume_from=checkpoint_path, **options
    )
    assert resumed.metrics["eval_loss"] == result.metrics["eval_loss"]


@pytest.mark.full
@pytest.mark.parametrize("engine", ["ddp", "fsdp2", "zero3"])
def test_sft_trainer_runs_plan_through_backbone_calls(run_on_ranks, tmp_path, engine):
    """`SFTTrainer` calls only the backbone, and its loss is redirected to the head."""
    result, _ = run_on_ranks(
        2, run_trainer, engine=engine, output_directory=tmp_path, create_trainer=create_sft_trainer
    )
    assert result.wrapper_name == WRAPPER_NAMES[engine]
    assert result.world_size == 2
    assert result.plan.engine == engine
    assert result.plan.collectives[-1].role == "reduce"
    assert result.verify_result.fp8_matmuls == 15
    assert result.verify_result.bytes_sent["reduce"] > 0
    assert result.metrics["eval_loss"] < 4.5


@torch.compiler.set_stance("force_eager")
def train_with_fsdp2_loading(output_directory, has_lora, is_ram_efficient, device):
    """Train under FSDP2. With `is_ram_efficient`, only rank 0 has the weights until the model is sharded."""
    import peft

    model = build_llama(use_cache=False)
    if has_lora:
        model = peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear"))
    if is_ram_efficient and distributed.get_rank() != 0:
        for parameter in model.parameters():
            parameter.data.zero_()
    fp8plan.compile(model, make_fp8_policy("o3"))
    arguments = {"output_dir": output_directory, "max_steps": 2, "bf16": True, "use_cpu": device == "cpu"}
    arguments |= create_engine_arguments("fsdp2") | SILENT_ARGUMENTS
    arguments["fsdp_config"]["cpu_ram_efficient_loading"] = is_ram_efficient
    with configure_accelerate("fsdp2", device):
        trainer = create_hf_trainer(model, arguments)
        loss = trainer.train().training_loss
        plan = fp8plan.plan_of(model)
        assert plan.engine == "fsdp2"
        assert plan.gpus == 2
        return {
            "loss": loss,
            "verify_result": fp8plan.verify(model),
            "masters": fp8plan.master_state_dict(model, trainer.optimizer.optimizer),
        }


@pytest.mark.full
@pytest.mark.parametrize("has_lora", [False, True])
def test_cpu_ram_efficient_loading_fills_every_shard(run_on_ranks, tmp_path, device, has_lora):
    options = {"output_directory": tmp_path, "has_lora": has_lora, "device": device}
    _, expected = run_on_ranks(2, train_with_fsdp2_loading, is_ram_efficient=False, **options)
    _, actual = run_on_ranks(2, train_with_fsdp2_loading, is_ram_efficient=True, **options)
    assert actual["loss"] == expected["loss"]
    assert actual["verify_result"].fp8_matmuls == 15
    assert actual["verify_result"].state_bytes == expected["verify_result"].state_bytes
    torch.testing.assert_close(actual["masters"], expected["masters"], rtol=0, atol=0)


@pytest.mark.gpu
@pytest.mark.parametrize("engine", ["fsdp2", "zero3"])
def test_accelerate_fp8_mode_does_not_convert_compiled_model(run_on_ranks, tmp_path, engine):
    pytest.importorskip("torchao")
    result, _ = run_on_ranks(
        2, run_trainer, engine=engine, output_directory=tmp_path, device="cuda", mixed_precision="fp8"
    )
    assert result.wrapper_name == WRAPPER_NAMES[engine]
    assert result.plan.engine == engine
    assert result.verify_result.fp8_matmuls == 15


TRAINING_SCRIPT = """
import sys

import accelerate
import torch

import fp8plan
from tests.support import build_llama, make_batch, make_fp8_policy

accelerator = accelerate.Accelerator()
model = build_llama()
if sys.argv[1:] == ["--compile", "-h"]:
    fp8plan.compile(model, make_fp8_policy())
model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters()))
with torch.compiler.set_stance("force_eager"):
    accelerator.backward(model(**make_batch()).loss)
optimizer.step()
print(accelerator.mixed_precision, fp8plan.verify(model))
"""


@pytest.fixture
def script_path(request, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(request.config.rootpath), prepend=":")
    path = tmp_path / "train.py"
    path.write_text(TRAINING_SCRIPT)
    return path


def run_launcher(*arguments):
    command = [sys.executable, "-m", "fp8plan", "launch", "--cpu", *arguments]
    return subprocess.run(command, capture_output=True, text=True)


@pytest.mark.full
def test_launch_accepts_accelerate_flags_and_forwards_script_arguments(script_path):
    process = run_launcher("--mixed_precision", "fp8", script_path, "--compile", "-h")
    assert process.returncode == 0, process.stderr
    assert "bf16 as planned: 14 matmuls" in process.stdout


@pytest.mark.full
def test_launch_with_fp8_config_rejects_uncompiled_model(script_path, tmp_path):
    config_path = tmp_path / "config.yaml"
    config_path.write_text("compute_environment: LOCAL_MACHINE\ndistributed_type: 'NO'\nmixed_precision: fp8")
    process = run_launcher("--config_file", config_path, script_path)
    assert process.returncode != 0
    assert "no model is compiled" in process.stderr
