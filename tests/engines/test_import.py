"""LoRA on the weights of a quantized checkpoint, on several ranks."""

from unittest import mock

import pytest
import torch
import transformers
from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer

import fp8plan
from tests.engines.trainers import TRAINERS
from tests.runtime.test_import import SIZES, add_lora, load_model
from tests.support import build_llama, make_fp8_policy

pytestmark = [pytest.mark.full, pytest.mark.filterwarnings("ignore:the checkpoint has no tokenizer")]


@torch.compiler.set_stance("force_eager")
def train_on_quantized_base(directory, engine, is_4bit):
    """Return the losses, and the number of weights that keep their checkpoint's bytes."""
    options = {}
    if is_4bit:
        options = {"quantization_config": transformers.BitsAndBytesConfig(load_in_4bit=True), "device_map": "cpu"}
    with mock.patch.object(FineGrainedFP8HfQuantizer, "validate_environment"):  # on a CPU, it selects dequantizing
        model = load_model(directory, **options)
    model = fp8plan.compile(add_lora(model).train(), make_fp8_policy())
    trainer = TRAINERS[engine](model, "cpu")
    losses = [step.loss for step in trainer.run_steps(2)]
    assert fp8plan.verify(model).fp8_matmuls == 14
    return losses, sum(tensor.imported_bytes is not None for tensor in fp8plan.plan_of(model).tensors)


@pytest.mark.parametrize(
    ("engine", "is_4bit", "expected_count"),
    [("ddp", True, 14), ("ddp", False, 14), ("fsdp2", False, 0), ("zero3", False, 0)],
)
def test_engine_trains_lora_on_a_quantized_base(run_on_ranks, tmp_path, engine, is_4bit, expected_count):
    directory = tmp_path / "base"
    if is_4bit:
        pytest.importorskip("bitsandbytes")
        build_llama(**SIZES).bfloat16().save_pretrained(directory)
    else:
        fp8plan.export_checkpoint(build_llama(**SIZES), directory, format="block")
    results = run_on_ranks(2, train_on_quantized_base, directory=directory, engine=engine, is_4bit=is_4bit)
    expected_losses, _ = train_on_quantized_base(directory, "single", is_4bit)
    assert [count for _, count in results] == [expected_count] * 2
    assert torch.tensor([losses for losses, _ in results]).mean(0).tolist() == pytest.approx(expected_losses, rel=0.002)
