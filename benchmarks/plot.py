"""Draws the results of `grpo_step --json` by phase."""

import argparse
import json
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

_COLOURS = {"sampling": "#0072b2", "reference": "#e69f00", "update": "#009e73"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, nargs="+")
    parser.add_argument("picture", type=Path)
    args = parser.parse_args()
    results = {name: rows for path in args.results for name, rows in json.loads(path.read_text()).items()}
    figure: Any = Figure((8, 0.6 + 1.7 * len(results)), layout="constrained")
    for axes, (name, rows) in zip(figure.subplots(len(results), squeeze=False)[:, 0], results.items(), strict=True):
        labels, totals, left = [row[""] for row in rows], [row["s a step"] for row in rows], [0.0] * len(rows)
        axes.bar_label(axes.barh(labels, totals, 0.7, color="#999999"), fmt="%.1f s", padding=4)
        for phase, colour in _COLOURS.items():
            seconds = [row.get(phase, 0.0) for row in rows]
            axes.barh(labels, seconds, 0.7, left, color=colour, label=phase)
            left = [start + own for start, own in zip(left, seconds, strict=True)]
        axes.set_title(name, loc="left", fontweight="bold", fontsize=11)
        axes.set(xticks=[], xlim=(0, 1.12 * max(totals)), ylim=(len(rows) - 0.5, -0.5))
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False)
    figure.savefig(args.picture, dpi=110)


if __name__ == "__main__":
    main()
