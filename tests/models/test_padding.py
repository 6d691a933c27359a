"""Tests that `padding: skip` gives the gradients of `padding: compute` on unmodified architectures, with less work."""

import contextlib

import pytest
import torch

import fp8plan
from tests.models.padding import build_decoder, compare_after_probe, disable_dropout, make_masked_batch
from tests.models.zoo import ZOO

SKIPPING_MODELS = {
    *("llama", "gpt2", "bert", "mixtral", "qwen3-moe", "mistral", "qwen3", "gemma2", "gemma3", "phi3", "gpt-neox"),
    *("roberta", "llava", "qwen2-vl"),
}
"""The other models of the zoo have no padding mask, or blocks that cannot be packed."""
QUICK_MODELS = ("llama", "bert", "mixtral")
BATCHES = {
    "right": {},
    "left": {"side": "left"},
    "labels_on_padding": {"labels_on_padding": True},
    "left_labels_on_padding": {"side": "left", "labels_on_padding": True},
}
DECODERS = {
    "llama": lambda: build_decoder(),
    "qwen3": lambda: build_decoder("Qwen3ForCausalLM"),
    "mistral": lambda: build_decoder("MistralForCausalLM", sliding_window=8),
    "mixtral": lambda: build_decoder("MixtralForCausalLM", num_local_experts=4, output_router_logits=True),
    "gemma2-eager": lambda: build_decoder("Gemma2ForCausalLM", sliding_window=8, attn_implementation="eager"),
    "lfm2": lambda: build_decoder("Lfm2ForCausalLM", layer_types=["conv", "full_attention"]),
}


def mark_full_unless(is_quick, *values):
    return pytest.param(*values, marks=() if is_quick else pytest.mark.full)


def use_mode(mode):
    return torch.compiler.set_stance("force_eager") if mode == "eager" else contextlib.nullcontext()


@pytest.mark.parametrize(
    ("name", "mode"),
    [
        *(mark_full_unless(name in QUICK_MODELS, name, "eager") for name in ZOO),
        *(mark_full_unless(False, name, "compiled") for name in ("mixtral",)),
    ],
)
def test_padding_skip_matches_compute_on_zoo(name, mode):
    model, batch = ZOO[name]()
    if name in ("llava", "qwen2-vl"):
        mask = torch.arange(33) < torch.tensor([[33], [20], [19]])
        batch |= {"attention_mask": mask.long(), "labels": batch["labels"].masked_fill(~mask, -100)}
    with use_mode(mode):
        flop_ratio = compare_after_probe(disable_dropout(model), batch)
    if name in SKIPPING_MODELS:
        assert flop_ratio < 0.9
    else:
        assert flop_ratio == 1


@pytest.mark.usefixtures("eager")
@pytest.mark.parametrize("batch_name", BATCHES)
@pytest.mark.parametrize("name", [mark_full_unless(name in ("mistral", "gemma2-eager"), name) for name in DECODERS])
def test_padding_skip_matches_compute_wherever_labels_count(name, batch_name):
    flop_ratio = compare_after_probe(DECODERS[name](), make_masked_batch(**BATCHES[batch_name]))
    # Under an additive mask, the token before the first visible one attends to its whole row.
    needs_all_tokens = "labels" in batch_name or name == "lfm2" or (name, batch_name) == ("gemma2-eager", "left")
    if needs_all_tokens:
        assert flop_ratio == 1
    else:
        assert flop_ratio < 0.7


@pytest.mark.usefixtures("eager")
@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize("name", ["mistral", "gemma2-eager"])
def test_padding_skip_keeps_the_row_whose_padding_has_labels(name, side):
    batch = make_masked_batch((48, 20, 7, 13, 5, 9), side)
    batch["labels"][batch["attention_mask"].cumsum(1) == 1] = -100  # the first label is the prompt's
    batch["labels"][1] = batch["input_ids"][1]
    assert compare_after_probe(DECODERS[name](), batch) < 0.7


@pytest.mark.full
def test_padding_skip_compiles_unfused_attention():
    assert compare_after_probe(DECODERS["gemma2-eager"](), make_masked_batch()) < 0.7


def test_plan_names_the_convolution_that_rules_out_skipping():
    plan = fp8plan.analyze(DECODERS["lfm2"]())
    assert plan.padding == "compute"
    assert plan.padding_reason == "model.layers.0 mixes tokens outside attention, in `convolution`"
