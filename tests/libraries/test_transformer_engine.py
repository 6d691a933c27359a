import copy
import importlib.util

import pytest
import torch
from torch import nn
from transformers.modeling_outputs import CausalLMOutput

import fp8plan
from tests.support import (
    VOCAB_SIZE,
    assert_gradients_close,
    build_gpt2,
    build_llama,
    collect_gradients,
    make_batch,
    make_fp8_policy,
    train_steps,
)

IS_INSTALLED = importlib.util.find_spec("transformer_engine") is not None
requires_transformer_engine = pytest.mark.skipif(not IS_INSTALLED, reason="needs Transformer Engine")


def make_te_policy(scaling="current", **settings):
    return make_fp8_policy(backend="te", defaults={"matmul": {"scaling": scaling}}, **settings)


def test_te_backend_plan_names_unsupported_matmuls():
    rules = [{"match": "**.q_proj", "matmul": {"scaling": "row"}}, {"match": "lm_head", "matmul": "fp8"}]
    plan = fp8plan.analyze(build_llama(intermediate_size=40), make_te_policy("delayed", rules=rules), gpus=2)
    matmuls = {matmul.module.rpartition(".")[2]: matmul for matmul in plan.matmuls}
    assert {name for name, matmul in matmuls.items() if matmul.backend == "te"} == {"k_proj", "v_proj", "o_proj"}
    assert [matmuls[name].output for name in ("k_proj", "q_proj", "up_proj")] == ["delayed", "row", "tensor"]
    assert "multiples of 16" in matmuls["up_proj"].reason
    assert plan.get_collective_precisions("gather")[matmuls["k_proj"].weight] == "bf16"
    assert plan.get_collective_precisions("reduce")[matmuls["k_proj"].weight] == "fp8"
    assert "backend" in {
        change.role for change in fp8plan.diff(plan, fp8plan.analyze(build_llama(), make_fp8_policy())).changes
    }


def test_delayed_scaling_needs_the_te_backend():
    with pytest.raises(fp8plan.Fp8PlanError, match="Add `backend: te`"):
        fp8plan.analyze(build_llama(), make_fp8_policy(defaults={"matmul": {"scaling": "delayed"}}))


@pytest.mark.skipif(IS_INSTALLED, reason="Transformer Engine is installed")
def test_te_backend_error_names_the_missing_extra():
    with pytest.raises(fp8plan.Fp8PlanError, match="`te` extra"):
        fp8plan.compile(model := build_llama(), make_te_policy())
    assert model.dtype == torch.float32


def record_gemm_operands(model):
    """Run forward and backward, and return the first operand's type name for each GEMM of Transformer Engine."""
    extension = importlib.import_module("transformer_engine.pytorch.cpp_extensions.gemm").tex
    original_gemm = extension.generic_gemm
    operand_types = []

    def record_gemm(operand, *args, **kwargs):
        operand_types.append(type(operand).__name__)
        return original_gemm(operand, *args, **kwargs)

    model.zero_grad()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(extension, "generic_gemm", record_gemm)
        model(**make_batch(device="cuda")).loss.backward()
    return operand_types


@requires_transformer_engine
@pytest.mark.gpu
@pytest.mark.parametrize(
    ("build", "scaling", "count"),
    [
        (build_llama, "current", 14),
        (build_llama, "delayed", 14),
        (build_llama, "block", 14),
        (build_gpt2, "current", 8),
    ],
)
def test_te_backend_trains_an_unmodified_model(build, scaling, count):
    reference_model = build().cuda()
    model = fp8plan.compile(copy.deepcopy(reference_model), make_te_policy(scaling))
    record_gemm_operands(reference_model)
    record_gemm_operands(model)  # delayed scales need one step of history
    operand_types = record_gemm_operands(model)
    assert len(operand_types) == 3 * count
    assert all(name.startswith("Float8") and ("Block" in name) == (scaling == "block") for name in operand_types)
    assert_gradients_close(
        collect_gradients(model), collect_gradients(reference_model), tolerance=0.3, total_tolerance=0.2
    )
    assert list(model.state_dict()) == list(reference_model.state_dict())
    losses = train_steps(model, torch.optim.AdamW(model.parameters(), 2e-3), 12)
    assert losses[-1] < losses[0] - 0.5
    assert fp8plan.verify(model).fp8_matmuls == count


class TransformerEngineModel(nn.Module):
    def __init__(self, device="cuda"):
        import transformer_engine.pytorch as te

        super().__init__()
        torch.manual_seed(0)
        shared = {"hidden_dropout": 0.0, "attention_dropout": 0.0, "attn_input_format": "bshd", "device": device}
        like_llama = {"bias": False, "normalization": "RMSNorm", "activation": "swiglu", "fuse_qkv_params": True}
        self.blocks = nn.ModuleList(
            te.TransformerLayer(64, 128, 4, **shared, **options) for options in ({}, like_llama)
        )
        self.table, self.norm = nn.Embedding(VOCAB_SIZE, 64, device=device), te.LayerNorm(64, device=device)
        self.head = te.Linear(64, 272, device=device)
        self.register_buffer("angles", torch.rand(33, 1, 1, 16, device=device))

    def forward(self, input_ids, labels):
        x = self.table(input_ids)
        for block in self.blocks:
            x = block(x, rotary_pos_emb=self.angles)
        logits = self.head(self.norm(x))[:, :-1].flatten(0, 1)
        return CausalLMOutput(loss=nn.functional.cross_entropy(logits, labels[:, 1:].flatten()))


@requires_transformer_engine
@pytest.mark.gpu
def test_te_layer_with_split_weights_at_adjacent_addresses():
    import transformer_engine.pytorch as te

    model = nn.Sequential(te.Linear(64, 128, bias=False, parameters_split=("a", "b")))
    fp8plan.compile(model, make_fp8_policy(sensitive=[]), example_inputs=(x := torch.randn(32, 64, device="cuda")))
    expected = model(x)
    joined = torch.cat([parameter.detach() for parameter in model.parameters()])
    for parameter, part in zip(model.parameters(), joined.chunk(2), strict=True):
        parameter.data = torch.from_dlpack(part)  # the same memory, as a buffer of its own
    assert torch.equal(model(x), expected)
    assert fp8plan.verify(model).fp8_matmuls == 2


@requires_transformer_engine
@pytest.mark.gpu
@pytest.mark.parametrize("scaling", ["current", "delayed", "block"])
def test_te_layers_get_the_planned_precision_and_state(scaling):
    reference_model = TransformerEngineModel()
    rules = [{"match": "blocks.1.self_attention.proj", "matmul": "bf16"}]
    model = fp8plan.compile(
        TransformerEngineModel(), make_fp8_policy(defaults={"matmul": {"scaling": scaling}}, rules=rules)
    )
    record_gemm_operands(reference_model)
    record_gemm_operands(model)
    operand_types = record_gemm_operands(model)
    assert sum(name.startswith("Float8") for name in operand_types) == 3 * 7
    assert_gradients_close(
        collect_gradients(model), collect_gradients(reference_model), tolerance=0.3, total_tolerance=0.2
    )
    optimizer = torch.optim.AdamW(model.parameters(), 2e-3)  # `verify` counts its state only while it is alive
    losses = train_steps(model, optimizer, 12)
    assert losses[-1] < losses[0] - 0.5
    plan = fp8plan.plan_of(model)
    result = fp8plan.verify(model)
    assert result.fp8_matmuls == 9
    assert result.state_bytes == plan.memory.state_bytes
    assert {matmul.module: matmul.kind for matmul in plan.matmuls}["head"] == "head"
