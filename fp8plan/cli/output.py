"""The commands' output: reports, progress bars and files."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from fp8plan.errors import Fp8PlanError

if TYPE_CHECKING:
    from rich.console import RenderableType

    from fp8plan.report.policy_file import GeneratedHeader


def print_report(report: "RenderableType") -> None:
    from rich.console import Console

    Console().print(report)


@contextmanager
def show_progress(description: str) -> Iterator[Callable[[int, int], None]]:
    """Show a progress bar if standard error is a terminal. Yield a callback that takes `completed` and `total`."""
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

    from fp8plan.report.formatting import escape_unprintable

    console = Console(stderr=True)
    with Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TimeElapsedColumn(),
        console=console,
        transient=True,
        disable=not console.is_terminal,
        redirect_stdout=False,
    ) as progress:
        task = progress.add_task(escape_unprintable(description), total=None)
        yield lambda completed, total: progress.update(task, completed=completed, total=total)


def check_overwritable(path: Path | None, header: "GeneratedHeader") -> None:
    """Raise if `path` is an existing file without `header`, since the running command did not generate it."""
    if path and path.is_file() and not header.matches_file(path.read_bytes()):
        raise Fp8PlanError(
            f"--output {path} exists, and this command did not write it\n  Remove it, or name another file."
        )


def write_file(path: Path, text: str) -> None:
    try:
        path.write_text(text, encoding="utf-8")
    except OSError as error:
        raise Fp8PlanError(f"cannot write {path}: {error.strerror}\n  Name a file in an existing directory.") from None
