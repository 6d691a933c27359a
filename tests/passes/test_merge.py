"""`merge_sibling_linears`, and the blocks in which it must not change the results."""

import peft
import pytest
import torch
from torch import nn
from torch.nn import functional

import fp8plan
from fp8plan.kernels.cast import CAST_OP
from fp8plan.kernels.matmul import SCALED_MM_OP, ScaledMmArgs
from fp8plan.ops.library import FP8_LINEAR_OP
from tests.passes.support import (
    REFERENCE_TOLERANCES,
    assert_step_matches_eager,
    compile_copy,
    find_calls,
    run_training_step,
    shares_training_steps,
)
from tests.support import (
    GatedBlock,
    ResidualNet,
    assert_gradients_close,
    build_bert,
    build_llama,
    collect_gradients,
    compute_relative_error,
    make_batch,
    make_fp8_policy,
)


def test_llama_blocks_compile_once_into_four_merged_matmuls(graphs):
    model = fp8plan.compile(build_llama(num_hidden_layers=3), make_fp8_policy())
    state_dict_keys = list(model.state_dict())
    model(**make_batch()).loss.backward()
    forward_graph, backward_graph = graphs
    assert not find_calls(forward_graph, FP8_LINEAR_OP)
    weight_counts = [len(ScaledMmArgs(*node.args).weights) for node in find_calls(forward_graph, SCALED_MM_OP)]
    assert weight_counts == [3, 1, 2, 1]
    assert len(find_calls(backward_graph, SCALED_MM_OP)) == 8
    assert state_dict_keys == list(build_llama(num_hidden_layers=3).state_dict())
    assert fp8plan.verify(model).fp8_matmuls == 21


@shares_training_steps
def test_merged_outputs_that_only_attention_reads_are_not_copied(get_training_step, device):
    step = get_training_step(build_bert, "o2", device)
    assert_step_matches_eager(step, loss_tolerance=0.08)
    assert not find_calls(step.graphs[0], torch.ops.aten.clone.default)


def test_lora_adapters_are_merged_and_frozen_fp8_weights_are_not_cast(device, graphs):
    config = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
    model = fp8plan.compile(peft.get_peft_model(build_llama().to(device), config), make_fp8_policy("o3"))
    step = run_training_step(model, make_batch(device=device))
    assert_step_matches_eager(step, loss_tolerance=0.15, tolerances=REFERENCE_TOLERANCES)
    assert len(find_calls(graphs[0], torch.ops.aten.mm.default)) == 4 + 7  # merged down-projections, up-projections
    assert len(find_calls(graphs[0], CAST_OP)) == 4


class MutatedInputBlock(GatedBlock):
    def __init__(self, *sizes):
        super().__init__(*sizes)
        self.gate.requires_grad_(False)  # otherwise backward would need the input before its mutation
        self.up.requires_grad_(False)

    def forward(self, x):
        normalized = self.norm(x)
        gate = self.gate(normalized)
        normalized.mul_(-2)
        return x + self.down(gate * self.up(normalized))


class MutatedOutputBlock(GatedBlock):
    def forward(self, x):
        return x + self.down(functional.relu(self.gate(x), inplace=True) * self.up(x))


class ViewedOutputBlock(GatedBlock):
    def forward(self, x):
        return x + self.down((self.gate(x).view(-1) * self.up(x).view(-1)).view(*x.shape[:-1], -1))


class NoGradBlock(GatedBlock):
    def forward(self, x):
        with torch.no_grad():
            gate = self.gate(x)
        return x + self.down(gate * self.up(x))


class GraphBreakBlock(GatedBlock):
    def forward(self, x):
        gate = self.gate(x)
        torch._dynamo.graph_break()
        return x + self.down(torch.tanh(gate) * self.up(x))


class CheckpointedBlock(GatedBlock):
    def forward(self, x):
        return torch.utils.checkpoint.checkpoint(super().forward, x, use_reentrant=False)


class FunctionalMatmulBlock(nn.Module):
    """Multiplies by parameters that belong to no `nn.Linear`."""

    def __init__(self, width, intermediate_width):
        super().__init__()
        self.gate_weight = nn.Parameter(torch.randn(intermediate_width, width) / 6)
        self.up_weight = nn.Parameter(torch.randn(intermediate_width, width) / 6)
        self.down_weight = nn.Parameter(torch.randn(intermediate_width, width) / 6)
        self.scale = nn.Identity()

    def forward(self, x):
        return x + (functional.linear(x, self.gate_weight).relu() * (x @ self.up_weight.T)) @ self.down_weight


@pytest.mark.parametrize(
    "block_class",
    [
        MutatedInputBlock,
        MutatedOutputBlock,
        ViewedOutputBlock,
        NoGradBlock,
        GraphBreakBlock,
        CheckpointedBlock,
        FunctionalMatmulBlock,
    ],
)
def test_merge_preserves_results_and_fp8_in_unusual_blocks(block_class):
    x = torch.randn(4, 9, 32)
    reference_model = ResidualNet(block=block_class)
    model = compile_copy(reference_model, "o3")
    for module in (reference_model, model):
        module(x).square().mean().backward()
    assert compute_relative_error(model(x), reference_model(x)) < 0.12
    assert_gradients_close(
        collect_gradients(model), collect_gradients(reference_model), tolerance=0.4, total_tolerance=0.25
    )
    assert fp8plan.verify(model).fp8_matmuls == 7
