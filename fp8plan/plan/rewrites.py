"""A record of how the passes changed a block's graphs, which can be rendered without torch."""

from typing import Literal, NamedTuple


class Op(NamedTuple):
    """One node of an FX graph."""

    name: str
    target: str
    arguments: str
    label: str
    """The short text that a diagram shows."""
    sources: tuple[str, ...]
    """The names of the input nodes."""
    kind: Literal["input", "fp8", "view", "elementwise", "other"]


class Rewrite(NamedTuple):
    """The nodes of a graph before and after one pass."""

    graph: str
    """`traced`, `joint`, `forward` or `backward`."""
    name: str
    """The name of the pass."""
    before: tuple[Op, ...]
    after: tuple[Op, ...]
