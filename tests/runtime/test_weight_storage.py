"""The tensors that engines attach to gathered weights."""

import torch
from torch import nn

from fp8plan.runtime.parameters import registry, weight_storage


def test_get_matmul_operands_traces_gathered_weight_without_graph_break():
    layer = nn.Linear(16, 4, bias=False)
    layer.weight = nn.Parameter(torch.ones(4, 16).to(torch.float8_e4m3fn))
    assert weight_storage.get_gathered_weight(layer.weight) is None
    weight_storage.mark_gathered(layer.weight, torch.ones(4, 1))

    def get_layer_operands():
        return weight_storage.get_matmul_operands(layer, "weight", layer.weight)

    grad_proxy, (qdata, scale) = torch.compile(get_layer_operands, backend="eager", fullgraph=True)()
    gathered_weight = weight_storage.get_gathered_weight(layer.weight)
    assert grad_proxy is gathered_weight.grad_proxy
    assert qdata is gathered_weight.qdata
    assert scale is gathered_weight.scale


def test_get_parameter_returns_shard_of_gathered_parameter():
    layer = nn.Linear(16, 4)
    sharded_parameter = nn.Parameter(torch.ones(2, 16))
    registry.set_persistent_parameter(layer.weight, sharded_parameter)
    assert registry.get_parameter(layer, "weight") is sharded_parameter
    assert registry.get_parameter(layer, "bias") is layer.bias
