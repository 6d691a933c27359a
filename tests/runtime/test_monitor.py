"""The monitor's count of optimizer steps, and its logging under `Trainer`."""

import gc
import weakref

import pytest
import torch
import transformers

import fp8plan
from tests.support import ResidualNet, build_llama, make_batch, make_fp8_policy

pytestmark = pytest.mark.usefixtures("eager")


def compile_net():
    return fp8plan.compile(ResidualNet(), make_fp8_policy(), example_inputs=torch.ones(16, 32))


def test_monitor_counts_one_step_for_several_micro_batches_and_optimizers():
    model = compile_net()
    optimizers = [torch.optim.AdamW(model.blocks.parameters()), torch.optim.SGD(model.out.parameters())]
    unrelated_optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)])
    positions = []
    fp8plan.monitor(model, every=2, report=lambda report: positions.append((report.step, step, micro_batch)))
    for step in range(1, 6):  # noqa: B007 (the report reads it)
        for micro_batch in range(3):  # noqa: B007
            model(torch.randn(16, 32)).square().mean().backward()
            unrelated_optimizer.step()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    assert positions == [(1, 1, 0), (3, 3, 0), (5, 5, 0)]


def test_monitor_does_not_keep_its_model_alive():
    model = compile_net()
    fp8plan.monitor(model)
    model_ref = weakref.ref(model)
    del model
    gc.collect()
    assert model_ref() is None


def create_trainer(output_directory, **options):
    arguments = transformers.TrainingArguments(
        output_directory, per_device_train_batch_size=2, gradient_accumulation_steps=2, logging_steps=1, **options
    )
    examples = [{name: ids[0] for name, ids in make_batch(index).items()} for index in range(16)]
    trainer = transformers.Trainer(fp8plan.compile(build_llama(), make_fp8_policy()), arguments, train_dataset=examples)
    fp8plan.monitor(trainer, every=2)
    return trainer


@pytest.mark.full
def test_monitor_logs_under_trainer_step_numbers_after_resuming(tmp_path):
    create_trainer(tmp_path, max_steps=1, save_steps=1, report_to=[]).train()
    trainer = create_trainer(tmp_path, max_steps=4, save_strategy="no", report_to=[])
    trainer.train(resume_from_checkpoint=True)
    history = trainer.state.log_history
    assert [record["step"] for record in history if "fp8/loss_change" in record] == [1, 2, 3]
    assert [record["step"] for record in history if "loss" in record] == [1, 2, 3, 4]


def test_monitor_logs_to_tensorboard(tmp_path):
    event_accumulator = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    create_trainer(tmp_path, max_steps=3, save_strategy="no", report_to=["tensorboard"]).train()
    (event_path,) = tmp_path.rglob("events.out.*")
    events = event_accumulator.EventAccumulator(str(event_path)).Reload()
    scalars = events.Scalars("train/fp8/min_snr_db")
    assert [scalar.step for scalar in scalars] == [1, 3]
    assert all(20 < scalar.value < 40 for scalar in scalars)
    assert [scalar.step for scalar in events.Scalars("train/loss")] == [1, 2, 3]
