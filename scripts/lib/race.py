"""Say when each method of race.sh reached scst's best score, and write race.md and race.png."""

import argparse
from pathlib import Path
from statistics import mean

from matplotlib.figure import Figure
from tabulate import tabulate

from osct_plugin import history
from osct_plugin.files import write_text
from osct_plugin.pipeline.run_folder import FINISHED
from osct_plugin.web.plots import Plot, draw_rows

Curve = list[history.Record]


def validations(stage: Path) -> Curve:
    return history.read_history(stage / history.FILE).records["valid"]


def read_curves(run: Path, method: str, seconds_before: float) -> list[Curve]:
    """A curve for each finished seed. Until RL starts, the score is the warm start's."""
    curves = [validations(mark.parent) for mark in sorted(run.glob(f"race_{method}-*/{FINISHED}"))]
    return [
        [curve[0], *({**record, "seconds": seconds_before + record["seconds"]} for record in curve)]
        for curve in curves
    ]


def mean_curve(curves: list[Curve]) -> Curve:
    return [
        {name: mean(record[name] for record in records) for name in ("seconds", "cider")}
        for records in zip(*curves, strict=True)
    ]


def table(methods: dict[str, list[Curve]]) -> str:
    goal = max(mean_curve(methods["scst"]), key=lambda point: point["cider"])
    rows = []
    for name, curves in methods.items():
        curve = mean_curve(curves)
        reached = next((point["seconds"] for point in curve if point["cider"] >= goal["cider"]), None)
        rows.append(
            {
                "method": name,
                "minutes": f"{curve[-1]['seconds'] / 60:.1f}",
                "best mean valid CIDEr": f"{max(point['cider'] for point in curve):.1f}",
                "each seed's best": ", ".join(f"{max(one['cider'] for one in own):.1f}" for own in curves),
                "minutes to scst's best": "not reached" if reached is None else f"{reached / 60:.1f}",
            }
        )
    return str(tabulate(rows, "keys", "pipe", disable_numparse=True))


def write_plot(methods: dict[str, list[Curve]], path: Path) -> None:
    figure = Figure((6, 3.4), layout="constrained")
    axes = figure.subplots()
    rows = {name: [{"valid": curve} for curve in curves] for name, curves in methods.items()}
    lines = draw_rows(axes, Plot("", "", "valid", "cider", "seconds"), rows)
    axes.set(xlabel="minutes of updates, the behaviour policy's included", ylabel="validation CIDEr")
    axes.legend(lines.values(), lines, frameon=False, loc="lower right")
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    run = parser.parse_args().run
    sampler_seconds = validations(run / "race_behaviour")[-1]["seconds"]
    methods = {
        "offpolicy_scst": read_curves(run, "offpolicy", sampler_seconds),
        "scst": read_curves(run, "scst", 0.0),
    }
    text = table(methods) + "\n"
    write_text(run / "race.md", text)
    write_plot(methods, run / "race.png")
    print(f"{text}Wrote {run / 'race.md'}, and the plot as .png")


if __name__ == "__main__":
    main()
