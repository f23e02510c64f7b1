"""The curves of training, as SVG."""

import io
from collections.abc import Sequence
from dataclasses import dataclass

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from osct_plugin.web.runs import Stage

COLOURS = ("#0072b2", "#999999", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")
DASHES = ("solid", "dashed", "dotted", "dashdot")
MOST_POINTS = 100


@dataclass(frozen=True)
class Plot:
    title: str
    about: str
    kind: str
    figure: str
    against: str = "updates"
    off_policy_only: bool = False


PLOTS = (
    Plot("Validation CIDEr by updates", "Each stage counts from its own start.", "valid", "cider"),
    Plot(
        "Validation CIDEr by time",
        "The time of the updates, without validation.",
        "valid",
        "cider",
        "seconds",
    ),
    Plot("Reward", "The samples' mean, on the training images.", "train", "reward"),
    Plot(
        "Importance weight, mean",
        "Near 0, RL has little to learn from.",
        "train",
        "weight",
        off_policy_only=True,
    ),
    Plot(
        "Importance weight, largest", "A batch's largest weight.", "train", "weight_max", off_policy_only=True
    ),
    Plot("KL from behaviour to target", "Of the next word, in nats.", "train", "kl", off_policy_only=True),
    Plot("Bad endings in samples, %", "Texts that end on a word like “with” or “a”.", "train", "bad_endings"),
    Plot("Bad endings in validation, %", "The same, of the greedy texts.", "valid", "bad_endings"),
)


def draw(plot: Plot, stages: Sequence[Stage]) -> bytes | None:
    """`None` if no stage has this figure. A stage has the same line in every plot."""
    settings = {
        "text.parse_math": False,
        "font.size": 9,
        "svg.hashsalt": "osct",
        "axes.formatter.useoffset": False,
    }
    with matplotlib.rc_context(settings):  # type: ignore[arg-type]
        figure = Figure((4.2, 2.9), layout="constrained")
        axes, lines, names = figure.subplots(), [], []
        for number, stage in enumerate(stages):
            if len(points := _points(plot, stage)):
                turn, colour = divmod(number, len(COLOURS))
                marker = "." if len(points) < 20 else None
                lines += axes.plot(
                    *points.T, color=COLOURS[colour], linestyle=DASHES[turn % len(DASHES)], marker=marker
                )
                names.append(stage.name if len(stage.name) < 24 else f"…{stage.name[-22:]}")
        if not lines:
            return None
        low, high = axes.dataLim.intervaly
        if plot.figure.startswith("weight") and 0 < 100 * low < high:
            axes.set_yscale("log")
        elif plot.figure == "bad_endings":
            axes.set_ylim(-0.03 * max(high, 1), 1.05 * max(high, 1))
        axes.set_xlabel("updates" if plot.against == "updates" else "minutes")
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=plot.against == "updates"))
        axes.grid(color="#e6e6e6")
        axes.spines[["top", "right"]].set_visible(False)
        figure.legend(
            lines,
            names,
            loc="outside lower center",
            ncols=3 if max(map(len, names)) < 12 else 2,
            frameon=False,
        )
        encoded = io.BytesIO()
        figure.savefig(encoded, format="svg", metadata={"Date": None, "Creator": None})
    return encoded.getvalue()


def _points(plot: Plot, stage: Stage) -> np.ndarray:
    """(points, 2). A long run's records are averaged in equal groups."""
    past = stage.history
    if not past or (plot.off_policy_only and past.run.get("criterion") != "offpolicy_scst"):
        return np.empty((0, 2))
    records = [record for record in past.records[plot.kind] if plot.figure in record]
    points = np.array([(record[plot.against], record[plot.figure]) for record in records], float).reshape(
        -1, 2
    )
    points[:, 0] /= 60 if plot.against == "seconds" else 1
    if len(points) <= MOST_POINTS:
        return points
    return np.array([group.mean(axis=0) for group in np.array_split(points, MOST_POINTS)])
