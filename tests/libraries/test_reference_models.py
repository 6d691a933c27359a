"""TRL's trainers that compare a compiled model with a reference model."""

import copy
import math

import datasets
import peft
import pytest
import torch
import transformers
import trl
from accelerate.state import AcceleratorState
from trl.trainer.callbacks import SyncRefModelCallback

import fp8plan
from fp8plan.plan.plan import Plan
from tests.libraries.trl_trainers import PREFERENCES, create_trainer, make_text, train_and_get_logs
from tests.support import (
    assert_gradients_close,
    build_llama,
    collect_gradients,
    is_bitwise_equal,
    make_batch,
    make_fp8_policy,
)

FULL = pytest.mark.full
FP8_MATMUL_COUNTS = {"o2": 14, "blockwise": 14, "o3": 15}


@pytest.fixture(autouse=True)
def _reset_accelerate():
    yield
    AcceleratorState._reset_state(reset_partial_state=True)


@pytest.fixture
def load_model(tmp_path):
    """A function that loads a small Llama from a directory, from which TRL loads its reference too."""
    model = build_llama(initializer_range=0.1)
    with torch.no_grad():
        model.model.embed_tokens.weight[:8, 1:] *= 1e-3  # outliers, which make a tensor scale depend on the batch
        model.model.layers[0].mlp.up_proj.weight[0] *= 300
    model.save_pretrained(tmp_path / "model")
    return lambda: transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "model")


def create_lora_config():
    return peft.LoraConfig(target_modules="all-linear", lora_alpha=128)


def assert_dpo_starts_at_zero_and_trains(trainer, fp8_matmul_count=14):
    first_log, *_, last_log = train_and_get_logs(trainer)
    assert first_log["rewards/chosen"] == first_log["rewards/rejected"] == 0
    assert first_log["loss"] == pytest.approx(math.log(2))
    assert last_log["loss"] < 0.6
    assert fp8plan.verify(trainer.model).fp8_matmuls == fp8_matmul_count


@pytest.mark.usefixtures("eager")
@pytest.mark.parametrize(
    ("source", "preset"),
    [
        ("name", "o2"),
        pytest.param("precomputed", "o2", marks=FULL),
        ("lora", "o3"),
        *(pytest.param("name", preset, marks=FULL) for preset in ("o3", "blockwise")),
        *(
            pytest.param(source, "o3", marks=FULL)
            for source in ("instance", "copy", "compiled", "lora_and_instance", "lora_precomputed")
        ),
    ],
)
def test_dpo_trainer_starts_at_zero_margin_and_trains(tmp_path, load_model, source, preset):
    model = fp8plan.compile(load_model(), make_fp8_policy(preset))
    settings, options = {}, {}
    if "lora" in source:
        options["peft_config"] = create_lora_config()
    if "precomputed" in source:
        settings = {"precompute_ref_log_probs": True, "precompute_ref_batch_size": 1}
    if "instance" in source:
        options["ref_model"] = load_model()
    if source == "copy":
        from trl.experimental.utils import create_reference_model  # the import warns

        options["ref_model"] = create_reference_model(model)
    if source == "compiled":
        options["ref_model"] = fp8plan.compile(load_model(), "bf16")
    trainer = create_trainer("DPO", model, tmp_path, PREFERENCES, settings, **options)
    assert_dpo_starts_at_zero_and_trains(trainer, FP8_MATMUL_COUNTS[preset])


@FULL
@pytest.mark.parametrize("with_lora", [False, True])
def test_dpo_trainer_starts_at_zero_margin_with_compiled_blocks(tmp_path, load_model, with_lora, device):
    model = fp8plan.compile(load_model(), make_fp8_policy("o3"))
    adapters = create_lora_config() if with_lora else None
    trainer = create_trainer("DPO", model, tmp_path, PREFERENCES, {"use_cpu": device == "cpu"}, peft_config=adapters)
    assert_dpo_starts_at_zero_and_trains(trainer, FP8_MATMUL_COUNTS["o3"])


@FULL
@pytest.mark.parametrize("preset", ["o2", "o3"])
def test_dpo_trainer_gradients_follow_the_uncompiled_model(tmp_path, preset):
    def compute_gradients(model):
        trainer = create_trainer("DPO", model, tmp_path, PREFERENCES, ref_model=build_llama())
        trainer.compute_loss(model.train(), trainer.data_collator(list(trainer.train_dataset))).backward()
        return collect_gradients(model)

    model = fp8plan.compile(build_llama(), make_fp8_policy(preset))
    actual, expected = compute_gradients(model), compute_gradients(build_llama())
    assert_gradients_close(actual, expected, tolerance=0.25, total_tolerance=0.15)
    assert fp8plan.verify(model).fp8_matmuls == FP8_MATMUL_COUNTS[preset]


@FULL
@pytest.mark.usefixtures("eager")
def test_dpo_trainer_reference_follows_rules_that_name_adapters(tmp_path, load_model):
    rules = [{"match": "**.mlp.up_proj.base_layer", "matmul": "bf16"}]
    model = peft.get_peft_model(load_model(), create_lora_config())
    fp8plan.compile(model, make_fp8_policy(rules=rules))
    trainer = create_trainer("DPO", model, tmp_path, PREFERENCES, ref_model=load_model())
    assert_dpo_starts_at_zero_and_trains(trainer, fp8_matmul_count=12)


@FULL
@pytest.mark.usefixtures("eager")
def test_dpo_trainer_does_not_reuse_log_probs_of_another_precision(tmp_path, load_model):
    datasets.Dataset.from_list(PREFERENCES).save_to_disk(tmp_path / "dataset")
    settings = {"precompute_ref_log_probs": True}
    for policy in ("bf16", make_fp8_policy()):
        model = fp8plan.compile(load_model(), policy)
        trainer = create_trainer("DPO", model, tmp_path, datasets.load_from_disk(tmp_path / "dataset"), settings)
    assert_dpo_starts_at_zero_and_trains(trainer)


@FULL
@pytest.mark.usefixtures("eager")
def test_kto_trainer_starts_at_zero_reward(tmp_path, load_model):
    rows = [{"prompt": make_text(8 * row), "completion": make_text(100 + row), "label": row < 2} for row in range(4)]
    trainer = create_trainer("KTO", fp8plan.compile(load_model(), make_fp8_policy()), tmp_path, rows, {"max_steps": 1})
    (log,) = train_and_get_logs(trainer)
    assert log["rewards/chosen"] == log["rewards/rejected"] == log["kl"] == 0
    assert fp8plan.verify(trainer.model).fp8_matmuls == 14


@pytest.mark.usefixtures("eager")
@pytest.mark.parametrize("name", ["GRPO", pytest.param("RLOO", marks=FULL)])
def test_online_trainer_starts_at_zero_kl(tmp_path, load_model, name):
    def compute_rewards(completions, **_):
        return [float(index) for index in range(len(completions))]

    settings = {"beta": 0.1, "num_generations": 2, "max_completion_length": 4, "max_steps": 1}
    settings["gradient_accumulation_steps"] = 2  # the micro-batches are shuffled after the reference has run
    model = fp8plan.compile(load_model(), make_fp8_policy())
    rows = [{"prompt": row["prompt"]} for row in PREFERENCES]
    (log,) = train_and_get_logs(create_trainer(name, model, tmp_path, rows, settings, reward_funcs=compute_rewards))
    assert log["kl"] == 0
    assert fp8plan.verify(model).fp8_matmuls == 14


def test_dpo_trainer_removes_min_tokens_except_for_generate():
    with torch.device("meta"):
        sizes = {"hidden_size": 4096, "intermediate_size": 8192, "num_hidden_layers": 1}
        model = fp8plan.compile(build_llama(**sizes))
    min_tokens = fp8plan.plan_of(model).min_tokens
    assert min_tokens > 1
    trainer = trl.DPOTrainer.__new__(trl.DPOTrainer)  # the constructor would move the weights off the meta device
    trainer.model = model
    trainer.callback_handler = transformers.trainer_callback.CallbackHandler(
        [transformers.DefaultFlowCallback], model, None, None, None
    )
    trainer.ref_model = copy.deepcopy(model)
    for plan in map(fp8plan.plan_of, (model, trainer.ref_model)):
        assert plan.fp8_share > 0.9
        assert (plan.min_tokens, plan.min_decode_tokens) == (0, min_tokens)
        assert Plan.model_validate_json(plan.model_dump_json()) == plan


@pytest.mark.usefixtures("eager")
def test_sync_ref_model_keeps_equal_weights_and_small_increments(tmp_path, load_model):
    model = fp8plan.compile(load_model(), make_fp8_policy("o3"))
    reference = create_trainer("DPO", model, tmp_path, PREFERENCES, {"sync_ref_model": True}).ref_model
    model(torch.zeros(1, 4, dtype=torch.long))  # the first call casts the weights
    SyncRefModelCallback.sync_target_model(model, reference, 0.6)
    assert all(map(is_bitwise_equal, reference.parameters(), model.parameters()))

    reference.lm_head.weight.data.fill_(1.0)
    model.lm_head.weight.data.fill_(1.125)
    for _ in range(20):
        SyncRefModelCallback.sync_target_model(model, reference, 0.01)  # each increment is a sixth of a bf16 step
    assert reference.lm_head.weight.float().mean().item() == pytest.approx(1.125 - 0.125 * 0.99**20, abs=1e-3)


def test_trainer_outside_trl_keeps_its_ref_model_uncompiled(tmp_path):
    model = fp8plan.compile(build_llama(), make_fp8_policy())
    trainer = transformers.Trainer(model, transformers.TrainingArguments(tmp_path, use_cpu=True))
    assert not hasattr(trainer, "ref_model")
    trainer.ref_model = build_llama()
    assert trainer.ref_model(**make_batch()).logits.dtype == trainer.ref_model.dtype == torch.float32
    assert fp8plan.plan_of(model).matmuls[0].output == "tensor"


@FULL
@pytest.mark.usefixtures("eager")
def test_sync_ref_model_reads_frozen_fp8_weights(tmp_path, load_model):
    model = load_model()
    model.model.layers[0].requires_grad_(False)
    fp8plan.compile(model, make_fp8_policy("o3"))
    settings = {"sync_ref_model": True, "ref_model_sync_steps": 6, "ref_model_mixup_alpha": 1.0}
    trainer = create_trainer("DPO", model, tmp_path, PREFERENCES, settings)
    assert_dpo_starts_at_zero_and_trains(trainer, FP8_MATMUL_COUNTS["o3"])
    assert sum(tensor.weight == "fp8" for tensor in fp8plan.plan_of(model).tensors) == 7
    assert trainer.evaluate(trainer.train_dataset)["eval_rewards/margins"] == 0


@FULL
def test_distillation_trainer_keeps_its_teacher_uncompiled(tmp_path, load_model):
    model, teacher = fp8plan.compile(load_model(), make_fp8_policy()), load_model()
    rows = [{"prompt": row["prompt"]} for row in PREFERENCES]
    create_trainer("Distillation", model, tmp_path, rows, teacher_model=teacher)
    with pytest.raises(fp8plan.Fp8PlanError, match="has no plan"):
        fp8plan.plan_of(teacher)
    assert fp8plan.plan_of(model).matmuls[0].output == "tensor"
