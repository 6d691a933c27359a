"""Trains a 63M-parameter Llama on Python source, then branches it under each preset. Needs a GPU.

    python -m benchmarks.quality.branching --json branching.json

Every branch starts from one checkpoint and sees the same batches. Runs from scratch differ by up to 1%
on their own, which would hide what is looked for here. Continued branches scatter too, so they are averaged.
"""

import argparse
import json
import multiprocessing
import random
import tempfile
from concurrent.futures import ProcessPoolExecutor
from copy import deepcopy
from itertools import islice
from pathlib import Path
from statistics import fmean
from typing import Any

import tokenizers
import torch
import transformers

from benchmarks.quality import branch

VARIANTS = (branch.REFERENCE, "o1", "o2", "o3", "blockwise", branch.CONTROL)
VOCAB_SIZE = 8192
BATCH = 16
SEQ = 512
VALIDATION_BATCH_COUNT = 16
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def build_model(options: argparse.Namespace) -> Any:
    torch.manual_seed(0)
    sizes = {
        "hidden_size": options.width,
        "intermediate_size": options.width // 3 * 8,
        "num_hidden_layers": options.blocks,
    }
    config = transformers.LlamaConfig(
        vocab_size=VOCAB_SIZE, num_attention_heads=options.width // 64, tie_word_embeddings=True, **sizes
    )
    with torch.device(DEVICE):
        return transformers.LlamaForCausalLM(config)


def build_corpus(batches: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Return training and validation batches from different source files of torch, transformers and other packages."""
    site_packages = Path(torch.__file__).parents[1]
    files = sorted(
        path
        for name in ("torch", "transformers", "sympy", "numpy", "networkx", "matplotlib", "triton")
        for path in (site_packages / name).rglob("*.py")
    )
    random.Random(0).shuffle(files)
    texts = (path.read_text(errors="replace")[:200_000] for path in files)
    tokenizer = tokenizers.ByteLevelBPETokenizer()
    tokenizer.train_from_iterator(list(islice(texts, 400)), VOCAB_SIZE, show_progress=False)

    def sample_batches(count: int, pool: int) -> torch.Tensor:
        """Return `count` batches, sampled from unread files that fill at least `pool` batches."""
        parts: list[torch.Tensor] = []
        while sum(map(len, parts)) < pool * BATCH * SEQ:
            encoded = tokenizer.encode_batch(list(islice(texts, 128)))
            if not encoded:
                raise SystemExit("the installed packages hold too little source for this many steps")
            parts += [torch.tensor(encoding.ids, dtype=torch.int16) for encoding in encoded]
        rows = torch.cat(parts).unfold(0, SEQ, SEQ)
        order = torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))
        return rows[order[: count * BATCH]].view(count, BATCH, SEQ)

    validation_batches = sample_batches(VALIDATION_BATCH_COUNT, 4 * VALIDATION_BATCH_COUNT)
    return sample_batches(batches, batches), validation_batches


def _create_adamw(model: Any, **settings: Any) -> torch.optim.Optimizer:
    return torch.optim.AdamW(model.parameters(), fused=True, **settings)


def _compile_blocks(model: Any) -> None:
    if DEVICE == "cuda":
        for block in model.model.layers:
            block.compile()


def _import_models() -> None:
    import transformers.models.llama.modeling_llama  # noqa: F401


def pretrain_checkpoint(options: argparse.Namespace, directory: Path) -> None:
    data, validation_batches = build_corpus(options.pretrain + options.steps)
    model = build_model(options)
    _compile_blocks(model)
    optimizer = _create_adamw(model, betas=(0.9, 0.95), weight_decay=0.1)
    first, rest = data.to(DEVICE).split([options.pretrain, options.steps])
    result = branch.train_branch(
        model, optimizer, first, validation_batches, lambda step: 1e-3 * min(step / 100, 1), options.pretrain
    )
    print(f"checkpoint: held-out loss {result['loss']:.4f}", flush=True)
    torch.save(
        {
            "model": model.state_dict(),
            "optimizer": optimizer.state_dict(),
            "data": rest,
            "validation": validation_batches,
        },
        directory / "start.pt",
    )


def run_branch(options: argparse.Namespace, start: dict[str, Any], variant: str, regime: str, order: int) -> Any:
    """Train one branch. "continued" resumes the optimizer and decays its rate to a tenth; "fine-tuned" starts anew."""
    model = build_model(options)
    model.load_state_dict(start["model"])
    model = branch.prepare_variant(model, variant)
    if variant not in branch.POLICIES:
        _compile_blocks(model)
    optimizer = _create_adamw(model, betas=(0.9, 0.999), weight_decay=0.0)
    if regime == "continued":
        optimizer.load_state_dict(deepcopy(start["optimizer"]))  # the optimizer would alias these tensors

    def get_learning_rate(step: int) -> float:
        return 1e-3 * (1 - 0.9 * step / options.steps) if regime == "continued" else 1e-5

    batches = start["data"][torch.randperm(options.steps, generator=torch.Generator().manual_seed(order))]
    result = branch.train_branch(
        model, optimizer, batches.to(DEVICE), start["validation"], get_learning_rate, options.steps // 8
    )
    print(f"{regime}, {variant}, order {order}: held-out loss {result['loss']:.4f}", flush=True)
    return result


def run_variant(options: argparse.Namespace, directory: Path, variant: str) -> dict[str, Any]:
    """Return, for each regime, the mean curve over its batch orders and the last loss of each order."""
    start = torch.load(directory / "start.pt", mmap=True, map_location="cpu")
    results = {}
    for regime, orders in (("continued", options.orders), ("fine-tuned", 1)):
        runs = [run_branch(options, start, variant, regime, order) for order in range(orders)]
        curve = {step: fmean(run["curve"][step] for run in runs) for step in runs[0]["curve"]}
        losses = [run["loss"] for run in runs]
        results[regime] = runs[0] | {"curve": curve, "loss": fmean(losses), "losses": losses}
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--variants", nargs="+", choices=VARIANTS[1:], default=VARIANTS[1:])
    parser.add_argument("--pretrain", type=int, default=1500, help="steps before the branches")
    parser.add_argument("--steps", type=int, default=800, help="steps of each branch; a multiple of 8")
    parser.add_argument("--orders", type=int, default=3, help="of the batches, over which continued runs are averaged")
    parser.add_argument("--width", type=int, default=768)
    parser.add_argument("--blocks", type=int, default=8)
    parser.add_argument("--jobs", type=int, default=6, help="branches that share the GPU")
    parser.add_argument("--json", type=Path, help="write the curves to this file, for benchmarks.quality.plot")
    options = parser.parse_args()
    with (
        tempfile.TemporaryDirectory() as name,
        ProcessPoolExecutor(options.jobs, multiprocessing.get_context("spawn")) as pool,
    ):
        for _ in range(options.jobs):
            pool.submit(_import_models)  # the workers start up while the checkpoint trains
        pretrain_checkpoint(options, Path(name))
        jobs = {
            variant: pool.submit(run_variant, options, Path(name), variant)
            for variant in (VARIANTS[0], *options.variants)
        }
        results = {
            regime: {v: job.result()[regime] for v, job in jobs.items()} for regime in ("continued", "fine-tuned")
        }
    for regime, by_variant in results.items():
        branch.print_gaps(regime, by_variant)
    if options.json:
        options.json.write_text(json.dumps(results, indent=1))


if __name__ == "__main__":
    main()
