"""An experiment's plot: each row's mean over its seeds, in a band from their lowest to their highest."""

from collections.abc import Sequence
from itertools import cycle
from pathlib import Path
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from trials import Trial, Trials

from osct_plugin.web.plots import COLOURS, DASHES


class Panel(NamedTuple):
    kind: str
    figure: str
    label: str
    against: str = "updates"


PLOTS = {
    name: [Panel("valid", name, label), Panel("valid", name, label, "seconds")]
    for name, label in (("cider", "validation CIDEr"), ("cider_stripped", "validation CIDEr, stripped"))
} | {"weight": [Panel("train", "weight", "mean weight"), Panel("train", "weight_max", "largest weight")]}


def write_plot(name: str, trials: Trials, path: Path) -> None:
    figure = Figure((9, 4), layout="constrained")
    for axes, panel in zip(figure.subplots(1, 2, sharey=True), PLOTS[name], strict=True):
        # Dashes let a curve show through another that has the same values.
        for colour, dashes, (row, seeds) in zip(COLOURS, cycle(DASHES[:3]), trials.items()):
            _draw(axes, panel, seeds, colour, dashes, row)
        axes.set(xlabel="updates" if panel.against == "updates" else "minutes of updates", ylabel=panel.label)
        axes.set_yscale("log" if name == "weight" else "linear")
        axes.grid(color="#e6e6e6")
        axes.spines[["top", "right"]].set_visible(False)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False)
    figure.savefig(path, dpi=110)


def _draw(axes: Axes, panel: Panel, seeds: Sequence[Trial], color: str, dashes: str, label: str) -> None:
    unit = 60 if panel.against == "seconds" else 1
    curves = []
    for trial in seeds:
        records = [record for record in trial.records[panel.kind] if panel.figure in record]
        if not records:
            return
        curves.append(
            np.array([(record[panel.against] / unit, record[panel.figure]) for record in records]).T
        )
    # Each seed's clock differs, so its points are matched by their share of the run.
    shares = curves[0][0] / max(curves[0][0][-1], 1e-9)
    values = np.array([np.interp(shares * places[-1], places, heights) for places, heights in curves])
    along = shares * np.mean([places[-1] for places, _ in curves])
    marker = "." if len(along) < 20 else None
    axes.plot(along, values.mean(axis=0), color=color, linestyle=dashes, marker=marker, label=label)
    axes.fill_between(along, values.min(axis=0), values.max(axis=0), color=color, alpha=0.15, lw=0)
