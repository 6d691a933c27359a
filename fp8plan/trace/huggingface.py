"""Inspects and builds Hugging Face models. transformers is imported only to build a model or a tokenizer."""

import inspect
import os
import sys
import traceback
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from fp8plan.errors import ModelError
from fp8plan.trace.wrapping import get_original_class, unwrap_module

# The order matters: encoders have a causal variant too, so the other tasks come first.
_AUTO_CLASS_TO_MAPPING = {
    "AutoModelForSeq2SeqLM": "MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING",
    "AutoModelForMaskedLM": "MODEL_FOR_MASKED_LM_MAPPING",
    "AutoModelForCausalLM": "MODEL_FOR_CAUSAL_LM_MAPPING",
    "AutoModel": "MODEL_MAPPING",
}


def _is_transformers_instance(value: object, class_name: str) -> bool:
    """Return `isinstance(value, transformers.<class_name>)`, without importing transformers."""
    transformers = sys.modules.get("transformers")
    return transformers is not None and isinstance(value, getattr(transformers, class_name))


def _unwrap_peft_model(model: Any) -> Any:
    if hasattr(model, "peft_config") and hasattr(model, "get_base_model"):
        return model.get_base_model()
    return model


def is_pretrained(model: nn.Module) -> bool:
    """Return whether `model` is a `PreTrainedModel`, or a PEFT wrapper that forwards its calls to one."""
    return _is_transformers_instance(_unwrap_peft_model(model), "PreTrainedModel")


def get_backbone(model: nn.Module) -> nn.Module | None:
    """Return the `base_model` below the head of a Hugging Face or PEFT `model`, or `None` if it has no head."""
    if not is_pretrained(model):
        return None
    pretrained_model = _unwrap_peft_model(model)
    backbone = pretrained_model.base_model
    return None if backbone is pretrained_model else backbone


def is_forward_patched(model: nn.Module) -> bool:
    """Return whether a library such as TRL or Liger has replaced `model.forward`.

    Wrappers from Accelerate and torch, which only add autocast, do not count.
    """
    if not is_pretrained(model):
        return False
    pretrained_model = _unwrap_peft_model(model)
    forward = vars(pretrained_model).get("forward")
    while forward is not None:
        function = getattr(forward, "__func__", forward)
        if function is type(pretrained_model).forward:
            return False
        defining_module = getattr(function, "__globals__", {}).get("__name__", "torch")
        if not defining_module.startswith(("accelerate.", "torch")):
            return True
        forward = getattr(function, "__wrapped__", None)
    return False


def is_multimodal(model: Any) -> bool:
    """Return whether `model` has a vision or audio tower. Only a real batch shows which towers run."""
    return is_pretrained(model) and (hasattr(model.config, "vision_config") or hasattr(model.config, "audio_config"))


def derive_inputs(model: Any) -> dict[str, torch.Tensor] | None:
    """Return keyword arguments for `model` that follow from its config, or `None` if there are none.

    A multimodal model gets its main input, and an image only if it cannot run without one.
    """
    if not is_pretrained(model):
        return None
    config = model.config
    input_name = model.main_input_name
    token_ids = torch.zeros(1, 8, dtype=torch.long)  # a classifier without a padding token rejects larger batches
    pixel_values = _create_pixel_values(getattr(config, "vision_config", None) or config)
    if input_name == "input_ids":
        main_input = token_ids.expand(1, 2, 8) if "MultipleChoice" in type(model).__name__ else token_ids
    elif input_name == "pixel_values" and pixel_values is not None:
        main_input = pixel_values
    elif input_name == "input_features" and hasattr(config, "max_source_positions"):
        main_input = torch.zeros(1, config.num_mel_bins, 2 * config.max_source_positions)
    else:
        return None
    inputs = {input_name: main_input}
    if config.is_encoder_decoder:
        inputs["decoder_input_ids"] = token_ids
    if hasattr(model, "get_text_features") and pixel_values is not None:  # CLIP compares a text with an image
        inputs["pixel_values"] = pixel_values
    return inputs


def _create_pixel_values(config: Any) -> torch.Tensor | None:
    """Return one blank image, or video clip, of the size in `config`. Return `None` if it has no `image_size`."""
    image_size = getattr(config, "image_size", None)
    if not image_size:
        return None
    if isinstance(image_size, int):
        image_size = (image_size, image_size)
    frame_dims = (config.num_frames,) if hasattr(config, "num_frames") else ()
    return torch.zeros(1, *frame_dims, getattr(config, "num_channels", 3), *image_size)


def find_kv_cache(values: Iterable[Any]) -> Any:
    """Return the KV cache among a call's argument `values`, or `None`.

    It is found by type, because the argument's name differs between releases of transformers.
    """
    for value in values:
        if value is None or isinstance(value, torch.Tensor | int | tuple):  # the common cases, tested cheaply
            continue
        if _is_transformers_instance(value, "Cache"):
            return value
    return None


def get_attention_implementation(config: Any) -> str | None:
    """Return the attention function that `config` selects, such as `sdpa`, or `None` for any other object."""
    return getattr(config, "_attn_implementation", None)


def is_only_loss_read(model: nn.Module) -> bool:
    """Return whether `model` has a class of transformers, and `Trainer.compute_loss` calls it for its loss only."""
    trainer_module = sys.modules.get("transformers.trainer")
    pretrained_model = _unwrap_peft_model(model)
    if trainer_module is None or not get_original_class(pretrained_model).__module__.startswith("transformers.models."):
        return False
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_code is getattr(trainer_module.Trainer.compute_loss, "__code__", None):
            trainer = frame.f_locals["self"]
            has_other_loss = trainer.compute_loss_func is not None or trainer.label_smoother is not None
            is_trained_model = _unwrap_peft_model(unwrap_module(trainer.model)) is pretrained_model
            return is_trained_model and not has_other_loss and not frame.f_locals["return_outputs"]
    return False


def disable_default_cache(model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """Return `kwargs` for a training call, with `use_cache=False` unless the caller asked for a KV cache.

    Configs enable the cache by default, for `generate`.
    """
    if not is_pretrained(model):
        return kwargs
    text_config = getattr(model.config, "text_config", None)  # a multimodal model has the setting there
    if not getattr(model.config, "use_cache", False) and not getattr(text_config, "use_cache", False):
        return kwargs
    if len(args) > 2:  # a cache may be among the positional arguments
        return kwargs
    if kwargs.get("use_cache") is not None or find_kv_cache(kwargs.values()) is not None:
        return kwargs
    parameters = inspect.signature(model.forward).parameters
    if "use_cache" in parameters or any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        return kwargs | {"use_cache": False}
    return kwargs


def build_pretrained_model(source: str, with_weights: bool = False, dtype: torch.dtype | None = None) -> nn.Module:
    """Build the model that `source` describes: a Hub id, a checkpoint directory or a config file.

    Without `with_weights`, the weights are initialized randomly, in `dtype`. Remote code never runs.
    """
    try:
        import transformers
    except ImportError:
        raise ModelError(
            f'MODEL "{source}" is not a Python file, and a Hugging Face model needs transformers\n'
            "  Install fp8plan's `hf` extra, or `pip install transformers`."
        ) from None
    try:
        config = transformers.AutoConfig.from_pretrained(source, trust_remote_code=False)
        model_class = _find_model_class(config)
        if with_weights:
            return model_class.from_pretrained(source, config=config)
        return _build_from_config(model_class, config, dtype)
    except Exception as error:  # transformers and the Hub client share no base class for a bad config
        if os.path.exists(source):
            problem = f'cannot build a model from "{source}"'
        else:
            problem = f'"{source}" is not a file, a directory or a Hub model'
        first_line = str(error).strip().partition("\n")[0]
        raise ModelError(
            f"{problem}: {first_line}\n"
            "  MODEL is model.py, model.py:name, a Hugging Face id, a checkpoint directory or a config.json."
        ) from error


def _find_model_class(config: Any) -> Any:
    """Return the class that `config.architectures` names, or else the default class for the type of `config`."""
    import transformers

    for class_name in config.architectures or ():
        if hasattr(transformers, class_name):
            return getattr(transformers, class_name)
    for mapping_name in _AUTO_CLASS_TO_MAPPING.values():
        mapping = getattr(transformers, mapping_name)
        if type(config) in mapping:
            return mapping[type(config)]
    raise ValueError(f"transformers has no model class for {type(config).__name__}")


def _build_from_config(model_class: Any, config: Any, dtype: torch.dtype | None) -> nn.Module:
    """Build `model_class` with random weights, through the public `from_config` if an auto class resolves to it."""
    import transformers

    if model_class.config_class is type(config):  # otherwise an auto class may substitute the text config
        for auto_class_name, mapping_name in _AUTO_CLASS_TO_MAPPING.items():
            if getattr(transformers, mapping_name).get(type(config), None) is model_class:
                return getattr(transformers, auto_class_name).from_config(config, dtype=dtype, trust_remote_code=False)
    return model_class._from_config(config, dtype=dtype)  # a concrete class has no public equivalent


def tokenize_text(source: str, text: str, batch: int, seq: int) -> dict[str, torch.Tensor]:
    """Return up to `batch` sequences of `seq` tokens from the start of `text`, using the tokenizer of `source`."""
    import transformers

    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(source, trust_remote_code=False)
        token_ids = tokenizer(text, verbose=False).input_ids
    except Exception as error:  # transformers and the Hub client share no base class for a missing tokenizer
        raise ModelError(
            f'MODEL "{source}" has no tokenizer for `--text`\n  Pass a directory or a Hub id that has one.'
        ) from error
    if len(token_ids) < 2:
        raise ModelError("the `--text` file has fewer than two tokens\n  Pass a few pages of your training data.")
    sequence_length = min(seq, len(token_ids))
    sequence_count = min(batch, len(token_ids) // sequence_length)
    return {"input_ids": torch.tensor(token_ids[: sequence_count * sequence_length]).view(-1, sequence_length)}


def enable_adapters(fake_model: nn.Module) -> None:
    """Undo PEFT's `disable_adapter` in `fake_model`, so that a trace in a reference forward reaches the adapters."""
    for module in fake_model.modules():
        if vars(module).get("_disable_adapters"):
            vars(module)["_disable_adapters"] = False
