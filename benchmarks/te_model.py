"""Rebuilds a Llama or a Qwen3 from Transformer Engine's layers, as its users do by hand."""

from typing import Any

import torch
import transformer_engine.pytorch as te
from torch import Tensor, nn

from benchmarks.workloads import Workload


class TeBlock(nn.Module):
    """A `te.TransformerLayer` that transformers' model can call in place of a decoder layer."""

    def __init__(self, config: Any, workload: Workload, dtype: torch.dtype, is_checkpointed: bool) -> None:
        super().__init__()
        self.gradient_checkpointing = is_checkpointed
        self.is_packed = workload.is_packed_by_hand
        self.rope = te.RotaryPositionEmbedding(config.head_dim)(workload.seq).cuda()
        self.layer = te.TransformerLayer(
            config.hidden_size,
            config.intermediate_size,
            config.num_attention_heads,
            num_gqa_groups=config.num_key_value_heads,
            kv_channels=config.head_dim,
            hidden_dropout=0.0,
            attention_dropout=0.0,
            bias=False,
            normalization="RMSNorm",
            activation="swiglu",
            qk_norm_type="RMSNorm" if config.model_type == "qwen3" else None,
            qk_norm_before_rope=True,
            fuse_qkv_params=True,
            fuse_wgrad_accumulation=workload.micro_batch_count > 1,
            attn_input_format="thd" if self.is_packed else "bshd",
            params_dtype=dtype,
        )

    def forward(self, hidden: Tensor, cu_seq_lens_q: Tensor | None = None, **_: Any) -> Tensor:
        options: dict[str, Any] = {"rotary_pos_emb": self.rope}
        if cu_seq_lens_q is not None:
            options |= {"self_attn_mask_type": "padding_causal", "cu_seqlens_q": cu_seq_lens_q}
            options["max_seqlen_q"] = len(self.rope) if self.is_packed else hidden.shape[1]
        tokens = hidden.squeeze(0) if self.is_packed else hidden
        if self.gradient_checkpointing:
            return te.checkpoint(self.layer, tokens, **options).view_as(hidden)
        return self.layer(tokens, **options).view_as(hidden)


def convert_model(model: Any, workload: Workload, replaces_blocks: bool) -> None:
    """Replace each linear layer of `model`, and with `replaces_blocks` each whole block."""
    if replaces_blocks:
        for index, block in enumerate(model.model.layers):
            model.model.layers[index] = TeBlock(model.config, workload, model.dtype, block.gradient_checkpointing)
    embedding = model.get_input_embeddings().weight
    for name, layer in list(model.named_modules()):
        if not isinstance(layer, nn.Linear):
            continue
        # A tied weight also gets a gradient from autograd, and a fused loss reads the head's weight by itself.
        is_read_elsewhere = layer.weight is embedding or (name == "lm_head" and workload.uses_liger)
        swapped = te.Linear(
            layer.in_features,
            layer.out_features,
            bias=False,
            fuse_wgrad_accumulation=workload.micro_batch_count > 1 and not is_read_elsewhere,
            params_dtype=layer.weight.dtype,
        )
        swapped.weight = layer.weight
        model.set_submodule(name, swapped)


class TeAccumulation:
    """Casts each weight once per optimizer step, and lets the weight-gradient GEMM add to the sum of the gradients."""

    def __init__(self, model: nn.Module) -> None:
        self.is_first_micro_batch = True
        self.fused_weights = []
        for module in model.modules():
            if isinstance(module, te.LayerNormLinear | te.LayerNormMLP | te.Linear):
                module.register_forward_pre_hook(self._add_micro_batch_flag, with_kwargs=True)
                if module.fuse_wgrad_accumulation:
                    self.fused_weights += [weight for weight in module.parameters(recurse=False) if weight.ndim == 2]
        for weight in self.fused_weights:
            weight.main_grad = torch.zeros_like(weight)  # the first micro-batch overwrites it

    def begin_micro_batch(self, index: int) -> None:
        self.is_first_micro_batch = index == 0

    def end_accumulation(self) -> None:
        for weight in self.fused_weights:
            weight.grad = weight.main_grad

    def _add_micro_batch_flag(self, module: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
        return args, kwargs | {"is_first_microbatch": self.is_first_micro_batch}
