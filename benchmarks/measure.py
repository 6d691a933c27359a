"""Times one workload under one stack, in this process."""

import re
import statistics
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import Any

import torch
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile, schedule

import fp8plan
from benchmarks.stacks import LR, PLANNED, STACKS
from benchmarks.workloads import Workload
from fp8plan.runtime.diagnostics.benchmark import get_peak_bytes, get_synchronized_time
from fp8plan.runtime.parameters.module_state import get_runtime

WARMUP_STEP_COUNT, TIMED_STEP_COUNT = 3, 10
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
_KINDS = {
    "attention": re.compile("cudnn|flash|fmha|fused_attn|^(output|query|key|block_mask)_kernel"),
    "matmul": re.compile("nvjet|gemm|cutlass|cublas|^_grouped_kernel", re.I),
}


class TrainingRun:
    def __init__(self, workload: Workload, stack: str) -> None:
        model = workload.build_model(DEVICE, torch.bfloat16 if STACKS[stack].bf16_weights else torch.float32)
        self.workload = workload
        self.config = model.config
        self.start_time = get_synchronized_time()
        self.model, self.optimizer, self.context, self.accumulation = STACKS[stack].prepare(model, workload)

    def create_batch(self) -> dict[str, Any]:
        return self.workload.create_batch(self.config, DEVICE)

    def forward(self) -> torch.Tensor:
        inputs = self.create_batch()
        with torch.autocast(DEVICE, torch.bfloat16), self.context():
            return self.model(**inputs).loss

    def backward(self) -> torch.Tensor:
        """Run forward and backward for each micro-batch of a step, and return the last loss."""
        for index in range(self.workload.micro_batch_count):
            if self.accumulation is not None:
                self.accumulation.begin_micro_batch(index)
            loss = self.forward()
            loss.backward()
        if self.accumulation is not None:
            self.accumulation.end_accumulation()
        return loss.detach()

    def step_optimizer(self) -> None:
        self.optimizer.step()
        self.optimizer.zero_grad()

    def time_step(self) -> float:
        start = get_synchronized_time()
        self.loss = self.backward()
        self.step_optimizer()
        return get_synchronized_time() - start

    def time_optimizer_steps(self) -> list[float]:
        """Time `optimizer.step()` alone, host time included: after backward, with cold caches, then twice more."""
        self.backward()
        times = []
        for _ in range(3):
            start = get_synchronized_time()
            self.optimizer.step()
            times.append(get_synchronized_time() - start)
        self.optimizer.zero_grad()
        return times


def warm_caches(workload: Workload, stack: str) -> dict[str, Any]:
    training = TrainingRun(workload.reduce_to_one_block(), stack)
    training.backward()
    # torch's AdamW on fp32 weights has nothing to compile, and its state would fill the GPU.
    if stack in PLANNED or STACKS[stack].bf16_weights:
        training.step_optimizer()
    return {"compile_s": get_synchronized_time() - training.start_time}


def measure_loop(workload: Workload, stack: str) -> dict[str, Any]:
    training = TrainingRun(workload, stack)
    training.time_step()
    result: dict[str, Any] = {"first_step_s": get_synchronized_time() - training.start_time}
    for _ in range(WARMUP_STEP_COUNT - 1):
        training.time_step()
    if DEVICE == "cuda":
        torch.cuda.reset_peak_memory_stats()
    step = statistics.median(training.time_step() for _ in range(TIMED_STEP_COUNT))
    result |= {
        "step_ms": step * 1e3,
        "tokens_per_s": workload.micro_batch_count * workload.batch * workload.seq / step,
        "loss": training.loss.item(),
    }
    if DEVICE == "cuda":
        result["peak_gib"] = get_peak_bytes() / 2**30
        updates = [training.time_optimizer_steps() for _ in range(3)]
        result["optimizer_cold_ms"] = statistics.median(times[0] for times in updates) * 1e3
        result["optimizer_warm_ms"] = statistics.median(seconds for times in updates for seconds in times[1:]) * 1e3
        kernels = _profile_kernels(training.time_step, warmup_step_count=WARMUP_STEP_COUNT)
        training.backward()
        update = _profile_kernels(training.step_optimizer, warmup_step_count=0)
        split: Counter[str] = Counter(optimizer=update.total())
        for name, milliseconds in (kernels - update).items():
            split[classify_kernel(name)] += milliseconds
        result["idle_ms"] = max(step * 1e3 - split.total(), 0)
        result |= {f"{kind}_ms": split[kind] for kind in ("matmul", "attention", "optimizer", "other")}
        result["kernels"] = kernels.most_common(30)
        result["copy_gb_per_s"] = measure_copy_rate() / 1e9
    if stack in PLANNED:
        training.backward()
        result["fp8_share"] = verify_fp8_share(training.model, workload)
        # On a GPU, all that is allocated between backward and the step, whoever holds it, except CUDA graphs.
        plan = fp8plan.plan_of(training.model)
        graph_manager = get_runtime(training.model).training_graphs
        result["replayed_calls"] = graph_manager.replay_count
        graph_manager.release_graphs()
        result["planned_state_bytes"] = plan.memory.state_bytes
        if DEVICE == "cuda":
            result["state_bytes"] = torch.cuda.memory_allocated()
            result["bytes_per_parameter"] = result["state_bytes"] / sum(p.numel() for p in training.model.parameters())
        result["optimizer_bytes"] = get_optimizer_traffic_bytes(plan)
    return result


def measure_trainer(workload: Workload, stack: str) -> dict[str, Any]:
    """Time Trainer's own loop with its defaults, which clip the gradients."""
    import transformers

    training = TrainingRun(workload, stack)
    if training.accumulation is not None:
        raise ValueError(f"Trainer cannot drive the fused accumulation of {stack}")
    end_times = []

    class Clock(transformers.TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            end_times.append(get_synchronized_time())

    steps = 2 * WARMUP_STEP_COUNT + TIMED_STEP_COUNT
    batch_count = steps * workload.micro_batch_count
    batches = [workload.create_batch(training.model.config, "cpu") for _ in range(batch_count)]
    rows = [
        {name: value[index] for name, value in batch.items()} for batch in batches for index in range(workload.batch)
    ]
    settings = {"per_device_train_batch_size": workload.batch, "max_steps": steps, "learning_rate": LR, "bf16": True}
    settings["gradient_accumulation_steps"] = workload.micro_batch_count
    quiet = {"save_strategy": "no", "report_to": [], "disable_tqdm": True, "use_cpu": DEVICE == "cpu"}
    with tempfile.TemporaryDirectory() as directory:
        arguments = transformers.TrainingArguments(directory, **settings, **quiet)
        transformers.Trainer(training.model, arguments, train_dataset=rows, callbacks=[Clock()]).train()
    step = statistics.median(after - before for before, after in pairwise(end_times[-TIMED_STEP_COUNT - 1 :]))
    token_count = workload.micro_batch_count * workload.batch * workload.seq
    result = {"step_ms": step * 1e3, "tokens_per_s": token_count / step}
    return result | {"fp8_share": verify_fp8_share(training.model, workload)} if stack in PLANNED else result


def verify_fp8_share(model: Any, workload: Workload) -> float:
    """Return the verified fraction of FLOPs in FP8. It is 0 for a batch under `min_tokens`, which fails `verify`."""
    plan = fp8plan.plan_of(model)
    if workload.batch * workload.seq < plan.min_tokens:
        return 0.0
    fp8plan.verify(model)
    return plan.fp8_share


def classify_kernel(kernel: str) -> str:
    kinds = (kind for kind, pattern in _KINDS.items() if pattern.search(kernel) and "triton" not in kernel)
    return next(kinds, "other")


def get_optimizer_traffic_bytes(plan: fp8plan.Plan) -> int:
    """Return the bytes that a step moves: it reads every role of the state, and writes all but the gradient."""
    return 2 * plan.memory.state_bytes - plan.memory.by_role["grad"]


def measure_copy_rate() -> float:
    """Return the bytes per second that a device copy reads and writes."""
    source = torch.empty(2**29, dtype=torch.uint8, device=DEVICE).random_()
    target = source.clone()
    start = get_synchronized_time()
    for _ in range(20):
        target.copy_(source)
    return 40 * source.nbytes / (get_synchronized_time() - start)


def _profile_kernels(work: Callable[[], Any], warmup_step_count: int) -> Counter[str]:
    """Return the milliseconds that `work` takes on the GPU, by kernel name."""
    total: Counter[str] = Counter()
    for name, milliseconds in iter_kernel_times(profile_step(work, warmup_step_count)):
        total[name] += milliseconds
    return total


def iter_kernel_times(profiler: profile) -> Iterator[tuple[str, float]]:
    """Yield each kernel's name and milliseconds. One that was launched early counts from the end of the one before."""
    kernels = [
        event for event in profiler.events() if event.device_type == DeviceType.CUDA and not event.is_user_annotation
    ]
    previous_end = 0.0
    for event in sorted(kernels, key=lambda event: event.time_range.end):
        yield event.name, (event.time_range.end - max(event.time_range.start, previous_end)) / 1e3
        previous_end = event.time_range.end


def profile_step(work: Callable[[], Any], warmup_step_count: int, **options: bool) -> profile:
    """Profile one call of `work` after a warm-up, since an idle GPU runs at higher clocks than it can sustain."""
    activities = [ProfilerActivity.CUDA, ProfilerActivity.CPU] if options else [ProfilerActivity.CUDA]
    with profile(
        activities=activities, schedule=schedule(wait=0, warmup=warmup_step_count, active=1, repeat=1), **options
    ) as profiler:
        for _ in range(warmup_step_count + 1):
            work()
            get_synchronized_time()
            profiler.step()
    return profiler
