import torch
from torch import nn
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

import fp8plan
from tests.support import build_llama, make_fp8_policy


class FlexBlock(nn.Module):
    def __init__(self):
        super().__init__()
        self.query = nn.Linear(64, 64)
        self.key_value = nn.Linear(64, 64)
        self.out = nn.Linear(64, 64)

    def forward(self, x, block_mask):
        query = self.query(x).unflatten(-1, (4, 16)).transpose(1, 2)
        key, value = self.key_value(x).unflatten(-1, (4, 16)).transpose(1, 2).chunk(2, 1)
        attended = flex_attention(query, key, value, block_mask=block_mask, enable_gqa=True)
        return x + self.out(attended.transpose(1, 2).flatten(2))


def test_analyze_traces_through_flex_attention():
    block_mask = create_block_mask(lambda batch, head, query, key: query >= key, None, None, 16, 16, device="cpu")
    plan = fp8plan.analyze(FlexBlock(), make_fp8_policy(), example_inputs=(torch.randn(1, 16, 64), block_mask))
    assert [(matmul.name, matmul.calls) for matmul in plan.matmuls] == [("query", 1), ("key_value", 1), ("out", 1)]
    assert "attention" in {op.kind for op in plan.ops}


def test_analyze_plans_a_transformers_model_with_flex_attention():
    plan = fp8plan.analyze(build_llama(attn_implementation="flex_attention"), make_fp8_policy())
    assert sum(matmul.precision == "fp8" for matmul in plan.matmuls) == 14
