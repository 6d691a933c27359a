"""Unmodified Hugging Face classes with random weights, and the batch that each is timed at."""

from typing import Any, Literal, NamedTuple


class Workload(NamedTuple):
    architecture: str
    config: dict[str, Any]
    batch: int
    seq: int
    checkpointing: bool = False
    lora_rank: int = 0
    """The rank of adapters on every linear layer of the blocks. The rest is then frozen, in bf16."""
    mask: Literal["none", "padded", "packed"] = "none"
    is_large: bool = True
    """Whether a peer does better to compile it block by block than as one graph."""
    micro_batch_count: int = 1
    is_packed_by_hand: bool = False
    """Whether the script packs the rows of a batch into one, as a hand-tuned peer does."""
    uses_liger: bool = False
    """Whether Liger's fused loss multiplies by the head's weight."""

    @property
    def is_llama(self) -> bool:
        return self.architecture == "LlamaForCausalLM"

    def reduce_to_one_block(self) -> "Workload":
        """Return a large model with one block, whose compilation fills the caches for all of them."""
        return self._replace(config=self.config | {"num_hidden_layers": 1}) if self.is_large else self

    def create_config(self, **options: Any) -> Any:
        import transformers

        return getattr(transformers, self.architecture).config_class(**self.config, **options)

    def build_model(self, device: str, dtype: Any = None) -> Any:
        import torch
        import transformers

        torch.manual_seed(0)
        architecture = getattr(transformers, self.architecture)
        config = self.create_config(use_cache=False)
        with torch.device(device):
            model = architecture._from_config(config, dtype=torch.bfloat16 if self.lora_rank else dtype)
        if self.checkpointing:
            model.gradient_checkpointing_enable()
        if self.lora_rank:
            import peft

            adapters = peft.LoraConfig(r=self.lora_rank, target_modules="all-linear")
            model = peft.get_peft_model(model, adapters).get_base_model()
        return model.train()

    def create_batch(self, config: Any, device: str) -> dict[str, Any]:
        """Return a new batch with labels. Padded rows are a quarter to all of `seq` long; packed ones hold 4 texts."""
        import torch

        if hasattr(config, "image_size"):
            pixels = torch.randn(self.batch, 3, config.image_size, config.image_size, device=device)
            return {"pixel_values": pixels, "labels": torch.randint(config.num_labels, (self.batch,), device=device)}
        ids = torch.randint(config.vocab_size, (self.batch, self.seq), device=device)
        if self.mask == "none":
            return {"input_ids": ids, "labels": ids}
        positions = torch.arange(self.seq, device=device).expand_as(ids)
        if self.mask == "packed":
            return {"input_ids": ids, "labels": ids, "position_ids": positions % (self.seq // 4 + 7)}
        real = positions < torch.linspace(self.seq, self.seq // 4, self.batch, device=device)[:, None]
        return {"input_ids": ids, "labels": ids.masked_fill(~real, -100), "attention_mask": real.long()}


def define_transformer(
    name: str, width: int, intermediate_size: int, blocks: int, heads: int, *batch: int, **options: Any
) -> Workload:
    sizes = {"hidden_size": width, "intermediate_size": intermediate_size, "num_hidden_layers": blocks}
    return Workload(name, sizes | {"num_attention_heads": heads} | options, *batch)


def define_decoder(family: str, *sizes: int, kv_head_count: int, vocab_size: int, **options: Any) -> Workload:
    return define_transformer(
        f"{family}ForCausalLM", *sizes, num_key_value_heads=kv_head_count, vocab_size=vocab_size, **options
    )


def _define_llama(
    *sizes: int, batch: int, seq: int, kv_head_count: int = 8, vocab_size: int = 128256, **options: Any
) -> Workload:
    usual = {"max_position_embeddings": 8192, "rms_norm_eps": 1e-5}
    return define_decoder(
        "Llama", *sizes, batch, seq, kv_head_count=kv_head_count, vocab_size=vocab_size, **usual, **options
    )


_QWEN3_30B = {"hidden_size": 2048, "head_dim": 128, "num_attention_heads": 32, "num_key_value_heads": 4}
_QWEN3_30B |= {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768, "norm_topk_prob": True}
_VIT_HUGE = {"hidden_size": 1280, "intermediate_size": 5120, "num_hidden_layers": 32, "num_attention_heads": 16}
_VIT_HUGE |= {"patch_size": 14, "num_labels": 1000}

WORKLOADS = {
    "llama-1b": _define_llama(2048, 8192, 16, 32, batch=4, seq=2048, tie_word_embeddings=True),
    "llama-8b-8l": _define_llama(4096, 14336, 8, 32, batch=2, seq=4096),
    "llama-8b": _define_llama(4096, 14336, 32, 32, batch=2, seq=4096),
    "llama-8b-4k": _define_llama(4096, 14336, 32, 32, batch=1, seq=4096),
    "llama-8b-8k": _define_llama(4096, 14336, 32, 32, batch=1, seq=8192),
    "llama-13b": _define_llama(5120, 13824, 40, 40, batch=1, seq=4096, kv_head_count=40, vocab_size=32000)._replace(
        checkpointing=True
    ),
    "llama-70b": _define_llama(8192, 28672, 80, 64, batch=1, seq=4096)._replace(checkpointing=True),
    "llama-1b-4l": _define_llama(2048, 8192, 4, 32, batch=2, seq=2048, tie_word_embeddings=True, vocab_size=4096),
    "gpt2": Workload("GPT2LMHeadModel", {}, batch=16, seq=1024, is_large=False),
    "bert-base": Workload("BertForMaskedLM", {"vocab_size": 28996}, batch=32, seq=128, is_large=False),
    "qwen3-moe-4l": Workload("Qwen3MoeForCausalLM", _QWEN3_30B | {"num_hidden_layers": 4}, batch=2, seq=4096),
    "vit-huge": Workload("ViTForImageClassification", _VIT_HUGE, batch=64, seq=257),
    # For trying the benchmark itself, on a CPU too.
    "llama-tiny": _define_llama(256, 512, 2, 8, batch=2, seq=64, vocab_size=512),
}
WORKLOADS |= {f"llama-8b-8l-{mask}": WORKLOADS["llama-8b-8l"]._replace(mask=mask) for mask in ("padded", "packed")}
WORKLOADS["accumulate-8l"] = WORKLOADS["llama-8b-8l"]._replace(micro_batch_count=8)
WORKLOADS["accumulate-tiny"] = WORKLOADS["llama-tiny"]._replace(micro_batch_count=2)
WORKLOADS["llama-8b-lora"] = WORKLOADS["llama-8b-4k"]._replace(lora_rank=16)
