"""The monitor under the engines that shard weights."""

import pytest
import torch
from torch import distributed

import fp8plan
from tests.engines.scenarios import create_trainer, mark_full
from tests.engines.trainers import get_blocks_embedding_and_head
from tests.support import make_batch


def train_with_monitor(engine, eager=True, **options):
    """Return the reports of three steps of two micro-batches each, and the losses."""
    reports = []
    with torch.compiler.set_stance("force_eager" if eager else "default"):
        trainer = create_trainer(engine, **options)
        fp8plan.monitor(trainer.wrapped_model, every=2, report=reports.append)
        losses = [step.loss for step in trainer.run_steps(3)]
    assert fp8plan.verify(trainer.model).fp8_matmuls == 15
    return reports, losses


@pytest.fixture(scope="module")
def single_process_result():
    return train_with_monitor("single")


@pytest.mark.parametrize(
    ("engine", "options"),
    [
        ("fsdp2", {"get_units": get_blocks_embedding_and_head}),
        mark_full("fsdp2", {"eager": False, "checkpointing": False}),
        mark_full("fsdp1", {}),
        mark_full("zero1", {}),
        mark_full("zero2", {}),
        mark_full("zero3", {}),
        mark_full("sp", {}),
    ],
)
def test_monitor_measures_sharded_model_like_one_process(run_on_ranks, single_process_result, engine, options):
    expected_reports, expected_losses = single_process_result
    reports_by_rank, losses = zip(*run_on_ranks(2, train_with_monitor, engine=engine, **options), strict=True)
    assert torch.tensor(losses).mean(0).tolist() == pytest.approx(expected_losses, rel=0.01)
    for reports in reports_by_rank:
        assert [(report.step, report.non_finite) for report in reports] == [(1, None), (3, None)]
        for report, expected_report in zip(reports, expected_reports, strict=True):
            expected_snr = {layer.name: layer.snr_db for layer in expected_report.layers}
            # A weight that was all-gathered in FP8 has no error against itself, which raises the ratio by about 3 dB.
            for layer in report.layers:
                assert -3 < layer.snr_db - expected_snr.pop(layer.name) < 6, layer.name
            assert expected_snr == {}


def inject_nan_on_last_rank(engine, direction):
    """Return the reports of the step after a measured one, in which only the last rank produces a NaN."""
    reports = []
    with torch.compiler.set_stance("force_eager"):
        trainer = create_trainer(engine, checkpointing=False)
        fp8plan.monitor(trainer.model, report=reports.append)
        trainer.run_step(0)

        def corrupt_output(module, args, output):
            if direction == "forward":
                return output * torch.nan
            output.register_hook(lambda grad: grad * torch.nan)
            return output

        if distributed.get_rank() == 1:
            trainer.model.model.layers[1].mlp.register_forward_hook(corrupt_output)
        trainer.run_backward(trainer.compute_loss(make_batch()["input_ids"]))
    return [(report.step, report.non_finite) for report in reports[1:]]


@pytest.mark.parametrize("engine", ["fsdp2", mark_full("zero3")])
@pytest.mark.parametrize(
    ("direction", "location"),
    [("forward", "the result of model.layers.1"), ("backward", "the gradient that reaches model.layers.0")],
)
def test_monitor_locates_nan_on_the_rank_that_produced_it(run_on_ranks, engine, direction, location):
    assert run_on_ranks(2, inject_nan_on_last_rank, engine=engine, direction=direction) == [[], [(2, location)]]
