"""The proof that only attention mixes the tokens of a block, on blocks that each add one operation."""

import pytest
import torch
from torch import nn
from torch.nn import functional

import fp8plan
from tests.models.padding import build_decoder, compare_steps, compile_pair, make_masked_batch, run_step

WIDTH = 32
STORED_VALUES = []


class Block(nn.Module):
    """Attention under a 2-D mask, with position embeddings that have no batch dimension, and then `operation`."""

    def __init__(self, operation):
        super().__init__()
        self.operation = operation
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH, bias=False)
        self.out = nn.Linear(WIDTH, WIDTH)
        self.batch_norm = nn.BatchNorm1d(WIDTH) if operation is None else None

    def forward(self, x, positions, mask):
        query, key, value = self.qkv(x + positions).unflatten(2, (3, 2, -1)).permute(2, 0, 3, 1, 4)
        attention = functional.scaled_dot_product_attention(query, key, value, mask[:, None, None])
        x = x + self.out(attention.transpose(1, 2).flatten(2))
        return self.batch_norm(x.mT).mT if self.operation is None else self.operation(x)


class Encoder(nn.Module):
    def __init__(self, operation):
        super().__init__()
        self.tokens = nn.Embedding(200, WIDTH)
        self.positions = nn.Parameter(torch.randn(64, WIDTH))
        self.blocks = nn.ModuleList(Block(operation) for _ in range(2))

    def forward(self, input_ids, mask):
        x = self.tokens(input_ids)
        for block in self.blocks:
            x = block(x, self.positions[: x.shape[1]], mask)
        return x


def get_inputs(batch):
    return batch["input_ids"], batch["attention_mask"].bool()


def drop_tokens_over_capacity(x):
    is_routed = x[..., 0].flatten() > 0
    return x * (is_routed.cumsum(0) < 20).view(*x.shape[:2], 1)


def sort_tokens_without_restoring(x):
    return x.flatten(0, 1)[x[..., 0].flatten().argsort()].view(x.shape)


def store_values(x):
    STORED_VALUES[:] = [x.tanh()]
    return x


RESTRICTIONS = {
    "pooling": (lambda x: x + x.mean(1, keepdim=True), "mixes tokens outside attention, in `mean`"),
    "global statistics": (lambda x: x / x.abs().max(), "mixes tokens outside attention, in `max`"),
    "batch norm": (None, "mixes tokens outside attention, in `native_batch_norm`"),
    "token shift": (lambda x: x.roll(1, 1), "mixes tokens outside attention, in `roll`"),
    "padded shift": (lambda x: functional.pad(x, (0, 0, 1, -1)), "mixes tokens outside attention"),
    "scan": (lambda x: x.cumsum(1), "mixes tokens outside attention, in `cumsum`"),
    "first token": (lambda x: x + x[:, :1], "mixes tokens outside attention, in `slice`"),
    "reshape": (lambda x: x.reshape(len(x), WIDTH, -1).mT, "mixes tokens outside attention, in `view`"),
    "linear attention": (lambda x: x @ (x.mT @ x), "mixes tokens outside attention, in `bmm`"),
    "norm over tokens": (lambda x: functional.layer_norm(x, x.shape[1:]), "in `native_layer_norm`"),
    "capacity": (drop_tokens_over_capacity, "mixes tokens outside attention, in `cumsum`"),
    "sort": (sort_tokens_without_restoring, "returns something other than values of each token"),
    "positions": (lambda x: x + torch.arange(x.shape[1])[:, None], "computes token positions itself"),
    "length": (lambda x: x / x.shape[1] ** 0.5, "computes with the batch size or the sequence length"),
    "stochastic depth": (lambda x: x * (torch.rand(len(x), 1, 1) < 0.9), "draws random numbers"),
    "branch": (lambda x: x.clamp(-9, 9) if x[..., 0].nonzero().numel() else x, "depends on the values of its tokens"),
    "stored values": (store_values, "stores values of its tokens"),
    "unmasked attention": (
        lambda x: functional.scaled_dot_product_attention(*[x[:, None]] * 3)[:, 0],
        "has attention that does not take the block's mask",
    ),
}


@pytest.mark.parametrize("name", RESTRICTIONS)
def test_analyze_computes_padding_of_block_that_mixes_tokens(name):
    operation, reason = RESTRICTIONS[name]
    plan = fp8plan.analyze(Encoder(operation), example_inputs=get_inputs(make_masked_batch()))
    assert plan.padding == "compute"
    assert plan.padding_reason.startswith("blocks.0 ")
    assert reason in plan.padding_reason


@pytest.mark.usefixtures("eager")
def test_padding_skip_packs_handwritten_block_with_per_token_ops():
    def run_per_token_ops(x):
        x = functional.normalize(x.float(), dim=-1).roll(1, -1).cumsum(-1)
        return x.flatten(0, 1).unflatten(1, (4, 8)).softmax(1).view(x.shape) + torch.stack([x, x.sin()]).sum(0)

    def compute_loss(model, batch):
        input_ids, mask = get_inputs(batch)
        return model(input_ids, mask)[mask].square().mean()

    batch = make_masked_batch()
    models = compile_pair(Encoder(run_per_token_ops), example_inputs=get_inputs(batch))
    run_step(models[0], batch, compute_loss)
    assert compare_steps(models, batch, compute_loss) == 96 / 192


def test_analyze_computes_padding_of_experts_with_dynamic_shapes():
    plan = fp8plan.analyze(build_decoder("MixtralForCausalLM", num_local_experts=4, experts_implementation="eager"))
    assert plan.padding == "compute"


def test_diff_shows_padding_with_both_reasons():
    model = build_decoder()
    (change,) = fp8plan.diff(fp8plan.analyze(model), fp8plan.analyze(model, {"padding": "compute"})).changes
    assert (change.role, change.before, change.after) == ("padding", "skip", "compute")
    assert change.reason_before == "only attention mixes tokens"
    assert change.reason_after == "the policy sets `padding: compute`"
