"""`fp8plan check`."""

import os
from pathlib import Path
from typing import Annotated

import typer

from fp8plan.cli import options
from fp8plan.cli.output import check_overwritable, print_report, show_progress, write_file
from fp8plan.errors import Fp8PlanError

_MAX_CHARACTERS_PER_TOKEN = 32
"""A bound that holds for any tokenizer. It limits how much of a large `--text` file is read."""


def run_check(
    model: options.Model,
    policy: options.Policy = options.DEFAULT_PRESET,
    text_path: Annotated[
        Path | None, typer.Option("--text", metavar="FILE", help="For a language model: a sample of the training text.")
    ] = None,
    batch: Annotated[int, typer.Option(min=1, help="Number of sequences to take from the text.")] = 2,
    seq: Annotated[int, typer.Option(min=2, help="Sequence length, in tokens.")] = 512,
    budget: Annotated[
        float, typer.Option(min=0, help="The allowed loss increase over bf16, in percent: 0.3 means 0.3%.")
    ] = 0.3,
    output_path: options.OutputPath = None,
    show_all: options.ShowAll = False,
    html_path: options.HtmlPath = None,
) -> None:
    """Measure each matmul's FP8 error on real weights and data.

    It then finds the cheapest precision overrides that keep the loss increase within the budget.
    """
    from fp8plan.policy.loader import PRESETS, load_policy
    from fp8plan.report.html import render_check_page
    from fp8plan.report.policy_file import CHECK_HEADER, format_check_policy
    from fp8plan.report.terminal import render_check_report

    loaded_policy = load_policy(policy)
    text = _read_text(text_path, batch * seq * _MAX_CHARACTERS_PER_TOKEN) if text_path else None
    check_overwritable(output_path, CHECK_HEADER)
    if output_path and output_path.resolve() == Path(loaded_policy.name).resolve():
        raise Fp8PlanError(f"--output {output_path} is the policy that the new one extends\n  Name another file.")

    with show_progress(f"checking {model}") as update_progress:
        import torch
        from torch.utils._pytree import tree_map_only

        from fp8plan.runtime.diagnostics.check import check
        from fp8plan.trace.huggingface import tokenize_text
        from fp8plan.trace.inputs import to_inputs
        from fp8plan.trace.model_loader import load_model

        device = "cuda" if torch.cuda.is_available() else "cpu"
        module, example_inputs, loss = load_model(model, "real", device)
        if text is not None:
            example_inputs = tokenize_text(model, text, batch, seq)
        if example_inputs is None:
            raise Fp8PlanError(
                "check needs real data\n"
                "  Pass `--text FILE` for a language model, or define `example_inputs()` in the model file."
            )
        inputs = tree_map_only(torch.Tensor, lambda tensor: tensor.to(device), to_inputs(example_inputs))
        result = check(module, inputs, loaded_policy, budget=budget / 100, loss=loss, progress=update_progress)

    if output_path:
        extends = loaded_policy.name
        if extends not in PRESETS:
            extends = os.path.relpath(extends, output_path.parent)
        write_file(output_path, format_check_policy(result, extends))
    if html_path:
        write_file(html_path, render_check_page(result))
    print_report(render_check_report(result, show_all))
    if result.exceptions and not output_path:
        print("Add `--output FILE` to write the overrides as a policy.")


def _read_text(path: Path, max_characters: int) -> str:
    try:
        with path.open(encoding="utf-8-sig") as file:
            return file.read(max_characters)
    except (OSError, UnicodeError) as error:
        cause = error.strerror if isinstance(error, OSError) else "it is not UTF-8"
        raise Fp8PlanError(f"cannot read {path}: {cause}\n  Pass a UTF-8 text file to `--text`.") from None
