"""An experiment's table and plot: each method over its seeds, beside the warm start."""

import argparse
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import mean, stdev

import numpy as np
from matplotlib.figure import Figure
from tabulate import tabulate

from osct_plugin.data import history
from osct_plugin.data.hypotheses import HypothesisFile
from osct_plugin.data.references import read_references
from osct_plugin.data.text_files import write_text
from osct_plugin.metrics import significance
from osct_plugin.metrics.scores import Scored, Scorer
from osct_plugin.metrics.statistics import Statistics
from osct_plugin.web.plots import COLOURS

WARM_START = "xe"
OTHER_METRICS = ("BLEU-4", "ROUGE-L", "bad_endings", "repeated_trigrams")


@dataclass(frozen=True)
class Trial:
    """One method with one seed."""

    test: Scored
    validations: list[history.Record]

    @property
    def figures(self) -> dict[str, float]:
        return {
            "updates": self.validations[-1]["updates"],
            "minutes": self.validations[-1]["seconds"] / 60,
            # The record at 0 updates is the warm start's, and never this run's best checkpoint.
            "valid CIDEr": max(record["cider"] for record in self.validations if record["updates"]),
            "test CIDEr": self.test.scores["CIDEr"],
        } | {metric: self.test.scores[metric] for metric in OTHER_METRICS}


Trials = Mapping[str, Sequence[Trial]]


def read_trials(data: Path, folders: Mapping[str, Sequence[Path]]) -> Trials:
    references = read_references(data, "test", [])
    scorer = Scorer(references, ["CIDEr", *OTHER_METRICS])

    def read(folder: Path) -> Trial:
        texts = HypothesisFile(folder / "generate-test.txt").captions(references.images)
        return Trial(scorer.score(texts), history.read_history(folder / history.FILE).records["valid"])

    return {method: [*map(read, paths)] for method, paths in folders.items()}


def gains(trials: Trials, over: str) -> dict[str, str]:
    """The paired bootstrap over images of each image's CIDEr, averaged over the seeds."""
    averaged = {}
    for method in dict.fromkeys([over, *trials]):
        by_image = np.mean([trial.test.statistics["CIDEr"].by_image for trial in trials[method]], axis=0)
        averaged[method] = {"CIDEr": Statistics.percent((by_image / 100).tolist())}
    compared = significance.compare(averaged, significance.RESAMPLES, seed=1)
    gaps = {method: found["against"]["CIDEr"] for method, found in compared.items() if method != over}
    return {
        method: "{:+.1f} ({:+.1f} to {:+.1f})".format(gap["difference"], *gap["interval"])
        for method, gap in gaps.items()
    }


def table(trials: Trials, over: str) -> str:
    rows, gained = [], gains(trials, over)
    for method, seeds in trials.items():
        row = {"method": method, "seeds": str(len(seeds))}
        for name in seeds[0].figures:
            values = [trial.figures[name] for trial in seeds]
            row[name] = f"{mean(values):,.0f}" if name == "updates" else f"{mean(values):.1f}"
            if name.endswith("CIDEr") and len(values) > 1:
                row[name] += f" ± {stdev(values):.1f}"
            if name == "test CIDEr":
                row[f"less {over} (95%)"] = gained.get(method, "")
        rows.append(row)
    return str(tabulate(rows, "keys", "pipe", disable_numparse=True))


def plot(trials: Trials, path: Path) -> None:
    """Validation CIDEr: the mean over the seeds, and a band from their lowest to their highest."""
    figure = Figure((9, 3.8), layout="constrained")
    by_updates, by_time = figure.subplots(1, 2, sharey=True)
    methods = [method for method in trials if method != WARM_START]
    for axes, key, unit in (by_updates, "updates", 1), (by_time, "seconds", 60):
        for colour, method in zip(COLOURS, methods, strict=False):
            curves = [
                np.array([(record[key] / unit, record["cider"]) for record in trial.validations]).T
                for trial in trials[method]
            ]
            # Each seed's clock differs, so its points are matched by their share of the run.
            shares = curves[0][0] / max(curves[0][0][-1], 1e-9)
            scores = np.array([np.interp(shares * places[-1], places, cider) for places, cider in curves])
            along = shares * mean(places[-1] for places, _ in curves)
            axes.plot(along, scores.mean(axis=0), ".-", color=colour, label=method)
            axes.fill_between(along, scores.min(axis=0), scores.max(axis=0), color=colour, alpha=0.15, lw=0)
        axes.grid(color="#e6e6e6")
        axes.spines[["top", "right"]].set_visible(False)
    by_updates.set(xlabel="updates", ylabel="validation CIDEr")
    by_time.set(xlabel="minutes of updates")
    figure.legend(*by_time.get_legend_handles_labels(), loc="outside lower center", ncols=6, frameon=False)
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("run", type=Path, help="holds xe, and a folder METHOD-SEED for each trial")
    parser.add_argument("title", help="names the files that are written in that folder")
    parser.add_argument("--seeds", nargs="+", required=True)
    parser.add_argument("--methods", nargs="+", required=True, help="the first is the one to beat")
    args = parser.parse_args()
    folders = {WARM_START: [args.run / WARM_START]}
    for method in args.methods:
        folders[method] = [args.run / f"{method}-{seed}" for seed in dict.fromkeys(args.seeds)]
    trials, stem = read_trials(args.data, folders), args.run / args.title

    text = table(trials, over=args.methods[0])
    write_text(stem.with_suffix(".md"), text + "\n")
    figures = {method: [trial.figures for trial in seeds] for method, seeds in trials.items()}
    write_text(stem.with_suffix(".json"), json.dumps(figures, indent=2) + "\n")
    plot(trials, stem.with_suffix(".png"))
    print(f"{text}\n\n± is the standard deviation over the seeds. The interval is over the test images.")
    print(f"Wrote {stem}.md, .json and .png")


if __name__ == "__main__":
    main()
