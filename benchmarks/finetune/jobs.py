"""The fine-tuning jobs, their rows of tokens, and the collation of those for each kind of script."""

import itertools
import math
import random
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from benchmarks.workloads import WORKLOADS, Workload, define_decoder

IGNORED_LABEL = -100
PROMPT_FRACTION = 0.4
_ROW_LENGTHS = (2048, 1376, 1040, 816, 640, 496, 352, 208)
_MEDIAN_LENGTH_FRACTION = 0.36
_LOG_LENGTH_DEVIATION = 0.7
"""With `_MEDIAN_LENGTH_FRACTION`, this fits a log-normal distribution to `_ROW_LENGTHS`."""
_MIN_ROW_LENGTH = 16
_LENGTH_MULTIPLE = 64
"""A batch is padded to a multiple of this, which the FP8 matmuls of the peers need."""

Row = dict[str, list[int]]
Layout = Literal["padded", "indexed", "packed"]
"""`indexed` is `padded`, with the offsets and indices that variable-length attention needs."""


class Job(NamedTuple):
    workload: Workload
    lengths: Literal["fixed", "varied", "full"]
    loss: Literal["sft", "dpo"]
    default_stacks: tuple[str, ...]

    def draw_lengths(self, batch_index: int) -> list[int]:
        """Return the length of each row of batch number `batch_index`."""
        max_length = self.workload.seq
        if self.lengths == "full":
            return [max_length] * self.workload.batch
        if self.lengths == "fixed":
            return [length * max_length // _ROW_LENGTHS[0] for length in _ROW_LENGTHS]
        generator = random.Random(batch_index)
        log_median = math.log(_MEDIAN_LENGTH_FRACTION * max_length)
        lengths = [generator.lognormvariate(log_median, _LOG_LENGTH_DEVIATION) for _ in range(self.workload.batch)]
        return [min(max(round(length), _MIN_ROW_LENGTH), max_length) for length in lengths]

    def create_rows(self, batch_index: int, token_seed: int) -> list[Row]:
        """Return random rows with the lengths of batch number `batch_index`. Their prompts have no labels."""
        generator = torch.Generator().manual_seed(token_seed)
        rows = []
        for length in self.draw_lengths(batch_index):
            token_ids = torch.randint(2, self.workload.config["vocab_size"], (length,), generator=generator).tolist()
            prompt_length = int(PROMPT_FRACTION * length) if self.loss == "sft" else 0
            rows.append({"input_ids": token_ids, "labels": [IGNORED_LABEL] * prompt_length + token_ids[prompt_length:]})
        return rows


def collate_rows(rows: list[Row], layout: Layout) -> dict[str, Tensor]:
    """Return the inputs of the model for `rows`."""
    lengths = [len(row["input_ids"]) for row in rows]
    if layout == "packed":
        return _pack_rows(rows, lengths)
    width = math.ceil(max(lengths) / _LENGTH_MULTIPLE) * _LENGTH_MULTIPLE

    def pad_column(name: str, value: int) -> Tensor:
        return torch.stack([pad(torch.tensor(row[name]), (0, width - len(row[name])), value=value) for row in rows])

    mask = torch.arange(width) < torch.tensor(lengths)[:, None]
    batch = {"input_ids": pad_column("input_ids", 0), "labels": pad_column("labels", IGNORED_LABEL)}
    batch["attention_mask"] = mask.long()
    if layout == "indexed":
        batch |= {"cu_seq_lens_q": _compute_offsets(lengths), "token_indices": mask.flatten().nonzero().squeeze(1)}
    return batch


def _pack_rows(rows: list[Row], lengths: list[int]) -> dict[str, Tensor]:
    """Concatenate `rows`, and a last one without labels that rounds up the total length."""
    filler_length = _LENGTH_MULTIPLE - sum(lengths) % _LENGTH_MULTIPLE
    rows = [*rows, {"input_ids": [0] * filler_length, "labels": [IGNORED_LABEL] * filler_length}]
    lengths = [*lengths, filler_length]
    batch = {name: torch.tensor([[token for row in rows for token in row[name]]]) for name in ("input_ids", "labels")}
    batch["position_ids"] = torch.cat([torch.arange(length) for length in lengths])[None]
    return batch | {"cu_seq_lens_q": _compute_offsets(lengths)}


def _compute_offsets(lengths: list[int]) -> Tensor:
    return torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32)


def _define_qwen3(*sizes: int, **options: Any) -> Workload:
    workload = define_decoder("Qwen3", *sizes, tie_word_embeddings=True, **options)
    return workload._replace(checkpointing=True, micro_batch_count=2)


_QWEN3 = _define_qwen3(2048, 6144, 28, 16, 8, 2048, kv_head_count=8, vocab_size=151936, head_dim=128)
_TINY = _define_qwen3(64, 128, 2, 4, 8, 128, kv_head_count=2, vocab_size=256, head_dim=16)
_LLAMA = WORKLOADS["llama-8b"]._replace(batch=8, seq=2048, checkpointing=True, micro_batch_count=8)


def _list_stacks(*peers: str) -> tuple[str, ...]:
    return "o2", *peers, *(f"{peer}+tuned" for peer in peers)


_SMALL_MODEL_STACKS = _list_stacks("torchao-head", "torchao+liger", "te-blocks")
# On one 80 GB GPU, a peer cannot train 8 billion parameters with fp32 weights.
_LARGE_MODEL_STACKS = _list_stacks("torchao-head-8bit", "te-blocks-8bit", "te-blocks-8bit+liger")
_TINY_STACKS = _list_stacks("eager")

JOBS = {
    "sft": Job(_QWEN3, "fixed", "sft", _SMALL_MODEL_STACKS),
    "sft-varied": Job(_QWEN3, "varied", "sft", _SMALL_MODEL_STACKS),
    "sft-8b": Job(_LLAMA, "fixed", "sft", _LARGE_MODEL_STACKS),
    "sft-8b-lora": Job(_LLAMA._replace(lora_rank=16), "fixed", "sft", _list_stacks("torchao-head", "compiled+liger")),
    "dpo": Job(_QWEN3._replace(batch=4, micro_batch_count=1), "full", "dpo", _SMALL_MODEL_STACKS),
    # For trying the benchmark itself, on a CPU too.
    "sft-tiny": Job(_TINY, "fixed", "sft", _TINY_STACKS),
    "sft-varied-tiny": Job(_TINY._replace(lora_rank=4), "varied", "sft", _TINY_STACKS),
    "dpo-tiny": Job(_TINY._replace(batch=4, micro_batch_count=1), "full", "dpo", _TINY_STACKS),
}
