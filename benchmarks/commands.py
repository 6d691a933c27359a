"""Times the commands that need no weights, on the sweep's models, and `analyze` at growing depths.

python -m benchmarks.commands
"""

import json
import subprocess
import sys
import tempfile
import time

from benchmarks.sweep import MODELS
from benchmarks.workloads import WORKLOADS, Workload


def _time_command(*arguments: str) -> tuple[str, str]:
    start = time.perf_counter()
    output = subprocess.check_output([sys.executable, "-m", "fp8plan", *arguments], text=True)
    return f"{time.perf_counter() - start:.1f}", output


def _save_config(workload: Workload, directory: str) -> None:
    workload.create_config(architectures=[workload.architecture]).save_pretrained(directory)


def main() -> None:
    with tempfile.TemporaryDirectory() as directory:
        print("| Seconds | `analyze` | `diff` | `explain` | `graph` | `fit` |\n" + "|---" * 6 + "|")
        for name, workload in MODELS.items():
            _save_config(workload, directory)
            seconds, plan = _time_command("analyze", directory, "--json", "--html", f"{directory}/plan.html")
            others = (["diff", "o2", "o3"], ["explain", json.loads(plan)["matmuls"][0]["weight"]], ["graph"], ["fit"])
            times = [seconds, *(_time_command(command, directory, *options)[0] for command, *options in others)]
            print(f"| {name} | {' | '.join(times)} |", flush=True)
        print("\n| Blocks of Llama-3-70B | `analyze`, seconds |\n|---|---|")
        for depth in (32, 64, 128, 256, 512):
            llama_70b = WORKLOADS["llama-70b"]
            _save_config(llama_70b._replace(config=llama_70b.config | {"num_hidden_layers": depth}), directory)
            print(f"| {depth} | {_time_command('analyze', directory)[0]} |", flush=True)


if __name__ == "__main__":
    main()
