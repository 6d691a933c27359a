"""Sets each kernel outside matmuls and attention against the time that its bytes take at the GPU's copy rate.

python -m benchmarks.floor llama-8b-8l o3

A call's bytes are those of the tensors that it is given, each once, so one that reads part of a buffer looks better
than it is. A cast's sample and its check count as the cast's time, and a norm's last sums as the norm's. For one of
torch's ops, the bytes are those of its inputs and of what it allocates. `--sizes` gives each size of call its own row.
"""

import argparse
from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from math import prod
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from rich.console import Console
from rich.table import Table
from torch._inductor.runtime.triton_heuristics import CachingAutotuner
from torch.utils._pytree import tree_leaves

import fp8plan
from benchmarks import measure
from benchmarks.stacks import PLANNED
from benchmarks.workloads import WORKLOADS
from fp8plan.kernels.launching import CachedLauncher, DeviceGuard
from fp8plan.runtime.parameters.module_state import get_runtime

_ITEM_SIZES = {"float": 4, "c10::BFloat16": 2, "long int": 8, "int": 4, "bool": 1, "unsigned char": 1}


class KernelTiming(NamedTuple):
    name: str
    bytes: int
    ms: float


@dataclass
class KernelCall:
    """The launches that together do one job, and the bytes of each tensor that they touch."""

    kernels: list[str] = field(default_factory=list)
    sizes: dict[Any, int] = field(default_factory=dict)

    def add_launch(self, kernel: str, arguments: Any, written_back: Any = ()) -> None:
        self.kernels.append(kernel)
        for pass_count, values in ((1, arguments), (2, written_back)):
            for tensor in (leaf for leaf in tree_leaves(values) if isinstance(leaf, torch.Tensor)):
                elements = prod(size for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if stride)
                self.sizes[tensor.data_ptr(), elements] = pass_count * elements * tensor.itemsize


@contextmanager
def record_launches(calls: list[KernelCall]) -> Iterator[None]:
    enter, launch, run = DeviceGuard.__enter__, CachedLauncher.__call__, CachingAutotuner.run

    def on_enter(guard: DeviceGuard) -> Any:
        calls.append(KernelCall())
        return enter(guard)

    def on_launch(self: CachedLauncher, stream: Any, *leading: Any) -> None:
        name = self.kernel.__name__
        calls[-1].add_launch(
            name, leading, leading[-1] if name == "_write_kernel" and leading[0][0] is leading[-1] else ()
        )
        launch(self, stream, *leading)

    def on_run(self: Any, *args: Any, **kwargs: Any) -> Any:
        in_and_out = [arg for name, arg in zip(self.triton_meta["signature"], args, strict=False) if "in_out" in name]
        calls.append(KernelCall())
        calls[-1].add_launch(self.inductor_meta["kernel_name"], args, in_and_out)
        return run(self, *args, **kwargs)

    with (
        patch.object(DeviceGuard, "__enter__", on_enter),
        patch.object(CachedLauncher, "__call__", on_launch),
        patch.object(CachingAutotuner, "run", on_run),
    ):
        yield


def iter_triton_timings(
    calls: list[KernelCall], launched: Iterable[tuple[str, float]], step_bytes: int
) -> Iterator[KernelTiming]:
    """Yield the timing of each call of fp8plan's and Inductor's kernels. One stream runs them in launch order."""
    waiting: dict[str, deque[float]] = defaultdict(deque)
    for name, milliseconds in launched:
        waiting[name].append(milliseconds)
    for call in (call for call in calls if call.kernels):
        size = step_bytes if call.kernels[-1] == "_step_kernel" else sum(call.sizes.values())
        main = next(name for name in call.kernels if name != "sample_kernel")
        yield KernelTiming(main, size, sum(waiting[name].popleft() for name in call.kernels))


def iter_aten_timings(profiler: Any, triton_kernel_names: set[str]) -> Iterator[KernelTiming]:
    """Yield the timing of each outermost ATen op that launched neither a matmul nor attention."""
    dtypes = {
        event.correlation_id(): event.dtypes() for event in profiler.profiler.kineto_results.events() if event.dtypes()
    }

    def collect_kernels(event: Any) -> list[Any]:
        return [*event.kernels, *(kernel for child in event.cpu_children for kernel in collect_kernels(child))]

    for event in profiler.events():
        if event.name.startswith("aten::") and not (event.cpu_parent and event.cpu_parent.name.startswith("aten::")):
            kernels = [kernel for kernel in collect_kernels(event) if kernel.name not in triton_kernel_names]
            if kernels and all(measure.classify_kernel(kernel.name) == "other" for kernel in kernels):
                operands = zip(event.input_shapes, dtypes.get(event.id, ()), strict=False)
                size = sum(prod(shape) * _ITEM_SIZES.get(dtype, 0) for shape, dtype in operands) + max(
                    event.device_memory_usage, 0
                )
                yield KernelTiming(event.name, size, sum(kernel.duration for kernel in kernels) / 1e3)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("stack", choices=PLANNED)
    parser.add_argument("--sizes", action="store_true")
    options = parser.parse_args()
    print_report(measure.TrainingRun(WORKLOADS[options.workload], options.stack), options.sizes)


def print_report(training: measure.TrainingRun, by_size: bool = False) -> None:
    # A CUDA graph runs the same kernels, but hides their arguments.
    get_runtime(training.model).training_graphs.max_tokens = 0
    calls: list[KernelCall] = []

    def step() -> None:
        calls.clear()
        training.time_step()

    training.time_step()
    with record_launches(calls):
        profiler = measure.profile_step(step, measure.WARMUP_STEP_COUNT, record_shapes=True, profile_memory=True)
    timed = [
        *iter_triton_timings(
            calls,
            measure.iter_kernel_times(profiler),
            measure.get_optimizer_traffic_bytes(fp8plan.plan_of(training.model)),
        )
    ]
    timed += iter_aten_timings(profiler, {name for call in calls for name in call.kernels})
    bytes_per_ms = measure.measure_copy_rate() / 1e3
    rows = defaultdict(list)
    for timing in timed:
        rows[timing.name, timing.bytes if by_size else None].append(timing)
    table = Table("kernel", "calls", "MiB each", "ms", "floor ms", "against it", box=None)
    totals = Counter[str]()
    for (name, _), group in sorted(rows.items(), key=lambda row: -sum(timing.ms for timing in row[1])):
        elapsed_ms = sum(timing.ms for timing in group)
        size = max(sum(timing.bytes for timing in group), 1)
        figures = (
            f"{size / len(group) / 2**20:.0f}",
            f"{elapsed_ms:.2f}",
            f"{size / bytes_per_ms:.2f}",
            f"{elapsed_ms * bytes_per_ms / size:.2f}x",
        )
        table.add_row(name[:80], str(len(group)), *figures)
        excess = max(elapsed_ms - 1.25 * size / bytes_per_ms, 0)
        above = {"in rows above 1.25x": elapsed_ms if excess > 0 else 0, "beyond 1.25x": excess}
        totals.update({"all": elapsed_ms, "their floor": size / bytes_per_ms} | above)
    Console(width=160, markup=False).print(table, ", ".join(f"{name} {ms:.2f} ms" for name, ms in totals.items()))


if __name__ == "__main__":
    main()
