"""The entry point. Each command imports its dependencies when it runs, so that `--help` does not wait for torch."""

import sys

import typer

from fp8plan.cli.analyze import run_analyze
from fp8plan.cli.bench import run_bench
from fp8plan.cli.check import run_check
from fp8plan.cli.diff import run_diff
from fp8plan.cli.explain import run_explain
from fp8plan.cli.export import run_export
from fp8plan.cli.fit import run_fit
from fp8plan.cli.graph import run_graph
from fp8plan.cli.launch import run_launch
from fp8plan.cli.run import run_script
from fp8plan.cli.schema import run_schema
from fp8plan.errors import Fp8PlanError

app = typer.Typer(
    help="Plan FP8 training for a PyTorch model.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
# Every argument after SCRIPT belongs to the script.
app.command("run", context_settings={"allow_interspersed_args": False})(run_script)
app.command("analyze")(run_analyze)
app.command("diff")(run_diff)
app.command("explain")(run_explain)
app.command("graph")(run_graph)
app.command("fit")(run_fit)
app.command("check")(run_check)
app.command("bench")(run_bench)
app.command("export")(run_export)
app.command("schema")(run_schema)
# Accelerate's parser receives every argument of `launch`, including `--help`.
app.command(
    "launch", context_settings={"allow_extra_args": True, "ignore_unknown_options": True}, add_help_option=False
)(run_launch)


def main() -> None:
    """Run the command line. An `Fp8PlanError` prints its message without a traceback, and exits with 2."""
    try:
        app(prog_name="fp8plan")
    except Fp8PlanError as error:
        from fp8plan.report.formatting import escape_unprintable

        print(escape_unprintable(str(error)), file=sys.stderr)
        sys.exit(2)
