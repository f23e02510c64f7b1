"""An experiment's plot, in two panels."""

from pathlib import Path

from matplotlib.figure import Figure
from trials import Trials

from osct_plugin.web.plots import Plot, draw_rows

PLOTS = {
    name: [Plot(title, "", "valid", name), Plot(title, "", "valid", name, "seconds")]
    for name, title in (("cider", "validation CIDEr"), ("cider_stripped", "validation CIDEr, stripped"))
}
PLOTS["weight"] = [
    Plot("mean weight", "", "train", "weight"),
    Plot("largest weight", "", "train", "weight_max"),
]


def write_plot(name: str, trials: Trials, path: Path) -> None:
    figure = Figure((9, 4), layout="constrained")
    rows = {row: [trial.records for trial in seeds] for row, seeds in trials.items()}
    for axes, plot in zip(figure.subplots(1, 2, sharey=True), PLOTS[name], strict=True):
        lines = draw_rows(axes, plot, rows)
        axes.set_ylabel(plot.title)
    figure.legend(lines.values(), lines, loc="outside lower center", ncols=3, frameon=False)
    figure.savefig(path, dpi=110)
