import pytest
import torch

from fp8plan.trace.huggingface import build_pretrained_model
from tests.support import build_llama


@pytest.mark.parametrize(
    ("architectures", "expected_class_name"),
    [
        (None, "LlamaForCausalLM"),
        (["LlamaModel"], "LlamaModel"),
        (["LlamaForSequenceClassification"], "LlamaForSequenceClassification"),  # needs the private `_from_config`
    ],
)
def test_build_pretrained_model_uses_class_from_config(tmp_path, architectures, expected_class_name):
    config = build_llama().config
    config.architectures = architectures
    config.save_pretrained(tmp_path)
    model = build_pretrained_model(str(tmp_path), dtype=torch.bfloat16)
    assert type(model).__name__ == expected_class_name
    assert model.dtype == torch.bfloat16


def test_build_pretrained_model_ignores_remote_code_of_known_model_type(tmp_path, monkeypatch):
    monkeypatch.setattr("builtins.input", lambda *_: "y")
    (tmp_path / "remote.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    config = build_llama().config
    config.auto_map = {"AutoModelForCausalLM": "remote.Model"}
    config.save_pretrained(tmp_path)
    assert type(build_pretrained_model(str(tmp_path))).__name__ == "LlamaForCausalLM"
    assert not (tmp_path / "ran").exists()
