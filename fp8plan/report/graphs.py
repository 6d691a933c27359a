"""Renders a block's FX graphs: as text with a diff for each pass, and as an SVG diagram."""

import difflib
from collections.abc import Sequence
from dataclasses import dataclass, field

from rich.console import Group, RenderableType
from rich.text import Text

from fp8plan.plan.rewrites import Op, Rewrite
from fp8plan.report.html import render_template
from fp8plan.report.terminal import create_text, join_sections

_MAX_LABEL_LENGTH = 46


@dataclass
class _Box:
    """A node of the diagram: one op, or a sequence of elementwise ops."""

    kind: str
    op_labels: list[str] = field(default_factory=list)
    source_indices: set[int] = field(default_factory=set)
    """The indices of the boxes whose outputs this box reads."""

    @property
    def label(self) -> str:
        label = ", ".join(dict.fromkeys(self.op_labels))
        return label if len(label) <= _MAX_LABEL_LENGTH else f"{label[: _MAX_LABEL_LENGTH - 1]}…"


def render_graph_report(block_name: str, rewrites: Sequence[Rewrite]) -> RenderableType:
    """List each graph but the joint one before its first pass, then the lines that each pass adds and removes."""
    sections = []
    seen_graphs = set()
    for graph_name, pass_name, ops_before, ops_after in rewrites:
        if graph_name not in seen_graphs and graph_name != "joint":
            listing = [create_text(f"  {line}") for line in _format_ops(ops_before)]
            sections.append(Group(create_text(f"{block_name}: the {graph_name} graph", "bold"), *listing))
        seen_graphs.add(graph_name)
        changed_lines = _diff_ops(ops_before, ops_after)
        title = f"{pass_name}, on the {graph_name} graph"
        if not changed_lines:
            title += ": no change"
        sections.append(Group(create_text(title, "bold"), *changed_lines))
    return join_sections(sections)


def _format_ops(ops: Sequence[Op]) -> list[str]:
    return [f"{op.name} = {op.target}({op.arguments})" for op in ops if op.kind != "input"]


def _diff_ops(ops_before: Sequence[Op], ops_after: Sequence[Op]) -> list[Text]:
    changed_lines = []
    for line in difflib.unified_diff(_format_ops(ops_before), _format_ops(ops_after), n=0):
        if not line.startswith(("---", "+++", "@@")):
            sign = line[0]
            changed_lines.append(create_text(f"{sign} {line[1:]}", "green" if sign == "+" else "red"))
    return changed_lines


def render_graph_svg(block_name: str, rewrites: Sequence[Rewrite]) -> str:
    """Return an SVG document with three columns: the traced graph, and the final forward and backward graphs."""
    final_ops = {rewrite.graph: rewrite.after for rewrite in rewrites}
    columns = {"as traced": _create_boxes(rewrites[0].before)}
    for graph_name in ("forward", "backward"):
        if graph_name in final_ops:
            columns[f"{graph_name}, after the passes"] = _create_boxes(final_ops[graph_name])
    row_count = max(len(boxes) for boxes in columns.values())
    return render_template("graph.svg", block_name=block_name, columns=columns, row_count=row_count)


def _create_boxes(ops: Sequence[Op]) -> list[_Box]:
    """Convert `ops` to boxes. Inputs and views get no box, and consecutive elementwise ops share one."""
    boxes: list[_Box] = []
    producer_indices: dict[str, set[int]] = {}
    for op in ops:
        source_indices = {index for source in op.sources for index in producer_indices[source]}
        if op.kind in ("input", "view"):
            producer_indices[op.name] = source_indices
            continue
        extends_last_box = op.kind == "elementwise" and bool(boxes) and boxes[-1].kind == "elementwise"
        if not extends_last_box:
            boxes.append(_Box(op.kind))
        box_index = len(boxes) - 1
        boxes[box_index].op_labels.append(op.label)
        boxes[box_index].source_indices |= source_indices - {box_index}
        producer_indices[op.name] = {box_index}
    return boxes
