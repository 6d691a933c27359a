"""Reads and writes of frozen FP8 weights, and merging adapters into them."""

import copy
import pickle

import peft
import pytest
import safetensors.torch
import torch
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import nn

import fp8plan
from fp8plan.runtime.parameters.fp8_weight import get_stored_weight
from fp8plan.runtime.parameters.module_state import get_runtime
from tests.cuda_graph_emulation import force_cuda_graphs
from tests.support import (
    build_gpt2,
    build_llama,
    compute_relative_error,
    is_bitwise_equal,
    make_batch,
    make_fp8_policy,
)

INPUTS = torch.randn(16, 32, generator=torch.Generator().manual_seed(1))
NEW_VALUES = torch.randn(32, 32, generator=torch.Generator().manual_seed(2)).bfloat16()


def build_frozen_mlp():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(32, 32), nn.GELU(), nn.Linear(32, 32)).bfloat16().requires_grad_(False)


def compile_and_run(model, device="cpu"):
    fp8plan.compile(model, make_fp8_policy("o3"), example_inputs=INPUTS).to(device)
    model(INPUTS.to(device))
    assert fp8plan.verify(model).fp8_matmuls == 2
    assert sum(get_stored_weight(parameter).itemsize == 1 for parameter in model.parameters()) == 2
    return model


READS = {
    "data": lambda weight: weight.data.clone(),
    "cast": lambda weight: weight.float(),
    "transpose": lambda weight: weight.T.contiguous(),
    "rows": lambda weight: torch.cat(weight.detach().chunk(2)[::-1]),
    "index": lambda weight: weight[[3, 1]],
    "list": lambda weight: torch.tensor(weight.tolist()),
    "pickle": lambda weight: pickle.loads(pickle.dumps(weight)),
    "deepcopy": lambda weight: copy.deepcopy(weight).clone(),
    "safetensors": lambda weight: safetensors.torch.load(safetensors.torch.save({"weight": weight}))["weight"],
}
WRITES = {
    "copy": lambda weight, values: weight.data.copy_(values),
    "assign": lambda weight, values: setattr(weight, "data", values.clone()),
    "setitem": lambda weight, values: weight.__setitem__(slice(8), values[:8]),
    "view": lambda weight, values: weight.detach().T[4:].add_(values[4:]),
    "out": lambda weight, values: torch.mul(values, 2, out=weight),
    "init": lambda weight, values: nn.init.constant_(weight, 0.3),
}


@pytest.mark.parametrize("grad_mode", [torch.enable_grad, torch.inference_mode])
def test_fp8_weight_reads_as_the_loaded_values(device, grad_mode):
    weight = compile_and_run(build_frozen_mlp(), device)[0].weight
    expected = build_frozen_mlp()[0].weight
    for name, read_weight in READS.items():
        with grad_mode():
            assert is_bitwise_equal(read_weight(weight), read_weight(expected)), name


@pytest.mark.parametrize("grad_mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("write_name", WRITES)
def test_fp8_weight_write_reaches_state_dict_and_matmul(device, write_name, grad_mode):
    model = compile_and_run(build_frozen_mlp(), device)
    address = get_stored_weight(model[0].weight).data_ptr()
    reference_model = build_frozen_mlp()
    with grad_mode():
        WRITES[write_name](model[0].weight, NEW_VALUES.to(device))
    WRITES[write_name](reference_model[0].weight, NEW_VALUES)
    assert is_bitwise_equal(model.state_dict()["0.weight"], reference_model[0].weight)
    assert is_bitwise_equal(model(INPUTS.to(device)), compile_and_run(reference_model, device)(INPUTS.to(device)))
    assert get_stored_weight(model[0].weight).data_ptr() == address


def test_fp8_weight_is_unfrozen_to_the_same_parameter_with_its_loaded_values():
    model = compile_and_run(build_frozen_mlp())
    weight = model[0].weight
    optimizer = torch.optim.AdamW(model.parameters())
    model.requires_grad_(True)
    assert type(weight) is nn.Parameter
    assert is_bitwise_equal(weight.detach(), build_frozen_mlp()[0].weight)
    model(INPUTS).sum().backward()
    optimizer.step()
    assert optimizer.state[model[0].weight]["step"] == 1


def test_fp8_weight_is_replaced_by_a_parameter_made_from_its_view():
    model = compile_and_run(build_frozen_mlp())
    model[0].weight = nn.Parameter(model[0].weight.data)
    optimizer = torch.optim.AdamW(model.parameters())
    model(INPUTS).sum().backward()
    optimizer.step()
    assert type(model[0].weight) is nn.Parameter
    assert optimizer.state[model[0].weight]["step"] == 1


@pytest.mark.usefixtures("eager")
@pytest.mark.parametrize(
    "change_model",
    [
        lambda model: model.to(torch.bfloat16).resize_token_embeddings(272, mean_resizing=False),
        lambda model: peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"], use_dora=True)),
    ],
    ids=["resize", "dora"],
)
@torch.no_grad()
def test_fp8_weights_keep_logits_through_model_change(change_model):
    input_ids = make_batch()["input_ids"]
    expected = build_llama()(input_ids).logits
    model = fp8plan.compile(build_llama().requires_grad_(False), make_fp8_policy("o3"))
    model(input_ids)
    change_model(model)
    assert compute_relative_error(model(input_ids).logits[..., :257], expected) < 0.15
    assert fp8plan.verify(model).fp8_matmuls >= 13


@pytest.mark.full
@pytest.mark.parametrize("build_model", [build_llama, build_gpt2])
def test_fp8_weights_compile_to_one_graph_for_all_blocks(build_model, monkeypatch):
    graphs = []
    monkeypatch.setattr(
        "fp8plan.runtime.modules.block_compile.compile_graph", lambda graph, _: graphs.append(graph) or graph
    )
    torch.compiler.reset()
    model = build_model().requires_grad_(False)
    model.get_input_embeddings().requires_grad_(True)
    fp8plan.compile(model, make_fp8_policy("o3"))
    for _ in range(2):
        model(**make_batch()).loss.backward()
    torch.compiler.reset()
    (graph,) = [graph for graph in graphs if "fp8plan.linear" in graph.code]
    inputs = [node.meta["example_value"] for node in graph.graph.find_nodes(op="placeholder")]
    assert {tensor.dtype for tensor in inputs if isinstance(tensor, nn.Parameter) and tensor.ndim == 2} == {
        torch.float8_e4m3fn
    }


def build_lora_mlp(preset):
    config = peft.LoraConfig(target_modules=["0"], init_lora_weights=False)
    model = peft.get_peft_model(build_frozen_mlp(), config)
    fp8plan.compile(model, make_fp8_policy(preset), example_inputs=INPUTS)
    model(INPUTS)
    return model


@pytest.mark.parametrize("preset", ["o2", "o3"])
def test_merge_and_unmerge_cycles_do_not_move_the_base(preset):
    model = build_lora_mlp(preset)
    plan = get_runtime(model).plan
    (layer,) = [module for module in model.modules() if isinstance(module, BaseTunerLayer)]
    for _ in range(100):
        nn.init.normal_(layer.lora_B["default"].weight, std=0.1)
        layer.merge()  # as diffusers' `fuse_lora` does
        layer.unmerge()
    assert is_bitwise_equal(layer.base_layer.weight.clone(), build_frozen_mlp()[0].weight)
    expected = model(INPUTS)
    model.merge_adapter()
    assert compute_relative_error(model(INPUTS), expected) < 0.08
    assert get_runtime(model).plan is plan


@pytest.mark.full
@pytest.mark.usefixtures("eager")
@torch.no_grad()
def test_fuse_lora_of_diffusers_merges_into_fp8_weights_and_unfuses_exactly():
    diffusers = pytest.importorskip("diffusers")
    model = diffusers.SD3Transformer2DModel(8, 2, 4, 2, 16, 2, 32, 32, 16, 4)
    expected_weights = {name: weight.bfloat16() for name, weight in model.named_parameters()}
    model.add_adapter(peft.LoraConfig(target_modules=["to_q", "to_v"], init_lora_weights=False))
    inputs = {
        "hidden_states": torch.randn(2, 4, 8, 8),
        "encoder_hidden_states": torch.randn(2, 8, 32),
        "pooled_projections": torch.randn(2, 16),
        "timestep": torch.ones(2),
    }
    fp8plan.compile(model, make_fp8_policy("o3"), example_inputs=inputs)
    layer = model.transformer_blocks[0].attn.to_v
    expected = model(**inputs).sample
    model.fuse_lora()
    assert get_stored_weight(layer.weight).itemsize == 1
    expected_weight = expected_weights["transformer_blocks.0.attn.to_v.weight"] + layer.get_delta_weight("default")
    assert compute_relative_error(layer.weight, expected_weight) < 0.004
    assert compute_relative_error(model(**inputs).sample, expected) < 0.08
    model.unfuse_lora()
    weights = {name.replace(".base_layer", ""): weight for name, weight in model.state_dict().items()}
    for name, expected_weight in expected_weights.items():
        assert is_bitwise_equal(weights[name].bfloat16(), expected_weight), name


def test_unmerge_keeps_a_write_to_the_merged_weight():
    model = build_lora_mlp("o3")
    layer = model.base_model.model[0]
    model.merge_adapter()
    layer.base_layer.weight.add_(NEW_VALUES)
    model.unmerge_adapter()
    assert compute_relative_error(layer.base_layer.weight, build_frozen_mlp()[0].weight + NEW_VALUES) < 0.01


def test_merge_and_unload_starts_from_the_loaded_weights():
    model = build_lora_mlp("o3")
    expected = build_frozen_mlp()
    expected[0].weight.data += model.base_model.model[0].get_delta_weight("default")
    torch.testing.assert_close(model.merge_and_unload().state_dict(), expected.state_dict(), rtol=0, atol=0)


@pytest.mark.full
@pytest.mark.parametrize("is_full_model_graph", [False, True])
def test_fp8_weight_write_reaches_cuda_graphs(device, is_full_model_graph, monkeypatch):
    if not is_full_model_graph:
        monkeypatch.setattr("fp8plan.runtime.cuda_graphs.manager.find_custom_code", lambda _: "block graphs are tested")
    losses = {"faster": [], "never": []}
    for replay in losses:
        model = build_llama().to(device)
        model.model.layers.requires_grad_(False)
        with force_cuda_graphs(device):
            fp8plan.compile(model, make_fp8_policy("o3", replay=replay))
            for _ in range(5):
                model.model.layers[0].mlp.up_proj.weight.data.mul_(1.5)
                loss = model(**make_batch(device=device)).loss
                loss.backward()
                losses[replay].append(loss.item())
        if replay == "faster":
            assert get_runtime(model).training_graphs.replay_count == (3 if is_full_model_graph else 9)
    assert len(set(losses["never"])) == 5
    assert losses["faster"] == losses["never"]
