"""The peers' scripts in the fine-tuning benchmark compute what the plain script does."""

import pytest
import torch

from benchmarks.finetune.jobs import IGNORED_LABEL, JOBS, collate_rows
from benchmarks.finetune.run import FineTuningRun, parse_variant
from benchmarks.measure import DEVICE
from tests.support import assert_gradients_close, collect_gradients


def compute_gradients(model, compute_loss, batch):
    with torch.autocast(DEVICE, torch.bfloat16):
        compute_loss(model, {name: tensor.to(DEVICE) for name, tensor in batch.items()}).backward()
    return collect_gradients(model)


@pytest.mark.parametrize("stack", ["eager", "eager+tuned"])
def test_fine_tuning_run_gives_a_peer_the_gradients_of_the_padded_batch(stack):
    job = JOBS["sft-tiny"]
    run = FineTuningRun(job, parse_variant(stack))
    actual = compute_gradients(run.model, run.compute_loss, run.prepare_batch(0))
    padded_batch = collate_rows(job.create_rows(0, token_seed=1), "padded")
    plain_model = job.workload.build_model(DEVICE, torch.float32)
    expected = compute_gradients(plain_model, lambda model, batch: model(**batch).loss, padded_batch)
    assert_gradients_close(actual, expected, tolerance=0.03, total_tolerance=0.01)


def test_sft_job_has_the_documented_lengths_and_prompts():
    batch = collate_rows(JOBS["sft"].create_rows(0, token_seed=0), "padded")
    lengths = [2048, 1376, 1040, 816, 640, 496, 352, 208]
    assert batch["attention_mask"].sum(1).tolist() == lengths
    assert (batch["labels"] != IGNORED_LABEL).sum(1).tolist() == [length - int(0.4 * length) for length in lengths]
