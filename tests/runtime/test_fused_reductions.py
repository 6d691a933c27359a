"""Per-token reductions of lazy logits, and the rows that the head skips, compared with an uncompiled model."""

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import fp8plan
from fp8plan.kernels import execution_log
from fp8plan.runtime.parameters.module_state import get_runtime
from fp8plan.runtime.tensors import row_selection
from tests.cuda_graph_emulation import force_cuda_graphs
from tests.head_recorder import HeadRecorder
from tests.support import (
    assert_gradients_close,
    assert_gradients_identical,
    build_llama,
    collect_gradients,
    compute_relative_error,
    make_batch,
    make_fp8_policy,
)

pytestmark = pytest.mark.usefixtures("eager")

CLASS_COUNT = 203
SHAPE = (4, 96)
ROW_COUNT = 384
CHUNK_NUMEL = 128 * 208
INPUT_IDS, LABELS = torch.randint(0, 190, (2, *SHAPE), generator=torch.Generator().manual_seed(0))
WEIGHTS = torch.linspace(-1, 2, ROW_COUNT).view(SHAPE)


class BigramModel(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embedding = nn.Embedding(CLASS_COUNT, 32)
        self.head = nn.Linear(32, CLASS_COUNT)
        nn.init.normal_(self.head.weight, std=0.25)

    def forward(self, input_ids):
        return self.head(self.embedding(input_ids))


@pytest.fixture(autouse=True)
def _use_small_chunks(monkeypatch):
    monkeypatch.setattr("fp8plan.formats.LOSS_CHUNK_BYTES", 1)
    monkeypatch.setattr("fp8plan.kernels.loss.get_max_pending_rows", lambda _, chunk_row_count: chunk_row_count)


def compile_bigram_model(preset):
    policy = "bf16" if preset == "bf16" else make_fp8_policy(preset, defaults={"grad": "bf16"})
    return fp8plan.compile(BigramModel(), policy, example_inputs=INPUT_IDS)


@pytest.fixture(scope="module")
def compiled_models():
    return {preset: compile_bigram_model(preset) for preset in ("bf16", "o3")}


def gather_labels(tensor, labels=LABELS):
    return tensor.gather(-1, labels[..., None])[..., 0]


def compute_entropy(logits):
    log_probs = functional.log_softmax(logits, dim=-1)
    return -(log_probs.exp() * log_probs).sum(-1)


def compute_log_probs_by_sequence(logits):
    lse = torch.stack([torch.logsumexp(sequence, dim=-1) for sequence in logits])
    return torch.gather(logits, dim=-1, index=LABELS[..., None])[..., 0] - lse


def compute_checkpointed_log_probs(logits):
    def compute_log_probs(chunk, labels):
        return gather_labels(chunk.log_softmax(-1), labels).exp().log()

    chunks = zip(logits.chunk(2, dim=1), LABELS.chunk(2, dim=1), strict=True)
    return torch.cat([checkpoint(compute_log_probs, *chunk, use_reentrant=False) for chunk in chunks], 1)


def compute_masked_log_probs(logits):
    mask = LABELS > 100
    log_probs = logits[mask].log_softmax(1)[torch.arange(mask.sum()), LABELS[mask] - CLASS_COUNT]
    return torch.zeros(SHAPE).masked_scatter(mask, log_probs)


def compute_shifted_log_probs(logits):
    logits = (30 * torch.tanh(logits[:, :-1, :190] / 30)).float() / 0.7
    return functional.pad(gather_labels(logits.log_softmax(2), LABELS[:, 1:]), (1, 0))


FUSED_REDUCTIONS = {
    "log_softmax and gather": lambda logits: gather_labels(logits.log_softmax(-1)),
    "gather minus logsumexp": lambda logits: gather_labels(logits) - logits.logsumexp(-1),
    "logsumexp by sequence": compute_log_probs_by_sequence,
    "checkpointed chunks": compute_checkpointed_log_probs,
    "masked rows": compute_masked_log_probs,
    "capped, shifted and unpadded": compute_shifted_log_probs,
    "cross_entropy": lambda logits: functional.cross_entropy(
        logits.transpose(1, 2), LABELS.where(LABELS > 100, -100), reduction="none"
    ),
    "nll_loss": lambda logits: functional.nll_loss(logits.transpose(1, 2).log_softmax(1), LABELS, reduction="none"),
    "probability": lambda logits: torch.take_along_dim(logits.softmax(-1), LABELS[..., None], -1)[..., 0] ** 0.25,
    "several classes": lambda logits: (
        (-logits.log_softmax(-1)).gather(-1, torch.stack([LABELS, INPUT_IDS, LABELS], -1)).sum(-1)
    ),
    "repeated rows": lambda logits: gather_labels(logits[torch.tensor([0, 0, 3, 1])].log_softmax(-1)),
    "entropy": compute_entropy,
    "entropy from softmax": lambda logits: torch.sum(-logits.softmax(-1) * logits.log_softmax(-1), dim=2),
    "entropy from logits": lambda logits: logits.logsumexp(-1) - (logits.softmax(-1) * logits).sum(-1),
    "entropy bonus": lambda logits: gather_labels(logits.log_softmax(-1)) + 0.3 * compute_entropy(logits),
    "z-loss": lambda logits: logits.logsumexp((-1,), keepdim=True)[..., 0].square(),
}
UNFUSED_REDUCTIONS = {
    "softmax over tokens": lambda logits: gather_labels(logits.log_softmax(1) + logits),
    "logsumexp of trailing classes": lambda logits: logits[..., 10:].logsumexp(-1),
    "slice after softmax": lambda logits: gather_labels(logits.log_softmax(-1)[..., :190]),
    "negated logits": lambda logits: (-logits).logsumexp(-1),
    "detached probabilities": lambda logits: (logits.softmax(-1).detach() * logits).sum(-1),
    "two temperatures": lambda logits: (logits.softmax(-1) * (logits / 2).log_softmax(-1)).sum(-1),
    "mean log-probability": lambda logits: gather_labels(logits.log_softmax(-1)) - logits.log_softmax(-1).mean(-1),
    "gather of one row": lambda logits: logits.gather(2, LABELS[:1, :, None])[..., 0].expand(SHAPE),
}
ALL_REDUCTIONS = FUSED_REDUCTIONS | UNFUSED_REDUCTIONS


def run_backward(model, reduce_logits, weights=WEIGHTS):
    """Return the per-token values of `reduce_logits`, the gradients of their weighted sum, and a `HeadRecorder`."""
    model.zero_grad()
    with HeadRecorder(CLASS_COUNT) as recorder:
        values = reduce_logits(model(INPUT_IDS))
        (values * weights).sum().backward()
    return values, collect_gradients(model), recorder


@pytest.mark.parametrize(
    ("name", "preset"), [*((name, "bf16") for name in ALL_REDUCTIONS), *((name, "o3") for name in FUSED_REDUCTIONS)]
)
def test_reduction_matches_uncompiled_model(compiled_models, name, preset):
    model = compiled_models[preset]
    execution_log.clear_records(model.head.weight)
    actual, actual_grads, recorder = run_backward(model, ALL_REDUCTIONS[name])
    expected, expected_grads, _ = run_backward(BigramModel(), ALL_REDUCTIONS[name])
    tolerance = 0.015 if preset == "bf16" else 0.12
    assert actual.dtype == expected.dtype
    assert compute_relative_error(actual, expected) < tolerance / 4
    assert_gradients_close(actual_grads, expected_grads, tolerance=tolerance, total_tolerance=tolerance)
    assert (recorder.max_numel <= CHUNK_NUMEL) == (name in FUSED_REDUCTIONS)
    assert len(execution_log.get_executed_gemms(model.head.weight)) == (0 if preset == "bf16" else 3)


@pytest.mark.parametrize("name", ["gather minus logsumexp", "logsumexp by sequence"])
def test_separate_reductions_share_one_forward_and_one_backward(compiled_models, name):
    def reduce_logits(logits):
        return gather_labels(logits) * 0 + FUSED_REDUCTIONS[name](logits)

    _, expected_grads, _ = run_backward(compiled_models["o3"], FUSED_REDUCTIONS["log_softmax and gather"])
    _, actual_grads, recorder = run_backward(compiled_models["o3"], reduce_logits)
    assert_gradients_identical(actual_grads, expected_grads)
    assert recorder.multiplied_row_count == 3 * ROW_COUNT  # two gathers, and backward


@pytest.mark.parametrize("name", ["logsumexp by sequence", "entropy bonus", "masked rows"])
def test_logits_grad_includes_fused_reduction(compiled_models, name):
    grads = []
    for model in (compiled_models["bf16"], BigramModel()):
        logits = model(INPUT_IDS)
        grads += torch.autograd.grad((FUSED_REDUCTIONS[name](logits) * WEIGHTS).sum(), logits)
    assert compute_relative_error(*grads) < 0.01


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_argmax_and_max_equal_those_of_computed_logits(compiled_models, mode):
    logits = compiled_models["o3"](INPUT_IDS)
    with mode():
        with HeadRecorder(CLASS_COUNT) as recorder:
            predictions = logits.detach()[..., :-1, :190].contiguous().argmax(dim=-1)
            values, indices = (logits / 2).max(2)
        computed = logits + 0
    assert recorder.max_numel <= CHUNK_NUMEL
    assert torch.equal(predictions, computed[..., :-1, :190].argmax(-1))
    assert torch.equal(indices, computed.argmax(-1))
    assert torch.equal(values, computed.amax(-1) / 2)


def test_reduction_has_dtype_of_torch_under_autocast(compiled_models):
    with torch.autocast("cpu", torch.bfloat16):
        for name in ("log_softmax and gather", "cross_entropy", "entropy", "z-loss"):
            reduce_logits = FUSED_REDUCTIONS[name]
            expected = reduce_logits(BigramModel()(INPUT_IDS))
            assert reduce_logits(compiled_models["bf16"](INPUT_IDS)).dtype == expected.dtype, name


def test_gather_rejects_class_outside_slice(compiled_models):
    with pytest.raises(RuntimeError, match="out of bounds"):
        gather_labels(compiled_models["bf16"](INPUT_IDS)[..., :100].log_softmax(-1))


@pytest.mark.parametrize(("counted_row_count", "expected_row_count"), [(0, 128), (128, 128), (129, 256), (257, 384)])
@pytest.mark.parametrize("reduction", ["sum", "none", "zero gradient"])
def test_head_multiplies_only_counted_rows(compiled_models, reduction, counted_row_count, expected_row_count):
    mask = (torch.randperm(ROW_COUNT) < counted_row_count).view(SHAPE)

    def reduce_logits(logits):
        if reduction == "zero gradient":
            return gather_labels(logits.log_softmax(-1)) * mask
        return functional.cross_entropy(logits.transpose(1, 2), LABELS.where(mask, -100), reduction=reduction)

    actual, actual_grads, recorder = run_backward(compiled_models["o3"], reduce_logits, weights=0.3)
    expected, expected_grads, _ = run_backward(BigramModel(), reduce_logits, weights=0.3)
    other_pass_row_count = {"sum": 0, "none": expected_row_count, "zero gradient": ROW_COUNT}[reduction]
    assert recorder.multiplied_row_count == expected_row_count + other_pass_row_count
    torch.testing.assert_close(actual, expected, rtol=0.05, atol=0.2)
    if counted_row_count:
        assert_gradients_close(actual_grads, expected_grads, tolerance=0.1, total_tolerance=0.1)
    else:
        assert_gradients_identical(
            *({name: grad.abs() for name, grad in grads.items()} for grads in (actual_grads, expected_grads))
        )


def test_mean_loss_without_counted_rows_is_nan_as_in_torch(compiled_models):
    logits = compiled_models["o3"](INPUT_IDS)
    assert functional.cross_entropy(logits.transpose(1, 2), torch.full(SHAPE, -100)).isnan()


def test_non_finite_upstream_gradient_reaches_parameters(compiled_models):
    weights = torch.zeros(SHAPE)
    weights[1, 7] = torch.inf
    _, grads, _ = run_backward(compiled_models["o3"], FUSED_REDUCTIONS["log_softmax and gather"], weights)
    assert not any(grad.isfinite().all() for grad in grads.values())


def test_select_rows_skips_only_enough_work_on_accelerator():
    weight = torch.empty(151_936, 2048, device="meta")
    assert row_selection.select_rows(torch.arange(4096) >= 200, weight) is None
    assert len(row_selection.select_rows(torch.arange(4096) >= 512, weight)) == 3584


@pytest.mark.full
def test_full_model_graph_is_left_when_rows_can_be_skipped():
    model = fp8plan.compile(build_llama(), make_fp8_policy("o3"))
    dense_batch = make_batch(shape=(8, 50))
    sparse_batch = dense_batch | {"labels": dense_batch["labels"].where(torch.arange(50) > 40, -100)}
    model(**sparse_batch).loss.backward()
    expected = collect_gradients(model)
    with force_cuda_graphs("cpu"):
        for _ in range(5):
            model(**dense_batch).loss.backward()
        assert get_runtime(model).training_graphs.full_model_graph is not None
        model.zero_grad()
        model(**sparse_batch).loss.backward()
    assert get_runtime(model).training_graphs.full_model_graph is None
    assert_gradients_identical(collect_gradients(model), expected)
