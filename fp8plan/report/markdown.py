"""Renders a plan diff as Markdown, for a pull request."""

import re
from collections.abc import Sequence

from fp8plan.plan.diff import PlanDiff
from fp8plan.report import summaries, tables
from fp8plan.report.formatting import escape_unprintable

# An underscore inside a word is not markup, and names such as `q_proj` stay readable without the backslash.
_MARKUP_CHARACTER = re.compile(r"[\\`*\[\]<>|&~$]|\b_|_\b")


def render_diff_markdown(plan_diff: PlanDiff, plan_names: Sequence[str]) -> str:
    """Return a table of the totals and a table of the changes. `plan_names` labels the two plans."""
    if not plan_diff:
        return _escape_markdown(f"{plan_names[0]} and {plan_names[1]} give the same plan.")
    totals = tables.create_comparison_table(plan_diff.before, plan_diff.after, plan_names)
    changes = tables.create_change_table(plan_diff, plan_names, row_per_pattern=False)
    advice = map(_escape_markdown, summaries.summarize_diff_excess(plan_diff, plan_names))
    # The prefix keeps a plan's name from beginning the line, where "#" or "-" would be markup.
    return "\n\n".join(
        [_render_table(totals), *(f"Over the memory limit: {line}" for line in advice), _render_table(changes)]
    )


def _render_table(table: tables.Table) -> str:
    alignments = ["---:" if index in table.numeric_columns else "---" for index in range(len(table.headers))]
    rows = [[_escape_markdown(header) for header in table.headers], alignments]
    rows += [[_escape_markdown(cell) for cell in row] for row in table.rows]
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def _escape_markdown(text: str) -> str:
    line = escape_unprintable(text).replace(" -> ", " → ").replace("\n", " ")
    return _MARKUP_CHARACTER.sub(r"\\\g<0>", line)
