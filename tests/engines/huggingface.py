"""Runs Hugging Face's `Trainer`, and through it Accelerate, on each rank."""

import os
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
import transformers
from accelerate import state
from torch import distributed

import fp8plan
from tests.support import VOCAB_SIZE, build_llama, make_batch, make_fp8_policy

IGNORE_INDEX = -100
SILENT_ARGUMENTS = {"report_to": [], "disable_tqdm": True}


class TrainerResult(NamedTuple):
    """The outcome of `run_trainer` on one rank."""

    losses: list[float]
    plan: fp8plan.Plan | None
    verify_result: Any
    wrapper_name: str
    world_size: int
    metrics: dict[str, float]
    generated_ids: torch.Tensor | None


def create_engine_arguments(engine):
    """Return the `TrainingArguments` that select `engine`."""
    if engine == "ddp":
        return {}
    version = int(engine[-1])
    if engine.startswith("fsdp"):
        fsdp_config = {"version": version, "cpu_ram_efficient_loading": False, "sync_module_states": False}
        return {"fsdp": "full_shard auto_wrap", "fsdp_config": fsdp_config}
    deepspeed_config = {
        "train_batch_size": "auto",
        "train_micro_batch_size_per_gpu": "auto",
        "gradient_accumulation_steps": "auto",
        "gradient_clipping": "auto",
        "bf16": {"enabled": "auto"},
        "zero_optimization": {
            "stage": version,
            "reduce_bucket_size": 100_000,
            "stage3_gather_16bit_weights_on_model_save": True,
        },
    }
    return {"deepspeed": deepspeed_config}


@contextmanager
def configure_accelerate(engine, device):
    """Make Accelerate use `engine` on `device`, and reset its global state afterwards.

    On a CPU, Accelerate would silently replace FSDP with DDP, and would tell DeepSpeed that there is one process.
    """
    original_init = state.AcceleratorState.__init__

    def initialize_cpu_state(self, *args, **kwargs):
        original_init(self, *args, **kwargs)
        overrides = {"device": torch.device("cpu")}  # FSDP1 and `torch.load` reject "cpu:0"
        if engine.startswith("fsdp") and kwargs.get("fsdp_plugin"):
            self.fsdp_plugin = kwargs["fsdp_plugin"]
            self.fsdp_plugin.set_mixed_precision("bf16")
            overrides["distributed_type"] = state.DistributedType.FSDP
        if engine.startswith("zero") and kwargs.get("deepspeed_plugin"):
            self.deepspeed_plugins = kwargs["deepspeed_plugin"]
            self.deepspeed_plugins.select(_from_accelerator_state=True)
            overrides["distributed_type"] = state.DistributedType.DEEPSPEED
            overrides["num_processes"] = distributed.get_world_size()
            overrides["process_index"] = distributed.get_rank()
            overrides["local_process_index"] = distributed.get_rank()
        state.PartialState._shared_state.update(overrides)
        vars(self).update(overrides)

    with ExitStack() as stack:
        stack.enter_context(patch.dict(os.environ))
        stack.callback(state.AcceleratorState._reset_state, reset_partial_state=True)
        stack.callback(transformers.integrations.deepspeed.unset_hf_deepspeed_config)
        if engine.startswith("zero"):
            import deepspeed

            deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # building this op would take a minute
        if device == "cpu":
            stack.enter_context(patch.object(state.AcceleratorState, "__init__", initialize_cpu_state))
            stack.enter_context(
                patch.object(torch.serialization, "default_restore_location", lambda storage, location: storage)
            )
        yield


def create_examples():
    """Return padded examples of different lengths, so that the loss depends on `num_items_in_batch`."""
    examples = []
    for index in range(32):
        input_ids = make_batch(index)["input_ids"][0]
        is_token = torch.arange(len(input_ids)) < 9 + index % 4 * 8
        labels = input_ids.masked_fill(~is_token, IGNORE_INDEX)
        examples.append({"input_ids": input_ids, "labels": labels, "attention_mask": is_token.long()})
    return examples


def compute_accuracy(prediction):
    labels = prediction.label_ids[:, 1:]
    is_correct = prediction.predictions[:, :-1].argmax(-1) == labels
    return {"accuracy": is_correct[labels != IGNORE_INDEX].mean()}


def create_sft_trainer(model, arguments, **trainer_options):
    import datasets
    import tokenizers
    import trl

    vocabulary = {str(token_id): token_id for token_id in range(VOCAB_SIZE)}
    word_tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "256"))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=word_tokenizer, eos_token="255", pad_token="256")
    unpadded_ids = [example["input_ids"][example["labels"] != IGNORE_INDEX] for example in create_examples()]
    dataset = datasets.Dataset.from_list([{"input_ids": input_ids.tolist()} for input_ids in unpadded_ids])
    return trl.SFTTrainer(
        model,
        trl.SFTConfig(**arguments),
        train_dataset=dataset,
        eval_dataset=dataset,
        processing_class=tokenizer,
        **trainer_options,
    )


def create_hf_trainer(model, arguments):
    return transformers.Trainer(
        model,
        transformers.TrainingArguments(**arguments),
        train_dataset=create_examples(),
        eval_dataset=create_examples(),
        compute_metrics=compute_accuracy,
    )


def run_trainer(
    engine,
    output_directory,
    device="cpu",
    resume_from=None,
    preset="o3",
    mixed_precision="bf16",
    create_trainer=create_hf_trainer,
):
    """Train, evaluate, generate and save a Llama. With `preset=None`, it runs without fp8plan."""
    model = build_llama(use_cache=False)
    if preset:
        fp8plan.compile(model, make_fp8_policy(preset))
    arguments = {
        "output_dir": output_directory,
        "per_device_train_batch_size": 2,
        "gradient_accumulation_steps": 2,
        "max_steps": 6,
        "save_steps": 3,
        "logging_steps": 1,
        "learning_rate": 3e-3,
        "gradient_checkpointing": True,
        "bf16": mixed_precision == "bf16",
        "use_cpu": device == "cpu",
        **SILENT_ARGUMENTS,
    }
    stance = "force_eager" if device == "cpu" else "default"
    with configure_accelerate(engine, device), torch.compiler.set_stance(stance):
        os.environ["ACCELERATE_MIXED_PRECISION"] = mixed_precision
        trainer = create_trainer(model, arguments | create_engine_arguments(engine))
        trainer.train(resume_from)
        losses = [record["loss"] for record in trainer.state.log_history if "loss" in record]
        plan = fp8plan.plan_of(model) if preset else None
        verify_result = fp8plan.verify(model) if preset else None
        wrapper_name = type(trainer.model_wrapped).__name__
        world_size = trainer.accelerator.num_processes
        metrics = trainer.evaluate()
        generated_ids = None
        if engine != "fsdp1":  # `generate` would bypass the FSDP1 wrapper, which all-gathers the weights
            prompt = make_batch(device=device)["input_ids"][:, :4]
            generated_ids = model.generate(prompt, max_new_tokens=3, do_sample=False, use_cache=True).cpu()
        trainer.save_model(f"{output_directory}/final")
        distributed.barrier()
    return TrainerResult(losses, plan, verify_result, wrapper_name, world_size, metrics, generated_ids)
