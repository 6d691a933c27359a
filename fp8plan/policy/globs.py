"""Globs over dotted names: `*` matches within one component, and `**` matches any number of components."""

from collections.abc import Iterator
from fnmatch import fnmatchcase
from functools import cache


@cache
def _split_pattern(pattern: str) -> tuple[str, ...]:
    return tuple(pattern.split("."))


def iter_prefixes(name: str) -> Iterator[str]:
    """Yield `a`, `a.b` and `a.b.c` for the `name` "a.b.c". Yield nothing for the root's empty name."""
    components = name.split(".") if name else []
    return (".".join(components[: index + 1]) for index in range(len(components)))


def matches_glob(pattern: str, name: str) -> bool:
    """Return whether `pattern` matches `name` or a module that contains it."""
    components = name.split(".")
    matched_lengths = {0}  # the lengths of the prefixes of `components` that the pattern matches so far
    for pattern_component in _split_pattern(pattern):
        if pattern_component == "**":
            matched_lengths = set(range(min(matched_lengths), len(components) + 1))
        else:
            matched_lengths = {
                length + 1
                for length in matched_lengths
                if length < len(components) and fnmatchcase(components[length], pattern_component)
            }
        if not matched_lengths:
            return False
    return True
