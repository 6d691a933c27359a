"""`HostSyncDetector` finds each op that waits for the device. On a GPU, torch's sync debug mode is the reference."""

import pytest
import torch
from torch.nn import functional

from fp8plan.runtime.cuda_graphs.host_sync import HostSyncDetector


def assign_masked(x):
    x.clone()[x > 0] = x.flatten()[:1].expand(x.numel())


def run_backward(compute_output):
    """Return a function that runs the forward and backward of `compute_output`."""

    def compute_gradient(x):
        with torch.inference_mode(False), torch.autograd.set_multithreading_enabled(False):
            leaf = x.clone().requires_grad_()
            return torch.autograd.grad(compute_output(leaf).sum(), leaf)

    return compute_gradient


def read_gradient_in_backward(x):
    output = x * 2
    output.register_hook(lambda grad: grad * grad.sum().item())
    return output


def run_grouped_mm_fallback(x):
    offsets = torch.arange(4, 9, 4, dtype=torch.int32, device=x.device)
    return torch._grouped_mm(x, x.expand(2, 8, 8).contiguous(), offsets)  # only bf16 has a native kernel


@torch.library.custom_op("fp8plan_test::scale_by_sum", mutates_args=())
def scale_by_sum(x: torch.Tensor) -> torch.Tensor:
    return x * x.sum().item()


SYNCHRONIZING = {
    "item": lambda x: x.sum().item(),
    "bool": lambda x: bool(x.sum() > 0),
    "equal": lambda x: torch.equal(x, x + 1),
    "nonzero": torch.nonzero,
    "where": lambda x: torch.where(x > 0),
    "boolean_index": lambda x: x[x > 0],
    "boolean_assignment": assign_masked,
    "masked_select": lambda x: x.masked_select(x > 0),
    "masked_fill_tensor": lambda x: x.masked_fill(x > 0, x.sum()),
    "unique": torch.unique,
    "bincount": lambda x: x.flatten().long().bincount(),
    "repeat_interleave": lambda x: x.repeat_interleave(x[0].long() + 1, 0),
    "tensor_from_data": lambda x: torch.tensor([1.0, 2.0], device=x.device),
    "inverse": lambda x: torch.linalg.inv(torch.eye(2, device=x.device)),
    "grouped_mm_fallback": run_grouped_mm_fallback,
    "custom_op": scale_by_sum,
    "backward_hook": run_backward(read_gradient_in_backward),
    "cumprod_backward": run_backward(lambda x: x.cumprod(0)),
}
TRANSFERS = {
    "to_device": lambda x: torch.ones(2).to(x.device),
    "copy_from_host": lambda x: x.clone().copy_(torch.ones(8, 8)),
    "to_host": torch.Tensor.cpu,
    "tolist": torch.Tensor.tolist,
    "list_index": lambda x: x[[0, 2]],
    "host_index": lambda x: x[torch.arange(2)],
}
ASYNCHRONOUS = {
    "arithmetic": lambda x: (x * 2 + 1).sum() // 2,
    "cast": lambda x: x.to(torch.bfloat16),
    "integer_index": lambda x: x[x[0].long()],
    "masked_fill_scalar": lambda x: x.masked_fill(x > 0, 1.0),
    "inductor_seeds": lambda x: torch.ops.aten.randint.low_out(0, 9, [1], out=x.new_empty(1, dtype=torch.long)),
    "dropout": run_backward(lambda x: torch.native_dropout(x, 0.5, True)[0]),
    "sort": run_backward(lambda x: x.sort().values.cumsum(0)),
    "vector_norm": torch.linalg.vector_norm,
    "linear": run_backward(lambda x: functional.linear(x, x, x[0])),
    "layer_norm": run_backward(lambda x: functional.layer_norm(x, (8,), x[0], x[1])),
    "embedding": run_backward(lambda x: functional.embedding(x[0].long(), x)),
    "cross_entropy": run_backward(lambda x: functional.cross_entropy(x, x[0].long())),
    "attention": run_backward(lambda x: functional.scaled_dot_product_attention(*[x.bfloat16()[None, None]] * 3)),
}


def make_input(device):
    return torch.rand(8, 8, device=device) + 1


def find_synchronizing_op(function, x):
    with HostSyncDetector(x.device.type) as detector:
        function(x)
    return detector.synchronizing_op


@pytest.mark.parametrize("grad_mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("case", SYNCHRONIZING)
def test_host_sync_detector_finds_reads_of_values(device, case, grad_mode):
    if case == "grouped_mm_fallback" and device == "cpu":
        pytest.skip("the fallback copies its offsets to the CPU, where they already are")
    with grad_mode():
        assert find_synchronizing_op(SYNCHRONIZING[case], make_input(device)) is not None


@pytest.mark.parametrize("case", ["to_device", "copy_from_host"])
def test_host_sync_detector_finds_copies_to_another_device(case):
    assert find_synchronizing_op(TRANSFERS[case], make_input("meta")) is not None


@pytest.mark.gpu
@pytest.mark.parametrize("case", TRANSFERS)
def test_host_sync_detector_finds_transfers(case):
    assert find_synchronizing_op(TRANSFERS[case], make_input("cuda")) is not None


@pytest.mark.parametrize("grad_mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("case", ASYNCHRONOUS)
def test_host_sync_detector_accepts_asynchronous_ops(device, case, grad_mode):
    with grad_mode():
        assert find_synchronizing_op(ASYNCHRONOUS[case], make_input(device)) is None


def test_host_sync_detector_ignores_reads_of_host_tensors():
    with HostSyncDetector("cuda") as detector:
        torch.tensor([1, 2]).unique().sum().item()
    assert detector.synchronizing_op is None


@pytest.mark.gpu
@pytest.mark.parametrize("case", ASYNCHRONOUS)
def test_sync_debug_mode_agrees_on_asynchronous_ops(case):
    x = make_input("cuda")
    torch.cuda.set_sync_debug_mode("error")
    try:
        ASYNCHRONOUS[case](x)
    finally:
        torch.cuda.set_sync_debug_mode("default")
