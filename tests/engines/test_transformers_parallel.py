"""Tensor and expert parallelism as transformers applies them, through `DistributedConfig`."""

from typing import NamedTuple
from unittest.mock import patch

import pytest
import torch
import torch.distributed.checkpoint as dcp
import transformers
from accelerate import Accelerator
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.tensor import DTensor
from transformers.distributed import DistributedConfig

import fp8plan
from tests.engines.huggingface import SILENT_ARGUMENTS, configure_accelerate
from tests.engines.scenarios import assert_steps_close, hash_tensors, mark_full
from tests.engines.trainers import StepResult, get_full_tensor
from tests.support import assert_gradients_close, compute_relative_error, make_batch, make_fp8_policy, train_steps

SIZES = {
    "vocab_size": 256,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}
# Every token goes to every expert, so that rounding cannot change the routing.
EXPERT_SIZES = {"head_dim": 16, "num_experts": 4, "num_experts_per_tok": 4, "moe_intermediate_size": 64}
CONFIGS = {
    "llama": lambda: transformers.LlamaConfig(**SIZES, attention_bias=True),
    "qwen3": lambda: transformers.Qwen3Config(**SIZES, head_dim=16, tie_word_embeddings=True),
    "phi3": lambda: transformers.Phi3Config(**SIZES, pad_token_id=255, eos_token_id=255),
    "qwen3_moe": lambda: transformers.Qwen3MoeConfig(**SIZES, **EXPERT_SIZES),
}
MICRO_BATCH_COUNT = 2


class RunResult(NamedTuple):
    losses: list[float]
    first_gradients: dict[str, torch.Tensor]
    evaluation_loss: float
    fp8_matmul_count: int
    dtensor_count: int
    replicas_hash: str
    graph_count: int
    graph_breaks: list[str]


def save_model(name, directory):
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(CONFIGS[name]()).save_pretrained(directory)
    return str(directory)


def load_model(directory, dtype=torch.float32, **parallel_options):
    config = DistributedConfig(**parallel_options) if parallel_options else None
    return transformers.AutoModelForCausalLM.from_pretrained(directory, dtype=dtype, distributed_config=config).train()


def make_padded_batch(index):
    input_ids = make_batch(index)["input_ids"]
    is_token = torch.arange(input_ids.shape[1]) < torch.tensor([[33], [9], [14]])
    return {"input_ids": input_ids, "attention_mask": is_token.long(), "labels": input_ids.masked_fill(~is_token, -100)}


def train_model(directory, eager, is_fine_tuning=False, step_count=3, **load_options):
    """Train with gradient accumulation, then evaluate. `is_fine_tuning` adds padding and checkpointing."""
    torch.compiler.reset()
    torch._dynamo.utils.counters.clear()
    model = fp8plan.compile(load_model(directory, **load_options), make_fp8_policy("o3"))
    if is_fine_tuning:
        model.gradient_checkpointing_enable()
    create_batch = make_padded_batch if is_fine_tuning else make_batch
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
    losses = []
    gradients = {}
    with torch.compiler.set_stance("force_eager" if eager else "default"):
        for step in range(step_count):
            optimizer.zero_grad()
            for index in range(MICRO_BATCH_COUNT):
                loss = model(**create_batch(step * MICRO_BATCH_COUNT + index)).loss
                loss.backward()
                losses.append(loss.item())
            gradients = gradients or {
                name: get_full_tensor(parameter.grad).float().clone() for name, parameter in model.named_parameters()
            }
            optimizer.step()
        counters = torch._dynamo.utils.counters
        graph_count = counters["stats"]["unique_graphs"]
        graph_breaks = list(counters["graph_break"])
        with torch.no_grad():
            evaluation_loss = model.eval()(**make_batch(99)).loss.item()
    replicas = [parameter.detach() for parameter in model.parameters() if not isinstance(parameter, DTensor)]
    return RunResult(
        losses=losses,
        first_gradients=gradients,
        evaluation_loss=evaluation_loss,
        fp8_matmul_count=fp8plan.verify(model).fp8_matmuls,
        dtensor_count=sum(isinstance(parameter, DTensor) for parameter in model.parameters()),
        replicas_hash=hash_tensors(replicas),
        graph_count=graph_count,
        graph_breaks=graph_breaks,
    )


@pytest.mark.parametrize(
    ("name", "eager", "options"),
    [
        ("qwen3", True, {}),
        mark_full("qwen3", False, {}),
        mark_full("llama", True, {"dtype": torch.bfloat16}),
        mark_full("qwen3", True, {"is_fine_tuning": True}),
        mark_full("phi3", True, {}),
        mark_full("qwen3_moe", True, {}),
        mark_full("qwen3_moe", True, {"enable_expert_parallel": True}),
        mark_full("qwen3_moe", False, {"enable_expert_parallel": True}),
    ],
    ids=str,
)
def test_distributed_config_trains_like_one_process(run_on_ranks, tmp_path, name, eager, options):
    directory = save_model(name, tmp_path)
    shared_options = {name: value for name, value in options.items() if name != "enable_expert_parallel"}
    expected = train_model(directory, eager=True, **shared_options)
    results = run_on_ranks(2, train_model, directory=directory, eager=eager, tp_size=2, **options)
    for result in results:
        assert result.graph_breaks == []
        assert result.graph_count == (0 if eager else 2)  # one for the blocks, and one for the final norm
        assert result.dtensor_count > 0
        assert result.fp8_matmul_count == expected.fp8_matmul_count > 0
        assert result.losses == pytest.approx(expected.losses, rel=0.01)
        assert result.evaluation_loss == pytest.approx(expected.evaluation_loss, rel=0.01)
        assert_gradients_close(result.first_gradients, expected.first_gradients, tolerance=0.2, total_tolerance=0.1)
    assert results[0].replicas_hash == results[1].replicas_hash


def plan_model(directory):
    return fp8plan.plan_of(fp8plan.compile(load_model(directory, tp_size=2), make_fp8_policy("o3")))


@pytest.mark.parametrize("name", ["qwen3", mark_full("llama"), mark_full("phi3"), mark_full("qwen3_moe")])
def test_analyze_with_tp_returns_the_plan_of_a_parallel_model(run_on_ranks, tmp_path, name):
    directory = save_model(name, tmp_path)
    plan = fp8plan.analyze(load_model(directory), make_fp8_policy("o3"), tp=2)
    assert plan.tp == 2
    assert run_on_ranks(2, plan_model, directory=directory) == [plan, plan]


def resume_from_checkpoint(directory, **load_options):
    """Return the losses of two steps without an interruption, and those after saving and loading before them."""
    losses = []
    for is_resumed in (False, True):
        model = fp8plan.compile(load_model(directory, **load_options), make_fp8_policy("o3"))
        optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
        with torch.compiler.set_stance("force_eager"):
            if not is_resumed:
                train_steps(model, optimizer, 2)
            state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
            if is_resumed:
                dcp.load(state, checkpoint_id=f"{directory}/checkpoint")
                set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
            else:
                dcp.save(state, checkpoint_id=f"{directory}/checkpoint")
            losses.append(train_steps(model, optimizer, [2, 3]))
    return losses


@pytest.mark.full
@pytest.mark.parametrize(("name", "is_expert_parallel"), [("qwen3", False), ("qwen3_moe", True)])
def test_distributed_config_resumes_exactly(run_on_ranks, tmp_path, name, is_expert_parallel):
    options = {"directory": save_model(name, tmp_path), "tp_size": 2, "enable_expert_parallel": is_expert_parallel}
    for expected_losses, losses in run_on_ranks(2, resume_from_checkpoint, **options):
        assert losses == expected_losses


def train_adapter_and_generate(directory, **load_options):
    import peft

    torch.manual_seed(0)
    config = peft.LoraConfig(target_modules=["q_proj", "down_proj"], init_lora_weights="gaussian")
    model = peft.get_peft_model(load_model(directory, **load_options), config)
    fp8plan.compile(model, make_fp8_policy("o3"))
    optimizer = torch.optim.AdamW([parameter for parameter in model.parameters() if parameter.requires_grad], 1e-2)
    with torch.compiler.set_stance("force_eager"):
        losses = train_steps(model, optimizer, 3)
        prompt = make_batch()["input_ids"][:, :4]
        options = {"max_new_tokens": 3, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
        output = model.eval().generate(input_ids=prompt, **options)
    weight_formats = {tensor.weight for tensor in fp8plan.plan_of(model).tensors}
    return losses, output.logits[0], output.sequences, weight_formats, fp8plan.verify(model).fp8_matmuls


@pytest.mark.full
@pytest.mark.parametrize("name", ["llama", "phi3"])
def test_distributed_config_trains_adapter_on_fp8_base_and_generates(run_on_ranks, tmp_path, name):
    directory = save_model(name, tmp_path)
    expected_losses, expected_logits, _, _, expected_matmul_count = train_adapter_and_generate(directory)
    results = run_on_ranks(2, train_adapter_and_generate, directory=directory, tp_size=2)
    for losses, logits, sequences, weight_formats, matmul_count in results:
        assert compute_relative_error(logits, expected_logits) < 0.1
        assert losses == pytest.approx(expected_losses, rel=0.01)
        assert torch.equal(sequences, results[0][2])
        assert "fp8" in weight_formats
        assert matmul_count == expected_matmul_count > 0


def run_hf_trainer(directory, is_compiled):
    """Return the loss and the gradient norm of each step, and the number of matmuls that ran in FP8."""
    model = load_model(directory, tp_size=2)
    if is_compiled:
        fp8plan.compile(model, make_fp8_policy("o3"))
    examples = [{name: ids[0] for name, ids in make_batch(index).items()} for index in range(16)]
    options = {"max_steps": 3, "logging_steps": 1, "learning_rate": 3e-3, "use_cpu": True, "save_strategy": "no"}
    # Accelerate takes its tensor-parallel path only on accelerators.
    as_multi_device = patch.object(Accelerator, "multi_device", True)
    with configure_accelerate("tp", "cpu"), as_multi_device, torch.compiler.set_stance("force_eager"):
        arguments = transformers.TrainingArguments(f"{directory}/output", **options, **SILENT_ARGUMENTS)
        trainer = transformers.Trainer(model, arguments, train_dataset=examples)
        trainer.train()
        assert trainer.model_wrapped is model
    steps = [StepResult(log["loss"], log["grad_norm"]) for log in trainer.state.log_history if "loss" in log]
    return steps, fp8plan.verify(model).fp8_matmuls if is_compiled else 0


@pytest.mark.full
def test_distributed_config_trains_under_trainer(run_on_ranks, tmp_path):
    directory = save_model("llama", tmp_path)
    expected_steps, _ = run_on_ranks(2, run_hf_trainer, directory=directory, is_compiled=False)[0]
    steps, matmul_counts = zip(*run_on_ranks(2, run_hf_trainer, directory=directory, is_compiled=True), strict=True)
    assert_steps_close(steps, expected_steps)
    assert matmul_counts == (15, 15)
