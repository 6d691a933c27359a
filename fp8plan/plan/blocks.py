"""Finds a model's repeated blocks: the units that are compiled, collapsed in reports and numbered in rules."""

from collections import Counter
from collections.abc import Iterable, Sequence
from enum import IntEnum

from torch import nn

from fp8plan.policy.globs import iter_prefixes
from fp8plan.trace.wrapping import get_original_class

_CONTAINERS = (nn.ModuleList, nn.Sequential, nn.ModuleDict)


class _Priority(IntEnum):
    """The reasons to take a module for a block, strongest first."""

    REPEATED_IN_CONTAINER = 0
    IN_MODULE_LIST = 1
    REPEATED = 2


def find_blocks(model: nn.Module, called_modules: Sequence[str], matmul_modules: Iterable[str]) -> tuple[str, ...]:
    """Return the outermost modules that contain a matmul and have a sibling of their class, in execution order.

    `called_modules` names the modules that ran, in order, and `matmul_modules` those that ran a weight matmul. Siblings
    in a container take priority: an encoder and a decoder may share a class, but their layers are the blocks.
    """
    modules = dict(model.named_modules())
    matmul_ancestors = {prefix for name in matmul_modules for prefix in iter_prefixes(name)}
    keys_by_candidate = {
        name: (name.rpartition(".")[0], get_original_class(modules[name]))
        for name in called_modules
        if name in matmul_ancestors and _is_composite(modules[name])
    }
    sibling_counts = Counter(keys_by_candidate.values())

    ranked = []
    for name, (parent_name, module_class) in keys_by_candidate.items():
        priority = _get_priority(modules[parent_name], is_repeated=sibling_counts[parent_name, module_class] > 1)
        if priority is not None:
            ranked.append((priority, name.count("."), name))

    blocks: set[str] = set()
    block_ancestors: set[str] = set()
    for _priority, _depth, name in sorted(ranked):
        is_inside_block = not blocks.isdisjoint(iter_prefixes(name))
        if not is_inside_block and name not in block_ancestors:
            blocks.add(name)
            block_ancestors.update(iter_prefixes(name))
    return tuple(name for name in called_modules if name in blocks)


def _is_composite(module: nn.Module) -> bool:
    """Return whether `module` has submodules or several weight matrices, unlike a single linear layer."""
    has_children = next(module.children(), None) is not None
    return has_children or sum(parameter.ndim > 1 for parameter in module.parameters()) > 1


def _get_priority(parent: nn.Module, is_repeated: bool) -> _Priority | None:
    if is_repeated and isinstance(parent, _CONTAINERS):
        return _Priority.REPEATED_IN_CONTAINER
    if isinstance(parent, nn.ModuleList):
        return _Priority.IN_MODULE_LIST
    return _Priority.REPEATED if is_repeated else None
