"""Trains LoRA adapters on a base that is frozen in FP8, then saves them, and the model with them merged in."""

import peft
import texts
import transformers

import fp8plan

options = texts.parse_options(__doc__, "HuggingFaceTB/SmolLM2-135M-Instruct", rate=1e-3)
data = texts.tokenize_reference(transformers.AutoTokenizer.from_pretrained(options.model), options.length)
model = transformers.AutoModelForCausalLM.from_pretrained(options.model)
model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear"))

model = fp8plan.compile(model, {"extends": "o3", "fp8_when": "always"})  # "o3" alone would keep this small one in bf16

settings = transformers.TrainingArguments(
    options.output, max_steps=options.steps, learning_rate=options.rate, save_strategy="no"
)
trainer = transformers.Trainer(model, settings, train_dataset=data[8:], eval_dataset=data[:8])
before = trainer.evaluate()["eval_loss"]
trainer.train()
print(f"loss {before:.3f} -> {trainer.evaluate()['eval_loss']:.3f}; {fp8plan.verify(model)}")
model.save_pretrained(f"{options.output}/adapters")
model.merge_and_unload().save_pretrained(f"{options.output}/merged")
