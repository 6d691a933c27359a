"""Models that do not come from transformers. Each `build_*` returns a model and its keyword inputs.

Each model takes `x` and returns an object with a `loss`.
"""

from types import SimpleNamespace

import torch
from torch import nn
from torch.nn import functional

from tests.support import VOCAB_SIZE

WIDTH = 64


def create_weight(*shape):
    return nn.Parameter(torch.randn(shape) / WIDTH**0.5)


class Regression(nn.Module):
    """Adds a regression head and its loss to `body`."""

    def __init__(self, body):
        super().__init__()
        self.body = body
        self.out = nn.Linear(WIDTH, 4)

    def forward(self, x, **kwargs):
        prediction = self.out(self.body(x, **kwargs))
        return SimpleNamespace(loss=functional.mse_loss(prediction.float(), x[..., :4]))


def build_encoder():
    layer = nn.TransformerEncoderLayer(WIDTH, 4, 128, activation="gelu", batch_first=True)
    model = Regression(nn.TransformerEncoder(layer, 2))
    padding_mask = torch.arange(20) >= torch.tensor([[20], [9], [15]])
    return model, {"x": torch.randn(3, 20, WIDTH), "src_key_padding_mask": padding_mask}


def build_decoder():
    """Build a decoder, whose cross-attention multiplies by two row ranges of one weight."""
    layer = nn.TransformerDecoderLayer(WIDTH, 4, 128, activation="gelu", norm_first=True)
    model = Regression(nn.TransformerDecoder(layer, 2))
    return model, {"x": torch.randn(20, 3, WIDTH), "memory": torch.randn(9, 3, WIDTH)}


class FunctionalBlock(nn.Module):
    """A block that multiplies by its parameters directly, without `nn.Linear`."""

    def __init__(self):
        super().__init__()
        self.to_heads = create_weight(WIDTH, 4, 8)
        self.from_heads = create_weight(WIDTH, 4, 8)
        self.up = create_weight(96, WIDTH)
        self.down = create_weight(96, WIDTH)
        self.left = create_weight(WIDTH, WIDTH)

    def forward(self, x):
        heads = torch.einsum("btd,dhk->bhtk", x, self.to_heads).tanh()
        x = x + torch.einsum("dhk, ...htk -> ...td", self.from_heads, heads)
        x = x + functional.gelu(functional.linear(x, self.up)) @ self.down
        return x + (self.left @ x.mT).mT


def build_functional_model():
    return Regression(nn.Sequential(FunctionalBlock(), FunctionalBlock())), {"x": torch.randn(3, 20, WIDTH)}


class GptBlock(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH)
        self.out_proj = nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 256), nn.GELU(), nn.Linear(256, WIDTH))

    def forward(self, x):
        query, key, value = (
            part.unflatten(2, (4, -1)).transpose(1, 2) for part in self.qkv(self.norm(x)).split(WIDTH, 2)
        )
        attention = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.out_proj(attention.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class Gpt(nn.Module):
    """A model in the style of nanoGPT, with a `ModuleDict`, learned positions, a tied head and an internal loss."""

    def __init__(self):
        super().__init__()
        self.transformer = nn.ModuleDict(
            {
                "tokens": nn.Embedding(VOCAB_SIZE, WIDTH),
                "positions": nn.Embedding(64, WIDTH),
                "blocks": nn.ModuleList([GptBlock(), GptBlock()]),
                "norm": nn.LayerNorm(WIDTH),
            }
        )
        self.head = nn.Linear(WIDTH, VOCAB_SIZE, bias=False)
        self.transformer.tokens.weight = self.head.weight

    def forward(self, x):
        hidden = self.transformer.tokens(x) + self.transformer.positions(torch.arange(x.shape[1], device=x.device))
        for block in self.transformer.blocks:
            hidden = block(hidden)
        logits = self.head(self.transformer.norm(hidden))
        return SimpleNamespace(loss=functional.cross_entropy(logits.view(-1, VOCAB_SIZE), x.roll(-1, 1).view(-1)))


def build_gpt():
    return Gpt(), {"x": torch.randint(VOCAB_SIZE, (3, 33))}


class Denoiser(nn.Module):
    """A diffusion transformer from diffusers, with a reconstruction loss."""

    def __init__(self):
        import diffusers

        super().__init__()
        sizes = {"num_attention_heads": 4, "attention_head_dim": 16, "num_layers": 2, "sample_size": 8}
        self.dit = diffusers.DiTTransformer2DModel(**sizes, in_channels=4, num_embeds_ada_norm=10)

    def forward(self, x, **conditions):
        return SimpleNamespace(loss=functional.mse_loss(self.dit(x, **conditions).sample.float(), x))


def build_denoiser():
    model = Denoiser()
    return model, {"x": torch.randn(6, 4, 8, 8), "timestep": torch.arange(6) * 99, "class_labels": torch.arange(6)}
