"""The host side of the Triton cast: grids, kernel arguments and output buffers.

A launcher computes everything except the pointers in its constructor, and is cached by the signatures of its inputs.
Only `launch_cast`, `launch_multi_cast` and the launchers' `__call__` run on every step.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

from fp8plan.formats import ALIGNMENT, BLOCK, FP8_FORMATS
from fp8plan.kernels import cast_output_triton, cast_rowwise_blockwise_triton, cast_triton, scales
from fp8plan.kernels.cast import CastArgs, get_fp8_dtype, get_output_shapes, get_scale_shape
from fp8plan.kernels.launching import CachedLauncher, DeviceGuard
from fp8plan.kernels.prologue import PointwiseInput, reshape_to_matrices
from fp8plan.kernels.sums_triton import create_sum_launcher
from fp8plan.kernels.tiles_triton import LaunchGroup, TensorSignature, create_launch_groups, get_signatures


class _TileConfig(NamedTuple):
    row_count: int
    column_count: int
    warp_count: int


_DEFAULT_TILE = _TileConfig(64, 64, warp_count=4)
_MULTI_PART_TILE = _DEFAULT_TILE._replace(warp_count=8)
"""A prologue with several results needs the registers of more warps."""
_BLOCKWISE_TILE = _TileConfig(BLOCK, BLOCK, warp_count=8)
_SAMPLE_TILE = _TileConfig(16, 512, warp_count=16)
_SAMPLER_COUNT = cast_triton.SAMPLER_COUNT.value
_BAND_SIZE = 4
"""Vertically adjacent tiles that are scheduled together, so that they write 256 contiguous bytes of a transpose."""
_MAX_RECAST_PROGRAMS = 528
"""Four for each multiprocessor of an H100. Few suffice, as they nearly always find that nothing was clipped."""


class _OutputConfig(NamedTuple):
    """The options of one output of a cast."""

    fp8_format: str
    row_major: bool
    transposed: bool
    needs_column_sums: bool
    part_count: int | None = None
    """The number of prologue expressions that belong to this output in a multi-cast. `None` means all of them."""


def launch_cast(args: CastArgs, transposed_out: Tensor | None = None) -> list[Tensor]:
    """Run `CAST_OP` with Triton. A tensorwise cast writes its transpose to `transposed_out`, if that is given."""
    matrices = reshape_to_matrices(args.inputs)
    input_key = (tuple(args.prologue_exprs), get_signatures(matrices), args.dim, matrices[0].device)
    output = _OutputConfig(args.fp8_format, args.row_major, args.transposed, args.needs_column_sums)
    if args.granularity == "tensor":
        scale_alignment = None if args.scale is None else args.scale.data_ptr() % 16
        transposed_stride = None if transposed_out is None else transposed_out.stride(0)
        tensorwise_launcher = _get_tensorwise_launcher(*input_key, (output,), scale_alignment, transposed_stride)
        if tensorwise_launcher.can_concatenate_parts:
            return tensorwise_launcher(matrices, args.scale, transposed_out)
    else:
        launcher = _get_rowwise_blockwise_launcher(*input_key, output, args.granularity)
        if launcher.can_concatenate_parts:
            return launcher(matrices)
    matrix = PointwiseInput(args.inputs, args.prologue_exprs, args.dim).materialize_matrix(torch.float32)
    return launch_cast(args._replace(inputs=[matrix], prologue_exprs=["x[0]"], dim=0), transposed_out)


def launch_multi_cast(
    inputs: Sequence[Tensor],
    prologue_exprs: Sequence[str],
    part_counts: Sequence[int],
    fp8_formats: Sequence[str],
    flags: Sequence[bool],
) -> list[Tensor]:
    """Run `MULTI_CAST_OP` with Triton."""
    matrices = reshape_to_matrices(inputs)
    # `flags` holds (row_major, transposed, needs_column_sums) for each output. `map` keeps this per-step loop in C.
    outputs = tuple(map(_OutputConfig, fp8_formats, flags[0::3], flags[1::3], flags[2::3], part_counts))
    launcher = _get_tensorwise_launcher(tuple(prologue_exprs), get_signatures(matrices), 1, matrices[0].device, outputs)
    return launcher(matrices)


class _CastLauncher:
    """The kernel launches of one cast. The kernels pad each part with zeros to a multiple of `alignment`."""

    def __init__(
        self,
        prologue_exprs: tuple[str, ...],
        signatures: tuple[TensorSignature, ...],
        dim: int,
        device: torch.device,
        alignment: int,
    ) -> None:
        self.dim = dim
        self.device = device
        self.alignment = alignment
        self.groups = create_launch_groups(prologue_exprs, signatures, dim, device)
        self.launches: list[tuple[CachedLauncher, tuple[int, ...]]] = []
        """Each kernel in launch order, with the indices of the inputs that it reads."""

        # The padding of an unaligned part would overwrite the next part, and each group needs at least one sampler.
        are_parts_aligned = all(group.get_part_size(dim) % alignment == 0 for group in self.groups)
        has_enough_samplers = len(self.groups) <= _SAMPLER_COUNT
        self.can_concatenate_parts = (len(prologue_exprs) == 1 or are_parts_aligned) and has_enough_samplers

    def get_matrix_shape(self, output: _OutputConfig) -> tuple[int, int]:
        """Return the shape of the concatenated matrix of `output`, without padding."""
        size = sum(group.get_part_size(self.dim) * (output.part_count or group.part_count) for group in self.groups)
        first_group = self.groups[0]
        return (size, first_group.column_count) if self.dim == 0 else (first_group.row_count, size)

    def pad_size(self, size: int) -> int:
        return triton.cdiv(size, self.alignment) * self.alignment

    def choose_tile(self, group: LaunchGroup) -> _TileConfig:
        if self.alignment == BLOCK:
            tile = _BLOCKWISE_TILE
        elif group.part_count > 1:
            tile = _MULTI_PART_TILE
        else:
            tile = _DEFAULT_TILE
        if group.rotation_width <= tile.column_count:
            return tile
        warp_count = tile.warp_count * group.rotation_width // tile.column_count
        return _TileConfig(tile.row_count, group.rotation_width, warp_count)

    def add_launch(
        self, kernel: Any, group: LaunchGroup, program_count: int, tile: _TileConfig, *trailing_args: Any
    ) -> None:
        """Append a launch of `kernel`. `trailing_args` are its arguments after `biased_extent`."""
        biased_extent = cast_output_triton.Extent(
            row_count=group.row_count + cast_output_triton.SIZE_BIAS.value,
            column_count=group.column_count + cast_output_triton.SIZE_BIAS.value,
            padded_row_count=self.pad_size(group.row_count),
            padded_column_count=self.pad_size(group.column_count),
            offset=group.offset,
        )
        launcher = CachedLauncher(
            kernel, program_count, tile.warp_count, group.input_layout, biased_extent, *trailing_args, uses_pdl=True
        )
        self.launches.append((launcher, group.input_indices))

    def launch_kernels(self, matrices: list[Tensor], *output_args: Any) -> None:
        with DeviceGuard(self.device) as stream:
            for launcher, input_indices in self.launches:
                launcher(stream, tuple([matrices[index] for index in input_indices]), *output_args)


class _TensorwiseOutput(NamedTuple):
    """The buffers of one output of a tensorwise cast. A shape is `None` if that layout is not requested."""

    dtype: torch.dtype
    row_major_shape: tuple[int, int] | None
    transposed_shape: tuple[int, int] | None
    partial_sums_shape: tuple[int, int]
    sum_launcher: CachedLauncher | None


class _TensorwiseLauncher(_CastLauncher):
    """Launches a cast with one scale for each of `outputs`.

    `scale_alignment` is the address of a known scale modulo 16, or `None` if the kernels compute the scale.
    `transposed_stride` is the row stride of the caller's buffer for the transpose, if there is one.
    """

    def __init__(
        self,
        prologue_exprs: tuple[str, ...],
        signatures: tuple[TensorSignature, ...],
        dim: int,
        device: torch.device,
        outputs: tuple[_OutputConfig, ...],
        scale_alignment: int | None = None,
        transposed_stride: int | None = None,
    ) -> None:
        super().__init__(prologue_exprs, signatures, dim, device, ALIGNMENT)
        self.configs = outputs
        self.outputs: list[_TensorwiseOutput] = []
        output_strides = []
        for output in outputs:
            row_count, column_count = self.get_matrix_shape(output)
            shapes = get_output_shapes(row_count, column_count, "tensor", output.row_major, output.transposed)
            partial_sums_shape = (triton.cdiv(row_count, _DEFAULT_TILE.row_count), column_count)
            self.outputs.append(
                _TensorwiseOutput(
                    dtype=get_fp8_dtype(output.fp8_format),
                    row_major_shape=shapes[0] if output.row_major else None,
                    transposed_shape=shapes[-1] if output.transposed else None,
                    partial_sums_shape=partial_sums_shape,
                    sum_launcher=create_sum_launcher(*partial_sums_shape) if output.needs_column_sums else None,
                )
            )
            # The kernel ignores the stride of a layout that is not requested.
            row_strides = [padded_column_count for _, padded_column_count in shapes]
            output_strides.append((row_strides[0], transposed_stride or row_strides[-1], column_count))
        self.output_strides = tuple(output_strides)

        if scale_alignment is None:
            self.add_sample_launches()
            self.add_cast_launches("estimate")
            self.add_cast_launches("recast")
        else:
            self.add_cast_launches("known")

    def create_output_specs(self, group: LaunchGroup) -> tuple[cast_triton.OutputSpec, ...]:
        specs = []
        first_part = 0
        for config in self.configs:
            fp8_format = FP8_FORMATS[config.fp8_format]
            part_count = config.part_count or group.part_count
            max_exponent = scales.get_max_exponent(fp8_format)
            specs.append(cast_triton.OutputSpec(first_part, part_count, max_exponent, fp8_format.headroom))
            first_part += part_count
        return tuple(specs)

    def add_sample_launches(self) -> None:
        """Divide the sampling programs evenly among the launch groups."""
        for index, group in enumerate(self.groups):
            first_sampler = _SAMPLER_COUNT * index // len(self.groups)
            end_sampler = _SAMPLER_COUNT * (index + 1) // len(self.groups)
            self.add_launch(
                cast_triton.sample_kernel,
                group,
                end_sampler - first_sampler,
                _SAMPLE_TILE,
                first_sampler,
                group.prologue,
                self.create_output_specs(group),
                _SAMPLE_TILE.row_count,
                _SAMPLE_TILE.column_count,
            )

    def add_cast_launches(self, phase: str) -> None:
        for group in self.groups:
            tile = self.choose_tile(group)
            # Bands are not used if single tiles divide the rows evenly and bands do not, as they would need masks.
            fits_tiles = group.row_count % tile.row_count == 0
            fits_bands = group.row_count % (tile.row_count * _BAND_SIZE) == 0
            band_size = 1 if fits_tiles and not fits_bands else _BAND_SIZE
            is_in_bounds = fits_tiles and group.column_count % tile.column_count == 0
            program_count = _count_tiles(group, tile, band_size)
            if phase == "recast":
                program_count = min(program_count, _MAX_RECAST_PROGRAMS)
            self.add_launch(
                cast_triton.tensorwise_kernel,
                group,
                program_count,
                tile,
                self.output_strides,
                phase,
                self.dim,
                group.prologue,
                self.create_output_specs(group),
                tile.row_count,
                tile.column_count,
                band_size,
                is_in_bounds,
            )

    def __call__(
        self, matrices: list[Tensor], scale: Tensor | None = None, transposed_out: Tensor | None = None
    ) -> list[Tensor]:
        results = []
        output_buffers = []
        workspaces = []
        pending_sums = []
        for dtype, row_major_shape, transposed_shape, partial_sums_shape, sum_launcher in self.outputs:
            row_major = None
            if row_major_shape is not None:
                row_major = torch.empty(row_major_shape, dtype=dtype, device=self.device)
                results.append(row_major)
            transposed = transposed_out
            if transposed_shape is not None:
                if transposed is None:
                    transposed = torch.empty(transposed_shape, dtype=dtype, device=self.device)
                results.append(transposed)

            workspace = scale
            if workspace is None:
                workspace = results[-1].new_empty(cast_triton.WORKSPACE_SIZE, dtype=torch.float32)
                results.append(workspace[0])
            workspaces.append(workspace)

            partial_sums = None
            if sum_launcher is not None:
                partial_sums = workspace.new_empty(partial_sums_shape)
                column_sums = workspace.new_empty(partial_sums_shape[1])
                results.append(column_sums)
                pending_sums.append((sum_launcher, partial_sums, column_sums))
            output_buffers.append((row_major, transposed, partial_sums))

        self.launch_kernels(matrices, tuple(output_buffers), tuple(workspaces))
        for sum_launcher, partial_sums, column_sums in pending_sums:
            with DeviceGuard(self.device) as stream:
                sum_launcher(stream, partial_sums, (column_sums,))
        return results


class _RowwiseBlockwiseLauncher(_CastLauncher):
    """Launches a cast whose `granularity` is "row", "block" or "tile"."""

    def __init__(
        self,
        prologue_exprs: tuple[str, ...],
        signatures: tuple[TensorSignature, ...],
        dim: int,
        device: torch.device,
        output: _OutputConfig,
        granularity: str,
    ) -> None:
        self.is_rowwise = granularity == "row"
        super().__init__(prologue_exprs, signatures, dim, device, ALIGNMENT if self.is_rowwise else BLOCK)
        self.output = output
        self.dtype = get_fp8_dtype(output.fp8_format)
        row_count, column_count = self.get_matrix_shape(output)
        self.shapes = get_output_shapes(row_count, column_count, granularity, output.row_major, output.transposed)
        self.scale_shapes = [get_scale_shape(*shape, granularity) for shape in self.shapes]

        # Blockwise outputs can be wider than the padding that the kernel writes. They are then zero-initialized.
        row_major_row_count, row_major_stride = self.shapes[0]
        transposed_row_count, transposed_stride = self.shapes[-1]
        has_row_major_gap = output.row_major and row_major_stride != self.pad_size(column_count)
        has_transposed_gap = output.transposed and transposed_stride != self.pad_size(row_count)
        self.allocate = torch.zeros if has_row_major_gap or has_transposed_gap else torch.empty

        phases = ("amax", "row") if self.is_rowwise else (granularity,)
        for phase in phases:
            for group in self.groups:
                tile = self.choose_tile(group)
                self.add_launch(
                    cast_rowwise_blockwise_triton.rowwise_blockwise_kernel,
                    group,
                    _count_tiles(group, tile, band_size=1),
                    tile,
                    row_major_stride,
                    transposed_stride,
                    row_major_row_count,
                    transposed_row_count,
                    phase,
                    group.prologue,
                    dim,
                    scales.get_max_exponent(FP8_FORMATS[output.fp8_format]),
                    tile.row_count,
                    tile.column_count,
                )

    def __call__(self, matrices: list[Tensor]) -> list[Tensor]:
        data = [self.allocate(shape, dtype=self.dtype, device=self.device) for shape in self.shapes]
        output_scales = [self.allocate(shape, dtype=torch.float32, device=self.device) for shape in self.scale_shapes]
        amax_buffers = output_scales  # a placeholder, which the kernel does not read for block and tile scales
        if self.is_rowwise:
            amax_buffers = [torch.zeros_like(scale, dtype=torch.int32) for scale in output_scales]
        self.launch_kernels(
            matrices, *self.split_layouts(data), *self.split_layouts(output_scales), *self.split_layouts(amax_buffers)
        )
        return data + output_scales

    def split_layouts(self, tensors: Sequence[Tensor]) -> tuple[Tensor | None, Tensor | None]:
        """Convert one tensor per requested layout to a (row-major, transposed) pair."""
        return tensors[0] if self.output.row_major else None, tensors[-1] if self.output.transposed else None


def _count_tiles(group: LaunchGroup, tile: _TileConfig, band_size: int) -> int:
    """Return the number of tiles that cover one part of `group` with complete bands."""
    band_row_count = triton.cdiv(group.row_count, tile.row_count * band_size)
    return band_row_count * band_size * triton.cdiv(group.column_count, tile.column_count)


_get_tensorwise_launcher = lru_cache(maxsize=4096)(_TensorwiseLauncher)
_get_rowwise_blockwise_launcher = lru_cache(maxsize=4096)(_RowwiseBlockwiseLauncher)
