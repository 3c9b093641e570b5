"""`python -m benchmarks.chart FILE PNG` draws the suite `families`.

FILE is benchmarks/results.jsonl, or what `python -m benchmarks families --peer FOLDER --json FILE` wrote.
"""

import sys
from math import nan
from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.results import CONDITIONS, read

BARS = {"on the GPU": "forward", "both on the GPU": "forward and backward"}


def draw(figures: Path, picture: Path) -> None:
    results, pairs = [result for result in read(figures) if result["suite"] == "families"], {}
    for theirs in results:
        for own in results:
            same_run = all(own.get(key) == theirs.get(key) for key in ("case", *CONDITIONS))
            if same_run and (own["who"], theirs["who"]) == ("ours", "upstream") and "on the GPU" in theirs:
                pairs[own["case"]] = own, theirs
    names = list(pairs)
    figure = Figure(figsize=(11, 4.2), layout="constrained")
    axes = figure.subplots()
    for shift, (column, label) in zip((-0.2, 0.2), BARS.items(), strict=True):
        ratios = [theirs.get(column, nan) / own.get(column, nan) for own, theirs in pairs.values()]
        bars = axes.bar([place + shift for place in range(len(names))], ratios, 0.4, label=label)
        axes.bar_label(bars, fmt="%.1f", fontsize=7, rotation=90, padding=2)
    axes.set_yscale("log", base=2)
    axes.yaxis.set_major_formatter("{x:g}")
    axes.margins(0.01, 0.15)
    axes.axhline(1, color="black", linewidth=0.8)
    axes.set_xticks(range(len(names)), names, rotation=40, ha="right")
    axes.set_ylabel("times as fast as\nflash-linear-attention")
    axes.legend(loc="upper left")
    figure.savefig(picture, dpi=110)


if __name__ == "__main__":
    draw(*map(Path, sys.argv[1:]))
