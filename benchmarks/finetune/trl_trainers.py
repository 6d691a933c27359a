"""Builds TRL's trainer for a fine-tuning run, on the batches of the plain loop."""

from functools import partial
from typing import Any

import datasets
import tokenizers
import transformers
import trl

from benchmarks.finetune.jobs import PROMPT_FRACTION, Row, collate_rows
from benchmarks.finetune.losses import DPO_BETA
from benchmarks.finetune.run import MAX_GRAD_NORM, FineTuningRun
from benchmarks.measure import DEVICE


def create_trainer(run: FineTuningRun, step_indices: list[int], output_directory: str) -> Any:
    """Return the trainer that takes one step on the batches of each of `step_indices`, in that order."""
    workload = run.workload
    batches = [run.create_rows(index) for step in step_indices for index in run.list_batch_indices(step)]
    settings = {
        "output_dir": output_directory,
        "max_steps": len(step_indices),
        "max_length": workload.seq,
        "gradient_accumulation_steps": workload.micro_batch_count,
        # True would checkpoint every block again, whatever `minimize_checkpointing` has found.
        "gradient_checkpointing": not run.variant.is_tuned,
        "max_grad_norm": MAX_GRAD_NORM,
        "train_sampling_strategy": "sequential",
        "bf16": True,
        "use_cpu": DEVICE == "cpu",
        "save_strategy": "no",
        "logging_strategy": "no",
        "report_to": [],
        "disable_tqdm": True,
    }
    options = {"processing_class": _create_tokenizer(run.config.vocab_size), "optimizers": (run.optimizer, None)}
    rows = [row for batch in batches for row in batch]
    if run.job.loss == "sft":
        config = trl.SFTConfig(
            **settings,
            per_device_train_batch_size=workload.batch,
            dataset_kwargs={"skip_prepare_dataset": True},
        )
        collator = partial(collate_rows, layout=run.layout)
        dataset = datasets.Dataset.from_list(rows)
        return trl.SFTTrainer(run.model, args=config, train_dataset=dataset, data_collator=collator, **options)
    config = trl.DPOConfig(
        **settings, per_device_train_batch_size=workload.batch // 2, beta=DPO_BETA, precompute_ref_log_probs=True
    )
    dataset = datasets.Dataset.from_list(list(map(_create_preference, rows[::2], rows[1::2])))
    return trl.DPOTrainer(run.model, args=config, train_dataset=dataset, **options)


def _create_tokenizer(vocab_size: int) -> Any:
    """Return a tokenizer whose words are the token IDs."""
    vocabulary = {str(token_id): token_id for token_id in range(vocab_size)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "0"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer.add_special_tokens([tokenizers.AddedToken(word, single_word=True) for word in ("0", "1")])
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, pad_token="0", eos_token="1")


def _create_preference(chosen: Row, rejected: Row) -> dict[str, str]:
    """Return a pair that is as long as the rows once TRL has added the end-of-text token."""
    prompt_length = int(PROMPT_FRACTION * len(chosen["input_ids"]))
    parts = {
        "prompt": chosen["input_ids"][:prompt_length],
        "chosen": chosen["input_ids"][prompt_length:-1],
        "rejected": rejected["input_ids"][prompt_length:-1],
    }
    return {name: "".join(f" {token_id}" for token_id in token_ids) + " " for name, token_ids in parts.items()}
