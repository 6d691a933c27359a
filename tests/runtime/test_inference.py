"""Evaluation and `generate` match the eager model on each of their fast paths."""

import logging

import pytest
import torch
import transformers
from torch._dynamo.utils import counters
from torch.nn import functional
from transformers.models.llama.modeling_llama import LlamaDecoderLayer

import fp8plan
from fp8plan.kernels import execution_log
from fp8plan.plan import planner
from fp8plan.runtime.inference import decode, kv_cache
from tests.models import custom
from tests.support import (
    build_gpt2,
    build_llama,
    compute_relative_error,
    is_bitwise_equal,
    make_batch,
    make_fp8_policy,
    train_steps,
)

FULL = pytest.mark.full
FORCED_TOKEN_BIAS = [[[7], 99.0]]
"""A `sequence_bias` that makes two runs generate the same tokens, despite differences in rounding."""


@pytest.fixture
def count_graphs():
    """A function that returns the number of graphs that Dynamo has compiled in this test."""
    torch.compiler.reset()
    counters.clear()
    return lambda: counters["stats"]["unique_graphs"]


@pytest.fixture
def fp8_from_16_tokens(monkeypatch):
    create_plan = planner.create_plan

    def create_plan_with_min_tokens(*args, **kwargs):
        return create_plan(*args, **kwargs).model_copy(update={"min_tokens": 16})

    monkeypatch.setattr(planner, "create_plan", create_plan_with_min_tokens)


@pytest.mark.parametrize("grad_mode", [torch.no_grad, pytest.param(torch.inference_mode, marks=FULL)])
def test_evaluation_shares_one_graph_among_blocks_and_fills_the_default_cache(device, count_graphs, grad_mode):
    model = fp8plan.compile(build_llama(num_hidden_layers=4).to(device), make_fp8_policy()).eval()
    with grad_mode():
        actual = model(**make_batch(device=device))
        assert all(execution_log.get_executed_gemms(layer.mlp.up_proj.weight) for layer in model.model.layers)
        with torch.compiler.set_stance("force_eager"):
            expected = model(**make_batch(device=device))
    assert count_graphs() == 2  # a block, and the final norm
    assert compute_relative_error(actual.logits, expected.logits) < 0.06
    layer_pairs = zip(actual.past_key_values.layers, expected.past_key_values.layers, strict=True)
    for actual_layer, expected_layer in layer_pairs:
        assert compute_relative_error(actual_layer.keys, expected_layer.keys) < 0.08
        assert compute_relative_error(actual_layer.values, expected_layer.values) < 0.08


@FULL
@torch.no_grad()
def test_evaluation_compiles_transformer_encoder_layer_without_graph_breaks(count_graphs):
    model, inputs = custom.build_encoder()
    fp8plan.compile(model, make_fp8_policy()).eval()(**inputs)
    assert all(execution_log.get_executed_gemms(layer.self_attn.in_proj_weight) for layer in model.body.layers)
    assert not counters["graph_break"]
    assert 0 < count_graphs() <= 2


class CacheReadingLayer(LlamaDecoderLayer):
    def forward(self, hidden_states, **kwargs):
        output = super().forward(hidden_states, **kwargs)
        (cache,) = (value for value in kwargs.values() if isinstance(value, transformers.Cache))
        return output / cache.get_seq_length(self.self_attn.layer_idx)


def read_cache_length(model):
    for layer in model.model.layers:
        layer.__class__ = CacheReadingLayer


def share_cache_layer(model):
    model.model.layers[1].self_attn.layer_idx = 0


@pytest.mark.parametrize(
    ("apply_change", "reason"),
    [(read_cache_length, "of its cache"), pytest.param(share_cache_layer, "not empty", marks=FULL)],
)
@torch.no_grad()
def test_deferred_cache_runner_falls_back_to_the_real_cache(caplog, apply_change, reason):
    caplog.set_level(logging.DEBUG, kv_cache.__name__)
    model = build_llama().eval()
    apply_change(model)
    expected = model(**make_batch())
    actual = fp8plan.compile(model, "bf16", example_inputs=make_batch() | {"use_cache": True})(**make_batch())
    assert compute_relative_error(actual.logits, expected.logits) < 0.02
    assert actual.past_key_values.get_seq_length() == expected.past_key_values.get_seq_length()
    (message,) = (record.getMessage() for record in caplog.records if record.name == kv_cache.__name__)
    assert message.startswith("a block runs eagerly from now on: ")
    assert reason in message


@pytest.mark.parametrize("use_cache", [len, list, lambda cache: cache[0], lambda cache: cache.layers])
def test_deferred_cache_runner_falls_back_on_any_use_but_update(use_cache):
    cache = transformers.DynamicCache()
    runner = kv_cache.DeferredCacheRunner()
    assert runner.run_block(cache, lambda args, _: use_cache(*args), lambda value: value, (cache,), {}) is cache


@pytest.mark.parametrize("error_type", [AttributeError, TypeError])
def test_deferred_cache_runner_propagates_an_error_of_the_block(error_type):
    def run_faulty_block(args, kwargs):
        raise error_type("a fault in the block")

    cache = transformers.DynamicCache()
    with pytest.raises(error_type, match="a fault in the block"):
        kv_cache.DeferredCacheRunner().run_block(cache, run_faulty_block, lambda _: None, (cache,), {})


def generate_logits(model, batch_size=3, **options):
    prompt = make_batch(device=model.device)["input_ids"][:batch_size, :20]
    options |= {"output_logits": True, "return_dict_in_generate": True, "pad_token_id": 0, "do_sample": False}
    return torch.stack(model.eval().generate(prompt, max_new_tokens=4, min_new_tokens=4, **options).logits)


def make_static_cache_options(**compile_options):
    """Return the options under which `generate` compiles the model, on any device."""
    config = transformers.CompileConfig(fullgraph=True, **compile_options)
    config._compile_all_devices = True
    return {"cache_implementation": "static", "compile_config": config}


def count_fp8_matmuls_in_training(model):
    train_steps(model.train(), torch.optim.AdamW(model.parameters()), 1)
    return fp8plan.verify(model).fp8_matmuls


@pytest.mark.usefixtures("fp8_from_16_tokens")
@pytest.mark.parametrize("build_model", [build_llama, pytest.param(build_gpt2, marks=FULL)])
def test_decode_fast_path_is_bitwise_equal_to_the_ordinary_path(device, count_graphs, monkeypatch, build_model):
    fast_path_flags = []
    model = fp8plan.compile(build_model().to(device), make_fp8_policy())
    embedding = functional.embedding

    def record_fast_path(*args):
        fast_path_flags.append(decode.should_skip_fp8_ops())
        return embedding(*args)

    monkeypatch.setattr(functional, "embedding", record_fast_path)
    actual = generate_logits(model)
    hook = model.lm_head.register_forward_hook(lambda *_: None)
    assert is_bitwise_equal(actual, generate_logits(model))
    # Neither a long prompt nor any step of a model with a hook takes the fast path.
    assert sum(fast_path_flags) / len(fast_path_flags) == 3 / 8
    assert count_graphs() == 0
    hook.remove()
    assert count_fp8_matmuls_in_training(model) > 0


@FULL
@pytest.mark.parametrize("variant", ["fp8", "below_min_tokens", "adapters"])
def test_generate_compiles_the_full_model_for_a_static_cache(device, count_graphs, request, variant):
    model = build_llama().to(device)
    if variant == "below_min_tokens":
        request.getfixturevalue("fp8_from_16_tokens")
    if variant == "adapters":
        peft = pytest.importorskip("peft")
        model = peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False))
    model = fp8plan.compile(model, make_fp8_policy("o3"))
    compile_options = {"backend": "aot_eager", "mode": None} if device == "cpu" else {}
    expected = generate_logits(model, sequence_bias=FORCED_TOKEN_BIAS)
    actual = generate_logits(model, sequence_bias=FORCED_TOKEN_BIAS, **make_static_cache_options(**compile_options))
    assert count_graphs() == 1
    assert compute_relative_error(actual, expected) < 0.08
    assert count_fp8_matmuls_in_training(model) == 15


@pytest.mark.usefixtures("fp8_from_16_tokens")
@pytest.mark.parametrize(("batch_size", "expected_linear_count"), [(1, 0), pytest.param(3, 15, marks=FULL)])
def test_gemv_decomposition_applies_only_to_a_single_token(device, count_graphs, batch_size, expected_linear_count):
    linear_nodes = []

    def record_linear_nodes(graph, inputs, **_):
        linear_nodes.extend(node for node in graph.graph.nodes if node.target is functional.linear)
        return torch._inductor.compile(graph, inputs) if device == "cuda" else graph

    model = build_llama(attention_bias=True).to(device, torch.bfloat16)
    for layer in model.model.layers:
        torch.nn.init.normal_(layer.self_attn.v_proj.bias, std=0.1)
    model = fp8plan.compile(model, make_fp8_policy())
    options = {"batch_size": batch_size, "sequence_bias": FORCED_TOKEN_BIAS}
    actual = generate_logits(model, **options, **make_static_cache_options(backend=record_linear_nodes, mode=None))
    assert count_graphs() == 1
    assert len(linear_nodes) == expected_linear_count
    assert compute_relative_error(actual, generate_logits(model, **options)) < 0.08
    assert count_fp8_matmuls_in_training(model) == 14
