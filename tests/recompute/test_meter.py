"""`CudaMemoryMeter`, on the statistics of a mocked allocator and of the real one."""

from unittest import mock

import pytest
import torch

from fp8plan.runtime.recompute import meter

GIB = 2**30


def test_cuda_memory_meter_subtracts_other_processes_pools_and_fragments_and_rarely_queries_the_driver():
    stats = {"reserved_bytes": {"all": {"current": 30 * GIB}}, "inactive_split_bytes": {"all": {"current": GIB}}}
    segments = [
        {"device": 0, "segment_pool_id": (0, 0), "total_size": 20 * GIB, "allocated_size": GIB},
        {"device": 0, "segment_pool_id": (0, 1), "total_size": 10 * GIB, "allocated_size": 7 * GIB},
        {"device": 1, "segment_pool_id": (0, 1), "total_size": 10 * GIB, "allocated_size": 0},
    ]
    mem_get_info = mock.Mock(return_value=(30 * GIB, 80 * GIB))
    with (
        mock.patch.object(meter.time, "monotonic", return_value=0.0),
        mock.patch.multiple(
            torch.cuda,
            is_current_stream_capturing=lambda: False,
            memory_stats_as_nested_dict=lambda _: stats,
            memory_snapshot=lambda: segments,
            get_per_process_memory_fraction=lambda _: 1.0,
            mem_get_info=mem_get_info,
        ),
    ):
        cuda_meter = meter.CudaMemoryMeter(torch.device("cuda", 0))
        capacities = [cuda_meter.read_capacity() for _ in range(3)]
    # Other processes hold 20 GiB, and are left 10 more. 3 GiB are idle in a private pool.
    assert capacities == [(80 - 20 - 10 - 3 - 1) * GIB] * 3
    assert mem_get_info.call_count == 1


@pytest.mark.gpu
def test_cuda_memory_meter_follows_the_allocator():
    cuda_meter = meter.create_meter(torch.device("cuda"))
    allocated_bytes = cuda_meter.read_usage().allocated_bytes
    tensor = torch.empty(2**30, dtype=torch.uint8, device="cuda")
    assert cuda_meter.read_usage() == (allocated_bytes + tensor.nbytes, torch.cuda.max_memory_allocated())
    assert tensor.nbytes < cuda_meter.read_capacity() < torch.cuda.mem_get_info()[1]
