"""Draws what `benchmarks.speed --json` wrote: where each stack's step goes, and its peak memory.

python -m benchmarks.chart speed.json docs/speed.png
"""

import argparse
import json
from itertools import groupby
from operator import itemgetter
from pathlib import Path

from matplotlib.figure import Figure

PARTS = {"matmul": "#1b4f72", "attention": "#5499c7", "optimizer": "#b9770e", "other": "#f5c26b", "idle": "#d5d8dc"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("results", type=Path)
    parser.add_argument("picture", type=Path)
    options = parser.parse_args()
    timed = [row for row in json.loads(options.results.read_text()) if "step_ms" in row]
    workloads = {name: sorted(rows, key=itemgetter("step_ms")) for name, rows in groupby(timed, itemgetter("workload"))}
    figure = Figure(figsize=(9, 0.5 * len(workloads) + 0.25 * len(timed) + 0.7), layout="constrained")
    axes = figure.subplots(len(workloads), 2, sharey="row", width_ratios=(5, 2), squeeze=False)
    for (name, rows), (time, memory) in zip(workloads.items(), axes, strict=True):
        stacks, starts = [row["stack"] for row in rows], [0.0] * len(rows)
        for part, color in PARTS.items():
            widths = [row[f"{part}_ms"] for row in rows]
            bars = time.barh(stacks, widths, left=starts, color=color, label=part)
            starts = [start + width for start, width in zip(starts, widths, strict=True)]
        time.bar_label(bars, [f"{row['step_ms']:.0f}" for row in rows], padding=3)
        memory.bar_label(memory.barh(stacks, [row["peak_gib"] for row in rows], color="0.45"), fmt="%.1f", padding=3)
        time.invert_yaxis()
        for panel, title in ((time, f"{name}: ms per step"), (memory, "peak GiB")):
            panel.set_title(title, loc="left", fontsize=10)
            panel.set(xticks=[], xlim=(0, 1.12 * panel.get_xlim()[1]), frame_on=False)
            panel.tick_params(left=False)
    figure.legend(*axes[0, 0].get_legend_handles_labels(), loc="outside lower center", ncols=len(PARTS), frameon=False)
    figure.savefig(options.picture, dpi=100)


if __name__ == "__main__":
    main()
