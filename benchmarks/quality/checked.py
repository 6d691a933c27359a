"""What the exceptions that `check` finds on one text do to a pretrained model's loss on others.

python -m benchmarks.quality.checked HuggingFaceTB/SmolLM2-135M-Instruct
"""

import argparse
import copy
import json.decoder
from pathlib import Path
from pydoc_data.topics import topics
from statistics import fmean

import torch

import fp8plan
from fp8plan.runtime.diagnostics.check import CpuMatmulsInFp32
from fp8plan.runtime.diagnostics.default_loss import compute_default_loss
from fp8plan.trace import huggingface
from fp8plan.trace.inputs import to_inputs

FP8_POLICY = {"extends": "o2", "fp8_when": "always"}
CHECK_TEXT = topics["types"]
EVALUATION_TEXTS = {
    "other pages of Python's reference": topics["compound"] + topics["execmodel"],
    "Python source": Path(json.decoder.__file__).read_text() + Path(argparse.__file__).read_text(),
    "the Apache licence": (Path(__file__).parents[2] / "LICENSE").read_text(),
}


def compute_losses(model: torch.nn.Module, policy: object, batches: list[list[torch.Tensor]]) -> list[float]:
    compiled = fp8plan.compile(copy.deepcopy(model), policy).eval()
    with torch.no_grad(), CpuMatmulsInFp32():
        return [
            fmean(compute_default_loss(compiled(input_ids=ids), to_inputs(ids)).item() for ids in text_batches)
            for text_batches in batches
        ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--budgets", type=float, nargs="+", default=[0.4, 0.3], help="in percent")
    options = parser.parse_args()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = huggingface.build_pretrained_model(options.model, with_weights=True).to(device)

    def tokenize_rows(text: str, count: int) -> torch.Tensor:
        return huggingface.tokenize_text(options.model, text, count, 512)["input_ids"].to(device)

    batches = [tokenize_rows(text, 6).split(2) for text in EVALUATION_TEXTS.values()]
    bf16_losses = compute_losses(model, "bf16", batches)

    def print_row(name: str, share: float, policy: object) -> None:
        gaps = [
            loss / bf16_loss - 1
            for loss, bf16_loss in zip(compute_losses(model, policy, batches), bf16_losses, strict=True)
        ]
        print(f"| {name} | {share:.0%} |", *(f"{gap:+.2%} |" for gap in (*gaps, fmean(gaps))), flush=True)

    print("| Budget | FP8 in the blocks |", *(f"{name} |" for name in EVALUATION_TEXTS), "Mean |")
    print_row("no exceptions", 1.0, FP8_POLICY)
    for budget in options.budgets:
        checked = fp8plan.check(model, {"input_ids": tokenize_rows(CHECK_TEXT, 2)}, FP8_POLICY, budget=budget / 100)
        print_row(
            f"{budget}%: {len(checked.exceptions)} exceptions",
            checked.after.block_fp8_share,
            FP8_POLICY | {"rules": checked.rules},
        )


if __name__ == "__main__":
    main()
