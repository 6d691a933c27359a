"""Draws the curves that `benchmarks.quality.branching --json` wrote.

python -m benchmarks.quality.plot branching.json docs/quality.png
"""

import argparse
import json
from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.quality.branch import CONTROL, REFERENCE

TITLES = {"continued": "Continued from lr 1e-3", "fine-tuned": "Fine-tuned at lr 1e-5"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("results", type=Path)
    parser.add_argument("picture", type=Path)
    options = parser.parse_args()
    results = json.loads(options.results.read_text())
    figure = Figure(figsize=(9, 5.5), layout="constrained")
    for (regime, variants), (top, bottom) in zip(results.items(), figure.subplots(2, 2, sharex=True).T, strict=True):
        reference = variants[REFERENCE]["curve"]
        steps = [int(step) for step in reference]
        bottom.axhspan(-0.25, 0.25, color="0.92")
        for (variant, result), marker in zip(variants.items(), " os^Dx", strict=False):
            style = {"marker": marker, "markersize": 4, "linestyle": "--" if variant == CONTROL else "-"}
            top.plot(steps, list(result["curve"].values()), label=variant, **style)
            bottom.plot(steps, [100 * (loss / reference[step] - 1) for step, loss in result["curve"].items()], **style)
        top.set(title=TITLES[regime], ylabel="held-out loss")
        bottom.set_yscale("symlog", linthresh=0.5, linscale=2)
        bottom.set(xlabel="steps after the branch", ylabel=f"against {REFERENCE}, %", ylim=(-0.4, 10))
        bottom.set_yticks(ticks := [-0.25, 0, 0.25, 0.5, 1, 2, 5], map(str, ticks))
    figure.axes[0].legend()
    figure.savefig(options.picture, dpi=100)


if __name__ == "__main__":
    main()
