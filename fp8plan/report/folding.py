"""Folds similar dotted names into one pattern, so that 80 identical blocks need one row of a report."""

from collections import defaultdict
from collections.abc import Hashable, Iterable
from typing import Generic, NamedTuple, TypeVar

ValueT = TypeVar("ValueT", bound=Hashable)


class FoldedEntry(NamedTuple, Generic[ValueT]):
    """`names` that share one `value`, and their `pattern`, such as `layers.[0-2,5].mlp.{gate,up}_proj`."""

    pattern: str
    value: ValueT
    names: list[str]


def fold_names(entries: Iterable[tuple[str, ValueT]]) -> list[FoldedEntry[ValueT]]:
    """Merge the (name, value) `entries` with equal values whose names differ only in indices and in the leaf module."""
    names_by_template: dict[tuple[tuple[str | None, ...], ValueT], list[str]] = defaultdict(list)
    for name, value in entries:
        template = tuple(None if component.isdecimal() else component for component in name.split("."))
        names_by_template[template, value].append(name)

    siblings: dict[tuple[str, str, ValueT], dict[str, list[str]]] = defaultdict(dict)
    for (template, value), names in names_by_template.items():
        columns = zip(*(name.split(".") for name in names), strict=True)
        components = [
            _format_index_ranges(map(int, column)) if component is None else component
            for component, column in zip(template, columns, strict=True)
        ]
        leaf_index = _find_leaf_index(components)
        leaf = components[leaf_index]
        suffix = "".join(f".{component}" for component in components[leaf_index + 1 :])
        prefix = "".join(f"{component}." for component in components[:leaf_index])
        siblings[prefix, suffix, value][leaf] = names

    folded_entries = []
    for (prefix, suffix, value), names_by_leaf in siblings.items():
        pattern = f"{prefix}{_format_alternatives(list(names_by_leaf))}{suffix}"
        all_names = [name for names in names_by_leaf.values() for name in names]
        folded_entries.append(FoldedEntry(pattern, value, all_names))
    return folded_entries


def _find_leaf_index(components: list[str]) -> int:
    """Return the index of the layer's own name, which only a parameter's name or PEFT's submodules may follow."""
    for index, component in enumerate(components[1:]):
        if component == "base_layer" or component.startswith("lora_"):
            return index
    has_parameter_name = len(components) > 1 and components[-1] in ("weight", "bias")
    return len(components) - (2 if has_parameter_name else 1)


def _format_alternatives(names: list[str]) -> str:
    """Return `{q,k,v}_proj` for the `names` `q_proj`, `k_proj` and `v_proj`."""
    if len(names) == 1:
        return names[0]
    suffix = f"_{names[0].rpartition('_')[2]}"
    if not all(name.endswith(suffix) for name in names):
        suffix = ""
    return "{" + ",".join(name.removesuffix(suffix) for name in names) + "}" + suffix


def _format_index_ranges(indices: Iterable[int]) -> str:
    """Return `[0-2,5]` for the `indices` 0, 1, 2 and 5. A single index has no brackets."""
    sorted_indices = sorted(set(indices))
    if len(sorted_indices) == 1:
        return str(sorted_indices[0])
    ranges: list[list[int]] = []
    for index in sorted_indices:
        if ranges and ranges[-1][-1] == index - 1:
            ranges[-1].append(index)
        else:
            ranges.append([index])
    return "[" + ",".join(f"{span[0]}-{span[-1]}" if len(span) > 1 else str(span[0]) for span in ranges) + "]"
