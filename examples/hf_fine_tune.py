"""Fine-tunes a pretrained language model with Trainer, and saves one that loads without fp8plan."""

import texts
import transformers

import fp8plan

options = texts.parse_options(__doc__, "HuggingFaceTB/SmolLM2-135M-Instruct", rate=1e-4)
data = texts.tokenize_reference(transformers.AutoTokenizer.from_pretrained(options.model), options.length)
model = transformers.AutoModelForCausalLM.from_pretrained(options.model)

model = fp8plan.compile(model, {"fp8_when": "always"})  # "o2" would find a model this small faster in bf16

settings = transformers.TrainingArguments(
    options.output, max_steps=options.steps, learning_rate=options.rate, save_strategy="no"
)
trainer = transformers.Trainer(model, settings, train_dataset=data[8:], eval_dataset=data[:8])
before = trainer.evaluate()["eval_loss"]
trainer.train()
trainer.save_model()
print(f"loss {before:.3f} -> {trainer.evaluate()['eval_loss']:.3f}; {fp8plan.verify(model)}")
