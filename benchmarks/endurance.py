"""A long run with changing lengths, evaluation and checkpoints. Memory must stay flat, and compiling must stop.

python -m benchmarks.endurance llama-1b
"""

import argparse
import random
import resource
import statistics
import tempfile
from pathlib import Path

import torch
from torch._dynamo.utils import counters

import fp8plan
from benchmarks.measure import DEVICE, TrainingRun, get_peak_bytes
from benchmarks.stacks import PLANNED
from benchmarks.workloads import WORKLOADS, Workload

PHASE_COUNT = 10


def run_endurance(workload: Workload, stack: str, steps: int) -> None:
    """Half the batches are padded. Each tenth of the run ends with an evaluation, every third also with a resume."""
    training = TrainingRun(workload, stack)
    model = training.model
    generator = random.Random(0)

    def set_random_batch_shape() -> None:
        seq = generator.randint(workload.seq // 4, workload.seq)
        mask = generator.choice(("none", "padded"))
        training.workload = workload._replace(seq=seq, mask=mask)

    print("| Step | Mean ms | Loss | Graphs so far | Peak GiB | Reserved GiB | Host's peak GiB |\n" + "|---" * 7 + "|")
    for phase in range(1, PHASE_COUNT + 1):
        times = []
        for _ in range(steps // PHASE_COUNT):
            set_random_batch_shape()
            times.append(training.time_step())
        model.eval()
        losses = []
        for _ in range(4):
            set_random_batch_shape()
            with torch.no_grad():
                losses.append(training.forward().item())
        loss = statistics.fmean(losses)
        model.train()
        if phase % 3 == 0:
            _save_and_load(model, training.optimizer)
        sizes = [0, 0, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024]
        if DEVICE == "cuda":
            sizes[:2] = get_peak_bytes(), torch.cuda.memory_reserved()
            torch.cuda.reset_peak_memory_stats()
        memory = " | ".join(f"{size / 2**30:.2f}" if size else "" for size in sizes)
        figures = f"{1e3 * statistics.fmean(times):.1f} | {loss:.3f} | {counters['stats']['unique_graphs']}"
        print(f"| {phase * len(times)} | {figures} | {memory} |", flush=True)
    print(fp8plan.verify(model))


def _save_and_load(*objects: torch.nn.Module | torch.optim.Optimizer) -> None:
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "saved.pt")
        for target in objects:
            torch.save(target.state_dict(), path)
            target.load_state_dict(torch.load(path, "cpu", weights_only=True))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("--stack", choices=PLANNED, default="o2")
    parser.add_argument("--steps", type=int, default=1000)
    options = parser.parse_args()
    run_endurance(WORKLOADS[options.workload], options.stack, options.steps)
