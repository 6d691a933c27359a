"""Training from FP8 checkpoints and from bitsandbytes' 4-bit weights."""

import copy

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer

import fp8plan
from fp8plan.kernels.weight_decoding import dequantize_blocks
from fp8plan.runtime.parameters.weight_storage import get_stored_tensors
from tests.runtime.test_export import FORMATS, SIZES, build_moe
from tests.support import (
    assert_gradients_close,
    build_llama,
    collect_gradients,
    compute_relative_error,
    is_bitwise_equal,
    make_batch,
    make_fp8_policy,
    train_steps,
)

pytestmark = pytest.mark.filterwarnings("ignore:the checkpoint has no tokenizer")
LAYER_NAME = "model.layers.1.mlp.up_proj"
SCALE_SUFFIXES = {"compressed-tensors": "_scale", "block": "_scale_inv"}


@pytest.fixture(autouse=True)
def keep_fp8_layers(monkeypatch):
    """Make transformers load a block-scaled checkpoint as it does on a GPU. On a CPU, it would dequantize it."""
    monkeypatch.setattr(FineGrainedFP8HfQuantizer, "validate_environment", lambda *args, **kwargs: None)


@pytest.fixture(scope="module")
def checkpoints(tmp_path_factory):
    """By format and producer: a checkpoint of fp8plan, and one whose scales are no powers of two, as published."""
    pytest.importorskip("compressed_tensors")
    directories = {}
    for format_name in FORMATS:
        for producer in ("fp8plan", "published"):
            directory = tmp_path_factory.mktemp("checkpoint") / "model"
            fp8plan.export_checkpoint(build_llama(**SIZES), directory, format=format_name)
            directories[format_name, producer] = directory
        tensors = {key: tensor.clone() for key, tensor in load_file(directory / "model.safetensors").items()}
        for key in filter(lambda key: key.endswith(SCALE_SUFFIXES[format_name]), tensors):
            tensors[key] *= torch.rand_like(tensors[key]) / 2 + 0.75
        save_file(tensors, directory / "model.safetensors", metadata={"format": "pt"})
    return directories


def load_model(directory, **options):
    return transformers.AutoModelForCausalLM.from_pretrained(directory, **options)


def build_dequantized_llama(directory, format_name):
    """Return the fp32 model with the values of the checkpoint in `directory`."""
    tensors = load_file(directory / "model.safetensors")
    model = build_llama(**SIZES)
    for key, parameter in model.named_parameters():
        scale = tensors.get(key + SCALE_SUFFIXES[format_name], torch.ones(())).float()
        if format_name == "block" and scale.ndim:
            scale = torch.kron(scale, torch.ones(128, 128))
        parameter.data = tensors[key].float() * scale
    return model


def add_lora(model, **settings):
    torch.manual_seed(1)
    model = peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear", **settings))
    for name, parameter in model.named_parameters():
        if "lora_" in name and parameter.ndim == 2:
            parameter.data = torch.randn(parameter.shape) * 0.02
    return model


def compute_gradients(model):
    model(**make_batch()).loss.backward()
    return collect_gradients(model)


def assert_same_tensors(actual_directory, expected_directory):
    actual, expected = (load_file(path / "model.safetensors") for path in (actual_directory, expected_directory))
    assert actual.keys() == expected.keys()
    for key in expected:
        assert is_bitwise_equal(actual[key], expected[key]), key


@pytest.mark.usefixtures("eager")
@pytest.mark.parametrize("format_name", FORMATS)
def test_compile_trains_lora_on_the_bytes_of_an_fp8_checkpoint(checkpoints, format_name):
    directory = checkpoints[format_name, "published"]
    reference = add_lora(build_dequantized_llama(directory, format_name))
    model = add_lora(load_model(directory))
    plan = fp8plan.analyze(model, make_fp8_policy())

    fp8plan.compile(model, make_fp8_policy())

    assert not fp8plan.diff(plan, fp8plan.plan_of(model))
    assert_gradients_close(compute_gradients(model), compute_gradients(reference), tolerance=0.3, total_tolerance=0.2)
    assert fp8plan.verify(model).fp8_matmuls == 14
    layer = model.get_base_model().get_submodule(LAYER_NAME).base_layer
    stored = load_file(directory / "model.safetensors")
    qdata, scale = get_stored_tensors(layer, "weight")
    assert is_bitwise_equal(qdata.detach(), stored[f"{LAYER_NAME}.weight"])
    assert torch.equal(scale.view(torch.float32), stored[f"{LAYER_NAME}.weight{SCALE_SUFFIXES[format_name]}"].float())
    assert "host_values" not in vars(layer.weight.fp8_storage)
    expected_weight = reference.get_base_model().get_submodule(LAYER_NAME).base_layer.weight.bfloat16()
    assert is_bitwise_equal(layer.weight.clone(), expected_weight)


@pytest.mark.usefixtures("eager")
@pytest.mark.parametrize("format_name", FORMATS)
def test_compile_trains_all_weights_of_an_fp8_checkpoint(checkpoints, tmp_path, format_name):
    directory = checkpoints[format_name, "published"]
    model = load_model(directory)
    optimizer = torch.optim.AdamW(model.parameters())
    fp8plan.compile(model, make_fp8_policy())
    expected = compute_gradients(build_dequantized_llama(directory, format_name))
    assert_gradients_close(compute_gradients(model), expected, tolerance=0.3, total_tolerance=0.2)
    losses = train_steps(model, optimizer, 3)
    assert losses[-1] < losses[0]
    assert fp8plan.verify(model).fp8_matmuls == 14
    transformers.trainer_utils.validate_quantization_for_training(model)
    model.save_pretrained(tmp_path)
    torch.testing.assert_close(load_model(tmp_path).state_dict(), model.state_dict(), rtol=0, atol=0)


@pytest.mark.usefixtures("eager")
@pytest.mark.parametrize("format_name", FORMATS)
@pytest.mark.parametrize(("producer", "is_frozen"), [("fp8plan", False), ("fp8plan", True), ("published", True)])
def test_export_checkpoint_reproduces_an_imported_checkpoint(checkpoints, tmp_path, format_name, producer, is_frozen):
    directory = checkpoints[format_name, producer]
    model = fp8plan.compile(load_model(directory).requires_grad_(not is_frozen), make_fp8_policy())
    fp8plan.export_checkpoint(model, tmp_path / "out", format=format_name)
    assert_same_tensors(tmp_path / "out", directory)
    assert (tmp_path / "out/config.json").read_text() == (directory / "config.json").read_text()


@pytest.mark.usefixtures("eager")
@pytest.mark.parametrize("format_name", FORMATS)
def test_export_command_reproduces_a_checkpoint_as_a_cpu_loads_it(
    checkpoints, tmp_path, command, monkeypatch, format_name
):
    monkeypatch.undo()
    directory = checkpoints[format_name, "fp8plan"]
    exit_code, _, errors = command("export", str(directory), str(tmp_path / "out"), "--format", format_name)
    assert exit_code == 0, errors
    assert_same_tensors(tmp_path / "out", directory)


@pytest.mark.usefixtures("eager")
@pytest.mark.parametrize("format_name", FORMATS)
def test_compile_imports_fp8_experts(tmp_path, format_name):
    pytest.importorskip("compressed_tensors")
    original = build_moe("qwen3_moe")
    fp8plan.export_checkpoint(original, tmp_path / "first", format=format_name)
    model = fp8plan.compile(load_model(tmp_path / "first"), make_fp8_policy())
    assert type(model.model.layers[0].mlp.experts).__name__ == "Qwen3MoeExperts"
    assert model(**make_batch()).loss.item() == pytest.approx(original(**make_batch()).loss.item(), rel=0.005)
    assert fp8plan.verify(model).fp8_matmuls == 12
    fp8plan.export_checkpoint(model, tmp_path / "second", format=format_name)
    assert_same_tensors(tmp_path / "second", tmp_path / "first")


@pytest.mark.usefixtures("eager")
def test_compile_imports_a_checkpoint_that_has_been_evaluated(checkpoints):
    model = load_model(checkpoints["compressed-tensors", "published"])
    expected_loss = model(**make_batch()).loss.item()
    fp8plan.compile(model.requires_grad_(True), make_fp8_policy())
    assert train_steps(model, torch.optim.AdamW(model.parameters()), 1) == pytest.approx([expected_loss], rel=0.005)
    assert fp8plan.verify(model).fp8_matmuls == 14


def compute_surviving_fraction(difference, update):
    """Return the coefficient of `update` in the `difference` between two rounded weights."""
    return ((difference * update).sum() / update.square().sum()).item()


def round_to_fp8(weight):
    return (weight.detach().float() * 1024).to(torch.float8_e4m3fn).float() / 1024


@pytest.mark.usefixtures("eager")
def test_compile_lets_a_small_update_change_the_fp8_values_of_an_imported_weight(checkpoints):
    directory = checkpoints["block", "fp8plan"]
    loaded = build_dequantized_llama(directory, "block").get_submodule(LAYER_NAME).weight.detach()
    weight = fp8plan.compile(load_model(directory), make_fp8_policy()).get_submodule(LAYER_NAME).weight
    assert compute_relative_error(round_to_fp8(weight), loaded) < 1e-4
    update = 0.015 * loaded * torch.randn_like(loaded).sign()
    assert compute_surviving_fraction(round_to_fp8(weight + update) - loaded, update) == pytest.approx(1, abs=0.25)
    assert compute_surviving_fraction(round_to_fp8(loaded + update) - loaded, update) < 0.01


@pytest.mark.usefixtures("eager")
@pytest.mark.parametrize("format_name", FORMATS)
@pytest.mark.parametrize("producer", ["fp8plan", "published"])
def test_merging_keeps_an_adapter_that_is_smaller_than_an_fp8_step(checkpoints, tmp_path, format_name, producer):
    model = fp8plan.compile(add_lora(load_model(checkpoints[format_name, producer]), lora_alpha=2), make_fp8_policy())
    layer = model.get_base_model().get_submodule(LAYER_NAME)
    base = layer.weight.float()
    loaded_tensors = copy.deepcopy(get_stored_tensors(layer.base_layer, "weight"))
    update = layer.get_delta_weight("default").detach()
    assert update.norm() < 0.02 * base.norm()

    fp8plan.export_checkpoint(model, tmp_path / "out", format=format_name)
    exported = build_dequantized_llama(tmp_path / "out", format_name).get_submodule(LAYER_NAME).weight
    assert compute_surviving_fraction(exported - base, update) == pytest.approx(1, abs=0.1)

    model.merge_adapter()
    merged = layer.weight.fp8_storage.dequantize_data().float()
    assert compute_surviving_fraction(merged - base, update) == pytest.approx(1, abs=0.2)
    model.unmerge_adapter()
    for actual, expected in zip(get_stored_tensors(layer.base_layer, "weight"), loaded_tensors, strict=True):
        assert is_bitwise_equal(actual.detach(), expected.detach())


def test_compile_refuses_dora_that_has_read_fp8_data(checkpoints):
    model = load_model(checkpoints["block", "published"])
    model = peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"]))
    model.get_base_model().model.layers[0].self_attn.q_proj.use_dora["default"] = True
    with pytest.raises(fp8plan.Fp8PlanError, match="DoRA has taken the magnitudes"):
        fp8plan.compile(model)


@pytest.mark.parametrize("shape", [(256, 384), (200, 256), (130, 200)])
def test_dequantize_blocks_applies_the_scale_of_partial_blocks(shape):
    qdata = torch.randn(shape).to(torch.float8_e4m3fn)
    scale = torch.rand(2, -(-shape[1] // 128))
    expected = qdata.float() * torch.kron(scale, torch.ones(128, 128))[: shape[0], : shape[1]]
    assert is_bitwise_equal(dequantize_blocks(qdata, scale), expected.bfloat16())


@pytest.fixture(scope="module")
def load_4bit_llama(tmp_path_factory):
    pytest.importorskip("bitsandbytes")
    directory = tmp_path_factory.mktemp("bf16")
    build_llama(**SIZES).bfloat16().save_pretrained(directory)

    def load_llama(quant_type="nf4", is_nested=True, device="cpu"):
        config = transformers.BitsAndBytesConfig(
            load_in_4bit=True,
            bnb_4bit_quant_type=quant_type,
            bnb_4bit_use_double_quant=is_nested,
            bnb_4bit_compute_dtype=torch.bfloat16,
        )
        return add_lora(load_model(directory, quantization_config=config, device_map=device)).to(device).train()

    return load_llama


def list_saved_weight_copies(model):
    """Run a step of `model`, and return the shape of each dense saved tensor that is as large as a weight matrix."""
    shapes = []

    def record_tensor(tensor):
        is_dense = tensor.untyped_storage().nbytes() >= tensor.numel()
        if is_dense and tensor.ndim == 2 and min(tensor.shape) >= 128 and 257 not in tensor.shape:
            shapes.append(tuple(tensor.shape))
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(record_tensor, lambda tensor: tensor):
        loss = model(**make_batch(device=model.device)).loss
    loss.backward()
    return shapes


@pytest.mark.parametrize(
    ("quant_type", "is_nested", "stance"),
    [
        ("nf4", True, "force_eager"),
        ("fp4", False, "force_eager"),
        pytest.param("nf4", True, "default", marks=pytest.mark.full),
    ],
)
def test_compile_runs_qlora_in_fp8_on_the_packed_weights(load_4bit_llama, device, quant_type, is_nested, stance):
    reference = load_4bit_llama(quant_type, is_nested, device)
    reference(**make_batch(device=device)).loss.backward()
    model = fp8plan.compile(load_4bit_llama(quant_type, is_nested, device), make_fp8_policy())
    with torch.compiler.set_stance(stance):
        assert list_saved_weight_copies(model) == []
    assert_gradients_close(collect_gradients(model), collect_gradients(reference), tolerance=0.3, total_tolerance=0.2)
    result = fp8plan.verify(model)
    assert result.fp8_matmuls == 14
    assert sum(tensor.weight == "4bit" for tensor in fp8plan.plan_of(model).tensors) == 14
    expected_tensors = reference.state_dict()
    assert result.bytes_by_role["weight"] <= sum(tensor.nbytes for tensor in expected_tensors.values())
    for key, tensor in model.state_dict().items():
        if "base_layer" in key:
            assert is_bitwise_equal(tensor, expected_tensors[key]), key


@pytest.mark.usefixtures("eager")
def test_qlora_generates_exports_and_merges(load_4bit_llama, tmp_path):
    model = fp8plan.compile(peft.prepare_model_for_kbit_training(load_4bit_llama()), make_fp8_policy())
    input_ids = make_batch()["input_ids"]
    expected = model(input_ids).logits.detach().clone()
    model.eval().generate(input_ids, max_new_tokens=2)
    assert torch.equal(model.train()(input_ids).logits, expected)
    assert "4bit" in fp8plan.plan_of(model).model_dump_json()

    fp8plan.export_checkpoint(model, tmp_path / "out", format="block")
    assert compute_relative_error(build_dequantized_llama(tmp_path / "out", "block")(input_ids).logits, expected) < 0.1

    merged_model = model.merge_and_unload()
    assert compute_relative_error(merged_model(input_ids).logits, expected) < 0.25


def test_analyze_refuses_to_shard_4bit_weights(load_4bit_llama):
    with pytest.raises(fp8plan.Fp8PlanError, match=r"4-bit weight .* sharded model"):
        fp8plan.analyze(load_4bit_llama(), gpus=2)
