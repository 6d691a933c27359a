"""Downloads SmolLM2-135M."""

import pydoc_data.topics
import subprocess
import sys

import pytest
import torch
import transformers
from safetensors.torch import load_file
from torch.nn import functional

import fp8plan
from tests.support import make_fp8_policy

MODEL_ID = "HuggingFaceTB/SmolLM2-135M"
EVALUATION_SCRIPT = """
import sys, torch, transformers

# The weights and the activations are still rounded to FP8. A CPU without bf16 units would take minutes in bf16.
model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1], dtype=torch.float32)
assert len(transformers.AutoTokenizer.from_pretrained(sys.argv[1])) == model.config.vocab_size
token_ids = torch.load(sys.argv[2])
with torch.no_grad():
    loss = model(token_ids, labels=token_ids).loss.item()
assert "fp8plan" not in sys.modules
print(loss)
"""


@pytest.mark.full
def test_export_checkpoint_preserves_the_loss_of_smollm2(tmp_path, eager):
    pytest.importorskip("compressed_tensors")
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL_ID)
    topics = ("assignment", "class", "exceptions", "import", "naming", "objects", "try", "while")
    texts = [" ".join(pydoc_data.topics.topics[topic].split()) for topic in topics]
    token_ids = torch.tensor([tokenizer(text).input_ids[:64] for text in texts])
    training_ids, evaluation_ids = token_ids[:1, :8], token_ids[1:].clone()
    model = fp8plan.compile(transformers.AutoModelForCausalLM.from_pretrained(MODEL_ID), make_fp8_policy()).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)
    model(training_ids, labels=training_ids).loss.backward()
    optimizer.step()
    assert fp8plan.verify(model).fp8_matmuls == 210
    # A training call runs in FP8. With `labels`, it would also compute the head's gradients, which is slow on a CPU.
    logits = model(evaluation_ids).logits.detach().float()
    expected_loss = functional.cross_entropy(logits[:, :-1].flatten(0, 1), evaluation_ids[:, 1:].flatten()).item()

    fp8plan.export_checkpoint(model, tmp_path / "out")

    stored = load_file(tmp_path / "out/model.safetensors")
    assert [tensor.itemsize for key, tensor in stored.items() if key.endswith("_proj.weight")] == [1] * 210
    torch.save(evaluation_ids, tmp_path / "token_ids.pt")
    command = [sys.executable, "-c", EVALUATION_SCRIPT, tmp_path / "out", tmp_path / "token_ids.pt"]
    actual_loss = float(subprocess.check_output(command, text=True).splitlines()[-1])
    print(f"FP8 forward {expected_loss:.4f}, exported {actual_loss:.4f}")
    assert actual_loss == pytest.approx(expected_loss, rel=0.005)
