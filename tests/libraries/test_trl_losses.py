"""TRL's losses on the planned head, compared with TRL's own kernels on an uncompiled model."""

import peft
import pytest
import torch
import transformers
from accelerate.state import AcceleratorState
from trl.trainer.utils import add_fused_lm_head, selective_log_softmax_and_entropy

import fp8plan
from fp8plan.kernels import execution_log
from tests.head_recorder import HeadRecorder
from tests.libraries.trl_trainers import PREFERENCES, create_trainer, make_text, train_and_get_logs
from tests.support import (
    assert_gradients_close,
    build_llama,
    collect_gradients,
    compute_relative_error,
    make_batch,
    make_fp8_policy,
)

pytestmark = pytest.mark.usefixtures("eager")
FULL = pytest.mark.full

CLASS_COUNT = 1003
CHUNK_NUMEL = 128 * 1008
PROMPTS = [{"prompt": make_text(8 * row)} for row in range(4)]
COMPLETIONS = [row | {"completion": make_text(40 * index, 60 + 20 * index)} for index, row in enumerate(PROMPTS)]
LONG_PREFERENCES = [
    row | {"chosen": make_text(20 + index, 40 + index), "rejected": make_text(150 + index, 30)}
    for index, row in enumerate(PROMPTS)
]


@pytest.fixture(autouse=True)
def _use_small_chunks(monkeypatch):
    monkeypatch.setattr("fp8plan.formats.LOSS_CHUNK_BYTES", 1)
    monkeypatch.setattr("fp8plan.kernels.loss.get_max_pending_rows", lambda _, chunk_row_count: chunk_row_count)
    yield
    AcceleratorState._reset_state(reset_partial_state=True)


def build_model(**changes):
    model = build_llama(**{"vocab_size": CLASS_COUNT, "num_hidden_layers": 1} | changes)
    with torch.no_grad():
        model.lm_head.weight.mul_(8)  # a softmax that is far from uniform
    return model


def compute_rewards(completions, **_):
    return [float(index) for index in range(len(completions))]


def create_case_trainer(name, model, output_directory, settings):
    if name == "SFT":
        return create_trainer(name, model, output_directory, COMPLETIONS, settings)
    if name == "DPO":
        return create_trainer(name, model, output_directory, LONG_PREFERENCES, settings, ref_model=build_model())
    settings = settings | {"max_completion_length": 72, "temperature": 0.8}
    if name == "GRPO":
        settings["num_generations"] = 2
        return create_trainer(name, model, output_directory, PROMPTS, settings, reward_funcs=compute_rewards)
    return create_trainer(name, model, output_directory, PROMPTS, settings, teacher_model=build_model(hidden_size=48))


@pytest.mark.parametrize(
    ("name", "settings", "forward_pass_count"),
    [
        ("SFT", {}, 1),
        pytest.param("SFT", {"loss_type": "dft"}, 2, marks=FULL),
        ("DPO", {}, 3),
        pytest.param("GRPO", {}, 2, marks=FULL),
        pytest.param("Distillation", {"beta": 0.5}, 2, marks=FULL),
        pytest.param("Distillation", {"beta": 0.0}, 2, marks=FULL),
    ],
)
def test_trainer_loss_runs_on_fp8_head_without_full_logits(tmp_path, name, settings, forward_pass_count):
    """`forward_pass_count` counts the GEMMs that compute a row's logits, also for a reference or a teacher."""
    model = fp8plan.compile(build_model(), make_fp8_policy("o3"))
    trainer = create_case_trainer(name, model, tmp_path, settings)
    plain_trainer = create_case_trainer(name, build_model(), tmp_path, settings)
    for current_trainer in (trainer, plain_trainer):
        current_trainer.model.train()
        current_trainer.current_gradient_accumulation_steps = 1
    inputs = plain_trainer._prepare_inputs(next(iter(plain_trainer.get_train_dataloader())))
    plain_trainer._metrics["train"].clear()
    label_count = int((inputs["labels"] != -100).sum() if name == "SFT" else inputs["completion_mask"].sum())
    assert label_count > 256

    expected_loss = plain_trainer.compute_loss(plain_trainer.model, dict(inputs))
    expected_loss.backward()
    with HeadRecorder(CLASS_COUNT) as recorder:
        loss = trainer.compute_loss(model, dict(inputs))
        loss.backward()

    assert loss.item() == pytest.approx(expected_loss.item(), rel=0.02, abs=1e-4)
    actual_grads, expected_grads = collect_gradients(model), collect_gradients(plain_trainer.model)
    assert_gradients_close(actual_grads, expected_grads, tolerance=0.25, total_tolerance=0.15)
    assert {gemm for gemm, _ in execution_log.get_executed_gemms(model.lm_head.weight)} == set(fp8plan.formats.GEMMS)
    assert fp8plan.verify(model).fp8_matmuls == 8
    assert recorder.max_numel <= CHUNK_NUMEL
    assert recorder.multiplied_row_count == forward_pass_count * -(-label_count // 128) * 128
    metrics, expected_metrics = trainer._metrics["train"], plain_trainer._metrics["train"]
    assert "entropy" in metrics
    assert metrics.keys() == expected_metrics.keys()
    if name == "DPO":  # the uncompiled margins are rounding errors of either sign
        assert metrics["rewards/margins"] == [0]
        expected_metrics["rewards/accuracies"] = [0]
    for metric_name, expected in expected_metrics.items():
        assert metrics[metric_name] == pytest.approx(expected, rel=0.01, abs=0.01), metric_name


def build_capped_model():
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 1, "head_dim": 16}
    config = transformers.Gemma2Config(vocab_size=272, final_logit_softcapping=2.0, initializer_range=0.1, **sizes)
    config.unpadded_vocab_size = 257
    config.logit_scale = 0.5
    return transformers.Gemma2ForCausalLM(config)


@pytest.mark.parametrize("id_names", [(), ("score_ids",), ("support_ids", "score_ids")])
def test_fused_lm_head_outputs_match_those_of_trl(id_names):
    inputs = make_batch()
    predictions = build_capped_model()(inputs["input_ids"]).logits[..., :257].argmax(-1).roll(1, 1)
    labels = inputs["labels"].where(torch.arange(33) < 20, predictions)
    inputs["labels"] = labels.where(torch.arange(33) > 4, -100)
    ids = torch.cat([labels[..., None], torch.randint(-1, 6, (3, 33, 5))], -1)
    inputs |= {name: ids if name == "support_ids" else ids[..., 1:3] for name in id_names}
    names = ("log_probs", "entropy", "log_sum_sq_probs", "mean_logits", "is_top1")
    models = fp8plan.compile(build_capped_model(), "bf16"), build_capped_model()
    outputs = []
    for model in models:
        add_fused_lm_head(model, temperature=0.7, outputs=names)
        output = model(**inputs, fused_lm_head=True)
        loss = output.loss + output.entropy.mean()
        (loss + output.score_log_probs.mean() if id_names else loss).backward()
        outputs.append(output)

    actual, expected = outputs
    assert execution_log.get_head_ops(models[0].lm_head.weight) == {"log-probabilities"}
    assert actual.keys() == expected.keys()
    for name in expected.keys() - {"is_top1", "label_mask"}:
        assert compute_relative_error(actual[name], expected[name]) < 0.02, name
    assert expected.is_top1.sum() > 30
    assert (actual.is_top1 != expected.is_top1).sum() <= 2  # of nearly equal logits
    assert_gradients_close(*map(collect_gradients, models), tolerance=0.06, total_tolerance=0.04)


@pytest.mark.parametrize("names", [("log_probs",), ("log_probs", "entropy", "is_top1")])
def test_fused_lm_head_without_labels_gives_zero_gradients(names):
    model = fp8plan.compile(build_model(), make_fp8_policy("o3"))
    add_fused_lm_head(model, outputs=names)
    input_ids = make_batch()["input_ids"]
    loss = model(input_ids, labels=torch.full_like(input_ids, -100), fused_lm_head=True).loss
    loss.backward()
    assert loss == 0
    assert not any(parameter.grad.any() for parameter in model.parameters())


@pytest.mark.parametrize("uses_autocast", [False, True])
def test_selective_log_softmax_and_entropy_run_fused(uses_autocast):
    input_ids = make_batch(shape=(4, 50))["input_ids"]
    models = fp8plan.compile(build_model(), "bf16"), build_model()
    results = []
    for model in models:
        with torch.autocast("cpu", enabled=uses_autocast):
            logits = model(input_ids).logits
        result = torch.stack(selective_log_softmax_and_entropy(logits[:, :-1], input_ids[:, 1:], temperature=0.7))
        result.mean().backward()
        results.append(result)
    assert execution_log.FULL_LOGITS not in execution_log.get_head_ops(models[0].lm_head.weight)
    assert compute_relative_error(*results) < 0.01
    assert_gradients_close(*map(collect_gradients, models), tolerance=0.05, total_tolerance=0.03)


def test_fused_lm_head_in_fp32_is_not_planned_in_fp8():
    model = fp8plan.compile(build_model(), make_fp8_policy("o3"))
    for wants_fp32, fp8_matmul_count in ((False, 8), (True, 7)):
        add_fused_lm_head(model, cast_lm_head_to_fp32=wants_fp32)
        model(**make_batch(), fused_lm_head=True).loss.backward()
        assert fp8plan.verify(model).fp8_matmuls == fp8_matmul_count
    assert "replaced the model's `forward`" in fp8plan.plan_of(model).matmuls[-1].reason


@FULL
def test_dpo_trainer_with_saved_copy_of_head_starts_at_zero_margin(tmp_path):
    model = fp8plan.compile(build_model(), make_fp8_policy("o3"))
    adapters = peft.LoraConfig(target_modules="all-linear", modules_to_save=["lm_head"])
    trainer = create_trainer("DPO", model, tmp_path, PREFERENCES, {"max_steps": 1}, peft_config=adapters)
    (log,) = train_and_get_logs(trainer)
    assert log["rewards/chosen"] == log["rewards/rejected"] == 0
    assert fp8plan.verify(model).fp8_matmuls == 7


@FULL
@pytest.mark.parametrize("has_lora", [False, True])
@pytest.mark.parametrize("is_tied", [False, True])
def test_dpo_trainer_with_unpadded_head_starts_at_zero_margin(tmp_path, has_lora, is_tied):
    """The FP8 cast reads an aligned head's weight as it is stored, and any other from a padded bf16 copy."""
    changes = {"vocab_size": 272, "tie_word_embeddings": is_tied}
    model = fp8plan.compile(build_model(**changes), make_fp8_policy("o3"))
    adapters = peft.LoraConfig(target_modules="all-linear") if has_lora else None
    options = {"peft_config": adapters, "ref_model": build_model(**changes)}
    (log,) = train_and_get_logs(create_trainer("DPO", model, tmp_path, PREFERENCES, {"max_steps": 1}, **options))
    assert log["rewards/chosen"] == log["rewards/rejected"] == 0
    assert fp8plan.verify(model).fp8_matmuls == 8
