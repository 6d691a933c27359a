"""The training loops of other libraries, in one process."""

import peft
import pytest
import torch
import transformers
from accelerate.state import AcceleratorState

import fp8plan
from fp8plan.runtime.parameters.fp8_weight import get_stored_weight
from tests.engines.huggingface import create_sft_trainer
from tests.support import build_llama, is_bitwise_equal, make_batch, make_fp8_policy, train_steps

pytestmark = pytest.mark.usefixtures("eager")
ROWS = [{key: value[0] for key, value in make_batch(step).items()} for step in range(32)]
SETTINGS = {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 2, "max_steps": 4, "save_steps": 2}
SETTINGS |= {"learning_rate": 2e-3, "use_cpu": True, "report_to": []}


@pytest.fixture(autouse=True)
def _reset_accelerate():
    yield
    AcceleratorState._reset_state(reset_partial_state=True)


def test_trainer_trains_evaluates_and_resumes(tmp_path):
    def run_trainer(checkpoint):
        model = fp8plan.compile(build_llama(), make_fp8_policy())
        arguments = transformers.TrainingArguments(tmp_path, **SETTINGS)
        trainer = transformers.Trainer(model, arguments, train_dataset=ROWS, eval_dataset=ROWS)
        trainer.train(checkpoint)
        assert fp8plan.verify(model).fp8_matmuls == 14
        return trainer.evaluate()["eval_loss"]

    assert run_trainer(None) == run_trainer(str(tmp_path / "checkpoint-2")) < 5.3


@pytest.mark.parametrize("with_lora", [pytest.param(False, marks=pytest.mark.full), True])
def test_sft_trainer_follows_the_uncompiled_losses(tmp_path, with_lora):
    def run_trainer(model):
        torch.manual_seed(0)
        adapters = peft.LoraConfig(target_modules="all-linear") if with_lora else None
        trainer = create_sft_trainer(model, {"output_dir": tmp_path, **SETTINGS}, peft_config=adapters)
        return trainer.train().training_loss, trainer.evaluate()["eval_loss"]

    model = fp8plan.compile(build_llama(), make_fp8_policy("o3"))
    assert run_trainer(model) == pytest.approx(run_trainer(build_llama()), rel=0.01)
    assert fp8plan.verify(model).fp8_matmuls == 15
    assert get_stored_weight(model.model.layers[0].mlp.up_proj.weight).itemsize == (1 if with_lora else 2)


@pytest.mark.parametrize(
    "precision", ["bf16-mixed", *(pytest.param(name, marks=pytest.mark.full) for name in ("32-true", "bf16-true"))]
)
def test_lightning_trains_and_resumes_without_a_plugin(tmp_path, precision):
    lightning = pytest.importorskip("lightning")

    class Task(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = fp8plan.compile(build_llama(), make_fp8_policy())

        def training_step(self, inputs):
            return self.model(**inputs).loss

        validation_step = training_step

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), 2e-3)

    def fit_task(epochs, checkpoint=None):
        quiet = {"logger": False, "enable_progress_bar": False, "enable_checkpointing": False, "accelerator": "cpu"}
        options = {"precision": precision, "gradient_clip_val": 1.0, "accumulate_grad_batches": 2}
        trainer = lightning.Trainer(max_epochs=epochs, **quiet, **options)
        loader = torch.utils.data.DataLoader(ROWS, 8)
        trainer.fit(task := Task(), loader, loader, ckpt_path=checkpoint)
        trainer.save_checkpoint(tmp_path / f"{epochs}.ckpt")
        assert fp8plan.verify(task).fp8_matmuls == 14
        return task.model

    uninterrupted = fit_task(2)
    fit_task(1)
    resumed = fit_task(2, tmp_path / "1.ckpt")
    assert all(map(is_bitwise_equal, uninterrupted.state_dict().values(), resumed.state_dict().values()))
    assert uninterrupted(**make_batch()).loss < 5.3


@pytest.mark.filterwarnings("ignore:0% of")
def test_initialize_follows_the_interface_of_ms_amp():
    model = build_llama()
    optimizer = torch.optim.AdamW(model.parameters())
    assert fp8plan.initialize(model, optimizer, opt_level="O1") == (model, optimizer)
    train_steps(model, optimizer, 1)
    assert fp8plan.plan_of(model) == fp8plan.analyze(build_llama(), "o1")
    assert fp8plan.verify(model).state_bytes == fp8plan.plan_of(model).memory.state_bytes
    with pytest.raises(fp8plan.Fp8PlanError, match="O1, O2 and O3"):
        fp8plan.initialize(model, optimizer, "O4")
