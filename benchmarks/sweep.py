"""Looks for regressions: the default policy beside eager and compiled bf16, on models that nothing was tuned to.

python -m benchmarks.sweep --jobs 8
python -m benchmarks.sweep generate evaluation      only the cases with one of these words

It exits with 1 if a case is more than 3% slower than the better of the two, or could not be compared.
"""

import argparse
import math
import sys
from typing import Any

from benchmarks.children import run_jobs
from benchmarks.uses import measure_use, warm_caches
from benchmarks.workloads import Workload, define_decoder, define_transformer

TOLERANCE = 1.03
_TIED = {"tie_word_embeddings": True}
_T5 = {"d_model": 768, "d_ff": 3072, "num_layers": 12, "num_heads": 12, "decoder_start_token_id": 0}
_ROBERTA = {"max_position_embeddings": 514}

MODELS = {
    "SmolLM2-135M": define_decoder(
        "Llama", 576, 1536, 30, 9, 4, 512, kv_head_count=3, vocab_size=49152, **_TIED
    )._replace(is_large=False),
    "Pythia-410M": define_transformer("GPTNeoXForCausalLM", 1024, 4096, 24, 16, 2, 2048, vocab_size=50304),
    "Qwen2.5-0.5B": define_decoder("Qwen2", 896, 4864, 24, 14, 8, 1024, kv_head_count=2, vocab_size=151936, **_TIED),
    "Qwen2.5-1.5B": define_decoder("Qwen2", 1536, 8960, 28, 12, 8, 1024, kv_head_count=2, vocab_size=151936, **_TIED),
    "TinyLlama": define_decoder("Llama", 2048, 5632, 22, 32, 4, 1024, kv_head_count=4, vocab_size=32000),
    "OLMo-2-1B": define_decoder("Olmo2", 2048, 8192, 16, 16, 4, 2048, kv_head_count=16, vocab_size=100352),
    "Phi-3-mini, 12 blocks": define_decoder("Phi3", 3072, 8192, 12, 32, 3, 3000, kv_head_count=32, vocab_size=32064),
    "Gemma-2-2B": define_decoder("Gemma2", 2304, 9216, 26, 8, 2, 1024, kv_head_count=4, vocab_size=256000),
    "Mixtral, 2 blocks": define_decoder(
        "Mixtral", 4096, 14336, 2, 32, 1, 4096, kv_head_count=8, vocab_size=32000, num_local_experts=8
    ),
    "T5-base": Workload("T5ForConditionalGeneration", _T5, 16, 256, is_large=False),
    "RoBERTa-large": define_transformer("RobertaForMaskedLM", 1024, 4096, 24, 16, 16, 384, **_ROBERTA)._replace(
        mask="padded"
    ),
    "DistilBERT": Workload("DistilBertForMaskedLM", {}, 8, 96, is_large=False),
    "ViT-Small": define_transformer("ViTForImageClassification", 384, 1536, 12, 6, 128, 197)._replace(is_large=False),
}
# Those that compile longest are adjacent, and so compile at the same time.
CASES: list[tuple[str, str, dict[str, Any]]] = [
    *((name, "loop", {}) for name in ("T5-base", "SmolLM2-135M", "DistilBERT", "ViT-Small")),
    ("TinyLlama", "generate, static cache", {"batch": 1, "seq": 64}),
    ("DistilBERT", "evaluation", {}),
    ("RoBERTa-large", "changing lengths", {}),
    ("TinyLlama", "changing lengths", {"batch": 8, "seq": 512, "mask": "padded"}),
    ("Qwen2.5-0.5B", "changing lengths", {"mask": "padded"}),
    ("OLMo-2-1B", "changing lengths", {}),
    ("Qwen2.5-1.5B", "generate", {"batch": 4, "seq": 64}),
    ("Qwen2.5-1.5B", "evaluation", {}),
    ("RoBERTa-large", "Trainer", {}),
    ("Pythia-410M", "accumulation", {}),
    *(("TinyLlama", engine, {}) for engine in ("ddp", "fsdp1", "fsdp2", "zero1", "zero2", "zero3")),
    ("Qwen2.5-1.5B", "loop", {"batch": 1, "seq": 300}),
    ("Gemma-2-2B", "loop", {"lora_rank": 8}),
    ("Qwen2.5-0.5B", "Trainer", {}),
    *((name, "loop", {}) for name in ("Phi-3-mini, 12 blocks", "Mixtral, 2 blocks")),
]
STACKS = ("o2", "eager", "compiled")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("words", nargs="*", help="of a model's name or of a use")
    parser.add_argument("--jobs", type=int, default=1, help="runs that compile at once; timing is always done alone")
    options = parser.parse_args()
    cases = [
        (name, use, MODELS[name]._replace(**changes))
        for name, use, changes in CASES
        if any(word.lower() in f"{name} {use}".lower() for word in options.words or [""])
    ]
    if not cases:
        parser.error("no case has any of these words")
    jobs = [(use, workload, stack) for _, use, workload in cases for stack in STACKS]
    results = run_jobs(warm_caches, measure_use, jobs, options.jobs)
    has_failed = False
    print("| Model | Use | Batch | `o2` ms | eager | compiled | Against the better |\n" + "|---" * 7 + "|")
    for name, use, workload in cases:
        row = [next(results) for _ in STACKS]
        planned_ms, *peer_ms = (metrics.get("step_ms", math.nan) for metrics in row)
        ratio = planned_ms / min(filter(math.isfinite, peer_ms), default=math.nan)
        has_failed |= not ratio <= TOLERANCE
        times = " | ".join(metrics.get("error") or f"{metrics['step_ms']:.1f}" for metrics in row)
        size = f"{workload.batch} x {workload.seq}"
        if workload.mask != "none":
            size += f", {workload.mask}"
        label = f"{use}, LoRA" if workload.lora_rank else use
        print(f"| {name} | {label} | {size} | {times} | {ratio - 1:+.0%} |", flush=True)
    sys.exit(has_failed)


if __name__ == "__main__":
    main()
