import pytest
import torch
from torch import nn

import fp8plan
from fp8plan.report.folding import fold_names
from tests.support import ResidualNet, build_llama, make_fp8_policy


def test_plan_report_of_70b_model_fits_one_screen(monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    sizes = {"hidden_size": 8192, "intermediate_size": 28672, "num_attention_heads": 64, "num_key_value_heads": 8}
    with torch.device("meta"):
        model = build_llama(**sizes, num_hidden_layers=80, vocab_size=128256)
    report = str(fp8plan.describe(fp8plan.analyze(model)))
    assert len(report.splitlines()) <= 24
    assert "70.6B" in report
    assert "98.5% of matmul FLOPs" in report
    assert "[0-79].mlp.{gate,up,down}_proj" in report
    assert "6.06 bytes/param" in report
    assert "lm_head: the output head" in report


@pytest.mark.parametrize(
    ("engine", "expected_collectives"), [("fsdp2", {"all-gather", "reduce-scatter"}), ("ddp", {"all-reduce"})]
)
def test_plan_report_labels_rows_with_standard_terms(monkeypatch, engine, expected_collectives):
    monkeypatch.setenv("COLUMNS", "200")
    plan = fp8plan.analyze(ResidualNet(), make_fp8_policy(), example_inputs=torch.ones(1, 32), engine=engine, gpus=2)
    labels = {line.partition("  ")[0] for line in str(fp8plan.describe(plan)).splitlines()}
    assert labels >= {"activations", "peak memory", "communication per step", "step time"}
    assert labels & {"all-gather", "reduce-scatter", "all-reduce"} == expected_collectives


def test_fold_names_separates_different_values():
    entries = [(f"a.{block}.{leaf}.weight", block == 3) for block in range(7) for leaf in ("x", "y")]
    assert [entry.pattern for entry in fold_names(entries)] == ["a.[0-2,4-6].{x,y}.weight", "a.3.{x,y}.weight"]


@pytest.mark.parametrize(("name", "expected"), [("[red]", "[red]"), ("\x1b[2J", r"\x1b[2J"), (":smile:", ":smile:")])
def test_plan_report_prints_module_name_literally(name, expected):
    model = nn.Sequential()
    model.add_module(name, ResidualNet())
    plan = fp8plan.analyze(model, make_fp8_policy(), example_inputs=torch.ones(1, 32))
    assert f"{expected}.out" in str(fp8plan.describe(plan))


def test_fold_names_merges_layers_below_their_adapters():
    names = [f"a.0.{layer}_proj.{child}" for layer in "qk" for child in ("base_layer", "lora_A.default.weight")]
    patterns = [entry.pattern for entry in fold_names((name, None) for name in names)]
    assert patterns == ["a.0.{q,k}_proj.base_layer", "a.0.{q,k}_proj.lora_A.default.weight"]
