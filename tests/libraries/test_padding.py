"""`padding: skip` engages through the trainers of transformers and TRL, and keeps their results."""

import os
import subprocess
import sys
from pathlib import Path
from textwrap import dedent

import pytest
import torch
import transformers
from accelerate.state import AcceleratorState

import fp8plan
from fp8plan.runtime.modules.padding.state import get_padding_state
from tests.libraries import trl_trainers
from tests.models.padding import build_decoder, make_masked_batch
from tests.support import build_llama

pytestmark = pytest.mark.usefixtures("eager")
LENGTHS = (60, 9, 21, 14)
SETTINGS = {"max_steps": 3}


@pytest.fixture(autouse=True)
def _reset_accelerate():
    yield
    AcceleratorState._reset_state(reset_partial_state=True)


def create_hf_trainer(model, output_directory, trainer_class=transformers.Trainer):
    batch = make_masked_batch(LENGTHS)
    rows = [{name: values[index] for name, values in batch.items()} for index in range(len(LENGTHS))]
    arguments = transformers.TrainingArguments(output_directory, **trl_trainers.SETTINGS | SETTINGS)
    return trainer_class(model, arguments, train_dataset=rows)


def create_sft_trainer(model, output_directory):
    rows = [{"text": trl_trainers.make_text(length, length)} for length in LENGTHS]
    return trl_trainers.create_trainer("SFT", model, output_directory, rows, SETTINGS)


def create_dpo_trainer(model, output_directory):
    rows = [
        {"prompt": trl_trainers.make_text(length)}
        | {"chosen": trl_trainers.make_text(100, length), "rejected": trl_trainers.make_text(170, length // 2)}
        for length in LENGTHS
    ]
    settings = SETTINGS | {"learning_rate": 1e-4}
    return trl_trainers.create_trainer("DPO", model, output_directory, rows, settings, ref_model=build_llama())


@pytest.mark.parametrize(
    ("create_trainer", "build_model"),
    [
        (create_hf_trainer, build_llama),
        (create_sft_trainer, build_llama),
        pytest.param(create_dpo_trainer, build_llama, marks=pytest.mark.full),
        pytest.param(
            create_sft_trainer,
            lambda: build_decoder("MixtralForCausalLM", num_local_experts=2, output_router_logits=True),
            marks=pytest.mark.full,
        ),
    ],
    ids=["trainer", "sft", "dpo", "sft-experts"],
)
def test_padding_skip_engages_through_trainer(tmp_path, create_trainer, build_model):
    logs = {}
    skipped_counts = {}
    for padding in ("skip", "compute"):
        model = fp8plan.compile(build_model(), {"extends": "bf16", "padding": padding})
        entries = trl_trainers.train_and_get_logs(create_trainer(model, tmp_path))
        logs[padding] = torch.tensor([[float(entry["loss"]), float(entry["grad_norm"])] for entry in entries])
        state = get_padding_state(model._fp8plan.runtime)
        skipped_counts[padding] = state.skipped_token_count if state else 0
    assert skipped_counts["skip"] >= 2 * 128
    assert skipped_counts["compute"] == 0
    torch.testing.assert_close(logs["skip"], logs["compute"], rtol=0.01, atol=0)


@pytest.mark.parametrize("reads_logits", [False, True])
def test_padding_skip_probes_under_trainer_only_if_it_reads_the_outputs(tmp_path, reads_logits):
    class ZLossTrainer(transformers.Trainer):
        def compute_loss(self, model, inputs, **kwargs):
            loss, outputs = super().compute_loss(model, inputs, return_outputs=True, **kwargs)
            return loss + outputs.logits.logsumexp(-1).square().mean()

    model = fp8plan.compile(build_llama(), "bf16")
    create_hf_trainer(model, tmp_path, ZLossTrainer if reads_logits else transformers.Trainer).train()
    assert get_padding_state(model._fp8plan.runtime).skipped_token_count == (0 if reads_logits else 3 * (240 - 112))


@pytest.mark.full
def test_padding_skip_engages_through_run_command(tmp_path):
    (tmp_path / "train.py").write_text(
        dedent("""
        import torch
        from tests.models.padding import make_masked_batch, run_step
        from tests.support import build_llama

        model = build_llama()
        optimizer = torch.optim.AdamW(model.parameters())
        for step in range(3):
            print(run_step(model, make_masked_batch()).flops)
            optimizer.step()
        """)
    )
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2]), "TORCHDYNAMO_DISABLE": "1"}
    command = [sys.executable, "-m", "fp8plan", "run", "--policy", "bf16", "train.py"]
    process = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path, env=environment, timeout=600)
    assert process.returncode == 0, process.stderr
    first_flops, _, last_flops = map(int, process.stdout.split())
    assert last_flops < 0.7 * first_flops
