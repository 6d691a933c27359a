"""`fp8plan run`, which runs an unmodified training script with its model compiled."""

import builtins
import os
import runpy
import sys
import tempfile
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Annotated

import typer

from fp8plan.cli import options
from fp8plan.errors import Fp8PlanError, ModelError, VerifyError

if TYPE_CHECKING:
    from fp8plan.plan.plan import Plan

_INTERRUPT_EXIT_CODE = 130


def run_script(
    script: Annotated[str, typer.Argument(metavar="SCRIPT", help="A Python file, or with -m the name of a module.")],
    script_args: Annotated[list[str] | None, typer.Argument(metavar="[ARGS]...", help="Passed to SCRIPT.")] = None,
    policy: options.Policy = options.DEFAULT_PRESET,
    is_module: Annotated[bool, typer.Option("-m", help="Run SCRIPT as a module, as `python -m` does.")] = False,
    should_verify: Annotated[
        bool, typer.Option("--verify", help="Call `fp8plan.verify` on each rank before the second optimizer step.")
    ] = False,
) -> None:
    """Run a training script, and compile the model that it trains."""
    from fp8plan.policy.loader import PRESETS, load_policy
    from fp8plan.runtime.autocompile.session import start_session

    script_args = script_args or []
    loaded_policy = load_policy(policy)
    if not is_module and not os.path.isfile(script):
        raise Fp8PlanError(f"the script {script!r} is not a file\n  To run a module, write `fp8plan run -m MODULE`.")
    policy_argument = policy if policy in PRESETS else os.path.abspath(policy)
    marker_path = Path(tempfile.mkdtemp(prefix="fp8plan-run-")) / "compiled"
    process_id = os.getpid()
    try:
        start_session(loaded_policy, policy_argument, marker_path, print_plan_summary, should_verify)
        _execute_as_main(script, script_args, is_module)
        has_compiled_model = marker_path.exists()
        is_verified = has_compiled_model and marker_path.stat().st_size > 0
    finally:
        if os.getpid() == process_id:  # a child of `os.fork` also exits through here
            marker_path.unlink(missing_ok=True)
            marker_path.parent.rmdir()
    if not has_compiled_model and {"-h", "--help"}.isdisjoint(script_args):
        raise ModelError(
            f"{script} ended, and `fp8plan run` found no model to compile: no optimizer, trainer or engine received "
            "a trainable torch.nn.Module\n"
            "  If the script starts its training as another command, put `fp8plan run` into that command."
        )
    if should_verify and has_compiled_model and not is_verified:
        raise VerifyError(f"{script} ended before `--verify` could check its model\n  Train for two steps or more.")


def print_plan_summary(plan: "Plan") -> None:
    """Print the title and the summary of `plan` to stderr, which leaves stdout to the script."""
    from fp8plan.report.formatting import escape_unprintable
    from fp8plan.report.summaries import format_plan_title, summarize_plan

    for line in (format_plan_title(plan), *summarize_plan(plan)):
        print(f"fp8plan: {escape_unprintable(line)}", file=sys.stderr, flush=True)


def _execute_as_main(script: str, script_args: list[str], is_module: bool) -> None:
    """Run `script` as the interpreter does. Return if it succeeds, and otherwise exit as the interpreter would."""
    sys.argv = [script, *script_args]
    if not sys.flags.safe_path:
        sys.path[0] = os.getcwd() if is_module else str(Path(script).resolve().parent)
    try:
        if is_module:
            runpy.run_module(script, run_name="__main__", alter_sys=True)
        else:
            _execute_file(os.path.abspath(script))
    except SystemExit as exit_request:
        if exit_request.code not in (None, 0):
            raise
    except BaseException as error:  # noqa: BLE001  # Typer and `main` would hide the traceback of some exception types
        traceback = error.__traceback__
        while traceback is not None and traceback.tb_frame.f_globals is globals():
            traceback = traceback.tb_next
        sys.excepthook(type(error), error.with_traceback(traceback), traceback)
        sys.exit(_INTERRUPT_EXIT_CODE if isinstance(error, KeyboardInterrupt) else 1)


def _execute_file(path: str) -> None:
    """Execute `path` in a new `__main__` module. Unlike that of `runpy`, it remains for threads and exit handlers."""
    main_module = ModuleType("__main__")
    vars(main_module).update(
        __file__=path, __cached__=None, __loader__=SourceFileLoader("__main__", path), __builtins__=builtins
    )
    sys.modules["__main__"] = main_module
    exec(compile(Path(path).read_bytes(), path, "exec", dont_inherit=True), vars(main_module))
