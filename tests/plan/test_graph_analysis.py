"""Tests that matmuls, parameters and blocks are classified from the traced graph, not from their names."""

import peft
import pytest
import torch
import transformers
from torch import nn
from torch.nn import functional

import fp8plan
from tests.support import GatedBlock, ResidualNet, build_bert, build_gpt2, build_llama, make_batch, make_fp8_policy

SIZES = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2, "vocab_size": 99}


def get_sensitive_kinds(plan):
    return {matmul.name: matmul.kind for matmul in plan.matmuls if matmul.kind != "linear"}


class MisleadingNames(nn.Module):
    """A mixture of experts with LoRA, in which each name suggests the wrong kind."""

    def __init__(self):
        super().__init__()
        self.q_proj = nn.Linear(32, 4)
        self.lm_head = nn.Linear(32, 32)
        self.router = nn.Linear(32, 32)
        self.up = nn.Linear(32, 4, bias=False)
        self.down = nn.Linear(4, 32, bias=False)
        self.lora_A = nn.Linear(32, 64)
        self.bias = nn.Parameter(torch.ones(32))

    def forward(self, x):
        weights = self.q_proj(x).float().softmax(-1).topk(2).values
        x = x + weights[..., :1] * self.lm_head(x)
        x = self.router(x) + self.down(self.up(functional.dropout(x, 0.1))) * 2
        return self.lora_A(x).log_softmax(-1)


def test_analyze_classifies_sensitive_matmuls_despite_misleading_names():
    plan = fp8plan.analyze(MisleadingNames(), make_fp8_policy(), example_inputs=torch.ones(3, 32))
    assert get_sensitive_kinds(plan) == {"q_proj": "router", "up": "adapter", "down": "adapter", "lora_A": "head"}
    assert [matmul.module for matmul in plan.matmuls if matmul.precision == "fp8"] == ["lm_head", "router"]
    assert {tensor.name: tensor.momentum for tensor in plan.tensors}["q_proj.weight"] == "fp32"


def test_analyze_classifies_adapters_whose_rank_equals_the_width_of_the_values():
    model = build_llama()
    rank = model.model.layers[0].self_attn.v_proj.out_features
    model = peft.get_peft_model(model, peft.LoraConfig(r=rank, target_modules=["v_proj"]))
    plan = fp8plan.analyze(model, make_fp8_policy(), example_inputs=make_batch())
    assert [matmul.kind for matmul in plan.matmuls if "lora" in matmul.module] == ["adapter"] * 4


def test_analyze_reaches_disabled_adapters():
    model = peft.get_peft_model(build_llama(), peft.LoraConfig(target_modules=["v_proj"]))
    with model.disable_adapter():
        plan = fp8plan.analyze(model, make_fp8_policy(), example_inputs=make_batch())
        assert model.get_model_status().enabled is False
    assert [matmul.kind for matmul in plan.matmuls if "lora" in matmul.module] == ["adapter"] * 4


def build_bert_classifier():
    return transformers.BertForSequenceClassification(transformers.BertConfig(**SIZES))


def build_gemma2():
    return transformers.Gemma2ForCausalLM(transformers.Gemma2Config(**SIZES, num_key_value_heads=1, head_dim=16))


def build_mixtral():
    return transformers.MixtralForCausalLM(transformers.MixtralConfig(**SIZES, num_key_value_heads=1))


@pytest.mark.parametrize(
    ("build_model", "expected_kinds", "expected_matmul_count"),
    [
        pytest.param(build_llama, {"lm_head": "head"}, 15, id="llama"),
        pytest.param(lambda: build_llama(attn_implementation="eager"), {"lm_head": "head"}, 15, id="eager-attention"),
        pytest.param(lambda: build_llama().model, {}, 14, id="llama-backbone"),
        pytest.param(build_gpt2, {"lm_head": "head"}, 9, id="gpt2"),
        pytest.param(build_bert, {"cls.predictions.decoder": "head"}, 14, id="bert"),
        pytest.param(build_bert_classifier, {"classifier": "head"}, 14, id="bert-classifier"),
        pytest.param(build_gemma2, {"lm_head": "head"}, 15, id="gemma2"),
        pytest.param(
            build_mixtral,
            {"model.layers.0.mlp.gate": "router", "model.layers.1.mlp.gate": "router", "lm_head": "head"},
            15,
            id="mixtral",
        ),
    ],
)
def test_analyze_classifies_transformers_architectures(build_model, expected_kinds, expected_matmul_count):
    plan = fp8plan.analyze(build_model(), make_fp8_policy())
    assert get_sensitive_kinds(plan) == expected_kinds
    assert len(plan.matmuls) == expected_matmul_count
    assert len(plan.blocks) == 2
    assert {"embedding", "norm"} <= {op.kind for op in plan.ops}
    assert {"embedding", "norm"} <= {tensor.kind for tensor in plan.tensors}
    assert all(entry.reason for entry in (*plan.matmuls, *plan.tensors, *plan.ops))


@pytest.mark.parametrize("build_model", [build_llama, build_gpt2, build_bert])
def test_analyze_is_independent_of_batch_mode_and_device(build_model):
    policy = make_fp8_policy("o3")
    expected = fp8plan.analyze(build_model(), policy)
    assert fp8plan.analyze(build_model().eval(), policy, example_inputs=make_batch(shape=(5, 3))) == expected
    with torch.device("meta"):
        meta_model = build_model()
    assert fp8plan.analyze(meta_model, policy) == expected


def test_analyze_keeps_frozen_weight_in_bf16_if_the_model_reads_its_dtype():
    config = transformers.T5Config(vocab_size=99, d_model=32, d_kv=16, d_ff=64, num_layers=1, num_heads=2)
    plan = fp8plan.analyze(transformers.T5EncoderModel(config).requires_grad_(False), make_fp8_policy("o3"))
    *_, up_projection, down_projection = (tensor for tensor in plan.tensors if tensor.kind == "linear")
    assert up_projection.weight == "fp8"
    assert down_projection.weight == "bf16"
    assert "reads its dtype" in down_projection.reason


class ReorderedBlocks(ResidualNet):
    """A model that runs its blocks in another order than it lists them."""

    def __init__(self):
        super().__init__()
        self.blocks.append(GatedBlock(32, 64))

    def forward(self, x):
        return self.out(self.blocks[0](self.blocks[2](self.blocks[1](x))))


def test_find_blocks_numbers_blocks_in_execution_order():
    policy = make_fp8_policy(rules=[{"match": {"block": [0, -1]}, "matmul": "bf16"}])
    plan = fp8plan.analyze(ReorderedBlocks(), policy, example_inputs=torch.ones(1, 32))
    assert plan.blocks == ("blocks.1", "blocks.2", "blocks.0")
    assert {matmul.module.rpartition(".")[0] for matmul in plan.matmuls if matmul.precision == "fp8"} == {"blocks.2"}


class EveryMatmulForm(nn.Module):
    """A model that multiplies by a weight in each way that the analysis distinguishes."""

    def __init__(self):
        super().__init__()
        for name in ("linear", "right", "transposed", "einsum", "sliced", "computed", "left"):
            self.register_parameter(name, nn.Parameter(torch.randn(16, 16)))
        self.stacked = nn.Parameter(torch.randn(2, 16, 16))
        self.attention = nn.MultiheadAttention(16, 2)
        self.conv = nn.Conv1d(16, 16, 1)
        self.out = nn.Linear(16, 4)

    def forward(self, x):
        x = functional.linear(x, self.linear) @ self.right @ self.transposed.T
        x = torch.einsum("bti,oi->bto", x, self.einsum) @ self.sliced[:, :16].flip(0)[:16] @ self.computed.tanh()
        x = self.conv(torch.bmm(self.left @ x, self.stacked))
        return self.out(self.attention(x @ x.mT, x, x)[0])


def test_compile_runs_each_matmul_form_in_fp8_or_gives_a_reason(eager):
    model = fp8plan.compile(EveryMatmulForm(), make_fp8_policy())
    model(torch.randn(2, 16, 16)).sum().backward()
    plan = fp8plan.plan_of(model)
    assert fp8plan.verify(model).fp8_matmuls == 7
    matrix_names = {name for name, parameter in model.named_parameters() if parameter.ndim > 1}
    assert {matmul.weight for matmul in plan.matmuls} == matrix_names
    reasons = {matmul.weight: matmul.reason for matmul in plan.matmuls if matmul.precision == "bf16"}
    assert "computed" in reasons["sliced"]
    assert "computed" in reasons["computed"]
    assert "not a matrix" in reasons["stacked"]
    assert "convolutions" in reasons["conv.weight"]
    assert "product" in {op.kind for op in plan.ops}
