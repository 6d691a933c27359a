"""`analyze` and `diff`, the forms of MODEL, and the error messages of every command."""

import json
import subprocess
import sys

import pytest

from tests.support import build_llama

MODEL_SOURCE = """
import torch
from torch import nn

class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(32, 32)
    def forward(self, x):
        return x + self.layer(x)

class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.Sequential(*[Block() for _ in range(torch.tensor(3).item())])
    def forward(self, x):
        return self.blocks(x)

print("importing")
if __name__ == "__main__":
    raise SystemExit("this must never run")
"""


@pytest.fixture
def run_command(command, tmp_path):
    """The `command` fixture, in a directory that contains model.py."""
    (tmp_path / "model.py").write_text(MODEL_SOURCE)
    return command


@pytest.mark.parametrize(
    ("extra_source", "argument", "expected_matmul_count"),
    [
        ("", "model.py", 3),
        ("", "model.py:Block", 1),
        ("def build_model():\n    return Block()", "model.py", 1),
        ("model = Block().to('cpu')", "model.py", 1),
        ("net = nn.Sequential(Block(), Block())\nloss = nn.MSELoss()", "model.py", 2),
        ("def build_pair():\n    return nn.Sequential(Block(), Block())", "model.py:build_pair", 2),
        (
            "model = nn.Bilinear(4, 4, 4)\ndef example_inputs():\n    return torch.ones(1, 4), torch.ones(1, 4)",
            "model.py",
            0,
        ),
    ],
)
def test_analyze_finds_model_in_python_file(run_command, tmp_path, extra_source, argument, expected_matmul_count):
    (tmp_path / "model.py").write_text(MODEL_SOURCE + extra_source)
    exit_code, stdout, _ = run_command("analyze", argument, "--json")
    assert exit_code == 0
    assert len(json.loads(stdout)["matmuls"]) == expected_matmul_count


def test_analyze_gives_same_plan_for_directory_and_its_config(run_command, tmp_path):
    build_llama().config.save_pretrained(tmp_path / "checkpoint")
    _, directory_json, _ = run_command("analyze", "checkpoint", "--json")
    _, config_json, _ = run_command("analyze", tmp_path / "checkpoint/config.json", "--json")
    assert directory_json == config_json
    plan = json.loads(directory_json)
    assert plan["format"] == 1
    assert plan["model"] == "LlamaForCausalLM"
    assert plan["memory"]["peak_bytes"] > plan["memory"]["state_bytes"] > 0


@pytest.mark.full
def test_analyze_accepts_hub_id(run_command):
    exit_code, stdout, _ = run_command("analyze", "distilbert/distilgpt2")
    assert exit_code == 0
    assert "GPT2LMHeadModel under o2: 81.9M parameters" in stdout


def test_analyze_batch_changes_only_forecasts(run_command):
    _, small_json, _ = run_command("analyze", "model.py", "--json", "--batch", 1, "--seq", 64)
    _, large_json, _ = run_command("analyze", "model.py", "--json", "--batch", 64, "--seq", 64)
    small = json.loads(small_json)
    large = json.loads(large_json)
    assert small.pop("memory")["peak_bytes"] < large.pop("memory")["peak_bytes"]
    assert small.pop("forecast")["step"]["ms"] <= large.pop("forecast")["step"]["ms"]
    assert small == large


def test_diff_compares_policies_and_saved_plans_alike(run_command, tmp_path):
    for name in ("o1", "o2"):
        _, plan_json, _ = run_command("analyze", "model.py", "--policy", name, "--json")
        (tmp_path / f"{name}.json").write_text(plan_json)
    exit_code, stdout, _ = run_command("diff", "model.py", "o1", "o2")
    assert exit_code == 0
    assert "master 32 -> 24" in stdout
    assert "blocks.[0-2].layer.weight" in stdout

    _, saved_plan_diff, _ = run_command("diff", "o1.json", "o2.json", "--json")
    _, policy_diff, _ = run_command("diff", "model.py", "o1", "o2", "--json")
    assert saved_plan_diff == policy_diff

    exit_code, _, _ = run_command("diff", "o1.json", "o1.json", "--exit-code")
    assert exit_code == 0
    exit_code, _, _ = run_command("diff", "o1.json", "o2.json", "--exit-code")
    assert exit_code == 1


@pytest.mark.parametrize(
    ("file_text", "arguments", "message"),
    [
        ("", "analyze modle.py", 'Did you mean "model.py"'),
        ("", "analyze model.py:Netwrk", 'Did you mean "Network"'),
        ("", "analyze model.py --policy o4", "The presets are"),
        ("", "analyze model.py --gpu H10", 'Did you mean "H100"'),
        ("{memory_gib: -1}", "analyze model.py --gpu bad.json", "bad.json:1: memory_gib"),
        ("", "analyze model.py --link 0", "`link` cannot be"),
        ("", "analyze model.py --html nowhere/report.html", "cannot write"),
        ("", "explain model.py blocks.0.lyer", 'Did you mean "blocks.0.layer"'),
        ("", "graph model.py --block 3", "It has 3 repeated blocks"),
        ("", "fit model.py --memory 80", "with its unit"),
        ("", "analyze model.py --tp 2", "with a `tp_plan`"),
        ("", "analyze model.py --tp 2 --gpus 2 --engine zero3", "the engine fsdp2"),
        ("", "analyze model.py --lora 8", "needs a Hugging Face model"),
        ("", "analyze model.py --lora-targets layer", "needs --lora"),
        ("", "diff bad.json bad.json --lora 8", "saved plans keep"),
        ("", "fit model.py --memory 1GiB", "on any number of GPUs"),
        ("user data", "fit model.py -o bad.json", "did not write it"),
        ("# Generated by `fp8plan fit`.", "check model.py -o bad.json", "did not write it"),
        ("", "check model.py", "needs real data"),
        ("", "check model.py --text nothing.txt", "cannot read nothing.txt"),
        ("", "diff bad.json bad.json --gpus 2", "saved plans keep"),
        ("", "analyze ./nowhere/at/all", "is not a file, a directory or a Hub model"),
        ("", "diff model.py o1", "two saved plans"),
        ("", "analyze bad.py", "defines no model"),
        ("x = 1\nx / 0", "analyze bad.py", "bad.py:2: x / 0"),
        ("def f(:", "analyze bad.py", "SyntaxError"),
        (MODEL_SOURCE + "class Other(Block): pass", "analyze bad.py", "several models: Network, Other"),
        ("import torch\nmodel = torch.nn.Bilinear(2, 2, 2)", "analyze bad.py", "example_inputs"),
        ("def build_model(config): pass", "analyze bad.py", "needs config"),
        ("{", "analyze bad.json", "cannot build a model"),
        ('{"model_type": "custom", "auto_map": {"AutoConfig": "code.Config"}}', "analyze bad.json", "custom code"),
        ("{", "diff bad.json bad.json", "is not JSON"),
        ('{"format": 1}', "diff bad.json bad.json", "damaged plan"),
        ('{"format": 2}', "diff bad.json bad.json", "Upgrade"),
    ],
)
def test_command_exits_with_2_and_short_message_on_bad_input(run_command, tmp_path, file_text, arguments, message):
    for name in ("bad.py", "bad.json"):
        (tmp_path / name).write_text(file_text)
    exit_code, stdout, stderr = run_command(*arguments.split())
    assert exit_code == 2
    assert stdout == ""
    assert message in stderr
    assert len(stderr.splitlines()) <= 4


@pytest.mark.parametrize("damage", [{"by_role": {}}, {"peak_bytes": 10**400}], ids=["roles", "size"])
def test_diff_rejects_damaged_plan_without_overwriting_report(run_command, tmp_path, damage):
    _, plan_json, _ = run_command("analyze", "model.py", "--json")
    plan = json.loads(plan_json)
    (tmp_path / "bad.json").write_text(json.dumps(plan | {"memory": plan["memory"] | damage}))
    report = tmp_path / "report.html"
    report.write_text("earlier report")
    exit_code, _, stderr = run_command("diff", "bad.json", "bad.json", "--html", report)
    assert exit_code == 2
    assert "damaged plan: memory" in stderr
    assert report.read_text() == "earlier report"


@pytest.mark.parametrize("arguments", ["analyze", "graph", "bench", "check --text model.py"])
def test_command_never_runs_remote_code(run_command, tmp_path, monkeypatch, arguments):
    monkeypatch.setattr("builtins.input", lambda *_: "y")
    (tmp_path / "remote.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    (tmp_path / "config.json").write_text('{"model_type": "custom", "auto_map": {"AutoConfig": "remote.Config"}}')
    exit_code, _, stderr = run_command(*arguments.split(), tmp_path)
    assert exit_code == 2
    assert "custom code" in stderr
    assert not (tmp_path / "ran").exists()


@pytest.mark.full
def test_app_and_reports_do_not_import_torch():
    script = (
        "import sys, fp8plan.cli.app, fp8plan.report.graphs, fp8plan.report.policy_file; print('torch' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "False\n"
