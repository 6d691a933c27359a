"""Finds out which ranks of a process group share a node."""

import hashlib
import os
import socket
from collections.abc import Hashable, Sequence
from weakref import WeakKeyDictionary

import torch
from torch import distributed
from torch.distributed import ProcessGroup

from fp8plan.plan.routing import DEFAULT_GPUS_PER_NODE

_NODE_RANK_VARIABLES = ("GROUP_RANK", "CROSS_RANK")
"""Set by `torchrun` and by DeepSpeed's launcher. Under any other launcher, the host name identifies the node."""
_NODE_COUNT_VARIABLES = ("GROUP_WORLD_SIZE", "CROSS_SIZE", "SLURM_STEP_NUM_NODES")

_node_ids_by_group: WeakKeyDictionary[ProcessGroup, list[int]] = WeakKeyDictionary()
"""Process-wide, so that a rank that re-plans alone does not repeat the collective that fills it."""


class Topology:
    """The ranks of `group` on each node. `node_ids` has a value for each rank, which is equal within a node."""

    def __init__(self, group: ProcessGroup, node_ids: Sequence[Hashable]) -> None:
        self.group = group
        self.rank = distributed.get_rank(group)
        self.world_size = len(node_ids)
        ranks_by_node_id: dict[Hashable, list[int]] = {}
        for rank, node_id in enumerate(node_ids):
            ranks_by_node_id.setdefault(node_id, []).append(rank)
        self.nodes = list(ranks_by_node_id.values())
        self.local_ranks = ranks_by_node_id[node_ids[self.rank]]
        """The ranks on this rank's node, including this one."""

    def find_relays(self, node: list[int]) -> dict[int, int]:
        """Return, for every rank, the member of `node` that exchanges messages with it.

        The members take the ranks of other nodes in turn. With equal nodes, a rank therefore meets only those with its
        own local rank, which a rail-optimized network connects to one switch.
        """
        remote_ranks = [rank for other_node in self.nodes if other_node is not node for rank in other_node]
        relays = {rank: node[index % len(node)] for index, rank in enumerate(remote_ranks)}
        return relays | {rank: rank for rank in node}

    def find_remote_relays(self) -> list[int]:
        """Return the member of each other node that `find_relays` assigns to this rank."""
        local_index = self.local_ranks.index(self.rank)
        node_index = self.nodes.index(self.local_ranks)
        position = sum(map(len, self.nodes[:node_index])) + local_index
        return [node[position % len(node)] for node in self.nodes if node is not self.local_ranks]


def discover_topology(group: ProcessGroup | None, device: torch.device) -> Topology:
    """Return the topology of `group`, whose collectives run on `device`. The first call for a group is a collective."""
    group = group or distributed.group.WORLD
    assert group is not None
    if group not in _node_ids_by_group:
        _node_ids_by_group[group] = _exchange_node_ids(group, device)
    return Topology(group, _node_ids_by_group[group])


def estimate_ranks_per_node(group: ProcessGroup | None) -> int:
    """Return how many ranks of `group` share a node on average, for the planner.

    This starts no collective, and gives the same result on every rank even if the nodes differ in size.
    """
    if not distributed.is_initialized():
        return DEFAULT_GPUS_PER_NODE
    ranks = distributed.get_process_group_ranks(group or distributed.group.WORLD)
    stride = abs(ranks[1] - ranks[0]) if len(ranks) > 1 else 1
    return max(_estimate_processes_per_node() // stride, 1)


def _estimate_processes_per_node() -> int:
    node_count = _read_first_variable(_NODE_COUNT_VARIABLES)
    return -(-distributed.get_world_size() // int(node_count)) if node_count else DEFAULT_GPUS_PER_NODE


def _exchange_node_ids(group: ProcessGroup, device: torch.device) -> list[int]:
    ranks = distributed.get_process_group_ranks(group)
    if len(ranks) == 1 or distributed.get_backend(group) == "fake":  # a fake group's collectives send no data
        processes_per_node = _estimate_processes_per_node()
        return [rank // processes_per_node for rank in ranks]
    # Both parts count, because a scheduler may start one single-node launcher on each host.
    node_name = f"{socket.gethostname()}/{_read_first_variable(_NODE_RANK_VARIABLES)}"
    node_id = torch.tensor([int.from_bytes(hashlib.sha256(node_name.encode()).digest()[:7], "big")], device=device)
    node_ids = node_id.new_empty(len(ranks), 1)
    distributed.all_gather(list(node_ids), node_id, group=group)
    return node_ids.view(-1).tolist()


def _read_first_variable(names: Sequence[str]) -> str | None:
    return next((os.environ[name] for name in names if name in os.environ), None)
