"""Builds TRL's preference and online trainers, with a tokenizer whose words are token IDs."""

import datasets
import tokenizers
import transformers
import trl

from tests.support import VOCAB_SIZE

SETTINGS = {"per_device_train_batch_size": 4, "max_steps": 6, "learning_rate": 2e-3, "logging_steps": 1}
SETTINGS |= {"use_cpu": True, "report_to": [], "save_strategy": "no", "disable_tqdm": True}


def create_trainer(name, model, output_directory, rows, settings=None, **options):
    vocabulary = {str(token_id): token_id for token_id in range(VOCAB_SIZE)}
    word_tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "256"))
    word_tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=word_tokenizer, eos_token="255", pad_token="256")
    config = getattr(trl, f"{name}Config")(output_dir=str(output_directory), **SETTINGS | (settings or {}))
    dataset = rows if isinstance(rows, datasets.Dataset) else datasets.Dataset.from_list(rows)
    trainer_class = getattr(trl, f"{name}Trainer")
    return trainer_class(model, args=config, train_dataset=dataset, processing_class=tokenizer, **options)


def make_text(start, length=6):
    return "".join(f" {token_id}" for token_id in range(start, start + length)) + " "


PREFERENCES = [
    {"prompt": make_text(8 * row), "chosen": make_text(100 + row), "rejected": make_text(200 + row)} for row in range(4)
]


def train_and_get_logs(trainer):
    trainer.train()
    return [entry for entry in trainer.state.log_history if "loss" in entry]
