import pytest
import torch
import transformers

import fp8plan
from fp8plan.plan.plan import UNREACHED
from tests.models.zoo import GROUPED_QUERY_CONFIG, SIZES, TEXT_CONFIG, VISION_CONFIG, ZOO
from tests.support import make_fp8_policy

AUDIO_CONFIG = {"encoder_layers": 1, "d_model": 64, "encoder_attention_heads": 4, "encoder_ffn_dim": 64}


def build_model(class_name, **config):
    model_class = getattr(transformers, class_name)
    return model_class(model_class.config_class(**config))


@pytest.mark.parametrize(
    ("build", "expected_towers"),
    [
        (lambda: ZOO["llava"]()[0], {"vision_tower", "multi_modal_projector"}),
        (lambda: ZOO["qwen2-vl"]()[0], {"visual"}),
        (lambda: build_model("CLIPModel", text_config=TEXT_CONFIG, vision_config=VISION_CONFIG), set()),
        (lambda: build_model("VideoMAEModel", **VISION_CONFIG, num_frames=4), set()),
        (lambda: build_model("Wav2Vec2Model", **SIZES, conv_dim=[16] * 7), set()),
    ],
    ids=["llava", "qwen2-vl", "clip", "video", "audio"],
)
def test_analyze_derives_inputs_from_config_and_lists_unreached_towers(build, expected_towers):
    plan = fp8plan.analyze(build(), make_fp8_policy())
    unreached_towers = {matmul.module.split(".")[1] for matmul in plan.matmuls if matmul.reason == UNREACHED}
    assert unreached_towers == expected_towers
    assert sum(matmul.precision == "fp8" for matmul in plan.matmuls) >= 12


def test_compile_defers_plan_of_audio_language_model_to_first_batch(eager):
    model = build_model(
        "Qwen2AudioForConditionalGeneration", text_config=GROUPED_QUERY_CONFIG, audio_config=AUDIO_CONFIG
    )
    with pytest.raises(fp8plan.Fp8PlanError, match="first batch"):
        fp8plan.plan_of(fp8plan.compile(model, make_fp8_policy()))
    model(input_ids=torch.ones(1, 4, dtype=torch.long))
    assert fp8plan.plan_of(model).fp8_share > 0
