"""`fp8plan launch`, a wrapper for Accelerate's launcher, which rejects FP8 unless another FP8 library is installed."""

import argparse
import importlib.util
import os

import typer

from fp8plan.errors import Fp8PlanError


def run_launch(context: typer.Context) -> None:
    """Run `accelerate launch` with the same flags.

    With `--policy`, each rank runs the script as `fp8plan run` does. Without it, the script calls fp8plan.compile.
    `--mixed_precision fp8` reaches Accelerate as bf16, and fp8plan provides the FP8.
    """
    if importlib.util.find_spec("accelerate") is None:
        raise Fp8PlanError("`fp8plan launch` needs Accelerate\n  Install fp8plan's `hf` extra.")
    from accelerate.commands import config, launch

    from fp8plan.policy.loader import load_policy

    parser = launch.launch_command_parser()
    parser.prog = "fp8plan launch"
    parser.add_argument("--policy", help="Compile the script's trained model under this preset or YAML file.")
    launch_args = parser.parse_args(context.args)
    precision = launch_args.mixed_precision
    if precision is None and os.path.isfile(launch_args.config_file or config.default_config_file):
        precision = config.load_config_from_file(launch_args.config_file).mixed_precision
    if precision == "fp8":
        launch_args.mixed_precision = "bf16"
    if launch_args.policy is not None:
        if launch_args.no_python:
            raise Fp8PlanError("`--policy` needs a Python script or module\n  Remove `--no_python`.")
        load_policy(launch_args.policy)  # an invalid policy fails once, before any rank starts
        module_flags = ["-m"] if launch_args.module else []
        _insert_worker(launch_args, "fp8plan", ["run", "--policy", launch_args.policy, *module_flags])
    elif precision == "fp8" and not launch_args.no_python:
        _insert_worker(launch_args, "fp8plan.cli.launch_worker", ["module" if launch_args.module else "file"])
    launch.launch_command(launch_args)


def _insert_worker(launch_args: argparse.Namespace, worker_module: str, worker_args: list[str]) -> None:
    """Make each rank run `worker_module` with `worker_args`, followed by the script and its arguments."""
    launch_args.training_script_args = [*worker_args, launch_args.training_script, *launch_args.training_script_args]
    launch_args.training_script = worker_module
    launch_args.module = True
