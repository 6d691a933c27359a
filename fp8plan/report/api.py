"""`describe`, which gives scripts the reports that the commands print."""

from rich.console import Console, RenderableType

from fp8plan.plan.check_results import CheckResult
from fp8plan.plan.plan import Plan
from fp8plan.report.terminal import render_check_report, render_plan_report


class Report:
    """A terminal report. `print` shows it without colour, and `rich.print` with colour."""

    def __init__(self, content: RenderableType) -> None:
        self.content = content

    def __rich__(self) -> RenderableType:
        return self.content

    def __repr__(self) -> str:
        console = Console(color_system=None, force_jupyter=False)
        with console.capture() as captured:
            console.print(self.content)
        return "\n".join(line.rstrip() for line in captured.get().splitlines())


def describe(subject: Plan | CheckResult, *, everything: bool = False) -> Report:
    """Return the report of `fp8plan analyze` for a plan, or of `fp8plan check` for its result.

    `everything` lists every matmul and tensor, as `--all` does.
    """
    if isinstance(subject, Plan):
        return Report(render_plan_report(subject, show_all=everything))
    return Report(render_check_report(subject, show_all=everything))
