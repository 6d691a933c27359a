"""The engines on several nodes, each with its own `torchrun`. The kernel's TCP counters give the bytes between them."""

import contextlib
import os
import socket
import struct
import sys
from functools import cache
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch import distributed, nn
from torch.distributed import fsdp
from transformers.modeling_outputs import CausalLMOutput

import fp8plan
from fp8plan.runtime.distributed import topology
from tests.engines.scenarios import compute_mean_losses, run_training
from tests.engines.trainers import TRAINERS
from tests.support import make_fp8_policy

pytestmark = pytest.mark.full

TWO_NODES = (2, 2)
WIDTH = 512
BLOCK_COUNT = 3
TCP_INFO_BYTES_RECEIVED_OFFSET = 128
ENGINES = ["ddp", "fsdp1", "fsdp2", "hsdp", "zero0", "zero1", "zero2", "zero3"]
TRAINING_OPTIONS = {"step_count": 3, "batch_size": 24, "eager": True, "checkpointing": False}


class LinearStack(nn.Module):
    """A model in which every parameter is sent in FP8."""

    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.Linear(WIDTH, WIDTH, bias=False), nn.GELU()) for _ in range(BLOCK_COUNT)
        )

    def forward(self, input_ids, labels):
        hidden = nn.functional.one_hot(input_ids, WIDTH).float()
        for block in self.blocks:
            hidden = hidden + block(hidden)
        return CausalLMOutput(loss=hidden.float().square().mean())


def read_received_bytes():
    """Return the bytes that each TCP connection of this process has received, by its local and its peer's port."""
    counts = {}
    for descriptor in os.listdir("/proc/self/fd"):
        if not Path("/proc/self/fd", descriptor).is_socket():
            continue
        with contextlib.suppress(OSError), socket.fromfd(int(descriptor), socket.AF_INET, socket.SOCK_STREAM) as copy:
            info = copy.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 256)
            (count,) = struct.unpack_from("Q", info, TCP_INFO_BYTES_RECEIVED_OFFSET)
            counts[copy.getsockname()[1], copy.getpeername()[1]] = count
    return counts


@contextlib.contextmanager
def count_received_bytes(counts_by_phase, phase):
    distributed.barrier()
    before = read_received_bytes()
    distributed.barrier()
    yield
    distributed.barrier()
    counts_by_phase[phase] = {ports: count - before.get(ports, 0) for ports, count in read_received_bytes().items()}


@torch.compiler.set_stance("force_eager")
def count_step_traffic(engine):
    """Return what each connection receives in each phase of the second step. Weights are all-gathered only once."""
    input_ids = torch.arange(8)[None] + distributed.get_rank()
    model = fp8plan.compile(LinearStack(), make_fp8_policy("o3"), example_inputs=(input_ids, input_ids))
    options = {}
    if engine == "fsdp1":
        options = {"sharding_strategy": fsdp.ShardingStrategy.SHARD_GRAD_OP}
    elif engine in ("fsdp2", "hsdp"):
        options = {"reshard_after_forward": False}
    elif engine.startswith("zero"):
        options = {"train_batch_size": 4, "gradient_accumulation_steps": 1}
    trainer = TRAINERS[engine](model, "cpu", **options)
    is_deepspeed = engine.startswith("zero")
    counts = {}
    for _ in range(2):
        with count_received_bytes(counts, "forward"):
            loss = trainer.compute_loss(input_ids)
        with count_received_bytes(counts, "backward"):
            trainer.wrapped_model.backward(loss) if is_deepspeed else loss.backward()
        with count_received_bytes(counts, "step"):
            trainer.wrapped_model.step() if is_deepspeed else trainer.update_weights()
    assert fp8plan.verify(model).fp8_matmuls == BLOCK_COUNT
    return counts


def compute_bytes_per_parameter(counts_by_rank, phase):
    """Return the bytes for each parameter that leave the busier of the two nodes in `phase`."""
    nodes = [counts_by_rank[:2], counts_by_rank[2:]]
    totals = []
    for senders, receivers in (nodes, nodes[::-1]):
        connections = {ports[::-1] for counts in senders for ports in counts[phase]}
        totals.append(
            sum(count for counts in receivers for ports, count in counts[phase].items() if ports in connections)
        )
    return max(totals) / (BLOCK_COUNT * WIDTH**2)


@pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's TCP counters")
@pytest.mark.parametrize(
    ("engine", "expected_crossings"),
    [
        ("ddp", (0, 2, 0)),  # an all-reduce is a reduction and an all-gather
        ("fsdp1", (1, 1, 0)),
        ("fsdp2", (1, 1, 0)),
        ("hsdp", (0, 2, 0)),
        ("zero0", (0, 2, 0)),
        ("zero1", (0, 1, 1)),
        ("zero2", (0, 1, 1)),
        ("zero3", (1, 1, 0)),
    ],
)
def test_collectives_send_each_fp8_value_between_two_nodes_once(run_on_ranks, engine, expected_crossings):
    counts_by_rank = run_on_ranks(TWO_NODES, count_step_traffic, engine=engine)
    for phase, crossings in zip(("forward", "backward", "step"), expected_crossings, strict=True):
        actual = compute_bytes_per_parameter(counts_by_rank, phase)
        assert 0.5 * crossings <= actual <= max(0.55 * crossings, 0.02), phase


@cache
def train_reference(device):
    return run_training("single", device=device, **TRAINING_OPTIONS)


def train_on_nodes(engine, **options):
    if engine.startswith("zero"):
        options["train_batch_size"] = TRAINING_OPTIONS["batch_size"]
    return run_training(engine, **TRAINING_OPTIONS, **options)


def assert_matches_single_process(results, device):
    expected = train_reference(device)
    assert compute_mean_losses(results) == pytest.approx(expected.losses, rel=0.01)
    assert results[0].grad_norms == pytest.approx(expected.grad_norms, rel=0.05)
    for result in results:
        assert result.plan.gpus == len(results)
        assert result.verify_result.fp8_matmuls == 15
        assert result.weights_hash == results[0].weights_hash
        assert result.replicas_hash == results[0].replicas_hash


@pytest.mark.parametrize("engine", ENGINES)
def test_engine_on_two_nodes_matches_single_process(run_on_ranks, engine, device):
    """Marked `gpu`, this also runs on four NCCL ranks that share it."""
    results = run_on_ranks(TWO_NODES, train_on_nodes, engine=engine, device=device)
    assert results[0].plan.forecast.step.traffic.nodes == 2
    assert_matches_single_process(results, device)


def train_on_uneven_nodes(engine):
    """Train as if a launcher had started two ranks on one node and the third on another."""
    with (
        mock.patch.dict(os.environ, GROUP_RANK=str(distributed.get_rank() // 2), GROUP_WORLD_SIZE="2"),
        mock.patch.object(topology, "_node_ids_by_group", {}) as node_ids_by_group,
    ):
        result = train_on_nodes(engine)
    assert {len(set(node_ids)) for node_ids in node_ids_by_group.values()} == {2}
    return result


@pytest.mark.parametrize("engine", ["ddp", "fsdp1", "fsdp2", "zero2", "zero3"])
def test_engine_on_uneven_nodes_matches_single_process(run_on_ranks, engine):
    assert_matches_single_process(run_on_ranks(3, train_on_uneven_nodes, engine=engine), "cpu")
