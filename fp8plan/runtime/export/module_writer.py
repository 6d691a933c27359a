"""Merges, renames and quantizes gathered modules, on the rank that writes the checkpoint."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from fp8plan.errors import ModelError
from fp8plan.runtime.export.checkpoint_formats import CheckpointFormat
from fp8plan.runtime.export.layout import Layout, convert_to_checkpoint_keys
from fp8plan.runtime.export.skeleton import SkeletonConverter
from fp8plan.runtime.export.source_modules import extract_merged_tensors
from fp8plan.runtime.export.writer import CheckpointWriter

CLI_ADVICE = "  Save the model with `save_pretrained` or your trainer, and run `fp8plan export` on that directory."


class ModuleWriter:
    """Writes each tensor of `layout` once. `model` is the skeleton that `source` has created."""

    def __init__(
        self,
        model: Any,
        source: SkeletonConverter,
        layout: Layout,
        checkpoint_format: CheckpointFormat,
        writer: CheckpointWriter,
    ) -> None:
        self._model = model
        self._source = source
        self._layout = layout
        self._format = checkpoint_format
        self._writer = writer
        self._missing_keys = set(layout.checkpoint_shapes)

    def write_modules(self, gathered_modules: Mapping[str, nn.Module | dict[str, Tensor]]) -> None:
        """Write `gathered_modules`, the results of `gather_module` by path."""
        layout = self._layout
        tensors: dict[str, Tensor] = {}
        for path, module in gathered_modules.items():
            tensors |= module if isinstance(module, dict) else extract_merged_tensors(path, module, layout.fp8_keys)
        tensors = {key: tensor for key, tensor in tensors.items() if key not in layout.omitted_keys}
        for key, tensor in convert_to_checkpoint_keys(self._model, tensors).items():
            if key not in self._missing_keys or tensor.shape != layout.checkpoint_shapes[key]:
                raise ModelError(f"{key} of shape {tuple(tensor.shape)} is not in this model's layout\n{CLI_ADVICE}")
            self._missing_keys.remove(key)
            is_weight = key in layout.fp8_checkpoint_keys or key in layout.bf16_checkpoint_keys
            if is_weight and not tensor.isfinite().all():  # a buffer may be a mask of -inf
                raise ModelError(f"{key} has a NaN or an infinity\n  Export a checkpoint from before the run diverged.")
            if key in layout.fp8_checkpoint_keys:
                qdata, scale = self._find_imported_bytes(key) or self._format.quantize_weight(tensor)
                self._writer.add_tensor(key, qdata.contiguous())
                self._writer.add_tensor(key + self._format.scale_suffix, scale.contiguous())
            else:
                dtype = torch.bfloat16 if is_weight and tensor.is_floating_point() else tensor.dtype
                self._writer.add_tensor(key, tensor.to(dtype, copy=True, memory_format=torch.contiguous_format))

    def finalize_checkpoint(self) -> None:
        """Publish the output directory, or raise if a tensor of the layout was not written."""
        if self._missing_keys:
            raise ModelError(f"merging the adapters removed {min(self._missing_keys)}\n{CLI_ADVICE}")
        self._writer.finalize_directory()

    def _find_imported_bytes(self, key: str) -> tuple[Tensor, Tensor] | None:
        """Return the FP8 data and scales of the weight `key`, if the model holds them in the format being written."""
        parameter = self._layout.unadapted_weights.get(key)
        storage = None if parameter is None else self._source.find_imported_storage(parameter)
        if storage is None or storage.imported_weight.format != self._format.imported_format:
            return None
        scale = storage.scale.view(torch.float32).to("cpu", copy=True)
        if storage.has_row_scales and torch.equal(scale.bfloat16().float(), scale):
            scale = scale.bfloat16()
        return storage.qdata.detach().to("cpu", copy=True), scale
