"""Each test fails when torch moves or changes a private name behind `runtime/compat`."""

import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounter
from torch.overrides import TorchFunctionMode
from torch.testing._internal.two_tensor import TwoTensor

from fp8plan.runtime.compat import autograd, guards, modes, tensor_ops


def test_backward_state_tells_autograd_grad_from_backward():
    events = []
    x = torch.ones(1, requires_grad=True)
    y = x * 2

    @y.register_hook
    def record_state(_):
        autograd.enqueue_backward_callback(lambda: events.append("end"))
        events.append((autograd.is_graph_retained(), autograd.is_accumulating_all_grads()))

    torch.autograd.grad(y.sum(), x, retain_graph=True)
    y.sum().backward()
    assert events == [(True, False), "end", (False, True), "end"]


def test_get_grad_hooks_lists_both_kinds_of_hook():
    x = torch.ones(1, requires_grad=True)
    x.register_post_accumulate_grad_hook(print)
    x.register_hook(torch.neg)
    assert autograd.get_grad_hooks(x) == [torch.neg, print]
    assert autograd.get_post_accumulate_hooks(x) == [print]


def test_has_saved_tensors_hooks_detects_offloading():
    assert not autograd.has_saved_tensors_hooks()
    with torch.autograd.graph.save_on_cpu():
        assert autograd.has_saved_tensors_hooks()


def test_skip_autograd_dispatch_creates_ordinary_tensors_without_history():
    x = torch.ones(2, requires_grad=True)
    with autograd.skip_autograd_dispatch():
        y = x * 2
    assert y.grad_fn is None
    assert not y.is_inference()
    assert (x * 2).grad_fn is not None


@pytest.mark.parametrize("create_alias", [lambda x: x[1:], lambda x: x.data, torch.Tensor.detach])
def test_get_storage_use_count_counts_each_alias(create_alias):
    x = torch.ones(2)
    initial_count = guards.get_storage_use_count(x)
    alias = create_alias(x)
    assert guards.get_storage_use_count(x) == initial_count + 1
    del alias
    assert guards.get_storage_use_count(x) == initial_count


def test_module_tables_are_the_live_dicts():
    module = nn.BatchNorm1d(2)
    replacement = torch.ones(2)
    guards.get_parameter_table(module)["weight"] = replacement
    guards.get_buffer_table(module)["running_mean"] = replacement
    assert module.weight is replacement
    assert module.running_mean is replacement


def test_dict_version_guard_fails_only_while_a_value_differs():
    table = {"training": True}
    guard = guards.DictVersionGuard([table])
    table["training"] = False
    assert not guard.is_unchanged()
    table["training"] = True
    assert guard.is_unchanged()


@pytest.mark.parametrize("kind", ["forward_hook", "forward_pre_hook", "full_backward_hook", "full_backward_pre_hook"])
def test_module_hook_guard_detects_each_kind_of_hook(kind):
    module = nn.Identity()
    guard = guards.ModuleHookGuard([module])
    assert not guard.has_hooks()
    with getattr(module, f"register_{kind}")(print):
        assert guard.has_hooks()
    assert not guard.has_hooks()


def test_module_hook_guard_detects_a_global_hook():
    guard = guards.ModuleHookGuard([])
    with nn.modules.module.register_module_forward_hook(print):
        assert guard.has_hooks()


def test_get_version_counter_counts_writes_through_a_view():
    x = torch.ones(2)
    version = tensor_ops.get_version_counter(x)
    x[1:].zero_()
    assert tensor_ops.get_version_counter(x) == version + 1


def test_create_unowned_alias_shares_memory_without_a_reference(device):
    x = torch.arange(6.0, device=device).view(2, 3).t()[1:]
    initial_count = guards.get_storage_use_count(x)
    alias = tensor_ops.create_unowned_alias(x)
    assert alias.data_ptr() == x.data_ptr()
    assert torch.equal(alias, x)
    assert guards.get_storage_use_count(x) == initial_count


@pytest.mark.parametrize("tensor_count", [1, 5])
def test_tensor_list_ops_copy_add_and_clone(tensor_count):
    sources = [torch.full((2,), index + 1.0) for index in range(tensor_count)]
    targets = [torch.zeros(2) for _ in sources]
    tensor_ops.copy_tensors(targets, sources)
    tensor_ops.add_tensors(targets, sources)
    for clone, target, source in zip(tensor_ops.clone_tensors(targets), targets, sources, strict=True):
        assert torch.equal(clone, 2 * source)
        assert clone.data_ptr() != target.data_ptr()


class CallCountingMode(TorchFunctionMode):
    call_count = 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        self.call_count += 1
        return func(*args, **(kwargs or {}))


def test_suspend_function_mode_leaves_other_modes_active():
    with CallCountingMode() as outer, CallCountingMode() as suspended, CallCountingMode() as inner:
        with modes.suspend_function_mode(suspended):
            torch.ones(1)
        torch.ones(1)
    assert outer.call_count == 2
    assert suspended.call_count == 1
    assert inner.call_count == 2


class OpRecordingMode(modes.RuntimeDispatchMode):
    def __init__(self):
        super().__init__()
        self.ops = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.ops.append(func)
        tensors = [arg for arg in args if isinstance(arg, torch.Tensor)]
        return modes.run_backend_kernel(self, func, tensors, args, kwargs or {})


def test_runtime_dispatch_mode_reuses_compiled_code():
    counter = CompileCounter()
    compiled = torch.compile(lambda x: x + 1 if torch.compiler.is_compiling() else x, backend=counter)
    x = torch.zeros(1)
    compiled(x)
    with OpRecordingMode() as mode:
        output = compiled(x)
    assert output.item() == 1
    assert counter.frame_count == 1
    assert torch.ops.aten.add.Tensor in mode.ops


def test_run_backend_kernel_shows_nested_ops_to_the_mode():
    x = torch.arange(3)
    mask = x > 0
    with OpRecordingMode() as mode:
        torch.ops.aten.masked_fill(x, mask, x[1])
    assert torch.ops.aten._local_scalar_dense.default in mode.ops


def test_bind_op_arguments_names_positional_arguments():
    arguments = modes.bind_op_arguments(torch.ops.aten.copy_.default, ("a", "b"), {"non_blocking": True})
    assert arguments == {"self": "a", "src": "b", "non_blocking": True}


def test_has_python_dispatch_detects_a_wrapper_subclass():
    assert modes.has_python_dispatch(TwoTensor(torch.ones(1), torch.ones(1)))
    assert not modes.has_python_dispatch(nn.Parameter(torch.ones(1)))


def test_is_higher_order_op_tells_cond_from_an_aten_op():
    assert modes.is_higher_order_op(torch.ops.higher_order.cond)
    assert not modes.is_higher_order_op(torch.ops.aten.add.Tensor)
