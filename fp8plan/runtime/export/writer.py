"""Writes safetensors shards into a staging directory, which becomes the output directory once it is complete."""

import json
import os
import shutil
import uuid
from pathlib import Path

from torch import Tensor

from fp8plan.errors import Fp8PlanError

MAX_SHARD_BYTES = 4 * 2**30


def check_output_directory(output_directory: Path) -> None:
    """Raise if `output_directory` exists."""
    if os.path.lexists(output_directory):
        raise Fp8PlanError(f"the output directory {output_directory} exists\n  Remove it, or name another directory.")


class CheckpointWriter:
    """Holds one shard in host memory at a time. Call `remove_staging_directory` whether or not writing succeeds."""

    def __init__(self, output_directory: Path) -> None:
        self.output_directory = output_directory
        self.staging_directory = output_directory.parent / f".{output_directory.name}.incomplete-{uuid.uuid4().hex[:8]}"
        self._pending_tensors: dict[str, Tensor] = {}
        self._pending_bytes = 0
        self._total_bytes = 0
        self._keys_by_shard: list[list[str]] = []

    def create_staging_directory(self) -> None:
        check_output_directory(self.output_directory)
        self.staging_directory.mkdir(parents=True)

    def remove_staging_directory(self) -> None:
        shutil.rmtree(self.staging_directory, ignore_errors=True)

    def add_tensor(self, key: str, tensor: Tensor) -> None:
        """Add `tensor`, which must be contiguous and share no memory with another, to the current shard."""
        if self._pending_tensors and self._pending_bytes + tensor.nbytes > MAX_SHARD_BYTES:
            self._write_shard()
        self._pending_tensors[key] = tensor
        self._pending_bytes += tensor.nbytes
        self._total_bytes += tensor.nbytes

    def finalize_directory(self) -> None:
        """Write the last shard and the index, flush all files to disk, and rename the staging directory."""
        self._write_shard()
        shard_count = len(self._keys_by_shard)
        weight_map: dict[str, str] = {}
        for index, keys in enumerate(self._keys_by_shard):
            suffix = f"-{index + 1:05d}-of-{shard_count:05d}" if shard_count > 1 else ""
            path = self._get_shard_path(index).rename(self.staging_directory / f"model{suffix}.safetensors")
            weight_map |= dict.fromkeys(keys, path.name)
        if shard_count > 1:
            shard_index = {"metadata": {"total_size": self._total_bytes}, "weight_map": weight_map}
            (self.staging_directory / "model.safetensors.index.json").write_text(json.dumps(shard_index, indent=2))
        for path in filter(Path.is_file, self.staging_directory.rglob("*")):
            with path.open("r+b") as file:
                os.fsync(file.fileno())
        check_output_directory(self.output_directory)
        self.staging_directory.rename(self.output_directory)  # fails if another process has since put a file there

    def _get_shard_path(self, index: int) -> Path:
        return self.staging_directory / f"shard-{index}"

    def _write_shard(self) -> None:
        from safetensors import SafetensorError
        from safetensors.torch import save_file

        path = self._get_shard_path(len(self._keys_by_shard))
        try:
            save_file(self._pending_tensors, path, metadata={"format": "pt"})
        except SafetensorError as error:  # its type for I/O errors, such as a full disk
            raise OSError(str(error)) from error
        path.chmod(self.staging_directory.stat().st_mode & 0o666)  # safetensors may ignore the umask
        self._keys_by_shard.append(list(self._pending_tensors))
        self._pending_tensors = {}
        self._pending_bytes = 0
