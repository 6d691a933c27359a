"""`fp8plan export`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from fp8plan.cli.output import show_progress
from fp8plan.errors import ModelError

if TYPE_CHECKING:
    from torch import nn


def run_export(
    model: Annotated[
        str,
        typer.Argument(
            metavar="MODEL", help="A checkpoint directory, a PEFT adapter's directory or a Hugging Face id."
        ),
    ],
    output_directory: Annotated[Path, typer.Argument(metavar="OUTPUT_DIRECTORY", help="It must not exist.")],
    format_name: Annotated[
        str, typer.Option("--format", help="compressed-tensors, or block for 128x128 block scales.")
    ] = "compressed-tensors",
    policy: Annotated[
        str | None,
        typer.Option("--policy", "-p", help="The training run's policy. By default, o2 with `fp8_when: always`."),
    ] = None,
) -> None:
    """Write an FP8 checkpoint that vLLM and transformers load."""
    from fp8plan.policy.loader import load_policy
    from fp8plan.report.formatting import escape_unprintable
    from fp8plan.runtime.export.api import export_checkpoint
    from fp8plan.runtime.export.checkpoint_formats import get_checkpoint_format
    from fp8plan.runtime.export.metadata_files import load_tokenizer
    from fp8plan.runtime.export.writer import check_output_directory

    # Loading the weights can take minutes, so the other arguments are validated first.
    get_checkpoint_format(format_name)
    check_output_directory(output_directory)
    if policy is not None:
        load_policy(policy)

    tokenizer = None
    if Path(model, "adapter_config.json").is_file():
        loaded_model = _load_adapter_model(model)
        tokenizer = load_tokenizer(loaded_model, model)
    else:
        loaded_model = _load_frozen_model(model)
    with show_progress(f"exporting {model}"):
        result = export_checkpoint(
            loaded_model, output_directory, format=format_name, policy=policy, tokenizer=tokenizer
        )
    size_gib = sum(path.stat().st_size for path in output_directory.iterdir()) / 2**30
    print(escape_unprintable(f"wrote {output_directory}: {len(result.fp8_weights)} weights in FP8, {size_gib:.2f} GiB"))


def _load_frozen_model(source: str) -> "nn.Module":
    """Load the model `source`. The weights of an FP8 checkpoint keep their bytes, since they are frozen."""
    from fp8plan.runtime.integrations.fp8_checkpoints import import_fp8_checkpoint
    from fp8plan.trace.model_loader import load_model

    model = load_model(source, weights="real").model.requires_grad_(False)
    import_fp8_checkpoint(model)
    return model


def _load_adapter_model(adapter_directory: str) -> "nn.Module":
    """Load the base model that the PEFT adapter in `adapter_directory` names, and the adapter on it."""
    try:
        import peft
    except ImportError:
        raise ModelError(f"{adapter_directory} holds a PEFT adapter\n  Install fp8plan's `hf` extra.") from None
    config = peft.PeftConfig.from_pretrained(adapter_directory)
    advice = "  Load the model and its adapter in Python, and call fp8plan.export_checkpoint."
    if not config.base_model_name_or_path:
        raise ModelError(f"{adapter_directory}/adapter_config.json has no `base_model_name_or_path`\n{advice}")
    if config.task_type not in (None, "CAUSAL_LM", "SEQ_2_SEQ_LM"):  # the base's config names another head
        raise ModelError(f"the adapter in {adapter_directory} has the task type {config.task_type}\n{advice}")
    base_model = _load_frozen_model(config.base_model_name_or_path)
    try:
        return peft.PeftModel.from_pretrained(base_model, adapter_directory, torch_device="cpu")
    except (RuntimeError, ValueError) as error:
        raise ModelError(f"the adapter in {adapter_directory} does not fit its base: {error}\n{advice}") from error
