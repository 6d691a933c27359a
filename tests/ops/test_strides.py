import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from fp8plan.ops.strides import compute_contiguous_strides


@pytest.mark.parametrize("shape", [(), (5,), (2, 3, 4), (2, 1, 4), (2, 0, 4)])
def test_compute_contiguous_strides_matches_torch(shape):
    assert compute_contiguous_strides(shape) == torch.empty(shape).stride()


def test_compute_contiguous_strides_adds_no_guard():
    shape_env = ShapeEnv()
    tensor = FakeTensorMode(shape_env=shape_env).from_tensor(torch.empty(2, 3, 4), static_shapes=False)
    guard_count = len(shape_env.guards)
    strides = compute_contiguous_strides(tensor.shape)
    assert isinstance(strides[0], torch.SymInt)
    assert len(shape_env.guards) == guard_count
