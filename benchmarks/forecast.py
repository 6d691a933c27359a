"""Sets forecasts beside measurements, for runs that the forecasts were not fitted to.

python -m benchmarks.forecast
"""

import gc
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

import fp8plan
from benchmarks.workloads import Workload, define_decoder, define_transformer
from fp8plan.plan.analysis import trace_model_info
from fp8plan.plan.fit import fit_policy
from fp8plan.plan.forecast.workload import WorkloadOptions
from fp8plan.policy.loader import load_policy
from fp8plan.runtime.diagnostics import benchmark
from fp8plan.trace.inputs import get_known_inputs


class Case(NamedTuple):
    workload: Workload
    policy: str
    """A preset, or a budget in GiB for `fit`."""
    accumulate: int = 1


_TIED = {"tie_word_embeddings": True}
_QWEN3_4B = define_decoder(
    "Qwen3", 2560, 9728, 36, 32, 3, 4096, kv_head_count=8, vocab_size=151936, head_dim=128, **_TIED
)
_MISTRAL = define_decoder(
    "Mistral", 4096, 14336, 32, 32, 4, 4096, kv_head_count=8, vocab_size=32768, sliding_window=None
)
_NO_DROPOUT = {"residual_dropout": 0.0, "embedding_dropout": 0.0}
_EXPERTS = {"num_experts": 64, "num_experts_per_tok": 8}
CASES = {
    "Qwen3-4B": Case(_QWEN3_4B, "o3"),
    "Llama-2-7B, 12 blocks": Case(
        define_decoder("Llama", 4096, 11008, 12, 32, 2, 4096, kv_head_count=32, vocab_size=32000), "bf16"
    ),
    "Granite-3-2B": Case(
        define_decoder("Granite", 2048, 8192, 40, 32, 3, 4096, kv_head_count=8, vocab_size=49155, **_TIED), "o2"
    ),
    "StableLM-2-1.6B": Case(
        define_decoder("StableLm", 2048, 5632, 24, 32, 8, 1024, kv_head_count=32, vocab_size=100352), "o1"
    ),
    "StarCoder2-3B": Case(
        define_decoder("Starcoder2", 3072, 12288, 30, 24, 5, 2048, kv_head_count=2, vocab_size=49152, **_NO_DROPOUT),
        "o2",
    ),
    "Gemma-2B": Case(define_decoder("Gemma", 2048, 16384, 18, 8, 6, 2048, kv_head_count=1, vocab_size=256000), "o3"),
    "OLMoE-1B-7B, 6 blocks": Case(
        define_decoder("Olmoe", 2048, 1024, 6, 16, 4, 4096, kv_head_count=16, vocab_size=50304, **_EXPERTS), "o2"
    ),
    "GPT-2 XL": Case(Workload("GPT2LMHeadModel", {"n_embd": 1600, "n_head": 25, "n_layer": 48}, 24, 1024, True), "o2"),
    "BERT-large": Case(define_transformer("BertForMaskedLM", 1024, 4096, 24, 16, 64, 512), "bf16"),
    "DeiT-Base, 384 pixels": Case(
        define_transformer("DeiTForImageClassification", 768, 3072, 12, 12, 128, 578, image_size=384), "o2"
    ),
    "Phi-2": Case(define_transformer("PhiForCausalLM", 2560, 10240, 32, 32, 4, 2048, vocab_size=51200), "blockwise"),
    "SmolLM3-3B, 18 blocks": Case(
        define_decoder("SmolLM3", 2048, 11008, 18, 16, 3, 4096, kv_head_count=4, vocab_size=128256), "o3", 3
    ),
    "Mistral-7B, LoRA": Case(_MISTRAL._replace(lora_rank=8, checkpointing=True), "o3"),
    "Command-R-7B, 10 blocks": Case(
        define_decoder("Cohere", 4096, 14336, 10, 32, 3, 2048, kv_head_count=8, vocab_size=256000), "o2"
    ),
    "Falcon3-1B": Case(define_decoder("Llama", 2048, 8192, 18, 8, 12, 2048, kv_head_count=4, vocab_size=131072), "o3"),
    "Qwen3-8B": Case(
        define_decoder("Qwen3", 4096, 12288, 36, 32, 3, 2048, kv_head_count=8, vocab_size=151936, head_dim=128), "80"
    ),
}


def measure_case(name: str, before_timing: Callable[[Any], None] = lambda _: None) -> str:
    """Forecast and measure the case `name`, and return its row of the table."""
    workload, policy_name, accumulate = CASES[name]
    shape = {
        "batch": workload.batch,
        "seq": workload.seq,
        "accumulate": accumulate,
        "checkpointing": workload.checkpointing,
    }
    model = workload.build_model("meta")
    if policy_name.isdecimal():
        fit_result = fit_policy(trace_model_info(model), int(policy_name) * 2**30, WorkloadOptions(**shape))
        policy = load_policy(fit_result.settings)
        shape["checkpointing"] = fit_result.plan.forecast.setting.checkpointing
        policy_name = f"`fit` for {policy_name} GiB"
    else:
        policy = load_policy(policy_name)
        policy_name = f"`{policy_name}`"
    plan = fp8plan.analyze(model, policy, **shape)
    before_timing((workload, plan, policy))
    measured = benchmark.measure_training(
        workload.build_model("cuda", torch.bfloat16), get_known_inputs(model, None), plan, policy
    )
    pairs = ((plan.memory.peak_bytes / 2**30, measured.peak_bytes / 2**30), (plan.forecast.step.ms, measured.ms))
    figures = (f"{forecast:.1f} | {real:.1f} | {forecast / real - 1:+.1%}" for forecast, real in pairs)
    size = f"{workload.batch} x {workload.seq}"
    if accumulate > 1:
        size += f" x {accumulate}"
    if shape["checkpointing"]:
        size += ", checkpointed"
    return f"| {name} | {policy_name} | {size} | {' | '.join(figures)} |"


if __name__ == "__main__":
    print("| Model | Policy | Batch | Forecast GiB | Measured | Error | Forecast ms | Measured | Error |")
    for case_name in CASES:
        print(measure_case(case_name), flush=True)
        torch.compiler.reset()
        gc.collect()
