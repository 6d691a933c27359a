"""Checks that all ranks have the same plan. With different plans, their messages would have different sizes."""

import hashlib
from typing import Any, NamedTuple

import torch
from torch import distributed
from torch.distributed import ProcessGroup

from fp8plan.plan.diff import diff
from fp8plan.plan.plan import Plan

_IGNORED_FIELDS: dict[str, Any] = {
    "matmuls": {"__all__": {"reason"}},
    "tensors": {"__all__": {"reason"}},
    "ops": True,
    "memory": True,
    "forecast": True,
}
"""The explanations and estimates of a plan, which may differ between ranks. The format is pydantic's `exclude`."""


class _RankReport(NamedTuple):
    rank: int
    known_mismatch: str | None
    plan: Plan


def find_plan_mismatch(plan: Plan, known_mismatch: str | None, group: ProcessGroup, device: torch.device) -> str | None:
    """Return a description of how the plans of the ranks in `group` differ, or `None` if they are the same.

    This is a collective. The ranks exchange a hash, and complete plans only if the hashes differ. If any rank passes a
    `known_mismatch` from another group, every rank returns that.
    """
    plan_hash = hashlib.sha256(plan.model_dump_json(exclude=_IGNORED_FIELDS).encode()).digest()
    digest = torch.tensor([known_mismatch is not None, *plan_hash], dtype=torch.uint8, device=device)
    digests = [torch.empty_like(digest) for _ in range(distributed.get_world_size(group))]
    distributed.all_gather(digests, digest, group=group)
    if known_mismatch is None and all(torch.equal(digest, other) for other in digests):
        return None

    reports: list[Any] = [None] * len(digests)
    distributed.all_gather_object(reports, _RankReport(distributed.get_rank(), known_mismatch, plan), group=group)
    for report in reports:
        if report.known_mismatch is not None:
            return report.known_mismatch
    index = next(index for index, other in enumerate(digests) if not torch.equal(digests[0], other))
    return _describe_mismatch(reports[0], reports[index])


def _describe_mismatch(first: _RankReport, second: _RankReport) -> str:
    message = f"ranks {first.rank} and {second.rank} have different plans"
    changes = diff(first.plan, second.plan).changes
    if not changes:
        return message
    change = changes[0]
    return f"{message}: {change.name} has {change.role} {change.before} against {change.after}"
