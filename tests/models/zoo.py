"""Unmodified architectures in tiny configurations. Each entry builds a model and a batch with labels."""

from functools import partial

import torch
import transformers

from tests.models import custom
from tests.support import VOCAB_SIZE, make_batch

SIZES = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
TEXT_CONFIG = SIZES | {"vocab_size": VOCAB_SIZE, "pad_token_id": VOCAB_SIZE - 1, "bos_token_id": 0, "eos_token_id": 0}
GROUPED_QUERY_CONFIG = TEXT_CONFIG | {"num_key_value_heads": 2, "head_dim": 16}
VISION_CONFIG = SIZES | {"image_size": 32, "patch_size": 8}
IMAGE_TOKEN_ID = 200
VISION_START_TOKEN_ID = 199
_WHISPER_STACK_SIZES = {"layers": 2, "attention_heads": 4, "ffn_dim": 128}


def make_padded_batch():
    inputs = make_batch()
    mask = torch.arange(33) < torch.tensor([[33], [20], [7]])
    return inputs | {"attention_mask": mask.long(), "labels": inputs["labels"].masked_fill(~mask, -100)}


def make_image_batch():
    # With balanced labels, the samples' bias gradients would cancel to rounding error.
    return {"pixel_values": torch.randn(6, 3, 32, 32), "labels": torch.tensor([0, 0, 0, 0, 0, 1])}


def make_speech_batch():
    return {"input_features": torch.randn(3, 16, 48), "labels": make_batch()["labels"]}


def make_llava_batch():
    inputs = make_batch()
    inputs["input_ids"][:, 1:17] = IMAGE_TOKEN_ID
    return inputs | {"pixel_values": torch.randn(3, 3, 32, 32)}


def make_qwen2_vl_batch():
    inputs = make_batch()
    input_ids = inputs["input_ids"]
    input_ids[:, 0] = VISION_START_TOKEN_ID
    input_ids[:, 1:5] = IMAGE_TOKEN_ID
    return inputs | {
        "image_grid_thw": torch.tensor([[1, 4, 4]] * 3),
        "mm_token_type_ids": (input_ids == IMAGE_TOKEN_ID).int(),
        "pixel_values": torch.randn(48, 96),
    }


def _build_model_and_inputs(class_name, make_inputs, **config):
    model_class = getattr(transformers, class_name)
    return model_class(model_class.config_class(**config)), make_inputs()


def make_builder(class_name, make_inputs=make_padded_batch, **config):
    """Return a function that builds the transformers model `class_name` with `config`, and its inputs."""
    return partial(_build_model_and_inputs, class_name, make_inputs, **config)


ZOO = {
    "nn.TransformerEncoder": custom.build_encoder,
    "nn.TransformerDecoder": custom.build_decoder,
    "bare weights": custom.build_functional_model,
    "nanogpt": custom.build_gpt,
    "dit": custom.build_denoiser,
    "llama": make_builder("LlamaForCausalLM", **GROUPED_QUERY_CONFIG),
    "gpt2": make_builder(
        "GPT2LMHeadModel", **{key: value for key, value in TEXT_CONFIG.items() if key != "intermediate_size"}
    ),
    "bert": make_builder("BertForMaskedLM", **TEXT_CONFIG),
    "mixtral": make_builder(
        "MixtralForCausalLM", **GROUPED_QUERY_CONFIG, num_local_experts=4, output_router_logits=True
    ),
    "qwen3-moe": make_builder(
        "Qwen3MoeForCausalLM",
        **GROUPED_QUERY_CONFIG,
        num_experts=128,  # so that some experts receive no token
        num_experts_per_tok=2,
        moe_intermediate_size=24,
        output_router_logits=True,
    ),
    "mistral": make_builder("MistralForCausalLM", **GROUPED_QUERY_CONFIG, sliding_window=8),
    "qwen3": make_builder("Qwen3ForCausalLM", **GROUPED_QUERY_CONFIG),
    "gemma2": make_builder("Gemma2ForCausalLM", **GROUPED_QUERY_CONFIG, sliding_window=8),
    "gemma3": make_builder("Gemma3ForCausalLM", **GROUPED_QUERY_CONFIG, sliding_window=8),
    "phi3": make_builder("Phi3ForCausalLM", **TEXT_CONFIG),
    "gpt-neox": make_builder("GPTNeoXForCausalLM", **TEXT_CONFIG),
    "roberta": make_builder("RobertaForMaskedLM", **TEXT_CONFIG),
    "t5": make_builder(
        "T5ForConditionalGeneration",
        vocab_size=VOCAB_SIZE,
        d_model=64,
        d_kv=16,
        d_ff=128,
        num_layers=2,
        num_heads=4,
        feed_forward_proj="gated-gelu",
        decoder_start_token_id=0,
    ),
    "vit": make_builder("ViTForImageClassification", make_image_batch, **VISION_CONFIG),
    "swin": make_builder(
        "SwinForImageClassification",
        make_image_batch,
        image_size=32,
        embed_dim=32,
        depths=[2, 2],
        num_heads=[2, 4],
        window_size=4,
    ),
    "whisper": make_builder(
        "WhisperForConditionalGeneration",
        make_speech_batch,
        **{key: value for key, value in TEXT_CONFIG.items() if key not in SIZES},
        **{f"{stack}_{key}": value for stack in ("encoder", "decoder") for key, value in _WHISPER_STACK_SIZES.items()},
        d_model=64,
        num_mel_bins=16,
        max_source_positions=24,
        decoder_start_token_id=0,
    ),
    "llava": make_builder(
        "LlavaForConditionalGeneration",
        make_llava_batch,
        text_config=GROUPED_QUERY_CONFIG | {"model_type": "llama"},
        vision_config=VISION_CONFIG | {"model_type": "clip_vision_model"},
        image_token_index=IMAGE_TOKEN_ID,
        vision_feature_layer=-1,
    ),
    "qwen2-vl": make_builder(
        "Qwen2VLForConditionalGeneration",
        make_qwen2_vl_batch,
        text_config=GROUPED_QUERY_CONFIG | {"rope_parameters": {"rope_type": "default", "mrope_section": [2, 3, 3]}},
        vision_config={"depth": 2, "embed_dim": 32, "hidden_size": 64, "num_heads": 2, "patch_size": 4},
        image_token_id=IMAGE_TOKEN_ID,
        vision_start_token_id=VISION_START_TOKEN_ID,
    ),
}
