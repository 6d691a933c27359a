"""The routes of the collectives and the flat gradient reducer, on six gloo ranks that are split into nodes.

The ranks import no engine, so they are forked from one interpreter, and run all cases at once.
"""

import multiprocessing
import os
import random
from concurrent.futures import ProcessPoolExecutor
from datetime import timedelta
from itertools import accumulate
from unittest import mock

import pytest
import torch
from torch import distributed

from fp8plan.plan import routing
from fp8plan.runtime.distributed.all_gather import ByteAllGather, wait_for_works
from fp8plan.runtime.distributed.collectives import Communicator
from fp8plan.runtime.distributed.flat_buckets import FlatLayout, FlatMember
from fp8plan.runtime.distributed.flat_reducer import FlatGradientReducer
from fp8plan.runtime.distributed.reduction_stream import ReductionStream
from fp8plan.runtime.distributed.shards import ShardSpec, compute_shard_bounds
from fp8plan.runtime.distributed.topology import discover_topology

WORLD_SIZE = 6
CPU = torch.device("cpu")
NODE_RANKS = ["000000", "000111", "000011", "001122", "000112", "012012", "001234", "012345"]
"""For each layout, the node of each rank."""
TENSORS = {"large": (9000, "fp8"), "tiny": (2, "fp8"), "ragged": (129, "fp8"), "bf16": (704, "bf16")}
GATHER_SIZES = [48, 0, 700, 5, 48, 130]
MEMBER_LENGTHS = [1500, 7, 640, 640, 33, 2100, 900]
MEMBER_POSITIONS = [-1.5, 0.0, 1.0, 2.0, 3.0, 4.0, 4.5]
PARTITION_SIZE = 1000
MEMBER_OFFSETS = list(accumulate((length + 3 for length in MEMBER_LENGTHS[:-1]), initial=0))


def create_values(rank, seed, length):
    """Return small integers, whose sums are exact in bf16."""
    return torch.randint(-6, 7, (length,), generator=torch.Generator().manual_seed(100 * seed + rank)).bfloat16()


def sum_values(seed, length):
    return sum(create_values(rank, seed, length).float() for rank in range(WORLD_SIZE))


def run_all_reduce(group, precision=None):
    specs = [
        ShardSpec(name, precision or planned, compute_shard_bounds(length, WORLD_SIZE, -(-length // WORLD_SIZE)))
        for name, (length, planned) in TENSORS.items()
    ]
    tensors = [create_values(distributed.get_rank(), 0, length) for length, _ in TENSORS.values()]
    Communicator().all_reduce(specs, tensors, group, 0.5)
    return [tensor.tolist() for tensor in tensors]


def run_byte_gather(topology, is_quantized):
    all_gather = ByteAllGather(topology, GATHER_SIZES, is_quantized)
    buffer = torch.zeros(all_gather.buffer_size, dtype=torch.uint8)
    buffer[all_gather.local_range] = topology.rank + 1
    wait_for_works(all_gather.start_transfers(buffer))
    return buffer[: sum(GATHER_SIZES)].tolist()


def has_gradient(rank, seed):
    return (rank + seed) % 5 != 0


def run_flat_reducer(topology, precision):
    """Return the partition after each of two steps, in which every rank has its own order and subset of gradients."""
    members = []
    for length, offset, position in zip(MEMBER_LENGTHS, MEMBER_OFFSETS, MEMBER_POSITIONS, strict=True):
        spec = ShardSpec("", precision, compute_shard_bounds(length, WORLD_SIZE, PARTITION_SIZE, offset))
        members.append(FlatMember(torch.zeros(length, dtype=torch.bfloat16), spec, position))
    layouts = [FlatLayout(members, PARTITION_SIZE, 800, topology)]
    reducer = FlatGradientReducer(layouts, Communicator(), topology, ReductionStream(None), CPU, torch.float32, 1.0)
    generator = random.Random(topology.rank)
    partitions = []
    for _ in range(2):
        for micro_batch in range(2):
            for index in generator.sample(range(len(members)), len(members)):
                seed = 2 * index + micro_batch
                if has_gradient(topology.rank, seed):
                    members[index].parameter.grad = create_values(topology.rank, seed, MEMBER_LENGTHS[index])
                    reducer.add_gradient(members[index].parameter)
            reducer.finish_backward()
        partitions.append(reducer.collect_partitions()[0].tolist())
    return partitions


def run_cases(rank, store_path):
    torch.set_num_threads(1)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    timeout = timedelta(seconds=120)
    distributed.init_process_group("gloo", f"file://{store_path}", timeout, WORLD_SIZE, rank)
    results = {}
    for node_ranks in NODE_RANKS:
        os.environ["GROUP_RANK"] = node_ranks[rank]
        group = distributed.new_group(timeout=timeout)
        topology = discover_topology(group, CPU)
        result = results[node_ranks] = {"nodes": topology.nodes}
        result["all_reduce"] = run_all_reduce(group)
        result["bf16_all_reduce"] = run_all_reduce(group, "bf16")
        with mock.patch.object(routing, "MAX_MESSAGE_BYTES", 4000):
            result["chunked_all_reduce"] = run_all_reduce(group)
        result["gathers"] = [run_byte_gather(topology, is_quantized) for is_quantized in (False, True)]
        result["fp8_partitions"] = run_flat_reducer(topology, "fp8")
        with mock.patch.object(routing, "MAX_BUCKET_ELEMENTS", 400):  # three rounds
            result["bf16_partitions"] = run_flat_reducer(topology, "bf16")
    distributed.barrier()
    distributed.destroy_process_group()
    return results


@pytest.fixture(scope="module")
def results_by_rank(tmp_path_factory):
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__])
    store_path = tmp_path_factory.mktemp("routes") / "store"
    with ProcessPoolExecutor(WORLD_SIZE, context) as executor:
        return list(executor.map(run_cases, range(WORLD_SIZE), [store_path] * WORLD_SIZE))


@pytest.fixture(params=NODE_RANKS)
def node_ranks(request):
    return request.param


@pytest.fixture
def results(results_by_rank, node_ranks):
    return [results[node_ranks] for results in results_by_rank]


pytestmark = pytest.mark.xdist_group("routes")


def compute_error(actual, expected):
    return (torch.as_tensor(actual) - expected).norm() / expected.norm()


def test_discover_topology_groups_ranks_by_the_launchers_node(results, node_ranks):
    expected = [[rank for rank, other in enumerate(node_ranks) if other == node] for node in sorted(set(node_ranks))]
    assert [result["nodes"] for result in results] == [expected] * WORLD_SIZE


def test_all_reduce_gives_the_same_sum_on_all_ranks(results):
    assert all(result["all_reduce"] == results[0]["all_reduce"] for result in results)
    for actual, (length, precision) in zip(results[0]["all_reduce"], TENSORS.values(), strict=True):
        assert compute_error(actual, 0.5 * sum_values(0, length)) <= (0.05 if precision == "fp8" else 0)


def test_all_reduce_in_bf16_is_exact_for_small_integers(results):
    expected = [(0.5 * sum_values(0, length)).tolist() for length, _ in TENSORS.values()]
    assert [result["bf16_all_reduce"] for result in results] == [expected] * WORLD_SIZE


def test_all_reduce_in_chunks_gives_the_same_values(results):
    assert all(result["chunked_all_reduce"] == result["all_reduce"] for result in results)


def test_byte_all_gather_delivers_uneven_ranges(results):
    expected = [rank + 1 for rank, size in enumerate(GATHER_SIZES) for _ in range(size)]
    assert [result["gathers"] for result in results] == [[expected, expected]] * WORLD_SIZE


@pytest.mark.parametrize(("key", "tolerance"), [("bf16_partitions", 0), ("fp8_partitions", 0.05)])
def test_flat_gradient_reducer_ignores_order_and_absence_of_gradients(results, key, tolerance):
    for step in range(2):
        flat_sum = torch.tensor([value for result in results for value in result[key][step]])
        for index, (length, offset) in enumerate(zip(MEMBER_LENGTHS, MEMBER_OFFSETS, strict=True)):
            expected = sum(
                create_values(rank, seed, length).float()
                for rank in range(WORLD_SIZE)
                for seed in (2 * index, 2 * index + 1)
                if has_gradient(rank, seed)
            )
            assert compute_error(flat_sum[offset : offset + length], expected) <= tolerance, index
