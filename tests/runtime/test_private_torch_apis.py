"""These tests fail when torch moves or changes a private name behind the optimizer, the weights or the gradients."""

import pytest
import torch
from torch import distributed, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard
from torch.testing._internal.distributed.fake_pg import FakeStore

from fp8plan.runtime.compat import backward_order, dispatcher, dtensor, hooks


@pytest.fixture
def mesh():
    """A mesh of two ranks, as rank 0 sees it. It has no peer, and cannot communicate."""
    distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=2)
    yield init_device_mesh("cpu", (2,))
    distributed.destroy_process_group()


def no_op_hook(*_):
    pass


def test_has_state_dict_post_hook_finds_registered_hook():
    module = nn.Identity()
    assert not hooks.has_state_dict_post_hook(module, no_op_hook)
    module.register_state_dict_post_hook(no_op_hook)
    assert hooks.has_state_dict_post_hook(module, no_op_hook)


def test_has_load_state_dict_pre_hook_finds_registered_hook():
    module = nn.Identity()
    module.register_load_state_dict_pre_hook(print)
    assert not hooks.has_load_state_dict_pre_hook(module, no_op_hook)
    module.register_load_state_dict_pre_hook(no_op_hook)
    assert hooks.has_load_state_dict_pre_hook(module, no_op_hook)


def test_add_foreach_type_enables_foreach_clipping_until_undone():
    called_functions = []

    class CustomGrad(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            called_functions.append(func)
            return super().__torch_function__(func, types, args, kwargs)

    grads = [torch.ones(4).as_subclass(CustomGrad)]
    undo = dispatcher.add_foreach_type(CustomGrad)
    nn.utils.get_total_norm(grads)
    undo()
    assert called_functions.count(torch._foreach_norm) == 1
    nn.utils.get_total_norm(grads)
    assert called_functions.count(torch._foreach_norm) == 1


def test_override_autograd_kernel_intercepts_op_until_undone():
    intercepted_calls = []

    def record_call(*args):
        intercepted_calls.append(args)
        dispatcher.UNSCALE_OP(*args)

    grad = torch.ones(1)
    undo = dispatcher.override_autograd_kernel(dispatcher.UNSCALE_OP, record_call, "AutogradCPU")
    try:
        dispatcher.UNSCALE_OP([grad], torch.zeros(1), torch.tensor(0.5))
    finally:
        undo()
    dispatcher.UNSCALE_OP([grad], torch.zeros(1), torch.tensor(0.5))
    assert len(intercepted_calls) == 1
    assert grad == 0.25


def test_prioritize_node_runs_older_node_first():
    leaf = torch.ones(1, requires_grad=True)
    older = leaf * 2
    newer = leaf * 3
    order = []
    older.register_hook(lambda _: order.append("older"))
    newer.register_hook(lambda _: order.append("newer"))
    backward_order.prioritize_node(older.grad_fn)
    (older + newer).backward()
    assert order == ["older", "newer"]


@pytest.mark.parametrize("shape", [(4,), (4, 6), (4, 1, 3), (4, 0, 3)], ids=str)
def test_create_dtensor_wraps_shard_with_contiguous_strides(mesh, shape):
    local_shard = torch.ones(2, *shape[1:])
    tensor = dtensor.create_dtensor(local_shard, mesh, [Shard(0)], shape)
    assert tensor.shape == shape
    assert tensor.stride() == torch.empty(shape).stride()
    assert dtensor.get_local_shard(tensor) is local_shard


def test_replace_local_shard_changes_values_and_dtype(mesh):
    parameter = nn.Parameter(dtensor.create_dtensor(torch.ones(2, 6), mesh, [Shard(0)], (4, 6)))
    dtensor.replace_local_shard(parameter, torch.zeros(2, 6, dtype=torch.bfloat16))
    result = parameter.detach() + 2
    assert result.dtype == torch.bfloat16
    assert (result.to_local() == 2).all()


def test_set_local_shard_changes_values(mesh):
    tensor = dtensor.create_dtensor(torch.ones(2), mesh, [Shard(0)], (4,))
    dtensor.set_local_shard(tensor, torch.zeros(2))
    assert not tensor.to_local().any()
