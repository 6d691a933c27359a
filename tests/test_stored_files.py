"""Files that users stored with a released version. Never regenerate them: a new format adds files beside them."""

import copy
import io
import pickle
import pickletools
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.optim.swa_utils import AveragedModel

import fp8plan
from fp8plan.runtime.parameters.fp8_weight import get_stored_weight
from tests.support import ResidualNet, build_llama, is_bitwise_equal, make_batch, make_fp8_policy, train_steps

STORED = Path(__file__).with_name("stored")
PICKLES = sorted(STORED.glob("pickles-*/*.pt"))
STORED_COMPILED = ("o2", "o3")
"""The pickles whose outputs are from compiled blocks, which round differently than the eager calls of the others."""
pytestmark = pytest.mark.usefixtures("eager")


def load_pickle(name):
    return torch.load(STORED / f"pickles-0.1.0/{name}.pt", weights_only=False)


def get_pickle_id(path):
    return f"{path.parent.name}/{path.stem}"


def test_format_1_policy_plan_and_checkpoint_open():
    model = fp8plan.compile(ResidualNet(16, 16), STORED / "policy-1.yaml", example_inputs=torch.ones(1, 16))
    assert not fp8plan.diff(STORED / "plan-1.json", fp8plan.plan_of(model))
    saved = torch.load(STORED / "checkpoint-1.pt", weights_only=True)
    model.load_state_dict(saved["model"])
    optimizer = torch.optim.AdamW(model.parameters())
    optimizer.load_state_dict(saved["optimizer"])
    torch.testing.assert_close(fp8plan.master_state_dict(model, optimizer), saved["master"], rtol=0, atol=0)
    torch.testing.assert_close(fp8plan.stock_state_dict(optimizer)["state"], saved["moments"], rtol=0, atol=0)


@pytest.mark.parametrize("path", PICKLES, ids=get_pickle_id)
def test_pickled_model_gives_its_stored_outputs(path):
    saved = torch.load(path, weights_only=False)
    with torch.no_grad(), torch.compiler.set_stance("default" if path.stem in STORED_COMPILED else "force_eager"):
        actual = saved["model"](saved["inputs"])
    torch.testing.assert_close(actual.clone(), saved["outputs"], rtol=0, atol=0)


@pytest.mark.parametrize("path", [path for path in PICKLES if path.stem != "averaged"], ids=get_pickle_id)
def test_pickled_model_trains_in_fp8(path):
    saved = torch.load(path, weights_only=False)
    model = saved["model"]
    optimizer = saved.get("optimizer") or torch.optim.AdamW(model.parameters())
    model(saved["inputs"]).float().square().mean().backward()
    optimizer.step()
    assert fp8plan.verify(model).fp8_matmuls >= 3


def test_pickled_model_keeps_its_plan_and_master_remainders():
    saved = load_pickle("untrained")
    assert not fp8plan.diff(fp8plan.plan_of(saved["model"]), fp8plan.Plan.model_validate(saved["plan"]))
    torch.testing.assert_close(fp8plan.master_state_dict(saved["model"]), saved["master"], rtol=0, atol=0)


def test_pickled_optimizer_keeps_its_class_and_master():
    saved = load_pickle("with-optimizer")
    assert type(saved["optimizer"]) is fp8plan.AdamW
    actual = fp8plan.master_state_dict(saved["model"], saved["optimizer"])
    torch.testing.assert_close(actual, saved["master"], rtol=0, atol=0)


def test_pickled_fp8_weights_are_dequantized_once_in_the_state_dict():
    model = load_pickle("o3")["model"]
    expected = copy.deepcopy(model.state_dict())
    assert torch.float8_e4m3fn in {get_stored_weight(parameter).dtype for parameter in model.parameters()}
    for name, parameter in model.named_parameters():
        assert is_bitwise_equal(parameter.detach().clone(), expected[name]), name
    assert torch.float8_e4m3fn not in {tensor.dtype for tensor in expected.values()}
    fp8plan.compile(model, make_fp8_policy("o3"), example_inputs=load_pickle("o3")["inputs"])
    model.load_state_dict(expected)
    torch.testing.assert_close(model.state_dict(), expected, rtol=0, atol=0)


@pytest.mark.full
def test_pickled_model_opens_in_a_process_that_has_not_imported_fp8plan():
    script = "import sys, torch; saved = torch.load(sys.argv[1], weights_only=False); "
    script += "print(torch.equal(saved['model'](saved['inputs']), saved['outputs']))"
    for path in (path for path in PICKLES if path.stem == "o3"):
        assert (
            subprocess.check_output([sys.executable, "-c", script, path], text=True, cwd=STORED.parents[1]) == "True\n"
        )


def test_pickle_names_only_the_stable_module():
    model = build_llama()
    model.model.layers[0].mlp.requires_grad_(False)
    fp8plan.compile(model, make_fp8_policy("o3", rules=[{"match": "**.q_proj", "matmul": "row"}]))
    data = pickle.dumps((model, fp8plan.AdamW(model.parameters()), AveragedModel(model)), protocol=2)
    modules = {argument.split()[0] for opcode, argument, _ in pickletools.genops(data) if opcode.name == "GLOBAL"}
    assert {name for name in modules if name.startswith("fp8plan")} == {"fp8plan.pickled"}


def test_pickle_round_trip_continues_training_bit_for_bit():
    model = fp8plan.compile(build_llama(), make_fp8_policy(rules=[{"match": {"block": [1]}, "momentum": "bf16"}]))
    torch.save(model, file := io.BytesIO())
    file.seek(0)
    loaded = torch.load(file, weights_only=False)
    assert fp8plan.plan_of(loaded) == fp8plan.plan_of(model)
    for trained in (model, loaded):
        train_steps(trained, torch.optim.AdamW(trained.parameters()), 2)
    assert is_bitwise_equal(loaded(**make_batch()).loss, model(**make_batch()).loss)
