"""Fine-tunes BERT to tell prose from code, on padded batches of changing length."""

import texts
import transformers

import fp8plan

options = texts.parse_options(__doc__, "google-bert/bert-base-cased", rate=5e-5)
tokenizer = transformers.AutoTokenizer.from_pretrained(options.model, model_max_length=options.length)
data = texts.build_classification_rows(tokenizer)
model = transformers.AutoModelForSequenceClassification.from_pretrained(options.model, num_labels=2)

model = fp8plan.compile(model, {"fp8_when": "always"})  # "o2" would find a model this small faster in bf16


def compute_accuracy(prediction: transformers.EvalPrediction) -> dict[str, float]:
    return {"accuracy": (prediction.predictions.argmax(-1) == prediction.label_ids).mean()}


settings = transformers.TrainingArguments(
    options.output, max_steps=options.steps, learning_rate=options.rate, save_strategy="no"
)
parts = {"train_dataset": data[64:], "eval_dataset": data[:64], "processing_class": tokenizer}
trainer = transformers.Trainer(model, settings, **parts, compute_metrics=compute_accuracy)
before = trainer.evaluate()
trainer.train()
after = trainer.evaluate()
print(f"accuracy {before['eval_accuracy']:.0%} -> {after['eval_accuracy']:.0%}")
print(f"loss {before['eval_loss']:.3f} -> {after['eval_loss']:.3f}; {fp8plan.verify(model)}")
