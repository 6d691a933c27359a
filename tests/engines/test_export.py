import math
import warnings

import peft
import pytest
import torch
from safetensors.torch import load_file
from torch import distributed
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import fp8plan
from fp8plan.errors import Fp8PlanWarning
from fp8plan.runtime.export.checkpoint_formats import get_checkpoint_format
from tests.engines.trainers import TRAINERS, get_full_tensor
from tests.support import (
    build_llama,
    compute_relative_error,
    is_bitwise_equal,
    make_batch,
    make_fp8_policy,
    train_steps,
)

pytestmark = pytest.mark.full
quantize_weight = get_checkpoint_format("compressed-tensors").quantize_weight


@torch.compiler.set_stance("force_eager")
def train_and_export(output_directory, engine, has_adapter=False):
    """Return the weights, and the error of a second export to the same directory."""
    warnings.filterwarnings("ignore", "the checkpoint has no tokenizer")
    model = build_llama(tie_word_embeddings=True)
    if has_adapter:
        model = peft.get_peft_model(model, peft.LoraConfig(init_lora_weights=False))
    model = fp8plan.compile(model, make_fp8_policy())
    if engine == "ddp":
        wrapped_model = torch.nn.parallel.DistributedDataParallel(model)
    else:
        mesh = init_device_mesh("cpu", (distributed.get_world_size(),))
        for block in model.get_decoder().layers:
            fully_shard(block, mesh=mesh)
        wrapped_model = fully_shard(model, mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters())
    train_steps(wrapped_model, optimizer, 2)
    fp8plan.export_checkpoint(wrapped_model, output_directory)
    weights = {key: get_full_tensor(value).float() for key, value in model.state_dict().items()}
    try:
        fp8plan.export_checkpoint(wrapped_model, output_directory)
    except fp8plan.Fp8PlanError as error:
        message = str(error)
    else:
        message = None
    train_steps(wrapped_model, optimizer, 1)
    return weights, message


def build_flat_test_model(variant):
    model = build_llama(tie_word_embeddings=variant != "o3").bfloat16()
    if variant == "lora":
        model = peft.get_peft_model(model, peft.LoraConfig(init_lora_weights=False)).bfloat16()
    return fp8plan.compile(model, make_fp8_policy("o3" if variant == "o3" else "o2"))


@torch.compiler.set_stance("force_eager")
def export_from_flat_engine(directory, engine, variant, options):
    """Export before training and after it. Return the weights as the engine itself gathers them."""
    warnings.filterwarnings("ignore", category=Fp8PlanWarning)
    model = build_flat_test_model(variant)
    trainer = TRAINERS[engine](model, "cpu", **options)
    fp8plan.export_checkpoint(trainer.wrapped_model, directory / "initial")
    trainer.run_steps(2)
    with torch.no_grad():
        trainer.compute_loss(make_batch()["input_ids"])  # FSDP1's root stays unsharded
    fp8plan.export_checkpoint(trainer.wrapped_model, directory / "trained")
    weights = trainer.gather_weights()
    trainer.run_step(2)
    return weights


@pytest.mark.parametrize("engine", ["fsdp2", "ddp"])
def test_export_checkpoint_writes_the_weights_on_rank_0(run_on_ranks, tmp_path, engine):
    results = run_on_ranks(2, train_and_export, output_directory=tmp_path / "out", engine=engine)
    (weights, first_error), (_, second_error) = results
    stored = load_file(tmp_path / "out/model.safetensors")
    fp8_keys = [key for key, tensor in stored.items() if tensor.dtype == torch.float8_e4m3fn]
    assert len(fp8_keys) == 14
    for key in fp8_keys:
        assert is_bitwise_equal(stored[key], quantize_weight(weights[key])[0])
    assert "lm_head.weight" not in stored
    assert [path.name for path in tmp_path.iterdir()] == ["out"]
    assert "exists" in first_error
    assert second_error is None if engine == "ddp" else "rank 0 could not export" in second_error


def test_export_checkpoint_merges_sharded_adapters(run_on_ranks, tmp_path):
    results = run_on_ranks(2, train_and_export, output_directory=tmp_path / "out", engine="fsdp2", has_adapter=True)
    weights, _ = results[0]
    stored = load_file(tmp_path / "out/model.safetensors")
    name = "model.layers.1.self_attn.v_proj"
    base, lora_a, lora_b = (
        weights[f"base_model.model.{name}.{part}.weight"] for part in ("base_layer", "lora_A.default", "lora_B.default")
    )
    actual = stored[f"{name}.weight"].float() * stored[f"{name}.weight_scale"].float()
    assert compute_relative_error(actual, base + lora_b @ lora_a) < 0.03


@pytest.mark.filterwarnings("ignore::fp8plan.errors.Fp8PlanWarning")
@pytest.mark.parametrize(
    ("engine", "variant", "options"),
    [
        ("fsdp1", "o2", {"use_orig_params": False}),
        ("fsdp1", "o2", {}),
        ("zero1", "o2", {}),
        ("zero2", "o3", {}),
        ("zero3", "o2", {}),
        ("zero3", "lora", {}),
    ],
    ids=str,
)
def test_export_checkpoint_joins_flat_shards(run_on_ranks, tmp_path, engine, variant, options):
    arguments = {"directory": tmp_path, "engine": engine, "variant": variant, "options": options}
    weights = run_on_ranks(2, export_from_flat_engine, **arguments)[0]
    fp8plan.export_checkpoint(build_flat_test_model(variant), tmp_path / "unsharded")
    initial, trained, unsharded = (
        load_file(tmp_path / name / "model.safetensors") for name in ("initial", "trained", "unsharded")
    )
    assert initial.keys() == trained.keys() == unsharded.keys()
    for key in unsharded:
        assert is_bitwise_equal(initial[key], unsharded[key]), key
    if variant == "lora":
        query_key = "model.layers.0.self_attn.q_proj.weight"
        assert not is_bitwise_equal(trained[query_key], initial[query_key])
        return

    for key in trained.keys() & weights.keys():
        values = trained[key].float() * trained.get(f"{key}_scale", torch.ones(()))
        expected = weights[key].float()
        if trained[key].itemsize == 1:
            expected = math.prod(part.float() for part in quantize_weight(expected))
        assert compute_relative_error(values, expected) < 1e-4, key
