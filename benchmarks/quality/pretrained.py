"""Fine-tunes a pretrained model at lr 1e-5 on Python's language reference, on the CPU.

    python -m benchmarks.quality.pretrained HuggingFaceTB/SmolLM2-135M-Instruct distilbert/distilgpt2

Real weights are larger than a fresh model's, so their bf16 steps are coarser, and they have outlier channels.
"""

import argparse
import json
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
import transformers
from torch import Tensor

import fp8plan
from benchmarks.quality import branch
from benchmarks.quality.cpu import install_cpu_speedups

VARIANTS = (branch.REFERENCE, "o2 state", branch.CONTROL, "o2")
SEQ, VALIDATION_ROW_COUNT = 128, 48


def build_corpus(name: str, steps: int) -> tuple[Tensor, Tensor]:
    """Return training batches of one sequence, and validation batches. Repeated paragraphs are taken once."""
    paragraphs = dict.fromkeys(" ".join(part.split()) for key in sorted(topics) for part in topics[key].split("\n\n"))
    ids = transformers.AutoTokenizer.from_pretrained(name)("\n".join(paragraphs), verbose=False).input_ids
    rows = torch.tensor(ids).unfold(0, SEQ, SEQ)
    rows = rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))]
    return rows[VALIDATION_ROW_COUNT : VALIDATION_ROW_COUNT + steps].view(steps, 1, SEQ), rows[
        :VALIDATION_ROW_COUNT
    ].view(-1, 8, SEQ)


def run_variant(name: str, variant: str, steps: int) -> dict[str, Any]:
    def load_model() -> Any:
        return transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)

    data, validation_batches = build_corpus(name, steps)
    model = load_model()
    for module in model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.0  # so that the variants differ in nothing but precision
    model = branch.prepare_variant(model, variant)
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0.0, fused=True)
    result = branch.train_branch(model, optimizer, data, validation_batches, lambda _: 1e-5, len(data))
    exported = load_model()
    exported.load_state_dict(fp8plan.master_state_dict(model, optimizer))
    result["exported"] = branch.compute_validation_loss(exported, validation_batches, in_bf16=False)
    print(f"{name}, {variant}: {result}", flush=True)
    return result


def _start_worker() -> None:
    torch.set_num_threads(1)
    install_cpu_speedups()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="+")
    parser.add_argument("--variants", nargs="+", choices=VARIANTS[1:], default=VARIANTS[1:])
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--jobs", type=int, default=2, help="runs at a time, each on one core")
    parser.add_argument("--json", type=Path)
    options = parser.parse_args()
    variants = (VARIANTS[0], *options.variants)
    with ProcessPoolExecutor(options.jobs, multiprocessing.get_context("spawn"), _start_worker) as pool:
        slowest_first = sorted(
            ((name, v) for name in options.models for v in variants), key=lambda job: job[1] not in branch.POLICIES
        )
        jobs = {job: pool.submit(run_variant, *job, options.steps) for job in slowest_first}
    results = {name: {variant: jobs[name, variant].result() for variant in variants} for name in options.models}
    for name, by_variant in results.items():
        branch.print_gaps(f"{name}, as it runs", by_variant)
        branch.print_gaps(f"{name}, its master weights run in fp32", by_variant, "exported")
    if options.json:
        options.json.write_text(json.dumps(results, indent=1))


if __name__ == "__main__":
    main()
