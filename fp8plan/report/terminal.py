"""Renders the reports for a terminal, with rich."""

from collections.abc import Iterable, Sequence

import rich.table
from rich.console import Group, RenderableType
from rich.padding import Padding
from rich.text import Text

from fp8plan.plan.check_results import CheckResult, MonitorReport
from fp8plan.plan.diff import PlanDiff
from fp8plan.plan.explain import Explanation
from fp8plan.plan.plan import Plan
from fp8plan.report import summaries, tables
from fp8plan.report.formatting import escape_unprintable

_MAX_CHECK_ROWS = 12
_MAX_MONITOR_ROWS = 5


def create_text(text: str, style: str = "") -> Text:
    """Return `text` as literal text. A user's names must be read neither as rich markup nor as escape sequences."""
    return Text(escape_unprintable(text), style)


def render_table(table: tables.Table) -> rich.table.Table:
    rich_table = rich.table.Table(box=None, pad_edge=False, header_style="bold")
    for index, header in enumerate(table.headers):
        is_numeric = index in table.numeric_columns
        rich_table.add_column(create_text(header), justify="right" if is_numeric else "left", overflow="fold")
    for row in table.rows:
        cells = (create_text(cell, "green" if cell.startswith("fp8") else "") for cell in row)
        rich_table.add_row(*cells, style="bold" if row[0] in table.bold_labels else "")
    return rich_table


def _render_section(title: str, lines: Iterable[RenderableType]) -> RenderableType:
    """Return a bold `title` above the indented `lines`."""
    return Group(create_text(title, "bold"), Padding(Group(*lines), (0, 0, 0, 2), expand=False))


def join_sections(sections: Sequence[RenderableType]) -> RenderableType:
    """Return `sections` with a blank line between each two."""
    return Group(*sections[:1], *(Group("", section) for section in sections[1:]))


def render_plan_report(plan: Plan, policy_name: str = "", show_all: bool = False) -> RenderableType:
    """Render `plan` in about one screen. With `show_all`, list every matmul and tensor, and the step time by kind."""
    cost_table = tables.create_cost_table(plan)
    if show_all:
        plan_tables = [
            tables.create_matmul_table(plan),
            tables.create_tensor_table(plan),
            cost_table,
            tables.create_step_time_table(plan),
        ]
    else:
        plan_tables = [tables.create_folded_matmul_table(plan), cost_table]
    plan_tables.append(tables.create_collective_table(plan))

    title = create_text(summaries.format_plan_title(plan, policy_name), "bold")
    sections: list[RenderableType] = [Group(title, *map(create_text, summaries.summarize_plan(plan)))]
    for table in plan_tables:
        if table is cost_table:
            advice = [create_text(line, "bold") for line in summaries.summarize_memory_excess(plan)]
            sections.append(Group(render_table(table), *advice))
        elif table.rows:
            sections.append(render_table(table))
    reasons = map(create_text, summaries.iter_high_precision_reasons(plan))
    sections.append(_render_section("Kept in bf16 or fp32", reasons))
    return join_sections(sections)


def render_diff_report(plan_diff: PlanDiff, plan_names: Sequence[str]) -> RenderableType:
    """Render each group of changes with its reasons, then the totals. `plan_names` labels the two plans."""
    if not plan_diff:
        return create_text(f"{plan_names[0]} and {plan_names[1]} give the same plan.")
    sections = []
    for group in tables.group_changes(plan_diff):
        lines = [create_text(pattern) for pattern in group.patterns]
        for plan_name, reason in zip(plan_names, (group.reason_before, group.reason_after), strict=True):
            if reason:
                lines.append(create_text(f"{plan_name}: {reason}", "dim"))
        sections.append(_render_section(group.change, lines))
    totals = render_table(tables.create_comparison_table(plan_diff.before, plan_diff.after, plan_names))
    advice = [create_text(line, "bold") for line in summaries.summarize_diff_excess(plan_diff, plan_names)]
    sections.append(Group(totals, *advice))
    return join_sections(sections)


def render_explanations(explanations: Sequence[Explanation]) -> RenderableType:
    sections = []
    for explanation in explanations:
        steps = tables.Table(("source", "decision (each overrides those above)"), explanation.steps)
        outcome = create_text(explanation.outcome, "bold")
        reason = create_text(f"reason: {explanation.reason}")
        sections.append(_render_section(explanation.title, [render_table(steps), outcome, reason]))
    return join_sections(sections)


def render_check_report(result: CheckResult, show_all: bool = False) -> RenderableType:
    """Render the matmuls that change the loss most, or with `show_all` every one, then the summary."""
    layers = result.layers if show_all else result.layers[:_MAX_CHECK_ROWS]
    table_parts: list[RenderableType] = [render_table(tables.create_layer_error_table(layers, result.exceptions))]
    omitted_count = len(result.layers) - len(layers)
    if omitted_count:
        table_parts.append(create_text(f"and {omitted_count} more with a smaller loss change", "dim"))
    summary = Group(*map(create_text, summaries.summarize_check(result)))
    return join_sections([Group(*table_parts), summary])


def render_monitor_report(report: MonitorReport, rank: int | None = None) -> RenderableType:
    label = f"step {report.step}" if rank is None else f"step {report.step} on rank {rank}"
    parts: list[RenderableType] = []
    if report.non_finite:
        warning = f"{label}: the first value that is not finite is in {report.non_finite}"
        parts.append(create_text(warning, "bold red"))
    if report.layers:
        parts.append(create_text(f"{label}: the FP8 matmuls that change the loss most", "bold"))
        parts.append(render_table(tables.create_layer_error_table(report.layers[:_MAX_MONITOR_ROWS])))
    return Group(*parts)
